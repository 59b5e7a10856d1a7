"""Reads and sets the counters of Lightning's loops."""

from collections.abc import Iterator
from typing import Any

from reknit.lightning.library import Library
from reknit.worker.loops.passes import Place

_STAGES = "ready", "started", "processed", "completed"


class LoopCounters:
    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self._loops = dict(_loops_in(trainer.fit_loop, "fit", library.module("loops.loop")._Loop))
        kind = library.module("loops.progress")._BaseProgress
        self._trackers = {
            f"{path}.{name}": each
            for path, loop in self._loops.items()
            for name, each in vars(loop).items()
            if isinstance(each, kind)
        }

    def record(self) -> Place:
        epoch_loop = self._trainer.fit_loop.epoch_loop
        return {
            "trackers": {name: _as_dict(each) for name, each in self._trackers.items()},
            "logged_step": epoch_loop._batches_that_stepped,
            "has_validated": epoch_loop.val_loop._has_run,
            "validation_batches": dict(epoch_loop.val_loop._seen_batches_per_dataloader),
            "should_stop": bool(self._trainer.should_stop),
        }

    def put(self, record: Place) -> None:
        epoch_loop = self._trainer.fit_loop.epoch_loop
        for name, each in self._trackers.items():
            each.load_state_dict(record["trackers"][name])
        epoch_loop._batches_that_stepped = record["logged_step"]
        epoch_loop.val_loop._has_run = record["has_validated"]
        epoch_loop.val_loop._seen_batches_per_dataloader.update(record["validation_batches"])
        self._trainer.should_stop = record["should_stop"]

    def set_batches_done(self, count: int) -> None:
        """Say how many batches of this epoch are behind."""
        vars(self._trainer.fit_loop.epoch_loop.batch_progress.current).update(dict.fromkeys(_STAGES, count))

    def forget_restart(self) -> None:
        """Have the loops go on as if undisturbed, where `ckpt_path` has set them to guess their place."""
        for loop in self._loops.values():
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):  # Since 2.5 there are further flags.
                loop.on_iteration_done()


def _loops_in(loop: Any, path: str, kind: type) -> Iterator[tuple[str, Any]]:
    yield path, loop
    for name, each in vars(loop).items():
        if isinstance(each, kind):
            yield from _loops_in(each, f"{path}.{name}", kind)


def _as_dict(tracker: Any) -> Place:
    """Return the tracker's `state_dict` without its deep copies, which every snapshot would pay for."""
    return {name: each if isinstance(each, int) else _as_dict(each) for name, each in vars(tracker).items()}
