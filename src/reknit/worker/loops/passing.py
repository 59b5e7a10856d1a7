"""Hears when a script has passed lines that only some ranks may run."""

import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from reknit.worker.loops.tracing import Tracer


class PassedLines:
    def __init__(self, lines: list[tuple[FrameType, int]], on_passed: Callable[[], object]) -> None:
        """Call `on_passed` once for each line, in order, whether the script runs it or goes around it."""
        self._lines = lines
        self._on_passed = on_passed
        self._starts = {frame: frame.f_lineno for frame, _ in lines}
        self._has_raised = False
        self._tracer = Tracer(self._on_event)
        for frame in self._starts:
            self._tracer.follow(frame)

    @property
    def is_waiting(self) -> bool:
        return bool(self._lines)

    def cancel(self) -> None:
        self._lines, self._starts = [], {}
        self._tracer.stop()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "exception":
            self._has_raised |= argument[0] is not StopIteration
            return
        has_left = event == "return" or frame.f_lineno < self._starts[frame]
        if self._has_raised and (has_left or sys.exception()):  # The other ranks may not get here.
            if has_left:
                self.cancel()
            return
        self._has_raised = False
        inner = list(itertools.takewhile(lambda each: each is not frame, self._starts))
        while self._lines:
            owner, line = self._lines[0]
            if not (owner in inner or (owner is frame and (has_left or frame.f_lineno > line))):
                return
            del self._lines[0]
            self._on_passed()
        self.cancel()
