"""Answers questions about the paths through a function, from its bytecode."""

import dis
import functools
from collections.abc import Container, Iterable
from types import CodeType
from typing import Any

_NEVER_FALLS_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_")

Graph = dict[int, list[int]]
"""What may follow each instruction, by offset. The next one comes first, unless this one always jumps."""


@functools.cache
def graph_of(code: CodeType, *, with_handlers: bool = True) -> Graph:
    bytecode: Any = dis.Bytecode(code)
    instructions, handlers = list(bytecode), bytecode.exception_entries if with_handlers else []
    graph = {}
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        name, offset = instruction.opname, instruction.offset
        falls_through = "JUMP_IF" in name or not name.startswith(_NEVER_FALLS_THROUGH)
        graph[offset] = [following.offset] if following and falls_through else []
        if instruction.opcode in dis.hasjrel:
            graph[offset].append(instruction.argval)
        graph[offset] += [each.target for each in handlers if each.start <= offset < each.end]
    return graph


def instruction_at(graph: Graph, offset: int) -> int:
    """Return the offset of the instruction that a frame's `f_lasti` points into."""
    return max(each for each in graph if each <= offset)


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


def is_in_a_loop(code: CodeType, offset: int, *, since: int | None = None) -> bool:
    """Return whether an instruction may run again before the one at `since` does."""
    graph = graph_of(code)
    start, ends = instruction_at(graph, offset), [] if since is None else [instruction_at(graph, since)]
    return start in reachable(graph, graph[start], ends)


def variable_passed_on(code: CodeType, offset: int) -> str | None:
    """Return the variable that a generator loops over at `offset`, if it yields once for each of its items.

    It is None if the generator may skip an item, yield more, or leave that loop early.
    """
    graph = graph_of(code)
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    *before, loop = (each for each in instructions if each.offset <= offset)
    source = next(each for each in reversed(before) if each.opname != "GET_ITER")
    if loop.opname != "FOR_ITER" or not source.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return None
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
