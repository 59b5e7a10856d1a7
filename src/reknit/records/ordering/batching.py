"""Cuts epochs into batches, and picks this rank's share of each."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from reknit import units
from reknit.arguments import one_of, whole_number
from reknit.cluster.discovery import rank_and_size
from reknit.errors import ConfigError

LastBatch = Literal["carry", "short", "drop"]

_LARGEST_BATCH = 1 << 24
_LARGEST_REPEATING_BATCH = 1 << 16


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0
    """How many records of that epoch have gone to all ranks together."""
    digest: int = 0
    """For a pipe, a hash of those records in any order, or 0 if that is not known."""


class Step(NamedTuple):
    items: list[Any]
    start: Position
    end: Position
    slots: list[int] | None = None
    """Where in the global batch the items are, unless the ranks take its slots in turn."""
    size: int = 0
    """In a rank's share: how many records the whole batch has, or 0 if that is not known."""


class Segment(NamedTuple):
    """The next items of the global sequence. Those that this rank will not take may be anything."""

    items: list[Any]
    ends_epoch: bool


class Span(NamedTuple):
    """The places of one epoch that go into batches."""

    epoch: int
    first: int
    end: int
    slot: int
    """Where in its batch the first of them goes."""
    limit: int
    """The place, counted on into later epochs, that no batch of this epoch reaches past."""


@dataclass(frozen=True)
class BatchPlan:
    global_batch_size: int
    shuffle: bool
    seed: int
    epochs: int | None
    last_batch: LastBatch
    rank: int
    ranks: int
    is_solo: bool = False

    @classmethod
    def checked(
        cls,
        *,
        global_batch_size: int,
        shuffle: bool,
        seed: int,
        epochs: int | None,
        last_batch: LastBatch,
        solo: bool,
    ) -> "BatchPlan":
        rank, ranks = (0, 1) if solo else rank_and_size()
        if whole_number(global_batch_size, "global_batch_size") < ranks:
            raise ConfigError(
                f"global_batch_size is {global_batch_size}, too few for {ranks} ranks. "
                "It counts the records of all ranks together."
            )
        if shuffle not in (False, True):
            raise ConfigError(f"shuffle is True or False, not {shuffle!r}. It needs no buffer size.")
        return cls(
            global_batch_size=min(int(global_batch_size), 1 << 60),
            shuffle=bool(shuffle),
            seed=whole_number(seed, "seed", least=0),
            epochs=None if epochs is None else whole_number(epochs, "epochs"),
            last_batch=one_of(last_batch, get_args(LastBatch), "last_batch"),
            rank=rank,
            ranks=ranks,
            is_solo=bool(solo),
        )

    def check_epoch(self, total: int, where: str) -> None:
        """Refuse an epoch that has no batch, which would make an endless iterator spin."""
        if not total:
            raise ConfigError(f"There is no record in {where}.")
        self.check_size(total, where)
        if self.last_batch == "drop" and total < self.global_batch_size:
            raise ConfigError(
                f'last_batch="drop" leaves nothing of {where}, which has {units.count(total, "record")} '
                f"for batches of {self.global_batch_size}."
            )

    def check_size(self, total: int | None, where: str) -> None:
        """Refuse a batch that would fill the memory before it is complete. A pipe has no `total`."""
        size = self.global_batch_size
        if total and (self.epochs or self.last_batch != "carry"):
            size = min(size, total * (self.epochs or 1) if self.last_batch == "carry" else total)
        if size > _LARGEST_BATCH:
            problem = f"and a batch can have at most {_LARGEST_BATCH:,} records"
        elif total and size > max(_LARGEST_REPEATING_BATCH, 100 * total):
            problem = f"and {where} has only {units.count(total, 'record')}"
        else:
            return
        raise ConfigError(
            f"global_batch_size is {self.global_batch_size:,}, {problem}. It counts the records of one step."
        )

    def spans(self, start: Position, stop: int | None, total: int) -> Iterator[Span]:
        """Yield the span of each epoch of `total` records, from `start` up to the epoch `stop`."""
        first, slot = start.offset, 0
        for epoch in epochs_between(start, stop):
            left_over = (slot + total - first) % self.global_batch_size
            end = limit = total - (left_over if self.last_batch == "drop" else 0)
            if self.last_batch == "carry":
                limit = total + self.global_batch_size if stop is None else total * (stop - epoch)
            yield Span(epoch, first, end, slot, limit)
            first, slot = 0, left_over if self.last_batch == "carry" else 0

    def share_of(self, step: Step) -> Step:
        return Step(step.items[self.rank :: self.ranks], step.start, step.end, size=len(step.items))


def epochs_between(start: Position, stop: int | None) -> Iterable[int]:
    return itertools.count(start.epoch) if stop is None else range(start.epoch, stop)


def cut(segments: Iterable[Segment], start: Position, size: int, last_batch: LastBatch) -> Iterator[Step]:
    """Yield batches of `size`, from segments that begin at `start`."""
    batch: list[Any] = []
    epoch, offset = start.epoch, start.offset
    for items, ends_epoch in segments:
        at = 0
        while len(items) - at >= (room := size - len(batch)):
            batch += items[at : at + room]
            at += room
            is_done = ends_epoch and at == len(items)
            end = Position(epoch + 1) if is_done else Position(epoch, offset + at)
            yield Step(batch, start, end)
            batch, start = [], end
        batch += items[at:]
        offset += len(items)
        if ends_epoch:
            epoch, offset = epoch + 1, 0
            if last_batch != "carry":
                if batch and last_batch == "short":
                    yield Step(batch, start, Position(epoch))
                batch, start = [], Position(epoch)
    if batch:
        yield Step(batch, start, Position(epoch))
