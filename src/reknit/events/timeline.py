"""Divides an event log into stretches of time and incidents."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from reknit.events import types
from reknit.events.hosts import IdleStretch, idle_stretches

Kind = Literal["starting", "training", "running", "stalled", "recovering", "resizing"]
"""A script without `Run` is "running", since its steps cannot be seen."""

_SILENT = "it fell silent, as when it is killed or its host goes down, and was started again"


class Stretch(NamedTuple):
    kind: Kind
    start: float
    end: float


@dataclass
class Incident:
    failure: types.Failed
    recovered_in: float | None = None
    absent_until: float | None = None
    """When a lost host was back."""
    resumed: types.Resumed | None = None


@dataclass
class Timeline:
    hosts: list[str] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    saves: list[types.Committed] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    idle: list[IdleStretch] = field(default_factory=list)
    warnings: list[types.Noted] = field(default_factory=list)

    @classmethod
    def of(cls, events: Sequence[types.Event]) -> "Timeline":
        timeline, kind, last = cls(idle=list(idle_stretches(events))), None, 0.0
        uses_run = any(isinstance(event, types.Entered) for event in events)
        for event in events:
            is_new_job = isinstance(event, types.JobStarted)
            if kind and is_new_job and len(timeline.hosts) == 1:  # With several, the others report it.
                silence = types.Failed(timeline.hosts[0], None, _SILENT, lost_host=False, time=last)
                timeline.incidents.append(Incident(silence))
            if kind and not is_new_job:  # Nothing is known of the time before a new agent's first word.
                timeline._extend(Stretch(kind, last, max(last, event.time)))
                if isinstance(event, types.Failed) and event.stalled_for and kind != "recovering":
                    timeline._mark_stall(event.stalled_for)
            kind = _kind_after(event, kind, uses_run=uses_run)
            last = event.time if is_new_job else max(last, event.time)
            timeline._add_event(event)
        return timeline

    def _extend(self, stretch: Stretch) -> None:
        last = self.stretches[-1] if self.stretches else None
        if last and (last.kind, last.end) == (stretch.kind, stretch.start):
            stretch = stretch._replace(start=self.stretches.pop().start)
        self.stretches.append(stretch)

    def _mark_stall(self, seconds: float) -> None:
        kind, start, end = self.stretches.pop()
        began = max(start, end - seconds)
        self.stretches += [Stretch(kind, start, began), Stretch("stalled", began, end)]

    def _add_event(self, event: types.Event) -> None:
        match event:
            case types.JobStarted():
                names = event.names or [event.host]
                self.hosts[: len(names)] = names
            case types.HostsAssigned():
                self.hosts[: len(event.names)] = event.names
            case types.Committed():
                self.saves.append(event)
            case types.Failed():
                self.incidents.append(Incident(event))
            case types.Preempted():
                cause = f"its agent got {event.signal}"
                failure = types.Failed(
                    event.host,
                    event.step,
                    cause,
                    host_index=event.host_index,
                    lost_host=False,
                    time=event.time,
                )
                self.incidents.append(Incident(failure))
            case types.Launched():
                for each in self.incidents:
                    if each.failure.is_lost_host and each.absent_until is None:
                        each.absent_until = event.time
            case types.Recovered() if self.incidents:
                self.incidents[-1].recovered_in = event.seconds
            case types.Resumed(steps_lost=int()) if self.incidents:
                self.incidents[-1].resumed = event
            case types.Noted(is_warning=True):
                self.warnings.append(event)


def _kind_after(event: types.Event, kind: Kind | None, *, uses_run: bool) -> Kind | None:
    match event:
        case types.JobStarted() | types.Left(ending="done" | "stopped"):
            return "starting"
        case types.Launched() if not uses_run:
            return "running"
        case types.Stepping():
            return "training"
        case types.Failed():
            return "recovering"
        case types.Resizing():
            return "resizing"
        case types.Waiting() if kind in ("training", "running"):
            return "recovering"
        case types.JobEnded():
            return None
    return kind
