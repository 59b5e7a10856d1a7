"""Tracks the position that training has reached, apart from what has been read ahead."""

import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from reknit import units
from reknit.errors import ConfigError
from reknit.records.ordering.batching import BatchPlan, Position, Segment, Step, cut

VERSION = 2
"""The version of a new position. A run keeps the version that it began with, and so its order."""

_USE_BATCHES = "In place of a DataLoader, use reknit.torch.Batches(records, transform=..., num_workers=...)."


class Contents(msgspec.Struct, frozen=True):
    """Identifies the data that a position refers to."""

    kind: str
    records: int | None = None
    files: int | None = None
    digest: str | None = None

    def __str__(self) -> str:
        if self.records is None:
            return "a pipe"
        if self.files is None:
            return f"a dataset of {units.count(self.records, 'sample')}"
        return f"{units.count(self.records, 'record')} in {units.count(self.files, 'file')} ({self.digest})"


class RecordSource(ABC):
    """This rank's steps, in order."""

    contents: Contents
    version = VERSION
    gives_dicts = False
    is_hosts_own = False
    columns: tuple[str, ...] | None = None
    total: int | None = None
    """The records in an epoch, if that can be known."""
    skipped = 0
    heartbeat: Callable[[], object] | None = None
    """`read` calls this while it makes progress without a step to show for it."""

    @abstractmethod
    def seek(self, start: Position, stop: int | None) -> None:
        """Go on from `start`, and end before the epoch `stop`."""

    @abstractmethod
    def read(self) -> Step | None:
        """Return the next step, or None at the end. After an exception, the next call tries it again."""

    def holds(self, contents: Contents, version: int) -> bool:
        """Return whether a position of that version in that data is one in this source."""
        return contents == self.contents

    def adopt(self, contents: Contents, version: int) -> None:
        """From the next seek on, read in the way of a position that this source `holds`."""
        self.contents, self.version = contents, version

    def is_ready(self) -> bool:
        """Return whether `read` can finish without waiting for another process."""
        return True


class Seekable(RecordSource):
    """A source whose `segments` can begin anywhere."""

    def __init__(self, contents: Contents, plan: BatchPlan) -> None:
        self.contents = contents
        self.total = contents.records
        self.plan = plan
        self.seek(Position(), plan.epochs)

    @abstractmethod
    def segments(self, start: Position, stop: int | None) -> Iterable[Segment]:
        """Return the global sequence from `start` up to the epoch `stop`."""

    def share_of(self, step: Step) -> Step:
        return self.plan.share_of(step)

    def seek(self, start: Position, stop: int | None) -> None:
        self._next, self._stop = start, stop
        self._steps: Iterator[Step] | None = None

    def read(self) -> Step | None:
        plan = self.plan
        steps, self._steps = self._steps, None  # A generator that has raised would pass for finished.
        if steps is None:
            segments = self.segments(self._next, self._stop)
            steps = cut(segments, self._next, plan.global_batch_size, plan.last_batch)
        if step := next(steps, None):
            self._next, self._steps = step.end, steps
        return step and self.share_of(step)


class Cursor:
    """A position in a source. A prefetcher may `peek` at later steps, and only `take` moves the position."""

    def __init__(self, source: RecordSource, plan: BatchPlan, where: str) -> None:
        self.source = source
        self.plan = plan
        self.where = where
        self.position = Position()
        self.stop = plan.epochs
        self.taken: Step | None = None
        """The step that led to `position`, unless a seek did."""
        self.is_exhausted = False
        """Whether `take` has reported the end since the last seek."""
        self.buffered_by: str | None = None
        """The step of a `tf.data` pipeline that takes records before training does, if there is one."""
        self._ahead: deque[Step] = deque()
        self._pid = os.getpid()

    def has_read(self, distance: int) -> bool:
        return distance < len(self._ahead)

    def peek(self, distance: int = 0) -> Step | None:
        self._check_process()
        while len(self._ahead) <= distance:
            if (step := self.source.read()) is None:
                return None
            self._ahead.append(step)
        return self._ahead[distance]

    def take(self) -> Step | None:
        self.taken = self.peek() and self._ahead.popleft()
        self.position = self.taken.end if self.taken else max(self.position, Position(self.stop or 0))
        self.is_exhausted = self.taken is None
        return self.taken

    def put_back(self) -> None:
        assert self.taken
        self._ahead.appendleft(self.taken)
        self.position, self.taken = self.taken.start, None

    def seek(self, position: Position, stop: int | None) -> None:
        self._check_process()
        self.position, self.stop, self.taken, self.is_exhausted = position, stop, None, False
        self._ahead.clear()
        self.source.seek(position, stop)

    def _check_process(self) -> None:
        """Refuse to read in a fork, which has no read-ahead threads and a position that is never saved."""
        if os.getpid() != self._pid:
            raise ConfigError(f"Cannot read {self.where} in a process forked from its reader. {_USE_BATCHES}")


def refuse_loader_workers() -> None:
    """Raise in one of several `DataLoader` workers, since each would give all of this rank's records."""
    loading: Any = sys.modules.get("torch.utils.data")
    if loading and (worker := loading.get_worker_info()) and worker.num_workers > 1:
        raise ConfigError(
            f"Each DataLoader worker would repeat the same Records. {_USE_BATCHES} "
            "If each worker has files of its own, pass solo=True."
        )
