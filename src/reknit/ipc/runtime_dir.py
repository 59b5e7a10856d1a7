"""The private folder through which a worker and its agent talk.

It holds the worker's `context`, its `progress` counter, its `stacks`, and named pipes for `stdout`,
`stderr`, `reports` and `commands`. This module loads before the user's script, so it imports little.
"""

import enum
import json
import os
import signal
import threading

RUNTIME_DIR = "REKNIT_RUNTIME_DIR"
WORKER_PID = "REKNIT_WORKER_PID"
"""Tells the worker from its children, which inherit its environment."""
ANY_PID = "any"
"""Its value under `--no-python`, until a Python process imports reknit and so becomes the worker."""
PYTHON_PID = "pid"
"""The file to which that process writes its pid."""
CORES = "REKNIT_CORES"
"""The cores that `--numa-binding` gives a worker."""
SEED = "REKNIT_SEED"
"""The run's seed, which is the name of the job that began it."""
USES_RUN = "REKNIT_USES_RUN"
"""It is not empty once the agent knows that the script enters a `Run`."""
TENSORFLOW_GPUS = "REKNIT_TENSORFLOW_GPUS"
"""The GPUs that a worker keeps for itself if it trains with TensorFlow, which takes all that it sees."""

STACK_SIGNAL = signal.SIGRTMIN + 5
"""Makes a worker write its stacks, even while it holds the GIL."""

LOG_ONLY = b"\0reknit: log only\0\n"
"""What follows this on `stderr` stays off the screen: the agent decides whose traceback to show."""

files: dict[str, int] = {}
"""Descriptors by name. They stay open, since a cleaner may empty TMPDIR under a long run."""

_MODES = {"reports": os.O_WRONLY, "commands": os.O_RDONLY, "context": os.O_RDONLY, "progress": os.O_RDWR}
_reporting = threading.RLock()


class Tag(enum.StrEnum):
    """The reports that a worker sends before it may import msgspec. `messages` has their fields."""

    USES_RUN = enum.auto()
    IMPORTS_REKNIT = enum.auto()
    IMPORTED = enum.auto()
    RAISED = enum.auto()
    WENT_COLD = enum.auto()
    READY = enum.auto()
    FORKED = enum.auto()


def current_runtime_dir() -> str | None:
    """Return this process's folder, or None if no agent started it."""
    return os.environ.get(RUNTIME_DIR) if os.environ.get(WORKER_PID) == str(os.getpid()) else None


def open_files(folder: str) -> None:
    while files:  # A warm worker has inherited its standby's.
        os.close(files.popitem()[1])
    for name, mode in _MODES.items():
        if os.path.exists(path := os.path.join(folder, name)):  # A standby has only the pipes.
            files[name] = os.open(path, mode)


def write_report(line: bytes) -> None:
    with _reporting, open(files["reports"], "wb", closefd=False) as pipe:
        pipe.write(line + b"\n")


def encode_report(tag: Tag, /, **fields: object) -> bytes:
    return json.dumps({"type": tag, **fields}).encode()


def report(tag: Tag, /, **fields: object) -> None:
    """Send a report to the agent, if there is one."""
    if current_runtime_dir():
        write_report(encode_report(tag, **fields))
