"""Loops over epochs and over any loader, which resume at the batch where they stopped.

A resumed script runs the code before its place again: from the top of the block, and of the epoch. So the
loop first gives it the generators and the variables that the epoch began with, and at the interrupted
pass it undoes whatever that code has done to the restored state.
"""

import logging
import sys
from collections.abc import Collection, Iterator, Sized
from types import FrameType
from typing import Any

from reknit.errors import ConfigError, StateError
from reknit.state.holder import Holder
from reknit.state.inputs import ResumableInput, Share
from reknit.state.inventory import Inventory, State
from reknit.worker.consensus import StepRequests
from reknit.worker.loops.batch_iterator import BatchIterator
from reknit.worker.loops.counters import Count, keeping_counters, set_counters
from reknit.worker.loops.loaders import Loaders
from reknit.worker.loops.loop_variables import LoopVariables
from reknit.worker.loops.pass_data import shuffled_without_a_copy
from reknit.worker.loops.passes import Pass, Place, StoppedPass
from reknit.worker.loops.randomness import count_as_global, script_states, set_global_states
from reknit.worker.loops.resizing import KeptBatches
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.loops.stages import Stage
from reknit.worker.loops.steps import Steps
from reknit.worker.loops.wrappers import check_epochs
from reknit.worker.script_session import goes_on
from reknit.worker.session import Session
from reknit.worker.undo import UndoPoint

log = logging.getLogger("reknit")


class Epochs:
    _state: State
    _variables: LoopVariables

    def __init__(self, session: Session, steps: Steps, kept: KeptBatches | None) -> None:
        """`kept` is for a job whose size may change."""
        self._kept = kept
        self._session = session
        self._steps = steps
        self._loaders = Loaders()
        self._epoch = self._total = 0
        self._passes = 0
        """How many passes have ended in this epoch, or without `epochs`, in the whole run."""
        self._is_in_epoch = False
        self._epoch_start: Place | None = None
        self._pass: Pass | None = None
        self._is_at_pass_end = False
        self._saved: Place | None = None
        """The restored place, until the script has come back to it."""
        self._undo: UndoPoint | None = None
        self._checked: set[tuple[object, int]] = set()
        self._is_used = self._is_placed_by_step = False

    @property
    def inputs(self) -> list[ResumableInput]:
        return self._loaders.inputs

    @property
    def is_in_epoch(self) -> bool:
        return self._is_in_epoch

    @property
    def is_replaying(self) -> bool:
        """Whether the script is running code again that it had run before the checkpoint."""
        return self._undo is not None and self._session.step == self._session.resumed_step

    def share(self) -> Share | None:
        """Return this rank's share of the batch that the loop is at, if the ranks' shares may differ."""
        return self._pass.share() if self._pass and self._steps.is_open else None

    def holder(self, inventory: Inventory) -> Holder:
        return SavedPlace(self._place, self._restore)

    def enter(self, state: State, script: FrameType) -> None:
        """Get ready for the code in the block, which `script` runs."""
        self._variables = LoopVariables(state, self._session.objects, script, self._steps.variables.script)
        self._state, self._steps.is_in_an_epoch = state, self._holds_steps
        if saved := self._saved:
            is_resized = saved["ranks"] != self._session.world_size
            self._loaders.restore(saved, is_resized=is_resized)
            if self._kept:
                self._kept.restore(saved.get("kept_batches") or {})
            self._variables.restore(
                saved["variables"], is_resized=is_resized, is_in_epoch=_is_in_epoch(saved)
            )
            self._undo = self._session.undo_point()

    def _holds_steps(self) -> bool:
        """Return whether a loop on `steps` that begins now is inside an epoch. Otherwise end that epoch."""
        if self._steps.stages.has_ended:
            self.leave()
        return self._is_in_epoch and not self._steps.stages.has_ended

    def leave(self) -> None:
        """End the epoch that a `break` has left after its batches, so that a later command does the next."""
        is_in_pass = self._pass and (self._steps.is_open or self._session.is_stopped)
        if self._is_in_epoch and (self._passes or self._pass) and not (is_in_pass or self._saved):
            self._end_epoch()

    def close(self) -> None:
        self.leave()
        count_as_global({})
        if self._is_used and self.is_replaying and self._undo:  # The script never got back to its place.
            self._undo()

    def epochs(self, total: int, start: int | None) -> Iterator[int]:
        self._session.check_running()
        if start is not None and not (self._is_used or self._saved):
            self._epoch, self._is_used, self._is_placed_by_step = start, True, True
        elif self._is_used and self._epoch >= total and not self._saved:
            log.warning(
                "`run.epochs(%d)` counts from the run's start, and has no epoch left to yield.", total
            )
        self._loaders.survey()
        return self._stage(Stage.called_in(self._steps.frames(), "epochs", total))

    def _stage(self, stage: Stage) -> Iterator[int]:
        stages, total = self._steps.stages, stage.total
        check_epochs(sys._getframe())
        self._begin()
        self._steps.variables.top.check_shape()
        self.leave()
        self._total = total
        self._variables.begin_epochs()
        saved, variables = self._saved, self._variables.of_epochs
        if earlier := saved and stages.earlier(stage, may_recur=not self._steps.loaders.may_skip()):
            if stages.awaits("epochs") or total != saved["total"]:
                self._variables.put_saved(has_arrived=False, only=stages.changed_by(earlier))
            else:
                self._catch_up()
            stages.repeat(earlier, *variables)
            self._steps.on_advance.await_next_loop()
        elif saved and self._epoch >= total and (total < saved["total"] or _is_in_epoch(saved)):
            # The checkpoint is from a later loop.
            self._variables.put_saved(has_arrived=False, only=stages.changed_by(None))
        else:
            if self._pass and not self._session.is_over:  # The last loop was left in the middle of a pass.
                self._steps.settle(hold=True)
                self._pass = None
                self._variables.end_epoch()
            stages.begin(stage)
            try:
                yield from self._epochs(total)
            except GeneratorExit:
                self._steps.end_stage(stage, *variables, has_run_out=False)
                raise
            self._steps.end_stage(stage, *variables, has_run_out=True)

    def _epochs(self, total: int) -> Iterator[int]:
        session, saved = self._session, self._saved
        if saved and not _is_in_epoch(saved):
            self._catch_up()
        elif session.is_over and not self._is_last_epoch_unfinished():
            self._variables.put_saved(has_arrived=False)
        while self._epoch < total and (not session.is_over or self._is_last_epoch_unfinished()):
            self._is_in_epoch, self._passes = True, 0
            if self._saved and self._saved["epoch_start"]:
                set_global_states(self._saved["epoch_start"])
            self._epoch_start = script_states()
            self._variables.begin_epoch()
            yield self._epoch
            if session.is_stopped and self._pass:  # The rest of this epoch is for a run that goes on.
                break
            if self._saved and self._saved["pass"]:
                raise StateError(
                    f"The checkpoint is in pass {self._saved['passes'] + 1} of epoch {self._epoch}, which "
                    "the script no longer has. Put that loop back, or start a new run with `init_from`."
                )
            self._catch_up()
            self._steps.settle(hold=True)
            self._end_epoch()
            goes_on(session.between_steps(StepRequests(save=self._epoch == total)))
        session.end_loop()

    def _is_last_epoch_unfinished(self) -> bool:
        """Return whether the run stopped in an epoch, and the code after its pass has yet to run."""
        return bool(self._saved and _is_in_epoch(self._saved) and self._session.is_stop_unfinished)

    def batches(self, loader: Any, per_step: int) -> Iterator[Any]:
        if type(loader).__module__.startswith("tqdm"):
            raise ConfigError("A progress bar hides the loader. Write tqdm(run.batches(loader)).")
        caller = sys._getframe(2)
        site = caller.f_code, caller.f_lasti
        return BatchIterator(self._batches(loader, per_step, site), loader, self._checked, site)

    def _batches(self, loader: Any, per_step: int, site: tuple[Any, int]) -> Iterator[Any]:
        """Yield the number of batches that are skipped, and then the others."""
        self._begin()
        if self._pass:  # The last loop was left by `break`.
            self._steps.settle(hold=True)
            self._end_pass()
        self._variables.begin_pass()
        if self._session.is_over or (self._saved and self._passes < self._saved["passes"]):
            self._loaders.skip_pass(loader, self._key_of(site))
            self._skip_pass()
            yield 0
            return
        current, batches = self._open(loader, site)
        if self._is_placed_by_step:
            self._skip_to_step(current, batches, per_step)
        yield current.taken
        self._steps.is_in_batches = True
        self._steps.watch(on_counted=lambda: setattr(current, "taken", current.taken + 1))

        read_ahead: list[Count] = []

        def hold() -> bool:
            with keeping_counters(self._state) as counts:
                is_held = self._is_in_epoch and (self._is_validating() or current.is_at_end())
                read_ahead.extend(counts())
            return is_held

        for batch in current.through(batches):
            set_counters(read_ahead)
            read_ahead.clear()
            self._steps.is_open = True
            try:
                yield batch
            except GeneratorExit:
                self._steps.leave_open()
                if self._session.is_running:
                    self._variables.end_pass(self._passes)
                raise
            self._steps.is_open = False
            current.taken += 1
            if current.taken == per_step and not (self._session.step or self._is_validating()):
                self._steps.check_no_read_ahead()
            if current.taken % per_step == 0 and not self._steps.end(hold=hold):
                return
        set_counters(read_ahead)
        if current.taken % per_step:
            self._steps.end(hold=lambda: True)
        self._variables.end_pass(self._passes)
        self._pause_after_pass()

    def _pause_after_pass(self) -> None:
        """Let a preemption save here, since the validation that follows may outlast the grace period."""
        self._pass, self._passes, self._is_at_pass_end = None, self._passes + 1, True
        if self._is_in_epoch:
            goes_on(self._session.before_long_work(can_save=self._variables.can_skip_pass))
        self._is_at_pass_end = False
        self._variables.leave_pass()

    def _skip_pass(self) -> None:
        saved = self._saved
        if saved and saved["pass"] and self._is_last_epoch_unfinished() and self._passes == saved["passes"]:
            self._catch_up()
            self._pass = StoppedPass(saved["pass"])
            return
        self._variables.skip_pass(self._passes)
        self._passes += 1
        if self._saved and self._saved["is_at_pass_end"] and self._passes == self._saved["passes"]:
            self._catch_up()
        self._variables.leave_pass()

    def _key_of(self, site: tuple[Any, int]) -> str:
        """Return what names this call of `batches` in every epoch and every process."""
        return str(self._passes if self._is_in_epoch else site[1])

    def _open(self, loader: Any, site: tuple[Any, int]) -> tuple[Pass, Iterator[Any]]:
        session, key = self._session, self._key_of(site)
        place, ranks = (self._saved["pass"], self._saved["ranks"]) if self._saved else (None, 0)
        derived = self._variables.saved_data if place and ranks == session.world_size else None
        self._catch_up(shuffled_without_a_copy(loader, place.get("data", {})) if place else ())
        loader = self._variables.open_pass(loader, site, derived)
        if self._kept:
            self._kept.keep(loader, key, session.objects, is_training=not self._is_validating())
        state = self._state if place else {}
        with session.working("skipping batches") as heartbeat, keeping_counters(state):
            self._pass = current = self._loaders.new_pass(loader, key, heartbeat)
            self._loaders.carry_on(key, is_resumed=bool(place), is_in_epoch=self._is_in_epoch)
            self._loaders.set_epoch(loader, self._epoch if self._is_in_epoch else self._passes)
            return current, current.go_on(place, ranks, session.world_size) if place else current.begin()

    def _skip_to_step(self, current: Pass, batches: Iterator[Any], per_step: int) -> None:
        """Skip the batches that a checkpoint without a place has had, if its step lies in this epoch."""
        self._is_placed_by_step, step = False, self._session.resumed_step
        is_sized = isinstance(getattr(current.loader, "dataset", current.loader), Sized)
        per_epoch = -(-len(current.loader) // per_step) if is_sized else 0
        if 0 < (done := step - self._epoch * per_epoch) < per_epoch:
            log.warning(
                "Step %d is %d steps into epoch %d, which goes on from there.", step, done, self._epoch
            )
            with self._session.working("skipping batches"):
                current.skip(batches, done * per_step)

    def _is_validating(self) -> bool:
        """Return whether this pass only measures, so that a resumed one might measure a part of the data."""
        if not (torch := sys.modules.get("torch")):
            return False
        modules = [each for each in self._session.objects.values() if isinstance(each, torch.nn.Module)]
        return not torch.is_grad_enabled() or bool(modules and not any(each.training for each in modules))

    def _catch_up(self, shuffled: Collection[int] = ()) -> None:
        """Undo the code that has run a second time, now that the script is back at its place."""
        if self.is_replaying and self._undo:
            self._undo(report=self._steps.variables.top.report)
        self._variables.put_saved(has_arrived=True, shuffled=shuffled)
        self._session.mark_caught_up()
        self._saved = self._undo = None

    def _begin(self) -> None:
        has_other_loop = self._steps.is_used or self._steps.on_advance.has_passed_a_loop
        if self._session.resumed_step and not (self._is_used or self._saved or has_other_loop):
            raise ConfigError(
                f"Step {self._session.resumed_step} was imported, or saved by another kind of loop, so it "
                "does not say which epoch is next. Give that epoch once, as in run.epochs(10, start=7)."
            )
        self._is_used = True
        self._steps.on_advance.give_way()
        self._steps.loaders.block_start.give_way()

    def _end_pass(self) -> None:
        self._pass, self._passes = None, self._passes + 1

    def _end_epoch(self) -> None:
        self._epoch, self._passes, self._pass = self._epoch + 1, 0, None
        self._is_in_epoch, self._epoch_start = False, None
        count_as_global({})
        self._variables.end_epoch()

    def _place(self) -> Place | None:
        if self._saved or not self._is_used:
            return self._saved
        return self._loaders.place() | {
            "epoch": self._epoch,
            "total": self._total,
            "passes": self._passes,
            "is_at_pass_end": self._is_at_pass_end,
            "epoch_start": self._epoch_start,
            "pass": self._pass and self._pass.place_to_save(),
            "variables": self._variables.place(),
            "kept_batches": self._kept and self._kept.place(),
            "ranks": self._session.world_size,
        }

    def _restore(self, place: Place | None) -> None:
        if place and not (self._is_used or self._saved):  # A later restore must not move the loop.
            self._epoch, self._saved = place["epoch"], place


def _is_in_epoch(place: Place) -> bool:
    return bool(place["pass"] or place["passes"])
