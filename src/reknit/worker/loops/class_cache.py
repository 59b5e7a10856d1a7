"""Remembers what was found out about a class, without keeping the class alive."""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A class holds its module's globals, and Python would then clear those before it runs finalizers."""
    results: weakref.WeakKeyDictionary[type, T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def look_up(kind: type) -> T:
        try:
            return results[kind]
        except KeyError:
            return results.setdefault(kind, function(kind))

    return look_up
