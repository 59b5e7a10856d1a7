"""Finds each `for` around `advance` that a restart would begin at its first item again.

A loop whose start the script computes, from the step or from the state, is trusted to begin at its place.
"""

import inspect
from collections.abc import Container
from types import CodeType, FrameType, ModuleType
from typing import Any

from reknit.errors import ConfigError
from reknit.state.own_code import is_own_module
from reknit.worker.loops import contents
from reknit.worker.loops.liveness import live_at
from reknit.worker.loops.operands import operands_of
from reknit.worker.loops.ranges import PROGRESS_BARS, source_of_range
from reknit.worker.loops.script_functions import names_in
from reknit.worker.loops.script_loops import (
    FramePosition,
    Line,
    Statement,
    header_of,
    lines_of,
    loops_of,
    outside,
    statements_in,
)
from reknit.worker.loops.self_placing import COUNTERS, SelfPlacing, counters_in, reads_the_step

_WRAPPERS = {"enumerate", "reversed", "itertools", *PROGRESS_BARS}
LOGGING = {"print", "log", "info", "debug", "set_description", "set_postfix", "add_scalar"}


def fixed_ranges(
    positions: list[FramePosition],
    entry: tuple[FrameType, int],
    of_state: Container[int],
    *,
    is_fed: bool,
    can_place: bool,
) -> list[Statement]:
    """Return those that `Ranges` can take to their place, and raise for any other.

    `of_state` has the identities of the state's objects. With `is_fed`, a saved input may be read.
    """
    found, is_trusted = [], False
    while positions:
        frame, loop = positions[0].frame, positions[0].loops[0]
        placing = SelfPlacing(positions, entry, of_state)
        positions = outside(positions)
        if placing.skips():
            break
        if loop.targets is None:
            is_placed = placing.tests_its_place()
        elif can_place and source_of_range(frame, loop):
            has_start = placing.computes_its_start()
            shrinks = not has_start and placing.counts_what_is_left()
            if shrinks and placing.has_a_limit() and any(each.targets for _, each in loops_of(positions)):
                raise _refusal(frame, loop)
            is_placed = shrinks or has_start
            found += [] if is_placed else [loop]
        else:
            is_placed = placing.computes_its_items()
            if not (is_placed or is_trusted) and _begins_anew(frame, loop, is_fed=is_fed):
                raise _refusal(frame, loop)
        if is_placed and placing.needs_earlier_epochs():
            break
        is_trusted |= is_placed
    return found


def _refusal(frame: FrameType, loop: Statement) -> ConfigError:
    return ConfigError(
        f"A restart would begin the loop in line {loop.header} of {frame.f_code.co_filename} at its first "
        "item again. In place of calling `advance`, loop over `run.steps(n)`, or over `run.epochs(n)` and "
        "`run.batches(data)`. Or skip to `run.step` with `itertools.islice`."
    )


def _begins_anew(frame: FrameType, loop: Statement, *, is_fed: bool) -> bool:
    """It does no harm to an endless loop that never reads its items."""
    code, header = frame.f_code, header_of(frame.f_code, loop)
    is_harmless = _is_endless(code, loop, header) and not _reads_its_items(code, loop)
    return not is_harmless and _has_fixed_items(header, frame, is_fed=is_fed)


def _has_fixed_items(header: Line, frame: FrameType, *, is_fed: bool) -> bool:
    if next((each for each in names_in(header) if each not in _WRAPPERS), None) in COUNTERS:
        return True
    return all(
        _has_no_place(each, is_fed=is_fed) for each, is_owner in operands_of(header, frame) if not is_owner
    )


def _has_no_place(value: Any, *, is_fed: bool) -> bool:
    """Return whether a loop over this value, or over what it returns, always begins at the beginning."""
    kind, module = type(value), str(getattr(value, "__module__", None))
    if kind in (int, float, bool, str, range, ModuleType, *contents.CONTAINERS) or contents.is_tensor(value):
        return True
    if inspect.isfunction(value) and is_own_module(module):
        has_for = any(each.targets is not None for each in statements_in(value.__code__))
        return inspect.isgeneratorfunction(value) and has_for and not is_fed
    if inspect.isgenerator(value) and value.gi_frame:
        return str(value.gi_frame.f_globals.get("__name__")).startswith("rich.")
    if kind.__module__.startswith("tqdm"):
        return _has_no_place(value.iterable, is_fed=is_fed)
    if kind.__module__.startswith("tensorflow.python.data"):
        return not is_fed and hasattr(kind, "as_numpy_iterator")
    is_a_helper = module.partition(".")[0] in ("builtins", "itertools", "tqdm", "rich", "numpy")
    return inspect.isbuiltin(value) or (callable(value) and is_a_helper)


def _reads_its_items(code: CodeType, loop: Statement) -> bool:
    """Return whether the loop uses its variables for more than a message."""
    lines = lines_of(code, loop.body, loop.last)
    live = live_at(code, lines[0][0].offset) if lines else None
    read = (names for line in lines if LOGGING.isdisjoint(names := set(names_in(line))))
    return bool(set(loop.targets or ()) & set().union(*read, live.shared if live else ()))


def _is_endless(code: CodeType, loop: Statement, header: Line) -> bool:
    """Return whether something else ends the loop, such as `if run.step >= n: break`."""
    lines = lines_of(code, loop.body, loop.last)
    counters = counters_in(code, loop)
    tests = (line for line in lines if any(each.opname == "COMPARE_OP" for each in line))
    limits = (line for line in tests if all(each.argrepr != "%" for each in line))
    has_limit = any(reads_the_step(line) or counters.intersection(names_in(line)) for line in limits)
    return has_limit or bool({"count", "cycle", "repeat"}.intersection(names_in(header)))
