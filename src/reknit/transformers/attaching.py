"""The one line that a script adds."""

import functools
import os
import sys
from typing import Any

from reknit.errors import ConfigError
from reknit.state.inventory import State
from reknit.transformers.support import check_trainer
from reknit.transformers.training import Training
from reknit.worker.trainers.run import Attachment, TrainerRun


def attach(trainer: Any, *, state: State | None = None, **options: Any) -> None:
    """Have `trainer.train()` resume, save and serve preemptions, as a `Run` with these `options` does.

    `state` is saved beside the model, the optimizer, the scheduler and the callbacks.
    """
    check_trainer(trainer)
    attachment, train = Attachment.of(state, options), trainer.train
    if hasattr(train, "is_attached"):
        raise ConfigError("reknit is attached to this trainer already.")
    _remove_jit_checkpoints(trainer)

    @functools.wraps(train)
    def attached(*arguments: Any, **named: Any) -> Any:
        # The trainer's own checkpoint is loaded later, and only if the run has none.
        resume_from = named.pop("resume_from_checkpoint", None)
        if arguments and isinstance(arguments[0], str | bool | os.PathLike):
            resume_from, arguments = arguments[0], (None, *arguments[1:])
        if named.get("trial") is not None:
            raise ConfigError("reknit does not support `hyperparameter_search`. Make each trial a job.")
        with Training(trainer, TrainerRun(attachment), resume_from, sys._getframe(1)).hooks():
            return train(*arguments, **named)

    vars(attached)["is_attached"] = True
    trainer.train = attached


def _remove_jit_checkpoints(trainer: Any) -> None:
    """Leave SIGTERM to the run. The trainer's own handler ends training as if it were complete."""
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ == "JITCheckpointCallback":
            callback.on_train_end(trainer.args, trainer.state, trainer.control)  # This removes the handler.
            trainer.remove_callback(callback)
