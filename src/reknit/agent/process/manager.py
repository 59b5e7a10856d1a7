"""Starts, signals and watches this host's workers and standbys."""

import errno
import os
import secrets
import selectors
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from reknit.agent.output.console import Console
from reknit.agent.process.child import Child, python_command, scratch_dir
from reknit.agent.process.environment import HostServices, context_of, environment_of
from reknit.agent.process.leftovers import Leftovers
from reknit.agent.process.logs import LogWriter
from reknit.agent.process.oom import oom_kills
from reknit.agent.process.reaper import HANDLED_SIGNALS, Reaper, adopt_orphans
from reknit.agent.process.standby import Standby, relocated, roots_of
from reknit.agent.process.streams import StreamRouter
from reknit.agent.process.worker import WorkerProcess
from reknit.agent.protocol import JOB_DIRECTORY, Exited, Heartbeat, Imports, Signalled, Start, Started
from reknit.agent.spec import WorkerSpec
from reknit.cluster.membership import Member, Membership
from reknit.errors import EXIT_FAILED
from reknit.events.types import Entered, Event
from reknit.ipc import runtime_dir
from reknit.ipc.messages import Imported, Raised, WorkerCommand
from reknit.text import printable

HEARTBEAT_EVERY = 0.5

_Slot = tuple[str, int]
"""A role, and a place among this host's processes of that role. It stays when the ranks change."""
_WAKEUP = object()


class ProcessManager:
    """Runs on the main thread alone."""

    def __init__(self, spec: WorkerSpec, console: Console, log_dir: Path, wakeup_fd: int) -> None:
        """Have `poll` also return when `wakeup_fd` is readable."""
        self.watches_activity = False
        self.leftovers = Leftovers()
        self._workers: dict[int, WorkerProcess] = {}
        self._spec = spec
        self._logs = LogWriter(log_dir)
        self._router = StreamRouter(spec.job.torchrun, console, self._logs)
        self._runtime_dirs = scratch_dir() / f"reknit-{secrets.token_hex(8)}-"
        self._reaper = Reaper(str(self._runtime_dirs))
        adopt_orphans()
        self._can_fork = not spec.job.cold and spec.job.max_restarts > 0
        self._standbys: dict[_Slot, Standby] = {}
        self._environments: dict[int, dict[str, str]] = {}
        self._selector = selectors.DefaultSelector()
        self._signals = self._listen_for_signals()
        self._selector.register(wakeup_fd, selectors.EVENT_READ, _WAKEUP)
        self._next_heartbeat = 0.0
        self._oom_kills = 0

    @property
    def is_warming(self) -> bool:
        return any(standby.is_alive and not standby.is_ready for standby in self._standbys.values())

    @property
    def alive(self) -> list[int]:
        return [rank for rank, worker in self._workers.items() if worker.is_alive]

    def start(self, start: Start, services: HostServices) -> list[Event]:
        """Start workers. Return `Started`, and then the failure of each that could not be started."""
        self._spec = replace(self._spec, ranks=start.membership.ranks)
        start = _with_own_directory(start, self._spec.job.dir)
        started, failures = Started({}, is_warm=True), list[Event]()
        self._oom_kills = oom_kills()
        self._can_fork &= not start.is_cold
        for rank in self._spec.own_ranks if start.ranks is None else start.ranks:
            if replaced := self._workers.pop(rank, None):
                self._forget(replaced)
            try:
                started.is_warm &= self._start(rank, start, services)
                started.pids[rank] = self._workers[rank].pid or 0
            except OSError as error:
                message = printable(self._explain(rank, error))
                raised = Raised(
                    kind="OSError", message=message, is_ours=True, final_status=EXIT_FAILED, rank=rank
                )
                failures += [raised, Exited(EXIT_FAILED, rank=rank)]
        return [started, *failures]

    def warm_up(self, ranks: Iterable[int]) -> None:
        """Start a standby for each rank that lacks one, now that its imports are known."""
        for rank in self._workers.keys() & ranks:
            self._start_standby(self._slot_of(rank), self._workers[rank].imports, self._environments[rank])

    def imports(self) -> Imports:
        """Return what this host's workers have imported, or the standbys that they were forked from."""
        found = []
        for rank in sorted(self._workers.keys() & self._spec.own_workers):
            source = self._standbys.get(self._slot_of(rank)) or self._workers[rank]
            found.append(list(source.imports))
        return Imports(found, roots_of(self._spec.job))

    def preload(self, imports: Imports, ip: str) -> None:
        """Start standbys on a host that does not train, from the imports of one that does."""
        spec, own = self._spec, self._spec.nodes.own_id
        member = Member(["worker"] * len(imports.workers), ip, [0] * (len(imports.workers) + 1))
        start = Start("", 0, Membership("", {own: member}, own), 0)
        spec = replace(spec, ranks=start.membership.ranks)
        for rank, theirs in enumerate(imports.workers):
            ours = relocated(theirs, imports.roots, roots_of(spec.job))
            self._start_standby(("worker", rank), ours, environment_of(spec, rank, start))

    def poll(self, timeout: float) -> list[Event]:
        """Wait for something to happen, at most until the timeout or the next heartbeat."""
        ready = self._selector.select(max(0, min(timeout, self._next_heartbeat - time.monotonic())))
        events: list[Event] = []
        for source in dict.fromkeys(key.data for key, _ in ready if key.data is not _WAKEUP):
            events += self._take_signals() if source is None else self._pump(source)
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_EVERY
            is_watched = self.watches_activity
            events.append(
                Heartbeat({rank: self._workers[rank].tick(is_watched=is_watched) for rank in self.alive})
            )
        return events

    def send(self, ranks: Iterable[int], number: int) -> None:
        for rank in self._workers.keys() & ranks:
            self._workers[rank].send(number)
            if self._workers[rank].is_stopped:
                self._workers[rank].send(signal.SIGCONT)

    def kill(self, ranks: Iterable[int]) -> None:
        for rank in self._workers.keys() & ranks:
            self._workers[rank].kill()

    def tell(self, ranks: Iterable[int], command: WorkerCommand) -> None:
        for rank in self._workers.keys() & ranks:
            self._workers[rank].tell(command)

    def mute(self) -> None:
        for worker in self._workers.values():
            worker.is_muted = True

    def stacks(self) -> dict[int, str]:
        living = [self._workers[rank] for rank in self.alive]
        for worker in living:
            worker.ask_for_stacks()
        dumps: dict[int, str] = {}
        deadline = time.monotonic() + 2
        while True:  # Wait until every dump has stopped growing.
            time.sleep(0.05)
            before, dumps = dumps, {worker.rank: worker.stacks() for worker in living}
            if (dumps == before and all(dumps.values())) or time.monotonic() > deadline:
                break
        for worker in living:
            worker.log(f"--- reknit: stacks of all threads\n{dumps[worker.rank]}".encode())
        return dumps

    def clear(self) -> None:
        """Forget the workers, and end whatever they left running."""
        workers, self._workers = self._workers, {}
        for worker in workers.values():
            worker.kill()
            worker.flush()
            self._forget(worker)
        self.leftovers.kill({self._reaper.pid, *(standby.pid for standby in self._standbys.values())})

    def close(self) -> None:
        for slot in list(self._standbys):
            self._drop_standby(slot)
        self.clear()
        self._logs.close()
        self._reaper.finish()

    def _start(self, rank: int, start: Start, services: HostServices) -> bool:
        """Start one worker, and return whether it was forked from a standby."""
        spec = self._spec
        context, command = context_of(spec, rank, start, services), spec.command(rank)
        environment = self._environments[rank] = environment_of(spec, rank, start)
        streams = self._router.open(name := spec.ranks.name(rank), spec.own_ranks.index(rank), environment)
        worker = WorkerProcess(self._runtime_dirs, rank, name, context, streams, self._logs)
        environment[runtime_dir.RUNTIME_DIR] = str(worker.runtime_dir)
        if (slot := self._slot_of(rank)) in self._standbys and self._can_fork:
            worker.pid = worker.group = self._standbys[slot].fork(command, environment)
        if not (is_warm := worker.pid is not None):
            self._drop_standby(slot)
            if spec.job.torchrun.no_python and not spec.ranks.is_tf_server(rank):
                worker.spawn_program(command, environment)
            else:
                worker.spawn(python_command("main", command), environment)
        if rank == spec.ranks.evaluator:
            worker.lower_priority()
        self._workers[rank] = worker
        self._watch(worker)
        return is_warm

    def _slot_of(self, rank: int) -> _Slot:
        role_of = self._spec.ranks.role_of
        return role_of(rank), [each for each in self._spec.own_ranks if role_of(each) == role_of(rank)].index(
            rank
        )

    def _start_standby(self, slot: _Slot, imports: list[Imported], environment: dict[str, str]) -> None:
        if self._can_fork and slot not in self._standbys and any(each.module != "numpy" for each in imports):
            with suppress(OSError):  # Then a restart is cold.
                self._standbys[slot] = Standby(self._runtime_dirs, imports, environment)
                self._watch(self._standbys[slot])

    def _explain(self, rank: int, error: OSError) -> str:
        if error.errno == errno.E2BIG:
            name, value = max(self._environments[rank].items(), key=lambda each: len(each[1]))
            cause = f"The longest of its variables, {name}, has {len(value):,} characters."
        elif error.errno in (errno.ENOSPC, errno.EDQUOT) or str(error.filename).startswith(
            str(self._runtime_dirs.parent)
        ):
            cause = (
                f"It needs a few small files in {self._runtime_dirs.parent}. Make room there, or set TMPDIR."
            )
        else:
            cause = ""
        return f"It could not be started: {error.strerror}. {cause}".strip()

    def _pump(self, child: WorkerProcess | Standby) -> Iterator[Event]:
        if isinstance(child, Standby):
            if child in self._standbys.values():
                child.pump()
            return
        child.pump()
        for report in child.reports():
            report.rank = child.rank
            child.note_report(report)
            if isinstance(report, Imported):
                child.imports.append(report)
                continue
            if isinstance(report, Entered) and report.directory == self._spec.job.dir:
                report.directory = JOB_DIRECTORY
            if isinstance(report, Raised):
                report.step = child.counter.read().step
            yield report

    def _take_signals(self) -> Iterator[Event]:
        yield from (Signalled(number) for number in os.read(self._signals, 4096) if number != signal.SIGCHLD)
        children = {
            child.pid: child
            for child in (*self._workers.values(), *self._standbys.values())
            if child.is_alive
        }
        with suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                child, status = children.get(change[0]), change[1]
                if child and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                    child.is_stopped = os.WIFSTOPPED(status)
                elif isinstance(child, WorkerProcess) and child.follow_python():
                    children[child.pid] = child
                elif child:
                    child.status = os.waitstatus_to_exitcode(status)
                    child.signal_group(signal.SIGKILL)
                    if isinstance(child, WorkerProcess):
                        yield from self._pump(child)
                        child.flush()
                        is_oom = child.status == -signal.SIGKILL and oom_kills() > self._oom_kills
                        stderr_tail, step = (
                            printable(child.stderr_tail),
                            child.counter.read().step,
                        )
                        yield Exited(child.exit_status(), stderr_tail, is_oom, step, rank=child.rank)

    def _listen_for_signals(self) -> int:
        ours, pythons = os.pipe()
        os.set_blocking(pythons, False)
        signal.set_wakeup_fd(pythons, warn_on_full_buffer=False)
        for number in (*HANDLED_SIGNALS, *self._spec.job.torchrun.signals, signal.SIGCHLD):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda number, frame: None)
        self._selector.register(ours, selectors.EVENT_READ)
        return ours

    def _watch(self, child: Child) -> None:
        for fd in child.pipes.values():
            self._selector.register(fd, selectors.EVENT_READ, child)

    def _forget(self, child: Child) -> None:
        for fd in child.pipes.values():
            self._selector.unregister(fd)
        child.close()

    def _drop_standby(self, slot: _Slot) -> None:
        if standby := self._standbys.pop(slot, None):
            standby.kill()
            self._forget(standby)


def _with_own_directory(start: Start, directory: str | None) -> Start:
    failure = start.history.last_failure
    if not (failure and directory and failure.directory == JOB_DIRECTORY):
        return start
    history = structs.replace(start.history, last_failure=structs.replace(failure, directory=directory))
    return structs.replace(start, history=history)
