"""The state of each process in a generation."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace

from reknit.agent import protocol
from reknit.agent.controller import reports
from reknit.agent.controller.effects import Outbox
from reknit.agent.controller.failures import Failure, Reason
from reknit.cluster.nodes import NodeId
from reknit.cluster.ranks import RankAssignment
from reknit.events.types import Ending, Launched
from reknit.ipc.messages import Raised, Rescue


class WorkerState(enum.Enum):
    ABSENT = enum.auto()
    """Its host is not connected."""
    STARTING = enum.auto()
    RESTORING = enum.auto()
    TRAINING = enum.auto()
    LEFT = enum.auto()
    """It has left `Run`, and the rest of its script is running."""
    EXITED = enum.auto()


@dataclass
class Worker:
    state: WorkerState
    started_at: float
    step: int | None = None
    """None until it has resumed."""
    ending: Ending | None = None
    """How it left `Run`."""
    status: int | None = None
    raised: Raised | None = None
    rescue_within: float = 0.0
    """The seconds that it needs to keep its live state after another's failure, if it can."""

    @property
    def is_alive(self) -> bool:
        return self.state not in (WorkerState.ABSENT, WorkerState.EXITED)

    @property
    def is_in_run(self) -> bool:
        return self.state in (WorkerState.RESTORING, WorkerState.TRAINING)

    def note_step(self, step: int) -> None:
        if self.step is not None:
            self.step = step


class Workers:
    """All processes by rank, and the commands about them."""

    def __init__(self, out: Outbox, ranks: RankAssignment) -> None:
        self.ranks = ranks
        self._out = out
        self._all = [
            Worker(WorkerState.STARTING if each.node in out.present else WorkerState.ABSENT, out.now)
            for each in ranks.instances
        ]
        self.trainers = self._all[: ranks.world_size]
        self._starting = set(filter(ranks.on_node, out.present))
        self._is_warm = True

    def __getitem__(self, rank: int) -> Worker:
        return self._all[rank]

    @property
    def finished_step(self) -> int | None:
        """The last step that every rank has finished, once all have resumed."""
        steps = [worker.step for worker in self.trainers if worker.step is not None]
        return min(steps) if len(steps) == len(self.trainers) else None

    @property
    def step_at_end(self) -> int | None:
        """Like `finished_step`, but without the ranks of a lost host, whose last heartbeat is out of date."""
        known = (each.step for each in self.trainers if each.state is not WorkerState.ABSENT)
        finished = self.finished_step
        return None if finished is None else min((each or 0 for each in known), default=finished)

    def on_started(self, node: NodeId, started: protocol.Started, restarts: int) -> None:
        if started.pids:
            self._out.emit(reports.WorkersStarted(node, started.pids, started.is_warm))
        if node in self._starting:
            self._starting.remove(node)
            self._is_warm &= started.is_warm
            if not self._starting:
                self._out.emit(Launched(restarts, self._is_warm))

    def alive(self, among: Iterable[int] | None = None) -> list[int]:
        """Return the living among these ranks, or among those that run the training loop."""
        return [
            rank for rank in (range(len(self.trainers)) if among is None else among) if self[rank].is_alive
        ]

    def is_any_alive(self, among: Iterable[int]) -> bool:
        return any(self[rank].is_alive for rank in among)

    def finished(self) -> list[int]:
        return [rank for rank, worker in enumerate(self.trainers) if worker.status == 0]

    def failure(self, rank: int, reason: Reason) -> Failure:
        return Failure(reason, self.ranks.node_of(rank), rank, self[rank].step)

    def with_spread(self, failure: Failure) -> Failure:
        """Add to a failure whether other hosts had the same."""
        if not isinstance(first := failure.reason, Raised):
            return failure
        alike = [
            self.failure(rank, raised)
            for rank, worker in enumerate(self.trainers)
            if (raised := worker.raised) and (raised.kind, raised.place) == (first.kind, first.place)
        ]
        nodes = {each.node for each in alike if not each.is_follow_on}
        return replace(failure, is_on_several_hosts=len(nodes) > 1)

    def signal(self, ranks: Iterable[int], number: int) -> None:
        self._out.send_for(self.ranks, ranks, lambda own: protocol.Signal(own, number))

    def kill(self, ranks: Iterable[int]) -> None:
        self._out.send_for(self.ranks, ranks, protocol.Kill)

    def rescue(self, ranks: Iterable[int]) -> None:
        self._out.send_for(self.ranks, ranks, lambda own: protocol.TellWorkers(own, Rescue()))

    def warm_up(self, ranks: Iterable[int]) -> None:
        self._out.send_for(self.ranks, ranks, protocol.WarmUp)
