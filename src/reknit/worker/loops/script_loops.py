"""Describes the `for` and `while` statements that a script stands in, by their lines."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from reknit.state.own_code import is_own_module
from reknit.worker.loops.control_flow import (
    exception_entries,
    graph_of,
    instructions_of,
    inverse_of,
    is_real,
    reachable,
)
from reknit.worker.loops.loop_code import loops_in, targets_of

Line = list[dis.Instruction]


class Statement(NamedTuple):
    header: int
    body: int
    last: int
    """These three are lines."""
    start: int
    """The offset of the header's first instruction."""
    targets: tuple[str, ...] | None
    """The variables of a `for`, or None for a `while`."""

    def holds(self, line: int) -> bool:
        return self.header <= line <= self.last


class FramePosition(NamedTuple):
    """Where one frame stands, or stood."""

    frame: FrameType
    offset: int
    loops: tuple[Statement, ...]
    """Those around it, with the innermost first."""


def entering_frame(frame: FrameType) -> FrameType:
    """Return the frame whose block the run lasts for, given the one that has called `__enter__`.

    That may be an `ExitStack`, a context manager of the script's, or a function that only sets the run up.
    """
    while caller := frame.f_back:
        code, (module, callers) = frame.f_code, (each.f_globals.get("__name__") for each in (frame, caller))
        has_no_block = not (exception_entries(code) or statements_in(code) or code.co_name == "<module>")
        if "contextlib" not in (module, is_generator(frame) and callers) and not (
            has_no_block and (callers == "contextlib" or is_own_module(callers))
        ):
            break
        frame = caller
    return frame


def positions_from(frame: FrameType | None, entry: FrameType, entry_line: int) -> list[FramePosition]:
    """Return the frames from the innermost one that is in a loop out to `entry`, which has entered the run.

    They end before a library's loop, since what that does between two rounds is not the script's.
    """
    found: list[FramePosition] = []
    while frame:
        line = entry_line if frame is entry else 0
        loops = _around(frame.f_code, frame.f_lineno, line)
        if loops and not _is_the_scripts(frame.f_code, frame.f_globals.get("__name__")):
            break
        if loops or found:
            found.append(FramePosition(frame, frame.f_lasti, loops))
        elif is_generator(frame):  # The loop that reads it goes round only after the next step's work.
            break
        frame = None if frame is entry else frame.f_back
    return found


def loops_of(positions: list[FramePosition]) -> Iterator[tuple[FramePosition, Statement]]:
    return ((each, loop) for each in positions for loop in each.loops)


def names_of_loops(positions: list[FramePosition]) -> list[str]:
    """Return names that most edits of the script leave alone. Each call of a function has its own."""
    return _names_at(tuple((each.frame.f_code, each.offset, each.loops) for each in positions)).copy()


@functools.lru_cache(256)  # A loop on `advance` asks several times in each step.
def _names_at(places: tuple[tuple[CodeType, int, tuple[Statement, ...]], ...]) -> list[str]:
    callers = itertools.pairwise(places)
    calls = [_times_named(code, callee.co_name, offset) for (callee, _, _), (code, offset, _) in callers]
    return [
        f"{code.co_qualname} {statements_in(code).index(loop)} {calls[at:]}"
        for at, (code, _, loops) in enumerate(places)
        for loop in loops
    ]


def outside(positions: list[FramePosition]) -> list[FramePosition]:
    """Return the positions without their innermost loop."""
    rest = [positions[0]._replace(loops=positions[0].loops[1:]), *positions[1:]]
    return next((rest[at:] for at, each in enumerate(rest) if each.loops), [])


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def line_of(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def column_of(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.col_offset) or 0


def start_of(instruction: dis.Instruction) -> tuple[int, int]:
    return line_of(instruction), column_of(instruction)


@functools.lru_cache(256)
def lines_of(code: CodeType, first: int, last: int) -> list[Line]:
    lines = itertools.groupby(filter(is_real, instructions_of(code)), line_of)
    return [list(line) for number, line in lines if first <= number <= last]


def header_of(code: CodeType, loop: Statement) -> Line:
    """Return the instructions that make the iterable of a `for`, or the test of a `while`."""
    header = itertools.chain(*lines_of(code, loop.header, max(loop.header, loop.body - 1)))
    return list(itertools.takewhile(lambda each: each.opname != "FOR_ITER", header))


@functools.lru_cache(256)
def statements_in(code: CodeType) -> list[Statement]:
    """Return the loops in the order of their lines."""
    found: dict[int, Statement] = {}
    for loop in loops_in(code):
        # A `return` has copies of the exits of the blocks around the loop, which have those blocks' lines.
        repeated = reachable(inverse_of(graph_of(code)), [loop[-1].offset], [loop[0].offset])
        lines = [line for each in loop if each.offset in repeated and (line := line_of(each))]
        header, is_for = min(lines), loop[0].opname == "FOR_ITER"
        if loop[0].opname == "SEND":
            continue
        # A `while` may have its test twice, and then `continue` makes a second loop of it.
        last = max(*lines, found[header].last if header in found else 0)
        before = (
            each for each in instructions_of(code)[::-1] if each.offset < loop[0].offset and line_of(each)
        )
        heading = list(itertools.takewhile(lambda each: header <= line_of(each) <= last, before))[::-1]  # noqa: B023
        body = min((each for each in lines if each > max([header, *map(line_of, heading)])), default=header)
        start = [*heading, loop[0]][0].offset
        found[header] = Statement(header, body, last, start, tuple(targets_of(loop)) if is_for else None)
    return sorted(found.values())


@functools.lru_cache(256)
def _times_named(code: CodeType, name: str, end: int) -> int:
    return sum(each.argval == name for each in instructions_of(code) if each.offset < end)


@functools.lru_cache(1024)
def _around(code: CodeType, line: int, after_line: int) -> tuple[Statement, ...]:
    loops = reversed(statements_in(code))
    return tuple(each for each in loops if each.holds(line) and each.header > after_line)


@functools.lru_cache(256)
def _is_the_scripts(code: CodeType, module: object) -> bool:
    return is_own_module(module)
