"""The records of a script's variables, and how to find the value that one is of."""

import functools
from collections.abc import Callable
from typing import Any

from reknit.worker.loops import contents
from reknit.worker.loops.access import member
from reknit.worker.loops.leaves import Path, key_of
from reknit.worker.loops.objects import ABSENT, Step
from reknit.worker.loops.scopes import Scope

Record = dict[str, Any]
Records = dict[str, Record]
"""The variables and the parts of them that have changed, by scope and name."""

REMOVAL: Record = {
    "kind": "removal",
    "same_as": None,
    "older": None,
    "is_needed": False,
    "is_as_entered": True,
    "type": "",
}
SHARING: Record = REMOVAL | {"kind": "sharing"}


def is_whole(record: Record) -> bool:
    """Return whether a record says what its leaf was."""
    is_referred_to = (record["same_as"] or record["older"]) and record["kind"] in (
        "alias",
        "object",
        "sharing",
    )
    return "content" in record or record["kind"] == "removal" or bool(is_referred_to)


def completed(earlier: Records, latest: Records) -> Records:
    """Return the `earlier` records, with the `latest` in place of those that were too large to copy."""
    return {name: each if is_whole(each) else latest.get(name, each) for name, each in earlier.items()}


def without_gaps(records: Records) -> Records:
    """Leave out the containers whose items the code between two loops has to make again, as with loaders."""
    return {name: each for name, each in records.items() if not each.get("has_gaps")}


def resolve(
    scope: Scope, variable: str, steps: tuple[Step, ...]
) -> tuple[object, Any, Callable[[Any], object]]:
    """Return a leaf's key, its value, and a function that assigns it. The key is None if it has no owner."""
    key: object = scope.name, variable
    if starts := [at for at, (how, _) in enumerate(steps) if how == "global"]:  # It needs no owner.
        live: Any = scope
        steps = steps[starts[-1] :]
    else:
        live = scope.read().get(variable, ABSENT)
    assign: Callable[[Any], object] = functools.partial(scope.assign, variable)
    for step in steps:
        if live is ABSENT or live is None:
            return None, ABSENT, assign
        key, (live, assign) = key_of(live, step), member(live, *step)
    return key, live, assign


def find(path: Path, scopes: dict[str, Scope]) -> Any:
    return resolve(scopes[path[0]], *path[1:])[1] if path[0] in scopes else ABSENT


def length_of(value: Any) -> int | None:
    return len(value) if type(value) in contents.CONTAINERS and not isinstance(value, dict) else None
