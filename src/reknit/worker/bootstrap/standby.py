"""A standby: a process that has imported the frameworks, and forks a worker whenever the agent asks."""

import gc
import importlib
import json
import os
import sys
import threading
import time
from typing import Any

from reknit.ipc import runtime_dir
from reknit.ipc.runtime_dir import Tag
from reknit.worker.bootstrap import main as boot
from reknit.worker.bootstrap.gpu_forks import can_fork_use_cuda
from reknit.worker.bootstrap.preload import Preloaded, PreloadedImporter
from reknit.worker.bootstrap.script import keras_config
from reknit.worker.bootstrap.seeding import has_own_seed, seed_anew
from reknit.worker.bootstrap.torch_store import connect_promptly


def main() -> None:
    boot.attach()
    folder, agent, at_launch = os.environ[runtime_dir.RUNTIME_DIR], os.getppid(), dict(os.environ)
    path, cwd = list(sys.path), os.getcwd()
    with open(os.path.join(folder, "requests"), "rb") as requests:
        requests.readline()
        preloaded = [Preloaded(**each) for each in _read(folder, "imports")]
        gc.disable()  # Its passes would take a tenth of the imports' time.
        for each in preloaded:
            each.load(at_launch)
        if "numpy" in sys.modules:  # Otherwise this would load it, and not under the script's settings.
            importlib.import_module("reknit.worker.run")
        connect_promptly()
        gc.enable()
        if threading.active_count() > 1 or not can_fork_use_cuda():
            return  # Neither threads nor CUDA survive a fork, so restarts are cold.
        sources = _stat_sources()
        gc.freeze()  # Or each fork's collections would walk, and so copy, all that was imported.
        runtime_dir.report(Tag.READY)
        while True:
            if not requests.readline() or _stat_sources() != sources:
                os._exit(0)
            request = _read(folder, "request")
            if _fork_for_the_agent(agent):
                break
    sys.path[:] = path
    os.chdir(cwd)
    _become_worker(request, preloaded)


def _read(folder: str, name: str) -> Any:
    with open(os.path.join(folder, name), "rb") as file:
        return json.load(file)


def _fork_for_the_agent(agent: int) -> bool:
    """Fork, and return true in the new worker. It is orphaned, so that the agent adopts it."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    if worker := os.fork():
        runtime_dir.write_report(runtime_dir.encode_report(Tag.FORKED, pid=worker))
        os._exit(0)
    os.setsid()
    deadline = time.monotonic() + 10
    while os.getppid() != agent:
        if time.monotonic() > deadline:
            os._exit(1)
        time.sleep(0.0005)
    return True


def _become_worker(request: dict[str, Any], preloaded: list[Preloaded]) -> None:
    def start_cold() -> None:
        """Have the agent start the whole group again, since the others may already count on this process."""
        runtime_dir.report(Tag.WENT_COLD)
        os._exit(1)

    os.environ.clear()
    os.environ.update(request["environment"])
    boot.attach()
    seed_anew()
    boot.prepare(request["command"])
    importlib.invalidate_caches()
    if logging := sys.modules.get("lightning_utilities.core.rank_zero"):
        logging.rank_zero_only.rank = int(os.environ["RANK"])  # Lightning read the standby's at its import.
    sys.meta_path.insert(0, PreloadedImporter(preloaded, start_cold, has_own_seed))
    boot.run_script(request["command"])


def _stat_sources() -> dict[str, int | None]:
    """Return when each file that the imports read was last changed."""
    files = [
        vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")
    ]
    files.append(keras_config())
    times: dict[str, int | None] = {}
    for file in files:
        if isinstance(file, str):
            try:
                times[file] = os.stat(file).st_mtime_ns
            except OSError:
                times[file] = None
    return times
