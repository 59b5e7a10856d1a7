"""Has `ModelCheckpoint` end with the files of an undisturbed run, although steps are done a second time."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from reknit.errors import CheckpointError
from reknit.lightning.library import Library
from reknit.worker.loops.passes import Place
from reknit.worker.patching import wrap_method

log = logging.getLogger("reknit")


class ModelCheckpoints:
    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self._callbacks = [
            each for each in trainer.callbacks if library.is_a(each, "callbacks", "ModelCheckpoint")
        ]
        self._names: set[str] = set()
        """The files that were there before the run, or that its lasting steps have written."""
        self._lost: set[str] = set()
        """The files that the resume has found gone, and that no step has written since."""

    def start_afresh(self) -> None:
        for each in self._callbacks if self._trainer.is_global_zero else ():
            self.note(each._fs.find(each.dirpath, withdirs=True))

    def note(self, paths: Iterable[Any]) -> None:
        for each in paths:
            self._names.add(os.path.basename(each))
            self._lost.discard(str(each))

    def record(self) -> Place:
        folders = {each.state_key: str(each.dirpath) for each in self._callbacks}
        return {"names": sorted(self._names), "folders": folders}

    def resume(self, saved: Place, left_folders: list[str]) -> None:
        """Go back to the saved folder, where this start's lies in one that a logger has left."""
        self._names = set(saved["names"])
        left = tuple(os.path.abspath(folder) + os.sep for folder in left_folders)
        for each in self._callbacks:
            if self._on_any_rank(os.path.abspath(each.dirpath).startswith(left)):
                each.dirpath = saved["folders"].get(each.state_key, each.dirpath)

    def find_lost(self) -> None:
        """Note the files that went with a host, or that lost steps have deleted.

        The callbacks go on counting them, and so choose the same files as in an undisturbed run.
        """
        self._lost = {
            path
            for each in self._callbacks
            for path in _files_of(each)
            if not type(each).file_exists(each, path, self._trainer)  # The instance's hides leftovers.
        }

    def require_best(self) -> None:
        """Raise if no later model has beaten a best one that is lost. Call it at the end of training."""
        for each in self._callbacks:
            if each.monitor is not None and each.best_model_path in self._lost:
                raise CheckpointError(
                    f"Training has ended, but {each.best_model_path} is gone. It had the best model, with "
                    f"{each.monitor} {float(each.best_model_score):g}. Put that file back and run the same "
                    "command, or take `monitor` out of ModelCheckpoint to end with the last model."
                )

    def warn_of_lost(self) -> None:
        lost = [path for each in self._callbacks for path in _files_of(each) if path in self._lost]
        if lost and self._trainer.is_global_zero:
            log.warning("ModelCheckpoint names files that are gone: %s.", ", ".join(lost))

    def overwrite_leftovers(self, patches: ExitStack) -> None:
        """Let a step write its file again, where it would add "-v1" to the name."""

        def file_exists(exists: Any, path: Any, trainer: Any) -> bool:
            is_known = self._on_any_rank(trainer.is_global_zero and os.path.basename(path) in self._names)
            return is_known and bool(exists(path, trainer))

        for each in self._callbacks:
            wrap_method(patches, each, "file_exists", file_exists)

    def _on_any_rank(self, is_true: bool) -> bool:
        return bool(self._trainer.strategy.reduce_boolean_decision(is_true, all=False))


def _files_of(callback: Any) -> list[str]:
    return sorted({*callback.best_k_models, callback.best_model_path} - {""})
