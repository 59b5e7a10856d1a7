"""Supervises one generation of the workers, from their start until all have exited."""

import enum
import math
import signal
from dataclasses import replace
from typing import NamedTuple

from reknit.agent import protocol
from reknit.agent.controller import reports
from reknit.agent.controller.auxiliary import AuxiliaryRoles
from reknit.agent.controller.effects import Input, Outbox, SetTimer, Timer
from reknit.agent.controller.evaluator_watchdog import EvaluatorWatchdog
from reknit.agent.controller.failures import Failure, LeaderFroze, NodeLost, first_cause
from reknit.agent.controller.health_monitor import HealthMonitor
from reknit.agent.controller.workers import Workers, WorkerState
from reknit.agent.health.aborts import is_collective_timeout
from reknit.cluster.nodes import NodeId
from reknit.config.job import Job
from reknit.errors import EXIT_PREEMPTED
from reknit.events import types
from reknit.ipc import messages

_WAIT_FOR_FIRST_CAUSE = 3.0
_WAIT_FOR_TRACEBACK = 12.0
_EXIT_HANDLER_GRACE = 5.0
_KILL_WITHIN = 60.0
_WARM_UP_AFTER = 20.0  # This is for scripts whose first step cannot be seen.
_LONGEST_TICK = 2.0  # A longer gap is a pause of the whole host, which is no stall.


class WorkerGroupState(enum.Enum):
    RUNNING = enum.auto()
    DRAINING = enum.auto()
    """After a signal, the workers have the grace period to save and exit."""
    DIAGNOSING = enum.auto()
    """A worker has lost a peer, and the first cause may still be on its way."""
    STOPPING = enum.auto()
    """The cause of a failure is known, and the workers are told to exit."""
    KILLING = enum.auto()
    SCORING = enum.auto()
    """Training is done, and the evaluator scores the last checkpoint."""
    ENDED = enum.auto()


State = WorkerGroupState


class Outcome(NamedTuple):
    ending: types.Ending
    failure: Failure | None = None
    """Also set when a failure cut a preemption short."""


class WorkerGroup:
    def __init__(self, out: Outbox, job: Job, start: protocol.Start, *, expects_run: bool) -> None:
        self.state = State.RUNNING
        self.started_at = out.now
        self.failed_at: float | None = None
        self.false_start: messages.WentCold | messages.OtherSeed | None = None
        """Why the workers must start again before they have trained."""
        self.is_resizing = False
        self.workers = workers = Workers(out, start.membership.ranks)
        self.auxiliary = AuxiliaryRoles(out, workers, start, job.max_restarts)
        self._health = HealthMonitor(out, workers, job.stall_timeout, expects_run=expects_run)
        self._evaluation = EvaluatorWatchdog(out, job.stall_timeout)
        self._evaluator = next(iter(workers.ranks.with_role("evaluator")), None)
        """Its rank, also where it is a job of its own."""
        self._out = out
        self._job = job
        self._start = start
        self._statuses: dict[NodeId, dict[int, protocol.WorkerStatus]] = {}
        self._failures: list[Failure] = []
        # Every rank has events when a generation ends, so no event may cost a pass over all ranks.
        self._has_cause = self._has_killed_starters = False
        self._unexited = set(range(len(workers.trainers)))
        self._silent = set(self._unexited)
        """Those among them that have not failed."""
        self._dying: set[int] = set()
        """Those among these that have left `Run` with an error."""
        self._finished_early: list[int] | None = None
        self._request: types.Ending | None = None
        self._deadline = math.inf
        self._ticked_at = out.now
        out.send(start, [node for node in reversed(out.present) if node in start.membership.members])

    @property
    def is_steady(self) -> bool:
        """Whether all ranks are taking steps, so that each would soon answer a request to commit one."""
        is_training = all(worker.state is WorkerState.TRAINING for worker in self.workers.trainers)
        is_quiet = self.state is State.RUNNING and not (self.is_resizing or self._health.watchdog.is_in_phase)
        return is_training and is_quiet

    @property
    def outcome(self) -> Outcome:
        trainers = self.workers.trainers
        finished = self.workers.finished()
        early = finished if self._finished_early is None else self._finished_early
        cause = self.workers.with_spread(first_cause(self._failures, early)) if self._failures else None
        endings = {worker.ending for worker in trainers} - {None}
        # A script without `Run` that exits with 0 after a signal has only obeyed it.
        has_run_to_its_end = len(finished) == len(trainers) and endings and endings <= {"done", "stopped"}
        if self._request and not has_run_to_its_end:
            return Outcome(self._request, cause)
        if cause:
            return Outcome("failed", cause)
        if self.is_resizing and not has_run_to_its_end:
            return Outcome("preempted")
        return Outcome("stopped" if "stopped" in endings else "done")

    def step(self, node: NodeId, event: Input) -> None:
        if self._evaluator is not None and isinstance(event, types.Event) and event.rank == self._evaluator:
            self._evaluation.note(event)
        match event:
            case Timer.DEADLINE:
                self._on_deadline()
            case Timer.STACKS if self.state is State.RUNNING:
                self._fail(self._health.conclude())
            case protocol.Stacks() if self.state is State.RUNNING:
                self._fail(self._health.on_stacks(node, event))
            case protocol.Started():
                self.workers.on_started(node, event, self._start.restarts)
            case protocol.Heartbeat():
                self._on_heartbeat(node, event)
            case protocol.GenerationReady(self._start.membership.generation) if self._may_restart:
                self._fail(self.auxiliary.on_node_ready(node, event.ip))
            case messages.WentCold() | messages.OtherSeed() if self.state is not State.SCORING:
                self.false_start = event
                self._kill_all()
            case types.Event(rank=int(rank)) if rank < len(self.workers.trainers):
                self._on_trainer_event(rank, event)
            case types.Event(rank=int(rank)):
                self._on_auxiliary_event(rank, event)
        self._advance()

    def admit(self, node: NodeId) -> bool:
        """Bring a host that has joined into this generation, and return whether it can take part."""
        if is_auxiliary := self.workers.ranks.is_auxiliary_node(node):
            generation = self._start.membership.generation
            self._out.send(protocol.BeginGeneration(generation, opens_disk=False), [node])
        return is_auxiliary

    def resize(self) -> None:
        """Have the workers commit a step and exit. Nothing presses, so only the watchdog limits that."""
        self.is_resizing = True
        self.workers.signal(self.workers.alive(), signal.SIGTERM)

    def fail(self, failure: Failure) -> None:
        self._fail(failure)
        self._advance()

    def on_signal(self, node: NodeId, number: int, *, is_repeat: bool) -> None:
        is_interrupt, workers = number == signal.SIGINT, self.workers
        if self.state is State.SCORING:
            self.state = State.ENDED
        elif is_interrupt and is_repeat:
            self._kill_all()
        elif not self._request:
            self._drain("interrupted" if is_interrupt else "preempted")
            in_run = {rank for rank in workers.alive() if workers[rank].is_in_run}
            self._out.emit(reports.Draining(node, number, workers[0].step, is_saving=bool(in_run)))
            workers.signal(in_run, signal.SIGTERM)
            workers.signal(set(workers.alive()) - in_run, signal.SIGINT if is_interrupt else signal.SIGTERM)

    def on_node_left(self, node: NodeId, reason: NodeLost | LeaderFroze | None) -> None:
        """Go on without a host that was lost for `reason`, or that was preempted and can be spared."""
        workers, ranks = self.workers, self.workers.ranks.on_node(node)
        self._statuses.pop(node, None)
        is_auxiliary = workers.ranks.is_auxiliary_node(node)
        if reason is None or (is_auxiliary and self.state is not State.SCORING):
            self.auxiliary.on_node_left(node, reason)
        elif ranks and not self._blame_node(node, reason) and workers.ranks.evaluator in workers.alive(ranks):
            self._out.emit(reports.Notice.EVALUATOR_LOST)
        for rank in workers.alive(ranks):
            workers[rank].state = WorkerState.ABSENT
        self._advance()

    @property
    def _may_restart(self) -> bool:
        return self.state in (State.RUNNING, State.SCORING)

    def _blame_node(self, node: NodeId, reason: NodeLost | LeaderFroze) -> bool:
        """Return whether a host's loss fails training. It then explains its workers' earlier deaths."""
        workers, ranks = self.workers, self.workers.ranks.on_node(node)
        deaths = [f for f in self._failures if f.rank in ranks and not isinstance(f.reason, messages.Raised)]
        is_needed = deaths or workers.ranks.is_async or set(ranks).intersection(workers.alive())
        if self.state is State.SCORING or not is_needed:
            return False
        self._failures = [each for each in self._failures if each not in deaths]
        culprit = self._out.own if isinstance(reason, LeaderFroze) else node
        self._fail(Failure(reason, culprit, step=workers[ranks[0]].step), is_decisive=True)
        return True

    def _on_trainer_event(self, rank: int, event: types.Event) -> None:
        worker = self.workers[rank]
        self._health.note(event)
        match event:
            case protocol.Exited():
                worker.note_step(event.step)
                self._on_exit(rank, event)
            case messages.Raised():
                worker.note_step(event.step)
                worker.raised = event
                if not (self._request == "interrupted" and event.is_interrupt):
                    self._fail(self.workers.failure(rank, event))
            case types.Entered():
                worker.state, worker.step, worker.ending = WorkerState.RESTORING, None, None
                self._dying.discard(rank)
                if self._request or self.is_resizing:  # It may have been deaf to the first signal.
                    self.workers.signal([rank], signal.SIGTERM)
            case types.Resumed():
                worker.state, worker.step = WorkerState.TRAINING, event.step or 0
            case types.Stepping():
                self.workers.warm_up([rank])
                if rank == 0:
                    self.auxiliary.warm_up()
            case messages.Rescuable():
                worker.rescue_within = event.seconds
            case types.Left():
                worker.state, worker.ending = WorkerState.LEFT, event.ending
                if event.ending == "failed" and rank in self._silent:
                    self._dying.add(rank)
                if rank == 0 and event.ending == "preempted":  # A worker cannot tell why it was signalled.
                    is_preempted = self._request == "preempted" or not (self._request or self.is_resizing)
                    self._out.emit(reports.Drained(event.step, is_preempted))
            case types.Committed():
                self.auxiliary.note_result("worker")
        if isinstance(event, types.AnyEvent):
            self._out.emit(event)

    def _on_auxiliary_event(self, rank: int, event: types.Event) -> None:
        match event:
            case protocol.Exited():
                self._fail(self.auxiliary.on_exit(rank, event, may_restart=self._may_restart))
            case messages.Raised():
                self.auxiliary.on_raised(rank, event)
            case types.Scored():
                self.auxiliary.note_result("evaluator")
                self._out.emit(event)

    def _on_exit(self, rank: int, exited: protocol.Exited) -> None:
        workers, worker = self.workers, self.workers[rank]
        worker.state, worker.status = WorkerState.EXITED, exited.status
        has_failed = rank not in self._silent
        for ranks in self._unexited, self._silent, self._dying:
            ranks.discard(rank)
        if exited.status == 0:
            return
        if exited.status == EXIT_PREEMPTED and not self._failures:
            if self.is_resizing:
                self._end_within(self._job.grace)
            elif not self._request:  # The signal went to the workers alone.
                self._drain("preempted")
                starting = (each for each in workers.alive() if workers[each].state is WorkerState.STARTING)
                workers.signal(starting, signal.SIGTERM)
        elif self._request and worker.step is None:
            # Under `Run` the others would wait, with nothing to save.
            if self._health.watchdog.is_armed and not self._has_killed_starters:
                self._has_killed_starters = True
                workers.kill(workers.alive())
        elif (self._request or (self.is_resizing and exited.status == -signal.SIGTERM)) and worker.ending:
            pass  # It had left `Run`, and only obeyed the signal.
        elif not has_failed:
            if not self._failures and is_collective_timeout(exited.stderr_tail):
                self._out.send(protocol.DumpStacks())  # They go to the logs, and show whom it waited for.
            self._fail(workers.failure(rank, exited))

    def _on_heartbeat(self, node: NodeId, heartbeat: protocol.Heartbeat) -> None:
        out, workers = self._out, self.workers
        self._statuses[node] = heartbeat.workers
        for rank in workers.alive(heartbeat.workers):
            workers[rank].note_step(heartbeat.workers[rank].progress.step)
        if node != out.own:  # The leader's own heartbeat is the one clock of the whole job.
            return
        seconds, self._ticked_at = min(out.now - self._ticked_at, _LONGEST_TICK), out.now
        statuses = {rank: each for of_node in self._statuses.values() for rank, each in of_node.items()}
        self.auxiliary.tick(seconds, statuses)
        if (step := workers.finished_step) is not None:
            self.auxiliary.note_step(step)
        if self.state is State.SCORING:
            if self._evaluation.ends_last_wait(seconds, statuses.get(self._evaluator or 0)):
                self.state = State.ENDED
        elif self.state is not State.RUNNING:  # A stopped worker would use up the whole grace period.
            stopped = (rank for rank, status in statuses.items() if status.is_stopped)
            workers.signal(set(stopped).intersection(workers.alive()), signal.SIGCONT)
        else:
            if any(worker.is_in_run for worker in workers.trainers):
                out.emit(reports.StepReached(workers.finished_step or 0))
            elif out.now - self.started_at > _WARM_UP_AFTER and not self._health.watchdog.is_armed:
                workers.warm_up(r for r in workers.alive() if workers[r].state is WorkerState.STARTING)
            self._fail(self._health.tick(seconds, statuses))
            for rank in workers.alive(statuses.keys() & {self._evaluator}):
                self._watch_evaluator(rank, seconds, statuses[rank])

    def _watch_evaluator(self, rank: int, seconds: float, status: protocol.WorkerStatus) -> None:
        workers = self.workers
        if not (hung := self._evaluation.tick(seconds, status, uses_run=self._health.watchdog.is_armed)):
            return
        self._out.send(protocol.DumpStacks(), [workers.ranks.node_of(rank)])
        if workers.ranks.is_auxiliary(rank):
            self.auxiliary.kill(rank, hung)
        else:
            workers.kill([rank])
            self._fail(workers.failure(rank, hung))

    def _drain(self, request: types.Ending) -> None:
        self._request = request
        if self.state is State.RUNNING:
            self.state = State.DRAINING
        self._end_within(self._job.grace)

    def _fail(self, failure: Failure | None, *, is_decisive: bool = False) -> None:
        """Take a failure as a possible cause. While workers are being ended, only a decisive one counts."""
        if failure is None or self.state is State.SCORING:  # Training is done, whatever fails now.
            return
        if self.state in (State.STOPPING, State.KILLING) and not is_decisive:
            return
        if failure.step is None and self.workers.ranks.is_async:  # Only the chief counts steps.
            failure = replace(failure, step=self.workers[0].step)
        self._failures.append(failure)
        self._has_cause |= not failure.is_follow_on
        self._silent -= {failure.rank}
        self._dying -= {failure.rank}
        if self.failed_at is None:
            self.failed_at = self._out.now
            self._out.send(protocol.Mute())
        if self.state in (State.RUNNING, State.DRAINING):
            self.state = State.DIAGNOSING

    def _advance(self) -> None:
        """Make the transitions that depend on all workers, and not on one event."""
        workers, evaluator = self.workers, self.workers.ranks.evaluator
        if self.state is State.ENDED:
            return
        if workers.is_any_alive(self._unexited):
            if self.state is State.DIAGNOSING:
                self._settle_on_cause()
            return
        if self.state is not State.SCORING:
            is_cut_short = self.is_resizing and len(workers.finished()) < len(workers.trainers)
            if self.false_start or self._request or self._failures or is_cut_short:
                self.state = State.ENDED
                return
            self._begin_scoring()
        if not (evaluator and workers[evaluator].is_alive):
            self.state = State.ENDED

    def _begin_scoring(self) -> None:
        out, evaluator = self._out, self.workers.ranks.evaluator
        self.state = State.SCORING
        out.cancel_timers()
        self.auxiliary.end_training()
        if evaluator and self.workers[evaluator].is_alive:
            self._evaluation.begin_last_wait()

    def _settle_on_cause(self) -> None:
        """Stop the workers once the cause is known. A rank that lost its peer may be the first to speak."""
        assert self.failed_at is not None
        out, workers = self._out, self.workers
        if not self._has_cause and workers.is_any_alive(self._silent):
            is_someone_dying = workers.is_any_alive(self._dying)
            until = self.failed_at + (_WAIT_FOR_TRACEBACK if is_someone_dying else _WAIT_FOR_FIRST_CAUSE)
            if out.now < until:
                out.emit(SetTimer(Timer.FIRST_CAUSE, until))
                return
        self.state, cause = State.STOPPING, first_cause(self._failures, [])
        self._finished_early = workers.finished()  # Those that exit with 0 from now on only obey.
        has_raised = isinstance(cause.reason, messages.Raised)
        others = [rank for rank in workers.alive() if not (has_raised and rank == cause.rank)]
        if self._health.watchdog.is_armed or not others:  # With a rank gone, `Run` can save nothing.
            survivors = [rank for rank in others if rank != cause.rank and workers[rank].rescue_within]
            workers.rescue(survivors)
            workers.kill(rank for rank in others if rank not in survivors)
            self._end_within(max(_EXIT_HANDLER_GRACE, *(each.rescue_within for each in workers.trainers)))
        else:
            workers.signal(others, signal.SIGTERM)
            out.emit(reports.GivingGrace(others, after_worker_failure=True))
            self._end_within(self._job.grace)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, self._out.now + seconds)
        self._out.emit(SetTimer(Timer.DEADLINE, self._deadline))

    def _on_deadline(self) -> None:
        late = self.workers.alive()
        if self.state is State.KILLING:
            self._out.emit(reports.Unkillable(late))
            for rank in late:
                self.workers[rank].state = WorkerState.EXITED
            return
        if self.state is not State.STOPPING:
            self._out.emit(reports.GraceOver(late))
        self._kill_all()

    def _kill_all(self) -> None:
        self.state, self._deadline = State.KILLING, math.inf
        self._end_within(_KILL_WITHIN)
        self.workers.kill(self.workers.alive())
