"""Describes the simple objects that a loop makes, such as a dataclass or a path, as plain values.

Making one again runs no code that a checkpoint names: it only fills in an instance of the script's own class.
"""

import datetime
import enum
import logging
import pathlib
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from reknit.errors import StateError
from reknit.state.outlines import is_table
from reknit.state.own_code import is_own_module
from reknit.state.values import is_plain
from reknit.worker.loops import contents, histories, tables
from reknit.worker.loops.access import member
from reknit.worker.loops.hooks import Hooks
from reknit.worker.loops.objects import attributes_of, is_own

_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    logging.Logger: (lambda each: str(each.name), logging.getLogger),
    pathlib.PosixPath: (str, pathlib.Path),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        lambda each: str(each // each.resolution),
        lambda text: int(text) * datetime.timedelta.resolution,
    ),
}
_OF_OPERATORS = "torch", "torch.nn.functional"
_WIDEST = 10_000

Description = tuple[str, Any, Any]
"""A value's form, its class and its content."""


def describe(value: Any, older: Container[int]) -> Description:
    """Raise if the value is not simple, or if it is or holds one of the `older` instances."""
    return Describer(older).whole(value, Describer.DEEPEST)


def remake(description: Description, live: Any, older: Container[int]) -> Any:
    """Invert `describe`. What the loop has made again is filled in, since others may refer to it."""
    return Remaker(older, set()).remake(description, live)


class Describer:
    DEEPEST = 8

    def __init__(self, older: Container[int], in_state: Container[int] = ()) -> None:
        self._older, self._in_state = older, in_state

    def whole(self, value: Any, depth: int) -> Description:
        kind, name = type(value), name_of(type(value))
        if contents.survey(value, self._in_state).is_data:
            return "data", None, value
        if kind in _AS_TEXT:
            return "text", name, _AS_TEXT[kind][0](value)
        if contents.is_array_of_objects(value) and depth:
            return "objects", None, self._objects(value, depth)
        if is_table(value):
            return "table", None, tables.describe_table(value)
        if kind is types.FunctionType and _function_named(value.__module__, value.__qualname__) is value:
            return "function", (value.__module__, value.__qualname__), None
        for module in _OF_OPERATORS if kind is types.BuiltinFunctionType else ():
            if _function_named(module, value.__name__) is value:
                return "function", (module, value.__name__), None
        if kind in (list, deque) and (rows := self._as_rows(value)):
            return "rows", rows[0], (rows[1], histories.pack(rows[2]))
        if kind is deque:
            return "deque", None, (value.maxlen, self.each_of(value, depth))
        if kind in (list, tuple, Hooks):
            return "list" if kind is list else "tuple", None, self.each_of(value, depth)
        if kind is dict and all(map(is_plain, value)):
            return "dict", None, dict(zip(value, self.each_of(value.values(), depth), strict=True))
        if _class_named(*name) is kind:
            if issubclass(kind, enum.Enum):
                return "enum", name, value.name
            if issubclass(kind, tuple):
                return "tuple", name, self.each_of(value, depth)
            if is_simple(kind) and self.is_fresh(value):
                found = attributes_of(value)
                return "instance", name, dict(zip(found, self.each_of(found.values(), depth), strict=True))
        return self.other(value, depth)

    def part(self, value: Any, depth: int) -> Description:
        return self.whole(value, depth)

    def other(self, value: Any, depth: int) -> Description:
        raise StateError(f"A {type(value).__qualname__} cannot be described.")

    def is_fresh(self, value: Any) -> bool:
        return id(value) not in self._older

    def each_of(self, items: Any, depth: int) -> list[Description]:
        if not depth or len(items) > _WIDEST:
            raise StateError("It is too large to describe.")
        return [self.part(each, depth - 1) for each in items]

    def _objects(self, array: Any, depth: int) -> tuple[Any, ...]:
        """Leave out the places of a buffer that are not filled yet, so that the others pack as rows."""
        items = array.ravel().tolist()
        blank = items[-1] if items and type(items[-1]) in (int, type(None)) else None
        places = [at for at, each in enumerate(items) if each is not blank]
        form, name, content = self.whole([items[at] for at in places], depth - 1)
        filled = form, name, histories.pack(content) if form == "data" else content
        return array.shape, blank, np.array(places, np.int64), filled

    def _as_rows(self, items: Any) -> tuple[tuple[str, str], list[str], Any] | None:
        """Return the class, the attributes and a plain tuple for each item of a replay buffer or the like."""
        if len(items) <= histories.MANY_ROWS or len(kinds := set(map(type, items))) > 1:
            return None
        kind = kinds.pop()
        if _class_named(*(name := name_of(kind))) is not kind:
            return None
        fields: list[str] = []
        if issubclass(kind, tuple):
            rows = _like(items, map(tuple, items))
        elif is_simple(kind):
            attributes = [*map(attributes_of, items)]
            if not (fields := list(attributes[0])) or any(list(each) != fields for each in attributes):
                return None
            rows = _like(items, (tuple(each.values()) for each in attributes))
        else:
            return None
        is_data = contents.survey(rows, self._in_state).is_data
        return (name, fields, rows) if is_data and self.are_rows(items) else None

    def are_rows(self, items: Any) -> bool:
        """Return whether these instances may be described together, now that they hold only data."""
        return all(map(self.is_fresh, items))


class Remaker:
    def __init__(self, older: Container[int], filled: set[int]) -> None:
        self._older, self._filled = older, filled

    def remake(self, description: Description, live: Any) -> Any:
        form, name, content = description
        if form == "data":
            is_older_tensor = contents.is_tensor(live) and id(live) in self._older
            is_refilled = type(live) in contents.CONTAINERS or is_older_tensor
            return live if is_refilled and contents.refill(live, content) else content
        if form == "text":
            parsers = (parse for kind, (_, parse) in _AS_TEXT.items() if kind.__qualname__ == name[1])
            return next(parsers)(content)
        if form == "objects":
            return self._objects(content)
        if form == "table":
            return tables.remake_table(content)
        if form == "function":
            if not (function := _function_named(*name)):
                raise StateError(f"The script no longer has the function {name[1]}.")
            return function
        if form == "deque":
            return deque((self.remake(each, None) for each in content[1]), content[0])
        if form not in ("list", "tuple", "dict", "rows", "enum", "instance"):
            return self.other(description, live)
        kind: Any = _class_named(*name) if name else {"list": list, "tuple": tuple, "dict": dict}[form]
        if kind is None or ((form == "instance" or (form == "rows" and content[0])) and not is_simple(kind)):
            raise StateError(f"The script no longer has the class {name[1]}.")
        if form == "rows":
            rows = histories.unpack(content[1])
            return _like(rows, (_from_row(kind, content[0], each) for each in rows))
        if form == "enum":
            return kind.__members__[content]
        if form == "instance":
            return self.fill(self.instance(kind, live), content)
        keyed = content.items() if form == "dict" else enumerate(content)
        owner = live if isinstance(live, kind) else None
        items = {key: self.remake(each, member(owner, "item", key)[0]) for key, each in keyed}
        if form == "tuple":
            return tuple.__new__(kind, items.values())
        return items if form == "dict" else list(items.values())

    def other(self, description: Description, live: Any) -> Any:
        raise StateError(f"A value in the form {description[0]!r} cannot be made again.")

    def instance(self, kind: type, live: Any) -> Any:
        """Return the one to fill in, which is `live` if the loop has made that and no other record has it."""
        is_free = type(live) is kind and id(live) not in self._older and id(live) not in self._filled
        self._filled.add(id(made := live if is_free else object.__new__(kind)))
        return made

    def fill(self, instance: Any, attributes: dict[str, Description]) -> Any:
        for key, each in attributes.items():
            part, assign = member(instance, "attribute", key)
            assign(self.remake(each, part))
        return instance

    def _objects(self, description: tuple[Any, ...]) -> Any:
        shape, blank, places, (form, name, content) = description
        items = histories.unpack(content) if form == "data" else self.remake((form, name, content), None)
        array = np.full(shape, blank, object)
        array.reshape(-1)[places] = np.fromiter(items, object, len(items))
        return array


def _from_row(kind: Any, fields: list[str], row: tuple[Any, ...]) -> Any:
    if not fields:
        return tuple.__new__(kind, row)
    made = object.__new__(kind)
    for field, each in zip(fields, row, strict=True):
        member(made, "attribute", field)[1](each)
    return made


def _like(container: Any, items: Iterable[Any]) -> Any:
    return deque(items, container.maxlen) if type(container) is deque else list(items)


def name_of(kind: type) -> tuple[str, str]:
    """Return its module and its name there, which for a `namedtuple` is that of a variable."""
    if issubclass(kind, tuple) and is_own(kind):
        found = getattr(sys.modules.get(kind.__module__), "__dict__", {}).items()
        return kind.__module__, next((name for name, each in found if each is kind), kind.__qualname__)
    return kind.__module__, kind.__qualname__


def _class_named(module: str, qualname: str) -> Any:
    found = named(module, qualname)
    return found if isinstance(found, type) and is_own(found) else None


def _function_named(module: str, qualname: str) -> Any:
    """Return one of the script's functions, or a loss or an activation of PyTorch's."""
    found = named(module, qualname)
    if type(found) is types.BuiltinFunctionType:
        return (
            found
            if module in _OF_OPERATORS
            and qualname.isidentifier()
            and "file" not in qualname
            and qualname[0] != "_"
            else None
        )
    owner = found.__module__ if type(found) is types.FunctionType else None
    return found if is_own_module(owner) or owner == "torch.nn.functional" else None


def named(module: str, qualname: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def is_simple(kind: Any) -> bool:
    """Return whether its attributes are all that an instance has."""
    bases = [each for each in kind.__mro__ if each.__module__ not in ("abc", "typing")][:-1]
    return all(map(is_own, bases)) and kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
