"""Finds where a script calls `save` with metrics, from its bytecode."""

import dis
import functools
import re
import sys
from types import CodeType, FrameType

from reknit.worker.loops.control_flow import (
    exception_entries,
    graph_of,
    instruction_at,
    instructions_of,
    reachable,
)
from reknit.worker.loops.fixed_loops import LOGGING
from reknit.worker.loops.loop_code import increments_in
from reknit.worker.loops.script_functions import Functions, callers_of, functions_of, names_in
from reknit.worker.loops.script_loops import (
    FramePosition,
    Line,
    Statement,
    header_of,
    line_of,
    lines_of,
    statements_in,
)

_NAMES_A_RANK = re.compile(
    r"rank|chief|master|main_|_main|is_?main|primary|leader|_zero|process|gpu|device|worker", re.I
)


def lines_before_save(frame: FrameType, loop: Statement, end: int) -> frozenset[int]:
    """Return the lines that may change something on the way to a `save` before line `end`, if there is one.

    A line outside any `if` is taken to give the same in a restart, unless it counts or reads a batch,
    or the round always saves.
    """
    code, lines, functions = frame.f_code, lines_of(frame.f_code, loop.body, end - 1), functions_of(frame)
    if not (saves := _saves_among(lines, code, functions)):
        return frozenset()
    graph, first = graph_of(code, with_handlers=False), lines[0][0].offset

    def is_optional(line: Line) -> bool:
        ends = {loop.start, *(each.offset for each in line)}
        return any(line_of(instruction_at(code, each)) == end for each in reachable(graph, [first], ends))

    always_saves = not all(map(is_optional, saves))
    reading = _names_leading_to({"next"}, functions)
    changing = (
        line
        for line in lines
        if always_saves or is_optional(line) or increments_in(line) or reading.intersection(names_in(line))
    )
    found = {line_of(line[0]) for line in changing if line[0].offset <= saves[-1][0].offset}
    header = set(names_in(header_of(code, loop)))
    reads_at_header = loop.targets is not None and (
        "zip" in header or header.isdisjoint({"range", "trange", "steps"})
    )
    return frozenset(found | {loop.header} if reads_at_header else found)


def first_line_of_work(frame: FrameType, loop: Statement) -> int:
    """Return where a round begins to compute or apply its gradients, or else its first line."""
    working = _names_leading_to({"backward", "apply_gradients", "train_on_batch"}, functions_of(frame))
    lines = lines_of(frame.f_code, loop.body, loop.last)
    return next((line_of(each[0]) for each in lines if working.intersection(names_in(each))), loop.body)


def _names_leading_to(names: set[str], functions: Functions) -> set[str]:
    direct = (each for each in functions if names.intersection(each.co_names))
    return names | {each.co_name for each in callers_of(direct, functions)}


def saves_before_next_loop(positions: list[FramePosition]) -> bool:
    """Return whether a `save` follows the outermost of these loops, and more steps may follow that."""
    has_saved = False
    for position in _from_outermost_loop(positions):
        code, functions = position.frame.f_code, functions_of(position.frame)
        stepping = _names_leading_to({"advance"}, functions)
        for line in lines_of(code, position.frame.f_lineno + 1, sys.maxsize):
            if not any(each.holds(line_of(line[0])) for each in position.loops):
                if has_saved and stepping.intersection(names_in(line)):
                    return True
                has_saved |= bool(_saves_among([line], code, functions))
    return False


def goes_on_after(positions: list[FramePosition], entry: tuple[FrameType, int]) -> bool:
    """Return whether the block may change the state when the outermost of these loops has ended."""
    for position in _from_outermost_loop(positions):
        frame, code = position.frame, position.frame.f_code
        last = position.loops[-1].last if position.loops else frame.f_lineno
        rest = lines_of(code, last + 1, sys.maxsize)
        if frame is entry[0] and _is_in_block(code, position.offset, entry[1]):
            rest = [line for line in rest if any(_is_in_block(code, each.offset, entry[1]) for each in line)]
        if any(_may_change(line) and LOGGING.isdisjoint(names_in(line)) for line in rest):
            return True
    return False


def _from_outermost_loop(positions: list[FramePosition]) -> list[FramePosition]:
    return positions[max(at for at, each in enumerate(positions) if each.loops) :]


def _may_change(line: Line) -> bool:
    return any(each.opname.startswith(("CALL", "STORE_")) for each in line)


def _is_in_block(code: CodeType, offset: int, line: int) -> bool:
    """Return whether an exception there would come to the `with` statement in this line."""
    for each in exception_entries(code):
        if each.start <= offset < each.end:
            return line_of(instruction_at(code, each.target)) == line or _is_in_block(code, each.target, line)
    return False


def saves_ahead(frames: list[FrameType]) -> list[tuple[FrameType, int]]:
    """Return the lines that may save after those at which the frames stand, from the innermost on."""
    found = []
    for frame in frames:
        code, line = frame.f_code, frame.f_lineno
        ended = (each.last for each in statements_in(code) if each.header <= line < each.body)
        lines = lines_of(code, max(ended, default=line - (frame is frames[0])) + 1, sys.maxsize)
        found += [
            (frame, each)
            for each in sorted({line_of(one[0]) for one in _saves_among(lines, code, functions_of(frame))})
        ]
    return found


def saves_from(position: FramePosition, line: int) -> bool:
    """Return whether a round of the innermost loop may save in that line or a later one."""
    code = position.frame.f_code
    return bool(
        _saves_among(lines_of(code, line, position.loops[0].last), code, functions_of(position.frame))
    )


def saves_on_some_ranks(frame: FrameType) -> bool:
    """Return whether a `save` stands under a test such as `if rank == 0`."""
    functions = functions_of(frame) | {frame.f_code}
    for code in _saving_among(functions):
        lines = lines_of(code, 0, sys.maxsize)
        saves = [line[0].offset for line in _saves_among(lines, code, functions)]
        tests = (line for line in lines if any(map(_NAMES_A_RANK.search, names_in(line))))
        jumps = (each for line in tests for each in line if "JUMP" in each.opname and "IF" in each.opname)
        if any(_may_pass_by(code, jump, save) for jump in jumps for save in saves):
            return True
    return False


def _may_pass_by(code: CodeType, jump: dis.Instruction, save: int) -> bool:
    """Return whether just one side of a jump leads to the `save`, before any loop goes round."""
    graph = graph_of(code, with_handlers=False)
    forward = {offset: [each for each in later if each > offset] for offset, later in graph.items()}
    sides = (each > jump.offset and save in reachable(forward, [each]) for each in graph[jump.offset])
    return sorted(sides) == [False, True]


def _saves_among(lines: list[Line], code: CodeType, functions: Functions) -> list[Line]:
    names = {each.co_name for each in _saving_among(functions)}
    return [line for line in lines if _passes_metrics(code, line) or names.intersection(names_in(line))]


@functools.lru_cache(16)
def _saving_among(functions: Functions) -> Functions:
    saving = (each for each in functions if "save" in each.co_names)
    return callers_of((each for each in saving if _passes_metrics(each, instructions_of(each))), functions)


def _passes_metrics(code: CodeType, instructions: Line) -> bool:
    """Return whether a call has the keyword `metrics`, as `save` does."""
    # Python 3.11's `dis` does not look up the names of keywords.
    names = (
        code.co_consts[each.arg or 0] for each in instructions if each.opname in ("KW_NAMES", "LOAD_CONST")
    )
    return ("metrics",) in names and "save" in code.co_names
