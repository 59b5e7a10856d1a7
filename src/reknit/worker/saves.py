"""`Saves`: a run's policy for saving. Bad storage costs checkpoints, never training."""

import logging
import time
from concurrent.futures import Future, wait
from contextlib import nullcontext

from reknit import units
from reknit.checkpoint.engine import Engine
from reknit.checkpoint.saving import Saved
from reknit.cluster.group import Topic
from reknit.errors import ReknitError, StorageError
from reknit.events import types
from reknit.state.inventory import State
from reknit.threads import in_background
from reknit.worker.ballot import Wishes
from reknit.worker.outlet import Outlet
from reknit.worker.timekeeper import Timekeeper

_WARN_EVERY = 60.0

_TURN: Topic[bool, bool] = Topic(bool, bool)

log = logging.getLogger("reknit")


class Saves:
    def __init__(self, engine: Engine, state: State, outlet: Outlet, clock: Timekeeper) -> None:
        self.durable: tuple[int, float] | None = None
        """The step and the time of the last commit."""
        self.fatal: Exception | None = None
        """A failure that is not the storage's, for the training thread to raise."""
        self._engine = engine
        self._state = state
        self._outlet = outlet
        self._clock = clock
        self.turns = engine.group.branch("turns")
        self._pending: Future[None] | None = None
        self._required_step: int | None = None
        self._failure: StorageError | None = None
        self._next_warning = 0.0
        engine.store.warn = self._warn

    def save(self, step: int, wishes: Wishes) -> None:
        """All ranks call this at the same step with the same wishes."""
        with self._clock.doing("saving"):
            started = time.monotonic()
            is_busy = self.turns.agree(
                _TURN, f"reach step {step}", self._is_busy, any, self._engine.store.timeout
            )
            if is_busy and not wishes.must_save:
                return
            self.settle(hurry=True)
            future = self._engine.save(step, self._state, wishes.metrics, stopped=wishes.stop)
            blocked = time.monotonic() - started
            self._required_step = step if wishes.must_save else None
            self._pending = in_background(lambda: self._see_through(step, future, started, blocked))

    def settle(self, *, hurry: bool) -> None:
        """Wait for the save in flight. With `hurry`, it gives up on storage that is down."""
        if self._pending and not self._pending.done():
            with self._clock.phase("saving"), self._engine.hurried() if hurry else nullcontext():
                wait([self._pending])
        if self.fatal:
            raise self.fatal

    def finish(self, step: int) -> None:
        """Raises if the run is about to end on a save that was asked for and did not happen."""
        is_required = self._required_step == step
        self.settle(hurry=not is_required)
        if self._failure and is_required:
            raise StorageError(f"Step {step} could not be committed. {self._failure} {self._age()}") from None

    def _is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def _see_through(self, step: int, future: Future[Saved], started: float, blocked: float) -> None:
        try:
            saved = future.result()
        except StorageError as error:
            if self.turns.is_chief and (self._failure is None or time.monotonic() >= self._next_warning):
                self._warn(f"Step {step} was not saved. {error}")
            self._failure = error
        except Exception as error:  # noqa: BLE001
            self.fatal = error
        else:
            if self._next_warning:
                self._outlet.note(f"Saving works again: step {step} is committed.")
            self.durable, self._failure, self._next_warning = (step, time.time()), None, 0.0
            if self.turns.is_chief:
                self._outlet.send(types.Committed(step, saved.nbytes, time.monotonic() - started, blocked))

    def _warn(self, problem: str | ReknitError) -> None:
        self._next_warning = time.monotonic() + _WARN_EVERY
        log.warning("%s %s", problem, self._age() if self._pending else "")

    def _age(self) -> str:
        if self.durable is None:
            return "There is no durable checkpoint yet."
        step, when = self.durable
        return (
            f"The last durable checkpoint is step {step}, {units.duration(max(0, time.time() - when))} old."
        )
