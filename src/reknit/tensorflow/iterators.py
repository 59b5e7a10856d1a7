"""Reads what Python's plain iterators will yield, without moving them, and makes such iterators again."""

import ast
import copy
import gc
import itertools
import operator
from collections.abc import Iterator
from typing import Any, cast

from reknit.state import values

_MOST_ITEMS = 2**16  # Each snapshot copies them.
_OF_SEQUENCES = {type(each) for each in (*map(iter, ([], (), range(0), "", "é")), reversed([]), reversed(()))}
_MAKERS: dict[str, Any] = {"iter": iter, "cycle": itertools.cycle, "count": lambda of: itertools.count(*of)}


def remainder_of(iterator: Any) -> tuple[str, list[Any]] | None:
    """Return the arguments for `iterator_over`, or None if the iterator does not show its place."""
    kind, items = "iter", _items_left(iterator)
    if type(iterator) is itertools.cycle:
        kind, items = "cycle", _next_round(iterator)
    elif type(iterator) is itertools.count:
        try:
            kind, items = "count", list(ast.literal_eval(f"[{repr(iterator)[len('count(') : -1]}]"))
        except (ValueError, SyntaxError):  # It counts in another type than Python's own numbers.
            return None
    return (kind, items) if items is not None and values.is_plain(items) else None


def list_under(iterator: Any) -> list[Any] | None:
    """Return the list that it reads, whose later changes it would see."""
    return next(iter(gc.get_referents(iterator)), None) if type(iterator) is type(iter([])) else None


def iterator_over(kind: str, items: list[Any], source: list[Any] | None) -> Iterator[Any]:
    """Return one that yields the items. With a `source`, they are the last ones of that list."""
    made: Any = _MAKERS[kind](items if source is None else source)
    if source is not None:
        made.__setstate__(len(source) - len(items))
    return cast(Iterator[Any], made)


def _items_left(iterator: Any) -> list[Any] | None:
    is_short = type(iterator) in _OF_SEQUENCES and operator.length_hint(iterator) <= _MOST_ITEMS
    return list(copy.copy(iterator)) if is_short else None


def _next_round(cycle: Any) -> list[Any] | None:
    *source, seen = (each for each in gc.get_referents(cycle) if not isinstance(each, type))
    if len(seen) > _MOST_ITEMS:
        return None
    if not source:  # It has let go of its source, so a whole round leaves it where it was.
        return list(itertools.islice(cycle, len(seen)))
    rest = _items_left(source[0])
    return None if rest is None else rest + seen
