"""Divides an event log into stretches of time and incidents, one event at a time."""

import math
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from reknit.events import types
from reknit.events.hosts import IdleStretch, idle_stretches

Kind = Literal["starting", "training", "running", "stalled", "recovering", "resizing"]
"""A script without `Run` is "running", since its steps cannot be seen."""

MOST_IN_FULL = 200
"""Only so many of the last warnings, and of the last incidents' details, are kept."""
_SILENT = "it fell silent, as when it is killed or its host goes down, and was started again"
_ROUTINE = types.Pace, types.Alive


class Stretch(NamedTuple):
    kind: Kind
    start: float
    end: float


class Activity(msgspec.Struct):
    """What the job was doing when. An event changes only the last stretch."""

    uses_run: bool
    stretches: list[Stretch] = []
    kind: Kind | None = None
    time: float = 0.0

    def add(self, event: types.Event) -> None:
        if isinstance(event, types.JobStarted):  # Nothing is known of the time before an agent's first word.
            self.time = event.time
        else:
            start, self.time = self.time, max(self.time, event.time)
            if self.kind:
                self._extend(self.kind, start)
                if isinstance(event, types.Failed) and event.stalled_for and self.kind != "recovering":
                    self._mark_stall(event.stalled_for)
        if not isinstance(event, _ROUTINE):
            self.kind = self._kind_after(event)

    def _extend(self, kind: Kind, start: float) -> None:
        if self.stretches and self.stretches[-1].kind == kind and self.stretches[-1].end == start:
            start = self.stretches.pop().start
        self.stretches.append(Stretch(kind, start, self.time))

    def _mark_stall(self, seconds: float) -> None:
        kind, start, end = self.stretches.pop()
        began = max(start, end - seconds)
        self.stretches += [Stretch(kind, start, began), Stretch("stalled", began, end)]

    def _kind_after(self, event: types.Event) -> Kind | None:
        match event:
            case types.JobStarted() | types.Left(ending="done" | "stopped"):
                return "starting"
            case types.Launched() if not self.uses_run:
                return "running"
            case types.Stepping():
                return "training"
            case types.Failed():
                return "recovering"
            case types.Resizing():
                return "resizing"
            case types.Waiting() if self.kind in ("training", "running"):
                return "recovering"
            case types.JobEnded():
                return None
        return self.kind


@dataclass
class Incident:
    failure: types.Failed
    recovered_in: float | None = None
    absent_until: float | None = None
    """When a lost host was back."""
    resumed: types.Resumed | None = None


class Timeline:
    def __init__(self, events: Iterable[types.Event], *, uses_run: bool) -> None:
        self.hosts: list[str] = []
        self.saves = array("d")
        """Their times."""
        self.incidents: list[Incident] = []
        self.idle: list[IdleStretch] = []
        self.warnings: deque[types.Noted] = deque(maxlen=MOST_IN_FULL)
        self._activity = Activity(uses_run)
        self._assigned: types.HostsAssigned | None = None
        self._absent: list[Incident] = []
        earliest, latest, last = math.inf, -math.inf, 0.0
        for event in events:
            last = event.time
            earliest, latest = min(earliest, last), max(latest, last)
            if not isinstance(event, _ROUTINE):
                self._add(event)
            self._activity.add(event)
        self._reassign(None, last)
        self.span = (earliest, latest) if earliest <= latest else (0.0, 0.0)
        self.stretches = self._activity.stretches

    def _add(self, event: types.Event) -> None:
        match event:
            case types.Committed():
                self.saves.append(event.time)
            case types.JobStarted():
                if self._activity.kind and len(self.hosts) == 1:  # With several, the others report it.
                    time = self._activity.time
                    self._add_incident(types.Failed(self.hosts[0], None, _SILENT, lost_host=False, time=time))
                names = event.names or [event.host]
                self.hosts[: len(names)] = names
                self._reassign(None, event.time)
            case types.HostsAssigned():
                self.hosts[: len(event.names)] = event.names
                self._reassign(event, event.time)
            case types.JobEnded():
                self._reassign(None, event.time)
            case types.Failed():
                self._add_incident(event)
            case types.Preempted(host, index, step, signal):
                cause = f"its agent got {signal}"
                self._add_incident(
                    types.Failed(host, step, cause, host_index=index, lost_host=False, time=event.time)
                )
            case types.Launched():
                while self._absent:
                    self._absent.pop().absent_until = event.time
            case types.Recovered() if self.incidents:
                self.incidents[-1].recovered_in = event.seconds
            case types.Resumed(steps_lost=int()) if self.incidents:
                self.incidents[-1].resumed = event
            case types.Noted(is_warning=True):
                self.warnings.append(event)

    def _add_incident(self, failure: types.Failed) -> None:
        self.incidents.append(Incident(failure))
        if failure.is_lost_host:
            self._absent.append(self.incidents[-1])
        if len(self.incidents) > MOST_IN_FULL:
            older = self.incidents[-MOST_IN_FULL - 1]
            older.failure = msgspec.structs.replace(older.failure, detail="")

    def _reassign(self, assigned: types.HostsAssigned | None, time: float) -> None:
        if self._assigned:
            self.idle += idle_stretches(self._assigned, time)
        self._assigned = assigned
