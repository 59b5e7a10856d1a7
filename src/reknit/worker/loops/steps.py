"""Counts the steps of a loop, also the one in which the script leaves it."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import FrameType

from reknit.errors import ConfigError
from reknit.state.inputs import ResumableInput
from reknit.state.inventory import State
from reknit.worker.consensus import StepRequests
from reknit.worker.loops.advance_loops import AdvanceLoops
from reknit.worker.loops.checks import WATCHED_STEPS, StrayInputs
from reknit.worker.loops.deadlines import deadlines_in
from reknit.worker.loops.intervals import intervals_in
from reknit.worker.loops.metric_saves import MetricSaves
from reknit.worker.loops.open_graphs import has_open_graph
from reknit.worker.loops.probes import Probes
from reknit.worker.loops.readers import ReadingFrames
from reknit.worker.loops.round_top import Rewind
from reknit.worker.loops.save_sites import first_line_of_work
from reknit.worker.loops.scopes import Scope, scopes_of, script_frames
from reknit.worker.loops.script_functions import names_in
from reknit.worker.loops.script_loops import FramePosition, lines_of, positions_from
from reknit.worker.loops.stages import Stage, Stages
from reknit.worker.loops.step_variables import StepVariables
from reknit.worker.loops.stray_loaders import StrayLoaders
from reknit.worker.loops.variables import Variables
from reknit.worker.loops.wrappers import inputs_zipped_before
from reknit.worker.script_session import goes_on
from reknit.worker.session import Session

_AFTER_RECOVERY = 2
"""The step from which work no longer delays the first one after a restart."""


class Steps:
    _entry: tuple[FrameType, int]
    """The frame that has entered the run, and the line that did."""

    def __init__(
        self, session: Session, state: State, other_inputs: Callable[[], Iterable[ResumableInput]]
    ) -> None:
        """`other_inputs` gives those whose position is saved though they are not in the state."""
        self.is_open = False
        """Whether the script is in a step that has not been counted."""
        self.is_used = False
        self.is_in_an_epoch: Callable[[], bool] = lambda: False
        self.after_step: list[Callable[[], object]] = []
        self._session = session
        self._state = state
        self._other_inputs = other_inputs
        self._probes: Probes | None = None
        self._on_counted: Callable[[], object] = lambda: None
        self._strays = StrayInputs()
        self._counted = 0
        self._is_last_held = self._saves_at_next_loop = False
        self._left_steps_at: int | None = None
        """The step at which a loop on `steps` last ran to its end."""
        self.is_in_batches = False
        """Whether the steps are those of `run.batches`, which keeps its loader's place."""
        self.loaders = StrayLoaders(session, state, lambda: self.is_open and not self.is_in_batches)
        self.variables = StepVariables(session, self.loaders.is_replayed, self.loaders.may_skip)
        self.stages = Stages(session, self.loaders.rewind)
        self._saves = MetricSaves(session, self._remember, self._is_unchanged, self._save_between_steps)
        self.variables.on_loop = self.loaders.name_generators
        self.on_advance = AdvanceLoops(session, self.variables, self.loaders, self._saves, self.stages)
        self._work: tuple[FramePosition, int] | None = None
        """A loop on `steps` that may save before a step's work, and the line where that work begins."""

    def enter(self, script: FrameType) -> None:
        self._entry, self._thread = (script, script.f_lineno), threading.current_thread()
        self.variables.enter(self._state, script)
        self._saves.enter(script)
        self.stages.enter()

    def frames(self) -> list[FrameType]:
        """Return the script's frames that lead from the block to this call."""
        return script_frames(self._entry[:1])

    def watch(self, on_counted: Callable[[], object] = lambda: None) -> None:
        """Start looking for signs of work. `on_counted` hears if a step that the script has left counts."""
        self._on_counted, self._nodes = on_counted, _autograd_nodes()
        self._probes = Probes(self._state, self._session.inputs)

    def steps(self, total: int) -> Iterator[int]:
        self.on_advance.give_way()
        stage = Stage.called_in(frames := self.frames(), "steps", total)
        if self.variables.saved and not self._is_passed(stage):
            lines = lines_of(frames[-1].f_code, frames[-1].f_lineno - 1, frames[-1].f_lineno)
            if any("zip" in names_in(each) for each in lines):  # It may read a batch before the first step.
                self._undo_until_loop(total, scopes_of(frames))
        return self._steps(stage, is_nested=bool(self._positions()))

    def end_stage(
        self, stage: Stage, variables: Variables, scopes: list[Scope], *, has_run_out: bool
    ) -> None:
        # The collector may close a loop long after its run, when the frames are gone.
        if stage is self.stages.present and self._session.is_running and not self._session.is_over:
            self.stages.end(variables, scopes, has_run_out=has_run_out)
            self.variables.top.note_loop_ended()
            self.on_advance.await_next_loop()

    def _steps(self, stage: Stage, *, is_nested: bool) -> Iterator[int]:
        session, total, scopes = self._session, stage.total, scopes_of(self.frames())
        self.is_used = True
        self.on_advance.cancel()
        session.expect(total)
        is_passed, earlier = self._is_passed(stage), self.stages.earlier(stage)
        if not (earlier or self.is_in_an_epoch()):
            self.stages.begin(stage)
        if self.is_open:
            self.variables.follow(lambda: (scopes, {"total": total}))
        self.settle(is_last=session.step + 1 == total)  # A `zip` leaves its last step open.
        self.variables.come_to_loop(scopes)
        if is_passed:
            self.variables.pass_over(scopes)
        elif earlier:  # The checkpoint is from a loop on `epochs`.
            self._undo_until_loop(total, scopes)
            self.variables.arrive(scopes)
        if earlier:
            self.stages.repeat(earlier, self.variables.script, scopes)
        if is_passed or earlier:
            session.end_loop()
            self.on_advance.await_next_loop()
            return
        loaders = [each for each in session.objects.values() if hasattr(each, "__iter__")]
        read_early = inputs_zipped_before(sys._getframe(), loaders) if loaders else []
        self.variables.top.check_first_loop()
        self.variables.top.read_early = read_early
        self._undo_until_loop(total, scopes)
        self.watch()
        self.is_in_batches = False
        if session.step <= total:
            self.loaders.begin_steps()
        if session.step < total:
            session.mark_caught_up()
        elif session.step == total and not session.is_over:  # The next loop may begin a pass of its own.
            self.loaders.expect_nothing()
        # A script that works its epoch out from the step would skip what follows an epoch's last step.
        self._is_last_held = holds_last = is_nested and self.loaders.may_skip()
        self.variables.arrive(scopes)
        where = {"total": total, "statement": self.variables.top.statement()}
        self.variables.follow(lambda: (scopes, where | {"is_at_start": self._saves_at_next_loop}))
        if self._saves_at_next_loop:
            self._saves.save_now()
            self._saves_at_next_loop = False
        self._work = self._work_after_save()
        try:
            while session.step < total and not session.is_over:
                self.is_open = True
                if self._work:
                    self._saves.begin_round(*self._work)
                try:
                    yield session.step
                except GeneratorExit:
                    self.leave_open()
                    self.end_stage(stage, self.variables.script, scopes, has_run_out=False)
                    raise
                self.is_open = False
                self._saves.cancel()
                self._end_step(read_early, is_last=session.step + 1 == total, holds_last=holds_last)
        finally:
            self._work = None
            if session.is_running:
                self.variables.leave_loop()
        session.end_loop()
        self._left_steps_at = session.step
        self.end_stage(stage, self.variables.script, scopes, has_run_out=True)
        self._saves.leave_loop()

    def advance(self) -> bool:
        self._session.check_running()
        if self.is_open:
            raise ConfigError(
                "`advance` was called in an unfinished step of `steps` or `batches`, which count it."
            )
        self.is_in_batches = False
        self.on_advance.note_advance(positions := self._positions(), sys._getframe(2))

        def save(can_go_on: bool) -> None:
            goes_on(self._session.end_postponed_step(can_go_on=can_go_on, hold=self._has_open_graph))

        def postpone() -> None:
            self.on_advance.at_next_round(positions, save)

        if is_going_on := self.end(may_be_last=True, postpone=postpone if positions else None):
            self.on_advance.await_top()
        return is_going_on

    def save_with_metrics(self, requests: StepRequests) -> None:
        """Save the last step with these requests if no other has begun, and else the present one."""
        session, saves = self._session, self._saves
        session.request(requests)
        if saves.are_on_some_ranks:  # With no meeting ahead, the step is open, and the save comes at its end.
            saves.has_asked = saves.will_meet or self.on_advance.awaits_next_round
        elif rest_of_round := self.on_advance.after_advance([] if self.is_open else self._positions()):
            session.meet_between_steps()
            self.on_advance.at_next_round(rest_of_round, lambda _: saves.save_now())
        elif not self.is_open or (self._work and self._work[0].frame.f_lineno < self._work[1]):
            saves.save_if_unchanged(self._meet_if)

    def check_no_read_ahead(self) -> None:
        """Raise if `run.batches` is asked for a new run's second batch before the first was trained on."""
        is_idle = self._probes and self._probes.is_unchanged()
        is_a_for = ReadingFrames(self._entry[0], self._entry[0].f_lasti).is_a_for
        is_in_thread = threading.current_thread() is not self._thread
        if is_idle and (is_in_thread or not (is_a_for or _autograd_nodes() > self._nodes)):
            raise ConfigError(
                "Something reads ahead of training from `run.batches`, which counts a step for each batch "
                "that it has given. Put the prefetcher inside, as in run.batches(Prefetcher(loader)). "
                "If a step takes several batches, pass `per_step`."
            )

    def leave_open(self) -> None:
        """Note that the script has left its loop in the middle of a step."""
        if self._probes and self._session.is_running:
            self._probes.freeze()

    def end(
        self,
        *,
        is_last: bool = False,
        may_be_last: bool = False,
        hold: Callable[[], bool] = lambda: False,
        postpone: Callable[[], object] | None = None,
    ) -> bool:
        """Count a finished step, and return whether to go on."""
        if self._counted < WATCHED_STEPS:
            self._strays.look([*self._session.inputs, *self._other_inputs()])
            self._counted, self.is_used = self._counted + 1, True
            if self._counted == _AFTER_RECOVERY and not self._session.is_over:
                self._session.expect_long_steps(self._intervals, self._deadlines)
        if self.is_in_batches:
            self.loaders.forget()
        elif not self._session.is_over:
            self.loaders.end_step()
            if self._counted == _AFTER_RECOVERY:
                self.variables.check_iterators()
        for each in self.after_step:
            each()
        self._saves.end_step()
        action = self._session.end_step(
            is_last=is_last,
            may_be_last=may_be_last,
            hold=lambda: hold() or self._has_open_graph(),
            postpone=postpone,
        )
        if self._probes:
            self._probes.finish_step()
        return goes_on(action)

    def settle(self, *, is_last: bool = False, hold: bool = False) -> None:
        """Count the step in which the script left a loop, if its work was done."""
        if self.is_open and self.close_open_step():
            self.end(is_last=is_last, may_be_last=True, hold=lambda: hold)

    def close_open_step(self) -> bool:
        """Return whether all ranks have left a loop after the work of a step."""
        was_open, self.is_open = self.is_open, False
        has_stepped = self._session.agree_on_open_step(
            self._probes.has_changed() if was_open and self._probes else False
        )
        if has_stepped:
            self._on_counted()
        return has_stepped

    def _end_step(self, read_early: list[ResumableInput], *, is_last: bool, holds_last: bool) -> None:
        with ExitStack() as rewound:
            for each in read_early:
                rewound.enter_context(each.without_last_batch())
            self.end(is_last=is_last, hold=lambda: is_last and holds_last)

    def _is_after_loop(self) -> bool:
        return self._left_steps_at == self._session.step and not self.is_open

    def _save_between_steps(self) -> None:
        is_after_loop = self._is_after_loop()
        if is_after_loop and self._is_last_held:
            self._saves_at_next_loop = True
        else:
            goes_on(self._session.save_now(is_after_loop=is_after_loop))

    def _meet_if(self, is_unchanged: bool) -> bool:
        if is_unchanged:
            self._session.meet_between_steps()
        return is_unchanged

    def _remember(self) -> list[Rewind]:
        return [self._session.values_as_now(), self.variables.as_now(), self.loaders.as_now()]

    def _work_after_save(self) -> tuple[FramePosition, int] | None:
        frame = self.frames()[-1]
        for at in positions_from(frame, *self._entry)[:1]:
            if at.frame is frame and frame.f_lineno < at.loops[0].body:
                line = first_line_of_work(frame, at.loops[0])
                return (at, line) if self._saves.lines_before_save(at, at.loops[0], line) else None
        return None

    def _is_passed(self, stage: Stage) -> bool:
        """Return whether the checkpoint's variables are from a later loop than this one."""
        if not (saved := self.variables.saved):
            return False
        if self.stages.earlier(stage):
            return not self.stages.awaits("epochs") or stage.total != saved.get("total")
        step = self._session.step
        return bool(stage.total < min(saved.get("total", step), step + bool(saved.get("is_at_start"))))

    def _undo_until_loop(self, total: int, scopes: list[Scope]) -> None:
        self.variables.undo_passing(scopes)
        if saved := self.variables.saved:
            # A script that knows its step may have skipped a loop that had ended. Then the code since is new.
            may_have_skipped = saved.get("total", 0) <= self._session.step and self.loaders.may_skip()
            if total == saved.get("total") or not may_have_skipped:
                self.variables.top.undo()

    def _has_open_graph(self) -> bool:
        return has_open_graph(self.frames())

    def _intervals(self) -> set[int]:
        return intervals_in(self.frames()) | self.loaders.tracker.steps_per_pass

    def _deadlines(self) -> dict[object, float]:
        return deadlines_in(self.frames())

    def _positions(self) -> list[FramePosition]:
        return positions_from(sys._getframe(3), *self._entry)

    def _is_unchanged(self, with_inputs: bool) -> bool:
        """Return whether the state is surely as the last step left it."""
        is_after_loop = self._is_after_loop()
        if is_after_loop and not self._counted:
            return True  # A resumed script has found nothing left of that loop.
        is_seen = self.on_advance.is_followed or self._work
        has_stepped = self._counted or (self._session.resumed_step and is_seen)
        is_in_place = is_after_loop or not (with_inputs and self.loaders.has_moved)
        return bool(
            has_stepped
            and is_in_place
            and self._probes
            and self._probes.is_unchanged(with_inputs=with_inputs)
        )


def _autograd_nodes() -> int:
    """Return how many this thread has made. They show work that has left no other sign, as a skipped step."""
    return int(torch.autograd._get_sequence_nr()) if (torch := sys.modules.get("torch")) else 0
