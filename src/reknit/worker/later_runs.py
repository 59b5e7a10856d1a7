"""Refuses a second training, such as another fold, that would take the first one's checkpoint for its own."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from reknit.errors import ConfigError


@dataclass
class _LastRun:
    trained: "weakref.WeakValueDictionary[int, Any]"
    totals: set[tuple[str, int]] = field(default_factory=set)


_last_runs: dict[str, _LastRun] = {}


class LaterRun:
    def __init__(self, location: str, objects: Iterable[Any], *, is_first: bool) -> None:
        """`is_first` says that this process has left no run in that directory."""
        trained = [each for each in objects if any(hasattr(each, name) for name in ("weights", "zero_grad"))]
        last = None if is_first else _last_runs.get(location)
        is_new = last and any(last.trained.get(id(each)) is not each for each in trained)
        self._location, self._done = location, last.totals if last and is_new else set()
        self._own = _last_runs[location] = _LastRun(weakref.WeakValueDictionary({id(x): x for x in trained}))

    def check_loop(self, kind: str, total: int) -> None:
        """A higher total is a script that trains longer with new objects."""
        if (kind, total) in self._done:
            raise ConfigError(
                f"An earlier `Run` of this script has trained in {self._location} for {total} {kind}, and "
                "this one has restored that into new objects. Give each training, such as each fold, "
                'a directory of its own, as in Run(state, directory=f"runs/fold{fold}").'
            )
        self._own.totals.add((kind, total))
