"""Follows the passes over PyTorch loaders that a script makes by itself, and leaves their batches alone."""

import copy
import functools
import gc
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from reknit.state.heap import instances_of
from reknit.worker.loops.randomness import global_states, own_states, set_global_states, set_own_states

_BATCHERS = {"BatchSampler": "sampler", "BatchSamplerShard": "batch_sampler"}
_RANDOM = "RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler"
_SHUFFLERS = *_RANDOM, "SeedableRandomSampler", "DistributedSampler"
_LIBRARIES = "torch.", "torchdata.", "accelerate."


class ScriptPass:
    """One pass of the script's. It must not keep the iterator alive, whose end lets the workers go."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        """`loader` is None for a pass that began before the run. Otherwise the pass is about to begin."""
        self.taken: int = iterator._num_yielded if loader is None else 0
        """How many batches the script had had at the last step's end."""
        self.first: int | None = None
        """A checksum of the first batch's indices, or of a stream's first batch."""
        self.iterator = weakref.ref(iterator)
        self.dataset = dataset = loader.dataset if loader is not None else iterator._dataset
        self.indices = (iterator if loader is None else loader)._index_sampler
        self.is_stateful = hasattr(iterator, "state_dict")
        self.is_stream = isinstance(dataset, IterableDataset)
        self.before_read: Callable[[int], None] = lambda count: None
        self.after_read: Callable[[int], bool] = lambda count: False
        """Both hear how many batches were read: for the first two, and for as long as this returns true."""
        self.is_augmented = False
        """Whether reading the second batch drew from a global generator."""
        self.is_exhausted = False
        """Whether the pass has ended while `after_read` was listening."""
        self._reads = 0
        self._loader = None if loader is None else weakref.ref(loader)
        self._twin = copy.copy(loader) if self.is_stream else None
        if self._twin is not None:
            vars(self._twin).update(_iterator=None, persistent_workers=False)
        sampler = self.indices
        while link := _BATCHERS.get(_stock_name(sampler)):
            sampler = getattr(sampler, link)
        kind, generator = _stock_name(sampler), getattr(sampler, "generator", None)
        self.is_shuffled = kind in _SHUFFLERS
        self.seed: int | None = None
        """The seed of the order."""
        self.is_from_seed = self.lacks_seed = False
        self.has_generator = kind == "SeedableRandomSampler" or generator is not None
        self.global_seed = torch.initial_seed() if _is_unused(torch.default_generator) else None
        """What the script has given `torch.manual_seed` just before this pass."""
        if kind == "SeedableRandomSampler":
            self.seed, self.is_from_seed = sampler.initial_seed + sampler.epoch, True
        elif kind == "DistributedSampler" and sampler.shuffle:
            self.seed, self.is_from_seed = sampler.seed + sampler.epoch, True
        elif kind in _RANDOM and loader is not None:
            self.seed = generator.initial_seed() if generator else self.global_seed
            self.is_from_seed = _is_unused(generator or torch.default_generator)
            is_accelerates = _stock_name(self.indices) == "BatchSamplerShard" and loader.generator is None
            self.lacks_seed = is_accelerates or not (generator or self.is_from_seed)
        is_prefetched = loader is None and not self.is_stream and iterator._num_workers
        is_moved = self.taken or getattr(loader, "next_iter_state", None)
        if not (is_prefetched or is_moved or self.is_stream):
            iterator._next_index = self._read_first_indices
        if not is_moved:
            iterator._next_data = self._read

    @functools.cached_property
    def name(self) -> str:
        """What tells this loader from the script's others, also in another process."""
        return f"{type(self.dataset).__name__} {None if self.is_stream else _length(self.dataset)}"

    @functools.cached_property
    def length(self) -> int | None:
        return None if self.is_stream else _length(self.indices)

    def count(self) -> int:
        """Return how many batches the script has had, or 0 if it has let go of the pass."""
        if (iterator := self.iterator()) is None:
            return 0
        loader = self._loader and self._loader()
        # One reference is this function's, and one is the argument's. Some loaders keep their last iterator.
        if sys.getrefcount(iterator) <= 2 + (getattr(loader, "_iterator", None) is iterator):
            return 0
        count: int = iterator._num_yielded
        if count and self._prepared and (prepared := self._prepared()) is not None:
            return count - (not prepared.end_of_dataloader)  # Accelerate reads one batch ahead.
        return count

    @property
    def is_ahead(self) -> bool:
        """Whether the next batch is read before the script asks for it."""
        return self._prepared is not None

    def is_cycled(self) -> bool:
        """Return whether `itertools.cycle` will go on with its batches. That takes tens of milliseconds."""
        return any(type(each) is itertools.cycle for each in gc.get_referrers(self.iterator()))

    def begins_again_after(self, count: int, heartbeat: Callable[[], object]) -> bool:
        """Return whether a pass of unknown length ends after `count` batches, or repeats its first there."""
        source = self._twin if self.is_stream else self.indices
        if source is None or self.first is None:
            return False
        shared, own = global_states(), own_states(source)
        try:
            for number, each in enumerate(source):
                heartbeat()
                if number == count:
                    return self._checksum(each) == self.first
            return True
        finally:
            set_global_states(shared)
            set_own_states(source, own)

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
        self.first = self._checksum(indices)
        return indices

    def _read(self) -> Any:
        """Stand in for the first calls of the iterator's method, so that the other batches cost nothing."""
        iterator: Any = self.iterator()
        del iterator._next_data
        self.before_read(self._reads)
        before = global_states() if self._reads == 1 else None
        self.is_exhausted = True
        batch = iterator._next_data()
        self.is_exhausted, self._reads = False, self._reads + 1
        if before:
            self.is_augmented = global_states() != before
        elif self._reads == 1 and self.is_stream:
            self.first = self._checksum(batch)
        if self.after_read(self._reads) or self._reads == 1:
            iterator._next_data = self._read
        return batch

    def _checksum(self, value: Any) -> int:
        if type(self.dataset) is Subset and isinstance(value, list | int):
            value = [self.dataset.indices[each] for each in (value if isinstance(value, list) else [value])]
        return functools.reduce(lambda total, part: zlib.crc32(part, total), _parts_of(value), 0)


@contextmanager
def following(on_pass: Callable[[ScriptPass, Callable[[], None]], None]) -> Iterator[None]:
    """Call `on_pass` for each pass that has begun or will, with a function that it must call to begin it."""
    base: Any = _BaseDataLoaderIter
    create, reset = base.__init__, base._reset

    def follow(iterator: Any, loader: Any, begin: Callable[[], None]) -> None:
        dataset = iterator._dataset if loader is None else loader.dataset
        if type(dataset).__module__.startswith("reknit."):  # It has a position of its own.
            begin()
        else:
            on_pass(ScriptPass(iterator, loader), begin)

    def create_and_follow(iterator: Any, loader: Any) -> None:
        follow(iterator, loader, lambda: create(iterator, loader))

    def reset_and_follow(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if first_iter:
            reset(iterator, loader, first_iter)
        else:
            follow(iterator, loader, lambda: reset(iterator, loader))

    for each in instances_of("torch.utils.data.dataloader", "_BaseDataLoaderIter"):
        if hasattr(each, "_num_yielded"):
            follow(each, None, lambda: None)
    each = None  # It would count as the script's reference.
    # Searching the heap again would be too slow, since any step may begin a pass.
    base.__init__, base._reset = create_and_follow, reset_and_follow
    try:
        yield
    finally:
        base.__init__, base._reset = create, reset


def _stock_name(sampler: Any) -> str:
    return type(sampler).__name__ if type(sampler).__module__.startswith(_LIBRARIES) else ""


def _is_unused(generator: Any) -> bool:
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return bool(torch.equal(generator.get_state(), seeded.get_state()))


def _length(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError, OverflowError):
        return len(sized)
    return None


def _parts_of(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        yield value.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _parts_of(each)
    else:
        yield ascii(value).encode()
