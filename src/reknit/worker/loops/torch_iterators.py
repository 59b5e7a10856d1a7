"""Follows one pass over a PyTorch loader that a script makes by itself."""

import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
)

from reknit.errors import StateError
from reknit.worker.loops.loader_copies import copy_of
from reknit.worker.loops.objects import attributes_of
from reknit.worker.loops.persistent_workers import is_saved, set_states_in, states_in
from reknit.worker.loops.randomness import (
    States,
    global_states,
    set_global_states,
    set_states_for,
    states_for,
)
from reknit.worker.loops.torch_orders import Upcoming, checksum_of, first_of, fresh_seed, order_of


class FollowedPass:
    """One pass of the script's. It must not keep the iterator alive, whose end lets the workers go."""

    def __init__(self, iterator: Any, loader: Any, *, is_from_before: bool = False) -> None:
        """The pass is about to begin, unless it `is_from_before` the run. Then its `loader` may be gone."""
        self.is_from_before = is_from_before
        self.taken: int = iterator._num_yielded if is_from_before else 0
        """How many batches the script had had at the last step's end."""
        self.first: int | None = None
        """A checksum of the first batch's indices, or of a stream's first batch."""
        self.first_sample: int | None = None
        """A checksum of the first index alone, which does not depend on the batch size."""
        self._upcoming: Upcoming | None = None
        self.epoch: dict[str, int] = {}
        """The counters of the script's loops over passes."""
        self.is_begun_in_step = False
        self.iterator = weakref.ref(iterator)
        self.loader: Callable[[], Any] = (lambda: None) if loader is None else weakref.ref(loader)
        self.dataset = dataset = loader.dataset if loader is not None else iterator._dataset
        self.indices = (iterator if loader is None else loader)._index_sampler
        self.numbers = {name: each for name, each in attributes_of(dataset).items() if type(each) is int}
        self.batch_size = getattr(loader, "batch_size", None)
        self.is_stateful = hasattr(iterator, "state_dict")
        self.is_stream = isinstance(dataset, IterableDataset)
        self.is_persistent = (
            isinstance(iterator, _MultiProcessingDataLoaderIter)
            and getattr(loader, "persistent_workers", False)
            and not is_saved(loader)
        )
        self.can_restart = type(iterator).__module__ == _BaseDataLoaderIter.__module__
        self.on_begun: list[Callable[[], None]] = []
        """Called once the workers have their first indices."""
        self.on_read: Callable[[], bool] | None = None
        """Called before each read, for as long as it returns true."""
        self.before_read: Callable[[int], None] = lambda count: None
        self.after_read: Callable[[int], bool] = lambda count: False
        """Both hear how many batches were read: for the first two, and for as long as this returns true."""
        self.is_silent = False
        """Whether what a read draws from the global generators is undone."""
        self.keeps_last = True
        """Whether a stream that draws from those notes its last batch, by which a replay is checked."""
        self.is_augmented = False
        """Whether reading the second batch drew from a global generator."""
        self.is_exhausted = False
        """Whether the pass has ended while `after_read` was listening."""
        self._reads = self.taken
        self._last: tuple[States, int] | None = None
        self._copy = None
        if loader is not None:
            self._copy = copy_of(loader, persistent_workers=False)
        self._owner: Any = SimpleNamespace(dataset=dataset) if loader is None else self._copy
        self._start = None if is_from_before else self._states()
        self._at_first_read: dict[str, Any] | None = None
        self._is_first = not hasattr(iterator, "_workers")
        """Whether the pass makes its iterator, and so draws a seed for the workers."""
        self._workers_at_start: dict[int, States] | None = None
        """What persistent workers have kept from the passes before."""
        self.previous_length: int | None = None
        """Of the pass that persistent workers have finished before this one."""
        self.is_restored = False
        """Whether this is known to be the checkpoint's pass, with the workers that it had."""
        self.global_seed = fresh_seed()
        """What the script has given `torch.manual_seed` just before this pass."""
        self.order = order_of(self.indices, None if is_from_before else loader)
        is_prefetched = is_from_before and not self.is_stream and iterator._num_workers
        is_moved = self._is_moved = bool(self.taken or getattr(loader, "next_iter_state", None))
        if not (is_prefetched or is_moved or self.is_stream):
            iterator._next_index = self._read_first_indices
        if self.can_restart or not is_moved:
            iterator._next_data = self._read
        iterator.reknit_pass = self

    @functools.cached_property
    def name(self) -> str:
        """What tells this loader from the script's others, also in another process."""
        return f"{type(self.dataset).__name__} {None if self.is_stream else _length(self.dataset)}"

    @functools.cached_property
    def length(self) -> int | None:
        return None if self.is_stream else _length(self.indices)

    def is_open(self) -> bool:
        """Return whether the script still holds the iterator."""
        if (iterator := self.iterator()) is None or iterator.reknit_pass is not self:
            return False
        # Pythons differ in whether an argument counts, so compare with an object that only a variable holds.
        unshared = object()
        others = sys.getrefcount(iterator) - sys.getrefcount(unshared)
        return others > (getattr(self.loader(), "_iterator", None) is iterator)  # Some keep their last one.

    def count(self) -> int:
        """Return how many batches the script has had, or 0 if it has let go of the pass."""
        if not self.is_open():
            return 0
        iterator: Any = self.iterator()
        count: int = iterator._num_yielded
        if count and self._prepared and (prepared := self._prepared()) is not None:
            return count - (not prepared.end_of_dataloader)  # Accelerate reads one batch ahead.
        return count

    def next_sample(self) -> int | None:
        """Return the `first_sample` of a pass that has just the rest of this one, if that is known."""
        index = self._upcoming.after(self.taken) if self._upcoming else None
        return None if index is None else checksum_of(index, self.dataset)

    @property
    def is_ahead(self) -> bool:
        """Whether the next batch is read before the script asks for it."""
        return self._prepared is not None

    def is_cycled(self) -> bool:
        """Return whether `itertools.cycle` will go on with its batches. That takes tens of milliseconds."""
        return any(type(each) is itertools.cycle for each in gc.get_referrers(self.iterator()))

    def begin_from_here(self) -> None:
        """Note that the global generators have been set since this object was made."""
        self.global_seed, self._start = None, self._start and self._states()

    def note_begun(self) -> None:
        while self.on_begun:
            self.on_begun.pop(0)()

    def workers(self) -> dict[str, Any]:
        """Return the seed of the workers, and what persistent ones had when the pass began."""
        iterator: Any = self.iterator()
        return {"seed": iterator._base_seed, "is_first": self._is_first, "at_start": self._workers_at_start}

    def begin_with_workers(
        self, begin: Callable[[], None], workers: dict[str, Any] | None, *, keeps_own: bool = False
    ) -> None:
        """Begin a pass of persistent workers, as if these `workers` had run since the first launch."""
        iterator: Any = self.iterator()
        if not self._is_first:
            self.previous_length = None if self.is_prefetching() else iterator._num_yielded
            if workers and workers["at_start"]:
                set_states_in(iterator, workers["at_start"])
            self._workers_at_start = states_in(iterator)
            begin()
            return
        start = self._states()
        begin()
        if workers:
            iterator._base_seed, self._is_first = workers["seed"], workers["is_first"]
            iterator.reknit_states = self._workers_at_start = workers["at_start"]
            if not self._is_first:
                self._set_states(start | {"own": {}} if keeps_own else start)

    def has_random_workers(self) -> bool:
        """Return whether persistent workers have drawn numbers since this pass began."""
        before = self._workers_at_start or {}
        now = states_in(self.iterator()) if before else {}
        return any(
            state != before[number].get(name) and type(state) not in (int, float)
            for number, states in now.items()
            for name, state in states.items()
        )

    def is_prefetching(self) -> bool:
        iterator: Any = self.iterator()
        return any(iterator._workers_status) and bool(iterator._tasks_outstanding)

    def refusal(self, reason: str) -> StateError:
        return StateError(
            f"The loop reads a DataLoader of {type(self.dataset).__name__} by itself, {reason}."
        )

    def _states(self) -> dict[str, Any]:
        return states_for(self._owner)

    def _set_states(self, states: dict[str, Any] | None) -> None:
        if states:
            set_states_for(self._owner, states)

    @functools.cached_property
    def _prepared(self) -> "weakref.ref[Any] | None":
        """The loader of Accelerate's that this pass runs in."""
        state = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
        for each in state().dataloader_references if state else ():
            if each is not None and each._index_sampler is self.indices:
                return weakref.ref(each)
        return None

    def _read_first_indices(self) -> Any:
        iterator: Any = self.iterator()
        del iterator._next_index
        indices = iterator._next_index()
        self.first = checksum_of(indices, self.dataset)
        self.first_sample = checksum_of(first_of(indices), self.dataset)
        self._upcoming = Upcoming.of(iterator)
        return indices

    def _read(self) -> Any:
        """Stand in for the iterator's method while anything listens, so that other batches cost nothing."""
        if self.on_read and not self.on_read():
            self.on_read = None
        if not self._is_moved:
            self.before_read(self._reads)
        before = global_states() if self.is_silent else None
        self.is_exhausted = True
        batch = self._read_batch()
        self.is_exhausted = False
        if before:
            set_global_states(before)
        is_heard = not self._is_moved and self.after_read(self._reads)
        if not (is_heard or self.on_read or (self._last and self.keeps_last) or self._reads == 1):
            vars(self.iterator()).pop("_next_data", None)
        return batch

    def _read_batch(self) -> Any:
        iterator: Any = self.iterator()
        if not (self._reads or self._at_first_read):
            self._at_first_read = self._states()
        before = global_states() if self._reads == 1 or (self._last and self.keeps_last) else None
        batch = type(iterator)._next_data(iterator)
        self._reads += 1
        if self._reads == 1 and self.is_stream:
            self.first = checksum_of(batch, self.dataset)
        elif self._reads == 2:
            self.is_augmented = global_states() != before
        if before and self.is_augmented and self.is_stream and self.keeps_last:
            self._last = before, checksum_of(batch, self.dataset)
        return batch


def _length(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError, OverflowError):
        return len(sized)
    return None
