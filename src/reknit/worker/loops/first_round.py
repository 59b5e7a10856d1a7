"""Notices when a script comes to a loop that calls `advance`, and when it has skipped to its step there."""

import dis
import functools
import itertools
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from reknit.worker.loops.control_flow import instructions_of, is_real
from reknit.worker.loops.loop_code import stored_in
from reknit.worker.loops.script_functions import Functions, callers_of, functions_of, names_in
from reknit.worker.loops.script_loops import FramePosition, Statement, line_of, positions_from, statements_in
from reknit.worker.loops.skip_tests import split_round
from reknit.worker.loops.tracing import Tracer


class _Loop(NamedTuple):
    statement: Statement
    work: frozenset[int]
    """The instructions that only a round runs which is not skipped."""
    skips: bool
    """Whether it begins with a test such as `if i < done: continue`."""
    counters: frozenset[str]
    """The variables and attributes that it assigns before that test, as in `for self.epoch in`."""
    is_innermost: bool


class Listener(Protocol):
    @property
    def is_passing(self) -> bool:
        """Whether the present loop had ended before the checkpoint, so that its rounds are not reported."""

    def on_header(self, positions: list[FramePosition], *, has_test: bool) -> None:
        """A loop is about to begin. It `has_test` if that skips rounds."""

    def on_work(self, positions: list[FramePosition], *, is_step: bool) -> None:
        """A round has passed that test. If it `is_step`, nothing further is reported."""

    def on_end(self, positions: list[FramePosition]) -> None:
        """A loop has ended without a step."""


class FirstRound:
    def __init__(self, script: FrameType, entry_line: int, listener: Listener) -> None:
        """`script` has entered the run in that line."""
        self._entry = script, entry_line
        self._listener = listener
        functions = functions_of(script) | {script.f_code}
        self._leading = callers_of(filter(_calls_advance, functions), functions)
        self._begun: dict[tuple[FrameType, Statement], list[FramePosition]] = {}
        """The loops that the script is in."""
        self._in_work: set[tuple[FrameType, Statement]] = set()
        self._tracer: Tracer | None = None
        self._is_indirect = all(line_of(each) <= entry_line for each in _sites(script.f_code, self._leading))
        """Whether the block does not name the function with the loop, as in `trainers[name](run)`."""
        if self._leading:
            self._tracer = Tracer(self._on_event)
            self._tracer.follow(script)
            self._tracer.report_calls(is_wanted=True)  # The block may be on the line of its `with`.

    @property
    def is_waiting(self) -> bool:
        return self._tracer is not None

    @property
    def has_no_loop(self) -> bool:
        """Whether the script calls `advance` in no loop of its own."""
        return bool(self._leading) and not any(_loops_in(each, self._leading) for each in self._leading)

    @property
    def counters(self) -> set[str]:
        """The variables and attributes with which the script counts the rounds that it skips."""
        loops = (each for code in self._leading for each in _loops_in(code, self._leading))
        return set().union(*(each.counters for each in loops))

    def cancel(self) -> None:
        if tracer := self._tracer:
            self._tracer = None
            tracer.stop()
        self._begun, self._in_work = {}, set()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._tracer:
            return
        if event == "call" and frame.f_code in self._leading:
            if not (self._is_indirect and not self._begun and positions_from(frame.f_back, *self._entry)):
                self._tracer.follow(frame)
        elif event in ("line", "return"):
            code, line = frame.f_code, frame.f_lineno if event == "line" else 0
            may_lead = self._is_indirect and frame is self._entry[0]
            self._tracer.report_calls(is_wanted=may_lead or line in map(line_of, _sites(code, self._leading)))
            for key in reversed([key for key in self._begun if key[0] is frame and not key[1].holds(line)]):
                self._listener.on_end(self._begun.pop(key))
            for loop in _loops_in(code, self._leading):
                if loop.statement.holds(line) and (
                    frame is not self._entry[0] or loop.statement.header > self._entry[1]
                ):
                    self._on_line(frame, loop)

    def _on_line(self, frame: FrameType, loop: _Loop) -> None:
        key, statement = (frame, loop.statement), loop.statement
        if key not in self._begun:
            if not (self._tracer and (positions := self._positions(frame, loop))):
                return
            self._begun[key] = positions
            self._listener.on_header(positions, has_test=loop.skips)
        if frame.f_lineno < statement.body or self._listener.is_passing:
            self._in_work.discard(key)
        elif key not in self._in_work and (statement.body == statement.header or frame.f_lasti in loop.work):
            self._in_work.add(key)
            positions = self._begun[key]
            if loop.is_innermost:
                self.cancel()
            self._listener.on_work(positions, is_step=loop.is_innermost)

    def _positions(self, frame: FrameType, loop: _Loop) -> list[FramePosition]:
        found = positions_from(frame, *self._entry)
        while found and found[0].loops[0] != loop.statement:  # An inner loop is its first statement.
            found[0] = found[0]._replace(loops=found[0].loops[1:])
        return found


def _calls_advance(code: CodeType) -> bool:
    return "advance" in code.co_names and bool(_sites(code, frozenset()))


@functools.lru_cache(256)
def _sites(code: CodeType, leading: Functions) -> list[dis.Instruction]:
    """Return the instructions that name `advance`, or a function that leads to it."""
    names, found = {each.co_name for each in leading}, []
    for each, following in itertools.pairwise(filter(is_real, instructions_of(code))):
        # A progress bar's `advance` takes arguments.
        is_advance = each.argval == "advance" and "CALL" in following.opname and not following.arg
        if is_advance or not names.isdisjoint(names_in([each])):
            found.append(each)
    return found


@functools.lru_cache(256)
def _statements_to_advance(code: CodeType, leading: Functions) -> list[Statement]:
    lines = set(map(line_of, _sites(code, leading)))
    return [each for each in statements_in(code) if any(map(each.holds, lines))]


@functools.lru_cache(256)
def _loops_in(code: CodeType, leading: Functions) -> list[_Loop]:
    looping = callers_of((each for each in leading if _statements_to_advance(each, leading)), leading)
    statements, found = _statements_to_advance(code, leading), []
    for loop in statements:
        sites = [each for each in _sites(code, leading) if loop.holds(line_of(each))]
        inner = [each.header for each in statements if loop.header < each.header <= loop.last]
        work, test = split_round(code, loop, sites, min(inner, default=loop.last + 1))
        calls_a_loop = not {each.co_name for each in looping}.isdisjoint(names_in(sites))
        header = [each for each in instructions_of(code) if loop.header <= line_of(each) < loop.body]
        attributes = (each.argval for each in [*header, *test] if each.opname == "STORE_ATTR")
        counters = frozenset([*stored_in(test), *attributes])
        found.append(_Loop(loop, work, bool(test), counters, not (inner or calls_a_loop)))
    return found
