"""Finds the variables and attributes whose items a loop assigns, as in `table[i] += 1`."""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from reknit.worker.loops.control_flow import graph_of, instruction_at, instructions_of, reachable
from reknit.worker.loops.members import is_own, is_own_module

_STORES = "STORE_SUBSCR", "STORE_SLICE"
_LOADS = "LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"


def assigned_from(frame: FrameType) -> frozenset[str]:
    """Return those of the code that a frame has yet to run, and of the script's functions that it names."""
    functions = _functions_in(getattr(frame, "f_globals", {}).values())
    return _assigned_from(frame.f_code, getattr(frame, "f_lasti", 0), tuple(functions))


def assigned_by_methods(kind: type) -> frozenset[str]:
    """Return those of a class's methods. What its constructor fills in is there before the loop."""
    methods = [code for name, code in _functions_in([kind]) if name != "__init__"]
    return frozenset().union(*map(_assigned_in, methods))


@functools.lru_cache(256)
def _assigned_from(
    code: CodeType, offset: int, functions: tuple[tuple[str, CodeType], ...]
) -> frozenset[str]:
    graph, instructions = graph_of(code), instructions_of(code)
    ahead = reachable(graph, [instruction_at(code, offset).offset])
    found = {_container_of(instructions, each) for each in instructions if each.offset in ahead}
    names = set(_names_in(each for each in instructions if each.offset in ahead))
    waiting = {*functions, *((each.co_name, each) for each in code.co_consts if type(each) is CodeType)}
    while called := {each for each in waiting if each[0] in names}:
        waiting -= called
        for _, function in called:
            found |= _assigned_in(function)
            names.update(_names_in(instructions_of(function)))
    return frozenset(filter(None, found))


@functools.lru_cache(256)
def _assigned_in(code: CodeType) -> frozenset[str]:
    instructions = instructions_of(code)
    found = filter(None, (_container_of(instructions, each) for each in instructions))
    return frozenset(found).union(*(_assigned_in(each) for each in code.co_consts if type(each) is CodeType))


def _container_of(instructions: list[dis.Instruction], store: dis.Instruction) -> str | None:
    """Return the last name before the brackets. Its load begins at the same column as the store does."""
    if store.opname not in _STORES:
        return None
    target: Any = store.positions
    start, end = (target.lineno, target.col_offset or 0), (target.end_lineno, target.end_col_offset or 0)
    parts = [each for each in instructions if each.offset < store.offset and start <= _start_of(each) < end]
    if loads := [each for each in parts if _start_of(each) == start and each.opname.startswith(_LOADS)]:
        return next(_names_in(loads[-1:]))
    # Newer Pythons fuse the load with the one before, and keep the position of that.
    before = [each for each in instructions if each.offset < (parts or [store])[0].offset]
    return [None, *_names_in(before[-1:])][-1]


def _start_of(instruction: dis.Instruction) -> tuple[int, int]:
    position: Any = instruction.positions
    return position.lineno or 0, position.col_offset or 0


def _names_in(instructions: Iterable[dis.Instruction]) -> Iterator[str]:
    for each in instructions:
        if "LOAD_" in each.opname and each.opname != "LOAD_CONST":
            names = each.argval if type(each.argval) is tuple else [each.argval]
            yield from (name for name in names if type(name) is str)


def _functions_in(values: Iterable[Any]) -> Iterator[tuple[str, CodeType]]:
    """Yield the script's functions among the values, and the methods of its classes, with their names."""
    for each in values:
        if issubclass(type(each), type):
            members = (one for base in each.__mro__ if is_own(base) for one in vars(base).values())
            yield from _functions_in(one for one in members if type(one) is FunctionType)
        elif type(each) is FunctionType and is_own_module(each.__module__):
            yield each.__name__, each.__code__
            yield from _functions_in([getattr(each, "__wrapped__", None)])
