"""Gives one rank its steps from a pipe.

A thread in each rank takes part in rounds, whatever the script does. So one rank may peek alone, and only a
call that needs a batch ever waits. Records go from a host's reader to its other ranks in files.
"""

import os
import socket
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

import msgspec
from msgspec.structs import replace

from reknit import units
from reknit.cluster.discovery import join_group
from reknit.cluster.group import ControlGroup, RoundType
from reknit.errors import DataError, PeerError, StateError
from reknit.ipc.runtime_dir import current_runtime_dir
from reknit.records.formats.options import ReadOptions
from reknit.records.ordering.batching import BatchPlan, Position, Step
from reknit.records.ordering.cursor import Contents, RecordSource
from reknit.records.pipes.kinds import Pipe
from reknit.records.pipes.protocol import Decision, RankReport, ReaderReport, decide
from reknit.records.pipes.reader import READ_AHEAD, PipeReader, memory_of
from reknit.threads import in_background

_POLL_INTERVAL = 0.2
_MIN_PEER_TIMEOUT = 60.0  # Other ranks may start much later than a writer may pause.

_FIND_READERS: RoundType[str, list[int]] = RoundType(str, list[int])
_ROUND: RoundType[RankReport, Decision] = RoundType(RankReport, Decision)
_STEPS = msgspec.msgpack.Decoder(list[Step])


class PipeSource(RecordSource):
    def __init__(
        self, pipe: Pipe, read_options: ReadOptions, plan: BatchPlan, allows_reorder: bool, timeout: float
    ) -> None:
        self.gives_dicts = read_options.framing().gives_dicts
        self.contents = Contents("pipe")
        self.is_hosts_own = not pipe.is_replicated
        self._allows_reorder = allows_reorder
        self._pipe = pipe
        self._options = read_options
        self._plan = plan
        self._timeout = timeout
        self._peer_timeout = max(timeout, _MIN_PEER_TIMEOUT)
        self._group = ControlGroup.solo() if plan.ranks == 1 else join_group(self._peer_timeout)
        self._reader: PipeReader | None = None
        self._sent = 0
        self._skipped_before = 0

        self._changed = threading.Condition()
        """Guards all that follows."""
        self._seeks = 0
        self._range = Position(), plan.epochs
        self._is_wanted = False
        self._is_closed = False
        self._decision = Decision()
        self._steps: deque[Step] = deque()
        self._buffered = 0
        self._taken = 0
        # `read` raises this thread's error.
        self._rounds = in_background(self._run_rounds)

    def seek(self, start: Position, stop: int | None) -> None:
        with self._changed:
            self._seeks += 1
            self._range, self._is_wanted = (start, stop), False

    def is_ready(self) -> bool:
        with self._changed:
            return self._decision.seeks == self._seeks and self._taken < self._decision.released

    def read(self) -> Step | None:
        started = time.monotonic()
        with self._changed:
            self._is_wanted, discarded = True, self._decision.discarded
            while not self.is_ready():
                if self._is_at_end():
                    return None
                if discarded != self._decision.discarded:  # A long resume is no stall.
                    started, discarded = time.monotonic(), self._decision.discarded
                    if self.heartbeat:
                        self.heartbeat()
                self._check_deadline(time.monotonic() - started)
                self._changed.notify_all()
                self._changed.wait(_POLL_INTERVAL)
            step = self._steps.popleft()
            self._taken += 1
            self._buffered -= memory_of(step)
            return step

    def close(self) -> None:
        self._is_closed = True  # It takes no lock, since the garbage collector calls this from any thread.
        if self._reader:
            self._reader.cancel()

    def _is_at_end(self) -> bool:
        if self._decision.seeks == self._seeks and self._decision.has_ended:
            if self._decision.error:
                raise (StateError if self._decision.is_final else DataError)(self._decision.error)
            return True
        if self._rounds.done():
            cause = self._rounds.exception() or "Another rank has dropped its Records."
            raise PeerError(f"Cannot read {self._pipe.name} with the other ranks. {cause}")
        return False

    def _check_deadline(self, waited: float) -> None:
        """Raise if the pipe has kept training waiting too long. A round has a deadline of its own."""
        lasted, message = self._decision.delay or (0, "")
        if min(waited, lasted) >= (self._peer_timeout if lasted == float("inf") else self._timeout):
            verb = "lower" if self._plan.epochs else "pass"
            ending = "" if self._plan.epochs == 1 else f" If the data is over, {verb} `epochs`."
            raise DataError(
                f"Gave up on {self._pipe.name} after {units.duration(waited)}. {message}. "
                f"Look after the writer, or raise `timeout`.{ending}"
            )

    def _run_rounds(self) -> None:
        activity = "read the pipe"
        owners = self._group.gather_broadcast(
            _FIND_READERS, activity, self._identity, lambda seen: [*map(seen.index, seen)], self._peer_timeout
        )
        served = [rank for rank, owner in enumerate(owners) if owner == self._group.rank]
        try:
            while not self._decision.is_closed:
                decision = self._group.gather_scatter(
                    _ROUND,
                    activity,
                    lambda: self._report(served),
                    lambda reports: decide(reports, owners, self._decision.seeks),
                    self._peer_timeout,
                )
                self._apply(decision, served)
        finally:
            self.close()

    def _identity(self) -> str:
        status = self._pipe.status()
        host = socket.gethostname(), os.environ.get("GROUP_RANK")
        return ascii((*host, status.st_dev, status.st_ino))

    def _report(self, served: list[int]) -> RankReport:
        with self._changed:
            if self._is_idle():
                self._changed.wait(_POLL_INTERVAL)
        reading = self._distribute(self._reader, served) if self._reader else None
        with self._changed:
            return RankReport(self._seeks, self._is_wanted, self._is_full(), self._is_closed, reading)

    def _is_full(self) -> bool:
        return self._buffered >= READ_AHEAD and len(self._steps) > 2

    def _is_idle(self) -> bool:
        decision = self._decision
        if decision.seeks != self._seeks:
            return not self._is_wanted or decision.delay is not None
        return decision.has_ended or (self._is_full() and self.is_ready())

    def _distribute(self, reader: PipeReader, served: list[int]) -> ReaderReport:
        if self._decision.is_paused or self._decision.has_ended:
            return self._progress(reader)
        steps, has_ended, error = reader.collect(_POLL_INTERVAL / 4)
        self._sent += len(steps)
        shares = {rank: [reader.share_of(step, rank) for step in steps] for rank in served}
        self._receive(shares.pop(self._group.rank))
        steps_files = {rank: _write_steps(share) for rank, share in shares.items() if share}
        return replace(self._progress(reader), has_ended=has_ended, error=error, steps_files=steps_files)

    def _progress(self, reader: PipeReader) -> ReaderReport:
        return ReaderReport(
            self._sent,
            silence=reader.silence(),
            skipped=reader.skipped,
            discarded=reader.discarded,
            is_final=reader.is_final,
            columns=reader.framing.columns,
            samples=reader.samples,
        )

    def _apply(self, decision: Decision, served: list[int]) -> None:
        if decision.steps_file:
            self._receive(_read_steps(decision.steps_file))
        with self._changed:
            is_new = decision.seeks != self._decision.seeks
            if self._decision.has_ended and not is_new:
                decision.has_ended, decision.error = True, self._decision.error
                decision.is_final = self._decision.is_final
            if self._reader and (is_new or decision.has_ended):
                self._reader.cancel()
            if is_new:
                self._steps.clear()
                self._buffered = self._taken = self._sent = 0
                self._skipped_before = self.skipped
                if served:
                    options = self._options.in_version_1() if self.version == 1 else self._options
                    self._reader = PipeReader(
                        self._pipe, options, self._plan, served, *self._range, self._allows_reorder
                    )
            self.columns = decision.columns or self.columns
            self._decision, self.skipped = decision, self._skipped_before + decision.skipped
            self._changed.notify_all()

    def _receive(self, steps: list[Step]) -> None:
        with self._changed:
            self._steps += steps
            self._buffered += sum(map(memory_of, steps))


def _write_steps(steps: list[Step]) -> str:
    # The agent clears this folder, even if the rank that should read the file is killed first.
    runtime_dir = current_runtime_dir()
    folder = runtime_dir and Path(runtime_dir).parent
    with tempfile.NamedTemporaryFile(prefix="reknit-pipe-", dir=folder, delete=False) as file:
        file.write(msgspec.msgpack.encode(steps))
    return file.name


def _read_steps(path: str) -> list[Step]:
    with open(path, "rb") as file:
        os.unlink(path)
        return _STEPS.decode(file.read())
