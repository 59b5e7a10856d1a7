"""The agent's children: workers and standbys, each in a session of its own, with a runtime folder."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from reknit.agent.process.spawning import spawn_in_new_session
from reknit.events.types import Event, Noted
from reknit.ipc.messages import REPORTS
from reknit.storage.mounts import find_mount

_MOST_AT_ONCE = 16  # Reads, so that one talkative worker cannot hold the agent.
_IN_MEMORY = "/dev/shm"


def scratch_dir() -> Path:
    """Return where runtime folders go. The agent's loop uses them, so their mount must never hang."""
    folder = tempfile.gettempdir()
    return Path(_IN_MEMORY if find_mount(folder).is_remote and os.access(_IN_MEMORY, os.W_OK) else folder)


def python_command(module: str, arguments: list[str]) -> list[str]:
    """Return the command that runs a bootstrap module.

    It takes the working directory off the path, where it could hide modules that reknit needs.
    """
    entry = f"from reknit.worker.bootstrap.{module} import main; main()"
    return [sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {entry}", *arguments]


class Child:
    def __init__(self, prefix: Path) -> None:
        """Make a runtime folder whose path starts with `prefix`."""
        prefix.parent.mkdir(parents=True, exist_ok=True)  # A cleaner may have removed it.
        self.runtime_dir = Path(tempfile.mkdtemp(prefix=prefix.name, dir=prefix.parent))
        self.pid: int | None = None
        self.group: int | None = None
        """The pid with which it started, and so that of its session and its process group."""
        self.status: int | None = None
        self.is_stopped = False
        self.pipes = {name: self.make_pipe(name) for name in ("reports", "stdout", "stderr")}
        self._unfinished_report = b""

    @property
    def is_alive(self) -> bool:
        return self.pid is not None and self.status is None

    def make_pipe(self, name: str) -> int:
        os.mkfifo(self.runtime_dir / name)
        return os.open(
            self.runtime_dir / name, os.O_RDWR | os.O_NONBLOCK
        )  # With both ends open, it never ends.

    def spawn(self, command: list[str], environment: dict[str, str]) -> None:
        # Away from its terminal's foreground, a worker that read the keyboard would wait for ever.
        self.pid = self.group = spawn_in_new_session(
            command, environment, subprocess.DEVNULL if os.isatty(0) else None
        )

    def send(self, number: int) -> None:
        if self.pid and self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Kill the process, and all that it started in its process group."""
        if self.pid and self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.signal_group(signal.SIGKILL)

    def signal_group(self, number: int) -> None:
        if self.group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, number)

    def read(self, pipe: str) -> bytes:
        chunks = []
        with suppress(BlockingIOError):
            for _ in range(_MOST_AT_ONCE):
                chunks.append(os.read(self.pipes[pipe], 1 << 16))
        return b"".join(chunks)

    def reports(self) -> Iterator[Event]:
        *lines, self._unfinished_report = (self._unfinished_report + self.read("reports")).split(b"\n")
        for line in lines:
            try:
                yield REPORTS.decode(line)
            except msgspec.DecodeError as error:
                yield Noted(f"A report from this process could not be read: {error}", is_warning=True)

    def close(self) -> None:
        for fd in self.pipes.values():
            os.close(fd)
        shutil.rmtree(self.runtime_dir, ignore_errors=True)
