"""Walks a script's variables, through all that they refer to, down to the leaves."""

import functools
import io
import logging
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from reknit.state.inventory import State
from reknit.state.values import is_plain
from reknit.worker.loops import contents
from reknit.worker.loops.code_members import globals_named_by
from reknit.worker.loops.dataset_attributes import attributes_to_watch
from reknit.worker.loops.inspector import SCALARS, Inspector
from reknit.worker.loops.leaves import TO_CODE, Leaf, LeafKind, LeafSite, Path, key_of
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.members import data_of, members_beside_state_dict, members_of
from reknit.worker.loops.objects import (
    Step,
    is_a_module,
    is_part_of_a_loader,
)
from reknit.worker.loops.process_objects import is_a_proxy
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_functions import (
    Functions,
    assigned_in_others,
    functions_of,
    functions_of_modules,
)
from reknit.worker.loops.tf_members import is_tf_module
from reknit.worker.loops.torch_members import members_of_tensor

_NEAR = 5
"""The steps from a variable within which all is looked at."""
_MOST_FAR_LEAVES = 5000
_FIXED_STEPS = "submodule", "parameter", "hook_owner", "class", "base", "link"
"""No record can assign these."""
_BARE: tuple[LeafKind, Any, int, bool] = "object", None, 0, True
_WIDEST = 1000

log = logging.getLogger("reknit")


class Walk:
    def __init__(
        self,
        state: State,
        *,
        enters_iterators: bool = False,
        is_derived: Callable[[str, object], bool] = lambda variable, value: False,
        is_older: Callable[[object], object] = lambda value: True,
        objects: Iterable[object] = (),
        too_far: set[object] | None = None,
    ) -> None:
        """It must not enter an iterator whose batches a library's trainer will skip.

        `is_derived` says whether a part of a variable may have been computed from the state.
        `objects` are those of the state whose `state_dict` may leave attributes out.
        `too_far` has the keys of the leaves that an earlier walk had no time for.
        """
        self._is_derived, self._is_older, self._is_first = is_derived, is_older, False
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
        self._far: deque[LeafSite] = deque()
        self._assigned: set[str] = set()
        self._scopes: Sequence[Scope] = ()
        self._functions: Functions = frozenset()

    def leaves(self, scopes: Sequence[Scope], *, is_first: bool = False) -> Iterator[Leaf]:
        """Yield the leaves of the scopes. An argument belongs to the outer scope that passed it.

        What lies far from a variable comes last, the nearest first. The walk that `is_first` cuts that off.
        """
        self._scopes, self._is_first = scopes, is_first
        # All count, since a hook may be called by a name that is computed.
        functions = frozenset().union(*(functions_of(each.frame) for each in scopes))
        self._functions = frozenset(each for each in functions if each.co_name != "__init__")
        self._assigned.update(assigned_in_others(self._functions))
        self._assigned.update(*(assigned_attributes(each.frame.f_code) for each in scopes))
        for scope in scopes:
            found = [
                leaf
                for name, value in scope.read().items()
                for leaf in self._leaves(LeafSite(scope, name, (), (scope.name, name), value, None), 0)
            ]
            for each in found:
                if type(each.value) in (list, dict, set) or contents.is_tensor(each.value):
                    self.seen.setdefault(id(each.value), (each.path, each.value))
            yield from found
        for scope in scopes:
            named = globals_named_by(scope.frame.f_code, getattr(scope.frame, "f_globals", {}))
            self._far += (LeafSite(scope, "", (step,), step, each, None) for step, each in named.items())
        count, done = 0, set(self._too_far)
        while self._far and not (is_first and count > _MOST_FAR_LEAVES):
            if (site := self._far.popleft()).key not in done:
                done.add(site.key)
                found = list(self._leaves(site, _NEAR))
                count += len(found)
                yield from found
        if left := [each for each in self._far if each.key not in done]:
            self._too_far.update(each.key for each in left)
            _warn_of_too_many(", ".join(sorted({f"`{each.variable}`" for each in left if each.variable})[:5]))

    @functools.cached_property
    def _inspector(self) -> Inspector:
        return Inspector(
            self._state,
            self._parts,
            self._scopes,
            self._assigned,
            self.in_state,
            enters_iterators=self._enters_iterators,
        )

    def _leaves(self, site: LeafSite, depth: int) -> Iterator[Leaf]:
        scope, name, steps, key, value, owner = site
        if issubclass(type(value), io.IOBase) or is_a_proxy(value) or self._is_a_variable(site):
            return
        how = steps[-1][0] if steps else None
        is_elsewhere = id(value) in self.in_state or issubclass(type(value), types.ModuleType)
        if id(value) in self.seen or is_elsewhere or how == "submodule":
            if how not in _FIXED_STEPS:
                yield Leaf(scope, name, steps, key, "alias", value, None, id(value), owner)
            found = {} if id(value) in self.seen else self._members_of_saved(value)
        else:
            # A module's own leaf has its parameters.
            kind, content, fingerprint, has_members = (
                _BARE if how == "parameter" else self._inspector.look_at(site)
            )
            if how not in _FIXED_STEPS or kind != "object":
                yield Leaf(scope, name, steps, key, kind, value, content, fingerprint, owner)
            found = self._members_of(name, value) if has_members else {}
            if kind == "state_dict":
                found = members_beside_state_dict(value)
        if is_a_module(value) and not (id(value) in self.in_state or id(value) in self.seen):
            found["attribute", "training"] = value.training
        if type(value) not in SCALARS:
            self.owners.setdefault(id(value), place := ((scope.name, name, steps), value))
            self.seen.update({id(value): place} if found else ())
        for step, part in found.items():
            inner = LeafSite(scope, name, (*steps, step), key_of(value, step), part, value)
            deeper = depth + (step[0] != "submodule")
            if deeper > _NEAR or step[0] in TO_CODE:
                self._far.append(inner)
            else:
                yield from self._leaves(inner, deeper)

    def _is_a_variable(self, site: LeafSite) -> bool:
        """Return whether a scope has this global, or this cell of a closure, and so knows if it is live."""
        how, name = site.steps[-1] if site.steps else ("item", site.variable)
        if how == "global":
            is_private = name[1][0] == "_" and type(site.value) is not types.FunctionType
            of_module = [each for each in self._scopes if each.is_module and each.name == name[0]]
            return any(not site.variable or is_private or name[1] in each.live.names for each in of_module)
        return how == "cell" and any(
            name in each.frame.f_code.co_cellvars + each.frame.f_code.co_freevars
            and each.get(name) is site.value
            for each in self._scopes
            if not each.is_module
        )

    def _members_of_saved(self, value: Any) -> dict[Step, Any]:
        """Return what the state's own way of saving a value leaves out."""
        if is_a_module(value) or is_tf_module(value):
            return members_of(value, self._assigned)
        if contents.is_tensor(value):
            return members_of_tensor(value, is_in_state=True)
        return members_beside_state_dict(value) if id(value) in self._with_state_dict else {}

    def _members_of(self, variable: str, value: Any) -> dict[Step, Any]:
        assigned = self._assigned
        if is_part_of_a_loader(value):
            is_older = self._is_first or bool(self._is_older(value))
            assigned = assigned | attributes_to_watch(value, self._codes, is_older=is_older)
            if self._is_derived(variable, value):
                data = data_of(value).items()
                assigned |= {key for key, each in data if self._is_derived(variable, each)}
        return members_of(value, assigned)

    @functools.cached_property
    def _codes(self) -> Functions:
        """All that may name a dataset's attributes, also the hooks that a registry has made."""
        others = (each for each in functions_of_modules(len(sys.modules)) if each.co_name != "__init__")
        return self._functions.union(others, (each.frame.f_code for each in self._scopes))


@functools.cache
def _warn_of_too_many(variables: str) -> None:
    log.warning(
        "So much can be reached from %s that reknit does not follow all of it. If training changes something "
        "deep in there, put that in the state.",
        variables or "the script's modules",
    )


def _global_generators() -> list[object]:
    """The run saves these too. A script reaches them through `from random import shuffle`."""
    methods: list[Any] = [random.random, np.random.rand]
    torch: Any = sys.modules.get("torch")
    return [*(each.__self__ for each in methods), *([torch.default_generator] if torch else ())]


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
        left_out = members_beside_state_dict(value)
        own = (each for name, each in vars(value).items() if ("attribute", name) not in left_out)
        parts = (each for each in own if not isinstance(each, int | float | str | None))
        yield from [value.param_groups, *value.param_groups, *parts]
    elif isinstance(value, dict | list | tuple) and len(value) <= _WIDEST:
        for each in value.values() if isinstance(value, dict) else value:
            yield from parts_of(each)
    elif hasattr(sys.modules.get("tensorflow"), "Variable"):
        from reknit.state.tf_variables import saved_with

        yield from saved_with(value)
