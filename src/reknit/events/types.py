"""The events that workers and agents report.

Each tag is stored in event logs, and a reader skips tags that it does not know. So a tag must never change,
even if its class is renamed.
"""

import time as clock
from typing import Literal

import msgspec

from reknit import units
from reknit.text import printable

HEARTBEAT = 10.0
"""A running job writes to its log at least this often."""

Ending = Literal["done", "stopped", "failed", "preempted", "interrupted"]


class Event(msgspec.Struct, tag=True, kw_only=True):
    time: float = msgspec.field(default_factory=clock.time)
    rank: int | None = None


class JobStarted(Event, tag="JobStarted"):
    command: list[str]
    world_size: int
    host: str
    hosts: int = 1
    roles: str = ""
    """The layout in words, such as "2 workers, synchronous"."""
    names: list[str] = []
    """The names of the hosts, if there are several."""

    def __post_init__(self) -> None:
        # A command may hold any bytes, and JSON may not.
        self.command = [printable(part) for part in self.command]


class Waiting(Event, tag="Waiting"):
    """The job waits for other hosts."""

    reason: str


class Launched(Event, tag="Launched"):
    restarts: int
    warm: bool


class HostsAssigned(Event, tag="HostsAssigned"):
    """Who trains and who waits from now on, in a job that can go on without a host."""

    names: list[str]
    """Empty for a place that no host has come for."""
    training: list[int]
    """By their places in `names`, in the order of their ranks."""
    waiting: dict[int, str]
    """Why each does."""
    world_size: int
    roles: str
    before: list[int] = []
    """Who trained until now. A leader that is killed may not have stored the event that said so."""


class Resizing(Event, tag="Resizing"):
    """The workers are about to stop at a step boundary, so that other hosts can train."""


class Entered(Event, tag="Entered"):
    """The script has reached `Run`."""

    directory: str


class Resumed(Event, tag="Resumed"):
    step: int | None
    seconds: float
    is_from_snapshot: bool = False
    checkpoint_step: int | None = None
    """With a snapshot, the step of the newest checkpoint."""
    steps_lost: int | None = None
    """After a failure, how many finished steps are taken again."""
    why: str = ""
    """Why no later step could be restored."""
    is_rescue: bool = False
    """Whether the snapshot is made of step records and a survivor's tensors."""

    def __str__(self) -> str:
        text = "Starting again." if self.step is None else f"Resumed from step {self.step}."
        if self.is_from_snapshot:
            text += " It was rescued from a survivor." if self.is_rescue else " It is a snapshot in memory."
        if self.steps_lost is not None:
            lost = units.steps_lost(self.steps_lost) if self.steps_lost else "No step was lost"
            text += f" {lost}, since {self.why}." if self.why else f" {lost}."
        return text


class Stepping(Event, tag="Stepping"):
    """The first step since the launch has finished."""

    step: int


class Phase(Event, tag="Phase"):
    """A period without steps has begun, or with no name, has ended."""

    name: str | None
    timeout: float | None = None
    is_watched: bool = False
    """Whether it is one of reknit's own phases, which stall like a step when heartbeats stop."""


class Measured(Event, tag="Measured"):
    points: list[tuple[int, float, dict[str, str]]]
    """Step, time and metrics. Values are text, since JSON has no NaN."""


class Pace(Event, tag="Pace"):
    step: int
    total: int | None
    steps_per_second: float
    spent: dict[str, float]
    """Seconds since `Run` was entered, by activity."""
    metrics: dict[str, str]
    waiting: float
    """The share of the recent past in which this rank waited for others."""
    input: float = 0.0
    """The share in which it waited for its input."""
    worst_input: tuple[int, float] | None = None
    """The rank that waited most for its own, and that share. The leader adds it."""


class Committed(Event, tag="Committed"):
    step: int
    nbytes: int
    seconds: float
    blocked: float


class SafeSteps(Event, tag="SafeSteps"):
    """In a job with a local tier, the newest checkpoint that outlasts each kind of loss."""

    worker: int | None
    host: int | None
    all_hosts: int | None


class Scored(Event, tag="Scored"):
    """The evaluator has scored a checkpoint."""

    step: int
    metrics: dict[str, float]


class Noted(Event, tag="Noted"):
    text: str
    is_warning: bool = False


class Left(Event, tag="Left"):
    step: int
    ending: Ending


class Failed(Event, tag="Failed"):
    host: str
    step: int | None
    cause: str
    process: str | None = None
    """The name of the process, in a job whose processes have roles."""
    host_index: int = 0
    detail: str = ""
    """A traceback, or every rank's stack."""
    stalled_for: float = 0.0
    """Seconds without progress before it counted as a failure."""
    lost_host: bool | None = None
    """Whether a whole host was lost. None in old logs, where only the wording of `cause` tells."""

    @property
    def is_lost_host(self) -> bool:
        if self.lost_host is not None:
            return self.lost_host
        return self.rank is None and self.cause.startswith("host ")

    def __str__(self) -> str:
        when = "" if self.step is None else f", at step {self.step}"
        if self.is_lost_host:  # The cause names it.
            return f"{self.cause}{when}"
        who = self.process or ("the job" if self.rank is None else f"rank {self.rank}")
        return f"{who} on {self.host}{when}: {self.cause}"


class Preempted(Event, tag="Preempted"):
    """An agent got a signal, and the job winds down."""

    host: str
    host_index: int
    step: int | None
    signal: str


class Recovered(Event, tag="Recovered"):
    seconds: float


class Alive(Event, tag="Alive"):
    """Lets a reader tell a quiet job from one whose host has vanished."""


class JobEnded(Event, tag="JobEnded"):
    ending: Ending
    reason: str = ""
    lost_steps: int = 0
    """Steps that were finished and are in no checkpoint."""


AnyEvent = (
    JobStarted | Launched | Entered | Resumed | Stepping | Phase | Measured | Pace | Committed | Noted | Left
    | Failed | Recovered | Alive | JobEnded | Waiting | Scored | Preempted | HostsAssigned | Resizing
    | SafeSteps
)  # fmt: skip
