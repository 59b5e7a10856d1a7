"""Has `ModelCheckpoint` end with the files of an undisturbed run, although steps are done a second time."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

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
        self._lost: dict[str, float] = {}
        """The best score, for each callback, of the files that a resume has found gone."""

    def start_afresh(self) -> None:
        for each in self._callbacks if self._trainer.is_global_zero else ():
            self.note(each._fs.find(each.dirpath, withdirs=True))

    def note(self, paths: Iterable[Any]) -> None:
        self._names.update(os.path.basename(each) for each in paths)

    def record(self) -> Place:
        folders = {each.state_key: str(each.dirpath) for each in self._callbacks}
        return {"names": sorted(self._names), "folders": folders, "lost": dict(self._lost)}

    def resume(self, saved: Place, left_folders: list[str]) -> None:
        """Go back to the saved folder, where this start's lies in one that a logger has left."""
        self._names, self._lost = set(saved["names"]), dict(saved["lost"])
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
                gone = [float(score) for path, score in each.best_k_models.items() if path not in kept]
                self._lost[each.state_key] = _best_of(each)(self._lost.get(each.state_key, gone[0]), *gone)
                each.best_k_models = kept
                each.best_model_path = _best_of(each)(kept, key=kept.__getitem__, default="")
                each.best_model_score = kept.get(each.best_model_path)

    def warn_of_lost(self) -> None:
        """Call it at the end of training, when the steps that were done again may have made up for a file."""
        for each in self._callbacks if self._trainer.is_global_zero else ():
            lost, score = self._lost.get(each.state_key), each.best_model_score
            if lost is not None and (score is None or _best_of(each)(float(score), lost) != float(score)):
                log.warning(
                    "The file of the best model, with %s %g, is gone from %s, so `best_model_path` does not "
                    "name it. Give ModelCheckpoint a `dirpath` that outlives a host.",
                    *(each.monitor, lost, each.dirpath),
                )

    def overwrite_leftovers(self, patches: ExitStack) -> None:
        """Let a step write its file again, where it would add "-v1" to the name."""

        def file_exists(exists: Any, path: Any, trainer: Any) -> bool:
            is_known = self._on_any_rank(trainer.is_global_zero and os.path.basename(path) in self._names)
            return is_known and bool(exists(path, trainer))

        for each in self._callbacks:
            wrap_method(patches, each, "file_exists", file_exists)

    def _on_any_rank(self, is_true: bool) -> bool:
        return bool(self._trainer.strategy.reduce_boolean_decision(is_true, all=False))


def _best_of(callback: Any) -> Any:
    return min if callback.mode == "min" else max
