"""Has a `save` with metrics between two steps hold the weights that were measured, on all ranks.

If only some ranks may call it, all meet after each place where they can, and hear there whether one has.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import CodeType, FrameType

from reknit.worker.loops.passing import PassedLines
from reknit.worker.loops.round_top import Rewind, RoundTop
from reknit.worker.loops.save_sites import lines_before_save, saves_ahead, saves_from, saves_on_some_ranks
from reknit.worker.loops.scopes import script_frames
from reknit.worker.loops.script_loops import FramePosition, Statement, positions_from
from reknit.worker.script_session import goes_on
from reknit.worker.session import Session


class MetricSaves:
    _script: FrameType

    def __init__(
        self,
        session: Session,
        remember: Callable[[], list[Rewind]],
        is_unchanged: Callable[[bool], bool],
        save_between_steps: Callable[[], object],
    ) -> None:
        """`is_unchanged` says whether the state, with or without its inputs, is as the last step left it."""
        self.are_on_some_ranks = False
        self.has_asked = False
        """Whether this rank has called `save` since the last meeting."""
        self.top: RoundTop | None = None
        self._session = session
        self._remember = remember
        self._is_unchanged = is_unchanged
        self._save_between_steps = save_between_steps
        self._ahead: PassedLines | None = None
        self._loop: object = None
        self._meets_in_loop = False
        self._lines: dict[tuple[CodeType, Statement, int], frozenset[int]] = {}

    def enter(self, script: FrameType) -> None:
        self._script, self._entry_line = script, script.f_lineno
        if self._session.world_size > 1:
            # A rank that alone has imported the code with that call could not meet the others.
            is_unseen = not saves_on_some_ranks(script)
            self.are_on_some_ranks = not self._session.is_true_on_any_rank("enter the run", is_unseen)

    @property
    def will_meet(self) -> bool:
        return bool((self.top and self.top.after_lines) or (self._ahead and self._ahead.is_waiting))

    def leave_loop(self) -> None:
        """Meet after each line that may save, up to the next loop."""
        if self.are_on_some_ranks and (lines := saves_ahead(script_frames([self._script])[::-1])):
            self._ahead = PassedLines(lines, self._meet_at_top)

    def lines_before_save(self, position: FramePosition, loop: Statement, end: int) -> frozenset[int]:
        if (key := (position.frame.f_code, loop, end)) not in self._lines:
            self._lines[key] = lines_before_save(position.frame, loop, end)
        return self._lines[key]

    def begin_round(
        self,
        position: FramePosition,
        end: int,
        *,
        at_exit: bool = False,
        on_end: Callable[[], object] | None = None,
    ) -> None:
        """Get ready for a `save` before the line `end`, or `at_exit` for one after the loop.

        `on_end` hears if the loop's own test ends it.
        """

        def on_left(is_by_test: bool) -> None:
            if is_by_test and on_end:
                on_end()
            self.leave_loop()

        hears_end = on_end or self.are_on_some_ranks
        if (lines := self.lines_before_save(position, position.loops[0], end)) or at_exit or hears_end:
            after_lines = self._meet_at_top if self.are_on_some_ranks else None
            self.top = RoundTop(
                position,
                lines,
                self._remember,
                at_exit=at_exit,
                after_lines=after_lines,
                on_left=on_left if hears_end else None,
            )

    def cancel(self) -> None:
        for each in self._ahead, self.top:
            if each:
                each.cancel()
        self._ahead = self.top = None

    def save_if_unchanged(self, agree: Callable[[bool], bool]) -> None:
        """Save the last step, if all ranks `agree` that the work of the next has not begun."""
        is_untrained = self._is_unchanged(False)
        # A restart does again what this round has done so far, such as reading a batch and validating.
        with self.top.rewound() if self.top and is_untrained else nullcontext():
            if agree(is_untrained and self._is_unchanged(True)):
                self._save_between_steps()

    def end_step(self) -> None:
        """Meet before the step is counted, if some ranks may have called `save` in it."""
        if not self.are_on_some_ranks or self._session.is_over:
            return
        found = positions_from(script_frames([self._script])[-1], self._script, self._entry_line)[:1]
        if (loop := [(each.frame.f_code, each.loops[0]) for each in found]) != self._loop:
            may_save = all(saves_from(each, each.loops[0].header) for each in found)
            self._loop = loop
            self._meets_in_loop = self._session.is_true_on_any_rank("end its step", may_save)
        if self._meets_in_loop:
            self._session.share_saves()

    def save_now(self) -> None:
        goes_on(self._session.save_now(is_after_loop=False))

    def meet(self) -> bool:
        """Return whether any rank has called `save` since the last meeting."""
        has_asked, self.has_asked, session = self.has_asked, False, self._session
        return (
            self.are_on_some_ranks
            and not session.is_over
            and session.is_true_on_any_rank("begin its step", has_asked)
        )

    def _meet_at_top(self) -> None:
        if self.meet():
            is_true_on_any = functools.partial(self._session.is_true_on_any_rank, "save between steps")
            self.save_if_unchanged(lambda is_unchanged: not is_true_on_any(not is_unchanged))
