"""Finds the plain data that a pass changes in its samplers, streams and generators, such as a cursor.

A replay of the pass changes that data again, so it must begin with a copy from the pass's start.
"""

import gc
import inspect
import io
import sys
from collections.abc import Mapping
from types import CodeType, GeneratorType
from typing import Any, NamedTuple

import numpy as np

from reknit.state.own_code import is_own_module
from reknit.units import MIB
from reknit.worker.loops import contents
from reknit.worker.loops.access import member
from reknit.worker.loops.mutations import ANY_ITEM, Chain, Effect, accesses_of, changes_an_argument
from reknit.worker.loops.objects import ABSENT, Step, attributes_of, is_own
from reknit.worker.loops.saved_values import Models, content_of

_LINKS = "sampler", "batch_sampler", "base_dataloader", "_dataloader", "_index_sampler", "_dataset", "dataset"
_DEEPEST, _WIDEST = 10, 100
_CACHE_ITEMS, _CACHE_BYTES = 100_000, 4 * MIB


class Changed(NamedTuple):
    owner: Any
    step: Step
    effects: set[Effect]

    @property
    def value(self) -> Any:
        return member(self.owner, *self.step)[0]


def copy_data(loader: object) -> dict[str, Any]:
    """Return a copy of what a pass over this loader may change, as far as that can be saved."""
    copies = {}
    for path, each in changed_in_a_pass(loader).items():
        if contents.survey(each.value, ()).is_data and (saved := content_of(each.value, Models({}), False)):
            copies[repr(path)] = saved | {"content": contents.map_tensors(saved["content"], contents.clone)}
    return copies


def put_data(loader: object, copies: Mapping[str, Any]) -> None:
    for path, each in changed_in_a_pass(loader).items() if copies else ():
        if saved := copies.get(repr(path)):
            content = Models({}).attach(saved["content"], saved["homes"], False)
            # What the pass replaces may be the script's own data, which must stay as it is.
            if each.effects & {"assigned", "counted"} or not contents.refill(each.value, content):
                member(each.owner, *each.step)[1](content)


def shuffled_without_a_copy(loader: object, copies: Mapping[str, Any]) -> set[int]:
    """Return the identities of the lists and arrays that a pass shuffles, and that `copies` lacks."""
    found = (each for path, each in changed_in_a_pass(loader).items() if repr(path) not in copies)
    return {
        id(each.value)
        for each in found
        if "shuffled" in each.effects and type(each.value) in (list, np.ndarray)
    }


def changed_in_a_pass(loader: object) -> dict[Chain, Changed]:
    """Return what the code of a pass may change, by the steps that lead there from the loader."""
    search = _Search()
    search.iterate(loader, ())
    found = dict(search.found.values())
    # A dataset's flag or its shard's number must not come back without the cache or the file that it is for.
    cached = {
        id(each.owner) for each in found.values() if _is_a(each.owner, "Dataset") and _is_a_cache(each.value)
    }
    return {
        path: each
        for path, each in found.items()
        if id(each.owner) not in cached or each.effects & {"shuffled", "counted"}
    }


class _Search:
    def __init__(self) -> None:
        self.found: dict[tuple[int, Step], tuple[Chain, Changed]] = {}
        self._seen: set[tuple[int, object]] = set()
        self._namespaces: list[dict[str, Any]] = []
        """They are kept, so that no other gets one's identity."""

    def iterate(self, value: Any, path: Chain) -> None:
        """Look at the code that runs when `value` is iterated."""
        if len(path) > _DEEPEST or type(value) in contents.CONTAINERS or not self._is_new(value, None):
            return
        if type(value) is GeneratorType:
            if (frame := value.gi_frame) and not value.gi_running:
                self._run(value.gi_code, frame.f_globals, dict(frame.f_locals), path)
        elif hasattr(type(value), "__next__") and type(value).__module__ in ("builtins", "itertools"):
            parts = [
                one for each in gc.get_referents(value) for one in (each if type(each) is tuple else [each])
            ]
            for number, each in enumerate(each for each in parts if hasattr(type(each), "__next__")):
                self.iterate(each, (*path, ("item", number)))
        elif attributes := attributes_of(value):
            for name in "__iter__", "__next__":
                self._call(value, name, path)
            # Workers change only their own copies of the dataset.
            for name in _LINKS[:-1] if attributes.get("num_workers") else _LINKS:
                self.iterate(attributes.get(name), (*path, ("attribute", name)))

    def _call(self, owner: Any, name: str, path: Chain) -> None:
        if _is_open(owner) and self._is_new(owner, name):
            for method in filter(inspect.isfunction, (vars(each).get(name) for each in type(owner).__mro__)):
                code = inspect.unwrap(method).__code__
                self._run(code, method.__globals__, dict.fromkeys(code.co_varnames[:1], owner), path, owner)

    def _run(
        self,
        code: CodeType,
        of_module: dict[str, Any],
        own: dict[str, Any],
        path: Chain,
        receiver: object = ABSENT,
    ) -> None:
        accesses, names = accesses_of(code), of_module | own
        self._namespaces.append(names)
        effects = list(accesses.effects)
        for callee, arguments in accesses.calls:
            function = names.get(callee[0][1])
            for _, name in callee[1:]:
                function = inspect.getattr_static(function, str(name), None)
            function = getattr(function, "__func__", function) if type(function) is staticmethod else function
            if (
                inspect.isfunction(function)
                and is_own_module(function.__module__)
                and changes_an_argument(function.__code__)
            ):
                effects += [(each, "changed") for each in arguments]
        for chain, effect in effects:
            if names.get(chain[0][1], None) is receiver and chain[1:]:
                self._follow(receiver, chain[1:], path, effect)
            else:
                self._follow(names, chain, path, effect)

    def _follow(self, owner: Any, chain: Chain, path: Chain, effect: Effect) -> None:
        step, rest = chain[0], chain[1:]
        if step == ANY_ITEM:
            for key in _keys_of_parts(owner):
                self._follow(owner, (("item", key), *rest), path, effect)
            return
        if step[0] == "item" and type(owner) not in contents.CONTAINERS:
            return
        if step[0] == "attribute" and step[1] not in attributes_of(owner):
            self._call(owner, step[1], path)
            return
        if isinstance(owner, dict) and step[0] == "item" and step[1] not in owner:
            return
        value, path = member(owner, *step)[0], (*path, step)
        is_stored = effect in ("assigned", "counted")
        is_by_name = (
            bool(rest) and rest[0][0] == "item" and rest[0] != ANY_ITEM and type(value) in contents.MAPPINGS
        )
        if rest and (_is_open(value) or is_by_name or _keys_of_parts(value)):
            self._follow(value, rest, path, effect)
        elif effect == "read":
            if not rest and _is_iterable(value):
                self.iterate(value, path)
        elif is_stored and not rest:
            # The pass keeps a sampler's whole numbers with its generators.
            if not (type(value) is int and _is_a(owner, "Sampler")):
                self._note(owner, path, effect)
        elif all(how == "item" for how, _ in rest) and (
            type(value) in contents.CONTAINERS or contents.is_tensor(value)
        ):
            self._note(owner, path, "changed" if is_stored else effect)

    def _note(self, owner: Any, path: Chain, effect: Effect) -> None:
        _, changed = self.found.setdefault((id(owner), path[-1]), (path, Changed(owner, path[-1], set())))
        changed.effects.add(effect)

    def _is_new(self, value: object, method: str | None) -> bool:
        count = len(self._seen)
        self._seen.add((id(value), method))
        return len(self._seen) > count


def _is_open(value: Any) -> bool:
    """Return whether its methods count. A model or a scheduler is the state's to restore."""
    kind = type(value)
    if _is_a(value, "Sampler"):
        return kind.__module__.partition(".")[0] not in ("torch", "torchdata", "accelerate", "reknit")
    return is_own(kind) and (_is_iterable(value) or not hasattr(kind, "state_dict"))


def _is_iterable(value: Any) -> bool:
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__next__")


def _keys_of_parts(value: Any) -> list[Any]:
    """Return the keys of a few samplers, loaders or other objects in a list or a dict."""
    if type(value) not in (list, tuple, *contents.MAPPINGS) or len(value) > _WIDEST:
        return []
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [
        key
        for key, each in items
        if _is_open(each) or _is_a(each, "DataLoader") or type(each) is GeneratorType
    ]


def _is_a(value: object, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch.utils.data"), name, ()))


def _is_a_cache(value: Any) -> bool:
    if hasattr(type(value), "__next__"):
        return isinstance(value, io.IOBase)
    if contents.count_items(value, _CACHE_ITEMS) > _CACHE_ITEMS or not contents.survey(value, ()).is_data:
        return True
    sizes: list[int] = []
    contents.map_tensors(value, lambda each: sizes.append(getattr(each, "nbytes", 0)))
    return sum(sizes) > _CACHE_BYTES
