"""Reads the numbers that a function takes from around it, and copies the function with other numbers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from reknit.state.function_variables import cells_of, names_used_by, variables_of

_DEEPEST = 8
_MOST_ITEMS = 16

Numbers = dict[str, Any]
"""By the path that leads to each, such as `.args.total`."""


class _Globals(dict[str, Any]):
    """Some of a module's variables. The others stay those of the module, which the script may change."""

    def __init__(self, module: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__(replaced)
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


class _Attributes:
    """Likewise, some of an object's attributes."""

    def __init__(self, original: Any, replaced: dict[str, Any]) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)


class Captured:
    """What a function reads through its closure, its defaults and its globals. None of that is changed."""

    def __init__(self, function: Callable[..., Any], replacements: Mapping[str, Any] | None = None) -> None:
        self.numbers: Numbers = {}
        self.is_complete = True
        """Whether it reads nothing else that could differ between processes, such as a table."""
        self._replacements = replacements or {}
        self._seen: dict[int, Any] = {}
        self.function = self._visit(function, "", set(), _DEEPEST)
        """A copy that reads the `replacements`, or the function itself if they change nothing."""

    def _visit(self, value: Any, path: str, names: set[str], depth: int) -> Any:
        """`names` are those that the code uses, and so the only attributes that it can read."""
        if isinstance(value, int | float | np.integer | np.floating):
            # A subclass, such as an `IntEnum`, could not be saved.
            self.numbers[path] = int(value) if isinstance(value, int | np.integer) else float(value)
            replacement = self._replacements.get(path, value)
            return value if replacement == value else replacement
        is_builtin = inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType | None)
        if value is None or isinstance(value, str | np.ufunc) or is_builtin:
            return value
        if not depth:
            self.is_complete = False
            return value

        def changes(parts: Mapping[Any, Any], names: set[str] = names) -> dict[Any, Any]:
            now = {key: self._visit(each, f"{path}.{key}", names, depth - 1) for key, each in parts.items()}
            return {key: each for key, each in now.items() if each is not parts[key]}

        if isinstance(value, FunctionType):
            if id(value) not in self._seen:
                self._seen[id(value)] = value  # It may call itself.
                own = set(names_used_by(value.__code__))
                self._seen[id(value)] = _with_variables(value, changes(variables_of(value), own))
            return self._seen[id(value)]
        if isinstance(value, MethodType | functools.partial):
            function, bound, named = _parts_of(value)
            own = set(names_used_by(function.__code__)) if hasattr(function, "__code__") else names
            if not (changed := changes({"": function, **dict(enumerate(bound)), **named}, own)):
                return value
            arguments = [changed.get(number, each) for number, each in enumerate(bound)]
            keywords = {name: changed.get(name, each) for name, each in named.items()}
            return functools.partial(changed.get("", function), *arguments, **keywords)
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            items = value if isinstance(value, dict) else dict(enumerate(value))
            if not (changed := changes(items)):
                return value
            return items | changed if isinstance(value, dict) else type(value)((items | changed).values())
        read = {name: each for name, each in getattr(value, "__dict__", {}).items() if name in names}
        # A method or a property would read the object itself, and not the copy.
        self.is_complete &= bool(read) and not any(hasattr(type(value), name) for name in names - read.keys())
        return _Attributes(value, changed) if (changed := changes(read)) else value


def _parts_of(value: MethodType | functools.partial[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if isinstance(value, MethodType):
        return value.__func__, (value.__self__,), {}
    return value.func, value.args, value.keywords


def _with_variables(function: FunctionType, changed: dict[Any, Any]) -> FunctionType:
    if not changed:
        return function
    cells = cells_of(function).items()
    copied = FunctionType(
        function.__code__,
        _Globals(function.__globals__, changed),
        argdefs=tuple(changed.get(number, each) for number, each in enumerate(function.__defaults__ or ())),
        closure=tuple(CellType(changed[name]) if name in changed else cell for name, cell in cells),
    )
    keywords = function.__kwdefaults__ or {}
    copied.__kwdefaults__ = {name: changed.get(name, each) for name, each in keywords.items()}
    return copied
