"""Gives a Lightning trainer a session for each call of `fit`."""

import sys
from contextlib import ExitStack
from typing import Any
from unittest import mock

from reknit.errors import ConfigError
from reknit.lightning.library import Library
from reknit.lightning.loggers import LogFolders
from reknit.state.inventory import State
from reknit.worker.trainers.run import Attachment, TrainerRun


def attach(trainer: Any, *, state: State | None = None, weigh_ranks: bool = True, **options: Any) -> None:
    """Make `trainer.fit` save, resume and take preemptions as `Run` does, whose options this takes.

    `state` has further objects to save.
    """
    library = Library(trainer)
    library.check_strategy(trainer.strategy)
    if isinstance(trainer.fit, _AttachedFit):
        raise ConfigError("reknit is attached to this trainer already. Call `attach` once.")
    trainer.fit = _AttachedFit(trainer, library, Attachment.of(state, options), weigh_ranks)


class _AttachedFit:
    """Stands in for `trainer.fit`. Unlike a closure, it follows the trainer into a copy."""

    def __init__(self, trainer: Any, library: Library, attachment: Attachment, weigh_ranks: bool) -> None:
        self._trainer = trainer
        self._library = library
        self._attachment = attachment
        self._weigh_ranks = weigh_ranks
        self._log_folders = LogFolders(trainer, library)

    def __call__(self, *arguments: Any, **named: Any) -> None:
        from reknit.lightning.fitting import TrainerFit

        trainer = self._trainer
        with ExitStack() as patches:
            if not trainer.fast_dev_run:
                # Lightning's handler runs a collective at any instant, and ends the process with status 0.
                connector = trainer._signal_connector
                patches.enter_context(mock.patch.object(connector, "register_signal_handlers"))
                run, caller = TrainerRun(self._attachment), sys._getframe(1)
                fit = TrainerFit(trainer, self._library, run, self._log_folders, caller, self._weigh_ranks)
                fit.install(patches)
            type(trainer).fit(trainer, *arguments, **named)
