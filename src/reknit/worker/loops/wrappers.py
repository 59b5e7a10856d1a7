"""Finds the iterators that a script has wrapped around a loop, whose own counts are in no checkpoint."""

import ctypes
import gc
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

from reknit.errors import ConfigError
from reknit.state.heap import objects_of_types, refers_to
from reknit.state.inputs import ResumableInput, input_of
from reknit.worker.loops.control_flow import instruction_at, instructions_of, variable_passed_on

_COUNTERS = {enumerate, zip, itertools.islice}
_COLLECTS = "LIST_APPEND", "SET_ADD", "MAP_ADD"


def enumerates_around(loop: Iterator[Any]) -> list[Iterator[Any]]:
    """Return each `enumerate` that counts a loop's batches one by one. Raise if anything else counts them."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    between = list(itertools.takewhile(lambda frame: frame.f_code.co_flags & inspect.CO_GENERATOR, callers))

    def is_loop(each: Any) -> bool:
        """Return whether it is the loop, or a generator such as tqdm's that is now asking the loop."""
        return each is loop or (type(each) is GeneratorType and each.gi_frame in between)

    def passes_batches_on(frame: FrameType) -> bool:
        if frame is not between[0] and frame.f_globals.get("__name__") == "rich.progress":
            return True  # Its `track` yields from a call, whose result is in no variable.
        name = variable_passed_on(frame.f_code, frame.f_lasti)
        return name is not None and is_loop(frame.f_locals.get(name))

    def has_its_batches(each: Any) -> bool:
        if each is loop or not is_loop(each):
            return each is loop
        return all(map(passes_batches_on, between[: between.index(each.gi_frame) + 1]))

    found = [each for each in objects_of_types(_COUNTERS) if refers_to(each, is_loop, 3)]
    for each in found:
        if not (type(each) is enumerate and any(map(has_its_batches, gc.get_referents(each)))):
            raise ConfigError(
                f"`{type(each).__name__}` would start anew when `run.batches` resumes in mid-epoch. Only "
                "`enumerate` may count its batches, directly or around a progress bar. "
                "To end it early, use `break`. To read two loaders, write run.batches(zip(a, b))."
            )
    return found


def advance_count(counter: Iterator[Any], items: int) -> None:
    """Move an `enumerate` on without reading from it, since the generator in it may be running."""
    count = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if count.value != counter.__reduce__()[1][1]:
        raise ConfigError("This Python's `enumerate` cannot be resumed. Count the batches in a variable.")
    count.value += items


def check_epochs(frame: FrameType) -> None:
    """Raise if anything counts the epochs that the generator of `frame` yields."""

    def is_loop(each: Any) -> bool:
        return type(each) is GeneratorType and each.gi_frame is frame

    for each in objects_of_types(_COUNTERS):
        if any(map(is_loop, _iterators_in(each))):
            raise ConfigError(
                f"`{type(each).__name__}` would start anew when `run.epochs` resumes at a later epoch. "
                "Loop over `run.epochs` itself, and use the epoch as an index, as in rates[epoch]."
            )


def check_collector(caller: FrameType) -> None:
    """Raise if the code that asks for batches collects results where they cannot be saved."""
    is_generator = caller.f_code.co_name == "<genexpr>"
    frame = (is_generator and caller.f_back) or caller
    instructions, current = instructions_of(frame.f_code), instruction_at(frame.f_code, frame.f_lasti)
    if current.opname == "FOR_ITER":
        body = [each.opname for each in instructions if current.offset < each.offset < current.argval]
        is_collected = [name for name in body if name != "EXTENDED_ARG"][-2:][0] in _COLLECTS
    else:
        is_collected = is_generator and "next" not in frame.f_code.co_names
    if is_collected:
        raise ConfigError(
            "A comprehension over `run.batches` would lose its earlier results when it resumes in mid-epoch. "
            "Write a `for` loop that appends to a list or adds to a total."
        )


def _iterators_in(counter: Any) -> list[Any]:
    parts = gc.get_referents(counter)
    return [*parts, *(each for part in parts if type(part) is tuple for each in part)]


def inputs_zipped_before(frame: FrameType, objects: list[Any]) -> list[ResumableInput]:
    """Return the inputs that a `zip` reads before the generator of `frame`, and so one step early."""
    for each in objects_of_types({zip}):
        members: Any = each.__reduce__()[1]
        frames = [type(one) is GeneratorType and one.gi_frame for one in members]
        if frame in frames:
            return _inputs_among(members[: frames.index(frame)], objects)
    return []


def _inputs_among(iterators: tuple[Any, ...], objects: list[Any]) -> list[ResumableInput]:
    for iterator, each in itertools.product(iterators, objects):
        if not input_of(each) and (iterator is each or iterator is getattr(each, "_iterator", None)):
            raise ConfigError(
                "`zip` reads this loader before the step ends, so a resumed run would skip a batch. "
                "Write zip(run.steps(total), loader), or loop over `run.batches(loader)`."
            )
    return list(filter(None, map(input_of, iterators)))
