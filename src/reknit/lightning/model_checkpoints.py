"""Has `ModelCheckpoint` end with the files of an undisturbed run, although steps are done a second time."""

import hashlib
import logging
import os
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from typing import Any

from reknit.errors import CheckpointError
from reknit.lightning.library import Library, filesystem_of
from reknit.worker.loops.passes import Place
from reknit.worker.trainers.patching import wrap_method

_SAMPLED_BYTES = 65536
_UNKNOWN = ""

log = logging.getLogger("reknit")


class ModelCheckpoints:
    """Only rank 0 looks at the files, and it tells the others."""

    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self.callbacks = [
            each for each in trainer.callbacks if library.is_a(each, "callbacks", "ModelCheckpoint")
        ]
        self.writes_later = library.is_a(trainer.strategy.checkpoint_io, "plugins.io", "AsyncCheckpointIO")
        """Whether a file may still be an older one after its save has returned."""
        self._writing: dict[str, Future[object]] = {}
        self._names: set[str] = set()
        """The files that were there before the run, or that its lasting steps have written."""
        self._digests: dict[str, str] = {}
        """Of the files that the callbacks count."""
        self._lost: dict[str, str] = {}
        """What has become of those that the resume has not found, and that no step has written since."""

    def start_afresh(self) -> None:
        for each in self.callbacks if self._trainer.is_global_zero else ():
            self._names |= set(
                map(os.path.basename, filesystem_of(each.dirpath).find(each.dirpath, withdirs=True))
            )

    def note(self, path: str) -> None:
        """Hear that the trainer has written a file."""
        self._names.add(os.path.basename(path))
        self._digests.pop(path, None)
        self._lost.pop(path, None)
        if self.writes_later:  # The plugin has one thread, so a task that follows the write ends after it.
            attributes = vars(self._trainer.strategy.checkpoint_io).values()
            writer = next((each for each in attributes if isinstance(each, Executor)), None)
            self._writing[path] = writer.submit(lambda: None) if writer else Future()

    def set_aside(self, path: str) -> None:
        """Rename a file that is about to be written again, since the user may have made it."""
        if self._trainer.is_global_zero and (digest := self._digest(path)):
            aside = f"{path}.replaced-{digest[:8]}"
            filesystem_of(path).mv(path, aside, recursive=True)
            log.warning("%s may not be the best model that the run wrote. It is kept as %s.", path, aside)
        self._trainer.strategy.barrier()

    def record(self) -> Place:
        self._digests = {
            path: self._digests.get(path) or self._digest_if_written(path)
            for path in (_files_of(self.callbacks) if self._trainer.is_global_zero else ())
        }
        folders = {each.state_key: str(each.dirpath) for each in self.callbacks}
        return {"names": sorted(self._names), "digests": dict(self._digests), "folders": folders}

    def resume(self, saved: Place, left_folders: list[str]) -> None:
        """Go back to the saved folder, where this start's lies in one that a logger has left."""
        self._names = set(saved["names"])
        left = tuple(os.path.abspath(folder) + os.sep for folder in left_folders)
        for each in self.callbacks:
            if self._on_rank_zero(os.path.abspath(each.dirpath).startswith(left)):
                each.dirpath = saved["folders"].get(each.state_key, each.dirpath)

    def find_lost(self, saved: Place) -> None:
        """Note the files that went with a host, or that lost steps have deleted or overwritten.

        The callbacks go on counting them, and so choose the same files as in an undisturbed run.
        """
        self._digests = dict(saved["digests"]) if self._trainer.is_global_zero else {}
        found = {path: self._digest(path) for path in self._digests}
        self._lost = {
            path: "is gone" if digest is None else "has been overwritten"
            for path, digest in found.items()
            if digest is None or self._digests[path] not in (digest, _UNKNOWN)
        }

    def is_in_doubt(self, path: str, *, may_overwrite: bool) -> bool:
        """Return whether to write a file again. All ranks must call it."""
        is_unsure = path in self._lost or self._digests.get(path) == _UNKNOWN
        return self._on_rank_zero(is_unsure and (may_overwrite or self._digest(path) is None))

    def require_best(self, why_not_rebuilt: dict[str, str]) -> None:
        """Raise if no later model has beaten a best one that is lost. Call it at the end of training."""
        for each in self.callbacks:
            path = each.best_model_path
            if each.monitor is not None and self._on_rank_zero(path in self._lost):
                why = why_not_rebuilt.get(path, "No checkpoint of the run was made for it.")
                raise CheckpointError(
                    f"Training has ended, but {path} {self._lost.get(path, 'is lost')}. It had the best "
                    f"model, with {each.monitor} {float(each.best_model_score):g}. {why} Put "
                    "that file back and run the same command, or take `monitor` out of ModelCheckpoint to "
                    "end with the last model."
                )

    def warn_of_lost(self) -> None:
        if lost := [f"{path} {self._lost[path]}" for path in _files_of(self.callbacks) if path in self._lost]:
            log.warning("ModelCheckpoint names files that are lost: %s.", ", ".join(lost))

    def overwrite_leftovers(self, patches: ExitStack) -> None:
        """Let a step write its file again, where it would add "-v1" to the name."""

        def file_exists(exists: Any, path: Any, trainer: Any) -> bool:
            if self._on_rank_zero(path in self._lost and path in _files_of(self.callbacks)):
                return True
            return self._on_rank_zero(os.path.basename(path) in self._names) and bool(exists(path, trainer))

        for each in self.callbacks:
            wrap_method(patches, each, "file_exists", file_exists)

    def _digest_if_written(self, path: str) -> str:
        is_written = path not in self._lost and (path not in self._writing or self._writing[path].done())
        return (is_written and self._digest(path)) or _UNKNOWN

    def _digest(self, path: str) -> str | None:
        """Hash both ends of a file, or of each in a folder. `torch.save` puts its checksums at the end."""
        files, digest = filesystem_of(path), hashlib.sha256()
        sizes = {name: each["size"] for name, each in files.find(path, detail=True).items()}
        if not sizes:
            return None
        for name, size in sorted(sizes.items()):
            digest.update(files.cat_file(name, 0, min(size, _SAMPLED_BYTES)))
            digest.update(files.cat_file(name, max(0, size - _SAMPLED_BYTES), size))
        return digest.hexdigest()

    def _on_rank_zero(self, is_true: bool) -> bool:
        is_true = is_true and self._trainer.is_global_zero
        return bool(self._trainer.strategy.reduce_boolean_decision(is_true, all=False))


def _files_of(callbacks: Iterable[Any]) -> list[str]:
    return sorted({path for each in callbacks for path in (*each.best_k_models, each.best_model_path)} - {""})
