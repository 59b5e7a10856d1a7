"""Keeps a list or a tensor one object if the script has it in two places, as after `rows.append(row)`.

Each place is saved with a copy of its own, and a restore then joins the copies again.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from reknit.state.objects import as_tensor
from reknit.worker.loops import contents
from reknit.worker.loops.leaves import Leaf, Path

_MUTABLE = *contents.MAPPINGS, list, deque, set
_DEEPEST, _WIDEST = 3, 200


def shared_places(leaves: list[Leaf], saved: list[Leaf]) -> Iterator[tuple[Path, Path]]:
    """Yield each place in the `saved` leaves that holds what another place does, and the path of that one."""
    homes = {
        id(each.value): each.path
        for each in reversed(leaves)
        if each.kind == "data" and _is_mutable(each.value)
    }
    data = (each for each in saved if each.kind == "data")
    # A tuple comes first, since its items cannot be assigned.
    for leaf in sorted(data, key=lambda each: type(each.value) is not tuple):
        for steps, part in _parts_of(leaf.value, leaf.steps, _DEEPEST):
            path = leaf.scope.name, leaf.variable, steps
            if _is_mutable(part) and homes.setdefault(id(part), path) != path:
                yield path, homes[id(part)]


def tensors_in(container: Any, depth: int = 2) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield the tensors in a list or a dict with their keys. An optimizer or a view may share them."""
    if (
        depth
        and type(container) in (*contents.MAPPINGS, list, tuple)
        and len(container) <= contents.MOST_KEYS
    ):
        for key, each in container.items() if isinstance(container, dict) else enumerate(container):
            if type(key) in (int, str) and contents.is_tensor(each):
                yield (key,), each
            elif type(key) in (int, str):
                yield from (((key, *keys), one) for keys, one in tensors_in(each, depth - 1))


def with_live_tensors(restored: Any, live: Any, places: list[tuple[Any, ...]]) -> Any:
    """Return `restored` with the tensors that `live` has at these places, filled with the restored values."""
    lives = dict(tensors_in(live))
    found = (pair for pair in tensors_in(restored) if pair[0] in places and pair[0] in lives)
    filled = {id(each): lives[keys] for keys, each in found if contents.refill(lives[keys], each)}
    return contents.map_tensors(restored, lambda each: filled.get(id(each), each)) if filled else restored


def are_copies(first: Any, second: Any) -> bool:
    """Return whether both have come back, since a restore may leave out a variable."""
    return type(first) is type(second) and _is_mutable(first) and _text_of(first) == _text_of(second)


def _parts_of(value: Any, steps: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    """Of a long history, only the latest items can still have another name."""
    yield steps, value
    if depth and type(value) in (*contents.MAPPINGS, list, deque, tuple):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in itertools.islice(reversed(keys), _WIDEST if depth == _DEEPEST else _WIDEST // 10):
            if type(key) in (int, str) and (_is_mutable(part := value[key]) or type(part) is tuple):
                yield from _parts_of(part, (*steps, ("item", key)), depth - 1)


def _is_mutable(value: Any) -> bool:
    return type(value) in _MUTABLE or contents.is_tensor(value)


def _text_of(value: Any) -> str:
    def describe(each: Any) -> object:
        tensor = as_tensor(each)[1]
        return tensor and (tensor.shape, tensor.nbytes and tensor.checksum())

    return repr(contents.map_tensors(value, describe))
