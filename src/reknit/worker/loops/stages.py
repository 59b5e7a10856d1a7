"""Lets a resumed script pass the loops that had ended before the checkpoint's, as they ended then.

A loop that `break` has left would otherwise run again, and the code between two loops would find other
variables and draw other numbers than it did.
"""

import zlib
from collections.abc import Callable
from types import FrameType
from typing import Literal, NamedTuple

from reknit.state.holder import Holder
from reknit.state.inventory import Inventory
from reknit.worker.loops.passes import Place
from reknit.worker.loops.randomness import States, script_states
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.variable_records import is_whole
from reknit.worker.loops.variables import Variables
from reknit.worker.session import Session

Kind = Literal["epochs", "steps", "advance"]

_ENDS_KEPT = 4  # Every snapshot holds them.


class Stage(NamedTuple):
    kind: Kind
    total: int
    """For a loop on `advance`, a checksum of its name."""
    site: int
    """A checksum of where the script made the call. An edit may change it."""

    @classmethod
    def called_in(cls, frames: list[FrameType], kind: Kind, total: int) -> "Stage":
        return cls(kind, total, zlib.crc32(str([each.f_lasti for each in frames]).encode()))


class Stages:
    def __init__(self, session: Session, rewind: Callable[[States], object]) -> None:
        """`rewind` sets the generators until the script is back at the checkpoint's loop."""
        self.present: Stage | None = None
        self._session, self._rewind = session, rewind
        self._saved: Place | None = None
        self._awaited: Stage | None = None
        """The checkpoint's, until the script comes to it."""
        self._left: list[Stage] = []
        """Those that the script has left before their totals."""
        self._ends: dict[Stage, Place] = {}
        self._to_pass: list[Stage] = []
        self._end: Place | None = None
        """Of the present stage. It is saved only once another begins, since a restart may go on in this."""
        self._has_run_out = self._is_entered = False

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def is_left_early(self) -> bool:
        """A loop on `advance` has no total, so its own test may have ended it."""
        return bool(self.present and self.present.kind != "advance" and not self._has_run_out)

    def holder(self, inventory: Inventory) -> Holder:
        return SavedPlace(self._place, self._restore)

    def enter(self) -> None:
        self._is_entered = True
        if (saved := self._saved) and saved["run"] == self._session.run_number:
            self._awaited, self._left = Stage(*saved["present"]), [Stage(*each) for each in saved["left"]]
            self._ends = {Stage(*stage): end for stage, end in saved["ends"]}
            self._to_pass = self._left + [each for each in self._ends if each not in self._left]

    def awaits(self, kind: Kind) -> bool:
        """Return whether the script has yet to come to the checkpoint's loop, and that is of this kind."""
        is_repeating = self._session.step == self._session.resumed_step
        return bool(is_repeating and self._awaited and self._awaited.kind == kind)

    def earlier(self, stage: Stage, *, may_recur: bool = False) -> Stage | None:
        """Return the saved stage that this one repeats. With `may_recur`, the checkpoint's may be alike."""
        if not (self._awaited and self.awaits(self._awaited.kind)) or self._session.is_over:
            return None
        if stage[:2] != self._awaited[:2]:
            return next((each for each in self._to_pass if each[:2] == stage[:2]), None)
        return stage if stage in self._to_pass and (may_recur or stage != self._awaited) else None

    def begin(self, stage: Stage) -> None:
        """Note a loop that is not `earlier`."""
        if self._session.is_over:
            return
        if self._awaited and self.awaits(self._awaited.kind):
            self._awaited = None if stage[:2] == self._awaited[:2] else self._awaited
        elif before := self.present:
            # Only a loop on `epochs` is passed more than once.
            if not self._has_run_out and (before.kind == "epochs" or before not in self._left):
                self._left.append(before)
            others = [each for each in self._ends.items() if each[0].site != before.site]
            self._ends = dict([*others, *([(before, self._end)] if self._end else [])][-_ENDS_KEPT:])
        self.present, self._end, self._has_run_out = stage, None, False

    def end(self, variables: Variables, scopes: list[Scope], *, has_run_out: bool) -> None:
        records = variables.record(scopes, to_keep=True)
        small = {
            name: each
            for name, each in records.items()
            if is_whole(each) and each["kind"] in ("data", "generator", "sharing")
        }
        variables.changed_in_stages.update(small)
        self._end = {"states": script_states(), "records": small, "changed": list(records)}
        self._has_run_out = has_run_out

    def changed_by(self, stage: Stage | None) -> list[str] | None:
        """Return the variables that had changed when this stage ended, or else the last one that has."""
        ends = [*self._ends.values(), *([self._ends[stage]] if stage in self._ends else [])]
        return list(ends[-1]["changed"]) if ends else None

    def repeat(self, stage: Stage, variables: Variables, scopes: list[Scope]) -> bool:
        """Give the script what an `earlier` stage had left, and return whether that is known."""
        self._to_pass.remove(stage)
        if (end := self._ends.get(stage)) and stage not in self._to_pass:
            assert self._saved
            variables.changed_in_stages.update(end["records"])
            if self._saved["ranks"] == self._session.world_size:
                variables.restorer.put(end["records"], scopes, is_resized=False)
                self._rewind(end["states"])
                return True
        return False

    def _place(self) -> Place | None:
        is_awaiting = self._awaited and self.awaits(self._awaited.kind)
        if is_awaiting or not (self.present and (self._left or self._ends)):
            return self._saved
        return {
            "run": self._session.run_number,
            "ranks": self._session.world_size,
            "present": list(self.present),
            "left": [list(each) for each in self._left],
            "ends": [[list(stage), end] for stage, end in self._ends.items()],
        }

    def _restore(self, place: Place | None) -> None:
        if not self._is_entered:  # A later restore must not move the script.
            self._saved = place
