"""A pass over a map-style `DataLoader`, which resumes without loading the samples that it skips."""

import inspect
import itertools
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from reknit.errors import StateError
from reknit.state.inputs import Share
from reknit.worker.loops.global_batch import GlobalBatchSampler, Layout, layout_of
from reknit.worker.loops.loader_copies import SkippingCopy, base_of
from reknit.worker.loops.passes import Pass, Place, drop_early_iterator, early_iterator
from reknit.worker.loops.persistent_workers import replace_workers, workers_of
from reknit.worker.loops.randomness import States, global_states, own_states, states_for

_LARGEST_CHOSEN_SEED = 2**32  # PyTorch's own seeds have 53 bits or more.
_LOADING = re.compile(r"\.(dataset|collate_fn)")

_copies: weakref.WeakKeyDictionary[Any, SkippingCopy] = weakref.WeakKeyDictionary()
"""Of the loaders with persistent workers, which live as long as their loader."""


def can_skip(loader: Any) -> bool:
    """Return whether this is a map-style loader of PyTorch, torchdata or Accelerate, with their own loop."""
    loops = {type(each).__iter__.__qualname__ for each in (loader, base_of(loader))}
    is_known = loops <= {"DataLoader.__iter__", "StatefulDataLoader.__iter__", "DataLoaderShard.__iter__"}
    return is_known and not is_stream(loader)


def is_stream(loader: Any) -> bool:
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


class _Resumed(NamedTuple):
    """The generators for a pass that goes on."""

    now: Place
    before_next: Place | None
    """Those from which Accelerate had loaded the next batch in advance."""


class SamplerPass(Pass):
    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        super().__init__(loader, heartbeat)
        self._base = base = base_of(loader)
        if not getattr(base, "in_order", True):
            raise StateError("A DataLoader with in_order=False has no place to resume from. Leave that out.")
        if torch.initial_seed() > _LARGEST_CHOSEN_SEED:
            drop_early_iterator(base)  # A restart could not make it again, and no order was asked for.
        self._copy = _copies.get(base) or SkippingCopy(base)
        self._with_workers = self._copy.loader
        if base.persistent_workers:
            _copies[base] = self._copy
        self._worker_count = base.num_workers
        self._fetched = 0
        self._samples_before = 0
        self._layout = layout_of(base) if base is loader else None
        # What it takes to fetch a batch again. Accelerate is one ahead, and workers resume by whole rounds.
        self._marks: deque[tuple[int, Place]] = deque(maxlen=2)
        self._copy.indices.source, self._copy.indices.skip = self._copy.indices.original, 0

    def place(self) -> Place:
        mark = next((each for each in reversed(self._marks) if each[0] <= self.taken), None)
        if not self._worker_count and self._fetched == self.taken:
            mark = self.taken, {}
        sizes = {"batch_size": self._base.batch_size, "samples_before": self._samples_before}
        sizes["layout"] = self._layout and list(self._layout)
        sizes["drawn"] = self._copy.indices.drawn_from(mark[0]) if mark else []
        sizes["draws"] = list(self._copy.indices.draws)
        return super().place() | sizes | {"mark": mark, "now": self._dataset_states()}

    def carry_on(self, carried: Place, as_made: States | None) -> None:
        super().carry_on(carried, as_made)
        if carried["workers"]:
            self._drop_own_workers()

    def is_at_end(self) -> bool:
        try:
            return self.taken == len(self._copy.indices)
        except (TypeError, NotImplementedError):  # A sampler need not know its length.
            return super().is_at_end()

    def share(self) -> Share | None:
        batches = self._copy.indices.source
        return batches.share_of(self.taken) if isinstance(batches, GlobalBatchSampler) else None

    def begin(self) -> Iterator[Any]:
        if self._worker_count and early_iterator(self._base) is not None:
            return super().begin()  # Those workers have taken the first indices, which no copy can get.
        self._take_over_workers()
        self._copy.in_worker.states = {}
        return self._iterate(0, None)

    def resume(self, place: Place) -> Iterator[Any]:
        is_laid_out_anew = place["layout"] and Layout(*place["layout"]) != self._layout
        if is_laid_out_anew or place["batch_size"] != self._base.batch_size:
            return self.resize(place, getattr(self._base.sampler, "num_replicas", 1))
        self._take_up_early_iterator(place)
        if "early_seed" in place:
            early = early_iterator(self._base)
            has_shuffled = self._worker_count or not (
                early is None or inspect.isgenerator(early._sampler_iter)
            )
            if has_shuffled and getattr(early, "_base_seed", None) != place["early_seed"]:
                raise StateError(
                    "The checkpoint is in a pass whose order was drawn before the run, when the loader was "
                    "prepared, and the script now draws another. Put its seed and its loader back."
                )
            if self._worker_count:
                return super().resume(place)
        now, (skip, mark) = global_states(), place["mark"]
        self._put_workers(place["workers"], mark.get("workers", {}))
        self._rewind(place)
        if place["samples_before"]:
            self._divide_rest(place["samples_before"])
        self.taken = place["taken"]
        self._copy.indices.drawn, self._copy.indices.earlier_draws = place["drawn"], place["draws"]
        before_next = mark if "global" in mark else None
        return self._iterate(skip, _Resumed({"global": now, "own": place["now"]}, before_next))

    def resize(self, place: Place, ranks: int) -> Iterator[Any]:
        drop_early_iterator(base := self._base)
        if not (self._layout and (before := place["layout"])):
            if getattr(base.sampler, "num_replicas", 1) == ranks and place["batch_size"] != base.batch_size:
                raise StateError(
                    f"The checkpoint is in the middle of a pass with batches of {place['batch_size']}. "
                    "Finish the epoch with that size, or use a DistributedSampler or Batches."
                )
            return super().resize(place, ranks)
        if Layout(*before) != self._layout:
            self._divide_rest(_samples_behind(place, Layout(*before)))
            return self.begin()
        self._divide_rest(place["samples_before"])
        self.taken = place["taken"]
        return self._iterate(self.taken - self.taken % max(1, self._worker_count), None)

    def _divide_rest(self, samples_before: int) -> None:
        """Share out the samples that follow these in the epoch's order, as the sampler shares out all."""
        assert self._layout
        self._copy.indices.source = GlobalBatchSampler(self._base.batch_sampler, self._layout, samples_before)
        self._samples_before = samples_before

    def _workers(self) -> Place | None:
        return super()._workers() or workers_of(self._base)

    def _take_over_workers(self) -> None:
        """Go on with the persistent workers that the loader itself has started, as for a look at a batch."""
        if not workers_of(self._copy.loader) and (started := workers_of(self._base)):
            replace_workers(self._copy.loader, started)
            self._drop_own_workers()

    def _drop_own_workers(self) -> None:
        """Let go of them, but do not end them, since the script may hold another copy of the loader."""
        if self._base.persistent_workers:
            self._base._iterator = None

    def _put_workers(self, at_start: Place | None, drawn: dict[int, States]) -> None:
        """Give the workers what persistent ones had at the pass's start, and what they have `drawn` since."""
        self._copy.in_worker.states = dict(drawn)
        if at_start:
            states = {number: each | drawn.get(number, {}) for number, each in at_start["states"].items()}
            at_start = at_start | {"states": states}
        self._drop_own_workers()
        replace_workers(self._copy.loader, at_start)

    def _iterate(self, skip: int, resumed: _Resumed | None) -> Iterator[Any]:
        if self._worker_count and self._base is self.loader:  # As with `iter`, the workers begin at once.
            self._note_start(skip)
            return self._fetch(self._open(resumed), resumed)
        return self._iterate_lazily(skip, resumed)

    def _iterate_lazily(self, skip: int, resumed: _Resumed | None) -> Iterator[Any]:
        def batches() -> Iterator[Any]:
            yield from self._fetch(self._open(resumed), resumed)

        self._note_start(skip)
        if self._base is self.loader:
            yield from batches()
            return
        self.loader.base_dataloader = _Once(self._base, batches())
        try:
            yield from self.loader
        finally:
            self.loader.base_dataloader = self._base

    def _note_start(self, skip: int) -> None:
        self._start = {**states_for(self.loader), "workers": super()._workers()}
        if (early := early_iterator(self._base)) is not None:
            self._start["early_seed"], self._copy.indices.begun = early._base_seed, early._sampler_iter
            drop_early_iterator(self._base)
        self._copy.indices.skip = self._fetched = skip

    def _open(self, resumed: _Resumed | None) -> Iterator[Any]:
        indices = self._copy.indices
        before = indices.begun and states_for(self.loader)
        batches: Any = iter(self._copy.loader)
        if before:  # The loader's early iterator has drawn the seed that the copy has just drawn again.
            self._rewind(before)
        if resumed:
            if indices.skip:
                # The next index needs the checkpoint's generators, since a sampler may draw for each.
                indices.skip_now()
            elif not self._worker_count:
                # The sampler draws its seed at its first index, before the generators move on to this batch.
                rest = batches._sampler_iter
                batches._sampler_iter = itertools.chain(list(itertools.islice(rest, 1)), rest)
            if indices.skipped < indices.skip:
                raise self._too_short(self.taken)
            self._rewind(resumed.before_next or resumed.now)
        self._mark()
        return batches  # type: ignore[no-any-return]

    def _fetch(self, batches: Iterator[Any], resumed: _Resumed | None) -> Iterator[Any]:
        """Yield the batches from `taken` on. Those between the mark and there are loaded and dropped."""
        first, after_next = self.taken, resumed and resumed.before_next and resumed.now
        for batch in batches:
            self._fetched += 1
            if self._worker_count:
                batch, report = batch
                self._copy.in_worker.receive(report)
                self._mark()
            if after_next:
                self._rewind(after_next)
                after_next = None
            if self._fetched > first:
                yield batch
            self._mark()

    def _dataset_states(self) -> States:
        """Return the generators that loading moves. Those of the sampler follow from going through it."""
        states = own_states(self.loader)
        return {
            path: each for path, each in states.items() if _LOADING.search(path) and "sampler" not in path
        }

    def _mark(self) -> None:
        if self._marks and self._marks[-1][0] == self._fetched:
            return
        if self._worker_count and self._fetched % self._worker_count == 0:
            self._marks.append((self._fetched, {"workers": dict(self._copy.in_worker.states)}))
        elif not self._worker_count and self._base is not self.loader:
            self._marks.append((self._fetched, {"global": global_states(), "own": self._dataset_states()}))


class _Once:
    """Stands in for the loader inside one of Accelerate's, for one pass."""

    def __init__(self, base: Any, batches: Iterator[Any]) -> None:
        vars(self).update({name: each for name, each in vars(base).items() if name != "_iterator"})
        self._length, self._batches = len(base), batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches
