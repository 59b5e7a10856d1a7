"""A pass over a map-style `DataLoader`, which resumes without loading the samples that it skips."""

import copy
import inspect
import itertools
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from reknit.errors import StateError
from reknit.state.inputs import Share
from reknit.worker.loops.global_batch import GlobalBatchSampler, Layout, layout_of
from reknit.worker.loops.passes import Pass, Place, base_of, drop_early_iterator, early_iterator, has_workers
from reknit.worker.loops.randomness import (
    States,
    global_states,
    own_states,
)
from reknit.worker.loops.torch_workers import InWorker

_LARGEST_CHOSEN_SEED = 2**32  # PyTorch's own seeds have 53 bits or more.
_LOADING = re.compile(r"\.(dataset|collate_fn)")


class _Indices:
    """Stands in for a loader's sampler, and leaves out the first batches of a pass."""

    def __init__(self, sampler: Any) -> None:
        self.source = self.original = sampler
        self.skip = self.skipped = 0
        self.begun: Iterator[Any] | None = None
        """The indices of the next pass, if the loader has asked its sampler for them already."""

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        # A sampler may draw its seed now or at its first index, and both must stay where they are.
        indices, skip, self.begun = self.begun or iter(self.source), self.skip, None

        def rest() -> Iterator[Any]:
            self.skipped = sum(1 for _ in itertools.islice(indices, skip))
            yield from indices

        return rest()


class _Copy:
    """A loader's twin that reknit drives. It lives as long as the loader, since its workers may persist."""

    def __init__(self, loader: Any) -> None:
        # The workers drop a stream's short last batch themselves, so that they report what it has drawn.
        least = loader.batch_size if loader.drop_last and _is_stream(loader) else 0
        self.loader, self.in_worker = copy.copy(loader), InWorker(loader, least)
        self.indices = _Indices(loader._index_sampler)
        self.spawned_from: Place | None = None
        """The generators from which persistent workers got their seeds."""
        self.left: Any = None
        """The iterator of a pass that was cut short, whose persistent workers have gone on loading."""
        self.reader: object = None
        """Stands for the pass that the persistent workers now serve."""
        replaced: dict[str, Any] = {
            "batch_sampler" if loader.batch_sampler is not None else "sampler": self.indices,
            "_iterator": None,
            "_initial_iter_for_state_dict": False,  # A StatefulDataLoader would look for that iterator.
        }
        if least:
            replaced["drop_last"] = False
        if loader.num_workers:
            replaced |= {"collate_fn": self.in_worker.collate, "worker_init_fn": self.in_worker.initialize}
        vars(self.loader).update(replaced)

    def open(self) -> object:
        """Return what stands for a new pass. The last one may still be open, as Lightning leaves it."""
        if self.reader is not None:
            self.left = self.loader._iterator
            self.note_unused_batches()
        self.reader = object() if self.loader.persistent_workers else None
        return self.reader

    def leave(self, reader: object) -> None:
        """Note that a pass was cut short, unless a later one has the workers by now."""
        if reader and self.reader is reader:
            self.left, self.reader = self.loader._iterator, None

    def note_unused_batches(self) -> None:
        """Find out what the workers have drawn for the batches that they had been asked for in advance."""
        batches, self.left = self.left, None
        if batches is not None:
            batches._sampler_iter = iter(())
            with suppress(Exception):  # The script would never have seen these batches' errors.
                while True:
                    self.in_worker.receive(next(batches)[1])


_copies: weakref.WeakKeyDictionary[Any, _Copy] = weakref.WeakKeyDictionary()


def can_skip(loader: Any) -> bool:
    """Return whether this is a map-style loader of PyTorch, torchdata or Accelerate, with their own loop."""
    loops = {type(each).__iter__.__qualname__ for each in (loader, base_of(loader))}
    is_known = loops <= {"DataLoader.__iter__", "StatefulDataLoader.__iter__", "DataLoaderShard.__iter__"}
    return is_known and not _is_stream(loader)


def is_persistent_stream(loader: Any) -> bool:
    has_own_loop = type(loader).__iter__ is not torch.utils.data.DataLoader.__iter__
    return _is_stream(loader) and loader.persistent_workers and not has_own_loop


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def batches_left(loader: Any, place: Place, ranks_then: int, ranks_now: int) -> int | None:
    """Return the length of a restored pass's rest, if it will be divided anew."""
    if not place.get("batch_size"):
        return None
    before, now = place["layout"] and Layout(*place["layout"]), layout_of(loader)
    if before == now and (now or (ranks_then, place["batch_size"]) == (ranks_now, loader.batch_size)):
        return None
    if not (before and now):
        raise StateError(
            f"The checkpoint is in the middle of an epoch that {ranks_then} ranks began in batches of "
            f"{place['batch_size']}. Only PyTorch's own DistributedSampler, before and after, can divide "
            "its rest anew. Finish the epoch as it began."
        )
    return len(GlobalBatchSampler(loader.batch_sampler, now, _samples_behind(place, before)))


def _samples_behind(place: Place, layout: Layout) -> int:
    return int(place["samples_before"] + place["taken"] * layout.global_batch_size)


class SamplerPass(Pass):
    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        super().__init__(loader, heartbeat)
        self._base = base = base_of(loader)
        if not getattr(base, "in_order", True):
            raise StateError("A DataLoader with in_order=False has no place to resume from. Leave that out.")
        if torch.initial_seed() > _LARGEST_CHOSEN_SEED:
            drop_early_iterator(base)  # A restart could not make it again, and no order was asked for.
        if base.persistent_workers and early_iterator(base) is not None:
            raise StateError(
                "This loader started its persistent workers when it was asked for its state, so their "
                "generators cannot be saved. `run.batches` needs no state of the loader's: leave out "
                "Accelerate's use_stateful_dataloader, or the call of `state_dict`."
            )
        if not (base.persistent_workers and base in _copies):
            _copies[base] = _Copy(base)
        self._copy = _copies[base]
        self._copy.note_unused_batches()
        self._workers = base.num_workers
        self._fetched = 0
        self._samples_before = 0
        self._layout = layout_of(base) if base is loader else None
        # What it takes to fetch a batch again. Accelerate is one ahead, and workers resume by whole rounds.
        self._marks: deque[tuple[int, Place]] = deque(maxlen=2)
        self._copy.indices.source, self._copy.indices.skip = self._copy.indices.original, 0

    def place(self) -> Place:
        mark = next((each for each in reversed(self._marks) if each[0] <= self.taken), None)
        if not self._workers and self._fetched == self.taken:
            mark = self.taken, {}
        sizes = {"batch_size": self._base.batch_size, "samples_before": self._samples_before}
        sizes["layout"] = self._layout and list(self._layout)
        return (
            super().place()
            | sizes
            | {"mark": mark, "spawned_from": self._copy.spawned_from, "now": self._dataset_states()}
        )

    def carried(self) -> Place:
        if not self._base.persistent_workers:
            return super().carried()
        self._copy.note_unused_batches()
        return super().carried() | {
            "workers": dict(self._copy.in_worker.states),
            "spawned_from": self._copy.spawned_from,
        }

    def carry_on(self, carried: Place, as_made: States | None) -> None:
        super().carry_on(carried, as_made)
        self._respawn(carried.get("spawned_from"), carried.get("workers", {}))

    def is_at_end(self) -> bool:
        return self.taken == len(self._copy.indices)

    def share(self) -> Share | None:
        batches = self._copy.indices.source
        return batches.share_of(self.taken) if isinstance(batches, GlobalBatchSampler) else None

    def begin(self) -> Iterator[Any]:
        if self._workers and early_iterator(self._base) is not None:
            return super().begin()  # Those workers have taken the first indices, which no twin can get.
        return self._iterate(0, None)

    def resume(self, place: Place) -> Iterator[Any]:
        is_laid_out_anew = place.get("layout") and Layout(*place["layout"]) != self._layout
        if is_laid_out_anew or place["batch_size"] != self._base.batch_size:
            return self.resize(place, getattr(self._base.sampler, "num_replicas", 1))
        self._take_up_early_iterator(place)
        if "early_seed" in place:
            early = early_iterator(self._base)
            has_shuffled = self._workers or not (early is None or inspect.isgenerator(early._sampler_iter))
            if has_shuffled and getattr(early, "_base_seed", None) != place["early_seed"]:
                raise StateError(
                    "The checkpoint is in a pass whose order was drawn before the run, when the loader was "
                    "prepared, and the script now draws another. Put its seed and its loader back."
                )
            if self._workers:
                return super().resume(place)
        now, (skip, mark) = global_states(), place["mark"]
        self._respawn(place["spawned_from"] if place["has_spawned"] else None, mark.get("workers", {}))
        self._rewind(place)
        if place["samples_before"]:
            self._divide_rest(place["samples_before"])
        self.taken = place["taken"]
        return self._iterate(skip, (mark, now, place["now"]))

    def resize(self, place: Place, ranks: int) -> Iterator[Any]:
        drop_early_iterator(base := self._base)
        before = place.get("layout") or (place.get("batch_size") and (ranks, place["batch_size"]))
        if not (self._layout and before):
            if (
                getattr(base.sampler, "num_replicas", 1) == ranks
                and place.get("batch_size") != base.batch_size
            ):
                raise StateError(
                    f"The checkpoint is in the middle of a pass with batches of {place.get('batch_size')}. "
                    "Finish the epoch with that size, or use a DistributedSampler or Batches."
                )
            return super().resize(place, ranks)
        if Layout(*before) != self._layout:
            self._divide_rest(_samples_behind(place, Layout(*before)))
            return self.begin()
        self._divide_rest(place["samples_before"])
        self.taken = place["taken"]
        return self._iterate(self.taken - self.taken % max(1, self._workers), None)

    def _divide_rest(self, samples_before: int) -> None:
        """Share out the samples that follow these in the epoch's order, as the sampler shares out all."""
        assert self._layout
        self._copy.indices.source = GlobalBatchSampler(self._base.batch_sampler, self._layout, samples_before)
        self._samples_before = samples_before

    def _respawn(self, spawned_from: Place | None, states: dict[int, States]) -> None:
        """Give the workers their generators. Persistent ones start as in the first pass, with no batch."""
        twin = self._copy
        twin.in_worker.states = dict(states)
        if spawned_from and twin.spawned_from is None:
            now = {"global": global_states(), "own": own_states(self.loader)}
            self._rewind(spawned_from)
            source, twin.indices.source, twin.spawned_from = twin.indices.source, [], spawned_from
            list(twin.loader)
            twin.indices.source = source
            self._rewind(now)

    def _iterate(self, skip: int, resumed: tuple[Place, States, States] | None) -> Iterator[Any]:
        twin = self._copy
        self._start = {"global": global_states(), "own": own_states(self.loader)}
        self._start["has_spawned"] = twin.spawned_from is not None
        if self._base.persistent_workers and twin.spawned_from is None:
            twin.spawned_from = {key: self._start[key] for key in ("global", "own")}
        if (early := early_iterator(self._base)) is not None:
            self._start["early_seed"], twin.indices.begun = early._base_seed, early._sampler_iter
            drop_early_iterator(self._base)
        twin.indices.skip = self._fetched = skip
        batches = self._fetch(resumed)
        if self._base is self.loader:
            yield from batches
            return
        self.loader.base_dataloader = _Once(self._base, batches)
        try:
            yield from self.loader
        finally:
            self.loader.base_dataloader = self._base

    def _fetch(self, resumed: tuple[Place, States, States] | None) -> Iterator[Any]:
        """Yield the batches from `taken` on. Those between the mark and there are loaded and dropped."""
        twin, first = self._copy, self.taken
        before = twin.indices.begun and {"global": global_states(), "own": own_states(self.loader)}
        reader, batches = twin.open(), iter(twin.loader)
        if before:  # The loader's early iterator has drawn the seed that the twin has just drawn again.
            self._rewind(before)
        is_ahead = bool(resumed and "global" in resumed[0])
        if resumed and not self._workers:
            # The sampler draws its seed at its first index, before the generators move on to this batch.
            indices = batches._sampler_iter
            batches._sampler_iter = itertools.chain(list(itertools.islice(indices, 1)), indices)
        if resumed and twin.indices.skipped < twin.indices.skip:
            raise self._too_short(first)
        if resumed:
            self._rewind(resumed[0] if is_ahead else {"global": resumed[1], "own": resumed[2]})
        while True:
            self._mark()
            try:
                batch = next(batches)
            except StopIteration:
                twin.reader = None
                return
            self._fetched += 1
            if self._workers:
                batch, report = batch
                twin.in_worker.receive(report)
                if self._fetched % self._workers == 0:
                    self._mark()
            if resumed and is_ahead:
                is_ahead = False
                self._rewind({"global": resumed[1], "own": resumed[2]})
            if self._fetched > first:
                try:
                    yield batch
                except GeneratorExit:
                    twin.leave(reader)
                    raise

    def _dataset_states(self) -> States:
        """Return the generators that loading moves. Those of the sampler follow from going through it."""
        states = own_states(self.loader)
        return {
            path: each for path, each in states.items() if _LOADING.search(path) and "sampler" not in path
        }

    def _mark(self) -> None:
        if self._marks and self._marks[-1][0] == self._fetched:
            return
        if self._workers and self._fetched % self._workers == 0:
            self._marks.append((self._fetched, {"workers": dict(self._copy.in_worker.states)}))
        elif not self._workers and self._base is not self.loader:
            self._marks.append((self._fetched, {"global": global_states(), "own": self._dataset_states()}))


class PersistentStreamPass(Pass):
    """Serves a stream whose workers persist, and so begin each pass with the generators of the last."""

    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        super().__init__(loader, heartbeat)
        if loader not in _copies:
            _copies[loader] = _Copy(loader)
        self._copy = _copies[loader]
        self._copy.note_unused_batches()

    def carried(self) -> Place:
        self._copy.note_unused_batches()
        return super().carried() | self._of_workers()

    def carry_on(self, carried: Place, as_made: States | None) -> None:
        super().carry_on(carried, as_made)
        self._take_workers(carried)

    def begin(self) -> Iterator[Any]:
        twin, now = self._copy, {"global": global_states(), "own": own_states(self.loader)}
        reader = twin.open()
        self._start = now | self._of_workers()
        is_respawned = twin.spawned_from and not has_workers(twin.loader)
        twin.spawned_from = twin.spawned_from or now
        if is_respawned:  # Only the first pass draws their seed.
            self._rewind(twin.spawned_from)
        batches = iter(twin.loader)
        if is_respawned:
            self._rewind(now)
        return self._fetch(batches, reader)

    def resume(self, place: Place) -> Iterator[Any]:
        self._take_workers(place)
        return super().resume(place)

    def _of_workers(self) -> Place:
        return {"workers": dict(self._copy.in_worker.states), "spawned_from": self._copy.spawned_from}

    def _take_workers(self, place: Place) -> None:
        """Replace any workers that a trainer has started before the restore."""
        twin = self._copy = _copies[self.loader] = _Copy(self.loader)
        twin.in_worker.states, twin.spawned_from = dict(place.get("workers", {})), place.get("spawned_from")

    def _fetch(self, batches: Iterator[Any], reader: object) -> Iterator[Any]:
        for batch, report in batches:
            self._copy.in_worker.receive(report)
            try:
                if not report.is_dropped:
                    yield batch
            except GeneratorExit:
                self._copy.leave(reader)
                raise
        self._copy.reader = None


class _Once:
    """Stands in for the loader inside one of Accelerate's, for one pass."""

    def __init__(self, base: Any, batches: Iterator[Any]) -> None:
        vars(self).update({name: each for name, each in vars(base).items() if name != "_iterator"})
        self._length, self._batches = len(base), batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches
