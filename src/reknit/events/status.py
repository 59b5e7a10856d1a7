"""Sums an event log up as the status of its job."""

from collections.abc import Callable, Iterable
from typing import Literal

import msgspec

from reknit.events import types
from reknit.events.hosts import HostChange, HostChanges
from reknit.events.ledger import Ledger

_RECENT_PACES = 12
_SILENT_AFTER = 4 * types.HEARTBEAT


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


class Safety(msgspec.Struct):
    """The step of the newest checkpoint that outlasts the loss of each."""

    worker: int | None
    host: int | None
    all_hosts: int | None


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
    safe_steps: Safety | None = None
    """None without a local tier."""
    lost_steps: int = 0
    """The steps that an ended or silent job finished and did not save."""
    updated: float | None = None
    seconds: dict[str, float] = {}
    """Where the time went, over every launch in the directory."""

    @property
    def is_running(self) -> bool:
        return self.state in ("starting", "running", "restarting", "waiting")


class StatusBuilder(msgspec.Struct):
    """Takes a log one event at a time. It is stored in rollups, so a change needs a new `rollups.VERSION`."""

    status: Status = msgspec.field(default_factory=Status)
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    changes: HostChanges = msgspec.field(default_factory=HostChanges)
    training: float = 0.0
    """Seconds spent training, as of the last `Pace`."""
    directory: str | None = None
    paces: list[tuple[types.Pace, float]] = []
    """The recent ones, each with the seconds of training that it covers."""

    def add_all(self, events: Iterable[types.Event]) -> None:
        for event in events:
            self.add(event)

    def add(self, event: types.Event) -> None:
        status = self.status
        status.updated = event.time
        self.ledger.add(event)
        self.changes.add(event)
        match event:
            case types.Pace():
                status.step, status.total, status.metrics = event.step, event.total, event.metrics
                status.steps_per_second = event.steps_per_second or status.steps_per_second
                self._note_pace(event)
            case types.JobStarted():
                status.state, status.reason, status.phase = "starting", "", None
                status.command, status.world_size = event.command, event.world_size
                status.hosts, status.roles, status.lost_steps = event.hosts, event.roles, 0
                status.training, status.waiting, status.absent, status.safe_steps = [], {}, [], None
            case types.SafeSteps(worker, host, all_hosts):
                status.safe_steps = Safety(worker, host, all_hosts)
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
                if self.directory not in (None, event.directory):  # The script entered another `Run`.
                    status.step = None
                self.directory = event.directory
            case types.Resumed():
                status.step, self.training = event.step or 0, 0.0
                if status.failures and event.steps_lost is not None:
                    status.failures[-1].note_resumed(event)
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
        self._note_worst_input()
        status = msgspec.structs.replace(
            self.status, seconds=self.ledger.time_spent(), changes=self.changes.found
        )
        if self.paces:
            status.waits_for_input = self._mean(lambda pace: pace.input)
            status.waits_for_ranks = self._mean(lambda pace: pace.waiting)
        if status.is_running and now - (status.updated or 0) > _SILENT_AFTER:
            host = "leading host" if status.training else "first host" if status.hosts > 1 else "host"
            status.state, status.reason = "silent", f"Its {host} is gone, or cannot write to this directory."
        return status

    def _note_pace(self, pace: types.Pace) -> None:
        training = pace.spent.get("training", 0)
        seconds, self.training = training - self.training, training
        if pace.steps_per_second and seconds > 0:
            if not pace.worst_input:  # Then the last that was reported stays.
                self._note_worst_input()
            self.paces.append((pace, seconds))
            del self.paces[:-_RECENT_PACES]

    def _note_worst_input(self) -> None:
        if self.paces and (worst := self.paces[-1][0].worst_input):
            self.status.worst_input = worst[0], self._mean(lambda p: (p.worst_input or (0, p.input))[1])

    def _mean(self, share: Callable[[types.Pace], float]) -> float:
        return sum(share(each) * weight for each, weight in self.paces) / sum(w for _, w in self.paces)
