"""Has a `save` before a round's step hold what the round began with, since a restart runs it from its top.

The code up to that `save` may validate, count, or step a plateau scheduler.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

from reknit.worker.loops.randomness import script_states, set_global_states
from reknit.worker.loops.script_loops import FramePosition
from reknit.worker.loops.tracing import Tracer

Rewind = Callable[[], AbstractContextManager[None]]


class RoundTop:
    def __init__(
        self,
        at: FramePosition,
        lines: frozenset[int],
        remember: Callable[[], list[Rewind]],
        *,
        at_exit: bool,
        after_lines: Callable[[], object] | None,
        on_left: Callable[[bool], object] | None,
    ) -> None:
        """Call `remember` before the first of these lines, or `at_exit` if the loop has no further round.

        Most rounds run none of the lines, and so cost little. `after_lines` hears when a round is past them,
        and `on_left` when the loop ends before that. It is told whether the round had not begun.
        """
        self._loop, frame = at.loops[0], at.frame
        self._lines = lines
        self._at_exit = at_exit
        self._remember = remember
        self.after_lines = after_lines if lines else None
        self._on_left = on_left
        self._has_begun = not at.loops[0].holds(frame.f_lineno)
        self._states = script_states() if lines or at_exit else None
        self._rewinds: list[Rewind] = []
        self._tracer = Tracer(self._on_event)
        self._tracer.follow(frame)
        self._on_event(frame, "top", None)

    def cancel(self) -> None:
        self.after_lines = None
        self._tracer.stop()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        now = script_states()
        set_global_states(self._states or now)
        try:
            with ExitStack() as stack:
                for each in self._rewinds:
                    stack.enter_context(each())
                yield
        finally:
            set_global_states(now)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        has_left = event == "return" or not self._loop.holds(frame.f_lineno)
        is_past = event == "line" and frame.f_lineno > max(self._lines, default=self._loop.body - 1)
        self._has_begun |= not has_left and frame.f_lineno >= self._loop.body
        if event == "exception" and argument[0] is not StopIteration:
            self._on_left = None
        if not self._rewinds and (self._at_exit if has_left else frame.f_lineno in self._lines):
            self._rewinds = self._remember()
        if has_left or is_past or (self._rewinds and self._has_begun and not self.after_lines):
            after_lines = self.after_lines
            self.cancel()
            if has_left and self._on_left:
                self._on_left(not self._has_begun)
            elif after_lines and not has_left:
                after_lines()
