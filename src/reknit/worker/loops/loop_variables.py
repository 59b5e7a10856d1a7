"""Decides when the script's variables are recorded, and which record a resumed script gets at each point."""

import weakref
from collections.abc import Collection
from types import FrameType
from typing import Any

from reknit.errors import StateError
from reknit.state.heap import objects_held_by
from reknit.state.inventory import State
from reknit.worker.loops import derived_data
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.loop_code import increments_in, loop_at, stored_in
from reknit.worker.loops.objects import is_iterator_of_a_loader
from reknit.worker.loops.own_iterators import comes_back
from reknit.worker.loops.passes import Place
from reknit.worker.loops.scopes import Scope, scopes_of, script_frames
from reknit.worker.loops.variable_records import Records, completed, without_gaps
from reknit.worker.loops.variables import Variables

_PASSES_KEPT = 8


class LoopVariables:
    def __init__(
        self, state: State, objects: dict[str, Any], entered_in: FrameType, at_entry: Variables
    ) -> None:
        self._variables = Variables(state, objects, self._is_put_back)
        self._loader: object = None
        self._unread = weakref.WeakSet[Any]()
        """The iterators in the present pass's loader that the epoch has just made, and will make again."""
        self._variables.share_entry(at_entry)
        self._outermost = [entered_in]
        self._of_epochs: list[Scope] = []
        self._of_pass: list[Scope] = []
        self._at_epoch_start: Records = {}
        self._after_passes: dict[int, Records] = {}
        self._data: list[Any] = []
        """What the present pass's loader has from the model."""
        self._unsavable: set[tuple[object, int]] = set()
        self._saved: Place | None = None
        self._is_resized = False

    def place(self) -> Place:
        return self._saved or {
            "now": self._variables.record(self._of_pass or self._of_epochs),
            "epoch_start": self._at_epoch_start,
            "after_passes": dict(self._after_passes),
            "data": self._data,
        }

    @property
    def saved_data(self) -> list[Any] | None:
        return self._saved["data"] if self._saved else None

    def restore(self, place: Place, *, is_resized: bool, is_in_epoch: bool) -> None:
        if is_resized and is_in_epoch:  # What one rank has made for this epoch does not fit another share.
            lasting = {name: each for name, each in place["now"].items() if name in place["epoch_start"]}
            small = {name: each for name, each in place["now"].items() if _is_number(each.get("content"))}
            place = place | {"now": lasting | small}
        self._saved, self._is_resized = place, is_resized

    def begin_epochs(self) -> None:
        frames = script_frames(self._outermost[:1])
        self._outermost[1:] = frames[:1]
        self._of_epochs = scopes_of(frames)
        self._variables.enter_loop(self._of_epochs)

    @property
    def of_epochs(self) -> tuple[Variables, list[Scope]]:
        return self._variables, self._of_epochs

    def begin_epoch(self) -> None:
        """Record what the epoch begins with, or give a resumed one what it began with."""
        if saved := self._saved:
            self._put(completed(saved["epoch_start"], saved["now"]))
            self._at_epoch_start, self._after_passes = saved["epoch_start"], dict(saved["after_passes"])
            self._variables.may_be_set_again.update(saved["now"])
        else:
            self._at_epoch_start = self._variables.record(self._of_epochs, to_keep=True)
        self._variables.may_be_set_again.update(self._at_epoch_start)

    def end_epoch(self) -> None:
        self._at_epoch_start, self._after_passes, self._of_pass, self._data = {}, {}, [], []
        self._variables.may_be_set_again.clear()

    def begin_pass(self) -> None:
        self._of_pass = scopes_of(script_frames(self._outermost))
        if not self._of_epochs:
            self._variables.enter_loop(self._of_pass[: 1 + sum(each.is_module for each in self._of_pass)])

    def skip_pass(self, number: int) -> None:
        """Give the script what a pass that is not run again had left."""
        if self._saved:
            self._put(records := self._saved["after_passes"].get(number, {}))
            self._after_passes = {**self._saved["after_passes"], number: records}

    def open_pass(self, loader: Any, call: tuple[Any, int], saved_data: list[Any] | None) -> Any:
        """Return the loader, with the data that it had from the model."""
        self._data = saved_data or []
        if saved_data:
            loader = derived_data.put_data(loader, saved_data)
        elif self._of_epochs:
            self._data = self._variables.derived_data_of(loader, self._of_pass, call)
        self._loader = loader
        unread = (
            each
            for each in objects_held_by(loader)
            if is_iterator_of_a_loader(each) and not each._num_yielded
        )
        self._unread = weakref.WeakSet(unread)
        self._unsavable = self._variables.open_pass(self._of_pass)
        return loader

    def can_skip_pass(self) -> bool:
        """Return whether a record has all that this pass has left for the code that follows it."""
        return self._variables.unsavable(self._of_pass) <= self._unsavable

    def end_pass(self, number: int) -> None:
        self._after_passes[number] = self._variables.record(self._of_pass, to_keep=True)
        self._after_passes = {
            key: each for key, each in self._after_passes.items() if key > number - _PASSES_KEPT
        }

    def leave_pass(self) -> None:
        """Let go of the frame of a function that ran the pass, and so of its last batch."""
        if self._of_epochs:
            self._of_pass = []

    def put_saved(
        self, *, has_arrived: bool, shuffled: Collection[int] = (), only: Collection[str] | None = None
    ) -> None:
        """Put back the checkpoint's record. The script `has_arrived` if it is where that was made.

        The lists with the `shuffled` identities stay as the pass found them, for its replay.
        """
        if not (saved := self._saved):
            return
        values = self._variables.values(self._of_pass) if shuffled else {}
        replayed = {name for name, each in values.items() if id(each) in shuffled}
        for name in replayed & saved["epoch_start"].keys():
            if "content" not in saved["epoch_start"][name]:
                raise StateError(
                    f"The pass may have shuffled `{name.partition(':')[2]}`, which is too large to keep its "
                    "earlier order. Shuffle a copy of it, or its indices."
                )
        counted = set() if has_arrived else self._counted_between_stages()
        now = saved["now"] if has_arrived else without_gaps(saved["now"])
        records = [each for each in now.items() if only is None or each[0] in only]
        lost = self._put(
            {name: each for name, each in records if name not in replayed and each["path"][1] not in counted}
        )
        if has_arrived:
            self._saved = None
            self._variables.restorer.report(lost)

    def _counted_between_stages(self) -> set[str]:
        """Return the variables that the code around this loop adds to, such as the epochs of all stages."""
        frame = self._of_epochs[-1].frame
        code, loop = frame.f_code, loop_at(frame) or []
        return (
            set(stored_in(increments_in(instructions_of(code)))).difference(stored_in(loop))
            if loop
            else set()
        )

    def _is_put_back(self, iterator: object, is_as_entered: bool) -> bool:
        if is_iterator_of_a_loader(iterator) and iterator in self._unread:
            return not is_as_entered
        return comes_back(iterator, self._loader, is_as_entered=is_as_entered)

    def _put(self, records: Records) -> Records:
        return self._variables.restorer.put(
            records, self._of_pass or self._of_epochs, is_resized=self._is_resized
        )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()
