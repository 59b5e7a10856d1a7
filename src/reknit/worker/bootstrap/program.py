"""Runs a program of `--no-python`, and makes a Python process in it the worker once that imports reknit."""

import inspect
import linecache
import os
import signal
import sys
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from reknit.ipc import runtime_dir
from reknit.ipc.runtime_dir import Tag
from reknit.worker.bootstrap import main as boot
from reknit.worker.bootstrap import script


def main() -> NoReturn:
    boot.attach_process()
    os.environ[runtime_dir.WORKER_PID] = runtime_dir.ANY_PID
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        print(f"{sys.argv[1]} cannot be run: {error.strerror}.", file=sys.stderr)
        sys.exit(2)


def become_worker() -> None:
    """Connect this process to the agent. Its output stays where the program has sent it."""
    folder, show = os.environ[runtime_dir.RUNTIME_DIR], sys.excepthook
    boot.attach_python()
    with open(os.path.join(folder, runtime_dir.PYTHON_PID), "w") as file:
        file.write(str(os.getpid()))
    runtime_dir.report(Tag.IMPORTS_REKNIT)
    if script.uses_run(command := _command()) and not _may_have_seeded():
        os.environ[runtime_dir.USES_RUN] = "1"
        boot.prepare(command)

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        is_worker = runtime_dir.current_runtime_dir()
        with suppress(OSError):
            if is_worker and os.path.samestat(os.fstat(2), os.stat(os.path.join(folder, "stderr"))):
                boot.keep_off_the_screen()
        show(kind, error, traceback)
        boot.report_error(error)

    sys.excepthook = report


def _command() -> list[str]:
    """Return the script, or `-m` and the module, that this Python was started with."""
    if sys.argv[:1] == ["-m"]:  # Python is still importing the module's package.
        return ["-m", sys.orig_argv[-len(sys.argv)].removeprefix("-m")]
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["-m", spec.name] if spec and spec.name != "__main__" else sys.argv[:1] or [""]


def _may_have_seeded() -> bool:
    """Return whether the user's lines so far speak of a seed, which must win. No generator can tell."""
    running = {each.filename: each.lineno for each in inspect.stack(0) if each.function == "<module>"}
    for name, module in list(sys.modules.items()):
        file = inspect.getattr_static(module, "__file__", None)
        is_foreign = name.partition(".")[0] in ("reknit", *sys.stdlib_module_names)
        if is_foreign or not isinstance(file, str) or "-packages/" in file:
            continue
        if "seed" in "".join(linecache.getlines(file)[: running.get(file)]).lower():
            return True
    return False
