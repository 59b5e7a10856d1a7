"""Works out the settings that a script's instructions read, such as `args.every`, without running them."""

import builtins
import dis
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_functions import called_from, functions_of, names_in

VARIABLE_LOADS = "LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF"
CONSTANT_LOADS = "LOAD_CONST", "LOAD_SMALL_INT"


def codes_of(frames: list[FrameType]) -> set[CodeType]:
    """Return the code of these frames, and of the script's functions that they name."""
    codes = {each.f_code for each in frames}
    for frame in frames:
        codes |= called_from(names_in(instructions_of(frame.f_code)), functions_of(frame))
    return codes


def variable_in(frames: list[FrameType], name: str) -> Any:
    """Return what a name stands for in the innermost frame that has it, or None."""
    scopes = (Scope.of(each, is_module=is_module) for each in frames[::-1] for is_module in (None, True))
    values = (each.get(name) for each in scopes)
    return next((each for each in values if each is not None), getattr(builtins, name, None))


def value_or_none(instructions: list[dis.Instruction], frames: list[FrameType]) -> Any:
    with suppress(Exception):  # A property or a key of the script's may raise anything.
        return _value_of(instructions, frames)
    return None


def operands_of(line: list[dis.Instruction], frame: FrameType) -> Iterator[tuple[Any, bool]]:
    """Yield the values that a line names, such as `args` and `args.size`, and whether a dot follows each."""
    for at, each in enumerate(line):
        if any(names_in([each])) and (value := value_or_none(line[: at + 1], [frame])) is not None:
            yield value, any(one.opname in ("LOAD_ATTR", "LOAD_METHOD") for one in line[at + 1 : at + 2])


def _value_of(instructions: list[dis.Instruction], frames: list[FrameType]) -> Any:
    """Return what the last instructions compute, if that is a number, a setting or the length of one.

    A function's argument is taken for the variable of the same name in the frames.
    """
    *before, last = instructions
    if last.opname in CONSTANT_LOADS:
        return last.argval
    if last.opname.startswith(VARIABLE_LOADS):
        *_, name = names_in([last])
        return variable_in(frames, name)
    if last.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return getattr(_value_of(before, frames), last.argval)
    if (last.opname == "BINARY_SUBSCR" or last.argrepr == "[]") and before[-1].opname in CONSTANT_LOADS:
        return _value_of(before[:-1], frames)[before[-1].argval]
    if last.opname == "CALL" and "len" in names_in(before[-4:]):
        return len(_value_of(before, frames))
    return None
