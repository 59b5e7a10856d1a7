"""What a controller has to tell the user, as data. `output.messages` turns each into sentences."""

import enum

import msgspec

from reknit.agent.controller.failures import Failure, Reason, Stalled
from reknit.agent.controller.restart_policy import RestartDecision
from reknit.cluster.nodes import NodeId
from reknit.cluster.ranks import RankAssignment
from reknit.events.types import Ending
from reknit.net.deadline import Wait


class Notice(enum.Enum):
    DISKS_CLOSED = enum.auto()
    AWAITING_REPAIRS = enum.auto()
    WENT_COLD = enum.auto()
    OTHER_SEED = enum.auto()
    AWAITING_EVALUATOR = enum.auto()
    EVALUATOR_LOST = enum.auto()
    SUPERSEDED = enum.auto()
    LEADING = enum.auto()
    FOLLOWING = enum.auto()
    DECIDED = enum.auto()
    """This leader's hosts are the ones that go on."""
    ENDED_ELSEWHERE = enum.auto()
    MEETING_AGAIN = enum.auto()


class UnsafeSetting(enum.Enum):
    """Why a job without shared storage could not go on after the loss of any one host."""

    LONE_HOST = enum.auto()
    ONE_COPY = enum.auto()


class Idle(enum.Enum):
    """Why a host that is here does not train."""

    SPARE = enum.auto()
    JOINING = enum.auto()
    UNSTEADY = enum.auto()
    FAILING = enum.auto()
    SLOW = enum.auto()
    UNUSABLE = enum.auto()


class AllJoined(msgspec.Struct):
    nodes: int
    disks: int
    absent: int = 0


class HostsChanged(msgspec.Struct):
    ranks: RankAssignment
    before: list[NodeId]
    trainers: list[NodeId]
    waiting: dict[NodeId, Idle]


class HostLeftOut(msgspec.Struct):
    node: NodeId
    is_slow: bool
    is_needed: bool
    """It trains on until another can take its place."""


class HostCleared(msgspec.Struct):
    """A host that was left out is let in again, since its successor did no better."""

    node: NodeId
    successor: NodeId


class HostUnfit(msgspec.Struct):
    node: NodeId
    why: str


class DisksReconciled(msgspec.Struct):
    empty: list[NodeId]
    """The hosts that had no checkpoint, though others did."""


class RepairFailed(msgspec.Struct):
    node: NodeId
    problem: str


class Repaired(msgspec.Struct):
    packs: int
    nbytes: int


class AwaitingDrain(msgspec.Struct):
    step: int


class LeftUndrained(msgspec.Struct):
    """The hosts part, though the local tier has commits that the directory lacks."""

    step: int | None
    drained: int | None


class WorkersStarted(msgspec.Struct):
    node: NodeId
    pids: dict[int, int]
    is_warm: bool


class StepReached(msgspec.Struct):
    step: int


class Straggling(msgspec.Struct):
    rank: int
    share: float
    """Of the time, for which the others wait."""


class Slow(msgspec.Struct):
    """A stall that has not yet lasted long enough to be a failure."""

    stalled: Stalled


class Draining(msgspec.Struct):
    node: NodeId
    signal: int
    step: int | None
    is_saving: bool


class GivingGrace(msgspec.Struct):
    ranks: list[int]
    after_worker_failure: bool


class GraceOver(msgspec.Struct):
    ranks: list[int]


class Unkillable(msgspec.Struct):
    ranks: list[int]


class FailureSeen(msgspec.Struct):
    failure: Failure
    restarts_used: int | None = None
    """Set if the failure costs a restart."""


class FailureInherited(msgspec.Struct):
    """A new leader has learnt how the last one was lost."""

    failure: Failure
    seconds_ago: float


class GoingOn(msgspec.Struct):
    """Repeats a failure for a host that has joined since."""

    failure: Failure


class ChangingHosts(msgspec.Struct):
    """Other hosts are to train. The fields say how many."""

    before: int
    after: int


class Drained(msgspec.Struct):
    """The workers have committed a step, and exit as they were asked to."""

    step: int
    is_preempted: bool


class NodesPreempted(msgspec.Struct):
    nodes: list[NodeId]


class AuxiliaryFailed(msgspec.Struct):
    failure: Failure
    is_restarted: bool


class AuxiliaryNodeLeft(msgspec.Struct):
    node: NodeId
    ranks: list[int]
    loss: Reason | None
    """None if it was preempted."""


class EvaluatorSilent(msgspec.Struct):
    seconds: float
    is_ended: bool


class JobOver(msgspec.Struct, kw_only=True):
    ending: Ending
    why: RestartDecision | Wait | UnsafeSetting | str | None = None
    """Why no further generation starts. A text is the message of an error from storage."""
    failure: Failure | None = None
    """Of the last generation."""
    earlier_failure: Failure | None = None
    """One that has been reported, and that the job never recovered from."""
    restarts: int = 0
    lost_steps: int = 0


class FollowerSignalled(msgspec.Struct):
    signal: int


class FollowerGaveUp(msgspec.Struct):
    why: Wait | RestartDecision
    failure: Failure | None
    status: int


Report = (
    Notice | Wait | AllJoined | DisksReconciled | RepairFailed | Repaired | WorkersStarted | StepReached
    | Straggling | Slow | Draining | GivingGrace | GraceOver | Unkillable | FailureSeen | FailureInherited
    | GoingOn | NodesPreempted | AuxiliaryFailed | AuxiliaryNodeLeft | EvaluatorSilent | JobOver
    | FollowerSignalled | FollowerGaveUp | HostsChanged | HostLeftOut | HostCleared | HostUnfit
    | ChangingHosts | Drained | AwaitingDrain | LeftUndrained
)  # fmt: skip
