"""Tells what kind of leaf a value is, what to save of it, and whether it has changed."""

import array
import functools
import sys
from collections import OrderedDict
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from reknit.state.generators import standard_generator
from reknit.state.inputs import input_of
from reknit.state.inventory import State
from reknit.state.outlines import is_table
from reknit.state.state_dicts import state_dict_of
from reknit.state.values import is_plain
from reknit.worker.loops import contents, item_assignments, libraries, tables
from reknit.worker.loops.code_members import CODE
from reknit.worker.loops.containers import holds_changing_objects, is_walked, plain_copy
from reknit.worker.loops.hooks import Hooks
from reknit.worker.loops.leaves import LeafKind, LeafSite
from reknit.worker.loops.objects import (
    attributes_of,
    is_a_module,
    is_iterator_of_a_loader,
    is_own,
)
from reknit.worker.loops.parameter_keys import has_object_keys, with_plain_keys
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.tf_members import is_tf_module, is_tracked, untracked
from reknit.worker.loops.torch_members import members_of_tensor

if TYPE_CHECKING:
    from reknit.state.tf_variables import OtherVariables

SCALARS = int, float, bool, str, type(None)


class Inspector:
    def __init__(
        self,
        state: State,
        parts: list[Any],
        scopes: Sequence[Scope],
        assigned: set[str],
        in_state: set[int],
        *,
        enters_iterators: bool,
    ) -> None:
        """`parts` are those of the state. `assigned` has the attribute names that the script assigns."""
        self._state, self._parts, self._in_state = state, parts, in_state
        self._scopes, self._assigned, self._enters_iterators = scopes, assigned, enters_iterators

    @functools.cached_property
    def _with_items_assigned(self) -> frozenset[str]:
        return frozenset().union(*(item_assignments.assigned_from(each.frame) for each in self._scopes))

    def look_at(self, site: LeafSite) -> tuple[LeafKind, Any, int, bool]:
        """Return a value's kind, its content, its fingerprint, and whether it has members."""
        value = site.value
        if type(value) in SCALARS:
            return "data", value, hash((type(value), repr(value) if type(value) is not str else value)), False
        if type(value) is Hooks:
            return "object", None, hash(tuple(map(id, value))), False
        if type(value) is Placeholder:
            return "object", None, id(value), False
        if variables := tf_variables_of(value, self._in_state):
            return (
                "tensorflow",
                variables.dump(self._state),
                variables.fingerprint(),
                is_tf_module(value),
            )
        kind, content = self._classify(value)
        if kind == "iterator":
            has_members = self._enters_iterators and is_own(type(value))
            return kind, None, id(value), has_members
        if kind != "object":
            fingerprint, is_data = self._survey(content, site)
            if is_data:
                has_notes = contents.is_tensor(value) and bool(members_of_tensor(value))
                return kind, content, fingerprint, has_notes or kind == "module"
        return "object", None, hash((id(value), self._fingerprint_of_items(site))), True

    def _survey(self, content: Any, site: LeafSite) -> tuple[int, bool]:
        fingerprint, is_data, is_sampled = contents.survey(content, self._in_state)
        if is_sampled and self._has_items_assigned(site):
            fingerprint, is_data, _ = contents.survey(content, self._in_state, is_whole=True)
        return fingerprint, is_data

    def _fingerprint_of_items(self, site: LeafSite) -> object:
        """Return something that changes when an object's items do in a way that no member shows."""
        value = plain_copy(site.value)
        if contents.is_array_of_objects(value):
            return value.tobytes()  # These are the addresses of its items.
        if is_table(value):
            return tables.fingerprint_of(value, is_whole=self._has_items_assigned(site))
        if type(value) not in contents.CONTAINERS:
            return None
        if type(site.value) is array.array:
            return value
        if not is_walked(value, self._assigned):
            is_whole = holds_changing_objects(value, self._assigned) or self._has_items_assigned(site)
            return contents.survey(
                value, self._in_state, is_whole=is_whole, enter=_own_attributes
            ).fingerprint
        if not isinstance(value, dict):
            return len(value)
        has_order = isinstance(value, OrderedDict)
        return tuple(key if is_plain(key) else id(key) for key in value if has_order or not is_plain(key))

    def _has_items_assigned(self, site: LeafSite) -> bool:
        """Return whether the loop may change a few items of a value, which a sample would miss."""
        names, owner = {site.variable, *(each for _, each in site.steps)}, site.owner
        if libraries.is_open(type(owner)) and not is_own(type(owner)):
            return True
        return not names.isdisjoint(
            self._with_items_assigned | item_assignments.assigned_by_methods(type(owner))
        )

    def _classify(self, value: Any) -> tuple[LeafKind, Any]:
        if has_object_keys(value):
            return "data", with_plain_keys(value, self._parts)
        if type(value) in contents.CONTAINERS or contents.is_tensor(value) or is_plain(value):
            return "data", value
        if is_tracked(value):
            return "data", untracked(value)
        if issubclass(type(value), CODE):
            return "object", None
        if generator := generator_of(value):
            return "generator", generator[0]()
        if is_a_module(value):
            tensors = {**dict(value.named_parameters()), **dict(value.named_buffers())}
            own = {name: each for name, each in tensors.items() if id(each) not in self._in_state}
            return ("module", own) if own else ("object", None)
        if hasattr(type(value), "__next__"):
            return "object" if input_of(value) or _wraps_a_pass(value) else "iterator", None
        if hasattr(type(value), "load_state_dict") and not hasattr(type(value), "__iter__"):
            with suppress(RuntimeError):  # A sharded optimizer has none on one rank alone.
                return "state_dict", state_dict_of(value, self._in_state)
        return "object", None


def generator_of(value: Any) -> tuple[Any, Any] | None:
    """Return the functions that get and set a random generator's state."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return value.get_state, lambda state: value.set_state(state.cpu())
    generator = standard_generator(value)
    return (generator.get, generator.put) if generator else None


def tf_variables_of(value: Any, in_state: Container[int]) -> "OtherVariables | None":
    if not hasattr(sys.modules.get("tensorflow"), "Variable"):
        return None
    from reknit.state.tf_variables import OtherVariables

    return OtherVariables(value, in_state) or None


def _wraps_a_pass(value: Any) -> bool:
    """Return whether it is an iterator of the script's own class, whose place is in its attributes."""
    parts = attributes_of(value).values() if is_own(type(value)) else ()
    return any(map(is_iterator_of_a_loader, parts))


def _own_attributes(value: Any) -> Any:
    if issubclass(type(value), tuple):
        return tuple(tuple.__iter__(value))
    is_open = is_own(type(value)) and not (issubclass(type(value), CODE) or is_a_module(value))
    return attributes_of(value) if is_open else None
