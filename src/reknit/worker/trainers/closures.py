"""Finds the variables of the script's closures that a trainer may call, which no running frame need have."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops.members import attributes_of, has_items, is_own
from reknit.worker.loops.scopes import Scope

_DEEPEST = 5
_MODULE_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_OPTIMIZER_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


class Closures(Scope):
    """Presents their cells as variables, each named `function.variable`."""

    cells: dict[str, CellType]

    def read(self) -> dict[str, Any]:
        return {name: value for name, cell in self.cells.items() for value in _content_of(cell)}

    def assign(self, name: str, value: object) -> None:
        if name in self.cells:
            self.cells[name].cell_contents = value


def cells_in(roots: Iterable[Any]) -> dict[str, CellType]:
    """Return the cells that the roots lead to, except those that an underscore marks as this process's."""
    cells: dict[str, CellType] = {}
    seen: dict[int, object] = {}
    level, walked = list(roots), set[int]()
    for _ in range(_DEEPEST):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        for function in new.values():
            for variable, cell in _own_cells(function):
                if id(cell) not in seen:
                    name, seen[id(cell)] = f"{function.__code__.co_qualname}.{variable}", cell
                    while name in cells:  # A factory may have been called twice.
                        name += "+"
                    cells[name] = cell
        level = [part for each in new.values() for part in _leads_of(each, walked)]
    return cells


def _own_cells(value: Any) -> list[tuple[str, CellType]]:
    if not (type(value) is FunctionType and value.__closure__):
        return []
    named = zip(value.__code__.co_freevars, value.__closure__, strict=True)
    is_the_scripts = is_own_module(value.__globals__.get("__name__"))
    return [(name, cell) for name, cell in named if is_the_scripts and name[0] != "_"]


def _leads_of(value: Any, walked: set[int]) -> Iterator[Any]:
    """Yield what a value holds that may be a closure, or lead to one. It skips `walked` modules."""
    kind, torch = type(value), sys.modules["torch"]
    if kind is FunctionType:
        yield from vars(value).values()  # A decorator leaves the function that it wraps here.
        yield from (each for _, cell in _own_cells(value) for each in _content_of(cell))
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif has_items(value):
        yield from value.values() if isinstance(value, dict) else value
    elif issubclass(kind, type):
        yield from (each for base in filter(is_own, value.__mro__) for each in vars(base).values())
    elif issubclass(kind, torch.nn.Module):
        from reknit.state.torch_layout import submodules

        for module in (each for each in submodules(value) if id(each) not in walked):
            walked.add(id(module))
            yield from (each for each in vars(module).values() if callable(each))
            yield from (type(module), *_hooks_of([module], _MODULE_HOOKS))
            yield from _hooks_of(module._parameters.values(), _TENSOR_HOOKS)
    elif issubclass(kind, torch.optim.Optimizer):
        yield from _hooks_of([value], _OPTIMIZER_HOOKS)
    elif kind.__module__ != "builtins" and is_own(kind):
        yield from (kind, *attributes_of(value).values())


def _hooks_of(owners: Iterable[Any], names: Iterable[str]) -> list[Any]:
    tables = (getattr(owner, name, None) for owner in owners for name in names)
    return [hook for table in tables if table for hook in table.values()]


def _content_of(cell: CellType) -> Iterator[Any]:
    with suppress(ValueError):  # It is empty.
        yield cell.cell_contents
