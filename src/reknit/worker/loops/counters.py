"""Finds the whole numbers in the state, with which a script or its stream may count its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from reknit.worker.loops.containers import has_items
from reknit.worker.loops.objects import attributes_of, is_own

_DEEPEST = 3

Count = tuple[dict[Any, Any], Any, int]
"""A dict, a key in it, and a value for that."""


def counters_in(value: Any, depth: int = _DEEPEST) -> Iterator[int]:
    """Yield the whole numbers in the state from which a script may work out its place."""
    if type(value) is int:
        yield value
    elif depth and isinstance(value, dict) and has_items(value):
        for each in value.values():
            yield from counters_in(each, depth - 1)
    elif depth and is_own(type(value)):
        yield from counters_in(attributes_of(value), depth)


@contextmanager
def keeping_counters(state: Any) -> Iterator[Callable[[], list[Count]]]:
    """Undo what a stream adds to the state's plain counters while reknit skips batches or reads ahead.

    It yields a function that returns the counters which have changed so far.
    """
    before = list(_plain_counters_in(state, _DEEPEST))
    yield lambda: [(owner, key, owner[key]) for owner, key, count in before if owner.get(key, count) != count]
    set_counters(before)


def set_counters(counts: list[Count]) -> None:
    for owner, key, count in counts:
        owner[key] = count


def _plain_counters_in(value: Any, depth: int) -> Iterator[Count]:
    if depth and isinstance(value, dict) and has_items(value):
        for key, each in value.items():
            yield from [(value, key, each)] if type(each) is int else _plain_counters_in(each, depth - 1)
