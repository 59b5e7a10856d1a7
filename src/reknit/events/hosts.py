"""Works out from an event log which hosts trained when, in a job that can go on without some."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from reknit import units
from reknit.events import types


class HostChange(msgspec.Struct):
    """A change of size, or a swap."""

    time: float
    before: int
    after: int
    joined: list[str]
    left: list[str]
    step: int | None = None
    """From which the job went on."""

    def __str__(self) -> str:
        hosts, when = units.count(self.after, "host"), "" if self.step is None else f" at step {self.step:,}"
        verb = "grew" if self.after > self.before else "shrank"
        what = f"stayed at {hosts}" if self.after == self.before else f"{verb} from {self.before} to {hosts}"
        who = [
            f"{', '.join(names)} {did}"
            for names, did in ((self.left, "left"), (self.joined, "joined"))
            if names
        ]
        return f"{what}{when}: {', and '.join(who)}"


class IdleStretch(NamedTuple):
    host_index: int
    kind: Literal["waiting", "absent"]
    start: float
    end: float


def host_changes(events: Sequence[types.Event]) -> list[HostChange]:
    changes: list[HostChange] = []
    before: list[str] = []
    for event in events:
        if isinstance(event, types.HostsAssigned):
            now = [event.names[index] for index in event.training]
            joined, left = sorted(set(now) - set(before)), sorted(set(before) - set(now))
            if before and (joined or left):
                changes.append(HostChange(event.time, len(before), len(now), joined, left))
            before = now
        elif isinstance(event, types.Resumed) and changes and changes[-1].step is None:
            changes[-1].step = event.step or 0
    return changes


def idle_stretches(events: Sequence[types.Event]) -> Iterator[IdleStretch]:
    turns = [e for e in events if isinstance(e, types.HostsAssigned | types.JobStarted | types.JobEnded)]
    for each, following in itertools.pairwise([*turns, *events[-1:]]):
        if isinstance(each, types.HostsAssigned):
            end = max(each.time, following.time)  # A new leader's clock may be behind.
            for index in sorted(set(range(len(each.names))).difference(each.training)):
                yield IdleStretch(index, "waiting" if index in each.waiting else "absent", each.time, end)
