"""Finds the attributes of a script's dataset or sampler that the loop may change, apart from caches."""

import functools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from reknit.worker.loops import contents
from reknit.worker.loops.class_cache import cached_by_class
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.mutations import IN_PLACE
from reknit.worker.loops.objects import attributes_of, is_own
from reknit.worker.loops.pass_data import changed_in_a_pass
from reknit.worker.loops.script_functions import Functions, called_from, functions_in, names_in
from reknit.worker.loops.script_loops import lines_of

_READING = "__getitem__", "__getitems__"
_LOADING = *_READING, "__iter__", "__len__"


def attributes_to_watch(part: Any, codes: Functions, *, is_older: bool) -> set[str]:
    """Return what these functions name or have its methods assign, what a pass changes, and load counters.

    Unless it `is_older` than the loop, a restart makes it again, and all its data would count as changed.
    """
    kind: Any = type(part)
    methods, of_loading, counters = _methods_of(kind)
    own = frozenset(functions_in([kind]))
    named, attributes = _names_in_all(codes - own), attributes_of(part)
    kept = {name for name in counters if type(attributes.get(name)) is int}
    for method in methods & called_from(named, own):
        names = _changed_in(method) - of_loading
        # A shard's number must not come back without the file that was opened for it.
        kept |= {name for name in names if not contents.survey(attributes.get(name), ()).is_data} or names
    in_a_pass = changed_in_a_pass(part).items() if is_own(kind) or "Sampler" in kind.__name__ else ()
    carried = {path[0][1] for path, each in in_a_pass if contents.survey(each.value, ()).is_data}
    public = {
        name for name in attributes.keys() & named if name[0] != "_" and (is_older or name == "indices")
    }
    return kept | carried | (public - of_loading)


@functools.lru_cache(256)
def _names_in_all(codes: Functions) -> set[str]:
    return {name for each in codes for name in each.co_names}


@cached_by_class
def _methods_of(kind: type) -> tuple[Functions, set[str], set[str]]:
    """Return the methods that assign attributes, those that loading assigns, and its counters."""
    methods = frozenset(functions_in([kind]))
    loading = called_from(_LOADING, methods)
    others = (each for each in methods - loading if each.co_name != "__init__" and _changed_in(each))
    counters = set[str]().union(*map(_counted_in, called_from(_READING, methods)))
    return frozenset(others), set().union(*map(_changed_in, loading)), counters


def _counted_in(method: CodeType) -> Iterator[str]:
    """Yield the attributes that a line computes from themselves, as in `self.at = (self.at + 1) % n`."""
    for line in lines_of(method, 0, sys.maxsize):
        if any(each.opname == "BINARY_OP" for each in line):
            read = {each.argval for each in line if each.opname == "LOAD_ATTR"}
            yield from (each.argval for each in line if each.opname == "STORE_ATTR" and each.argval in read)


@functools.lru_cache(1024)
def _changed_in(method: CodeType) -> set[str]:
    """Return the attributes that a method assigns, and those of a line that may change one in place."""
    found = set(assigned_attributes(method))
    for line in lines_of(method, 0, sys.maxsize):
        assigns_an_item = any(each.opname.endswith(("E_SUBSCR", "E_SLICE")) for each in line)
        if assigns_an_item or any(map(IN_PLACE.fullmatch, names_in(line))):
            found.update(each.argval for each in line if each.opname == "LOAD_ATTR")
    return found
