"""Runs Lightning's fit loop in a session.

No callback comes after a batch's logging and before its validation, or after the schedulers at an epoch's
end. So this wraps the methods of the trainer's own loops, for the length of one `fit`.
"""

import functools
from contextlib import ExitStack
from types import FrameType
from typing import Any
from unittest import mock

from reknit.errors import ConfigError
from reknit.lightning.accumulation import averaged_gradients
from reknit.lightning.fetching import DataSetup
from reknit.lightning.library import Library
from reknit.lightning.loggers import LogFolders
from reknit.lightning.place import PART, TrainerPlace
from reknit.lightning.progress import is_at_last_batch
from reknit.lightning.settings import put_settings, settings_of
from reknit.lightning.state import TrainerObjects
from reknit.worker.loops.rank_weights import RankWeights, weighing_losses
from reknit.worker.session import Session
from reknit.worker.trainers.patching import Method, wrap_method
from reknit.worker.trainers.run import TrainerRun
from reknit.worker.trainers.variables import count_generators_of


class TrainerFit:
    _session: Session
    _place: TrainerPlace

    def __init__(
        self,
        trainer: Any,
        library: Library,
        run: TrainerRun,
        log_folders: LogFolders,
        caller: FrameType,
        weigh_ranks: bool,
    ) -> None:
        self._trainer = trainer
        self._library = library
        self._run = run
        self._weigh_ranks = weigh_ranks
        self._log_folders = log_folders
        self._caller = caller
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._data = DataSetup(trainer, library, run.kept_batches)
        self._as_made: Any = None
        """The script's own settings of its optimizers and schedulers."""
        self._is_running = False
        self._pauses = False
        """Whether the ranks meet after this batch and its validation."""
        self._is_cut_short = False
        """Whether training ends in the middle of this epoch."""

    def install(self, patches: ExitStack) -> None:
        def run_stage(run: Method) -> Any:
            with ExitStack() as inner:  # A tuner runs the loop before this, and undoes what that did.
                wrap_method(inner, self._loop, "run", self._run_loop)
                return run()

        def set_up(setup: Method, *arguments: Any) -> None:
            setup(*arguments)
            self._as_made = settings_of(self._trainer)

        count_generators_of(self._caller)
        wrap_method(patches, self._trainer.strategy, "setup", set_up)
        # `estimated_stepping_batches` makes the loaders before the loop runs.
        wrap_method(patches, self._loop, "setup_data", self._setup_data)
        wrap_method(patches, self._trainer, "_run_stage", run_stage)

    def _run_loop(self, run_loop: Method) -> None:
        trainer, loop, run = self._trainer, self._loop, self._run
        self._data.check_schedulers()
        loop.setup_data()
        if loop._combined_loader is None or not loop.max_batches:
            run_loop()
            return
        self._library.check_training(trainer)
        # What these hooks make, such as a copy of the first weights, is then the same in every launch.
        has_started = self._start_training()
        objects = TrainerObjects(trainer, self._library)
        place = self._place = TrainerPlace(
            trainer, self._library, run, objects, self._data, self._log_folders
        )
        run.open(objects.state(), objects.trained, place.best_files.monitor)
        session = self._session = run.session
        if session.world_size != trainer.world_size:
            raise ConfigError(
                f"The job has {session.world_size} ranks, but the Trainer has {trainer.world_size}, so each "
                'would train alone. Pass strategy="ddp", with `devices` and `num_nodes` as in the job.'
            )
        loaded = None if trainer.ckpt_path is None else settings_of(trainer)
        if loaded:  # The session would take what `ckpt_path` has loaded for edits of the script.
            put_settings(trainer, self._as_made)
        with run.running({PART: place, "sums": place.sums}, self._steps_loaded()), ExitStack() as patches:
            if loaded and not place.saved:
                put_settings(trainer, loaded)
            if session.resumed_step and not place.saved:
                raise ConfigError(
                    f"Step {session.resumed_step} in {run.location} was not saved from Lightning's "
                    "Trainer, so it does not say which batch is next. Give it as `init_from` to a new run."
                )
            run.keep_schedules()
            place.begin(self._caller, patches)
            if place.saved and not has_started:  # `ckpt_path` was at the end, but the run was rolled back.
                loop.on_run_start()
                has_started = True
            self._wrap_loops(patches)
            self._train(run_loop, has_started)
        if place.saved:  # It had ended before this process, and closing has restored its final state.
            if place.rebuild_best_files(may_overwrite=False):  # A later `fit` may have written that file.
                run.best.restore_last(objects.state())
            place.put_values()
        place.model_checkpoints.warn_of_lost()
        place.best_files.hand_over()
        run.finish()

    def _start_training(self) -> bool:
        if self._loop.skip:
            return False
        self._loop.reset()
        self._loop.on_run_start()
        return True

    def _train(self, run_loop: Method, has_started: bool) -> None:
        session, place, loop = self._session, self._place, self._loop
        self._data.loaders.working = functools.partial(session.working, "skipping batches")
        if session.is_over:
            if place.saved:
                place.put_values()
                self._data.loaders.restore(place.saved["loaders"], is_in_epoch=False)
        elif has_started:
            self._expect()
            if place.saved:
                self._resume()
            if not loop.done:
                with mock.patch.multiple(loop, reset=_nothing, on_run_start=_nothing, on_run_end=_nothing):
                    run_loop()
            place.model_checkpoints.require_best(place.best_files.why_not_rebuilt)
        self._data.loaders.end_training()
        session.end_loop()
        if has_started:
            with session.phase("end of training"):
                loop.on_run_end()

    def _resume(self) -> None:
        place, loop = self._place, self._loop
        assert place.saved
        with self._session.phase("start of epoch"):
            place.go_back()
        if place.saved["after"] == "epoch":
            place.arrive()
            return
        with mock.patch.object(self._epoch_loop, "on_run_start", self._resume_epoch(self._epoch_loop)):
            loop.advance()
        loop.on_advance_end()
        loop._restarting = False

    def _resume_epoch(self, epoch_loop: Any) -> Method:
        """Return what stands in for the start of the epoch loop, which has just reset its counters."""
        on_run_start, place = epoch_loop.on_run_start, self._place

        def resume(fetcher: Any) -> None:
            done = place.batches_done_now()
            iter(fetcher)
            place.arrive()
            if is_unfinished := place.after == "batch":
                self._finish_batch(functools.partial(type(epoch_loop).on_advance_end, epoch_loop), fetcher)
            if done is not None:
                place.set_batches_done(done)
                self._trainer.lightning_module.zero_grad()  # The next batch may not begin an accumulation.
            if is_unfinished:
                self._pauses = done is None
                self._pause_after_batch()
            self._is_cut_short = epoch_loop.done and not is_at_last_batch(self._trainer)
            with mock.patch.object(epoch_loop, "_restarting", True):  # Or it would call `iter` again.
                on_run_start(fetcher)

        return resume

    def _wrap_loops(self, patches: ExitStack) -> None:
        loop, epoch_loop = self._loop, self._epoch_loop
        self._is_running = True
        patches.callback(setattr, self, "_is_running", False)
        if self._weigh_ranks and self._session.world_size > 1:
            patches.enter_context(weighing_losses(RankWeights(list, self._data.loaders.share).weight))
        self._should_validate = epoch_loop._should_check_val_fx
        wrap_method(patches, loop, "on_advance_start", self._start_epoch)
        wrap_method(patches, epoch_loop, "advance", self._train_batch)
        wrap_method(patches, epoch_loop, "on_advance_end", self._end_batch)
        wrap_method(patches, epoch_loop.val_loop, "run", self._validate)
        wrap_method(patches, loop, "on_advance_end", self._end_epoch)
        wrap_method(patches, self._trainer, "save_checkpoint", self._save_checkpoint)

    def _setup_data(self, setup_data: Method) -> None:
        if self._data.is_due:
            if self._is_running:
                self._place.note_reload()
            self._data.run(setup_data)

    def _start_epoch(self, start: Method) -> None:
        with self._session.phase("start of epoch"):
            self._loop.setup_data()
            self._place.note_epoch_start()
            start()

    def _train_batch(self, advance: Method, fetcher: Any) -> None:
        session, place, epoch_loop = self._session, self._place, self._epoch_loop
        counts = epoch_loop.batch_progress.total
        before = counts.completed
        place.best_files.begin_batch()
        advance(fetcher)
        # It is asked once, since with an interval in time the answer changes.
        place.after, place.validates = "batch", self._should_validate(fetcher)
        is_step = counts.completed > before and not epoch_loop._should_accumulate()
        self._pauses = is_step and (
            place.validates
            or bool(place.best_files.uncommitted)
            or is_at_last_batch(self._trainer)
            or self._is_at_max_steps()
        )
        if not is_step:
            return
        if self._run.full_world_size and session.step == session.resumed_step:
            place.epoch_sums.check_can_resize()
        if logged := place.metrics.of_step():
            session.log(logged)
        self._run.end_step(hold=self._pauses)
        if self._pauses:
            self._run.before_long_work()

    def _end_batch(self, end: Method, fetcher: Any) -> None:
        self._finish_batch(end, fetcher)
        self._pause_after_batch()

    def _finish_batch(self, end: Method, fetcher: Any) -> None:
        place, epoch_loop = self._place, self._epoch_loop
        epoch_loop._should_check_val_fx = lambda fetcher: place.validates
        try:
            end(fetcher)
        finally:
            del epoch_loop._should_check_val_fx
        place.after = "validation"

    def _pause_after_batch(self) -> None:
        place, epoch_loop = self._place, self._epoch_loop
        if self._pauses and not is_at_last_batch(self._trainer):
            # A run that is given more steps goes on from here, and not from after the end of this epoch.
            self._is_cut_short = epoch_loop.done
            self._pause(is_last=self._is_cut_short)
        elif place.best_files.uncommitted and not epoch_loop._should_accumulate():
            self._pause()
        elif place.best_files.uncommitted:
            with averaged_gradients(self._trainer) as place.own_gradients:
                self._pause()
            place.own_gradients = None
            # Another global batch cannot go on from half an accumulation, so the next step is saved too.
            self._run.ask_to_save()
        place.best_files.uncommitted.clear()

    def _validate(self, validate: Method) -> Any:
        known = self._place.metrics.known()
        with self._session.phase("validation"):
            outputs = validate()
        self._report(known)
        return outputs

    def _end_epoch(self, end: Method) -> None:
        trainer, known = self._trainer, self._place.metrics.known()
        with self._session.phase("end of epoch"):
            end()
        self._report(known)
        self._data.loaders.put_back()
        self._place.after = "epoch"
        if not self._is_cut_short:
            is_stopping = trainer.should_stop and self._loop._can_stop_early
            is_last = (
                is_stopping or self._is_at_max_steps() or 0 <= trainer.max_epochs <= trainer.current_epoch
            )
            self._pause(is_last=bool(is_last))
        self._place.best_files.uncommitted.clear()

    def _save_checkpoint(self, save: Method, filepath: Any, *arguments: Any, **named: Any) -> None:
        with self._session.phase("saving"):
            save(filepath, *arguments, **named)
        self._place.model_checkpoints.note(str(filepath))
        self._place.best_files.note(str(filepath))

    def _report(self, known: dict[str, Any]) -> None:
        if metrics := self._place.metrics.since(known):
            self._session.log(metrics)
            self._run.note_scores(metrics)

    def _pause(self, *, is_last: bool = False) -> None:
        self._place.best_files.commit()
        self._run.pause(save=is_last)

    def _is_at_max_steps(self) -> bool:
        return bool(0 <= self._trainer.max_steps <= self._trainer.global_step)

    def _steps_loaded(self) -> int:
        """Return the steps that Lightning has restored from `ckpt_path`."""
        trainer = self._trainer
        if trainer.ckpt_path is None:
            return 0
        is_automatic = trainer.lightning_module.automatic_optimization
        return int(trainer.global_step if is_automatic else self._epoch_loop.batch_progress.total.processed)

    def _expect(self) -> None:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization and not self._run.stage:
            total = trainer.estimated_stepping_batches
            if 0 < total < float("inf"):
                self._session.expect(int(total))


def _nothing() -> None:
    pass
