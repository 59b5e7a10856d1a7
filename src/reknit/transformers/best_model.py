"""Keeps the trainer's best model among the run's checkpoints, since its own folder may go with a host."""

import dataclasses
import logging
from typing import Any

from reknit.checkpoint.repository.retention import Keep
from reknit.errors import CheckpointError
from reknit.transformers.folders import state_in
from reknit.worker.checkpoints import Checkpoints
from reknit.worker.session import Options

log = logging.getLogger("reknit")


class BestModel:
    def __init__(self, trainer: Any, options: Options, stage: int) -> None:
        self.step: int | None = None
        """The run's step at which the trainer has saved its best model."""
        self.options = options
        """The script's options, with a `keep` that holds on to that step."""
        self.scripts_metric: str | None = getattr(options.keep, "best", None)
        """The metric by which the script itself keeps a checkpoint."""
        self._trainer = trainer
        self._metric: str | None = None
        args, keep = trainer.args, options.keep
        if args.load_best_model_at_end and (name := args.metric_for_best_model):
            # An earlier training in this directory may have had better values.
            self._metric = f"eval_{name.removeprefix('eval_')}" + (f"_{stage + 1}" if stage else "")
        if self._metric and keep is not None and not self.scripts_metric:
            keep = dataclasses.replace(
                keep if isinstance(keep, Keep) else Keep(keep),
                best=self._metric,
                mode="max" if args.greater_is_better else "min",
            )
            self.options = dataclasses.replace(options, keep=keep)

    def note_save(self, step: int) -> dict[str, float]:
        """Return the metrics for a commit of this step, if the trainer has just saved a new best model."""
        state = self._trainer.state
        if not (self._metric and state.best_global_step == state.global_step):
            return {}
        self.step = step
        return {self._metric: state.best_metric}

    def load_if_lost(self, location: str) -> bool:
        """Load it from the run if its folder is gone, and return whether it was. All ranks must call it."""
        from accelerate.utils import broadcast_object_list

        trainer, folder = self._trainer, self._trainer.state.best_model_checkpoint
        [lost] = broadcast_object_list([None if folder is None or state_in(folder) else folder])
        if lost is None:
            return False
        if not (self._metric and self.step is not None):
            log.warning("%s had the best model, and is gone.", lost)
            trainer.state.best_model_checkpoint = None
            return False
        with Checkpoints(location, timeout=self.options.timeout) as checkpoints:
            try:
                checkpoints.restore({"model": trainer.model_wrapped}, step=self.step, only="model")
            except CheckpointError as error:
                raise CheckpointError(
                    f"{lost} had the best model, and is gone. {error} Put that folder back, or turn off "
                    "load_best_model_at_end to get the last model."
                ) from None
        trainer.save_model(lost, _internal_call=True)
        return True
