"""Counts the steps of a loop, also the one in which the script leaves it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from reknit.errors import ConfigError
from reknit.state.inputs import ResumableInput
from reknit.state.inventory import State
from reknit.worker.loops.checks import WATCHED_STEPS, StrayInputs
from reknit.worker.loops.probes import Probes
from reknit.worker.loops.step_variables import StepVariables
from reknit.worker.loops.stray_loaders import StrayLoaders
from reknit.worker.loops.wrappers import inputs_zipped_before
from reknit.worker.script_session import goes_on
from reknit.worker.session import Session


class Steps:
    def __init__(
        self, session: Session, state: State, other_inputs: Callable[[], Iterable[ResumableInput]]
    ) -> None:
        """`other_inputs` gives those whose position is saved though they are not in the state."""
        self.is_open = False
        """Whether the script is in a step that has not been counted."""
        self.is_used = False
        self.before_steps: Callable[[], object] = lambda: None
        self.after_step: list[Callable[[], object]] = []
        self._session = session
        self._state = state
        self._other_inputs = other_inputs
        self._probes: Probes | None = None
        self._on_counted: Callable[[], object] = lambda: None
        self._strays = StrayInputs()
        self._counted = 0
        self.is_in_batches = False
        """Whether the steps are those of `run.batches`, which keeps its loader's place."""
        self.loaders = StrayLoaders(session, state, lambda: self.is_open and not self.is_in_batches)
        self.variables = StepVariables(session, self.loaders.is_replayed)

    def watch(self, on_counted: Callable[[], object] = lambda: None) -> None:
        """Start looking for signs of work. `on_counted` hears if a step that the script has left counts."""
        self._on_counted = on_counted
        self._probes = Probes(self._state, self._session.inputs)

    def steps(self, total: int) -> Iterator[int]:
        return self._steps(total, is_nested=self.variables.is_nested())

    def _steps(self, total: int, *, is_nested: bool) -> Iterator[int]:
        session = self._session
        self.is_used = True
        session.expect(total)
        self.settle(is_last=session.step + 1 == total)  # A `zip` leaves its last step open.
        self.watch()
        self.is_in_batches = False
        if session.step <= total:
            self.loaders.begin_steps()
        if session.step < total:
            self.before_steps()
            session.mark_caught_up()
        elif session.step == total and not session.is_over:  # The next loop may begin a pass of its own.
            self.loaders.expect_nothing()
        loaders = [each for each in session.objects.values() if hasattr(each, "__iter__")]
        read_early = inputs_zipped_before(sys._getframe(), loaders) if loaders else []
        with self.variables.following(total, is_nested=is_nested):
            while session.step < total and not session.is_over:
                self.is_open = True
                try:
                    yield session.step
                except GeneratorExit:
                    self.leave_open()
                    raise
                self.is_open = False
                if read_early:
                    self._end_without(read_early, is_last=session.step + 1 == total)
                else:
                    self.end(is_last=session.step + 1 == total)
        session.end_loop()

    def advance(self) -> bool:
        if self.is_open:
            raise ConfigError(
                "`advance` was called in an unfinished step of `steps` or `batches`, which count it."
            )
        self.is_in_batches = False
        return self.end(may_be_last=True)

    def leave_open(self) -> None:
        """Note that the script has left its loop in the middle of a step."""
        if self._probes:
            self._probes.freeze()

    def end(
        self, *, is_last: bool = False, may_be_last: bool = False, hold: Callable[[], bool] = lambda: False
    ) -> bool:
        """Count a finished step, and return whether to go on."""
        if self._counted < WATCHED_STEPS:
            self._strays.look([*self._session.inputs, *self._other_inputs()])
            self._counted, self.is_used = self._counted + 1, True
        if self.is_in_batches:
            self.loaders.forget()
        elif not self._session.is_over:
            self.loaders.end_step(is_on_steps=not may_be_last)
        for each in self.after_step:
            each()
        action = self._session.end_step(is_last=is_last, may_be_last=may_be_last, hold=hold)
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

    def _end_without(self, read_early: list[ResumableInput], *, is_last: bool) -> None:
        with ExitStack() as rewound:
            for each in read_early:
                rewound.enter_context(each.without_last_batch())
            self.end(is_last=is_last)

    def is_between_steps(self) -> bool:
        """Return whether the state is surely as the last step left it."""
        return not self.is_open and bool(self._probes and self._counted and self._probes.is_unchanged())
