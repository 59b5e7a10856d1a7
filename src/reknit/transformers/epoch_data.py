"""Gives a `Trainer` the batches of each epoch, and keeps its place in them."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from reknit.errors import StateError
from reknit.transformers.resizing import order_of, rest_of, samples_per_batch
from reknit.worker.loops.loaders import Loaders
from reknit.worker.loops.passes import Pass, Place
from reknit.worker.loops.randomness import (
    States,
    global_states,
    own_states,
    set_global_states,
    set_own_states,
)
from reknit.worker.session import Session

_KEY = "train"


class EpochData:
    def __init__(self, session: Session, loader: Any, length: int | None) -> None:
        """`length` is the number of batches in an epoch, if the loader has one."""
        self.done = 0
        """How many batches of this epoch lie behind."""
        self._session = session
        self._loader = loader
        self._length = length
        self._is_prepared = hasattr(loader, "base_dataloader")
        ranks = session.world_size
        self._layout: Place = {"ranks": ranks, "per_batch": None, "order": None}
        if self._is_prepared:
            self._layout |= {"per_batch": samples_per_batch(loader, ranks), "order": order_of(loader, ranks)}
        self._loaders = Loaders()
        self._pass: Pass | None = None
        self._batches: Generator[Any] | None = None
        self._peeked: list[Any] = []
        self._is_exhausted = False
        self._samples_before = 0
        """How many samples the pass leaves out, since another layout has trained on them."""
        self._before_last: Place | None = None
        self._saved: Place | None = None
        """The restored place, until the pass is open."""
        self._load_generators: Callable[[], object] | None = None

    @property
    def left(self) -> int | None:
        """How many batches this epoch still has, if that is known."""
        if self._is_exhausted:
            return 0
        return None if self._length is None else max(0, self._length - self.done)

    def place(self) -> Place:
        own = {"own": _without_samplers(own_states(self._loader))}
        if self._saved:
            return self._saved | own
        return {
            **self._layout,
            **own,
            "loaders": self._loaders.place(),
            "pass": self._pass and self._pass.place(),
            "done": self.done,
            "is_exhausted": self._is_exhausted,
            "samples_before": self._samples_before,
            "before_last": self._before_last,
        }

    def restore(self, saved: Place) -> None:
        is_resized = not self._is_same_layout(saved)
        carried = {
            key: each | {"own": {path: one for path, one in each["own"].items() if path not in saved["own"]}}
            if "own" in each
            else each
            for key, each in saved["loaders"]["carried"].items()
        }
        self._loaders.restore(saved["loaders"] | {"carried": carried}, is_resized=is_resized)
        self.done, self._is_exhausted = saved["done"], saved["is_exhausted"]
        self._samples_before = saved["samples_before"]
        self._saved = saved if saved["pass"] else None
        if self._saved and is_resized and self._is_prepared and not self._is_exhausted:
            if saved["order"] != self._layout["order"] or not self._layout["per_batch"]:
                raise StateError(
                    f"The checkpoint is in the middle of an epoch in the order of {saved['order']}, whose "
                    f"rest {self._layout['order']} cannot take over. Finish the epoch at the size that "
                    "began it."
                )
            self._samples_before += saved["pass"]["taken"] * saved["per_batch"]
            self.done = self._rest()[1]

    def restore_generators(self, saved: Place) -> None:
        """Restore those of the dataset and the collator. An evaluation may use them before the next batch."""
        if self._is_same_layout(saved):
            set_own_states(self._loader, saved["own"])

    def begin_at(self, batches: int, load_generators: Callable[[], object]) -> None:
        """Skip batches of an epoch that the trainer has begun without reknit."""
        self.done, self._load_generators = batches, load_generators
        self._samples_before = batches * (self._layout["per_batch"] or 0)

    def for_new_epoch(self) -> Any:
        """Return a stand-in for the loader, on which the trainer sets the epoch as usual."""
        return _StandIn(self._loader, self._open)

    def resume(self, epoch: int) -> Iterator[Any] | None:
        """Return the rest of the epoch, or None if it has no batch."""
        if self._batches is None:
            self._reopen(epoch)
        assert self._batches
        self._peeked = self._peeked or list(itertools.islice(self._batches, 1))
        if not self._peeked:
            return None
        return itertools.chain([self._peeked.pop()], self._batches)

    def replay_stream(self, epoch: int) -> None:
        """Read a stream up to its place now, since that may change what the run is about to restore."""
        is_stream = isinstance(getattr(self._loader, "dataset", None), torch.utils.data.IterableDataset)
        if is_stream and self.left != 0 and self._saved and self._is_same_layout(self._saved):
            self._reopen(epoch)

    def close(self) -> None:
        """Let the loader's workers go. The place stays."""
        if self._batches:
            self._batches.close()
        self._batches = None

    def end_epoch(self) -> None:
        self.close()
        self._pass = self._saved = self._before_last = None
        self.done, self._samples_before, self._is_exhausted = 0, 0, False

    def _is_same_layout(self, saved: Place) -> bool:
        return all(saved[key] == self._layout[key] for key in ("ranks", "per_batch"))

    def _rest(self) -> tuple[Any, int]:
        if not self._samples_before:
            return self._loader, 0
        return rest_of(self._loader, self._samples_before, self._layout["per_batch"])

    def _open(self) -> Iterator[Any]:
        self._pass = current = self._loaders.new_pass(self._loader, _KEY, lambda: None)
        self._loaders.carry_on(_KEY, is_resumed=False, is_in_epoch=False)
        self._batches = self._counted(current, current.begin())
        return self._batches

    def _reopen(self, epoch: int) -> None:
        session, saved, loader = self._session, self._saved, self._rest()[0]
        for each in self._loader, loader:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        # Accelerate skips the start of a stream with no sign of life.
        silence = session.phase("skipping batches") if self._samples_before else nullcontext()
        with silence, session.working("skipping batches") as heartbeat:
            self._pass = current = self._loaders.new_pass(loader, _KEY, heartbeat)
            self._loaders.carry_on(_KEY, is_resumed=bool(saved), is_in_epoch=False)
            if saved is None:
                batches = self._skip(current, 0 if self._samples_before else self.done, heartbeat)
            elif self._is_same_layout(saved):
                batches = self._resume(current, saved)
            elif self._is_prepared:
                now = global_states()
                set_global_states(saved["pass"]["global"])  # The epoch's order may come from these.
                batches = _after_first(current.begin(), lambda: set_global_states(now))
            else:
                batches = current.resize(saved["pass"], saved["ranks"])
                self.done = current.taken
        self._saved, self._batches = None, self._counted(current, batches)

    def _skip(self, current: Pass, count: int, heartbeat: Callable[[], object]) -> Iterator[Any]:
        batches = current.begin()
        for _ in itertools.islice(batches, count):
            current.taken += 1
            heartbeat()
        return _after_first(batches, self._load_generators or (lambda: None))

    def _resume(self, current: Pass, saved: Place) -> Iterator[Any]:
        place, self._before_last = saved["pass"], saved["before_last"]
        own = own_states(current.loader)
        if not self._before_last:
            return current.resume(place | {"now": {path: own[path] for path in place.get("now", ())}})
        batches, now = current.resume(place | {"taken": place["taken"] - 1}), global_states()
        set_global_states(self._before_last["global"])
        set_own_states(current.loader, self._before_last["own"])
        current.taken += len(list(itertools.islice(batches, 1)))
        set_global_states(now)
        set_own_states(current.loader, _without_samplers(own))
        return batches

    def _counted(self, current: Pass, batches: Iterator[Any]) -> Generator[Any]:
        # Accelerate makes a batch when it hands out the one before. A replay must draw the same for it.
        reads_ahead = self._is_prepared and type(current) is Pass
        while True:
            before = {"global": global_states(), "own": own_states(current.loader)} if reads_ahead else None
            if not (following := list(itertools.islice(batches, 1))):
                self._is_exhausted = True
                return
            self.done, current.taken, self._before_last = self.done + 1, current.taken + 1, before
            yield following.pop()


class _StandIn:
    def __init__(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._begin = loader, begin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


def _without_samplers(states: States) -> States:
    return {path: each for path, each in states.items() if "sampler" not in path}


def _after_first(batches: Iterator[Any], then: Callable[[], object]) -> Iterator[Any]:
    """Read the first batch now, with whatever that draws, and call `then`."""
    first = list(itertools.islice(batches, 1))
    then()
    return itertools.chain(first, batches)
