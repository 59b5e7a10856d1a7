"""The controller of one agent: it leads or follows, and changes between the two."""

from reknit.agent import protocol
from reknit.agent.controller import reports
from reknit.agent.controller.effects import Effect, Follow, Input, Lead, Send, SetTimer, Timer
from reknit.agent.controller.follower import Follower
from reknit.agent.controller.job import JobController
from reknit.cluster.nodes import NodeId, NodeList
from reknit.config.job import Job


class HostController:
    """In a job that needs every host, the first one always leads."""

    def __init__(self, job: Job, nodes: NodeList, info: protocol.NodeInfo, ticket: int = 0) -> None:
        """`info` is kept up to date by this host's agent. `ticket` is the job's place in its directory."""
        self._job = job
        self._nodes = nodes
        self._info = info
        self._ticket = ticket
        self._leaderships = 0
        self.role: JobController | Follower = (
            Follower(job, nodes, info, nodes.ids[0] if nodes.index else None)
            if nodes.index or job.is_elastic(nodes.size)
            else self._lead(Lead(None, was_preempted=False))
        )

    def step(self, node: NodeId, event: Input, now: float) -> list[Effect]:
        """Take one event from a host, or a timer from this one, and return what to do about it in order."""
        own, effects = self._nodes.own_id, self.role.step(node, event, now)
        match effects[-1] if effects else None:
            case Lead() as change:
                self.role, effects[-1] = self._lead(change), reports.Notice.LEADING
            case Follow(leader):
                self.role = Follower(self._job, self._nodes, self._info, leader)
                effects[-1] = reports.Notice.FOLLOWING
            case _ if self.role.standing is self._info.standing:
                return effects
            case _:  # It goes first, so that no host is admitted by a leader that has begun to stop.
                return [Send(own, protocol.SetStanding(self.role.standing)), *effects]
        return [*effects, *(SetTimer(timer, None) for timer in Timer), *self.step(own, Timer.BEGIN, now)]

    def _lead(self, change: Lead) -> JobController:
        # No generation may have the name of an earlier one, since secrets are derived from it.
        name = f"{self._info.agent}{self._leaderships or ''}"
        self._leaderships += 1
        return JobController(self._job, self._nodes, self._info, name, self._ticket, change)
