"""One call of `Trainer.train` in a session: the hooks, the restore at its start, and its end."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any
from unittest import mock

from reknit.errors import CheckpointError, ConfigError
from reknit.state.inventory import RunPart, State
from reknit.transformers.batch_size import FoundBatchSize
from reknit.transformers.best_model import load_if_lost, monitor_of
from reknit.transformers.folders import folder_to_resume, load_folder, note_finished, state_in
from reknit.transformers.support import check_optimizer, own_loop_error
from reknit.worker.loops.worker_states import make_generator_of
from reknit.worker.trainers.patching import in_phase, wrap_method
from reknit.worker.trainers.run import TrainerRun

if TYPE_CHECKING:
    from reknit.transformers.epoch_loop import EpochLoop


class Training:
    def __init__(self, trainer: Any, run: TrainerRun, resume_from: Any, caller: FrameType) -> None:
        self._trainer = trainer
        self._run = run
        self._resume_from = resume_from
        self._caller = caller
        self._patches, self._running = ExitStack(), ExitStack()
        self._loop: EpochLoop | None = None
        self._has_finished = False
        self._parts: dict[str, RunPart] = {}
        self._plan: tuple[int, int] = 0, 0
        """The steps and the batches in an epoch."""

    @contextmanager
    def hooks(self) -> Iterator[None]:
        trainer = self._trainer
        with self._patches, self._running:
            wrap_method(self._patches, trainer, "set_initial_training_values", self._set_initial_values)
            wrap_method(self._patches, trainer.callback_handler, "on_train_begin", self._begin)
            wrap_method(self._patches, trainer, "_finalize_training", self._finalize)
            if trainer.args.auto_find_batch_size:
                wrap_method(self._patches, trainer, "_inner_training_loop", self._try_batch_size)
            yield
        if not self._has_finished:
            raise own_loop_error(trainer)
        self._run.finish()
        if trainer.args.should_save:
            note_finished(trainer.args.output_dir)

    def _try_batch_size(self, original: Callable[..., Any], size: int, **named: Any) -> Any:
        """Give each size that the trainer tries a session of its own."""
        if self._run.full_world_size:
            raise ConfigError(
                "With --min-hosts reknit keeps the global batch, so leave out auto_find_batch_size."
            )
        if folder := self._find_folder():  # So does the trainer when it resumes.
            size = min(size, (state_in(folder) or {}).get("train_batch_size") or size)
        found = self._parts["batch_size"] = FoundBatchSize(self._trainer)

        def train(size: int) -> Any:
            with self._running:
                return original(size, **named)

        return found.attempt(train, size)

    def _set_initial_values(self, original: Callable[..., Any], args: Any, loader: Any) -> Any:
        from reknit.transformers.accumulation import accumulation_for

        if full_size := self._run.full_world_size:
            steps = accumulation_for(self._trainer, loader, full_size, self._run.world_sizes, self._patches)
            self._patches.enter_context(mock.patch.object(args, "gradient_accumulation_steps", steps))
        values = original(args, loader)
        self._plan = values[1], values[5]
        return values

    def _begin(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """Start the session. Only now do the optimizer and the sums of the loss exist."""
        from reknit.transformers.epoch_loop import EpochLoop

        trainer, run = self._trainer, self._run
        if self._plan == (0, 0) or not hasattr(trainer, "_tr_loss"):
            raise own_loop_error(trainer)
        if state.global_step:
            raise ConfigError(
                f"{type(trainer).__name__}.train has resumed by itself. Leave that to reknit, or pass "
                "resume_from_checkpoint where the script calls `train`."
            )
        if not args.dataloader_num_workers:  # Each worker makes its own.
            make_generator_of(trainer.data_collator)
        folder = self._find_folder()
        run.open(self._state(), lambda: [trainer.optimizer, trainer.lr_scheduler], monitor_of(args))
        session, loop = run.session, EpochLoop(trainer, run, *self._plan)
        steps_loaded = (state_in(folder) or {}).get("global_step", 0) if folder else 0
        self._running.enter_context(
            run.running({"trainer": loop, "sums": loop.sums, **self._parts}, steps_loaded)
        )
        self._loop = loop
        self._running.callback(loop.close)
        if not (loop.is_restored or session.resumed_step or folder) and self._resume_from:
            where = args.output_dir if self._resume_from is True else self._resume_from
            raise CheckpointError(f"resume_from_checkpoint is set, but {where} has no whole checkpoint.")
        for name in "evaluate", "predict":
            wrap_method(self._running, trainer, name, in_phase(session, "evaluation"))
        load = functools.partial(self._load, folder) if folder else None
        loop.begin(lambda: original(args, state, control), self._caller, load)
        if args.eval_on_start and (loop.is_restored or state.global_step):
            setting = self._running.enter_context(ExitStack())
            setting.enter_context(mock.patch.object(args, "eval_on_start", False))
            loop.before_epochs = setting.close
        for owner, name, hook in loop.hooks():
            wrap_method(self._running, owner, name, hook)
        return trainer.control

    def _find_folder(self) -> str | None:
        from accelerate.utils import broadcast_object_list

        may_guess = self._run.options.init_from is None
        own = folder_to_resume(self._trainer.args.output_dir, self._resume_from, may_guess=may_guess)
        folder: str | None = broadcast_object_list([own])[0]
        return folder

    def _load(self, folder: str) -> tuple[dict[str, Any], Callable[[], object]]:
        return load_folder(self._trainer, folder), lambda: self._trainer._load_rng_state(folder)

    def _state(self) -> State:
        trainer = self._trainer
        check_optimizer(optimizer := trainer.optimizer.optimizer)  # Accelerate has wrapped it.
        own = {"model": trainer.model_wrapped, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler:
            own["scaler"] = trainer.accelerator.scaler
        return own

    def _finalize(self, original: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        """Commit the last step's state, before the trainer replaces the weights with the best."""
        loop, self._has_finished = self._loop, True
        assert loop
        self._running.close()
        if load_if_lost(self._trainer, self._run.best):
            wrap_method(self._patches, self._trainer, "_load_best_model", lambda original: None)
        return original(trial, samples, min(start_time, time.time() - loop.seconds))
