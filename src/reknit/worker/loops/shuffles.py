"""Notes what one of PyTorch's random samplers shuffles with, so that other ranks can draw the same order."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from reknit.worker.loops.passes import Place


def can_shuffle_again(sampler: Any) -> bool:
    return type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class WatchedShuffle:
    """Stands in for the batch sampler around `sampler`, and reports the generator just before that draws."""

    def __init__(self, batches: Any, sampler: Any, report: Callable[[Place], object]) -> None:
        self._batches, self._sampler, self._report = batches, sampler, report

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        own = self._sampler.generator
        state = (own or torch.default_generator).get_state().numpy().tobytes()
        self._report({"sampler": description_of(self._sampler), "is_global": own is None, "state": state})
        yield from self._batches


def description_of(sampler: Any) -> str:
    return f"{type(sampler).__name__} {len(sampler)}"


class RepeatedShuffle:
    """Gives the order that was reported, and leaves the sampler's generator as that pass would have."""

    def __init__(self, sampler: Any, shuffle: Place) -> None:
        self._sampler, self._shuffle = sampler, shuffle

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        sampler, is_global = copy.copy(self._sampler), self._shuffle["is_global"]
        state = torch.frombuffer(bytearray(self._shuffle["state"]), dtype=torch.uint8)
        if not is_global:
            sampler.generator = sampler.generator or torch.Generator()
            sampler.generator.set_state(state)
            order: Iterator[int] = iter(sampler)
            return order
        with torch.random.fork_rng(devices=[]):
            sampler.generator = None
            torch.set_rng_state(state)
            return iter(list(sampler))
