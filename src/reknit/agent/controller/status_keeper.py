"""Keeps the job's status and its restart budget across generations, and across leaders."""

import copy
from collections.abc import Iterable

from reknit.agent import protocol
from reknit.agent.controller import reports
from reknit.agent.controller.effects import Outbox
from reknit.agent.controller.failures import Failure, NodeLost
from reknit.agent.controller.restart_policy import RestartDecision, RestartPolicy
from reknit.agent.controller.scaling import ScalingPolicy
from reknit.agent.controller.worker_group import WorkerGroup
from reknit.config.job import Job
from reknit.errors import SupersededError
from reknit.events import types
from reknit.ipc import messages
from reknit.ipc.context import History

_HEALTHY_AFTER = 1800.0  # This is for scripts without `Run`, whose steps cannot be seen.


class StatusKeeper:
    def __init__(self, out: Outbox, status: protocol.JobStatus, job: Job) -> None:
        self.status = status
        self.policy = RestartPolicy(job.max_restarts)
        self._awaits_import = bool(job.missing_line)
        self._out = out
        self._has_history = False
        self._is_inherited = False
        self._was_fenced = False
        self._loss: protocol.LeaderLoss | None = None
        self._lost_at = 0.0
        self._first_save_within: float | None = None
        self._resumed_at: float | None = None
        self._down_since: float | None = None

    def learn(self, info: protocol.NodeInfo) -> bool:
        """Take over a host's account of the job if it is the newer one, and return whether it was."""
        if not (theirs := info.status):
            return False
        status = self.status
        is_further = self._is_inherited and (theirs.epoch, theirs.restarts) > (status.epoch, status.restarts)
        if is_newer := not self._has_history or theirs.epoch > status.epoch or is_further:
            for name in theirs.__struct_fields__:  # The other parts of the controller hold this object.
                setattr(status, name, copy.deepcopy(getattr(theirs, name)))
            self._has_history = self._is_inherited = True
            self.policy.used, self._loss = status.budget_used, None
        if self._is_inherited and info.loss and not self._loss and theirs.epoch == status.epoch:
            self._loss, self._lost_at = info.loss, self._out.now - info.loss.seconds_ago
        return is_newer

    def take_over(self, scaling: ScalingPolicy) -> Failure | None:
        """Book the change of leader, if there was one. Return the failure, if the last was lost."""
        was_inherited, self._is_inherited, self._has_history = self._is_inherited, False, True
        status, loss, self._loss = self.status, self._loss, None
        status.restarts += was_inherited
        if not loss:
            return None
        if loss.step is not None and status.progress.note_step(loss.step):
            self.policy.note_progress()
        if loss.step is not None:
            status.progress.note_failure(loss.step)
        scaling.count_departure(loss.node)
        self.policy.used += not scaling.is_first_departure(loss.node)
        self._down_since = self._lost_at
        failure = Failure(NodeLost(loss.reason), loss.node, step=loss.step)
        self._out.emit(reports.FailureInherited(failure, self._out.now - self._lost_at))
        return failure

    def begin_generation(self, hosts: Iterable[protocol.NodeInfo]) -> History:
        status, progress, self._resumed_at = self.status, self.status.progress, None
        # The leader's disk may be new, and know nothing of the run.
        status.seed = status.seed or next((each.seed for each in hosts if each.seed), status.job_id)
        self.share()
        return History(
            status.ticket,
            dict(progress.committed),
            dict(progress.runs_left),
            self._first_save_within,
            progress.last_failure,
            progress.has_run_out_of_memory,
            status.seed,
            status.uses_run,
        )

    def share(self) -> None:
        self.status.budget_used = self.policy.used
        self._out.send(copy.deepcopy(self.status))

    def note_step(self, group: WorkerGroup) -> None:
        step = group.workers.finished_step
        if step is not None and self.status.progress.note_step(step) and self.policy.used:
            self.policy.note_progress()
            self.share()

    def note_event(self, event: types.Event) -> None:
        """Take an event from a rank that runs the training loop."""
        status, progress, now = self.status, self.status.progress, self._out.now
        match event:
            case messages.Durable():
                if progress.note_commit(event.directory, event.step):
                    self.policy.note_progress()
                self.share()
            case messages.RunsLeft():
                progress.runs_left[event.directory] = max(
                    event.count, progress.runs_left.get(event.directory, 0)
                )
                self.share()
            case types.Entered(rank=0):
                status.uses_run, progress.directory = True, event.directory
                self.share()
            case types.Entered() | messages.UsesRun() if not status.uses_run:
                status.uses_run = True
                self.share()
            case messages.ImportsReknit() if not status.imports_reknit:
                status.imports_reknit = True
                self.share()
            case types.Resumed(rank=0):
                durable = (event.checkpoint_step or 0) if event.is_from_snapshot else None
                progress.note_resumed(event.step or 0, durable)
                self._resumed_at = now
            case types.Committed():
                progress.durable[progress.directory], self._was_fenced = event.step, False
            case types.Stepping() if self._down_since is not None:
                self._out.emit(types.Recovered(now - self._down_since))
                self._down_since = None

    def note_false_start(self, cause: messages.WentCold | messages.OtherSeed) -> None:
        if isinstance(cause, messages.OtherSeed):
            self._out.emit(reports.Notice.OTHER_SEED)
            self.status.seed = cause.seed
        else:
            self._out.emit(reports.Notice.WENT_COLD)
            self.status.is_cold = True

    def end_generation(self, group: WorkerGroup) -> None:
        self.note_step(group)
        if self._down_since is None:
            self._down_since = group.failed_at

    def decide(self, failure: Failure, scaling: ScalingPolicy) -> RestartDecision:
        """Book a restart, or say why there is none."""
        status, reason = self.status, failure.reason
        is_fenced = isinstance(reason, messages.Raised) and reason.kind == SupersededError.__name__
        begins_anew = self._awaits_import and not status.imports_reknit
        if is_fenced and status.is_shared and not self._was_fenced:
            # It may have been this job's own other side. If it was another job, the next claim fails too.
            self._was_fenced, decision = True, RestartDecision.RESTART
        elif isinstance(reason, NodeLost) and scaling.is_first_departure(failure.node) and not begins_anew:
            decision = RestartDecision.RESTART
        else:
            # An exception that repeats on one host alone may not come on another.
            counts_steps = status.uses_run and not scaling.is_prime_suspect(failure, self.policy.used)
            decision = self.policy.decide(
                failure,
                counts_steps=counts_steps,
                directory=status.progress.directory,
                begins_anew=begins_anew,
            )
        status.restarts += decision is RestartDecision.RESTART
        return decision

    def note_cost(self, group: WorkerGroup, failure: Failure | None) -> None:
        """Remember how far the generation got, so that the next can say what the failure has cost."""
        progress = self.status.progress
        if not self.status.uses_run and self._out.now - group.started_at >= _HEALTHY_AFTER:
            self.policy.note_progress()
        if not failure:
            progress.last_failure = None
            return
        progress.has_run_out_of_memory |= (
            isinstance(failure.reason, protocol.Exited) and failure.reason.out_of_memory
        )
        if (step := group.workers.step_at_end) is not None:
            progress.note_failure(step, has_raised=isinstance(failure.reason, messages.Raised))
        if failure.step is not None and self._resumed_at is not None and group.failed_at:
            trained = group.failed_at - self._resumed_at - failure.unnoticed_for
            self._first_save_within = progress.first_save_within(failure.step, trained)
