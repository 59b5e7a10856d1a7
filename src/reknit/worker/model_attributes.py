"""Saves the NumPy and Python attributes that training has changed in models, for `Checkpoints`.

A `Run` saves them with its loop's variables. What stays as it was made is not saved, so that edits count.
"""

import copy
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from reknit.checkpoint.format.manifest import digest
from reknit.checkpoint.restore.selection import Selection
from reknit.errors import StateError
from reknit.state import values
from reknit.state.inventory import RUN_PARTS, Inventory
from reknit.state.objects import Tree
from reknit.state.tensor import ArrayTensor
from reknit.worker.loops import contents
from reknit.worker.loops.members import attributes_of, is_tf_module, member, members_of, untracked

ATTRIBUTES = f"{RUN_PARTS}/attributes"
_WRAPPED = "module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"

log = logging.getLogger("reknit")


class _Attribute(NamedTuple):
    value: Any
    hash: str


class _FirstSight(NamedTuple):
    attributes: dict[str, _Attribute]
    copies: dict[str, Any]
    is_untrained: bool
    """A restore saw them. By a save, training may have changed any."""


_first_sights: WeakKeyDictionary[Any, _FirstSight] = WeakKeyDictionary()


def note_untrained(state: object) -> None:
    """Look at the models of a new run. An inventory would do more than look, such as build an optimizer."""
    pending, seen = [state], set()
    for each in pending:
        if isinstance(each, Mapping | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            pending += each.values() if isinstance(each, Mapping) else each
    for _, module, attributes in _modules({str(id(each)): each for each in pending if _is_module(each)}):
        _first_sight(module, attributes, is_untrained=True)


def add_for_saving(inventory: Inventory) -> None:
    changed, unsure, has_any = {}, {}, False
    for path, module, attributes in _modules(inventory.objects):
        first, has_any = _first_sight(module, attributes, is_untrained=False), has_any or bool(attributes)
        for key, now in attributes.items():
            before = first.attributes.get(key)
            if not before or before.hash != now.hash:
                changed[path + key] = now.value, bool(before and before.value is now.value)
            elif not first.is_untrained:
                unsure[path + key] = now.hash
    if has_any:
        inventory.put(ATTRIBUTES, Tree(lambda: {"changed": changed, "unsure": unsure}, lambda saved: None))


def add_for_restoring(inventory: Inventory, selection: Selection) -> None:
    modules = [
        (path, module, attributes, _first_sight(module, attributes, is_untrained=True))
        for path, module, attributes in _modules(inventory.objects)
    ]

    def put(saved: dict[str, dict[str, Any]]) -> None:
        changed, unsure = (
            {selection.renamed(name): each for name, each in saved[part].items()}
            for part in ("changed", "unsure")
        )
        differing = []
        for path, module, attributes, first in modules:
            own = {name.removeprefix(path) for name in changed if name.startswith(path)}
            for key in sorted(attributes.keys() | own):
                name, before, now = path + key, first.attributes.get(key), attributes.get(key)
                if "." in key or not selection.wants(name):
                    continue
                if name in changed:
                    _assign(module, key, *changed[name])
                elif before and now and before.hash != now.hash and key in first.copies:
                    _assign(module, key, copy.deepcopy(first.copies[key]), before.value is now.value)
                elif now and unsure.get(name, now.hash) != now.hash:
                    differing.append(name)
        if differing:
            log.warning(
                "These differ from the checkpoint, and keep their values: %s. If training changes them, "
                "call `restore` before training even in a new run, so that it can be told from an edit.",
                ", ".join(differing[:10]),
            )

    inventory.put(ATTRIBUTES, Tree(dict, put))


def _assign(module: Any, key: str, value: Any, is_in_place: bool) -> None:
    live, assign = member(module, "attribute", key)
    if not (is_in_place and contents.refill(live, value)):
        assign(value)


def _first_sight(module: Any, attributes: dict[str, _Attribute], *, is_untrained: bool) -> _FirstSight:
    if module not in _first_sights:
        small = (key for key, each in attributes.items() if not contents.survey(each.value, ()).is_sampled)
        copies = {key: copy.deepcopy(attributes[key].value) for key in small}
        _first_sights[module] = _FirstSight(attributes, copies, is_untrained)
    return _first_sights[module]


def _modules(objects: dict[str, Any]) -> Iterator[tuple[str, Any, dict[str, _Attribute]]]:
    """Yield each module of each model, with the start of its attributes' names."""
    pending, seen = [(f"{name}/", each) for name, each in objects.items() if _is_module(each)], set()
    for path, module in pending:
        if id(module) in seen:
            continue
        seen.add(id(module))
        # A number or a flag may say what is in a cached tensor, which no checkpoint has.
        has_cache = any(_is_unsaved_tensor(each) for each in attributes_of(module).values())
        attributes = {}
        for (_, key), each in members_of(module, ()).items():
            if _is_module(each):
                pending.append((path if key in _WRAPPED else f"{path}{key}.", each))
            elif not (str(key).startswith("_") or (has_cache and isinstance(each, int))):
                with suppress(StateError):
                    attributes[key] = _Attribute(value := untracked(each), _hash_of(value))
        yield path, module, attributes


def _is_module(value: Any) -> bool:
    return is_tf_module(value) or isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_unsaved_tensor(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return any(contents.is_tensor(each) and type(each) is not np.ndarray for each in items[:2])


def _hash_of(value: Any) -> str:
    """Raise `StateError` unless it has only plain values and arrays."""

    def describe(path: str, each: Any) -> object:
        return (each.shape, ArrayTensor(each).checksum()) if type(each) is np.ndarray else None

    return digest(msgspec.json.encode(values.encode(value, describe)))
