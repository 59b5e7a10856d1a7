"""The leader's controller: starts the group on the hosts, and again after each failure."""

import enum
import signal
from collections.abc import Callable

import msgspec

from reknit.agent import protocol
from reknit.agent.controller import rendezvous, reports
from reknit.agent.controller.arbiter import Arbiter
from reknit.agent.controller.effects import Disconnect, Effect, Input, Lead, Outbox, Timer
from reknit.agent.controller.election import leader_to_follow
from reknit.agent.controller.ending import JobEnding, JobResult
from reknit.agent.controller.failures import Failure, LeaderFroze, NodeLost
from reknit.agent.controller.flushing import Flushing
from reknit.agent.controller.peers import ConnectedHosts
from reknit.agent.controller.restart_policy import RestartDecision
from reknit.agent.controller.scaling import ScalingPolicy
from reknit.agent.controller.status_keeper import StatusKeeper
from reknit.agent.controller.waiting_hosts import WaitingHosts
from reknit.agent.controller.worker_group import Outcome, WorkerGroup, WorkerGroupState
from reknit.agent.protocol import Shutdown, Standing
from reknit.cluster.nodes import NodeId, NodeList
from reknit.config.job import Job
from reknit.errors import EXIT_FAILED, EXIT_PREEMPTED
from reknit.events import types
from reknit.net.heartbeat import LOST_AFTER, Disconnected

_FROZEN_AFTER = LOST_AFTER / 2


class JobState(enum.Enum):
    RENDEZVOUS = enum.auto()
    RUNNING = enum.auto()
    REPAIRING = enum.auto()
    """Training is done, but some packs may still lack copies."""
    FLUSHING = enum.auto()
    """Hosts are about to leave, and the local tier has commits that the directory may lack."""
    SHUTTING_DOWN = enum.auto()
    """The job has ended, or this host no longer leads it."""


class JobController:
    def __init__(
        self, job: Job, nodes: NodeList, info: protocol.NodeInfo, name: str, ticket: int, start: Lead
    ) -> None:
        """`name` is this leader's own, and `ticket` a new job's place among those in its directory."""
        self._state = JobState.RENDEZVOUS
        self.group: WorkerGroup | None = None
        self._job, self._nodes, self._info = job, nodes, info
        self._out = out = Outbox(nodes.own_id)
        self._status = status = protocol.JobStatus(name, ticket)
        self._keeper = StatusKeeper(out, status, job)
        self._peers = ConnectedHosts(out)
        self._scaling = scaling = ScalingPolicy(out, job, nodes, status)
        self._arbiter = Arbiter(out, job, nodes, status, scaling)
        self.rendezvous = rendezvous.Rendezvous(out, nodes, scaling, self._arbiter, job.join_timeout, name)
        self._waiting: WaitingHosts | None = None
        self._flushing = Flushing(out, job)
        self._ending = JobEnding(out, status, self._peers, scaling, self._flushing)
        self._after_flush: tuple[JobState, Callable[[], None]] | None = None
        loss, self._was_preempted = start
        self._loss = loss
        self._last_failure = Failure(NodeLost(loss.reason), loss.node, step=loss.step) if loss else None
        self._resumed_at, self._frozen_for = -LOST_AFTER, 0.0

    @property
    def state(self) -> JobState:
        return JobState.SHUTTING_DOWN if self._peers.is_shutting_down else self._state

    @property
    def standing(self) -> Standing:
        standings = {JobState.RENDEZVOUS: Standing.LEADING, JobState.SHUTTING_DOWN: Standing.STOPPING}
        return standings.get(self.state, Standing.RUNNING)

    def step(self, node: NodeId, event: Input, now: float) -> list[Effect]:
        out = self._out
        if event is not Timer.BEGIN and now - out.now > _FROZEN_AFTER:  # Heartbeats leave no such gap.
            self._resumed_at, self._frozen_for = now, now - out.now
        out.now = now
        if self.state is JobState.SHUTTING_DOWN:
            self._peers.step(node, event)
        else:
            self._dispatch(node, event)
            self._advance()
        return out.take()

    def _dispatch(self, node: NodeId, event: Input) -> None:
        is_meeting = self.state is JobState.RENDEZVOUS
        match event:
            case Timer.BEGIN:
                self._note_arrival(node, self._info)
                self._learn_from(msgspec.structs.replace(self._info, loss=self._info.loss or self._loss))
                self._meet_again()
            case protocol.Connected(is_leader=True):  # It answers a call from before this host led.
                self._lose(node, NodeLost("it leads too"))
            case protocol.Connected(info):
                self._admit(node, info)
            case Disconnected() if node not in self._peers.infos:
                self._peers.note_hung_up(node)
            case Disconnected(reason, silent_for):
                self._lose(node, NodeLost(reason, silent_for))
            case _ if node not in self._out.present:
                pass
            case protocol.Signalled():
                self._on_signal(node, event.number)
            case protocol.RepairDone():
                self.rendezvous.topology.on_repair_done(node, event)
            case protocol.StandbysReady():
                self._scaling.warming.discard(node)
                if self._waiting and self.state is JobState.RUNNING:
                    self._waiting.resize_if_due()
            case protocol.Superseded() if is_meeting:
                self._ending.abandon(reports.Notice.SUPERSEDED, EXIT_FAILED, others_stay=True)
            case protocol.OtherMeeting() if is_meeting and self._only_waits:
                self._ending.abandon(reports.Notice.MEETING_AGAIN, protocol.EXIT_TO_MEET_AGAIN)
            case protocol.Probed() if is_meeting and (better := self._better_leader(event)):
                self._ending.hand_over(better)
            case types.Noted():
                self._out.emit(event)
            case protocol.DrainProgress(step):
                self._flushing.note_drained(step)
            case _ if self.state is JobState.FLUSHING:
                self._flushing.step(event)
            case _ if self.state is JobState.RUNNING:
                self._on_group_event(node, event)
            case _ if is_meeting:
                self._on_rendezvous_result(self.rendezvous.step(node, event))

    @property
    def _only_waits(self) -> bool:
        return self.rendezvous.is_waiting and not (self._ending.signals or self._scaling.leaving)

    def _advance(self) -> None:
        if self._job.local_dir and self.state is not JobState.SHUTTING_DOWN:
            self._flushing.tell_safe_steps(self.rendezvous.topology.copies(self._job.replicas))
        if self._after_flush and self._flushing.is_over:
            (self._state, go_on), self._after_flush = self._after_flush, None
            self._out.cancel_timers()
            go_on()
        if self.state is JobState.RUNNING and self.group and self.group.state is WorkerGroupState.ENDED:
            self._end_generation(self.group)
        is_tier_opening = self.rendezvous.is_opening_disks and self._flushing.has_time
        if self.state is JobState.RENDEZVOUS and self._ending.signals and not is_tier_opening:
            self._after(Outcome("preempted"))
        if self.state is JobState.RENDEZVOUS and self._scaling.leaving and self.rendezvous.is_waiting:
            self._release_leavers()  # Their time is short, and nobody can take over from them now.
            if self._out.own in self._scaling.leaving:
                self._end(JobResult("preempted"))
        is_repair_over = self._ending.signals or not self.rendezvous.topology.repairing
        if self.state is JobState.REPAIRING and self.group and is_repair_over:
            self._finish(JobResult(self.group.outcome.ending))

    # The hosts come and go.

    def _admit(self, node: NodeId, info: protocol.NodeInfo) -> None:
        if known := self._peers.infos.get(node):
            is_same = info.agent == known.agent
            self._forget(
                node, NodeLost("it was out of contact" if is_same else "another agent has taken its place")
            )
        self._peers.add(node, info)
        self._note_arrival(node, info)
        self.rendezvous.has_new_node = True
        if self.state is JobState.RENDEZVOUS:
            self._learn_from(info)
            self.rendezvous.start_over()
        elif self.state is JobState.RUNNING and self._waiting:
            self._waiting.admit(node)
        elif self.state is JobState.RUNNING and self.group and self.group.admit(node):
            self.rendezvous.topology.announce(node)
            self._keeper.share()

    def _note_arrival(self, node: NodeId, info: protocol.NodeInfo) -> None:
        self._scaling.note_arrival(info)
        self._arbiter.voting.add(node, info.ballot)
        self._arbiter.is_lease_current = False

    def _learn_from(self, info: protocol.NodeInfo) -> None:
        if self._keeper.learn(info):
            lost = info.loss and info.loss.node
            self._scaling.expect([node for node in self._status.roster.present if node != lost])

    def _better_leader(self, found: protocol.Probed) -> NodeId | None:
        best = leader_to_follow(self._info, found.peers)
        return best if self._scaling.is_elastic and best != self._out.own else None

    def _lose(self, node: NodeId, loss: NodeLost) -> None:
        self._out.emit(Disconnect(node))
        if node not in self._peers.infos:
            return
        self._forget(node, loss)
        if self.state is JobState.RENDEZVOUS:
            self.rendezvous.start_over()

    def _forget(self, node: NodeId, loss: NodeLost) -> None:
        out = self._out
        has_just_resumed = out.now - self._resumed_at < _FROZEN_AFTER
        was_needed = self._scaling.is_trainer(node)
        self._remove(node, is_its_fault=not has_just_resumed)
        reason = LeaderFroze(round(self._frozen_for)) if has_just_resumed else loss
        if self.state is JobState.RUNNING and self.group:
            self.group.on_node_left(node, reason)
        elif self.group and self.state is JobState.RENDEZVOUS and was_needed:
            # Between generations a loss interrupts no work, and so costs no restart.
            self._note_failure(Failure(reason, out.own if has_just_resumed else node))

    def _remove(self, node: NodeId, *, is_its_fault: bool = True) -> None:
        self._peers.remove(node)
        self._arbiter.voting.remove(node)
        self._scaling.note_departure(node, counts=is_its_fault)
        if self._job.local_dir:
            self._out.send(protocol.DrainWithout(node), [self._out.own])
        self.rendezvous.topology.note_departure(node)

    def _dismiss(self, node: NodeId) -> None:
        """Let a preempted host exit."""
        self._peers.dismiss(node, Shutdown(EXIT_PREEMPTED))
        self._remove(node)

    def _release_leavers(self) -> None:
        for node in sorted(self._scaling.leaving - {self._out.own}):
            self._dismiss(node)

    def _on_signal(self, node: NodeId, number: int) -> None:
        group = self.group if self.state is JobState.RUNNING else None
        if number != signal.SIGINT and node in self._scaling.leaving:
            return
        if group and number != signal.SIGINT and node != self._out.own and group.auxiliary.can_leave(node):
            self._dismiss(node)
            group.on_node_left(node, None)
            return
        is_repeat = self._ending.note_signal(node, number, is_flushing=self.state is JobState.FLUSHING)
        if group:
            group.on_signal(node, number, is_repeat=is_repeat)

    # A generation starts, runs and ends.

    def _on_rendezvous_result(self, result: rendezvous.Result) -> None:
        match result:
            case rendezvous.Decided():
                self._on_decided(result)
            case rendezvous.Complete():
                self._start_generation(result)
            case rendezvous.Stuck(nodes):
                for node in nodes:
                    self._lose(node, NodeLost("its agent is stuck"))
            case rendezvous.StandDown(successor):
                self._ending.hand_over(successor)
            case rendezvous.EndedElsewhere(status):
                self._ending.abandon(reports.Notice.ENDED_ELSEWHERE, status)
            case rendezvous.GaveUp(why, status, is_about_storage):
                if is_about_storage:  # Then that is the cause, and not what came before.
                    self._last_failure, self._was_preempted = None, False
                if self._was_preempted:
                    self._end(JobResult("preempted", why=why))
                else:
                    self._end(JobResult("failed", why=why, status=status))

    def _on_decided(self, decided: rendezvous.Decided) -> None:
        out, status, scaling = self._out, self._status, self._scaling
        status.epoch, status.is_shared = decided.epoch, decided.is_shared
        self._arbiter.is_lease_current = True
        if scaling.is_elastic and not decided.is_shared:  # This disk may have been away for some jobs.
            status.ticket = 0
        out.emit(reports.Notice.DECIDED)
        self._last_failure = self._keeper.take_over(scaling) or self._last_failure
        if scaling.is_elastic and self._keeper.policy.used > self._job.max_restarts:
            self._end(JobResult("failed", why=RestartDecision.NO_RESTART_LEFT))
            return
        self._release_leavers()
        if is_leaving := out.own in scaling.leaving:
            scaling.note_departure(out.own, counts=True)
        scaling.adopt(decided.trainers)
        if is_leaving:
            self._keeper.share()
            self._ending.hand_over(decided.trainers[0])
        else:
            self.rendezvous.prepare()

    def _start_generation(self, met: rendezvous.Complete) -> None:
        out, status = self._out, self._status
        if self._last_failure and self._last_failure.rank is None and self._nodes.hosts:
            out.emit(reports.GoingOn(self._last_failure))
        self._last_failure, self._was_preempted = None, False
        history = self._keeper.begin_generation([self._info, *self._peers.infos.values()])
        start = protocol.Start(
            status.job_id, status.restarts, met.membership, met.kv_port, history, status.is_cold
        )
        out.cancel_timers()
        self._state = JobState.RUNNING
        self.group = group = WorkerGroup(out, self._job, start, expects_run=status.uses_run)
        if self._scaling.is_elastic:
            voting = self._arbiter.voting
            self._waiting = WaitingHosts(out, self._nodes, group, self._scaling, voting, self._keeper)

    def _on_group_event(self, node: NodeId, event: Input) -> None:
        assert self.group
        self._arbiter.is_lease_current &= not isinstance(event, protocol.LeaseLost)
        self.group.step(node, event)
        if self._waiting:
            self._waiting.step(node, event)
        if isinstance(event, protocol.Heartbeat) and node == self._out.own:
            self._keeper.note_step(self.group)
        elif isinstance(event, types.Event) and (event.rank or 0) < len(self.group.workers.trainers):
            self._keeper.note_event(event)
            self._flushing.note_event(event)

    def _end_generation(self, group: WorkerGroup) -> None:
        out, outcome = self._out, group.outcome
        self._keeper.end_generation(group)
        out.cancel_timers()
        out.send(protocol.EndGeneration())
        if group.false_start and outcome.ending not in ("preempted", "interrupted"):
            self._keeper.note_false_start(group.false_start)
            self._meet_again()
            return
        self._keeper.note_cost(group, outcome.failure)
        if group.is_resizing and outcome.ending == "preempted" and not self._ending.signals:
            self._status.restarts += 1
            self._meet_again()
        else:
            self._after(outcome)

    def _after(self, outcome: Outcome) -> None:
        """Decide between the next generation and the end of the job."""
        ending, failure = outcome
        if ending == "preempted" and (forced := self._ending.forced_ending):
            self._finish(JobResult(forced, failure))
        elif ending == "preempted" and self._ending.signals:
            self._flush_then(lambda: self._after_preemption(failure))
        elif ending == "failed" and failure:
            decision = self._keeper.decide(failure, self._scaling)
            if decision is RestartDecision.RESTART:
                self._note_failure(failure, self._keeper.policy.used)
                self._scaling.note_failure(failure)
                self._meet_again()
            else:
                self._finish(JobResult(ending, failure, decision, failure.exit_status))
        elif ending in ("done", "stopped") and self.rendezvous.topology.repairing:
            self._out.emit(reports.Notice.AWAITING_REPAIRS)
            self._state = JobState.REPAIRING
        else:
            self._finish(JobResult(ending, failure))

    def _flush_then(self, go_on: Callable[[], None], *, is_last: bool = False) -> None:
        """Go on once the local tier is drained, since the hosts' disks may not outlast their agents."""
        if not (self._job.local_dir and (self.group or self.rendezvous.state is rendezvous.State.PREPARING)):
            go_on()
            return
        self._after_flush, self._state = (self.state, go_on), JobState.FLUSHING
        self._flushing.begin(is_last=is_last)

    def _finish(self, result: JobResult) -> None:
        self._flush_then(lambda: self._end(result), is_last=result.is_complete)

    def _end(self, result: JobResult) -> None:
        self._ending.end(result, self._last_failure)

    def _after_preemption(self, failure: Failure | None) -> None:
        """Let the preempted hosts go, unless a signal during the flush has ended the job."""
        if forced := self._ending.forced_ending:
            self._end(JobResult(forced, failure))
            return
        if failure:
            self._note_failure(failure)
        self._ending.mark_preempted_as_leaving()
        if not self._scaling.is_elastic:
            self._release_leavers()
        self._was_preempted = self.group is not None
        # If this host leaves, the next leader counts the restart.
        if self.state is JobState.RUNNING and self._out.own not in self._scaling.leaving:
            self._status.restarts += 1
        self._meet_again()

    def _note_failure(self, failure: Failure, restarts_used: int | None = None) -> None:
        self._last_failure = failure
        self._out.emit(reports.FailureSeen(failure, restarts_used))

    def _meet_again(self) -> None:
        self._state, self._waiting = JobState.RENDEZVOUS, None
        for info in self._peers.infos.values():
            self._learn_from(info)
        self.rendezvous.begin()
