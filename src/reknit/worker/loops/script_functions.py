"""Finds the script's own functions, and which of them call which, by their names."""

import dis
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops.objects import is_own

Functions = frozenset[CodeType]


def functions_of(frame: FrameType) -> Functions:
    """Return the script's functions and methods that a frame can name, and those that it defines."""
    values = list(getattr(frame, "f_globals", {}).values())
    for each in values.copy():
        if type(each) is ModuleType and is_own_module(each.__name__):
            values += vars(each).values()
    return frozenset([*functions_in(values), *nested_in(frame.f_code)])


def functions_in(values: Iterable[Any]) -> Iterator[CodeType]:
    """Yield the script's functions among the values, and the methods of its classes."""
    for each in values:
        if issubclass(type(each), type):
            members = (one for base in each.__mro__ if is_own(base) for one in vars(base).values())
            yield from functions_in(one for one in members if type(one) is FunctionType)
        elif type(each) is FunctionType:
            yield from [each.__code__, *nested_in(each.__code__)] if is_own_module(each.__module__) else ()
            yield from functions_in([getattr(each, "__wrapped__", None)])


def nested_in(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if type(each) is CodeType:
            yield each
            yield from nested_in(each)


def called_from(names: Iterable[str], functions: Functions) -> Functions:
    """Return the functions with these names, those that they name, and so on."""
    named, found = set(names), set[CodeType]()
    while new := {each for each in functions - found if each.co_name in named}:
        found |= new
        named.update(*map(all_names_of, new))
    return frozenset(found)


def callers_of(callees: Iterable[CodeType], functions: Functions) -> Functions:
    """Return the callees, the functions that name one of them, and so on."""
    found = set(callees)
    while True:
        names = {each.co_name for each in found}
        if not (new := {each for each in functions - found if not names.isdisjoint(all_names_of(each))}):
            return frozenset(found)
        found |= new


def names_in(instructions: Iterable[dis.Instruction]) -> Iterator[str]:
    """Yield the variables and attributes that the instructions read."""
    for each in instructions:
        if "LOAD_" in each.opname and each.opname != "LOAD_CONST":
            names = each.argval if type(each.argval) is tuple else [each.argval]
            yield from (name for name in names if type(name) is str)


def all_names_of(code: CodeType) -> set[str]:
    own = {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    return own.union(*(all_names_of(each) for each in code.co_consts if type(each) is CodeType))
