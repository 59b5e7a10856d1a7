"""The records of a script's variables, and how to find the value that one is of."""

import functools
from collections.abc import Callable
from typing import Any

from reknit.worker.loops import contents
from reknit.worker.loops.leaves import Path
from reknit.worker.loops.members import ABSENT, Step, member
from reknit.worker.loops.scopes import Scope

Record = dict[str, Any]
Records = dict[str, Record]
"""The variables and the parts of them that have changed, by scope and name."""


def resolve(
    scope: Scope, variable: str, steps: tuple[Step, ...]
) -> tuple[object, Any, Callable[[Any], object]]:
    """Return a leaf's key, its value, and a function that assigns it. The key is None if it has no owner."""
    key: object = scope.name, variable
    live = scope.read().get(variable, ABSENT)
    assign: Callable[[Any], object] = functools.partial(scope.assign, variable)
    for step in steps:
        if live is ABSENT or live is None:
            return None, ABSENT, assign
        key, (live, assign) = (id(live), step), member(live, *step)
    return key, live, assign


def find(path: Path, scopes: dict[str, Scope]) -> Any:
    return resolve(scopes[path[0]], *path[1:])[1] if path[0] in scopes else ABSENT


def length_of(value: Any) -> int | None:
    return len(value) if type(value) in contents.CONTAINERS and not isinstance(value, dict) else None
