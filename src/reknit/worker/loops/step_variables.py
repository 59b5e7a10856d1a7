"""Saves the script's variables in a loop on `run.steps`, such as a batch that it has fetched ahead.

A script that keeps its place in an outer loop, or in an iterator that reknit does not put back, finds its own
way back from `run.step`. Restored variables could mislead it, so such a script gets none.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from reknit.state.holder import Holder
from reknit.state.inventory import Inventory, State
from reknit.worker.loops.control_flow import is_in_a_loop
from reknit.worker.loops.passes import Place
from reknit.worker.loops.randomness import count_as_global
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.loops.scopes import Scope, scopes_of, script_frames
from reknit.worker.loops.variables import Record, Variables
from reknit.worker.session import Session

log = logging.getLogger("reknit")


class StepVariables:
    _variables: Variables

    def __init__(self, session: Session, is_replayed: Callable[[Any], bool]) -> None:
        self._session = session
        self._is_replayed = is_replayed
        self._entered: dict[FrameType, int] = {}
        """The frame that has entered the run, and the instruction that did."""
        self._scopes: list[Scope] = []
        self._total = 0
        self._saved: Place | None = None
        """The restored record, until the script has come back to its loop."""
        self._last: Place | None = None
        """What the last loop has left."""

    def holder(self, inventory: Inventory) -> Holder:
        return SavedPlace(self._place, self._restore)

    def enter(self, state: State, script: FrameType) -> None:
        self._variables = Variables(state, self._session.objects, self._is_put_back)
        self._variables.enter_run(scopes_of([script]))
        self._entered = {script: script.f_lasti}

    def is_nested(self) -> bool:
        """Return whether the script is now in a loop of its own, inside the run."""
        return any(
            is_in_a_loop(frame.f_code, frame.f_lasti, since=self._entered.get(frame))
            for frame in script_frames(self._entered)
        )

    @contextmanager
    def following(self, total: int, *, is_nested: bool) -> Iterator[None]:
        """Follow one loop, which first gets the checkpoint's variables if they are from it."""
        if is_nested or (self._saved and total < min(self._saved["total"], self._session.step)):
            yield
            return
        self._scopes, self._total = scopes_of(script_frames(self._entered)), total
        self._variables.enter_loop(self._scopes)
        if not self._saved or "records" in self._saved:  # Otherwise the script's skipping must move them.
            count_as_global(self._variables.values(self._scopes))
        if saved := self._saved:
            self._saved = None
            self._put(saved)
        try:
            yield
        finally:
            self._last, self._scopes = self._place(), []

    def _put(self, saved: Place) -> None:
        session = self._session
        if "records" not in saved:
            if saved["left_out"] and session.is_chief:
                log.warning(
                    "The loop had changed %s. These start anew, since the loop also reads %s, which cannot "
                    "be saved. If training depends on them, put them in the state.",
                    *(", ".join(f"`{name}`" for name in saved[key]) for key in ("left_out", "unsavable")),
                )
            return
        is_resized = saved["ranks"] != session.world_size
        self._variables.report(self._variables.put(saved["records"], self._scopes, is_resized=is_resized))

    def _place(self) -> Place | None:
        if self._saved or not self._scopes:
            return self._saved or self._last
        records = self._variables.record(self._scopes)
        needed = [each for each in records.values() if each["is_needed"]]
        if unsavable := {each["path"][1] for each in needed if not _comes_back(each)}:
            left_out = {each["path"][1] for each in needed} - unsavable
            return {"total": self._total, "unsavable": sorted(unsavable), "left_out": sorted(left_out)}
        return {"total": self._total, "records": records, "ranks": self._session.world_size}

    def _is_put_back(self, iterator: Any, is_as_entered: bool) -> bool:
        if inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
            return is_as_entered
        of_state = (getattr(each, "_iterator", None) for each in self._session.objects.values())
        return self._is_replayed(iterator) or any(each is iterator for each in of_state)

    def _restore(self, place: Place | None) -> None:
        if not self._entered:  # A later restore must not move the script's variables.
            self._saved = place


def _comes_back(record: Record) -> bool:
    return "content" in record or bool(record["same_as"] and record["kind"] != "iterator")
