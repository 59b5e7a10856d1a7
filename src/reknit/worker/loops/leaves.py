"""Walks a script's variables, through its own objects, down to the parts that are saved one by one."""

import io
import sys
import types
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from reknit.state.generators import standard_generator
from reknit.state.inputs import input_of
from reknit.state.inventory import State
from reknit.state.state_dicts import state_dict_of
from reknit.state.values import is_plain
from reknit.worker.loops import contents, item_assignments, members, tables
from reknit.worker.loops.dataset_attributes import changed_by_methods
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.members import Step
from reknit.worker.loops.parameter_keys import has_object_keys, with_plain_keys
from reknit.worker.loops.scopes import Scope

if TYPE_CHECKING:
    from reknit.state.tf_variables import OtherVariables

Path = tuple[str, str, tuple[Step, ...]]
"""A scope, a variable in it, and the steps from there."""
LeafKind = Literal["data", "generator", "state_dict", "module", "tensorflow", "object", "iterator"]

_DEEPEST = 5
_WIDEST = 1000


class Leaf(NamedTuple):
    scope: Scope
    variable: str
    steps: tuple[Step, ...]
    key: object
    """The same for one attribute of one object, by whichever variable it is reached."""
    kind: LeafKind
    value: Any
    content: Any
    """What is saved of the value, or None."""
    fingerprint: int

    @property
    def can_be_saved(self) -> bool:
        return self.kind not in ("object", "iterator")

    @property
    def path(self) -> Path:
        return self.scope.name, self.variable, self.steps

    @property
    def label(self) -> str:
        return self.variable + "".join(
            f"[{key!r}]" if how == "item" else f".{key}" for how, key in self.steps
        )


class Walk:
    def __init__(
        self,
        state: State,
        *,
        enters_iterators: bool = False,
        is_derived: Callable[[str, object], bool] = lambda variable, value: False,
    ) -> None:
        """It must not enter an iterator whose batches a library's trainer will skip.

        `is_derived` says whether a part of a variable may have been computed from the state.
        """
        self._is_derived = is_derived
        self._enters_iterators = enters_iterators
        self._state = state
        self._parts = list(parts_of(state))
        self.in_state = set(map(id, self._parts))
        self._seen: set[int] = set()
        self._assigned: set[str] = set()
        self._scopes: Sequence[Scope] = ()

    def leaves(self, scopes: Sequence[Scope]) -> Iterator[Leaf]:
        """Yield the leaves of the scopes. An argument belongs to the outer scope that passed it."""
        self._scopes = scopes
        self._assigned.update(*(assigned_attributes(each.frame.f_code) for each in scopes))
        self._seen.update(id(sys.modules.get(each.name)) for each in scopes if each.is_module)
        for scope in scopes:
            found = [
                leaf
                for name, value in scope.read().items()
                for leaf in self._leaves(scope, name, (), (scope.name, name), value)
            ]
            values = (each.value for each in found)
            self._seen.update(
                id(each) for each in values if type(each) in (list, dict, set) or contents.is_tensor(each)
            )
            yield from found

    def _leaves(
        self, scope: Scope, name: str, steps: tuple[Step, ...], key: object, value: Any, owner: object = None
    ) -> Iterator[Leaf]:
        if id(value) in self._seen or issubclass(type(value), io.IOBase):
            if type(value) is types.FunctionType:  # Which function a name stands for may change.
                yield Leaf(scope, name, steps, key, "object", value, None, _fingerprint_of_object(value))
            return
        torch: Any = sys.modules.get("torch")
        is_module = bool(torch and issubclass(type(value), torch.nn.Module))
        is_submodule = bool(steps) and steps[-1][0] == "submodule"
        if id(value) in self.in_state or is_submodule or issubclass(type(value), types.ModuleType):
            has_members = (
                is_module or issubclass(type(value), types.ModuleType) or members.is_tf_module(value)
            )
        elif variables := tf_variables_of(value, self.in_state):
            has_members = members.is_tf_module(value)
            content, fingerprint = variables.dump(self._state), variables.fingerprint()
            yield Leaf(scope, name, steps, key, "tensorflow", value, content, fingerprint)
        else:
            kind, content = self._classify(value)
            fingerprint, is_data, is_sampled = contents.survey(content, self.in_state)
            names = {name, *(each for _, each in steps)}
            if is_sampled and self._has_items_assigned(names, owner):
                fingerprint, is_data, _ = contents.survey(content, self.in_state, is_whole=True)
            has_members = is_module or not is_data or kind == "object"
            has_members |= kind == "iterator" and self._enters_iterators and members.is_own(type(value))
            if not is_data or kind in ("object", "iterator"):
                kind = "iterator" if kind == "iterator" else "object"
                is_walked = members.has_items(value) and not has_object_keys(value)
                is_surveyed = type(value) in contents.CONTAINERS and not is_walked
                is_whole = tables.is_table(value) and self._has_items_assigned(names, owner)
                content = None
                fingerprint = fingerprint if is_surveyed else _fingerprint_of_object(value, is_whole=is_whole)
            yield Leaf(scope, name, steps, key, kind, value, content, fingerprint)
        if has_members and sum(how != "submodule" for how, _ in steps) < _DEEPEST:
            assigned = self._assigned
            if members.is_part_of_a_loader(value):
                assigned = assigned | changed_by_methods(value, [each.frame for each in self._scopes])
                if self._is_derived(name, value):
                    data = members.data_of(value).items()
                    assigned |= {key for key, each in data if self._is_derived(name, each)}
            found = members.members_of(value, assigned)
            if found:
                self._seen.add(id(value))
            for step, part in found.items():
                yield from self._leaves(scope, name, (*steps, step), (id(value), step), part, value)

    def _has_items_assigned(self, names: set[Any], owner: object) -> bool:
        """Return whether the loop may change a few items of a value, which a sample would miss."""
        found = (item_assignments.assigned_from(each.frame) for each in self._scopes)
        return not names.isdisjoint(item_assignments.assigned_by_methods(type(owner)).union(*found))

    def _classify(self, value: Any) -> tuple[LeafKind, Any]:
        torch: Any = sys.modules.get("torch")
        if has_object_keys(value):
            return "data", with_plain_keys(value, self._parts)
        if type(value) in contents.CONTAINERS or contents.is_tensor(value) or is_plain(value):
            return "data", value
        if members.is_tracked(value):
            return "data", members.untracked(value)
        if issubclass(type(value), members.CODE):
            return "object", None
        if generator := generator_of(value):
            return "generator", generator[0]()
        if torch and isinstance(value, torch.nn.Module):
            tensors = {**dict(value.named_parameters()), **dict(value.named_buffers())}
            own = {name: each for name, each in tensors.items() if id(each) not in self.in_state}
            return ("module", own) if own else ("object", None)
        if hasattr(type(value), "__next__"):
            return "object" if input_of(value) or _wraps_a_pass(value) else "iterator", None
        if hasattr(type(value), "load_state_dict") and not hasattr(type(value), "__iter__"):
            with suppress(RuntimeError):  # A sharded optimizer has none on one rank alone.
                return "state_dict", state_dict_of(value, self.in_state)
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
    parts = members.attributes_of(value).values() if members.is_own(type(value)) else ()
    return any(map(members.is_iterator_of_a_loader, parts))


def _fingerprint_of_object(value: Any, *, is_whole: bool = False) -> int:
    """Return a number that changes when an object is replaced, or grows in a way that no member shows."""
    if contents.is_array_of_objects(value):
        return hash((id(value), value.tobytes()))  # These are the addresses of its items.
    if tables.is_table(value):
        return hash((id(value), tables.fingerprint_of(value, is_whole=is_whole)))
    return hash((id(value), len(value) if type(value) is list else 0))


def parts_of(value: Any) -> Iterator[Any]:
    """Yield the state's objects, which the run saves anyway."""
    torch: Any = sys.modules.get("torch")
    if type(value) not in contents.CONTAINERS and is_plain(value):
        return
    yield value
    if torch and isinstance(value, torch.nn.Module):
        from reknit.state.torch_layout import submodules, tensors_of

        modules = submodules(value)
        yield from [*modules, *tensors_of(modules)]
    elif torch and isinstance(value, torch.optim.Optimizer):
        # A flag of the optimizer's is the same object as every other True.
        parts = (each for each in vars(value).values() if not isinstance(each, int | float | str | None))
        yield from [value.param_groups, *value.param_groups, *parts]
    elif isinstance(value, dict | list | tuple) and len(value) <= _WIDEST:
        for each in value.values() if isinstance(value, dict) else value:
            yield from parts_of(each)
    elif hasattr(sys.modules.get("tensorflow"), "Variable"):
        from reknit.state.tf_variables import saved_with

        yield from saved_with(value)
