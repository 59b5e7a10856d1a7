"""Finds the variables that code may still read, by liveness analysis of its bytecode."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from reknit.worker.loops.control_flow import (
    Graph,
    graph_of,
    instruction_at,
    instructions_of,
    reachable,
    usual_graph_of,
)

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FROM_DICT_OR_|CLASS)?(?:FAST|NAME|DEREF|GLOBAL|CLOSURE)")
_STORE_ATTR = dis.opmap["STORE_ATTR"]
_RUNS_AT_ONCE = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}

_Names = dict[int, frozenset[str]]
_Access = tuple[frozenset[str], frozenset[str]]


class Live(NamedTuple):
    names: frozenset[str]
    """What may be read before it is assigned."""
    after_next_item: frozenset[str]
    """The same, if the loop at this place has another item, and so has each loop in it."""
    assigned: frozenset[str]
    """What the code from here on may assign."""
    shared: frozenset[str] = frozenset()
    """What other functions read too."""


@functools.cache
def live_at(code: CodeType, offset: int) -> Live:
    """Return what is live at the instruction that a frame's `f_lasti` points into."""
    graph, (writes, live, usually) = graph_of(code), _analyse(code)
    start = instruction_at(code, offset).offset
    lasting = frozenset().union(
        *(_reads_of(each) for each in _nested(code) if each.co_name not in _RUNS_AT_ONCE)
    )
    assigned = frozenset().union(*(writes[each] for each in reachable(graph, [start])))
    return Live(live[start] | lasting, usually[graph[start][0]] | lasting, assigned, lasting)


def read_by_functions(namespace: Mapping[str, Any]) -> frozenset[str]:
    """Return the global names that a module's functions and methods read."""
    members = list(namespace.values())
    for each in namespace.values():
        if issubclass(type(each), type) and vars(each).get("__module__") == namespace.get("__name__"):
            members += vars(each).values()
    members += [each.__func__ for each in members if type(each) in (staticmethod, classmethod)]
    members += [each.fget for each in members if type(each) is property]
    functions: list[Any] = [inspect.unwrap(each) for each in members if type(each) is FunctionType]
    own = [each for each in functions if getattr(each, "__globals__", None) is namespace]
    return frozenset().union(*(_reads_of(each.__code__) for each in own))


@functools.cache
def assigned_attributes(code: CodeType) -> frozenset[str]:
    """Return the names after the dot in a function's assignments, as in `dataset.size = 224`."""
    # `dis` would take many times as long, and each restart reads all of a trainer's methods.
    names, extended = set(), 0
    for operation, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation == _STORE_ATTR:
            names.add(code.co_names[extended | low])
        extended = (extended | low) << 8 if operation == dis.EXTENDED_ARG else 0
    return frozenset(names)


@functools.lru_cache(64)
def _analyse(code: CodeType) -> tuple[_Names, _Names, _Names]:
    """Return what each instruction writes, and what is live before it: on any path, and on the usual ones."""
    accesses = {each.offset: _accesses(each) for each in instructions_of(code)}

    def solve(graph: Graph, accesses: dict[int, _Access]) -> _Names:
        live: _Names = dict.fromkeys(graph, frozenset())
        while True:
            before = dict(live)
            for offset, (reads, writes) in reversed(accesses.items()):
                later = frozenset().union(*(live[each] for each in graph[offset]))
                live[offset] = reads | (later - writes)
            if live == before:
                return live

    written = {offset: writes for offset, (_, writes) in accesses.items()}
    outside = accesses | dict(_outside_comprehensions(code))
    return written, solve(graph_of(code), accesses), solve(usual_graph_of(code), outside)


def _outside_comprehensions(code: CodeType) -> Iterator[tuple[int, _Access]]:
    """Yield accesses without a comprehension's own variables, which newer Pythons keep in the same frame."""
    own: list[tuple[str, Any]] = []
    for each in instructions_of(code):
        at: Any = each.positions
        if each.opname == "LOAD_FAST_AND_CLEAR" and at.col_offset is not None:
            own.append((each.argval, ((at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset))))
        if names := {
            name for name, (start, end) in own if start <= (at.lineno or 0, at.col_offset or 0) < end
        }:
            reads, writes = _accesses(each)
            yield each.offset, (reads - names, writes - names)


def _accesses(instruction: dis.Instruction) -> _Access:
    """Return the names that an instruction reads and writes. Newer Pythons fuse two accesses into one."""
    argument = instruction.argval
    if isinstance(argument, CodeType):
        return _reads_of(argument), frozenset()
    names = argument if isinstance(argument, tuple) else [argument]
    reads, writes = set(), set()
    for kind, name in zip(_ACCESS.findall(instruction.opname), names, strict=False):
        if kind == "STORE":
            writes.add(name)
        elif name not in writes:
            reads.add(name)
    return frozenset(reads), frozenset(writes)


@functools.cache
def _reads_of(code: CodeType) -> frozenset[str]:
    """Return the names that code reads from the scopes around it."""
    reads = frozenset().union(*(_accesses(each)[0] for each in dis.get_instructions(code)))
    return reads.difference(code.co_varnames, code.co_cellvars)


def _nested(code: CodeType) -> Iterator[CodeType]:
    return (each for each in code.co_consts if isinstance(each, CodeType))
