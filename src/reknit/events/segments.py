"""Stores the event log as immutable segments of JSON lines, and merges them as they pile up."""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from reknit.events.types import AnyEvent, Event, HostsAssigned, Pace
from reknit.storage import Missing, Store
from reknit.threads import map_all
from reknit.units import MIB

T = TypeVar("T")

EVENTS = "events"

_SEGMENT = re.compile(rf"{EVENTS}/([0-9]+-[0-9a-f]+)-([0-9]+)-([0-9]+)\.jsonl")
_MERGE_EVERY = (256, 16)
_READERS = 16
_READ_AT_ONCE = 4 * MIB
_LATEST_TIME = 1e11  # In the year 5138.


class SegmentWriter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._name = f"{time.time_ns() // 1000}-{secrets.token_hex(4)}"
        self._count = 0
        self._unmerged: list[tuple[int, str, bytes]] = []
        self._obsolete: list[str] = []

    def append(self, events: list[Event]) -> None:
        """Write `events` as a new segment. Every so many segments, it also takes in those before it."""
        last = self._count + 1
        first = last + 1 - next((every for every in _MERGE_EVERY if last % every == 0), 1)
        merged = [segment for segment in self._unmerged if segment[0] >= first]
        data = b"".join(old for _, _, old in merged) + msgspec.json.Encoder().encode_lines(events)
        key = f"{EVENTS}/{self._name}-{first:06}-{last:06}.jsonl"
        self._store.put(key, data)
        self._count = last
        self._obsolete += [old for _, old, _ in merged]
        earlier = self._unmerged[: len(self._unmerged) - len(merged)]
        self._unmerged = [*earlier, (first, key, data)] if last % _MERGE_EVERY[0] else []

    def delete_merged(self) -> None:
        while self._obsolete:
            self._store.delete(self._obsolete[-1])
            self._obsolete.pop()


class LogSegment(NamedTuple):
    key: str
    size: int
    writer: str
    is_full: bool
    """No later segment will take it in."""


class LogListing:
    """The log as of one listing."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.sizes = store.list(EVENTS)
        self.segments = segments = list(covering(self.sizes))
        """Each writer's in order, the earliest writer's first."""
        self.settled = len(segments)
        """How many come before those that the last writer may yet merge."""
        while self.settled and (last := segments[self.settled - 1]).writer == segments[-1].writer:
            if last.is_full:
                break
            self.settled -= 1

    def events(self, start: int = 0) -> Iterator[Event]:
        """Yield the events from a segment on, with only a few segments in memory."""
        # These are read first, or a running job would merge them during every long read.
        newest = self._read(self.segments[self.settled :])
        yield from self.events_in(self.segments[start : self.settled])
        yield from _decoded(newest)

    def events_in(self, segments: Sequence[LogSegment]) -> Iterator[Event]:
        while segments:
            count = count_within(segments, _READ_AT_ONCE)
            yield from _decoded(self._read(segments[:count]))
            segments = segments[count:]

    def _read(self, segments: Sequence[LogSegment]) -> list[bytes]:
        return map_all(
            lambda each: bytes(self.store.read(each.key, 0, each.size)), segments, threads=_READERS
        )


def read_log(store: Store, read: Callable[[LogListing], T]) -> T:
    """Return what `read` makes of the log. It starts again if a segment was merged after the listing."""
    while True:
        with suppress(Missing):
            return read(LogListing(store))


def count_within(segments: Sequence[LogSegment], nbytes: int) -> int:
    """Return how many of the first segments it takes to reach `nbytes`, or the number of all."""
    for count, segment in enumerate(segments, 1):
        if (nbytes := nbytes - segment.size) <= 0:
            return count
    return len(segments)


def _decoded(contents: list[bytes]) -> Iterator[Event]:
    decode = msgspec.json.Decoder(AnyEvent).decode
    for data in contents:
        for line in data.splitlines():
            try:
                _check(event := decode(line), line)
            except (msgspec.DecodeError, ValueError, RecursionError):  # Damaged, or from a newer release.
                continue
            yield event


def _check(event: Event, line: bytes) -> None:
    """Raise `ValueError` for what no writer stores. A line has no hash that would show damage."""
    if b'"time"' not in line or not 0 <= event.time < _LATEST_TIME:  # The default is the reader's own time.
        raise ValueError("the time is missing or impossible")
    if isinstance(event, Pace):
        for text in event.metrics.values():
            float(text)
    elif isinstance(event, HostsAssigned):
        places = *event.training, *event.waiting, *event.before
        if not all(0 <= each < len(event.names) for each in places):
            raise ValueError("a host has no name")


def covering(sizes: dict[str, int]) -> Iterator[LogSegment]:
    """Yield the segments, less those that a merged one repeats."""
    matches = filter(None, map(_SEGMENT.fullmatch, sizes))
    covered: defaultdict[str, int] = defaultdict(int)
    for match in sorted(matches, key=lambda match: (match[1], int(match[2]), -int(match[3]))):
        key, writer, first, last = match[0], match[1], int(match[2]), int(match[3])
        if last > covered[writer]:
            covered[writer] = last
            yield LogSegment(key, sizes[key], writer, is_full=last - first + 1 == _MERGE_EVERY[0])
