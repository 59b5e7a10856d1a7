"""Takes a `for` over a fixed `range` around `advance` back to its place, as in `for step in range(n)`."""

import bisect
import functools
import itertools
import sys
from collections.abc import Callable, Container, Iterator
from types import FrameType, ModuleType
from typing import Any

from reknit.errors import StateError
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.loop_code import stored_in
from reknit.worker.loops.operands import operands_of, variable_in
from reknit.worker.loops.passes import Place
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_functions import names_in
from reknit.worker.loops.script_loops import (
    FramePosition,
    Line,
    Statement,
    header_of,
    line_of,
    loops_of,
    names_of_loops,
)

PROGRESS_BARS = {"tqdm", "track"}
_MAKERS = "range", "trange"
_Round = tuple[int, bool]
"""A loop's number, and whether that round is done."""


class Ranges:
    def __init__(self, saved: Place) -> None:
        self._saved = saved
        self._unseen = {name for name, each in saved.items() if each}
        """The loops that the checkpoint stands in, until the script comes to them."""
        self.place: Place = saved
        """For each loop that has called `advance`, its round, or None if it has ended."""

    def take_on(self, positions: list[FramePosition], fixed: Container[Statement]) -> None:
        loops = zip(names_of_loops(positions), loops_of(positions), strict=True)
        for name, (position, loop) in loops:
            if loop in fixed and name not in self.place:
                if self._unseen:
                    raise StateError(
                        f"The script has been edited, so the loop in line {loop.header} of "
                        f"{position.frame.f_code.co_filename} is not known to be the checkpoint's. Make it "
                        "begin at its place, as in `range(run.step, total)`, or undo the edit."
                    )
                self.place = self.place | {name: None}

    def note(self, positions: list[FramePosition], *, is_done: bool) -> None:
        """Note the rounds that the loops are in. That of the innermost `is_done`, or is about to be run."""
        if self.place:
            now: dict[str, Any] = {}
            for name, (position, loop) in zip(names_of_loops(positions), loops_of(positions), strict=True):
                number = loop.targets and Scope.of(position.frame).get(loop.targets[0])
                now[name] = number, is_done and not now
            self.place = {name: now.get(name) for name in self.place}

    def end(self) -> None:
        """Note that the script has gone on to another kind of loop."""
        self.place = dict.fromkeys(self.place)

    @property
    def has_unseen(self) -> bool:
        return bool(self._unseen)

    def places(self, positions: list[FramePosition]) -> bool:
        return names_of_loops(positions)[0] in self._saved

    def begin(self, positions: list[FramePosition]) -> None:
        """Give a loop that is about to begin only what is left of its range."""
        name, frame = names_of_loops(positions)[0], positions[0].frame
        if name not in self._saved or not (source := source_of_range(frame, positions[0].loops[0])):
            return
        self._unseen.discard(name)
        place = self._saved[name]
        if source not in _MAKERS:
            _skip_in_variable(frame, source, place)
            return
        operands = operands_of(header_of(frame.f_code, positions[0].loops[0]), frame)
        modules = (vars(each) for each, _ in operands if type(each) is ModuleType and source in vars(each))
        names = [frame.f_globals, *(modules if source == "trange" else ())][-1]
        make = names.get(source, range)

        def make_rest(*arguments: Any, **options: Any) -> Any:
            whole = make(*arguments, **options)
            if sys._getframe(1) is not frame:  # Another thread may call it meanwhile.
                return whole
            if make is range:
                del names[source]
                return _rest_of(whole, place)
            names[source] = make
            return _skip_in(whole, place)

        names[source] = make_rest


def source_of_range(frame: FrameType, loop: Statement) -> str | None:
    """Return `range` or `trange` if a loop calls it, or the variable with its range or progress bar."""
    code = frame.f_code
    stored = stored_in([each for each in instructions_of(code) if loop.holds(line_of(each))])
    if [stored.count(each) for each in loop.targets or ()] != [1]:
        return None
    header = header_of(code, loop)
    # Often only one rank has a bar, as in `tqdm(range(n)) if rank == 0 else range(n)`.
    jumps = [-1, *(at for at, each in enumerate(header) if "JUMP" in each.opname)]
    if len(jumps) == 3 and "IF" not in header[jumps[2]].opname and "CALL" in header[jumps[2] - 1].opname:
        sources = {
            _source_in(each, frame) for each in (header[jumps[1] + 1 : jumps[2]], header[jumps[2] + 1 :])
        }
        if sources != {None}:
            return sources.pop() if len(sources) == 1 else None
    return _source_in(header, frame)


def _source_in(line: Line, frame: FrameType) -> str | None:
    loads = [(name, each.opname) for each in line for name in names_in([each])]
    dotted = [*itertools.takewhile(lambda each: each[1] in ("LOAD_ATTR", "LOAD_METHOD"), loads[1:])]
    if dotted and dotted[-1][0] == "trange" and type(variable_in([frame], loads[0][0])) is ModuleType:
        return "trange"
    if dotted and dotted[-1][0] in PROGRESS_BARS:  # As in `rich.progress.track(range(n))`.
        loads = loads[len(dotted) :]
    loads = [each for each in loads if each[0] not in PROGRESS_BARS]
    if not loads or [name for name, _ in loads].count(name := loads[0][0]) > 1:
        return None
    if name in _MAKERS:
        is_global = loads[0][1] in ("LOAD_GLOBAL", "LOAD_NAME")
        return name if is_global and (name in frame.f_globals) == (name == "trange") else None
    value = variable_in([frame], name)
    whole = value.iterable if type(value).__module__.startswith("tqdm") else value
    return name if len([*names_in(line)]) == 1 and type(whole) is range else None


def _skip_in_variable(frame: FrameType, name: str, place: _Round | None) -> None:
    if type(whole := variable_in([frame], name)) is range:
        scope = Scope.of(frame, is_module=None if Scope.of(frame).get(name) is whole else True)
        _lend_rest(whole, place, functools.partial(scope.assign, name))
    else:
        _skip_in(whole, place)


def _skip_in(bar: Any, place: _Round | None) -> Any:
    bar.n += len(bar.iterable) - len(_rest_of(bar.iterable, place))
    _lend_rest(bar.iterable, place, functools.partial(setattr, bar, "iterable"))
    return bar


def _lend_rest(whole: range, place: _Round | None, assign: Callable[[object], None]) -> None:
    """Put the rest where the range is, until the loop has taken it."""

    def rest() -> Iterator[int]:
        assign(whole)
        yield from _rest_of(whole, place)

    assign(rest())


def _rest_of(whole: range, place: _Round | None) -> range:
    """Return the numbers from that round's on, or those after it. An edited range may lack that one."""
    if not place:
        return range(0)
    number, is_done = place
    find = bisect.bisect_right if is_done else bisect.bisect_left
    return whole[find(whole, number * whole.step, key=lambda each: each * whole.step) :]
