"""Sums an event log up as the status of its job."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from reknit.events import types
from reknit.events.hosts import HostChange, host_changes
from reknit.events.journal import HEARTBEAT
from reknit.events.ledger import time_spent

_RECENT_PACES = 12
_SILENT_AFTER = 4 * HEARTBEAT


class Restart(msgspec.Struct):
    time: float
    rank: int | None
    host: str
    step: int | None
    cause: str
    process: str | None = None
    recovered_in: float | None = None
    resumed_step: int | None = None
    resumed_from: Literal["rescue", "snapshot", "checkpoint", "start"] | None = None
    steps_lost: int | None = None
    why_no_snapshot: str = ""

    def note_resumed(self, event: types.Resumed) -> None:
        self.resumed_step, self.steps_lost, self.why_no_snapshot = event.step, event.steps_lost, event.why
        if event.is_from_snapshot:
            self.resumed_from = "rescue" if event.is_rescue else "snapshot"
        else:
            self.resumed_from = "start" if event.step is None else "checkpoint"


class Status(msgspec.Struct):
    state: str = "unknown"
    reason: str = ""
    command: list[str] = []
    world_size: int | None = None
    hosts: int = 1
    roles: str = ""
    training: list[str] = []
    """The hosts that train, in a job that can go on without some."""
    waiting: dict[str, str] = {}
    """The hosts that are there and do not, and why."""
    absent: list[str] = []
    changes: list[HostChange] = []
    step: int | None = None
    total: int | None = None
    steps_per_second: float | None = None
    waits_for_input: float | None = None
    """Rank 0's share of a step, over about the last minute."""
    waits_for_ranks: float | None = None
    worst_input: tuple[int, float] | None = None
    """The rank that waits most for its input, and that share."""
    score: tuple[int, dict[str, float]] | None = None
    """The step of the evaluator's last score, and that score."""
    phase: str | None = None
    metrics: dict[str, str] = {}
    restarts: int = 0
    failures: list[Restart] = []
    warnings: list[str] = []
    checkpoint_step: int | None = None
    checkpoint_time: float | None = None
    checkpoint_needs: str | None = None
    """The other disks that hold the rest of the checkpoint."""
    lost_steps: int = 0
    """The steps that an ended or silent job finished and did not save."""
    updated: float | None = None
    seconds: dict[str, float] = {}
    """Where the time went, over every launch in the directory."""

    @property
    def is_running(self) -> bool:
        return self.state in ("starting", "running", "restarting", "waiting")


def summarize(events: Sequence[types.Event], now: float) -> Status:
    builder = _StatusBuilder()
    for event in events:
        builder.add(event)
    status = builder.finish(now)
    status.seconds, status.changes = time_spent(events), host_changes(events)
    return status


class _StatusBuilder:
    def __init__(self) -> None:
        self._status = Status()
        self._training = 0.0
        """Seconds spent training, as of the last `Pace`."""
        self._directory: str | None = None
        self._paces: deque[tuple[types.Pace, float]] = deque(maxlen=_RECENT_PACES)

    def add(self, event: types.Event) -> None:
        status = self._status
        status.updated = event.time
        match event:
            case types.JobStarted():
                status.state, status.reason, status.phase = "starting", "", None
                status.command, status.world_size = event.command, event.world_size
                status.hosts, status.roles, status.lost_steps = event.hosts, event.roles, 0
                status.training, status.waiting, status.absent = [], {}, []
            case types.HostsAssigned(names, training, waiting):
                status.hosts, status.world_size, status.roles = len(training), event.world_size, event.roles
                status.training = [names[index] for index in training]
                status.waiting = {names[index]: why for index, why in waiting.items()}
                here = {"", *status.training, *status.waiting}
                status.absent = [name for name in names if name not in here]
            case types.Waiting():
                status.state, status.reason, status.phase = "waiting", event.reason, None
                status.training, status.waiting, status.absent = [], {}, []  # The reason has the news.
            case types.Launched():
                status.state, status.reason = "running", ""
                status.restarts += bool(event.restarts)
            case types.Entered():
                if self._directory not in (None, event.directory):  # The script entered another `Run`.
                    status.step = None
                self._directory = event.directory
            case types.Resumed():
                status.step, self._training = event.step or 0, 0.0
                if status.failures and event.steps_lost is not None:
                    status.failures[-1].note_resumed(event)
            case types.Pace():
                status.step, status.total, status.metrics = event.step, event.total, event.metrics
                status.steps_per_second = event.steps_per_second or status.steps_per_second
                self._note_pace(event)
            case types.Scored():
                status.score = event.step, event.metrics
            case types.Stepping() | types.Left() | types.Committed():
                status.step = max(status.step or 0, event.step)
            case types.Phase():
                status.phase = event.name
            case types.Noted(is_warning=True):
                status.warnings = [*status.warnings[-4:], event.text]
            case types.Failed():
                status.state, status.phase = "restarting", None
                status.step = max(filter(None, (status.step, event.step)), default=status.step)
                status.failures.append(msgspec.convert(event, Restart, from_attributes=True))
            case types.Recovered() if status.failures:
                status.failures[-1].recovered_in = event.seconds
            case types.JobEnded():
                status.state, status.reason, status.phase = event.ending, event.reason, None
                status.lost_steps = event.lost_steps

    def finish(self, now: float) -> Status:
        status = self._status
        if status.is_running and now - (status.updated or 0) > _SILENT_AFTER:
            host = "leading host" if status.training else "first host" if status.hosts > 1 else "host"
            status.state, status.reason = "silent", f"Its {host} is gone, or cannot write to this directory."
        return status

    def _note_pace(self, pace: types.Pace) -> None:
        training = pace.spent.get("training", 0)
        seconds, self._training = training - self._training, training
        if not (pace.steps_per_second and seconds > 0):
            return
        self._paces.append((pace, seconds))

        def mean(share: Callable[[types.Pace], float]) -> float:
            return sum(share(each) * weight for each, weight in self._paces) / sum(w for _, w in self._paces)

        status = self._status
        status.waits_for_input, status.waits_for_ranks = mean(lambda p: p.input), mean(lambda p: p.waiting)
        if pace.worst_input:
            status.worst_input = pace.worst_input[0], mean(lambda p: (p.worst_input or (0, p.input))[1])
