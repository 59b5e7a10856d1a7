"""Writes a lost file of a `ModelCheckpoint`'s top k again, from the run's checkpoint of its step."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from reknit.errors import CheckpointError, StateError
from reknit.lightning.model_checkpoints import ModelCheckpoints
from reknit.lightning.progress import LoopCounters
from reknit.worker.loops import contents
from reknit.worker.loops.passes import Place
from reknit.worker.trainers.best_model import Monitor
from reknit.worker.trainers.run import TrainerRun

_of_earlier_fits: WeakKeyDictionary[Any, tuple[str, dict[str, tuple[Place, Any]]]] = WeakKeyDictionary()
"""For each callback: the run's directory, and by name each file that it has written, with its commit."""


class BestFiles:
    """Serves each callback that has a `monitor`, and names a file by its `state_key` and first path."""

    def __init__(
        self, trainer: Any, run: TrainerRun, files: ModelCheckpoints, counters: LoopCounters
    ) -> None:
        self.uncommitted: set[str] = set()
        """Those that have just been written, so that the run must save before the weights change."""
        self.why_not_rebuilt: dict[str, str] = {}
        """By path."""
        self._trainer, self._run, self._files, self._counters = trainer, run, files, counters
        self._callbacks = {
            each.state_key: each for each in files.callbacks if each.monitor is not None and each.save_top_k
        }
        self._written: dict[str, Place] = {}
        self._loops: dict[str, Place] = {}
        """What this batch's files have of the loops, which have moved on by the time of the commit."""
        self._moved: dict[str, tuple[str, str]] = {}
        """The old and the new path of each that was written again in another `dirpath`."""

    def take_over(self) -> None:
        """Serve the files that the callbacks still have among their best from an earlier `fit`."""
        for each in self._callbacks.values():
            location, files = _of_earlier_fits.get(each, ("", {}))
            for name, (written, commit) in files.items():
                if location == self._run.location and written["path"] in _best_of(each):
                    self._written[name], self._run.best.commits[name] = written, commit

    def hand_over(self) -> None:
        commits = self._run.best.commits
        for key, each in self._callbacks.items():
            files = {name: (self._written[name], commits[name]) for name in self._of(key) if name in commits}
            _of_earlier_fits[each] = self._run.location, files

    @property
    def monitor(self) -> Monitor | None:
        return next((Monitor(each.monitor, each.mode) for each in self._callbacks.values()), None)

    def note(self, path: str) -> None:
        """Hear that the trainer has written a file. Ranks that do not sync a metric go by rank 0's."""
        if not self._callbacks:
            return
        own = {key: (path, best) for key, each in self._callbacks.items() if path in (best := _best_of(each))}
        for key, (written, best) in self._trainer.strategy.broadcast(own).items():
            for name in self._of(key):
                if self._written[name]["path"] not in best.keys() - {written}:
                    self._forget(name)
            name, groups = f"{key} {written}", [len(each.param_groups) for each in self._trainer.optimizers]
            self._written[name] = {"callback": key, "path": written, "score": best[written], "groups": groups}
            self._loops[name] = self._loops_now(self._callbacks[key])
            self.uncommitted.add(name)

    def commit(self) -> None:
        """Have the next pause save for them."""
        for name in sorted(self.uncommitted):
            metric, score = self._callback_of(name).monitor, self._written[name]["score"]
            self._run.note_best(name, self._run.session.step, metric, score)
        self.uncommitted = set()

    def begin_batch(self) -> None:
        """Let go of what only a commit before this batch had a use for."""
        self._loops.clear()

    def record(self) -> Place:
        return {
            "written": dict(self._written),
            "loops": dict(self._loops),
            "uncommitted": sorted(self.uncommitted),
        }

    def put(self, saved: Place) -> None:
        self._written, self._loops = dict(saved["written"]), dict(saved["loops"])
        self.uncommitted = set(saved["uncommitted"])
        for name, written in saved["written"].items():
            if written["callback"] not in self._callbacks:
                self._forget(name)

    def rebuild_if_lost(self, load: Callable[[str], Place], *, may_overwrite: bool) -> bool:
        """Return whether it has tried, which changes the state.

        `load` brings the trainer to the step of a named file, and returns its `loops`.
        """
        lost = [name for name in sorted(self._written) if self._is_lost(name, may_overwrite=may_overwrite)]
        for name in lost:
            try:
                self._rebuild(name, load, may_move=may_overwrite)
            except (CheckpointError, StateError) as error:
                self.why_not_rebuilt[self._written[name]["path"]] = str(error)
        return bool(lost)

    def point_to_moved(self) -> None:
        """Have the callbacks, whose state has just been put back, name the files that have moved."""
        for name, (old, new) in self._moved.items():
            callback, self._written[name] = self._callback_of(name), self._written[name] | {"path": new}
            if callback.best_model_path == old:
                callback.best_model_path = new
            if old in callback.best_k_models:
                callback.best_k_models = {
                    new if path == old else path: score for path, score in callback.best_k_models.items()
                }
            if callback.kth_best_model_path == old:
                callback.kth_best_model_path = new

    def _of(self, key: str) -> list[str]:
        return [name for name, written in self._written.items() if written["callback"] == key]

    def _callback_of(self, name: str) -> Any:
        return self._callbacks[self._written[name]["callback"]]

    def _forget(self, name: str) -> None:
        del self._written[name]
        self._run.best.commits.pop(name, None)
        self.uncommitted.discard(name)

    def _is_lost(self, name: str, *, may_overwrite: bool) -> bool:
        if name not in self._run.best.commits:
            return False
        return self._files.is_in_doubt(self._written[name]["path"], may_overwrite=may_overwrite)

    def _rebuild(self, name: str, load: Callable[[str], Place], *, may_move: bool) -> None:
        trainer, written, callback = self._trainer, self._written[name], self._callback_of(name)
        path, folder = written["path"], callback.dirpath
        if may_move and not path.startswith(os.path.join(folder, "")):
            # This run may be a copy, and the old path now that of the original's best.
            path = os.path.join(folder, os.path.basename(path))
        for optimizer, count in zip(trainer.optimizers, written["groups"], strict=False):
            for parameter in (each for group in optimizer.param_groups[count:] for each in group["params"]):
                optimizer.state.pop(parameter, None)
            del optimizer.param_groups[count:]  # A restore can only add groups.
        loops = load(name)
        self._counters.put(loops["counters"])
        self._files.set_aside(path)
        with ExitStack() as patches:
            patches.enter_context(
                mock.patch.object(trainer.fit_loop, "on_save_checkpoint", return_value=loops["loaders"])
            )
            if self._files.writes_later:  # The state is about to change again.
                plugin = trainer.strategy.checkpoint_io
                patches.enter_context(
                    mock.patch.object(plugin, "save_checkpoint", plugin.checkpoint_io.save_checkpoint)
                )
            type(trainer).save_checkpoint(trainer, path, callback.save_weights_only)
        self._files.note(path)
        if path != written["path"]:
            self._moved[name] = written["path"], path

    def _loops_now(self, callback: Any) -> Place:
        loaders = {} if callback.save_weights_only else self._trainer.fit_loop.on_save_checkpoint()
        is_data = contents.survey(loaders, (), is_whole=True).is_data
        return {"counters": self._counters.record(), "loaders": copy.deepcopy(loaders) if is_data else {}}


def _best_of(callback: Any) -> dict[str, float]:
    """Return the scores of the files to serve. With no limit on them, the run could never drop a step."""
    return {
        path: float(score)
        for path, score in callback.best_k_models.items()
        if callback.save_top_k > 0 or path == callback.best_model_path
    }
