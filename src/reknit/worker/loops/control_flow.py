"""Answers questions about the paths through a function, from its bytecode."""

import dis
import functools
import itertools
from collections.abc import Container, Iterable
from types import CodeType
from typing import Any

_NEVER_FALLS_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_")
_BEGINS_A_LOOP = "GET_ITER", "GET_YIELD_FROM_ITER", "LOAD_CONST"

Graph = dict[int, list[int]]
"""What may follow each instruction, by offset. The next one comes first, unless this one always jumps."""


@functools.lru_cache(256)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(1024)
def instruction_at(code: CodeType, offset: int) -> dis.Instruction:
    """Return the instruction that a frame's `f_lasti` points into."""
    return [each for each in instructions_of(code) if each.offset <= offset][-1]


@functools.lru_cache(256)
def exception_entries(code: CodeType) -> list[Any]:
    bytecode: Any = dis.Bytecode(code)
    return list(bytecode.exception_entries)


@functools.cache
def graph_of(code: CodeType, *, with_handlers: bool = True) -> Graph:
    instructions, handlers = instructions_of(code), exception_entries(code) if with_handlers else []
    graph = {}
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        name, offset = instruction.opname, instruction.offset
        falls_through = "JUMP_IF" in name or not name.startswith(_NEVER_FALLS_THROUGH)
        graph[offset] = [following.offset] if following and falls_through else []
        if instruction.opcode in dis.hasjrel:
            graph[offset].append(instruction.argval)
        graph[offset] += [each.target for each in handlers if each.start <= offset < each.end]
    return graph


def usual_graph_of(code: CodeType) -> Graph:
    """Return the paths on which each `for` has an item, and no exception leaves a `with` block."""
    graph, instructions = graph_of(code), [each for each in instructions_of(code) if is_real(each)]
    pairs = list(itertools.pairwise(instructions))
    exits = {first.offset for first, second in pairs if second.opname == "WITH_EXCEPT_START"}
    usual = {offset: [each for each in later if each not in exits] for offset, later in graph.items()}
    for first, second in pairs:
        if (first.opname, second.opname) == ("GET_ITER", "FOR_ITER"):
            usual[first.offset][0] = graph[second.offset][0]
    return usual


def inverse_of(graph: Graph) -> Graph:
    """Return what may come before each instruction."""
    before: Graph = {each: [] for each in graph}
    for offset, later in graph.items():
        for each in later:
            before[each].append(offset)
    return before


def is_real(instruction: dis.Instruction) -> bool:
    return instruction.opname != "EXTENDED_ARG"


def reachable(graph: Graph, starts: Iterable[int], ends: Container[int] = ()) -> set[int]:
    """Return the instructions on the paths from `starts`, each of which goes no further than to `ends`."""
    found = set(starts)
    pending = list(found)
    while pending:
        if (offset := pending.pop()) not in ends:
            new = set(graph[offset]) - found
            found |= new
            pending += new
    return found


def variable_passed_on(code: CodeType, offset: int) -> str | None:
    """Return the variable that a generator loops over at `offset`, if it yields once for each of its items.

    It is None if the generator may skip an item, yield more, or leave that loop early.
    """
    graph = graph_of(code)
    instructions = list(filter(is_real, instructions_of(code)))
    *before, loop = (each for each in instructions if each.offset <= offset)
    source = next(each for each in reversed(before) if each.opname not in _BEGINS_A_LOOP)
    if loop.opname not in ("FOR_ITER", "SEND") or not source.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return None
    if loop.opname == "SEND":  # This is a `yield from`.
        return None if source.offset in reachable(graph, [loop.offset]) else source.argval
    yields = {each.offset for each in instructions if each.opname == "YIELD_VALUE"}
    returns = {each.offset for each in instructions if each.opname in ("RETURN_VALUE", "RETURN_CONST")}
    body, head = graph[loop.offset][:1], {loop.offset}
    until_yield = reachable(graph, body, yields | head)
    after_yield = reachable(graph, [graph[each][0] for each in until_yield & yields], head)
    is_exact = not (
        head & until_yield
        or yields & after_yield
        or returns & reachable(graph_of(code, with_handlers=False), body, head)
        or source.offset in reachable(graph, yields)
    )
    return source.argval if is_exact else None
