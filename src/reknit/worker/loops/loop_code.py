"""Reads the loops that a frame stands in from its bytecode."""

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

from reknit.worker.loops.control_flow import exception_entries, instruction_at, instructions_of, is_real

Loop = list[dis.Instruction]
"""From the loop's first instruction to its last jump back."""

_VARIABLE_STORES = "STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL"


@functools.lru_cache(256)
def loops_in(code: CodeType) -> list[Loop]:
    """Return the loops, with the outer ones first."""
    instructions = instructions_of(code)
    heads = {each.offset for each in instructions if each.opname in ("FOR_ITER", "SEND")}
    ends = {}
    for each in instructions:
        if each.opcode in dis.hasjrel and each.argval < each.offset:
            start = next(one for one in instructions if one.offset >= each.argval and is_real(one)).offset
            if start in heads or each.offset < _first_handler(code):
                ends[start] = each.offset
    return [[each for each in instructions if start <= each.offset <= ends[start]] for start in sorted(ends)]


def current(frame: FrameType) -> dis.Instruction:
    return instruction_at(frame.f_code, frame.f_lasti)


def loops_around(frame: FrameType) -> list[Loop]:
    """Return the loops in whose body a frame stands."""
    code, offset = frame.f_code, current(frame).offset
    while offset >= _first_handler(code):
        guarded = (each for each in exception_entries(code) if each.start < each.target <= offset)
        offset = max(guarded, key=lambda each: each.target).start
    return [
        loop
        for loop in loops_in(frame.f_code)
        if loop[0].offset <= offset <= loop[-1].offset and loop is not loop_at(frame)
    ]


def loop_at(frame: FrameType) -> Loop | None:
    """Return the `for` or the `yield from` that is asking for its next item."""
    now = current(frame)
    is_asking = now.opname in ("FOR_ITER", "SEND")
    return next((each for each in loops_in(frame.f_code) if is_asking and each[0] is now), None)


def targets_of(loop: Loop) -> list[str]:
    """Return the variables that a `for` assigns."""
    body = filter(is_real, loop[1:] if loop[0].opname == "FOR_ITER" else [])
    return stored_in(
        list(itertools.takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), body))
    )


def stored_in(instructions: list[dis.Instruction]) -> list[str]:
    stores = (each for each in instructions if each.opname.startswith(_VARIABLE_STORES))
    return [
        name
        for each in stores
        for name in (
            each.argval[: each.opname.count("STORE")] if type(each.argval) is tuple else [each.argval]
        )
    ]


def increments_in(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Return the store that ends each `+=`."""
    found, is_pending = [], False
    for each in instructions:
        is_pending |= each.opname == "BINARY_OP" and each.argrepr == "+="
        if is_pending and each.opname.startswith("STORE"):
            found.append(each)
            is_pending = False
    return found


def handler_of(frame: FrameType) -> list[dis.Instruction]:
    """Return the `except` clause that a frame stands in, or else the one that guards its instruction."""
    offset = current(frame).offset
    guarding: list[dis.Instruction] = []
    for entry in exception_entries(frame.f_code):
        rest = (each for each in instructions_of(frame.f_code) if each.offset >= entry.target)
        clause = list(itertools.takewhile(lambda each: each.opname != "POP_EXCEPT", rest))
        if clause[1:] and clause[0].opname == "PUSH_EXC_INFO" and clause[1].opname != "WITH_EXCEPT_START":
            if entry.target <= offset <= clause[-1].offset:
                return clause
            guarding = clause if entry.start <= offset < entry.end else guarding
    return guarding


def _first_handler(code: CodeType) -> int:
    """Return where the handlers begin, which newer Pythons put after all other code."""
    targets = (each.target for each in exception_entries(code) if sys.version_info >= (3, 12))
    return int(min(targets, default=sys.maxsize))
