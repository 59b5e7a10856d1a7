"""The one thread on a host that reads a pipe, and cuts it into that host's batches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import xxhash

from reknit import units
from reknit.errors import DataError, ReknitError, StateError
from reknit.records.formats.options import ReadOptions
from reknit.records.formats.scanner import RecordRun, Scanner
from reknit.records.ordering import order
from reknit.records.ordering.batching import BatchPlan, Position, Segment, Step, cut, epochs_between
from reknit.records.pipes.fifo import CancellableWait, Cancelled
from reknit.records.pipes.kinds import Pipe
from reknit.threads import spawn

READ_AHEAD = 16 * units.MIB

_SHUFFLED_BYTES = 32 * units.MIB
_SHUFFLED_RECORDS = 1 << 16
_DIGESTS = 1 << 63
_SAMPLES_KEPT = 64

_readers: dict[str, "PipeReader"] = {}

log = logging.getLogger("reknit")


def memory_of(step: Step) -> int:
    """Estimate the bytes that a step takes in memory."""
    return sum(map(len, _as_bytes(step.items))) + 64 * len(step.items) + 4096


def _as_bytes(records: list[Any]) -> list[bytes]:
    """Return the records, or for tar samples, their keys and files."""
    if records and isinstance(records[0], dict):
        return [
            each if isinstance(each, bytes) else ascii(each).encode()
            for sample in records
            for each in sample.values()
        ]
    return records


def _digest_of(records: list[Any], before: int) -> int:
    """Add records to a hash that does not depend on their order."""
    return sum(map(xxhash.xxh3_64_intdigest, _as_bytes(records)), before) % _DIGESTS


class PipeReader:
    """Reads from `start` to the epoch `stop`, for the `ranks` of this host."""

    def __init__(
        self,
        pipe: Pipe,
        read_options: ReadOptions,
        plan: BatchPlan,
        ranks: list[int],
        start: Position,
        stop: int | None,
        allows_reorder: bool,
    ) -> None:
        self.is_final = False
        """Whether the error would only come again after a restart."""
        self.samples: dict[int, int] = {}
        self.skipped = 0
        self.discarded = 0
        """How many records it has read past on the way to `start`."""
        self._pipe = pipe
        self._read_options = read_options
        self.framing = read_options.framing()
        self._plan = plan
        self._allows_reorder = allows_reorder
        self._digest = 0
        # A pipe that has only this host's data fills only this host's slots of a batch.
        owners = [slot % plan.ranks for slot in range(plan.global_batch_size)]
        owners = [rank for rank in owners if pipe.is_replicated or rank in ranks]
        self._size = len(owners)
        self._ranks = owners[: len(set(owners))]
        self._waiter = CancellableWait()
        self._changed = threading.Condition()
        self._steps: deque[Step] = deque()
        self._buffered = 0
        self._has_ended = False
        self._error: str | None = None
        if older := _readers.get(pipe.name):
            older.cancel(f"A newer Records has taken {pipe.name} over. A pipe has one reader at a time.")
        _readers[pipe.name] = self
        spawn(f"reading {pipe.name}", lambda: self._run(start, stop))

    def cancel(self, error: str | None = None) -> None:
        # The error goes first, or the cancelled thread could report a plain end of the data before it.
        self._end(error)
        self._waiter.cancelled.set()

    def collect(self, timeout: float) -> tuple[list[Step], bool, str | None]:
        """Return the steps that are ready, whether they are the last, and if so any error."""
        with self._changed:
            self._changed.wait_for(lambda: self._steps or self._has_ended, timeout)
            steps, self._steps, self._buffered = list(self._steps), deque(), 0
            self._changed.notify_all()
            return steps, self._has_ended, self._error

    def share_of(self, step: Step, rank: int) -> Step:
        # Other hosts may fill other slots, and a short batch here says nothing of theirs.
        elsewhere = self._plan.global_batch_size - self._size
        size = len(step.items) + elsewhere if len(step.items) == self._size or not elsewhere else 0
        return step._replace(items=step.items[self._ranks.index(rank) :: len(self._ranks)], size=size)

    def silence(self) -> tuple[float, str] | None:
        """Return for how long the pipe has given nothing, and the message for that."""
        waiting = self._waiter.waiting
        return waiting and (time.monotonic() - waiting[0], waiting[1])

    def _run(self, start: Position, stop: int | None) -> None:
        try:
            with suppress(Cancelled), closing(self._segments(start, stop)) as segments:
                for number, step in enumerate(cut(segments, start, self._size, self._plan.last_batch), 1):
                    self._offer(self._with_digests(step, number))
        except ReknitError as failure:
            self.is_final = isinstance(failure, StateError)
            self._end(str(failure))
        except Exception as failure:  # noqa: BLE001
            self._end(f"Cannot read {self._pipe.name}: {failure}.")
        else:
            self._end(None)

    def _with_digests(self, step: Step, number: int) -> Step:
        """Note in the positions which records of the epoch have come, so that a resume can check that."""
        start, end = step.start, step.end
        before = self._digest if start.offset else 0
        if end.epoch == start.epoch:
            self._digest = _digest_of(step.items, before)
        else:
            self._digest = _digest_of(step.items[len(step.items) - end.offset :], 0)
        if self._pipe.is_replicated and (number == 1 or end.epoch > start.epoch or not start.offset):
            recent = list(self.samples.items())[-_SAMPLES_KEPT:]
            self.samples = dict(
                [*recent, (number, xxhash.xxh3_64_intdigest(b"".join(_as_bytes(step.items))))]
            )
        return Step(step.items, start._replace(digest=before), end._replace(digest=self._digest))

    def _check_skipped(self, name: str, start: Position, seen: int) -> None:
        """Raise unless what was read past is what had been trained on. Older positions cannot tell."""
        if seen < start.offset:
            problem = (
                f"ended after {units.count(seen, 'record')}, before the saved position of {start.offset:,}"
            )
            result = f"The rest of epoch {start.epoch} is left out."
        elif start.digest not in (0, self._digest):
            problem = f"does not start with the {units.count(start.offset, 'record')} that it gave before"
            result = f"Epoch {start.epoch} will repeat some records and miss others."
        else:
            return
        if start.digest and not self._allows_reorder:
            raise StateError(
                f"Cannot resume: {name} {problem}. Its writer must send each host an epoch in the same order "
                "each time, so leave shuffling to shuffle=True, not to `shuf` or ShuffleConfig. To go on "
                'with some records of this epoch repeated and others missed, pass on_reorder="continue".'
            )
        log.warning("%s %s. %s", name, problem, result)

    def _offer(self, step: Step) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._buffered < READ_AHEAD or self._has_ended)
            if self._has_ended:
                raise Cancelled
            self._steps.append(step)
            self._buffered += memory_of(step)
            self._changed.notify_all()

    def _end(self, error: str | None) -> None:
        with self._changed:
            if not self._has_ended:
                self._has_ended, self._error = True, error
                self._changed.notify_all()

    def _segments(self, start: Position, stop: int | None) -> Generator[Segment, None, None]:
        for epoch in epochs_between(start, stop):
            seen, consumed = 0, start.offset if epoch == start.epoch else 0
            with self._pipe.open(epoch, self._waiter) as (name, chunks):
                if consumed:
                    log.warning("Skipping %s of %s to resume.", units.count(consumed, "record"), name)
                for records in self._shuffled(self._scan(name, chunks), epoch):
                    if skipped := records[: max(0, consumed - seen)]:
                        self.discarded += len(skipped)
                        self._digest = _digest_of(skipped, self._digest)
                        if self.discarded == consumed:
                            self._check_skipped(name, start, consumed)
                    yield Segment(records[len(skipped) :], ends_epoch=False)
                    seen += len(records)
            if seen < (self._size if self._plan.last_batch == "drop" else 1):
                raise DataError(
                    f"{name} ended after {units.count(seen, 'record')}, with no batch. See its writer."
                )
            if seen < consumed:
                self._check_skipped(name, start, seen)
            yield Segment([], ends_epoch=True)

    def _scan(self, name: str, chunks: Iterable[bytes]) -> Iterator[RecordRun]:
        scanner = Scanner(name, self.framing, skips_damage=self._read_options.skips_damage)
        before = self.skipped
        for run in scanner.scan(chunks):
            self.skipped, self.framing = before + scanner.skipped, scanner.framing
            yield run
        self.skipped = before + scanner.skipped

    def _shuffled(self, runs: Iterable[RecordRun], epoch: int) -> Iterator[list[Any]]:
        if not self._plan.shuffle:
            yield from (run.records for run in runs)
            return
        for number, pool in enumerate(_pools(runs)):
            places = order.permutation(len(pool), self._plan.seed, epoch, "pipe", number)
            yield [pool[place] for place in places.tolist()]


def _pools(runs: Iterable[RecordRun]) -> Iterator[list[Any]]:
    """Group records for shuffling. The groups depend on the records alone, never on how they arrived."""
    pool: list[Any] = []
    nbytes = 0
    for run in runs:
        for record in run.records:
            pool.append(record)
            nbytes += len(record) if isinstance(record, bytes) else sum(map(len, record.values()))
            if nbytes >= _SHUFFLED_BYTES or len(pool) == _SHUFFLED_RECORDS:
                yield pool
                pool, nbytes = [], 0
    yield pool
