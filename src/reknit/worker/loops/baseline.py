"""What a script's variables were before its loops, against which a record tells what has changed."""

import weakref
from collections import deque
from typing import Any

from reknit.state.outlines import is_table
from reknit.worker.loops import contents
from reknit.worker.loops.hooks import Hooks
from reknit.worker.loops.leaves import Leaf, Path
from reknit.worker.loops.objects import is_part_of_a_loader
from reknit.worker.loops.older import Older
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.shared_data import tensors_in
from reknit.worker.loops.tf_members import is_tracked
from reknit.worker.loops.variable_records import find


class Baseline:
    def __init__(self, objects: dict[str, Any]) -> None:
        self.leaves: dict[object, tuple[int, int | None]] = {}
        """The identity and the fingerprint of each."""
        self.older = Older(objects)
        self._tensors: dict[object, dict[Any, weakref.ref[Any]]] = {}
        """Those that each container had."""
        self._paths: dict[int, Path] = {}
        """Where each list or tensor was found, since the loop may give it a second name."""
        self._loaders: set[object] = set()

    def forget(self) -> None:
        """The older objects keep their names, since a resumed script may have moved them by the next loop."""
        for each in self.leaves, self._tensors, self._paths:
            each.clear()

    def tensors_in_place(self, leaf: Leaf) -> list[Any]:
        """Return the keys at which a container still has the same tensors."""
        first = self._tensors.get(leaf.key, {})
        return (
            [at for at, each in tensors_in(leaf.value) if at in first and first[at]() is each]
            if first
            else []
        )

    def has_changed(self, leaf: Leaf) -> bool:
        if leaf.kind == "alias":
            return not self.is_as_entered(leaf)
        is_replaced = has_an_identity(leaf) and leaf.kind == "object" and not self.is_as_entered(leaf)
        return is_replaced or self.leaves.get(leaf.key, (None, None))[1] != leaf.fingerprint

    def is_as_entered(self, leaf: Leaf) -> bool:
        """A new object may get the identity of one that the loop has dropped."""
        is_same = self.leaves.get(leaf.key, (None,))[0] == id(leaf.value)
        return is_same and (not has_an_identity(leaf) or bool(self.older.name_of(leaf.value)))

    def note(self, leaf: Leaf, fingerprint: int | None) -> None:
        """Without a `fingerprint`, the leaf counts as changed from the start."""
        self.leaves.setdefault(leaf.key, (id(leaf.value), fingerprint))
        if has_an_identity(leaf):
            self.older.note(leaf.value, leaf.path)
        elif type(leaf.value) in (list, dict, set, deque) or contents.is_tensor(leaf.value):
            self._paths.setdefault(id(leaf.value), leaf.path)
        if leaf.kind == "data" and (
            tensors := {at: weakref.ref(each) for at, each in tensors_in(leaf.value)}
        ):
            self._tensors.setdefault(leaf.key, tensors)
        if is_part_of_a_loader(leaf.value):
            self._loaders |= {leaf.key, id(leaf.value)}

    def is_of_a_loader(self, leaf: Leaf) -> bool:
        """Return whether it is a loader's part, or an object that one holds, such as a transform."""
        owner = leaf.key[0] if isinstance(leaf.key, tuple) and leaf.kind == "object" else None
        return leaf.key in self._loaders or owner in self._loaders

    def same_as(self, leaf: Leaf, scopes: list[Scope]) -> Path | None:
        """Return where the script has had this very object since before the loops, if anywhere else."""
        path = self._paths.get(id(leaf.value), leaf.path)
        is_same = path != leaf.path and find(path, {each.name: each for each in scopes}) is leaf.value
        return path if is_same else None


def has_an_identity(leaf: Leaf) -> bool:
    """Return whether a restore must find this very object again. Data and containers are filled instead."""
    value = leaf.value
    is_filled = type(value) in contents.CONTAINERS or type(value) is Hooks or is_tracked(value)
    is_data = (
        leaf.kind == "data" or contents.is_tensor(value) or is_table(value) or type(value) is Placeholder
    )
    return not (is_filled or is_data)
