"""Shares out the global batches of a `DistributedSampler` among another number of ranks."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from reknit.state.inputs import Share


class Layout(NamedTuple):
    """The global batches are those that this many ranks would draw, each with this batch size."""

    ranks: int
    batch_size: int

    @property
    def global_batch_size(self) -> int:
        return self.ranks * self.batch_size


class GlobalBatchSampler(BatchSampler):  # type: ignore[misc]
    """Gives this rank's share of each global batch of a `layout`, after an epoch's first `samples_before`.

    At the layout's own size, those are the batches that `original` gives.
    """

    def __init__(self, original: Any, layout: Layout, samples_before: int = 0) -> None:
        super().__init__(original.sampler, original.batch_size, original.drop_last)
        self.stands_in_for = original
        self.layout = layout
        self._samples_before = samples_before
        self._sampler: Any = original.sampler

    def __len__(self) -> int:
        whole, rest = divmod(self._samples(), self.layout.global_batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        everything, count = copy.copy(self._sampler), len(self._sampler.dataset)
        vars(everything).update(num_replicas=1, rank=0, num_samples=count, total_size=count)
        rest = list(everything)[self._samples_before :]
        padded = itertools.islice(itertools.cycle(rest), self._samples())
        for _ in range(len(self)):
            batch = list(itertools.islice(padded, self.layout.global_batch_size))
            # A rank with no sample would miss the others' collectives. Its share counts as none.
            yield batch[self._sampler.rank :: self._sampler.num_replicas] or batch[:1]

    def share_of(self, number: int) -> Share:
        """Return this rank's share of the batch with that number."""
        size, ranks = self.layout.global_batch_size, self._sampler.num_replicas
        total = min(size, self._samples() - number * size)
        return Share(len(range(self._sampler.rank, total, ranks)), total, ranks)

    def _samples(self) -> int:
        """Count what all ranks get together, which the sampler cuts or pads to a multiple of the ranks."""
        each, rest = divmod(max(0, len(self._sampler.dataset) - self._samples_before), self.layout.ranks)
        return (each + bool(rest and not self._sampler.drop_last)) * self.layout.ranks


def layout_of(loader: Any) -> Layout | None:
    """Return how a `DataLoader` makes global batches, or None unless they follow from one known order."""
    batches = loader.batch_sampler
    if isinstance(batches, GlobalBatchSampler):
        return batches.layout
    if iterates_like(batches, BatchSampler) and iterates_like(batches.sampler, DistributedSampler):
        return Layout(batches.sampler.num_replicas, batches.batch_size)
    return None


def keep_layout(loader: Any, kept: Layout, given_before: Layout) -> Layout:
    """Have the loader give the global batches of `kept`. Return their layout, after any edit of the script's.

    `given_before` is what the script had asked for when `kept` was last used.
    """
    layout = follow_edit(kept, given_before, given_layout(loader))
    if isinstance(loader.batch_sampler, GlobalBatchSampler):
        loader.batch_sampler.layout = layout
    else:
        vars(loader)["batch_sampler"] = GlobalBatchSampler(loader.batch_sampler, layout)
    return layout


def given_layout(loader: Any) -> Layout:
    """Return the layout that the script has asked for."""
    return Layout(loader.batch_sampler.sampler.num_replicas, loader.batch_sampler.batch_size)


def follow_edit(kept: Layout, before: Layout, now: Layout) -> Layout:
    """Return `kept` with any edit of the batch size between the script's `before` and `now`."""
    if now.ranks == kept.ranks:
        return now
    # Some scripts divide a global batch size by the ranks, and round the result.
    is_divided = abs(now.global_batch_size - before.global_batch_size) < max(now.ranks, before.ranks)
    if is_divided and now.ranks != before.ranks:
        return kept
    return Layout(kept.ranks, max(1, round(kept.batch_size * now.batch_size / before.batch_size)))


def iterates_like(sampler: Any, kind: type[Any]) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__
