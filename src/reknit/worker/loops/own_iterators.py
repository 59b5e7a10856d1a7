"""Tells when an iterator of the script's own class comes back by its attributes, beside `run.batches`."""

from typing import Any

from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.members import attributes_of, is_own
from reknit.worker.loops.script_functions import called_from, functions_in


def iterators_in(owner: object) -> dict[str, Any]:
    return {name: each for name, each in attributes_of(owner).items() if hasattr(type(each), "__next__")}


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
