"""One training run as a framework's adapter sees it: start, end of step, and close.

`Run` and `fit` are such adapters. A session handles no signal and never exits the process, since a
trainer may want to do both itself. `worker.script_session` adds them for one that does not.
"""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from reknit.arguments import parse_duration
from reknit.cluster.group import LEFT_TO_THE_WATCHDOG
from reknit.errors import ConfigError, PeerError
from reknit.ipc.context import WorkerContext
from reknit.state.inputs import ResumableInput
from reknit.state.inventory import RunPart, State
from reknit.state.scalars import read_later
from reknit.worker.bootstrap.seeding import end_seeding
from reknit.worker.consensus import NOTHING, StepRequests
from reknit.worker.evaluator import score_checkpoints
from reknit.worker.later_runs import note_left_early
from reknit.worker.leaving import Leaving, agree_on_leaving
from reknit.worker.long_steps import Deadlines
from reknit.worker.options import Options
from reknit.worker.session_end import SessionEnd
from reknit.worker.session_parts import Parts, Starter
from reknit.worker.undo import UndoPoint, values_as_now

_NOT_RUNNING = "This call belongs inside `with reknit.Run(...) as run:`."
_MEET_WITHIN = 120.0


class Action(enum.Enum):
    """What the training loop must do next. It is the same on all ranks."""

    CONTINUE = enum.auto()
    STOP = enum.auto()
    PREEMPT = enum.auto()
    """The step is committed. Close the session, and exit with `EXIT_PREEMPTED`."""


class Session:
    """All ranks call `start`, `end_step`, `between_steps` and `close` in the same order."""

    def __init__(
        self, state: State, options: Options, worker: WorkerContext | None, *, stage: int | None = None
    ) -> None:
        """Check the options. `worker` is None without an agent.

        Sessions with different `stage` numbers share a directory and a step count, but no state.
        """
        self._starter = Starter(state, options, worker)
        self.resumed_step = 0
        self.run_parts: dict[str, RunPart] = self._starter.run_parts
        """What is saved beside the state. An adapter adds its own before `start`."""
        self.objects: dict[str, Any] = {}
        """The state's framework objects by name, from `start` on."""
        self.is_left_early: Callable[[], bool] = lambda: False
        """Whether the script has left its last loop before that loop's total."""
        self._state = state
        self._worker = worker
        self._evaluate = options.evaluate
        self._manager = self._starter.manager
        self._manager.stage = stage
        self._end = SessionEnd(self._manager, worker)
        self._is_signalled = False
        self._has_met = False
        self._started: Parts | None = None
        self._cleanup: ExitStack | None = None

    @property
    def step(self) -> int:
        """How many steps the state has been through."""
        return self._end.step

    @property
    def is_stopped(self) -> bool:
        """Whether a request to stop has taken effect, in this process or an earlier one."""
        return self._end.is_stopped

    @property
    def is_chief(self) -> bool:
        return self._manager.group.is_chief

    @property
    def world_size(self) -> int:
        return self._manager.group.size

    @property
    def location(self) -> str:
        return self._manager.store.location

    @property
    def grace(self) -> float:
        """The seconds between a preemption's signal and the end of the process."""
        return self._starter.grace

    @property
    def run_number(self) -> int:
        """How many runs in this directory the script has left before this one."""
        return self._parts.resumed.origin.run

    @property
    def is_resumed(self) -> bool:
        """Whether the checkpoint is from this very run, and not from an earlier one in the script."""
        summary = self._parts.resumed.summary
        then = summary.notes.origin if summary else None
        return then is not None and then.run == self.run_number

    @property
    def is_resumed_in_block(self) -> bool:
        """Whether the checkpoint is from this very run, and from before the end of its `with` block."""
        summary = self._parts.resumed.summary
        then = summary.notes.origin if summary else None
        return then is not None and then.run == self.run_number and not then.has_left

    @property
    def is_over(self) -> bool:
        """Whether the loop must take no further step."""
        return self._end.is_over

    @property
    def is_stop_unfinished(self) -> bool:
        """Whether an earlier process stopped the run, and was interrupted before it had left it."""
        return self.is_stopped and self._end.final_step is not None and not self._parts.resumed.is_repeat

    @property
    def inputs(self) -> list[ResumableInput]:
        return self._parts.resumed.inputs

    def score_checkpoints(self) -> bool:
        """Do the work of a job's evaluator, in place of `start`. Return whether a later stage has begun."""
        return score_checkpoints(self._manager, self._state, self._evaluate)

    def start(self, first_step: int = 0) -> None:
        """Claim the directory and restore the state. With nothing to restore, count from `first_step`."""
        if self._cleanup:
            raise ConfigError("A Run can be entered once. Make a new one.")
        with ExitStack() as cleanup:
            self._started = self._starter.start(cleanup, first_step, self._end.report)
            resumed = self._started.resumed
            self._end.resume(resumed)
            self.objects, self.resumed_step = resumed.objects, resumed.step if resumed.summary else 0
            cleanup.callback(setattr, self, "_started", None)
            self._cleanup = cleanup.pop_all()

    @property
    def is_running(self) -> bool:
        return self._started is not None

    def check_running(self) -> None:
        if not self.is_running:
            raise ConfigError(_NOT_RUNNING)

    def expect(self, total: int) -> None:
        """Give the step at which the run should end, for showing progress."""
        self._parts.timer.total = total

    def expect_long_steps(self, intervals: Callable[[], Iterable[int]], deadlines: Deadlines) -> None:
        """Say at which steps and times one may be long. Call it in a step that is not the first."""
        self._parts.boundaries.expect_long_steps(self.step + 1, intervals, deadlines)

    def request(self, requests: StepRequests) -> None:
        """Ask all ranks to act at the end of this step, or just after if they are ahead of this one."""
        self._parts.consensus.request(requests)

    def request_preemption(self) -> None:
        """Ask all ranks to commit a step and leave. A signal handler may call this."""
        self._is_signalled = True

    def commit_last_copy(self) -> None:
        """Have all ranks commit their last copy of the state, since this step is long. Any thread may ask."""
        if parts := self._started:
            with suppress(PeerError):  # The training thread will hear of it.
                parts.consensus.report_overdue()

    def mark_caught_up(self) -> None:
        """Say that the script has done again all that it had done before the checkpoint."""
        end_seeding()
        if self._started and self._started.torch:
            self._started.torch.mark_caught_up()

    def note(self, text: str) -> None:
        """Tell the user something that all ranks know."""
        self._parts.sink.note(text)

    def log(self, metrics: Mapping[str, Any]) -> None:
        readers = {str(name): read_later(name, value) for name, value in metrics.items()}
        self._parts.metrics.log(self.step, readers)

    @contextmanager
    def phase(self, name: str, timeout: float | str | None = None) -> Iterator[None]:
        """Run a stretch without steps, which is a stall only after `timeout`."""
        seconds = None if timeout is None else parse_duration(timeout, "A phase's timeout")
        timer, group = self._parts.timer, self._manager.group
        # An agent ends the others if this rank dies. So the lease can outlast a call that holds the GIL.
        lease = LEFT_TO_THE_WATCHDOG if self._worker else self._manager.store.timeout
        with (
            nullcontext() if timer.phases else group.suspend_deadlines(lease),
            timer.phase(str(name), seconds),
        ):
            yield

    def working(self, activity: str) -> AbstractContextManager[Callable[[], None]]:
        """Run a stretch without steps that is watched for stalls, and yield its heartbeat function."""
        return self._parts.timer.working(activity)

    def end_step(
        self,
        *,
        is_last: bool = False,
        may_be_last: bool = False,
        hold: Callable[[], bool] = lambda: False,
        postpone: Callable[[], object] | None = None,
    ) -> Action:
        """Count one finished step, and save if it is time and `hold` does not put that off.

        With `may_be_last` the script may yet leave its loop after this step, for a reason of its own.
        `postpone` is called in place of a save or a copy, and arranges for `end_postponed_step`.
        """
        parts = self._parts
        if self.is_over:
            if self._end.is_preempted:
                return Action.PREEMPT
            self._end.undo_step(parts)
            return Action.STOP
        if not parts.timer.steps_taken:
            self.mark_caught_up()
            parts.memory.restored = None
            parts.boundaries.drain()  # Recovery ends with the first step, so that must have run.
        for pending in parts.resumed.pending_steps:
            pending.throttle()
        self._end.step += 1
        parts.timer.finish_step()
        if parts.saves.fatal:
            raise parts.saves.fatal
        if self._is_signalled:
            self._is_signalled = False
            parts.consensus.request(StepRequests(preempt=True))
        served = parts.boundaries.after_step(
            self.step,
            is_last=is_last,
            may_be_last=may_be_last,
            hold=lambda: hold() or (not is_last and self._is_settling()),
            postpone=postpone,
        )
        return self._follow(served)

    def end_postponed_step(self, *, can_go_on: bool, hold: Callable[[], bool]) -> Action:
        """Do what `end_step` has postponed. If a restart could not go on from here, only `save` is served."""
        served = self._parts.boundaries.after_postponing(
            self.step, can_go_on=can_go_on, hold=lambda: hold() or self._is_settling()
        )
        return self._follow(served)

    def between_steps(self, requests: StepRequests) -> Action:
        """Act now on the requests and on any signal, for a loop whose state knows where it stands."""
        self.end_loop()
        return self._follow(self._parts.boundaries.between_steps(self.step, requests | self._take_own()))

    def save_now(self, *, is_after_loop: bool) -> Action:
        """Serve the requests between two steps. After a loop, a restart goes on from where that ended."""
        parts = self._parts
        resume_from = parts.saves.resume_point_of(self.step) if is_after_loop else None
        return self._follow(
            parts.boundaries.between_steps(
                self.step, self._take_own(), may_be_last=True, resume_from=resume_from
            )
        )

    def before_long_work(self, *, can_save: Callable[[], bool]) -> Action:
        """Serve a preemption or copy the state, if all ranks `can_save`. Saves wait for `between_steps`."""
        served = self._parts.boundaries.before_long_work(
            self.step, self._take_own(), hold=lambda: self._is_settling() or not can_save()
        )
        return self._follow(served)

    def meet_between_steps(self) -> None:
        """Wait until every rank has called `save` here too. Until they once have, the wait is short."""
        seconds = (
            self._manager.store.timeout if self._has_met else min(_MEET_WITHIN, self._manager.store.timeout)
        )
        self._has_met = self._parts.saves.turns.try_to_meet(f"between/{self.step}", seconds)
        if not self._has_met:
            raise ConfigError(
                f"Not every rank called `save` after step {self.step}, so the weights that were measured "
                "cannot be saved. Call it on every rank, or loop over `run.epochs` and `run.batches`. "
                "If another rank only takes longer, put its work in `run.phase`."
            )

    def share_saves(self) -> None:
        """Wait for all ranks at the end of this step, so that one rank's `save` is served there."""
        self._parts.boundaries.share_saves(self.step + 1)

    def is_true_on_any_rank(self, activity: str, own: bool) -> bool:
        return self._parts.boundaries.is_any(activity, lambda: own)

    def wait_for_save(self) -> None:
        """Return once the save in flight is committed, or has failed."""
        self._parts.saves.settle(fail_fast=True)

    def undo_point(self) -> UndoPoint:
        """Return a function that undoes what happens from now on to the state that was just restored."""
        return self._parts.undo.point()

    def values_as_now(self) -> Callable[[], AbstractContextManager[None]]:
        return values_as_now(self._state)

    def agree_on_open_step(self, has_stepped: bool | None) -> bool:
        """Return whether the step that a loop was left in was trained. None says this rank cannot tell."""
        own, timeout = Leaving(False, has_stepped, NOTHING), self._manager.store.timeout
        return bool(agree_on_leaving(self._parts.saves, self.step, own, timeout).has_stepped)

    def end_loop(self) -> None:
        """Say that a restart from this step would find nothing left to do in the loop."""
        self._end.end_loop()

    def close(
        self, error: BaseException | None = None, *, has_stepped: Callable[[], bool] = lambda: False
    ) -> None:
        """Commit the state as it is now, unless there is an `error` or the session was preempted.

        `has_stepped` says whether the work of one more step was done. All ranks must agree on it.
        A session that is not running is left as it is.
        """
        parts = self._started
        if not (parts and self._cleanup) or sys.is_finalizing():  # At exit no thread would finish a save.
            return
        parts.saves.drop_provisional()
        if error is not None or self._end.is_preempted:
            self._end.abort(parts, self._cleanup, error)
            return
        with self._cleanup:
            self._end.commit(parts, has_stepped)
            if self.is_left_early():
                note_left_early(self._manager)

    @property
    def _parts(self) -> Parts:
        if self._started is None:
            raise ConfigError(_NOT_RUNNING)
        return self._started

    def _is_settling(self) -> bool:
        return bool(self._parts.torch and self._parts.torch.is_settling())

    def _take_own(self) -> StepRequests:
        is_signalled, self._is_signalled = self._is_signalled, False
        return StepRequests(preempt=is_signalled, stop=self.is_stopped)

    def _follow(self, served: StepRequests) -> Action:
        if served.stop:
            self._end.is_stopped = True
            self.end_loop()
            self._parts.snapshots.stop()
        if served.preempt:
            self._end.is_preempted = True
            return Action.PREEMPT
        return Action.STOP if served.stop else Action.CONTINUE
