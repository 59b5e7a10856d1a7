"""Walks a script's variables, through its own objects, down to the parts that are saved one by one."""

import array
import functools
import io
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from reknit.state.generators import standard_generator
from reknit.state.inputs import input_of
from reknit.state.inventory import State
from reknit.state.outlines import is_table
from reknit.state.state_dicts import state_dict_of
from reknit.state.values import is_plain
from reknit.worker.loops import contents, item_assignments, libraries, members, tables
from reknit.worker.loops.code_members import CODE, globals_named_by
from reknit.worker.loops.dataset_attributes import changed_by_methods, named_outside
from reknit.worker.loops.hooks import Hooks
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.members import Step
from reknit.worker.loops.parameter_keys import has_object_keys, with_plain_keys
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.process_objects import is_a_proxy
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_functions import Functions, functions_of

if TYPE_CHECKING:
    from reknit.state.tf_variables import OtherVariables

Path = tuple[str, str, tuple[Step, ...]]
"""A scope, a variable in it, and the steps from there."""
LeafKind = Literal["data", "generator", "state_dict", "module", "tensorflow", "object", "iterator", "alias"]

_NEAR = 5
"""The steps from a variable within which all is looked at."""
_MOST_FAR_LEAVES = 5000
_TO_CODE = "class", "base", "global", "cell", "link"
_FIXED_STEPS = "submodule", "parameter", "hook_owner", "class", "base", "link"
"""No record can assign these."""
_MARKS = {"layer": "layer ", "hooks": "hooks of "}
_SCALARS = int, float, bool, str, type(None)
_BARE: tuple[LeafKind, Any, int, bool] = "object", None, 0, True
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
    owner: Any = None

    @property
    def can_be_saved(self) -> bool:
        return self.kind not in ("object", "iterator")

    @property
    def path(self) -> Path:
        return self.scope.name, self.variable, self.steps

    @property
    def label(self) -> str:
        return label_of(self.path)

    @property
    def is_in_code(self) -> bool:
        """Whether a class, a closure or another module has it, where liveness cannot say if it is read."""
        return any(how in _TO_CODE for how, _ in self.steps)


def label_of(path: Path) -> str:
    label = path[1]
    for how, key in path[2]:
        if how == "global":
            label = ".".join(key)
        else:
            label += f"[{key!r}]" if how in ("item", "entry") else f".{_MARKS.get(how, '')}{key}"
    return label


def key_of(owner: object, step: Step) -> object:
    """A global is the same leaf for each function that names it."""
    return step if step[0] == "global" else (id(owner), step)


class _Slot(NamedTuple):
    scope: Scope
    variable: str
    steps: tuple[Step, ...]
    key: object
    value: Any
    owner: Any


class Walk:
    def __init__(
        self,
        state: State,
        *,
        enters_iterators: bool = False,
        is_derived: Callable[[str, object], bool] = lambda variable, value: False,
        objects: Iterable[object] = (),
        too_far: set[object] | None = None,
    ) -> None:
        """It must not enter an iterator whose batches a library's trainer will skip.

        `is_derived` says whether a part of a variable may have been computed from the state.
        `objects` are those of the state whose `state_dict` may leave attributes out.
        `too_far` has the keys of the leaves that an earlier walk had no time for.
        """
        self._is_derived = is_derived
        self._enters_iterators = enters_iterators
        self._state = state
        self._parts = list(parts_of(state))
        self.in_state = set(map(id, [*self._parts, *_global_generators()]))
        self.seen: dict[int, tuple[Path, Any]] = {}
        """Where each object was first found. Any further leaf with it is an alias."""
        self.owners: dict[int, tuple[Path, Any]] = {}
        """The same for each object that was looked into, also if it has no members."""
        self._too_far = set() if too_far is None else too_far
        self._with_state_dict = set(map(id, objects))
        self._far: deque[_Slot] = deque()
        self._assigned: set[str] = set()
        self._scopes: Sequence[Scope] = ()
        self._ahead: Functions = frozenset()

    def leaves(self, scopes: Sequence[Scope], *, is_first: bool = False) -> Iterator[Leaf]:
        """Yield the leaves of the scopes. An argument belongs to the outer scope that passed it.

        What lies far from a variable comes last, the nearest first. The walk that `is_first` cuts that off.
        """
        self._scopes = scopes
        self._ahead = frozenset().union(*(item_assignments.called_ahead(each.frame) for each in scopes))
        self._assigned.update(*(assigned_attributes(each.frame.f_code) for each in scopes))
        self._assigned.update(
            *(assigned_attributes(each) for each in self._ahead if "self" not in each.co_varnames)
        )
        for scope in scopes:
            found = [
                leaf
                for name, value in scope.read().items()
                for leaf in self._leaves(_Slot(scope, name, (), (scope.name, name), value, None), 0)
            ]
            for each in found:
                if type(each.value) in (list, dict, set) or contents.is_tensor(each.value):
                    self.seen.setdefault(id(each.value), (each.path, each.value))
            yield from found
        for scope in scopes:
            named = globals_named_by(scope.frame.f_code, getattr(scope.frame, "f_globals", {}))
            self._far += (_Slot(scope, "", (step,), step, each, None) for step, each in named.items())
        count, done = 0, set(self._too_far)
        while self._far and not (is_first and count > _MOST_FAR_LEAVES):
            if (slot := self._far.popleft()).key not in done:
                done.add(slot.key)
                found = list(self._leaves(slot, _NEAR))
                count += len(found)
                yield from found
        self._too_far.update(each.key for each in self._far if each.key not in done)

    def _leaves(self, slot: _Slot, depth: int) -> Iterator[Leaf]:
        scope, name, steps, key, value, owner = slot
        if issubclass(type(value), io.IOBase) or is_a_proxy(value) or self._is_a_variable(slot):
            return
        how = steps[-1][0] if steps else None
        is_elsewhere = id(value) in self.in_state or issubclass(type(value), types.ModuleType)
        if id(value) in self.seen or is_elsewhere or how == "submodule":
            if how not in _FIXED_STEPS:
                yield Leaf(scope, name, steps, key, "alias", value, None, id(value), owner)
            found = {} if id(value) in self.seen else self._members_of_saved(value, how)
        else:
            # A module's own leaf has its parameters.
            kind, content, fingerprint, has_members = _BARE if how == "parameter" else self._look_at(slot)
            if how not in _FIXED_STEPS or kind != "object":
                yield Leaf(scope, name, steps, key, kind, value, content, fingerprint, owner)
            found = self._members_of(name, value) if has_members else {}
            if kind == "state_dict":
                found = members.members_beside_state_dict(value)
        if _is_a_module(value) and not (id(value) in self.in_state or id(value) in self.seen):
            found["attribute", "training"] = value.training
        if type(value) not in _SCALARS:
            self.owners.setdefault(id(value), place := ((scope.name, name, steps), value))
            self.seen.update({id(value): place} if found else ())
        for step, part in found.items():
            inner = _Slot(scope, name, (*steps, step), key_of(value, step), part, value)
            deeper = depth + (step[0] != "submodule")
            if deeper > _NEAR or step[0] in _TO_CODE:
                self._far.append(inner)
            else:
                yield from self._leaves(inner, deeper)

    def _is_a_variable(self, slot: _Slot) -> bool:
        """Return whether a scope has this global, or this cell of a closure, and so knows if it is live."""
        how, name = slot.steps[-1] if slot.steps else ("item", slot.variable)
        if how == "global":
            is_private = name[1][0] == "_" and type(slot.value) is not types.FunctionType
            of_module = [each for each in self._scopes if each.is_module and each.name == name[0]]
            return any(not slot.variable or is_private or name[1] in each.live.names for each in of_module)
        return how == "cell" and any(
            name in each.frame.f_code.co_cellvars + each.frame.f_code.co_freevars
            and each.get(name) is slot.value
            for each in self._scopes
            if not each.is_module
        )

    def _members_of_saved(self, value: Any, how: str | None) -> dict[Step, Any]:
        """Return what the state's own way of saving a value leaves out."""
        if _is_a_module(value) or members.is_tf_module(value):
            return members.members_of(value, self._assigned)
        if contents.is_tensor(value):
            return members.members_of_tensor(value, is_in_state=True)
        return members.members_beside_state_dict(value) if id(value) in self._with_state_dict else {}

    def _members_of(self, variable: str, value: Any) -> dict[Step, Any]:
        assigned = self._assigned
        if members.is_part_of_a_loader(value):
            assigned = assigned | changed_by_methods(value, self._ahead, named_outside(value, self._codes))
            if self._is_derived(variable, value):
                data = members.data_of(value).items()
                assigned |= {key for key, each in data if self._is_derived(variable, each)}
        return members.members_of(value, assigned)

    @functools.cached_property
    def _codes(self) -> set[types.CodeType]:
        """The code that the loop may run. A callback's methods may be called by a name that is computed."""
        frames = [each.frame for each in self._scopes]
        functions = (one for each in frames for one in functions_of(each) if one.co_name != "__init__")
        return {*functions, *(each.f_code for each in frames)}

    @functools.cached_property
    def _with_items_assigned(self) -> frozenset[str]:
        return frozenset().union(*(item_assignments.assigned_from(each.frame) for each in self._scopes))

    def _look_at(self, slot: _Slot) -> tuple[LeafKind, Any, int, bool]:
        """Return a value's kind, its content, its fingerprint, and whether it has members."""
        value = slot.value
        if type(value) in _SCALARS:
            return "data", value, hash((type(value), repr(value) if type(value) is not str else value)), False
        if type(value) is Hooks:
            return "object", None, hash(tuple(map(id, value))), False
        if type(value) is Placeholder:
            return "object", None, id(value), False
        if variables := tf_variables_of(value, self.in_state):
            return (
                "tensorflow",
                variables.dump(self._state),
                variables.fingerprint(),
                members.is_tf_module(value),
            )
        kind, content = self._classify(value)
        if kind == "iterator":
            has_members = self._enters_iterators and members.is_own(type(value))
            return kind, None, id(value), has_members
        if kind != "object":
            fingerprint, is_data = self._survey(content, slot)
            if is_data:
                has_notes = contents.is_tensor(value) and bool(members.members_of_tensor(value))
                return kind, content, fingerprint, has_notes or kind == "module"
        return "object", None, hash((id(value), self._fingerprint_of_items(slot))), True

    def _survey(self, content: Any, slot: _Slot) -> tuple[int, bool]:
        fingerprint, is_data, is_sampled = contents.survey(content, self.in_state)
        if is_sampled and self._has_items_assigned(slot):
            fingerprint, is_data, _ = contents.survey(content, self.in_state, is_whole=True)
        return fingerprint, is_data

    def _fingerprint_of_items(self, slot: _Slot) -> object:
        """Return something that changes when an object's items do in a way that no member shows."""
        value = members.plain_copy(slot.value)
        if contents.is_array_of_objects(value):
            return value.tobytes()  # These are the addresses of its items.
        if is_table(value):
            return tables.fingerprint_of(value, is_whole=self._has_items_assigned(slot))
        if type(value) not in contents.CONTAINERS:
            return None
        if type(slot.value) is array.array:
            return value
        if not members.is_walked(value, self._assigned):
            is_whole = members.holds_changing_objects(value, self._assigned) or self._has_items_assigned(slot)
            return contents.survey(value, self.in_state, is_whole=is_whole, enter=_own_attributes).fingerprint
        if not isinstance(value, dict):
            return len(value)
        has_order = isinstance(value, OrderedDict)
        return tuple(key if is_plain(key) else id(key) for key in value if has_order or not is_plain(key))

    def _has_items_assigned(self, slot: _Slot) -> bool:
        """Return whether the loop may change a few items of a value, which a sample would miss."""
        names, owner = {slot.variable, *(each for _, each in slot.steps)}, slot.owner
        if libraries.is_open(type(owner)) and not members.is_own(type(owner)):
            return True
        return not names.isdisjoint(
            self._with_items_assigned | item_assignments.assigned_by_methods(type(owner))
        )

    def _classify(self, value: Any) -> tuple[LeafKind, Any]:
        if has_object_keys(value):
            return "data", with_plain_keys(value, self._parts)
        if type(value) in contents.CONTAINERS or contents.is_tensor(value) or is_plain(value):
            return "data", value
        if members.is_tracked(value):
            return "data", members.untracked(value)
        if issubclass(type(value), CODE):
            return "object", None
        if generator := generator_of(value):
            return "generator", generator[0]()
        if _is_a_module(value):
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


def _own_attributes(value: Any) -> Any:
    if issubclass(type(value), tuple):
        return tuple(tuple.__iter__(value))
    is_open = members.is_own(type(value)) and not (issubclass(type(value), CODE) or _is_a_module(value))
    return members.attributes_of(value) if is_open else None


def _global_generators() -> list[object]:
    """The run saves these too. A script reaches them through `from random import shuffle`."""
    methods: list[Any] = [random.random, np.random.rand]
    torch: Any = sys.modules.get("torch")
    return [*(each.__self__ for each in methods), *([torch.default_generator] if torch else ())]


def _is_a_module(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch.nn"), "Module", ()))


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
        left_out = members.members_beside_state_dict(value)
        own = (each for name, each in vars(value).items() if ("attribute", name) not in left_out)
        parts = (each for each in own if not isinstance(each, int | float | str | None))
        yield from [value.param_groups, *value.param_groups, *parts]
    elif isinstance(value, dict | list | tuple) and len(value) <= _WIDEST:
        for each in value.values() if isinstance(value, dict) else value:
            yield from parts_of(each)
    elif hasattr(sys.modules.get("tensorflow"), "Variable"):
        from reknit.state.tf_variables import saved_with

        yield from saved_with(value)
