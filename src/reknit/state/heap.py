"""Finds the objects that wrap or drive a state without being part of it."""

import gc
import itertools
import sys
from collections.abc import Callable, Container
from types import FunctionType, ModuleType
from typing import Any

_WIDEST = 1000


def instances_of(module: str, name: str) -> list[Any]:
    """Return every live instance of a class, if its module is loaded. That takes tens of milliseconds."""
    kind = getattr(sys.modules.get(module), name, None)
    kinds = [kind] if kind else []
    for each in kinds:
        kinds += each.__subclasses__()
    # Every instance refers to its class, and this search is several times faster than one in Python.
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []


def objects_of_types(kinds: Container[type]) -> list[Any]:
    """Return the live objects of built-in types, which do not refer to their class."""
    # No bytecode runs while all are listed, or another thread would fail on a tuple that it is building.
    found: list[Any] = []
    listing = map(found.extend, itertools.starmap(gc.get_objects, [()]))
    choosing = itertools.compress(found, map(kinds.__contains__, map(type, found)))
    return list(itertools.chain(listing, choosing, itertools.starmap(found.clear, [()])))[1:-1]


def refers_to(outer: object, is_wanted: Callable[[object], bool], depth: int) -> bool:
    """Return whether a wanted object is at most `depth` references from `outer`, through iterators."""
    parts = gc.get_referents(outer)
    if any(map(is_wanted, parts)):
        return True
    passable = (part for part in parts if type(part) is tuple or hasattr(type(part), "__next__"))
    return depth > 1 and any(refers_to(part, is_wanted, depth - 1) for part in passable)


def objects_held_by(iterator: object, depth: int = 6) -> list[Any]:
    """Return an iterator and what it holds, apart from what lies in code and in large collections."""
    found, level = {id(iterator): iterator}, [iterator]
    for _ in range(depth):
        passable = (each for each in level if not isinstance(each, type | ModuleType | FunctionType))
        parts = (gc.get_referents(each) for each in passable)
        level = [each for some in parts if len(some) <= _WIDEST for each in some if id(each) not in found]
        found.update((id(each), each) for each in level)
    return list(found.values())
