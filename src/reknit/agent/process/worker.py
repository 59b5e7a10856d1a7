"""One rank's process as its agent sees it, with its output and its log."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from reknit.agent.process.activity import ActivityMeter
from reknit.agent.process.child import Child, python_command
from reknit.agent.process.logs import LogWriter
from reknit.agent.process.streams import OutputStream
from reknit.agent.protocol import WorkerStatus
from reknit.errors import EXIT_DONE, EXIT_FAILED, EXIT_PREEMPTED
from reknit.events.types import Entered, Event, Left
from reknit.ipc import runtime_dir
from reknit.ipc.context import WorkerContext
from reknit.ipc.messages import Imported, ImportsReknit, WorkerCommand
from reknit.ipc.progress import ProgressCounter
from reknit.text import printable

_STDERR_TAIL = 8192
_STDERR_KEPT = 1 << 18
_CRASH_DUMP = b"Fatal Python error: "
_NICENESS = 5


class WorkerProcess(Child):
    def __init__(
        self,
        prefix: Path,
        rank: int,
        name: str,
        context: WorkerContext,
        streams: dict[str, OutputStream],
        logs: LogWriter,
    ) -> None:
        super().__init__(prefix)
        (self.runtime_dir / "context").write_bytes(msgspec.json.encode(context))
        # The bytes are written now, since a first write through the map to a full disk would be a bus error.
        (self.runtime_dir / "progress").write_bytes(bytes(ProgressCounter.SIZE))
        with (self.runtime_dir / "progress").open("r+b") as file:
            self.counter = ProgressCounter(file.fileno())
        self._stacks = (self.runtime_dir / "stacks.new").open("w+b", buffering=0)
        self._commands, self._unsent = self.make_pipe("commands"), b""
        self.rank = rank
        self.imports: list[Imported] = []
        self._stderr = bytearray()
        self.is_muted = False
        """Its `stderr` goes to the log alone."""
        self._streams = streams
        self._is_program = False
        self._status_of_run = EXIT_DONE
        self._has_next_python = self._has_lost_a_run = False
        self._logs, self._log_name = logs, f"{name.replace(' ', '-')}.log"
        self._activity = ActivityMeter()
        self.log(f"--- reknit: started {time.ctime()}, restart {context.restarts}\n".encode())

    @property
    def stderr_tail(self) -> bytes:
        """Its last output. After a crash that is without the stacks of its threads, which can be long."""
        has_crashed = (self.status or 0) < 0 and _CRASH_DUMP in self._stderr
        said = self._stderr.rpartition(_CRASH_DUMP)[0] if has_crashed else self._stderr
        return bytes(said[-_STDERR_TAIL:])

    def spawn_program(self, command: list[str], environment: dict[str, str]) -> None:
        """Start a program of `--no-python`, in which any Python process may become the worker."""
        self._is_program = True
        self.spawn(python_command("program", command), environment)

    def send(self, number: int) -> None:
        if not self._is_program:
            super().send(number)
        elif python := self._python():
            # The shells around it must not go on to their next lines, but a `tee` beside it must stay.
            for each in [python] if number == runtime_dir.STACK_SIGNAL else _up_to_the_agent(python):
                with suppress(psutil.Error):
                    each.send_signal(number)
        elif self.is_alive and number != runtime_dir.STACK_SIGNAL:
            self.signal_group(number)  # As torchrun does, since a shell passes no signal on.

    def signal_group(self, number: int) -> None:
        with suppress(OSError):  # A program such as `timeout` puts Python into another group.
            if (python := self._python()) and (group := os.getpgid(python.pid)) != self.group:
                os.killpg(group, number)
        super().signal_group(number)

    def follow_python(self) -> bool:
        """After a program's exit, watch what is left of it if that holds the worker, which may be saving."""
        if left := self._is_program and (python := self._python()) and _up_to_the_agent(python):
            self.pid = left[-1].pid
        return bool(left)

    def note_report(self, report: Event) -> None:
        if isinstance(report, ImportsReknit):
            self._has_next_python = self._is_program and self._status_of_run == EXIT_FAILED
        elif isinstance(report, Entered):
            self._status_of_run = EXIT_FAILED
            if self._has_next_python:  # The program's next stage would build on one that has not finished.
                self._has_lost_a_run = True
                self.kill()
        elif isinstance(report, Left) and not self._has_lost_a_run:
            self._has_next_python = False
            self._status_of_run = EXIT_PREEMPTED if report.ending == "preempted" else EXIT_DONE

    def exit_status(self) -> int:
        """Return the status that counts. A program may hide its Python's, as `python train.py | tee` does."""
        return self.status or (self._status_of_run if self._is_program else EXIT_DONE)

    def pump(self) -> None:
        if data := self.read("stdout"):
            self._activity.printed += len(data)
            self.log(data)
            self._streams["stdout"].write(data, data)
        if data := self.read("stderr"):
            self._activity.printed += len(data)
            shown, marker, hidden = data.partition(runtime_dir.LOG_ONLY)
            self.log(shown + hidden)
            self._stderr += shown + hidden
            del self._stderr[:-_STDERR_KEPT]
            self._streams["stderr"].write(shown + hidden, b"" if self.is_muted else shown)
            self.is_muted |= bool(marker)

    def tick(self, *, is_watched: bool) -> WorkerStatus:
        self._flush_commands()
        for stream in self._streams.values():
            stream.tick()
        progress = self.counter.read()
        if progress.heartbeats or not is_watched:
            return WorkerStatus(progress, self.is_stopped)
        return WorkerStatus(progress, self.is_stopped, *self._activity.measure(self.pid))

    def tell(self, command: WorkerCommand) -> None:
        self._unsent += msgspec.json.encode(command) + b"\n"
        self._flush_commands()

    def lower_priority(self) -> None:
        """Put the process behind training, for a core and when memory runs out."""
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.pid or 0, _NICENESS)
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")

    def flush(self) -> None:
        self.pump()
        for stream in self._streams.values():
            stream.flush()

    def log(self, data: bytes) -> None:
        self._logs.append(self._log_name, data)

    def ask_for_stacks(self) -> None:
        if not (self.runtime_dir / "stacks.new").exists():  # Until it renames that, the signal would kill it.
            self._stacks.truncate(0)
            self.send(runtime_dir.STACK_SIGNAL)

    def stacks(self) -> str:
        self._stacks.seek(0)
        return printable(self._stacks.read())

    def close(self) -> None:
        self._stacks.close()
        os.close(self._commands)
        super().close()

    def _python(self) -> psutil.Process | None:
        """Return the process of a program that has imported reknit, unless its exit has been collected."""
        with suppress(OSError, ValueError, psutil.Error):
            if os.getsid(pid := int((self.runtime_dir / runtime_dir.PYTHON_PID).read_text())) == self.group:
                return psutil.Process(pid)
        return None

    def _flush_commands(self) -> None:
        with suppress(BlockingIOError):
            if self._unsent:
                self._unsent = self._unsent[os.write(self._commands, self._unsent) :]


def _up_to_the_agent(process: psutil.Process) -> list[psutil.Process]:
    """Return a process and its ancestors below this one, or none if it is gone."""
    with suppress(psutil.Error, ValueError):
        line = [process, *process.parents()]
        return line[: line.index(psutil.Process())]
    return []
