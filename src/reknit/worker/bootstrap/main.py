"""The first code in a worker: connect it to the agent, then run the script as `python` would.

Modules that load here would hide the script's own of the same name, so they are few.
"""

import ctypes
import faulthandler
import importlib.machinery
import os
import runpy
import signal
import sys
import traceback
import types
from contextlib import suppress

from reknit.errors import PeerLost, ReknitError, Unrecoverable, exit_status
from reknit.ipc import runtime_dir
from reknit.ipc.runtime_dir import Tag
from reknit.text import printable
from reknit.worker import signals  # noqa: F401  For data loaders that start before `Run`.
from reknit.worker.bootstrap import script
from reknit.worker.bootstrap.import_watch import ImportWatch
from reknit.worker.bootstrap.preload import Recorder
from reknit.worker.bootstrap.seeding import seed_generators

_PR_SET_PDEATHSIG = 1


def main() -> None:
    attach()
    prepare(sys.argv[1:])
    sys.meta_path.insert(0, Recorder(lambda **seen: runtime_dir.report(Tag.IMPORTED, **seen)))
    run_script(sys.argv[1:])


def attach() -> None:
    attach_process()
    attach_python()


def attach_process() -> None:
    """Send this process's output to its agent, bind it to its cores, and have it die with the agent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for fd, name in (1, "stdout"), (2, "stderr"):
        pipe = os.open(os.path.join(os.environ[runtime_dir.RUNTIME_DIR], name), os.O_WRONLY)
        os.dup2(pipe, fd)
        os.close(pipe)
    if cores := os.environ.pop(runtime_dir.CORES, None):
        os.sched_setaffinity(0, map(int, cores.split(",")))


def attach_python() -> None:
    """Open the files through which this process talks to its agent."""
    folder = os.environ[runtime_dir.RUNTIME_DIR]
    os.environ[runtime_dir.WORKER_PID] = str(os.getpid())
    runtime_dir.open_files(folder)
    faulthandler.enable()
    # The file gets its name last, since the agent takes that as leave to signal.
    stacks = os.path.join(folder, "stacks")
    file = (
        stacks if os.path.exists(stacks) else f"{stacks}.new"
    )  # A program may run one Python after another.
    faulthandler.register(runtime_dir.STACK_SIGNAL, os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    os.rename(file, stacks)


def prepare(command: list[str]) -> None:
    """Tell the agent whether to watch the start-up, seed the generators, and take the framework's GPUs."""
    # The agent remembers the answer, so a restart does not spend time on reading the whole project.
    is_first = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    seed, is_known = os.environ.pop(runtime_dir.SEED, ""), os.environ.pop(runtime_dir.USES_RUN, "")
    # Nothing restores the generators of a script without `Run`, so a seed would repeat its first batches.
    if is_known or script.uses_run(command, follows_imports=is_first):
        rank = os.environ["RANK"]
        seed_generators(
            f"{seed} {0 if rank == '0' or script.gives_all_ranks_the_same_data(command) else rank}"
        )
        if os.environ["ROLE_NAME"] != "evaluator":
            runtime_dir.report(Tag.USES_RUN)
    share = os.environ.pop(runtime_dir.TENSORFLOW_GPUS, None)
    if share is not None and script.trains_with_tensorflow(command):
        os.environ["CUDA_VISIBLE_DEVICES"] = share


def run_script(command: list[str]) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # multiprocessing's name for it.
        sys.modules["__mp_main__"] = module
    vars(module)["__builtins__"] = sys.modules["builtins"]
    sys.meta_path.insert(0, ImportWatch(lambda: runtime_dir.report(Tag.IMPORTS_REKNIT)))
    try:
        if command[0] == "-m":
            sys.argv = ["-m", *command[2:]]
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
        else:
            sys.argv = command
            module.__file__ = path = os.path.abspath(command[0])
            module.__loader__ = loader = importlib.machinery.SourceFileLoader("__main__", path)
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        if runtime_dir.current_runtime_dir() is None:  # A fork of the script.
            raise
        error = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        keep_off_the_screen()
        sys.excepthook(type(error), error, error.__traceback__)
        report_error(error)
        raise SystemExit(1) from None


def keep_off_the_screen() -> None:
    """Have the rest of `stderr` go to the log alone, since the agent decides whose traceback to show."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
        os.write(2, runtime_dir.LOG_ONLY)


def report_error(error: BaseException) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    runtime_dir.report(
        Tag.RAISED,
        kind=type(error).__name__,
        message=_shortened(str(error)),
        place=_shortened(f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""),
        traceback=_shortened("".join(traceback.format_exception(error))),
        is_ours=isinstance(error, ReknitError),
        is_peer_lost=isinstance(error, PeerLost) or isinstance(error.__cause__, PeerLost),
        is_interrupt=isinstance(error, KeyboardInterrupt),
        final_status=exit_status(error) if isinstance(error, Unrecoverable) else None,
    )


def _shortened(text: str) -> str:
    return printable(text if len(text) < 20_000 else f"{text[:10_000]}\n...\n{text[-10_000:]}")
