"""Records where a script's own pass over a PyTorch loader stands, and replays it from that record."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from reknit.worker.loops.access import member
from reknit.worker.loops.loader_copies import copy_of
from reknit.worker.loops.objects import attributes_of
from reknit.worker.loops.persistent_workers import states_in
from reknit.worker.loops.randomness import (
    States,
    global_states,
    own_states,
    set_global_states,
    set_own_states,
)
from reknit.worker.loops.torch_iterators import FollowedPass
from reknit.worker.loops.torch_orders import checksum_of

_COUNTS_PASSES = re.compile("epoch|seed|iteration")


class ScriptPass(FollowedPass):
    def begins_again_after(self, count: int, heartbeat: Callable[[], object]) -> bool:
        """Return whether a pass of unknown length ends after `count` batches, or repeats its first there."""
        source = self._copy if self.is_stream else self.indices
        if source is None or self.first is None:
            return False
        with self._leaving_no_trace():
            for number, each in enumerate(source):
                heartbeat()
                if number == count:
                    return checksum_of(each, self.dataset) == self.first
            return True

    def is_like(self, saved: dict[str, Any]) -> bool:
        """Return whether the script has left this stream as it was, and it can be read a second time."""
        parts = [self.dataset, *attributes_of(self.dataset).values()]
        return (
            self._copy is not None and saved["numbers"] == self.numbers and not any(map(_is_iterator, parts))
        )

    def had_ended(self, saved: dict[str, Any], heartbeat: Callable[[], object]) -> bool:
        """Return whether a saved pass over this stream had no batch left. Finding out reads it again."""
        if not self.is_like(saved):
            return False
        with self._leaving_no_trace():
            self._set_states(saved["start"])
            batches = iter(self._owner)
            self._set_states(saved["at_first_read"])
            beats = [heartbeat() for _ in itertools.islice(batches, saved["taken"] + 1)]
            return bool(len(beats) == saved["taken"])

    def place(self) -> dict[str, Any]:
        """Return what `replay` needs."""
        iterator: Any = self.iterator()
        return {
            "name": self.name,
            "length": self.length,
            "epoch": self.epoch,
            "numbers": self.numbers,
            "taken": iterator._num_yielded,
            "first": self.first,
            "last": self._last,
            "start": self._start,
            "at_first_read": self._at_first_read,
            "now": own_states(self._owner),
            "workers": self.workers(),
        }

    def replay(
        self, saved: dict[str, Any], heartbeat: Callable[[], object], *, may_differ: Callable[[], bool]
    ) -> str | None:
        """Become the saved pass, and leave the global generators as they are. Say what stands in the way.

        A pass that `may_differ` is left at its start if it begins with another batch.
        """
        iterator: Any = self.iterator()
        now, own_start, workers = global_states(), self._start, saved["workers"]
        listeners, self.on_read, own_workers = self.on_read, None, self.workers()
        if saved["start"] and self._copy is not None:
            self.numbers |= {
                name: each for name, each in saved["numbers"].items() if _COUNTS_PASSES.search(name)
            }
            for name in filter(_COUNTS_PASSES.search, self.numbers):
                member(self.dataset, "attribute", name)[1](self.numbers[name])
            self._restart(saved["start"], workers)
        elif saved["start"] or own_start or self._reads > saved["taken"]:
            return "now begins that pass elsewhere"
        elif (
            self.order.is_shuffled
            and (self._reads or iterator._num_workers)
            and iterator._base_seed != workers["seed"]
        ):
            return "now shuffles it in another order, before the run and with no seed"
        if not self._reads:
            self._set_states(saved["at_first_read"])
            self._at_first_read = saved["at_first_read"]
        problem = self._skip(saved, heartbeat)
        if problem and may_differ() and own_start and self.first != saved["first"]:
            self._restart(own_start, own_workers)
            problem = None
        else:
            set_own_states(self._owner, saved["now"])
            self.is_restored = True
        set_global_states(now)
        self.on_read = listeners
        return problem

    def workers_after(self, saved: dict[str, Any], heartbeat: Callable[[], object]) -> dict[int, States]:
        """Return what persistent workers keep of a saved pass over this loader, which is read again."""
        with self._leaving_no_trace():
            if self.is_restored:
                batches: Any = self.iterator()
            else:
                self._set_states(saved["start"])
                batches = iter(copy_of(self._copy, persistent_workers=True, reknit_start=saved["workers"]))
            # The next pass is already waiting there for its first indices.
            unheard = functools.partial(type(batches)._next_index, batches)
            with suppress(StopIteration), mock.patch.object(batches, "_next_index", unheard):
                for _ in range(batches._num_yielded, saved["taken"]):
                    type(batches)._next_data(batches)
                    heartbeat()
        return states_in(batches)

    def _restart(self, start: dict[str, Any], workers: dict[str, Any]) -> None:
        """Make the iterator anew in its place."""
        iterator: Any = self.iterator()
        if iterator._num_workers:
            iterator._shutdown_workers()
        copied = copy_of(self._copy, persistent_workers=self.is_persistent, reknit_start=workers)
        self._set_states(start)
        self._start, self._at_first_read = start, None
        self._is_first, self._workers_at_start = workers["is_first"], workers["at_start"]
        self._reads, self.first, self._last = 0, None, None
        if not self.is_stream:
            iterator._next_index = self._read_first_indices
        type(iterator).__init__(iterator, copied)

    def _skip(self, saved: dict[str, Any], heartbeat: Callable[[], object]) -> str | None:
        iterator: Any = self.iterator()
        while self._reads < saved["taken"]:
            heartbeat()
            if saved["last"] and self._reads + 1 == saved["taken"]:
                set_global_states(saved["last"][0])
            try:
                if self.is_stream or iterator._num_workers:
                    self._read_batch()
                else:
                    iterator._next_index()
                    self._reads += 1
            except StopIteration:
                return "now has fewer batches in it"
            iterator._num_yielded = self._reads
            if None not in (self.first, saved["first"]) and self.first != saved["first"]:
                return "now begins that pass with another batch"
        if saved["last"] and self._last and saved["last"][1] != self._last[1]:
            return "shuffles it with a global generator that the steps draw from too. Give it one of its own"
        return None

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        before = self._states()
        try:
            yield
        finally:
            self._set_states(before)
            for name, each in self.numbers.items() if not self._reads else ():
                member(self.dataset, "attribute", name)[1](each)


def _is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")
