"""Finds the variables that code may still read, by liveness analysis of its bytecode."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FROM_DICT_OR_|CLASS)?(?:FAST|NAME|DEREF|GLOBAL|CLOSURE)")
_NEVER_FALLS_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_")
_STORE_ATTR = dis.opmap["STORE_ATTR"]
_RUNS_AT_ONCE = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


class Live(NamedTuple):
    names: frozenset[str]
    """What may be read before it is assigned."""
    after_next_item: frozenset[str]
    """The same, if the loop at this place has another item."""
    assigned: frozenset[str]
    """What the code from here on may assign."""


class _Node(NamedTuple):
    reads: frozenset[str]
    writes: frozenset[str]
    successors: list[int]
    """The next instruction comes first, unless this one always jumps."""


@functools.cache
def live_at(code: CodeType, offset: int) -> Live:
    """Return what is live at the instruction that a frame's `f_lasti` points into."""
    graph, live = _analyse(code)
    start = max(each for each in graph if each <= offset)
    lasting = frozenset().union(
        *(_reads_of(each) for each in _nested(code) if each.co_name not in _RUNS_AT_ONCE)
    )
    reachable, pending = {start}, [start]
    while pending:
        new = set(graph[pending.pop()].successors) - reachable
        reachable |= new
        pending += new
    assigned = frozenset().union(*(graph[each].writes for each in reachable))
    return Live(live[start] | lasting, live[graph[start].successors[0]] | lasting, assigned)


def read_by_functions(namespace: Mapping[str, Any]) -> frozenset[str]:
    """Return the global names that a module's functions and methods read."""
    members = list(namespace.values())
    for each in namespace.values():
        if issubclass(type(each), type) and vars(each).get("__module__") == namespace.get("__name__"):
            members += vars(each).values()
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


def _analyse(code: CodeType) -> tuple[dict[int, _Node], dict[int, frozenset[str]]]:
    graph = dict(_graph(code))
    live: dict[int, frozenset[str]] = dict.fromkeys(graph, frozenset())
    while True:
        before = dict(live)
        for offset, node in reversed(graph.items()):
            later = frozenset().union(*(live[each] for each in node.successors))
            live[offset] = node.reads | (later - node.writes)
        if live == before:
            return graph, live


def _graph(code: CodeType) -> Iterator[tuple[int, _Node]]:
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        name, offset = instruction.opname, instruction.offset
        falls_through = "JUMP_IF" in name or not name.startswith(_NEVER_FALLS_THROUGH)
        successors = [following.offset] if following and falls_through else []
        if instruction.opcode in dis.hasjrel:
            successors.append(instruction.argval)
        successors += [each.target for each in bytecode.exception_entries if each.start <= offset < each.end]
        yield offset, _Node(*_accesses(instruction), successors)


def _accesses(instruction: dis.Instruction) -> tuple[frozenset[str], frozenset[str]]:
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
