"""Works out from an event log where a run's time went, one event at a time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from reknit.events import types
from reknit.events.timeline import Activity

_RECENT_PACES = 1024
"""About 85 minutes. A stall that began before them is placed less exactly, since older ones are thinned."""


class _Pace(NamedTuple):
    time: float
    spent: dict[str, float]
    speed: float
    """The last that was measured."""


class _Totals(msgspec.Struct):
    activity: Activity
    seconds: dict[str, float] = {}
    """Of the stretches that have been taken out of `activity`."""

    def add(self, event: types.Event) -> None:
        self.activity.add(event)
        while len(self.activity.stretches) > 1:
            kind, start, end = self.activity.stretches.pop(0)
            self.seconds[kind] = self.seconds.get(kind, 0) + (end - start)

    def by_name(self) -> defaultdict[str, float]:
        seconds = defaultdict(float, self.seconds)
        for kind, start, end in self.activity.stretches:
            seconds[kind] += end - start
        return defaultdict(
            float, {"starting and stopping" if kind == "starting" else kind: s for kind, s in seconds.items()}
        )


class _RunRecord(msgspec.Struct):
    """What counts of the events from one entry into a `Run` up to the next."""

    directory: str
    resumed_step: int | None = None
    first_step: types.Stepping | None = None
    reached: int = 0
    until: float | None = None
    """When it failed, or stopped making progress."""
    paces: list[_Pace] = []
    spent_early: dict[str, float] = {}
    """Before the first step."""

    def add(self, event: types.Event) -> None:
        match event:
            case types.Pace():
                self._add_pace(event)
            case types.Resumed() if self.resumed_step is None:
                self.resumed_step = event.step or 0
            case types.Stepping() if not self.first_step:
                self.first_step = event
                self.spent_early = next((p.spent for p in reversed(self.paces) if p.time < event.time), {})
            case types.Failed() if self.until is None:
                self.until = until = event.time - event.stalled_for
                self.paces = [each for each in self.paces if each.time <= until][-1:]
        if isinstance(event, (types.Pace, types.Stepping, types.Left, types.Committed, types.Failed)):
            self.reached = max(self.reached, event.step or 0)

    def parts(self, following: "_RunRecord | None") -> Iterator[tuple[str, float]]:
        """Yield the seconds in saves and in each phase before any stall, and those that were lost."""
        if self.first_step and self.paces and self.paces[-1].time >= self.first_step.time:
            for name, seconds in self.paces[-1].spent.items():
                if name not in ("training", "restoring"):
                    yield name, seconds - self.spent_early.get(name, 0)
        if following and following.directory == self.directory and following.resumed_step is not None:
            yield "steps lost to failures", self._seconds_after(following.resumed_step)

    def _add_pace(self, pace: types.Pace) -> None:
        if self.until is not None and pace.time > self.until:
            return
        if self.first_step and pace.time < self.first_step.time:
            self.spent_early = pace.spent
        speed = pace.steps_per_second or (self.paces[-1].speed if self.paces else 0)
        self.paces.append(_Pace(pace.time, pace.spent, speed))
        if len(self.paces) >= 2 * _RECENT_PACES:
            del self.paces[1:-_RECENT_PACES:2]

    def _seconds_after(self, step: int) -> float:
        if not self.first_step:
            return 0.0
        lost = max(0, self.reached - step)
        if self.paces and self.paces[-1].speed:
            return lost / self.paces[-1].speed
        # It ended before its first report of the pace.
        lasted = 0 if self.until is None else max(0, self.until - self.first_step.time)
        return lasted * min(1, lost / max(1, self.reached - self.first_step.step))


class Ledger(msgspec.Struct):
    """The timeline gives the totals, and rank 0 the parts of training."""

    with_run: _Totals = msgspec.field(default_factory=lambda: _Totals(Activity(uses_run=True)))
    without_run: _Totals = msgspec.field(default_factory=lambda: _Totals(Activity(uses_run=False)))
    """It counts for as long as no `Run` has been entered."""
    runs: list[_RunRecord] = []
    """The last two, since what one has lost shows only in the next."""
    parts: list[tuple[str, float]] = []
    """Of the runs before them."""

    @property
    def uses_run(self) -> bool:
        return bool(self.runs)

    def add(self, event: types.Event) -> None:
        self.with_run.add(event)
        if isinstance(event, types.Entered):
            if len(self.runs) == 2:
                self.parts += self.runs.pop(0).parts(self.runs[0])
            if self.runs:
                del self.runs[0].paces[:-1]
            self.runs.append(_RunRecord(event.directory))
        elif self.runs:
            self.runs[-1].add(event)
        else:
            self.without_run.add(event)

    def time_spent(self) -> dict[str, float]:
        """Return seconds by activity, most first."""
        seconds = (self.with_run if self.uses_run else self.without_run).by_name()
        pairs = zip(self.runs, [*self.runs[1:], None], strict=False)
        for name, claimed in *self.parts, *(each for run, later in pairs for each in run.parts(later)):
            part = min(claimed, seconds["training"])
            seconds["training"] -= part
            seconds[name] += part
        return {name: each for name, each in sorted(seconds.items(), key=lambda e: -e[1]) if each > 0}
