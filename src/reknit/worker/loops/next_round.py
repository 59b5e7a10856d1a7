"""Waits after `advance` until the script is back at the top of its loop, which is where a restart begins.

A save at `advance` itself would lose what follows that call, such as a validation or a scheduler's step.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from reknit.worker.loops.control_flow import instruction_at, instructions_of
from reknit.worker.loops.script_loops import FramePosition, Statement, is_generator, line_of, outside
from reknit.worker.loops.tracing import Tracer

_PROGRESS_BARS = "tqdm", "rich"


class Stop(NamedTuple):
    """Where the wait has ended."""

    positions: list[FramePosition]
    """From the loop that the script is at, outwards."""
    has_left: bool
    """Whether it has just left that loop, and is not about to go round."""


class NextRound:
    def __init__(
        self,
        positions: list[FramePosition],
        then: Callable[[Stop], object],
        *,
        is_pass_over: bool = False,
        has_counters: bool = False,
    ) -> None:
        """`is_pass_over` says that the step may be the last of its epoch.

        `has_counters` says that the state has whole numbers, of which one may be the epoch.
        """
        self.is_waiting = True
        self._positions = positions
        self._then = then
        self._is_pass_over = is_pass_over
        self._has_counters = has_counters
        self._is_asking = self._has_read_ahead = self._has_raised = False
        self._tracer = Tracer(self._on_event)
        for each in positions:
            self._tracer.follow(each.frame)

    def cancel(self) -> None:
        self.is_waiting = False
        self._tracer.stop()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        position = self._positions[0]
        if self._has_raised and event == "line" and frame is position.frame:
            self._has_raised = _is_unwinding(frame)  # Perhaps only this rank has caught an exception.
        if event == "call":
            self._on_call(frame)
        elif frame is not position.frame:
            return
        elif event == "exception":
            self._has_raised |= argument[0] is not StopIteration
        elif event == "return" or not position.loops[0].holds(frame.f_lineno):
            self._on_leaving(frame, event)
        # An exception that is raised at a NOP may pass the `with` block by.
        elif instruction_at(frame.f_code, frame.f_lasti).opname != "NOP":
            self._on_line(position, position.loops[0])

    def _on_line(self, position: FramePosition, loop: Statement) -> None:
        frame = position.frame
        is_at_header = frame.f_lineno < loop.body
        if not (is_at_header or self._is_asking or frame.f_lasti <= position.offset):
            return
        if is_at_header and outside(self._positions) and not is_generator(frame):
            # If the epoch ends here, a script that goes to its place by the step would skip what follows.
            self._is_asking = True
            self._tracer.report_calls(is_wanted=True)
        elif self._has_read_ahead:
            self.cancel()
        else:
            self._end(has_left=False)

    def _on_call(self, callee: FrameType) -> None:
        """Act before the loop's iterator runs, since that may move a position or draw numbers."""
        if _moves_nothing(callee, self._positions[0].frame):
            return
        if self._is_pass_over:
            self._has_read_ahead = True
            self._tracer.report_calls(is_wanted=False)
        else:
            self._end(has_left=False)

    def _on_leaving(self, frame: FrameType, event: str) -> None:
        rest = [] if is_generator(frame) else outside(self._positions)
        if rest and not (self._has_counters and self._notes_its_epoch(rest[0])):
            self._positions = rest
            self._is_asking = self._has_read_ahead = self._is_pass_over = False
            self._tracer.report_calls(is_wanted=False)
            if rest[0].frame is frame:
                self._on_event(frame, event, None)
        elif self._has_raised:
            self.cancel()
        else:
            self._end(has_left=True)

    def _notes_its_epoch(self, outer: FramePosition) -> bool:
        """Return whether the top of an epoch writes its number down, so that a restart enters it again."""
        return _stores_before(outer.frame.f_code, outer.loops[0], outer.offset, self._positions[0].loops[0])

    def _end(self, *, has_left: bool) -> None:
        self.cancel()
        self._then(Stop(self._positions, has_left))


def _is_unwinding(frame: FrameType) -> bool:
    return (
        sys.exception() is not None or instruction_at(frame.f_code, frame.f_lasti).opname == "PUSH_EXC_INFO"
    )


def _moves_nothing(callee: FrameType, loop: FrameType) -> bool:
    """Return whether a call asks for the step or a length, or is the work of a progress bar.

    Often only one rank has a bar, and all must save at the same line.
    """
    for frame, _ in traceback.walk_stack(callee):
        if frame is loop:
            break
        module = str(frame.f_globals.get("__name__"))
        is_bar = module.partition(".")[0] in _PROGRESS_BARS and (frame is callee or not is_generator(frame))
        if is_bar or module == "reknit.worker.run" or frame.f_code.co_name == "__len__":
            return True
    return False


@functools.lru_cache(64)
def _stores_before(code: CodeType, outer: Statement, offset: int, inner: Statement) -> bool:
    end = inner.start if outer.start < inner.start <= offset and outer.holds(inner.header) else offset
    top = (each for each in instructions_of(code) if each.offset < end and outer.holds(line_of(each)))
    return any(each.opname in ("STORE_SUBSCR", "STORE_ATTR") for each in top)
