"""Keeps the trainings of one script apart, such as the folds of a cross-validation."""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from reknit.checkpoint.format import keys
from reknit.checkpoint.manager import CheckpointManager
from reknit.errors import ConfigError, StorageError
from reknit.storage import RetryingStore, Store


@dataclass
class _LastRun:
    trained: "weakref.WeakValueDictionary[int, Any]"
    totals: dict[str, int] = field(default_factory=dict)


_last_runs: dict[str, _LastRun] = {}
_left_early: list[tuple[RetryingStore, keys.Commit]] = []


class LaterRun:
    def __init__(self, location: str, objects: Iterable[Any], *, is_first: bool) -> None:
        """`is_first` says that this process has left no run in that directory."""
        trained = [each for each in objects if any(hasattr(each, name) for name in ("weights", "zero_grad"))]
        last = None if is_first else _last_runs.get(location)
        is_new = last and any(last.trained.get(id(each)) is not each for each in trained)
        self._location, self._done = location, last.totals if last and is_new else {}
        self._own = _last_runs[location] = _LastRun(weakref.WeakValueDictionary({id(x): x for x in trained}))

    def check_loop(self, kind: str, total: int) -> None:
        """A higher total is a script that trains longer with new objects."""
        if total <= self._done.get(kind, -1) and not self._own.totals.get(kind):
            raise ConfigError(
                f"An earlier `Run` of this script has trained in {self._location} for as many {kind}, and "
                "this one has restored that into new objects. Give each training, such as each fold, "
                'a directory of its own, as in Run(state, directory=f"runs/fold{fold}").'
            )
        self._own.totals[kind] = total


def note_left_early(manager: CheckpointManager) -> None:
    """Remember a run that `break` has ended. The same command would go on with it, as after a time limit."""
    if manager.group.is_chief:
        with suppress(StorageError), manager.store.fail_fast():
            _left_early[:] = [(manager.store, each) for each in manager.repository.commits()[-1:]]


def end_earlier_run(location: str) -> None:
    """Record that such a run is over, now that the script goes on to another directory."""
    while _left_early:
        store, commit = _left_early.pop()
        if store.location != location:
            with suppress(StorageError), store.fail_fast():
                if store.exists(commit.key):  # The script may have deleted the directory since.
                    store.put(commit.key + keys.FOLLOWED, b"")


def is_followed(store: Store, commit: keys.Commit) -> bool:
    return store.exists(commit.key + keys.FOLLOWED)
