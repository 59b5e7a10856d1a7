"""A pass over a loader that Accelerate has prepared, whose rest other ranks or batches can take over."""

import copy
import inspect
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from reknit.cluster.discovery import rank_and_size
from reknit.errors import StateError
from reknit.state.inputs import Share
from reknit.worker.loops.accelerate_batches import (
    PreparedBatchSampler,
    has_order_of_rank_0,
    is_dispatched,
    ranks_per_share,
)
from reknit.worker.loops.passes import Pass, Place, after_first
from reknit.worker.loops.randomness import (
    States,
    global_states,
    own_states,
    set_global_states,
    set_own_states,
    states_for,
)
from reknit.worker.loops.shuffles import RepeatedShuffle, WatchedShuffle, can_shuffle_again, description_of
from reknit.worker.loops.torch_passes import SamplerPass, is_stream


class _Prepared(Pass):
    """After a change of size, its `loader` is a copy without the samples that have been trained on."""

    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        super().__init__(loader, heartbeat)
        self._whole = loader
        self._ranks = rank_and_size()[1]
        self._per_batch = samples_per_batch(loader, self._ranks)
        self._samples_left_out = self._batches_to_drop = 0
        self._shuffle: Place | None = None

    def place(self) -> Place:
        division = {"ranks": self._ranks, "per_batch": self._per_batch, "left_out": self._samples_left_out}
        if isinstance(batches := self.loader.batch_sampler, PreparedBatchSampler):
            division["taken"] = batches.samples_in(self.taken)
        order = {"order": order_of(self._whole, self._ranks), "shuffle": self._shuffle}
        return super().place() | {"division": division | order}

    def begin(self) -> Iterator[Any]:
        batches = super().begin()
        for _ in itertools.islice(batches, self._batches_to_drop):
            self._heartbeat()
        return batches

    def begin_after(self, count: int) -> Iterator[Any]:
        if not self._per_batch:
            return super().begin_after(count)
        batches = self.loader.batch_sampler
        is_kept = isinstance(batches, PreparedBatchSampler)
        self._leave_out(batches.samples_in(count) if is_kept else count * self._per_batch)
        return self.begin()

    def resume(self, place: Place) -> Iterator[Any]:
        if then := place.get("division"):
            if (then["ranks"], then["per_batch"]) != (self._ranks, self._per_batch):
                return self.resize(place, then["ranks"])
            self._leave_out(then["left_out"], then.get("shuffle"))
        return self._resume(place)

    def resize(self, place: Place, ranks: int) -> Iterator[Any]:
        if "division" not in place or (ranks, place["division"]["per_batch"]) == (
            self._ranks,
            self._per_batch,
        ):
            return super().resize(place, ranks)
        self._leave_out(_samples_behind(self._whole, place, self._ranks), place["division"].get("shuffle"))
        now = global_states()
        set_global_states(place["global"])  # The order may come from these, or from a stream's own.
        if is_stream(self._whole):
            own = {path.replace(".dataset.sampler", ".dataset"): each for path, each in place["own"].items()}
            set_own_states(self._whole, {path: each for path, each in own.items() if ".dataset." in path})
        elif generator := place.get("sampler_generator"):
            set_own_states(_sampler_of(self._whole), generator)
        return after_first(self.begin(), lambda: set_global_states(now))

    def carried(self) -> Place:
        """Add the sampler's generator for another size. Rank 0's decides the order for all."""
        return super().carried() | {"order": _generator_of(_sampler_of(self._whole))}

    def carry_on(self, carried: Place, as_made: States | None) -> None:
        is_reseeded = as_made and any(
            each != as_made.get(path, each)
            for path, each in own_states(self.loader).items()
            if path.endswith("sampler.generator")
        )
        super().carry_on(carried, as_made)
        if (order := carried.get("order")) and not is_reseeded:
            set_own_states(_sampler_of(self.loader), order)

    def _resume(self, place: Place) -> Iterator[Any]:
        return super().resume(place)

    def _leave_out(self, samples: int, shuffle: Place | None = None) -> None:
        if samples:
            assert self._per_batch
            rest, self._batches_to_drop = _rest_of(self._whole, samples, self._per_batch, shuffle)
            self._samples_left_out, self._shuffle = samples, shuffle
            super().__init__(rest, self._heartbeat)


class PreparedSamplerPass(_Prepared, SamplerPass):
    """Serves a map-style loader that each rank reads for itself."""

    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        super().__init__(loader, heartbeat)
        if can_shuffle_again(sampler := _sampler_of(loader)):
            indices, own = self._copy.indices, weakref.proxy(self)  # A cycle would keep its workers alive.
            indices.source = WatchedShuffle(indices.original, sampler, partial(setattr, own, "_shuffle"))

    def share(self) -> Share | None:
        batches = self._base.batch_sampler
        return batches.share_of(self.taken) if isinstance(batches, PreparedBatchSampler) else None

    def _note_start(self, skip: int) -> None:
        super()._note_start(skip)
        indices = self._copy.indices
        if inspect.isgenerator(begun := indices.begun) and inspect.getgeneratorstate(begun) == "GEN_CREATED":
            indices.begun = iter(indices.source)  # A stateful loader has yet to shuffle, so that is watched.


class PreparedPass(_Prepared):
    """Serves the others. Accelerate makes a batch as it hands out the one before, and so must a replay."""

    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        super().__init__(loader, heartbeat)
        self._before_batch: deque[tuple[int, Place]] = deque(maxlen=2)
        """The generators from just before each of the last batches was handed out, with its number."""

    def place(self) -> Place:
        return super().place() | {"before_last": dict(self._before_batch).get(self.taken)}

    def begin(self) -> Iterator[Any]:
        generator, batches = _generator_of(_sampler_of(self._whole)), super().begin()
        self._start["sampler_generator"] = generator
        return self._noting_generators(batches)

    def share(self) -> Share | None:
        return getattr(getattr(self.loader, "slice_fn", None), "last", None)

    def _resume(self, place: Place) -> Iterator[Any]:
        if not (before_last := place.get("before_last")):
            return super()._resume(place)
        batches, now = super()._resume(place | {"taken": place["taken"] - 1}), global_states()
        self._rewind(before_last)
        self.skip(batches, 1)
        if self.taken < place["taken"]:
            raise self._too_short(place["taken"])
        set_global_states(now)
        return batches

    def _noting_generators(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number in itertools.count(1):
            before = states_for(self.loader)
            if not (following := list(itertools.islice(batches, 1))):
                return
            self._before_batch.append((number, before))
            yield following.pop()


class _Rest(IterableDataset):  # type: ignore[misc]
    """A sampler or a stream without its first items."""

    def __init__(self, whole: Any, skipped: int) -> None:
        self.sampler, self._skipped = whole, skipped  # Under that name, a pass finds its generators.

    def __len__(self) -> int:
        return max(0, len(self.sampler) - self._skipped)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self._skipped, None)


def batches_behind(loader: Any, place: Place, ranks: int) -> int:
    """Return by how many batches the rest of a pass that another size began is shorter than the loader."""
    samples, per_batch = _samples_behind(loader, place, ranks), samples_per_batch(loader, ranks)
    assert per_batch
    rest, to_drop = _rest_of(loader, samples, per_batch)
    return to_drop if is_stream(loader) or rest is loader else len(loader) - len(rest)


def has_one_order(loader: Any) -> bool:
    """Return whether the loader has its samples in the same order on any number of ranks."""
    return order_of(loader, 1) == order_of(loader, 2) and not _reads_in_turns(loader)


def samples_per_batch(loader: Any, ranks: int) -> int | None:
    """Return how many samples all ranks together get in one batch, if that is fixed."""
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    ranks = max(
        1, (loader.state.num_processes if is_dispatched(loader) else ranks) // ranks_per_share(loader)
    )
    shares = 1 if splits_batches(loader) else getattr(loader.batch_sampler, "num_processes", ranks)
    return size and size * shares


def splits_batches(loader: Any) -> bool:
    owners = loader, loader.batch_sampler, loader.dataset
    return any(getattr(each, "split_batches", False) for each in owners)


def order_of(loader: Any, ranks: int) -> str:
    """Return a description that two loaders share if they have their samples in one order."""
    per_batch, ranks = samples_per_batch(loader, ranks), max(1, ranks // ranks_per_share(loader))
    if is_stream(loader):
        is_whole = ranks == 1 or is_dispatched(loader)
        turns = f" in turns of {loader.batch_size}" if _reads_in_turns(loader) else ""
        return f"a stream{turns}" + ("" if is_whole else f" in {ranks} shards")
    sampler = _sampler_of(loader)
    if (name := type(sampler).__name__) == "SequentialSampler":
        return f"a {name}"
    if name == "SeedableRandomSampler":
        return f"a {name} with the seed {sampler.initial_seed}"
    if has_order_of_rank_0(loader):
        return f"a {name} on rank 0"
    if name == "LengthGroupedSampler":
        return f"a {name} with groups of {getattr(sampler, 'batch_size', None)}"
    return f"a {name} on {ranks} ranks with batches of {per_batch}"


def _samples_behind(loader: Any, place: Place, ranks: int) -> int:
    then, order = place["division"], order_of(loader, ranks)
    shuffle, sampler = then.get("shuffle"), _sampler_of(loader)
    is_known = shuffle and can_shuffle_again(sampler) and shuffle["sampler"] == description_of(sampler)
    if not (then["order"] == order or is_known) or not (
        then["per_batch"] and samples_per_batch(loader, ranks)
    ):
        raise StateError(
            f"The checkpoint is in the middle of an epoch in the order of {then['order']}, whose rest "
            f"{order} cannot take over. Finish the epoch on {then['ranks']} ranks, as it began."
        )
    return int(then["left_out"] + then.get("taken", place["taken"] * then["per_batch"]))


def _rest_of(loader: Any, samples: int, per_batch: int, shuffle: Place | None = None) -> tuple[Any, int]:
    """Return a loader, and how many of its batches to drop so that it lacks this one's first `samples`.

    A stream's batches are dropped by the pass, since Accelerate would skip them with no sign of life.
    """
    from accelerate import skip_first_batches

    batches, odd_samples = divmod(samples, per_batch)
    is_kept = isinstance(loader.batch_sampler, PreparedBatchSampler)
    if not (odd_samples or shuffle or is_kept):
        if is_stream(loader) or is_dispatched(loader):
            return loader, batches
        # `samples` counts a short last batch as a whole one, and so may lie past the loader's end.
        return skip_first_batches(loader, min(batches, operator.length_hint(loader, batches))), 0
    is_sharded = is_stream(loader) and not is_dispatched(loader) and per_batch != loader.batch_size
    if _reads_in_turns(loader) or is_sharded:
        raise StateError(
            f"The checkpoint is {samples:,} samples into a stream that several processes read, which is no "
            f"whole number of batches of {per_batch}. Finish the epoch at the size that began it."
        )
    rest = skip_first_batches(loader, 0)
    base = vars(rest.base_dataloader)  # A DataLoader refuses to have these attributes assigned.
    if is_stream(loader):
        base["dataset"] = _Rest(loader.dataset, odd_samples)
        return rest, batches
    samplers = [copy.copy(each) for each in _batch_samplers(loader)]
    for outer, inner in itertools.pairwise(samplers):
        outer.batch_sampler = inner
    order = RepeatedShuffle(samplers[-1].sampler, shuffle) if shuffle else samplers[-1].sampler
    if is_kept:  # It fills the last batch from the start of the whole order.
        samplers[0].after(samples)
    samplers[-1].sampler = order if is_kept else _Rest(order, samples)
    base["batch_sampler"] = samplers[0]
    return rest, 0


def _reads_in_turns(loader: Any) -> bool:
    """Return whether several workers read a stream, so that its order depends on the batch size."""
    return is_stream(loader) and loader.num_workers > 1


def _generator_of(sampler: Any) -> States | None:
    has_own = can_shuffle_again(sampler) and sampler.generator is not None
    return {".generator": own_states(sampler)[".generator"]} if has_own else None


def _sampler_of(loader: Any) -> Any:
    return getattr(_batch_samplers(loader)[-1], "sampler", None)


def _batch_samplers(loader: Any) -> list[Any]:
    """Return the loader's batch sampler, and each that it wraps."""
    found = [loader.batch_sampler]
    while (inner := getattr(found[-1], "batch_sampler", None)) is not None:
        found.append(inner)
    return found
