"""Follows the script's own loops around `run.advance`, which tell reknit neither their start nor their end.

The state and the variables are saved at the top of the loop, and a resumed script gets its variables there.
"""

import zlib
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from reknit.errors import StateError
from reknit.worker.consensus import StepRequests
from reknit.worker.loops.arrival import LoopArrival, numbers_of, scopes_around
from reknit.worker.loops.control_flow import instruction_at
from reknit.worker.loops.first_round import FirstRound
from reknit.worker.loops.fixed_loops import fixed_ranges
from reknit.worker.loops.intervals import epoch_lengths_in
from reknit.worker.loops.library_loops import LibraryLoop, follow_library
from reknit.worker.loops.metric_saves import MetricSaves
from reknit.worker.loops.next_round import NextRound, Stop
from reknit.worker.loops.passes import Place
from reknit.worker.loops.ranges import Ranges
from reknit.worker.loops.save_sites import goes_on_after, saves_before_next_loop, saves_from
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_loops import (
    FramePosition,
    is_generator,
    line_of,
    loops_of,
    names_of_loops,
    outside,
)
from reknit.worker.loops.stages import Stage, Stages
from reknit.worker.loops.step_variables import StepVariables
from reknit.worker.loops.stray_loaders import StrayLoaders
from reknit.worker.session import Session


class _Saves(NamedTuple):
    """Where the code around a call of `advance` may save with metrics."""

    at_top: bool = False
    after_advance: bool = False
    between_loops: bool = False
    at_end: bool = False
    """Whether reknit saves when the loop ends, since the code that follows it may change the state."""


class AdvanceLoops:
    _entry: tuple[FrameType, int]
    arrival: LoopArrival

    def __init__(
        self,
        session: Session,
        variables: StepVariables,
        loaders: StrayLoaders,
        saves: MetricSaves,
        stages: Stages,
    ) -> None:
        self.is_followed = False
        """Whether the start of a loop of the script's own was seen."""
        self.has_passed_a_loop = False
        """Whether a resumed script has found nothing left of one."""
        self._session = session
        self._variables = variables
        self._loaders = loaders
        self._metrics = saves
        self._stages = stages
        self._first: FirstRound | None = None
        self._next: NextRound | None = None
        self._at: list[FramePosition] = []
        self._advanced_at: list[FramePosition] = []
        self._skips = self._has_loops = False
        self._library: LibraryLoop | None = None
        self._ranges = Ranges({})
        self._can_place = True
        self._outermost: set[str] = set()
        self._sites: dict[object, _Saves] = {}
        """The calls of `advance` whose loops are known to resume."""
        self._saves = _Saves()
        self._is_in_round = self._is_between_epochs = False
        self._earlier: Stage | None = None
        """The loop that a resumed script is passing."""
        self._epoch_lengths: set[int] | None = None

    def enter(self, script: FrameType) -> None:
        self._entry, self._first = (script, script.f_lineno), FirstRound(script, script.f_lineno, self)
        if self._session.is_resumed_in_block:  # After a finished run, a command trains the whole range again.
            self._ranges = Ranges((self._variables.saved or {}).get("ranges", {}))
        self._skips = (self._variables.saved or {}).get("skips", False)
        self.arrival = LoopArrival(
            self._variables, self._ranges, lambda: self._first.counters if self._first else ()
        )
        self._variables.ranges = lambda: self._ranges.place
        self._has_loops = self._first.is_waiting and not self._first.has_no_loop
        if self._first.has_no_loop or "library" in (self._variables.saved or {}):
            self._first.cancel()
            self._library = LibraryLoop(script, self._variables, self._loaders.begin_loop)
        is_waiting = self._first.is_waiting or (self._library and self._library.has_its_call)
        if not is_waiting and (self._variables.saved or {}).keys() & {"loops", "library"}:  # It was edited.
            self._loaders.end_repeat()
        saved = self._variables.saved or {}
        if (
            saved.get("total") == self._session.step
            and "statement" in saved
            and not (is_waiting or self._library)
        ):
            self._variables.top.await_statement(saved["statement"])

    def give_way(self) -> None:
        """Stop following, since a loop of reknit's begins."""
        self._session.check_running()
        self.cancel()
        self.arrival.check()
        self._can_place, self._earlier = False, None
        self._variables.follows_a_loop |= bool(self._outermost)
        self._ranges.end()

    def await_next_loop(self) -> None:
        """Follow again, since a loop of reknit's has ended, and one on `advance` may be next."""
        if self._has_loops:
            self.cancel()
            self._first = FirstRound(*self._entry, self)

    def close(self) -> None:
        self._has_loops = False
        self.cancel()

    def cancel(self) -> None:
        for each in self._next, self._metrics, self._first, self._library:  # The last to trace ends first.
            if each:
                each.cancel()
        self._first = self._next = self._library = None
        self._variables.top.cancel()

    def note_advance(self, positions: list[FramePosition], caller: FrameType) -> None:
        is_first = bool(self._first)
        self.cancel()
        if is_first and not positions and follow_library(self._entry[0], caller, self._variables):
            self._loaders.note_loop()
        self._advanced_at = positions
        if positions and not self._session.is_over:
            self._check(positions)
            if self.is_followed:
                self._begin_stage(_stage_of(positions))
        if positions and self.is_followed:
            self._variables.saved = None
            self._stand_at(positions)

    def after_advance(self, positions: list[FramePosition]) -> list[FramePosition]:
        """Return the positions from the loop whose present round has called `advance`, if any."""
        while positions:
            now, loop = positions[0], positions[0].loops[0]
            then = next((each.offset for each in self._advanced_at if each.frame is now.frame), None)
            if then is not None and then > loop.start:
                return positions if now.offset > then else []
            positions = outside(positions)
        return []

    def at_next_round(self, positions: list[FramePosition], act: Callable[[bool], object]) -> None:
        """Call `act` there, or where the script leaves its loop. It hears whether a restart could go on."""

        def then(stop: Stop) -> None:
            at, is_outermost = stop.positions[0], not outside(stop.positions)
            is_in_round = not stop.has_left and _is_in_body(at)
            is_between_epochs = names_of_loops(stop.positions) != names_of_loops(self._advanced_at)
            self._stand_at(stop.positions, is_in_round=is_in_round, is_between_epochs=is_between_epochs)
            if (stop.has_left or is_between_epochs or self._saves.after_advance) and self._metrics.meet():
                self._metrics.save_now()
            act(not stop.has_left or is_generator(at.frame) or not is_outermost)
            if stop.has_left and is_outermost:
                self._end_stage(stop.positions)
            at_exit = is_outermost and self._saves.between_loops
            if (self._metrics.are_on_some_ranks or self._saves.at_end) and stop.has_left and not is_outermost:
                self.at_next_round(outside(stop.positions), lambda can_go_on: None)
            elif is_outermost or not stop.has_left:
                on_end = self._save_end if is_outermost and self._saves.at_end and not stop.has_left else None
                self._metrics.begin_round(at, self._line_of_advance(at), at_exit=at_exit, on_end=on_end)

        self.cancel()
        is_innermost = names_of_loops(positions) == names_of_loops(self._advanced_at)
        is_pass_over = is_innermost and self._may_end_epoch(positions)
        self._next = NextRound(
            positions, then, is_pass_over=is_pass_over, has_counters=self._loaders.has_counters
        )

    def await_top(self) -> None:
        """Have the next round's start noted, if it may save before its step."""
        saves = self._saves
        may_save = self._metrics.are_on_some_ranks or saves.at_top or saves.between_loops or saves.at_end
        if may_save and self._advanced_at and not self._next:
            self.at_next_round(self._advanced_at, lambda can_go_on: None)

    @property
    def awaits_next_round(self) -> bool:
        return bool(self._next and self._next.is_waiting)

    def on_header(self, positions: list[FramePosition], *, has_test: bool) -> None:
        saved = self._variables.saved
        if saved and not saved["follows_a_loop"] and saved.get("loops", [])[-1:] == names_of_loops(positions):
            self._variables.top.undo()
        if not self.is_followed:
            self.is_followed = True
            self._variables.top.check_first_loop()
            self._loaders.begin_loop()
        self._variables.come_to_loop(scopes_around(positions))
        if saved:
            self.arrival.on_header(positions, saved, has_test=has_test)
            self._ranges.begin(positions)
        if not outside(positions):
            stage = _stage_of(positions)
            self._earlier = self._stages.earlier(stage) if self._session.is_resumed_in_block else None
            if not self._earlier:
                self._begin_stage(stage)
            elif not self._stages.repeat(self._earlier, self._variables.script, scopes_around(positions)):
                self._variables.put_early(scopes_around(positions))

    @property
    def is_passing(self) -> bool:
        return self._earlier is not None

    def on_work(self, positions: list[FramePosition], *, is_step: bool) -> None:
        self._variables.come_to_loop(scopes_around(positions))
        self._skips |= self._loaders.may_skip()
        if self.arrival.on_round(positions, is_step=is_step):
            if _is_in_body(at := positions[0]):
                self._stand_at(positions, is_in_round=True, is_between_epochs=not is_step)
            if not self._metrics.top:  # The top of the epoch is the one that a restart would run again.
                self._metrics.begin_round(at, at.loops[0].last)

    def on_end(self, positions: list[FramePosition]) -> None:
        self.has_passed_a_loop = True
        if not outside(positions):
            self._outermost.add(names_of_loops(positions)[0])
        self.arrival.on_end(positions)
        if not (outside(positions) or self._earlier):
            self._end_stage(positions)

    def _check(self, positions: list[FramePosition]) -> None:
        if (site := _site_of(positions)) not in self._sites:
            is_fed = bool(self._session.inputs) or self._loaders.has_passes
            of_state = self._variables.script.in_state()
            can_place = self.is_followed and self._can_place
            fixed = fixed_ranges(positions, self._entry, of_state, is_fed=is_fed, can_place=can_place)
            self._ranges.take_on(positions, fixed)
            self._outermost.add(names_of_loops(positions)[-1])
            self._variables.follows_a_loop |= len(self._outermost) > 1
            ends = ((at, loop, self._line_of_advance(at)) for at, loop in loops_of(positions))
            at_top = any(self._metrics.lines_before_save(*each) for each in ends)
            # The next launch begins a finished loop over a fixed range anew, from the final state.
            at_end = self.is_followed and not fixed and goes_on_after(positions, self._entry)
            self._sites[site] = _Saves(
                at_top,
                saves_from(positions[0], positions[0].frame.f_lineno),
                saves_before_next_loop(positions),
                at_end,
            )
        self._saves = self._sites[site]

    def _stand_at(
        self, positions: list[FramePosition], *, is_in_round: bool = False, is_between_epochs: bool = False
    ) -> None:
        """Have a save resume at this loop: in its present round, or else in the next."""
        self._at, self._is_in_round, self._is_between_epochs = positions, is_in_round, is_between_epochs
        self._ranges.note(positions, is_done=not is_in_round)
        self._variables.follow(self._where)

    def _save_end(self) -> None:
        """Commit the state as the loop has left it, from which a longer run starts."""
        if not self._session.is_over:
            self._session.request(StepRequests(save=True))
            self._metrics.save_now()
            self._session.end_loop()
            self._end_stage(self._at)

    def _begin_stage(self, stage: Stage) -> None:
        if self._earlier:
            raise StateError(
                "The script has gone on in a loop that had ended before the checkpoint. Have its test "
                "leave it out, as `while run.step < n` does, or loop over `run.steps`. The run then resumes."
            )
        if stage != self._stages.present:
            self._stages.begin(stage)

    def _end_stage(self, positions: list[FramePosition]) -> None:
        self._stages.end(self._variables.script, scopes_around(positions), has_run_out=False)

    def _line_of_advance(self, position: FramePosition) -> int:
        offset = next(each.offset for each in self._advanced_at if each.frame is position.frame)
        return line_of(instruction_at(position.frame.f_code, offset))

    def _may_end_epoch(self, positions: list[FramePosition]) -> bool:
        if not outside(positions):
            return False
        if self._epoch_lengths is None:
            self._epoch_lengths = epoch_lengths_in(positions)
        return self._loaders.tracker.is_pass_over or any(
            not self._session.step % each for each in self._epoch_lengths
        )

    def _where(self) -> tuple[list[Scope], Place]:
        at = self._at
        return scopes_around(at), {
            "loops": names_of_loops(at),
            "epoch": numbers_of(outside(at)),
            "round": numbers_of(at) if self._is_between_epochs else None,
            "is_in_round": self._is_in_round,
            "skips": self._skips,
        }


def _stage_of(positions: list[FramePosition]) -> Stage:
    checksum = zlib.crc32(names_of_loops(positions)[-1].encode())
    return Stage("advance", checksum, checksum)


def _site_of(positions: list[FramePosition]) -> object:
    return tuple((each.frame.f_code, each.offset) for each in positions)


def _is_in_body(position: FramePosition) -> bool:
    return position.frame.f_lineno >= position.loops[0].body > position.loops[0].header
