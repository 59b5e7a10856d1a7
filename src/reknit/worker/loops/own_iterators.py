"""Tells when an iterator of the script's own class comes back by its attributes, beside `run.batches`."""

from types import FrameType, GeneratorType
from typing import Any

from reknit.state.heap import objects_held_by
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.objects import attributes_of, is_own
from reknit.worker.loops.script_functions import all_names_of, called_from, functions_in, functions_of


def iterators_in(owner: object) -> dict[str, Any]:
    return {name: each for name, each in attributes_of(owner).items() if hasattr(type(each), "__next__")}


def names_used_by(iterator: object, frame: FrameType) -> set[str]:
    """Return the variables that the script's code in an iterator may read or assign."""
    parts = objects_held_by(iterator)
    codes = {each.gi_code for each in parts if type(each) is GeneratorType}
    codes.update(functions_in([*parts, *map(type, parts)]))
    names = set[str]().union(*map(all_names_of, codes))
    return names.union(*map(all_names_of, called_from(names, functions_of(frame))))


def comes_back(iterator: Any, loader: Any, *, is_as_entered: bool) -> bool:
    """Return whether it needs no record of its own. `loader` is that of the latest pass."""
    if is_as_entered and is_own(type(iterator)) and not iterators_in(iterator):
        return True
    if not is_own(type(loader)):
        return False
    starting = called_from(["__iter__"], frozenset(functions_in([type(loader)])))
    made = set[str]().union(*map(assigned_attributes, starting))
    inner = iterators_in(loader)
    # A replay of the pass makes those again, and takes them to their place.
    return inner.keys() <= made and any(each is iterator for each in [loader, *inner.values()])
