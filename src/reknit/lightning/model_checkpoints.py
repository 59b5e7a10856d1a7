"""Has `ModelCheckpoint` end with the files of an undisturbed run, although steps are done a second time."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from reknit.lightning.library import Library
from reknit.lightning.patching import wrap_method
from reknit.worker.loops.passes import Place


class ModelCheckpoints:
    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self._callbacks = [
            each for each in trainer.callbacks if library.is_a(each, "callbacks", "ModelCheckpoint")
        ]
        self._names: set[str] = set()
        """The files that were there before the run, or that its lasting steps have written."""

    def start_afresh(self) -> None:
        for each in self._callbacks if self._trainer.is_global_zero else ():
            self.note(each._fs.find(each.dirpath, withdirs=True))

    def note(self, paths: Iterable[Any]) -> None:
        self._names.update(os.path.basename(each) for each in paths)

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

    def forget_deleted(self) -> None:
        """Drop the best models that the lost steps have deleted, as those steps may now end otherwise."""
        for each in self._callbacks:
            kept = {
                path: score
                for path, score in each.best_k_models.items()
                if each.file_exists(path, self._trainer)
            }
            if len(kept) < len(each.best_k_models):
                each.best_k_models = kept
                each.best_model_path = (min if each.mode == "min" else max)(
                    kept, key=kept.__getitem__, default=""
                )
                each.best_model_score = kept.get(each.best_model_path)

    def overwrite_leftovers(self, patches: ExitStack) -> None:
        """Let a step write its file again, where it would add "-v1" to the name."""

        def file_exists(exists: Any, path: Any, trainer: Any) -> bool:
            is_known = self._on_any_rank(trainer.is_global_zero and os.path.basename(path) in self._names)
            return is_known and bool(exists(path, trainer))

        for each in self._callbacks:
            wrap_method(patches, each, "file_exists", file_exists)

    def _on_any_rank(self, is_true: bool) -> bool:
        return bool(self._trainer.strategy.reduce_boolean_decision(is_true, all=False))
