"""Reads and assigns the variables that a function takes from around it: globals, closure and defaults."""

from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any


def names_used_by(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that the code names, also in its inner functions."""
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from names_used_by(each)


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def variables_of(function: FunctionType, *, with_globals: bool = True) -> dict[Any, Any]:
    """Return the globals that it names, its closure and its defaults. Positional ones go by number."""
    names = {*names_used_by(function.__code__)} & function.__globals__.keys() if with_globals else ()
    found: dict[Any, Any] = {name: function.__globals__[name] for name in sorted(names)}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # The script has not assigned it yet.
            found[name] = cell.cell_contents
    return found | dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})


def assign_variable(function: FunctionType, name: str, value: Any) -> None:
    """Assign as the function would after `nonlocal` or `global`."""
    if (cell := cells_of(function).get(name)) is not None:
        cell.cell_contents = value
    else:
        function.__globals__[name] = value
