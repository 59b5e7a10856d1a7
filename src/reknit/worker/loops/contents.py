"""Inspects and copies what a script's variable holds: plain values, with arrays and tensors among them."""

import copy
import itertools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from reknit.errors import StateError
from reknit.state import values
from reknit.state.objects import as_tensor
from reknit.state.plain import refilled
from reknit.units import MIB

MAPPINGS = dict, OrderedDict, Counter, defaultdict
CONTAINERS = *MAPPINGS, list, tuple, deque, set, frozenset

MOST_KEYS, MOST_ELEMENTS = 1000, 100
"""Of a container that is looked at item by item."""

_SCALARS = {int, float, bool, str, type(None), np.float32, np.float64, np.int64}
_NUMBERS = set(map(np.dtype, ["float32", "float64", "int64", "int32", "uint8"]))
_SURVEYED_ITEMS = 1000
_SURVEYED_SCALARS = 200_000
_SURVEYED_BYTES = 32 * MIB
_DEEPEST = 8


class Survey(NamedTuple):
    fingerprint: int
    is_data: bool
    is_sampled: bool


def survey(
    value: Any, in_state: Container[int], *, is_whole: bool = False, enter: Callable[[Any], Any] | None = None
) -> Survey:
    """Return a number that changes with the contents, and whether all of them could be saved.

    Unless it `is_whole`, it samples what is large, so that a dataset in a variable costs little at each save.
    `enter` returns what to look at in an object that is no data.
    """
    is_data, is_sampled = True, False

    def mark(each: Any, budget: int, depth: int) -> object:
        nonlocal is_data, is_sampled
        if type(each) in (str, bytes):
            return type(each), each  # These keep their hash, so a whole corpus costs nothing.
        if (
            type(each) is np.ndarray
            and each.size <= _SURVEYED_ITEMS
            and each.dtype in _NUMBERS
            and id(each) not in in_state
        ):
            return id(each), each.tobytes()  # A buffer has many, and a checksum takes ten times as long.
        if type(each) not in CONTAINERS and values.is_plain(each):
            return repr(each)
        if id(each) not in in_state and is_tensor(each):
            most = sys.maxsize if is_whole else _SURVEYED_BYTES * budget // _SURVEYED_ITEMS
            if (checksum := _checksum(each, most)) is not None:
                is_sampled |= type(each) is np.ndarray and each.nbytes > most
                return id(each), checksum, getattr(each, "_version", 0) if _is_versioned(each) else 0
        if id(each) in in_state or not _is_plain_container(each) or not depth:
            is_data = False
            inner = enter(each) if enter and depth and id(each) not in in_state else None
            return (id(each), mark(inner, budget, depth - 1)) if inner else id(each)
        items = each.items() if isinstance(each, dict) else each
        most = sys.maxsize if is_whole else _SURVEYED_SCALARS * budget // _SURVEYED_ITEMS
        if budget < len(each) <= most and _is_flat(each):
            return hash(tuple(each)), hash(tuple(each.values())) if isinstance(each, dict) else 0
        stride = 1 if is_whole or len(each) <= budget else len(each) // max(4, budget // 10)
        is_sampled |= len(each) > budget
        if type(each) in (list, tuple):
            sample = each[::stride]
        else:  # These have no index, so the sample comes from their start.
            sample = list(itertools.islice(items, 0, None if is_whole else _SURVEYED_SCALARS, stride))
        return len(each), *(mark(item, max(4, budget // len(sample)), depth - 1) for item in sample)

    return Survey(hash(mark(value, _SURVEYED_ITEMS, _DEEPEST)), is_data, is_sampled)


def is_tensor(value: object) -> bool:
    """Return whether it is an array or a tensor of a kind that a restore can make again."""
    torch = sys.modules.get("torch")
    is_of_torch = bool(torch and type(value) in (torch.Tensor, torch.nn.Parameter))
    return is_of_torch or type(value) is np.ndarray or type(value).__name__ == "EagerTensor"


def is_array_of_objects(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == object


def owns_its_memory(tensor: Any) -> bool:
    if type(tensor) is np.ndarray:
        return tensor.base is None
    if (
        not _is_versioned(tensor)
        or tensor._base is not None
        or isinstance(tensor, sys.modules["torch"].nn.Parameter)
    ):
        return False
    # Besides the tensor, only the storage object that was just asked for refers to the memory.
    return bool(sys.modules["torch"]._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)


def count_items(value: Any, most: int) -> int:
    """Return how many values it holds, or any number above `most`."""
    total, pending = 0, [value]
    while pending and total <= most:
        if type(each := pending.pop()) in CONTAINERS and (total := total + len(each)) <= most:
            pending += () if _is_flat(each) else each.values() if isinstance(each, dict) else each
    return total


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of the containers, with `change` applied to all that is not a plain value."""
    if type(value) in _SCALARS:
        return value
    if not _is_plain_container(value):
        return value if values.is_plain(value) else change(value)
    if _is_flat(value):
        return copy.copy(value)
    if type(value) in MAPPINGS:
        if not all(map(values.is_plain, value)):
            return change(value)
        changed = copy.copy(value)
        for key, each in value.items():
            changed[key] = map_tensors(each, change)
        return changed
    items = [map_tensors(each, change) for each in value]
    return deque(items, value.maxlen) if type(value) is deque else type(value)(items)


def clone(tensor: Any) -> Any:
    return tensor.detach().clone() if hasattr(tensor, "detach") else copy.copy(tensor)


def refill(live: Any, restored: Any) -> bool:
    """Put `restored` into the object `live`, which others may refer to. Return whether that can be done."""
    if live is restored:
        return True
    if hasattr(type(live), "copy_") and hasattr(type(restored), "copy_") and live.shape == restored.shape:
        live.detach().copy_(restored)
        return True
    is_array = isinstance(live, np.ndarray) and type(live) is type(restored)
    if is_array and live.shape == restored.shape and live.flags.writeable:
        live[...] = restored
        return True
    return refilled(live, restored) is live


def refill_tuple(live: Any, restored: Any) -> bool:
    """Refill the items of a tuple that is the same one as in the saved run, such as default arguments."""
    if not (type(live) is tuple is type(restored) and len(live) == len(restored)):
        return False
    pairs = zip(live, restored, strict=True)
    return all(refill(a, b) or refill_tuple(a, b) or (type(a) in _SCALARS and a == b) for a, b in pairs)


def _is_plain_container(value: Any) -> bool:
    if type(value) is defaultdict:
        return values.is_plain(defaultdict(value.default_factory))
    return type(value) in CONTAINERS


def _is_flat(container: Any) -> bool:
    """Return whether it holds only scalars, which is quick to tell even of a long history."""
    is_flat = _SCALARS.issuperset(map(type, container))
    return is_flat and (not isinstance(container, dict) or _SCALARS.issuperset(map(type, container.values())))


def _is_versioned(tensor: Any) -> bool:
    return hasattr(tensor, "is_inference") and not tensor.is_inference()


def _checksum(value: Any, most: int) -> int | None:
    try:
        if not (tensor := as_tensor(value)[1]):
            return None
        if _is_versioned(value):  # Its version shows most changes.
            most //= 8
        if tensor.nbytes > most:
            tensor = as_tensor(value[:: 1 + 8 * tensor.nbytes // most])[1] or tensor
    except StateError:
        return None
    return tensor.checksum() if tensor.nbytes else 0
