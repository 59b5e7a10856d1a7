"""Undoes what code that runs a second time, after a restore, does to the state."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from reknit.checkpoint.manager import CheckpointManager
from reknit.checkpoint.restore.selection import Selection, is_under
from reknit.state.inventory import RUN_PARTS, Inventory, State, is_runs_own
from reknit.state.tensor import Tensor
from reknit.state.values import Json
from reknit.worker.boundaries import Boundaries
from reknit.worker.snapshot_memory import SnapshotMemory
from reknit.worker.telemetry.timer import StepTimer

Dumps = dict[str, tuple[Json, dict[str, Tensor]]]


class UndoPoint(Protocol):
    def __call__(self, spared: Collection[str] = (), report: Callable[[list[str]], object] = ...) -> None:
        """Undo the changes to all items but those. `report` hears of what had some, in words."""


class Undo:
    """Takes the state back to the checkpoint or the snapshot that the run has resumed from."""

    def __init__(
        self,
        manager: CheckpointManager,
        state: State,
        selection: Selection,
        memory: SnapshotMemory,
        timer: StepTimer,
        boundaries: Boundaries,
    ) -> None:
        self._manager, self._selection, self._memory = manager, selection, memory
        self._timer, self._boundaries = timer, boundaries
        self._inventory = functools.partial(manager.inventory_of, state)

    def restore(self, spared: Collection[str] = ()) -> None:
        """Load all of it again, except the items with these names."""
        selection = Selection(skip=spared, broadcast=self._selection.broadcast)
        with self._timer.using(self._manager.store, "restoring"):
            if not self._memory.restore_again(selection):
                self._manager.restore(self._inventory, "latest", selection)

    def point(self) -> UndoPoint:
        """Remember the values, and only the checksums of the tensors, which a restore can bring back."""
        values, checksums = _marks_of(self._inventory())

        def undo(
            spared: Collection[str] = (), report: Callable[[list[str]], object] = lambda keys: None
        ) -> None:
            changed: list[str] = []

            def needs_restore() -> bool:
                new_values, new_checksums = _marks_of(self._inventory())
                tensors = _differing(new_checksums, checksums, spared)
                changed.extend(tensors + _differing(new_values, values, spared))
                return bool(tensors)

            if self._boundaries.is_any("resume its loop", needs_restore):
                self.restore(spared)
            now = _dumps_of(inventory := self._inventory())
            kept = (now.keys() & values).difference(spared)
            _put_back(inventory, {name: (values[name], now[name][1]) for name in kept})
            keys = sorted({repr(name.partition("/")[0]) for name in changed if not is_runs_own(name)})
            if keys := keys + ["the layers' flags"] * (f"{RUN_PARTS}/flags" in changed):
                report(keys)

        return undo


def values_as_now(state: State) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the state has its present values again. Tensors are left as they are."""
    then = _dumps_of(Inventory(state))

    @contextmanager
    def rewound() -> Iterator[None]:
        now = _dumps_of(inventory := Inventory(state))
        _put_back(inventory, then)
        try:
            yield
        finally:
            _put_back(Inventory(state), now)

    return rewound


def _marks_of(inventory: Inventory) -> tuple[dict[str, Json], dict[str, int]]:
    """Return a state's values, and the checksums of its tensors."""
    values, checksums = {}, {name: tensor.checksum() for name, tensor in inventory.tensors.items()}
    for name, (value, tensors) in _dumps_of(inventory).items():
        values[name] = value
        checksums |= {f"{name}/{path}": tensor.checksum() for path, tensor in tensors.items()}
    return values, checksums


def _differing(now: Mapping[str, object], then: Mapping[str, object], spared: Collection[str]) -> list[str]:
    names = (name for name in now.keys() | then.keys() if now.get(name) != then.get(name))
    return [name for name in names if not any(is_under(name, each) for each in spared)]


def _dumps_of(inventory: Inventory) -> Dumps:
    """Return a state's values with their tensors, which are not copied."""
    return {name: holder.dump() for name, holder in inventory.holders.items()}


def _put_back(inventory: Inventory, dumps: Dumps) -> None:
    for name, holder in inventory.holders.items():
        if name in dumps and holder.dump()[0] != dumps[name][0]:
            saved, tensors = dumps[name]
            load = holder.load([saved] if holder.takes_all_ranks else saved, lambda path: True)
            for path, target in load.tensors.items():
                target.write(target.box, tensors[path].contiguous(target.box))
            load.apply()
