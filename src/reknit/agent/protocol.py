"""The commands that the controller sends to a host, and the events that come back."""

import enum
from typing import NamedTuple

import msgspec

from reknit.agent.controller.progress import JobProgress
from reknit.agent.controller.quorum import Ballot, Electorate
from reknit.agent.controller.roster import Roster
from reknit.checkpoint.replication.reconcile import RepairPlan
from reknit.cluster.membership import Membership
from reknit.cluster.nodes import NodeId
from reknit.events.types import Event
from reknit.ipc.context import History
from reknit.ipc.messages import ForController, Imported, WorkerCommand
from reknit.ipc.progress import Progress
from reknit.net.disks import Disk
from reknit.net.heartbeat import Disconnected
from reknit.net.tasks import Task
from reknit.text import printable

JOB_DIRECTORY = ""
"""Stands for `--dir` between agents, since each host may have it at a path of its own."""

EXIT_TO_MEET_AGAIN = -1
"""In place of an exit status: the agent must start over, and learn the job's hosts anew."""


class Command(msgspec.Struct, tag=True):
    pass


class Say(Command):
    text: str
    explains_failure: bool = False
    """The line also goes to the platform, as part of the reason why the job failed."""

    def __post_init__(self) -> None:
        self.text = printable(self.text)  # A path may hold any bytes, and a message may not.


class Print(Command):
    text: str


class ShowProgress(Command):
    text: str


class JobStatus(Command):
    """What every host remembers for a replacement of the leader."""

    job_id: str
    ticket: int = 0
    seed: str = ""
    restarts: int = 0
    budget_used: int = 0
    uses_run: bool = False
    imports_reknit: bool = False
    is_cold: bool = False
    progress: JobProgress = msgspec.field(default_factory=JobProgress)
    roster: Roster = msgspec.field(default_factory=Roster)
    epoch: int = 0
    """The number of the last generation's lease or electorate. A job that needs every host has neither."""
    is_shared: bool = False
    """Whether it was a lease."""


class BeginGeneration(Command):
    """Serve the disk under a new port and secret, which locks older workers out."""

    generation: str
    opens_disk: bool


class SetStorageTopology(Command):
    disks: list[Disk]
    own: int | None
    has_remote_reader: bool = False
    """A host that holds no copies needs it, so even a lone disk must be served."""


class Repair(Command):
    plan: RepairPlan


class Vote(Command):
    """Store this as the host's ballot, and answer if it has a proposal."""

    formed: Electorate | None
    proposed: list[Electorate]


class Prepare(Command):
    """Find free ports, once the last workers are gone."""

    generation: str
    processes: int


class Start(Command):
    job_id: str
    restarts: int
    membership: Membership
    kv_port: int
    history: History = History()
    is_cold: bool = False
    """Some host's standbys have failed the script, so no host may fork from its own."""
    ranks: list[int] | None = None
    """To restart only these."""


class Signal(Command):
    ranks: list[int]
    number: int


class Kill(Command):
    ranks: list[int]


class WarmUp(Command):
    ranks: list[int]


class Imports(Event, tag=True):
    """What the first host's workers imported, from which a host that waits makes its standbys."""

    workers: list[list[Imported]]
    roots: list[str]
    """The folders that may be elsewhere on another host."""


class Preload(Command):
    imports: Imports


class TellWorkers(Command):
    ranks: list[int]
    command: WorkerCommand


class WatchActivity(Command):
    """Have heartbeats say who is busy, which costs a walk over all processes."""

    is_on: bool


class Mute(Command):
    """Keep the errors that follow from a failure off the screen."""


class DumpStacks(Command):
    pass


class EndGeneration(Command):
    """Forget the workers, and end whatever they left running."""


class Shutdown(Command):
    status: int | None
    """The host's exit status. None if only the leader leaves, and is to be waited for."""
    successor: NodeId | None = None
    """The host that leads from now on."""


RemoteCommand = (
    Say | Print | ShowProgress | JobStatus | BeginGeneration | SetStorageTopology | Repair | Prepare | Start
    | Signal | Kill | WarmUp | TellWorkers | WatchActivity | Mute | DumpStacks | EndGeneration | Shutdown
    | Vote | Preload
)  # fmt: skip


# A controller sends the next commands only to its own host.


class Probe(Command):
    """Find out why these hosts have not joined."""

    nodes: list[NodeId]


class Reconcile(Command):
    """Bring all disks into step."""

    generation: str
    donors: list[Disk] = []
    may_wait: bool = False
    """Whether to say which absent disks the newest checkpoint needs, and do no more until they come."""


class OpenTier(Command):
    """In place of `Reconcile`: also tie the disks to the directory, and drain them from then on."""

    generation: str
    donors: list[Disk]
    job_id: str
    ticket: int
    is_restart: bool


class WakeDrain(Command):
    """The local tier has a new commit."""


class DrainWithout(Command):
    """That host has gone, so the others' copies must serve."""

    node: NodeId


class Flush(Command):
    """Answer when the directory has every commit of the local tier."""

    step: int | None
    """The last that was committed or restored."""
    patience: float
    """For how many seconds nothing may arrive."""
    is_last: bool
    """The run is complete, so the local tier need keep nothing."""


class Lease(msgspec.Struct, frozen=True):
    """The right to run one generation on shared storage. Number 0 stands for none."""

    number: int = 0
    holder: NodeId = ""
    job_id: str = ""
    renewals: int = 0
    exit_status: int | None = None


class TakeLease(Command):
    """Try to create that lease, and renew it until the generation ends. With 0, only read the newest."""

    generation: str
    number: int
    job_id: str
    is_held: bool = False
    """The job has it already, so it is only renewed, and there is no answer."""


class EndLease(Command):
    """Stop renewing it. With an exit status, tell the hosts that are cut off that the job is over."""

    exit_status: int | None = None


class Standing(enum.Enum):
    SEEKING = enum.auto()
    FOLLOWING = enum.auto()
    LEADING = enum.auto()
    RUNNING = enum.auto()
    """It leads, and a generation has started."""
    STOPPING = enum.auto()
    """It admits no more hosts, since one that joined now would report its exit as a crash."""


class SetStanding(Command):
    standing: Standing


class Join(Command):
    """Ask that host to admit this one."""

    leader: NodeId


class LeaderLoss(Command):
    """Remember for the next leader how the last one was lost."""

    node: NodeId
    reason: str
    step: int | None
    seconds_ago: float = 0.0


class NodeInfo(msgspec.Struct):
    """An agent's account of itself."""

    agent: str
    node: NodeId
    index: int
    settings: dict[str, str]
    status: JobStatus | None = None
    """Of the job that it has been part of."""
    leader: str | None = None
    """The agent that it follows now."""
    loss: LeaderLoss | None = None
    standing: Standing = Standing.SEEKING
    ballot: Ballot = Ballot()
    address: Task | None = None
    """Where it listens, if it got its place at a meeting."""
    seed: str = ""
    """That of the run in its `--dir`, if there is one."""


class NodeEvent(Event, tag=True):
    """Unlike the events of the log, these are never stored."""


class Signalled(NodeEvent):
    """The agent itself got a signal."""

    number: int


class WorkerStatus(msgspec.Struct):
    progress: Progress
    is_stopped: bool = False
    is_busy: bool = False
    """It computes or reads, as a loop that spins or polls may do too."""
    is_storing: bool = False
    """It fills files or memory, as in a download."""


class Heartbeat(NodeEvent):
    workers: dict[int, WorkerStatus]


class GenerationReady(NodeEvent):
    generation: str
    ip: str
    disk: int | None = None
    """The same number from all hosts that share the directory."""
    port: int = 0
    problem: str | None = None
    has_lease: bool = False
    """The directory is a bucket, or an earlier generation has found it to be shared."""


class Voted(NodeEvent):
    number: int
    problem: str | None = None


class StandbysReady(NodeEvent):
    """The host's standbys are ready, or it can have none."""


class RepairDone(NodeEvent):
    packs: int = 0
    nbytes: int = 0
    problem: str | None = None


class Prepared(NodeEvent):
    generation: str
    ports: list[int]
    kv_port: int = 0
    """From the leader's own host."""
    snapshot_port: int = 0


class Started(NodeEvent):
    pids: dict[int, int]
    is_warm: bool


class Exited(NodeEvent):
    status: int
    """Negative for a signal."""
    stderr_tail: str = ""
    out_of_memory: bool = False
    step: int = 0


class Stacks(NodeEvent):
    dumps: dict[int, str]


RemoteEvent = (
    ForController | Signalled | Heartbeat | GenerationReady | RepairDone | Prepared | Started | Exited
    | Stacks | Voted | Imports | StandbysReady
)  # fmt: skip


# A controller gets the next events only from its own host.


class Connected(NamedTuple):
    peer: NodeInfo
    is_leader: bool = False
    """Whether it is the peer that has admitted this host."""


class Probed(NamedTuple):
    """Answers `Probe`, and a `Join` that failed."""

    reasons: dict[NodeId, str]
    peers: dict[NodeId, NodeInfo]
    """Those among them that have answered, and have the same settings."""


class Superseded(msgspec.Struct):
    """Answers `Probe` or `Join`: another agent has this one's address, and its job."""


class OtherMeeting(msgspec.Struct):
    """Hosts with the same command line have met apart from these, and have the better claim to the job."""


class Reconciled(msgspec.Struct):
    generation: str
    plans: list[RepairPlan] = []
    empty_disks: list[int] = []
    problem: str | None = None
    final_status: int | None = None
    """The job's exit status, if waiting cannot solve the problem."""
    needs: str | None = None
    """The absent disks without which the newest checkpoint is not whole."""


class DrainProgress(msgspec.Struct):
    step: int | None
    """Of the directory's newest checkpoint."""


class Flushed(msgspec.Struct):
    problem: str | None = None
    final_status: int | None = None
    """The job's exit status, if a later launch could not drain it either."""


class LeaseAnswer(msgspec.Struct):
    generation: str
    lease: Lease | None = None
    """The newest."""
    is_granted: bool = False
    problem: str | None = None


class LeaseLost(msgspec.Struct):
    """Other hosts have taken the next lease."""


LocalEvent = (
    Connected | Disconnected | Probed | Superseded | Reconciled | LeaseAnswer | LeaseLost | DrainProgress
    | Flushed | OtherMeeting
)  # fmt: skip
