"""Gives a resumed script its variables and generators, once it is back at the checkpoint's `advance` loop."""

import re
from collections.abc import Callable, Iterable

from reknit.errors import StateError
from reknit.worker.loops.control_flow import instruction_at
from reknit.worker.loops.passes import Place
from reknit.worker.loops.randomness import States, global_states, set_global_states
from reknit.worker.loops.ranges import Ranges
from reknit.worker.loops.scopes import Scope, scopes_at
from reknit.worker.loops.script_loops import (
    FramePosition,
    Statement,
    is_generator,
    line_of,
    lines_of,
    loops_of,
    names_of_loops,
    outside,
)
from reknit.worker.loops.step_variables import StepVariables


class LoopArrival:
    def __init__(
        self, variables: StepVariables, ranges: Ranges, counters: Callable[[], Iterable[str]]
    ) -> None:
        """`counters` gives the variables with which the script counts the rounds that it skips."""
        self._variables = variables
        self._ranges = ranges
        self._counters = counters
        self._saved_epoch: Statement | None = None
        self._at_outer_loop: dict[str, int] = {}
        self._at_loop: tuple[dict[str, int], States, States] | None = None
        """At the checkpoint's loop: the variables' fingerprints, the generators, and the restored ones."""

    def on_header(self, positions: list[FramePosition], saved: Place, *, has_test: bool) -> None:
        variables, scopes, is_nested = self._variables, scopes_around(positions), bool(outside(positions))
        if not is_nested:
            self._at_outer_loop = variables.script.fingerprints(scopes)
        if not (self._is_saved_loop(positions) and saved["epoch"] == numbers_of(outside(positions))):
            self._at_loop = None
            variables.pass_over(scopes)
            return
        drawn = global_states()
        variables.undo_passing(scopes)
        variables.top.undo()
        self._at_loop = variables.script.fingerprints(scopes), drawn, global_states()
        if is_nested:  # The top of the epoch may have seeded the order of its batches.
            set_global_states(drawn)
        may_skip = is_nested or has_test or (saved["skips"] and positions[0].loops[0].targets is not None)
        # A range's length may be read from a variable that the loops have changed.
        if not saved["round"] and ((is_fixed := self._ranges.places(positions)) or not may_skip):
            self._arrive(scopes, is_fixed=is_fixed)

    def on_round(self, positions: list[FramePosition], *, is_step: bool) -> bool:
        """Return whether the script is at its place."""
        variables, scopes, saved = self._variables, scopes_around(positions), self._variables.saved
        if not is_step:
            if is_fixed := self._ranges.places(positions):
                self._saved_epoch = positions[0].loops[0]
            if not (
                saved and self._is_saved_loop(positions) and saved["epoch"] == numbers_of(outside(positions))
            ):
                return False
            if saved["round"] and not is_fixed and _is_passed(positions, saved):
                variables.pass_over(scopes)
                return False
            variables.undo_passing(scopes)
            restored = self._at_loop[2] if self._at_loop and outside(positions) else {}
            self._at_loop = variables.script.fingerprints(scopes), restored and global_states(), restored
        self._arrive(scopes, {name for _, each in loops_of(positions) for name in each.targets or ()})
        return True

    def on_end(self, positions: list[FramePosition]) -> None:
        """Give the code after a loop its variables, if the checkpoint is from that loop's last round."""
        if saved := self._variables.saved:
            is_outermost = saved.get("loops", [])[-1:] == names_of_loops(positions)
            if is_outermost or (self._at_loop and self._is_saved_loop(positions)):
                if is_outermost and not self._at_loop:
                    self._variables.undo_passing(scopes_around(positions))
                self._arrive(scopes_around(positions))
            elif self._ranges.places(positions) and not outside(positions):
                self._variables.put_early(scopes_around(positions))

    def check(self) -> None:
        """Raise if a resumed script has entered the checkpoint's epoch, and left it before its batches."""
        if self._saved_epoch and self._ranges.has_unseen:
            raise StateError(
                "The checkpoint is from the middle of a round of the loop in line "
                f"{self._saved_epoch.header}, which the script has now left at the top of that round. "
                "Move the test that leaves it to the end of the round."
            )

    def _is_saved_loop(self, positions: list[FramePosition]) -> bool:
        return (self._variables.saved or {}).get("loops") == names_of_loops(positions)

    def _arrive(self, scopes: list[Scope], targets: Iterable[str] = (), *, is_fixed: bool = False) -> None:
        """Put the variables back, except the `targets` of running loops, and what a later epoch has set."""
        if not self._variables.saved:
            self._variables.arrive(scopes)
            return
        before, drawn, restored = self._at_loop or (self._at_outer_loop, {}, {})
        if drawn == global_states():  # Otherwise a loader has drawn, whose pass sets them itself.
            set_global_states(restored)
        now = self._variables.script.fingerprints(scopes)
        counters = {*targets, *self._counters()}
        moved = {
            name for name in now if before.get(name) != now[name] or re.split("[:.]", name)[-1] in counters
        }
        self._variables.arrive(scopes, moved=moved, may_be_placed=not is_fixed)


def _is_passed(positions: list[FramePosition], saved: Place) -> bool:
    numbers = numbers_of(positions)
    return bool(numbers < saved["round"] or (numbers == saved["round"] and not saved["is_in_round"]))


def scopes_around(positions: list[FramePosition]) -> list[Scope]:
    inner, *outer = positions
    places = [(inner.frame, inner.loops[0].start), *((each.frame, _before_call(each)) for each in outer)]
    return scopes_at([each for each in reversed(places) if not is_generator(each[0])])


def _before_call(position: FramePosition) -> int:
    """Return an offset at which a call's arguments are live, since an earlier loop may have changed them."""
    code = position.frame.f_code
    line = line_of(instruction_at(code, position.offset))
    return position.offset if position.loops else lines_of(code, line, line)[0][0].offset


def numbers_of(positions: list[FramePosition]) -> list[int]:
    """Return the whole numbers that the `for` loops stand at, with the outermost first."""
    found = []
    for position, loop in reversed(list(loops_of(positions))):
        scope = Scope.of(position.frame)
        found += [scope.get(name) for name in loop.targets or () if not name.startswith("_")]
    return [each for each in found if type(each) is int]
