"""Describes a variable that holds more than simple objects: older objects, functions, and what is unsavable.

What a description leaves out is a leaf with a record of its own, which fills the gap.
A checkpoint can bind arguments only to the script's own code, so that it cannot make a call of its own.
"""

import array
import functools
import inspect
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from reknit.errors import StateError
from reknit.state.own_code import is_own_module
from reknit.worker.loops import contents, libraries
from reknit.worker.loops.code_members import cells_of
from reknit.worker.loops.containers import plain_copy, put_items
from reknit.worker.loops.descriptions import Describer, Description, Remaker, name_of, named
from reknit.worker.loops.leaves import Leaf
from reknit.worker.loops.objects import ABSENT, attributes_of, is_own
from reknit.worker.loops.older import Older
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.saved_values import Models, content_of
from reknit.worker.loops.schedule_functions import code_name, code_named

_MOST_GAPS = 1000


class VariableDescriber(Describer):
    def __init__(self, older: Older, in_state: Container[int]) -> None:
        super().__init__((), in_state)
        self._described: dict[int, object] = {}
        """The objects are kept, so that no other gets one's identity."""
        self._left_out: set[int] = set()
        """The identities of the parts that need records of their own."""
        self._named = older
        self._has_gaps = False

    def includes(self, leaf: Leaf) -> bool:
        return id(leaf.owner) in self._described and id(leaf.value) not in self._left_out

    def content_of(self, value: Any, models: Models, to_keep: bool) -> dict[str, Any]:
        """Return the fields of a record that hold it. Raise unless the value itself can be described."""
        self._has_gaps = False
        with self._describing(value):
            # An older collection's attributes may be as they were, and have records of their own.
            is_older = self._named.name_of(value) and plain_copy(value) is not value
            described = (
                self._collection(value, self.DEEPEST, {}) if is_older else self.whole(value, self.DEEPEST)
            )
            self._left_out.update(map(id, attributes_of(value).values()) if is_older else ())
            if not (content := content_of(described, models, to_keep)):
                raise StateError("It is too large to save.")
        return content | {"has_gaps": self._has_gaps}

    def part(self, value: Any, depth: int) -> Description:
        if name := self._named.name_of(value, is_in_state=id(value) in self._in_state):
            self._left_out.add(id(value))
            return "older", None, name
        if contents.survey(value, self._in_state).is_data:
            return "data", None, value
        try:
            if id(value) not in self._described:
                with self._describing(value):
                    return self.whole(value, depth)
        except StateError:
            if len(self._left_out) > _MOST_GAPS:
                raise
        self._left_out.add(id(value))
        self._has_gaps = True
        return "gap", None, value.type_name if type(value) is Placeholder else type(value).__qualname__

    def is_fresh(self, value: Any) -> bool:
        """One with a file or a lock cannot come back whole, and the script may make it again."""
        return not (self._named.name_of(value) or libraries.holds_a_resource(attributes_of(value)))

    def are_rows(self, items: Any) -> bool:
        if are_rows := not any(map(self._named.name_of, items)):
            self._described.update((id(each), each) for each in items)
        return are_rows

    def other(self, value: Any, depth: int) -> Description:
        kind = type(value)
        if plain_copy(value) is not value:
            return self._collection(value, depth, attributes_of(value))
        if kind in contents.MAPPINGS:
            return "pairs", kind.__name__, self.each_of([*value.items()], depth)
        if kind is types.FunctionType and is_own_module(value.__module__) and _owns_its_cells(value):
            held = [*cells_of(value).values()], value.__defaults__, value.__kwdefaults__
            return "closure", (value.__module__, code_name(value.__code__)), self.each_of(held, depth)
        if kind is types.MethodType and _own_method(value.__self__, value.__name__) == value:
            return "method", value.__name__, self.each_of([value.__self__], depth)
        if kind is functools.partial and _may_be_bound(value.func):
            return "partial", None, self.each_of([value.func, value.args, value.keywords], depth)
        if issubclass(kind, type) and is_own(value) and named(*name_of(value)) is value:
            return "class", name_of(value), None
        if _is_an_estimator(kind):
            return "estimator", name_of(kind), self._attributes(attributes_of(value), depth)
        return super().other(value, depth)

    @contextmanager
    def _describing(self, value: Any) -> Iterator[None]:
        count = len(self._described)
        self._described[id(value)] = value
        try:
            yield
        except StateError:
            while len(self._described) > count:
                self._described.popitem()
            raise

    def _collection(self, value: Any, depth: int, attributes: dict[str, Any]) -> Description:
        items = self.whole(plain_copy(value), depth)
        return "collection", name_of(type(value)), (items, self._attributes(attributes, depth))

    def _attributes(self, attributes: dict[str, Any], depth: int) -> dict[str, Description]:
        return dict(zip(attributes, self.each_of(attributes.values(), depth), strict=True))


class VariableRemaker(Remaker):
    def __init__(
        self, older: Older, identities: Container[int], filled: set[int], frames: list[Any], label: str
    ) -> None:
        super().__init__(identities, filled)
        self._named, self._frames, self._label = older, frames, label

    def other(self, description: Description, live: Any) -> Any:
        form, name, content = description
        if form == "older":
            found = self._named.find(content)
            return Placeholder(self._label, "value") if found is ABSENT else found
        if form == "gap":  # The top of the epoch may have made it again.
            is_there = type(live).__qualname__ == content
            return live if is_there else Placeholder(f"a part of {self._label}", content)
        if form == "pairs":
            pairs = [self.remake(each, None) for each in content]
            if type(live).__name__ != name:
                return {"dict": dict, "OrderedDict": OrderedDict}[name](pairs)
            made = live.copy()
            put_items(made, dict(pairs))
            return made
        if form == "closure":
            return self._closure(name, content, live)
        if form == "method":
            owner = self.remake(content[0], getattr(live, "__self__", None))
            return _own_method(owner, name) or super().other(description, live)
        if form == "partial":
            function, arguments, keywords = (self.remake(each, None) for each in content)
            if _may_be_bound(function):
                return functools.partial(function, *arguments, **keywords)
        kind = named(*name) if name else None
        if form == "class" and isinstance(kind, type) and is_own(kind):
            return kind
        if form == "estimator" and isinstance(kind, type) and _is_an_estimator(kind):
            return self.fill(self.instance(kind, live), content)
        if form == "collection":
            return self._collection(name, content, live)
        return super().other(description, live)

    def _closure(self, name: tuple[str, Any], content: list[Description], live: Any) -> Any:
        if not (is_own_module(name[0]) and (code := code_named(name[0], name[1], self._frames))):
            raise StateError("The script no longer has that function.")
        if type(live) is types.FunctionType and live.__code__ == code and id(live) not in self._older:
            made = live
        else:
            cells = tuple(types.CellType() for _ in code.co_freevars)
            made = types.FunctionType(code, vars(sys.modules[name[0]]), closure=cells)
        lives = [*cells_of(made).values()], made.__defaults__, made.__kwdefaults__
        values, made.__defaults__, made.__kwdefaults__ = map(self.remake, content, lives)
        for cell, each in zip(made.__closure__ or (), values, strict=False):
            cell.cell_contents = each
        return made

    def _collection(self, name: tuple[str, str], content: Any, live: Any) -> Any:
        """Fill the present one, which the restorer has checked to be the same or no older one."""
        items, kind = self.remake(content[0], plain_copy(live)), named(*name)
        if name_of(type(live)) != name:
            if kind is array.array:
                return array.array(*items)
            if not (isinstance(kind, type) and is_own(kind)):
                raise StateError(f"The script has not made a {name[1]}.")
            base: Any = type(items)
            live = base.__new__(kind)
            if type(items) is deque:
                deque.__init__(live, (), items.maxlen)
        put_items(live, items)
        return self.fill(live, content[1])


def _owns_its_cells(function: types.FunctionType) -> bool:
    """A cell that a running function or another closure has too would be split in two."""
    alone = [sys.getrefcount(each) for each in (types.CellType(),)]
    return all(sys.getrefcount(each) <= alone[0] for each in function.__closure__ or ())


def _own_method(owner: object, name: str) -> types.MethodType | None:
    function = inspect.getattr_static(type(owner), name, None)
    is_own = type(function) is types.FunctionType and is_own_module(function.__module__)
    return types.MethodType(function, owner) if function and is_own else None


def _may_be_bound(function: Any) -> bool:
    home = function.__module__ if type(function) in (types.FunctionType, types.MethodType) else None
    return is_own_module(home) or home == "torch.nn.functional"


def _is_an_estimator(kind: Any) -> bool:
    """Return whether it is scikit-learn's. An object of another library may hold a credential."""
    base = getattr(sys.modules.get("sklearn.base"), "BaseEstimator", ())
    return issubclass(kind, base) and named(*name_of(kind)) is kind
