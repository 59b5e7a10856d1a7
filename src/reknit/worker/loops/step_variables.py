"""Saves the script's variables in a loop on `run.steps` or `run.advance`, such as a batch fetched ahead.

Such a script may find its own way back from `run.step`. What it uses for that is left as it has set it.
"""

import inspect
import logging
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from reknit.state.holder import Holder
from reknit.state.inventory import Inventory, State
from reknit.worker.loops.block_undo import BlockUndo
from reknit.worker.loops.objects import is_own
from reknit.worker.loops.own_iterators import iterators_in
from reknit.worker.loops.passes import Place
from reknit.worker.loops.randomness import count_as_global
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.loops.scopes import Scope, scopes_of
from reknit.worker.loops.unsaved import check_place_is_kept
from reknit.worker.loops.variable_records import Record, Records, completed, without_gaps
from reknit.worker.loops.variables import Variables
from reknit.worker.session import Session

log = logging.getLogger("reknit")


class StepVariables:
    script: Variables

    def __init__(
        self, session: Session, is_replayed: Callable[[Any], bool], may_skip: Callable[[], bool]
    ) -> None:
        """`may_skip` says whether the script knows its step."""
        self.saved: Place | None = None
        """The restored record, until the script has come back to its loop."""
        self.follows_a_loop = False
        """Whether an earlier loop has ended, whose set-up a restart will run again."""
        self.ranges: Callable[[], Place] = dict
        self.on_loop: Callable[[dict[str, Any]], None] = lambda values: None
        self.top = BlockUndo(session, may_skip)
        self._session = session
        self._is_replayed = is_replayed
        self._may_skip = may_skip
        self._is_entered = False
        self._numbers: dict[str, int] = {}
        """The whole numbers that the script has come to its loop with."""
        self._first_numbers: dict[str, int] = {}
        """The same in the run's first launch."""
        self._before_passing: tuple[Callable[[], object], Records, dict[str, int]] | None = None
        self._loop: Callable[[], tuple[list[Scope], Place]] | None = None
        self._earlier: Records | None = None
        self._last: Place | None = None
        """What the last loop has left."""

    @property
    def is_passing(self) -> bool:
        """Whether the script is running code again that comes before the checkpoint's loop."""
        return bool(self._before_passing and self.saved)

    def holder(self, inventory: Inventory) -> Holder:
        return SavedPlace(self._place, self._restore)

    def enter(self, state: State, script: FrameType) -> None:
        self.script = Variables(state, self._session.objects, self._is_put_back)
        self.script.restorer.note = self._session.note
        self.script.enter_run(scopes_of([script]))
        self.script.entry = script, script.f_lineno
        self._is_entered = True
        self.follows_a_loop = bool(self.saved and self.saved["follows_a_loop"])
        self.top.enter(script, self.saved)

    def come_to_loop(self, scopes: list[Scope], *, is_anew: bool = False) -> None:
        """Note what the script has before a loop. A variable's first look counts, unless this `is_anew`."""
        if is_anew:
            self.script.forget_loop()
            self._numbers, self._first_numbers = {}, {}
        self.script.enter_loop(scopes)
        self.on_loop(values := self.script.values(scopes))
        self._numbers = {
            name: each for name, each in values.items() if type(each) in (int, bool)
        } | self._numbers
        self._first_numbers = self._numbers | self._first_numbers

    def pass_over(self, scopes: list[Scope]) -> None:
        """Note that the checkpoint is from a later loop, so that the code up to there runs a second time."""
        if not self._before_passing:
            records = self.script.record(scopes, to_keep=True, is_complete=True)
            self._before_passing = self.top.take_over(), records, self.script.fingerprints(scopes)

    def put_early(self, scopes: list[Scope]) -> None:
        """Give the code after a loop that was passed over the variables that the loop may have changed."""
        if self.saved and not self._unsavable(records := self.saved["records"]):
            self.script.restorer.put(
                without_gaps(records), scopes, is_resized=self.saved["ranks"] != self._session.world_size
            )

    def undo_passing(self, scopes: list[Scope]) -> None:
        """Undo what that code has done to the state, and to the variables that the checkpoint leaves out."""
        if self._before_passing and self.saved:
            (undo, records, before), self._before_passing = self._before_passing, None
            undo()
            now = self.script.fingerprints(scopes)
            self.saved["unchanged"] = {
                name: each
                for name, each in records.items()
                if "content" in each and now.get(name, before[name]) != before[name]
            }

    def arrive(self, scopes: list[Scope], *, moved: Container[str] = (), may_be_placed: bool = True) -> None:
        """Give a resumed script the checkpoint's variables, except those that its skipping has `moved`."""
        saved, self.saved = self.saved, None
        if not (saved and self._unsavable(saved["records"])):  # Or the script's skipping must move them.
            count_as_global(
                {name: each for name, each in self.script.values(scopes).items() if name not in moved}
            )
        if not saved:
            return
        self._last = saved
        self._first_numbers |= saved["first_numbers"]
        placed = {name for name, each in self._numbers.items() if each != self._first_numbers[name]}
        records = {
            name: each
            for name, each in (saved.get("unchanged", {}) | saved["records"]).items()
            if not (name in moved or (name in placed and may_be_placed and self._may_skip()))
        }
        is_resized = saved["ranks"] != self._session.world_size
        # An object that could not be saved is still looked for, so that its loss is not silent.
        objects = {
            name: each
            for name, each in _lacking(records).items()
            if each["kind"] != "iterator" or (each["path"][2] and not self._may_skip())
        }
        lost = self.script.restorer.put(
            self._harmless(records, scopes) | objects, scopes, is_resized=is_resized
        )
        self.script.restorer.report(lost)
        self.script.restorer.check_awaited(scopes, only_stale=True, may_skip=self._may_skip())

    def follow(self, loop: Callable[[], tuple[list[Scope], Place]]) -> None:
        """Record the scopes that `loop` returns from now on, beside its description of where they stand."""
        self._loop = loop

    def as_now(self) -> Callable[[], AbstractContextManager[None]]:
        """Return a context in which a save holds the variables as they are now."""
        records = self.script.record(self._loop()[0], to_keep=True) if self._loop else None

        @contextmanager
        def rewound() -> Iterator[None]:
            self._earlier = records
            try:
                yield
            finally:
                self._earlier = None

        return rewound

    def check_iterators(self) -> None:
        """Raise if the steps draw from an iterator whose place neither reknit nor the script knows."""
        if self._loop and not self._session.resumed_step:
            for leaf in self.script.iterators(self._loop()[0]):
                check_place_is_kept(leaf, self._session.objects.values(), may_skip=self._may_skip())

    def leave_loop(self) -> None:
        self._last, self._loop = self._place(), None
        self.follows_a_loop = True

    def _harmless(self, records: Records, scopes: list[Scope]) -> Records:
        """Return the records that cannot mislead a script which makes some of its values again by itself."""
        if not (unsavable := self._unsavable(records)):
            return records
        are_iterators = all(
            each["kind"] == "iterator" and each["is_as_entered"] for each in unsavable.values()
        )
        kept = self.script.out_of_reach(records, list(unsavable.values()), scopes) if are_iterators else {}
        left_out = {
            each["path"][1] for name, each in records.items() if each["is_needed"] and name not in kept
        }
        causes = {each["path"][1] for each in unsavable.values()}
        if left_out - causes and self._session.is_chief:
            log.warning(
                "The loop had changed %s. These start anew, since they may belong to %s, which cannot be "
                "saved. If training depends on them, put them in the state.",
                *(", ".join(f"`{name}`" for name in sorted(each)) for each in (left_out - causes, causes)),
            )
        return kept

    @staticmethod
    def _unsavable(records: Records) -> Records:
        """Return the iterators and loaders that the script may take to their place by itself."""
        lacking = _lacking(records).items()
        return {name: each for name, each in lacking if _is_of_the_scripts_place(each)}

    def _place(self) -> Place | None:
        if self.saved or not self._loop:
            return self.saved or self._last
        scopes, where = self._loop()
        records = self.script.record(scopes)
        if self._earlier is not None:
            records = completed(self._earlier, records)
        # A restart comes to any further scope after the variables are back, so that it has other numbers.
        here = {each.name for each in scopes}
        first = {
            name: each
            for name, each in self._first_numbers.items()
            if name in records or name.partition(":")[0] not in here
        }
        return where | {
            "records": records,
            "first_numbers": first,
            "ranks": self._session.world_size,
            "ranges": self.ranges(),
            "follows_a_loop": self.follows_a_loop,
        }

    def _is_put_back(self, iterator: Any, is_as_entered: bool) -> bool:
        if inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
            return is_as_entered
        if is_as_entered and is_own(type(iterator)):
            return all(self._is_put_back(each, True) for each in iterators_in(iterator).values())
        of_state = (getattr(each, "_iterator", None) for each in self._session.objects.values())
        return self._is_replayed(iterator) or any(each is iterator for each in of_state)

    def _restore(self, place: Place | None) -> None:
        if not self._is_entered:  # A later restore must not move the script's variables.
            self.saved = place


def _lacking(records: Records) -> Records:
    return {name: each for name, each in records.items() if each["is_needed"] and not _comes_back(each)}


def _is_of_the_scripts_place(record: Record) -> bool:
    _, _, steps = record["path"]
    is_in_code = any(how in ("class", "global") for how, _ in steps)
    return not is_in_code and (record["kind"] == "iterator" or record["is_vital"] or record["has_a_place"])


def _comes_back(record: Record) -> bool:
    return (
        "content" in record
        or "recipe" in record
        or bool((record["same_as"] or record["older"]) and record["kind"] != "iterator")
    )
