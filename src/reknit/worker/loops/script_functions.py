"""Finds the script's own functions, and which of them call which, by their names."""

import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.objects import is_own

Functions = frozenset[CodeType]


def functions_of(frame: FrameType) -> Functions:
    """Return the script's functions and methods that a frame can name, and those that it defines."""
    values = list(getattr(frame, "f_globals", {}).values())
    for each in values.copy():
        if type(each) is ModuleType and is_own_module(each.__name__):
            values += vars(each).values()
    return frozenset([*functions_in(values), *nested_in(frame.f_code)])


@functools.lru_cache(1)
def functions_of_modules(count: int) -> Functions:
    """Return those of all the script's modules. `count` is how many modules Python has loaded."""
    own = [
        each for name, each in sys.modules.copy().items() if type(each) is ModuleType and is_own_module(name)
    ]
    return frozenset(functions_in(one for each in own for one in vars(each).copy().values()))


@functools.lru_cache(16)
def assigned_in_others(functions: Functions) -> frozenset[str]:
    """Return the attributes that they assign in objects other than their own, as in `model.p = 0`."""
    found = set()
    for code in filter(assigned_attributes, functions):
        is_a_method = "." in code.co_qualname.rpartition("<locals>.")[2]
        for before, each in itertools.pairwise(instructions_of(code)):
            is_its_own = (
                is_a_method
                and "FAST" in before.opname
                and [*names_in([before])][-1:] == [*code.co_varnames[:1]]
            )
            if each.opname == "STORE_ATTR" and not is_its_own:
                found.add(each.argval)
    return frozenset(found)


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
