"""Writes the best file of a `ModelCheckpoint` again from the run's checkpoint of its step, if it is lost."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from reknit.errors import CheckpointError, StateError
from reknit.lightning.model_checkpoints import ModelCheckpoints
from reknit.lightning.progress import LoopCounters
from reknit.worker.loops.passes import Place
from reknit.worker.trainers.best_model import Monitor
from reknit.worker.trainers.run import TrainerRun


class BestFile:
    """Serves one callback, since a run keeps one best checkpoint."""

    def __init__(
        self, trainer: Any, run: TrainerRun, files: ModelCheckpoints, counters: LoopCounters
    ) -> None:
        self.is_uncommitted = False
        """Whether it has just been written, and the run must save before the weights change."""
        self.why_not_rebuilt = "No checkpoint of the run was made for it."
        self._trainer, self._run, self._files, self._counters = trainer, run, files, counters
        ranking = [each for each in files.callbacks if each.monitor is not None and each.save_top_k]
        kept = [each for each in ranking if each.monitor == getattr(run.options.keep, "best", None)]
        self._callback: Any = next(iter(kept + ranking), None)
        self._written: Place | None = None
        """What a checkpoint that is made a moment later no longer has."""

    @property
    def monitor(self) -> Monitor | None:
        return Monitor(self._callback.monitor, self._callback.mode) if self._callback else None

    def note(self, path: str) -> None:
        """Hear that the trainer has written a file. Ranks that do not sync a metric go by rank 0's."""
        if not (callback := self._callback):
            return
        own = (path, float(callback.best_model_score)) if path == callback.best_model_path else None
        if best := self._trainer.strategy.broadcast(own):
            groups = [len(each.param_groups) for each in self._trainer.optimizers]
            self._written = {
                "path": best[0],
                "score": best[1],
                "groups": groups,
                "counters": self._counters.record(),
            }
            self._run.best.commit, self.is_uncommitted = None, True

    def commit(self) -> None:
        """Have the next pause save for it."""
        if self.is_uncommitted and self._written:
            self._run.note_best(self._run.session.step, self._written["score"])
        self.is_uncommitted = False

    def record(self) -> Place:
        return {
            "written": self._written,
            "commit": self._run.best.commit,
            "is_uncommitted": self.is_uncommitted,
        }

    def put(self, saved: Place) -> None:
        self._written, self._run.best.commit = saved["written"], saved["commit"]
        self.is_uncommitted = saved["is_uncommitted"]

    def rebuild_if_lost(self, load: Callable[[], None], *, may_overwrite: bool) -> bool:
        """Return whether it has tried, which changes the state. `load` brings the trainer to that step."""
        trainer, written = self._trainer, self._written
        if not (self._callback and written and self._run.best.commit):
            return False
        if not written["path"].startswith(os.path.join(self._callback.dirpath, "")):
            # This run may be a copy, and the file now the best of the original.
            may_overwrite, self.why_not_rebuilt = False, "It is outside the callback's present `dirpath`."
        if not self._files.is_in_doubt(written["path"], may_overwrite=may_overwrite):
            return False
        for optimizer, count in zip(trainer.optimizers, written["groups"], strict=False):
            for parameter in (each for group in optimizer.param_groups[count:] for each in group["params"]):
                optimizer.state.pop(parameter, None)
            del optimizer.param_groups[count:]  # A restore can only add groups.
        try:
            load()
        except (CheckpointError, StateError) as error:
            self.why_not_rebuilt = str(error)
            return True
        self._counters.put(written["counters"])
        with ExitStack() as patches:
            # The loaders are not where they were then.
            patches.enter_context(mock.patch.object(trainer.fit_loop, "on_save_checkpoint", dict))
            if self._files.writes_later:  # The state is about to change again.
                plugin = trainer.strategy.checkpoint_io
                patches.enter_context(
                    mock.patch.object(plugin, "save_checkpoint", plugin.checkpoint_io.save_checkpoint)
                )
            type(trainer).save_checkpoint(trainer, written["path"], self._callback.save_weights_only)
        self._files.note(written["path"])
        return True
