"""Gives a module the buffers that training had registered, as continual learning does after each task."""

import functools
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from reknit.state.inventory import RUN_PARTS, Inventory
from reknit.state.plain import Plain

_ADDED = f"{RUN_PARTS}/added_buffers/"
_first_names: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
"""The names of each module's buffers when it was first part of a run's state."""


def mark_added_buffers(inventory: Inventory, owners: dict[str, Any]) -> None:
    """Mark them by name, so that a restore can tell them from an edit. `owners` has modules by prefix."""
    for prefix, module in owners.items():
        first = _first_names.setdefault(module, set(module._buffers))
        for name in sorted(module._buffers.keys() - first - module._non_persistent_buffers_set):
            if f"{name.removesuffix('_mask')}_orig" not in module._parameters:  # Pruning has its own way.
                inventory.put(_ADDED + prefix + name, Plain(None, lambda restored: None))
    inventory.reshapers.append(functools.partial(_register, owners))


def _register(owners: dict[str, Any], saved: Iterable[str], wanted: object, undo: ExitStack) -> bool:
    has_changed = False
    for path in (each.removeprefix(_ADDED) for each in saved if each.startswith(_ADDED)):
        prefix = path[: max(path.rfind("."), path.rfind("/")) + 1]
        module, name = owners.get(prefix), path.removeprefix(prefix)
        if module is not None and not hasattr(module, name):
            module.register_buffer(name, None)  # The restore gives it its shape.
            undo.callback(module._buffers.pop, name)
            has_changed = True
    return has_changed
