"""Works out from an event log which hosts trained when, in a job that can go on without some."""

from collections.abc import Iterator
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


class HostChanges(msgspec.Struct):
    found: list[HostChange] = []
    training: list[str] = []

    def add(self, event: types.Event) -> None:
        if isinstance(event, types.HostsAssigned):
            before = [event.names[index] for index in event.before] or self.training
            now = [event.names[index] for index in event.training]
            joined, left = sorted(set(now) - set(before)), sorted(set(before) - set(now))
            if before and (joined or left):
                self.found.append(HostChange(event.time, len(before), len(now), joined, left))
            self.training = now
        elif isinstance(event, types.Resumed) and self.found and self.found[-1].step is None:
            self.found[-1].step = event.step or 0


def idle_stretches(assigned: types.HostsAssigned, until: float) -> Iterator[IdleStretch]:
    end = max(assigned.time, until)  # A new leader's clock may be behind.
    for index in sorted(set(range(len(assigned.names))).difference(assigned.training)):
        yield IdleStretch(index, "waiting" if index in assigned.waiting else "absent", assigned.time, end)
