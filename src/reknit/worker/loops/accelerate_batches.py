"""Shares out the global batches of a loader that Accelerate has prepared among another number of ranks."""

import itertools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from reknit.cluster.discovery import rank_and_size
from reknit.state.inputs import Share
from reknit.worker.loops.global_batch import Layout, iterates_like
from reknit.worker.loops.passes import Place
from reknit.worker.loops.shuffles import can_shuffle_again
from reknit.worker.loops.torch_passes import can_skip, is_stream

Kind = TypeVar("Kind", bound="PreparedBatchSampler")


class PreparedBatchSampler:
    """Stands in for Accelerate's `BatchSamplerShard`, and gives the global batches of a `layout`.

    At the layout's own size, those are the batches that Accelerate gives. The numbers are not attributes
    of their own, since a pass would restore them as a sampler's counters.
    """

    def __init__(self, batches: Any, given: Layout, rank: int) -> None:
        self.batch_sampler = batches
        self.given = self.layout = given
        self.own: Place = {"rank": rank, "samples_before": 0}

    @property
    def batch_size(self) -> int:
        return self.layout.batch_size

    @property
    def num_processes(self) -> int:
        return self.layout.ranks

    def after(self, samples: int) -> None:
        """Leave out the first samples of the epoch. Call it on a copy."""
        self.own = self.own | {"samples_before": samples}

    def __len__(self) -> int:
        whole, rest = divmod(self._samples(), self.layout.global_batch_size)
        return whole + bool(rest and not self.batch_sampler.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.global_batches():
            # A rank with no sample would miss the others' collectives. Its share counts as none.
            yield [batch[each] for each in self._part_of(len(batch))] or batch[:1]

    def global_batches(self) -> Iterator[list[int]]:
        size = self.layout.global_batch_size
        order = iter(self.batch_sampler.sampler)
        first = list(itertools.islice(order, size))
        rest = itertools.islice(itertools.chain(first, order), self.own["samples_before"], None)
        while batch := list(itertools.islice(rest, size)):
            if len(batch) < size and self.batch_sampler.drop_last:
                return
            if self.layout.ranks > 1:
                batch += itertools.islice(itertools.cycle(first), size - len(batch))
            yield batch

    def samples_in(self, batches: int) -> int:
        """Return how many samples all ranks get while this one gets so many batches."""
        return batches * self.layout.global_batch_size

    def share_of(self, number: int) -> Share:
        """Return this rank's share of the batch with that number."""
        size = self.layout.global_batch_size
        total = size if self.layout.ranks > 1 else min(size, self._samples() - number * size)
        return Share(len(self._part_of(total)), total, self.given.ranks)

    def fills_last_batch(self) -> bool:
        """Return whether the layout's ranks need repeated samples to end an epoch together."""
        is_odd = len(self.batch_sampler.sampler) % self.layout.global_batch_size
        return bool(is_odd and self.layout.ranks > 1 and not self.batch_sampler.drop_last)

    def _part_of(self, total: int) -> range:
        rank, ranks = self.own["rank"], self.given.ranks
        return range(total * rank // ranks, total * (rank + 1) // ranks)

    def _samples(self) -> int:
        return int(max(0, len(self.batch_sampler.sampler) - self.own["samples_before"]))


def has_plain_batches(loader: Any) -> bool:
    """Return whether a prepared loader cuts one order into batches, and has not yet begun to."""
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    has_begun = loader.use_stateful_dataloader and loader.num_workers  # Its workers start in `prepare`.
    return not has_begun and can_skip(loader) and iterates_like(batches, BatchSampler)


def can_keep(loader: Any) -> bool:
    """Return whether any number of ranks can draw this prepared loader's order, and cut it as it would."""
    if not has_plain_batches(loader):
        return False
    sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler).sampler
    return _is_seeded(sampler) or can_shuffle_again(sampler)


def stand_in(loader: Any, kind: type[Kind]) -> Kind:
    """Return the loader's batch sampler, which from now on is one whose layout can be set."""
    if isinstance(outer := loader.batch_sampler, kind):
        return outer
    batches, ranks = getattr(outer, "batch_sampler", outer), getattr(outer, "num_processes", 1)
    size = batches.batch_size // (ranks if getattr(outer, "split_batches", False) else 1)
    own = kind(batches, Layout(ranks, size), getattr(outer, "process_index", 0))
    vars(loader.base_dataloader)["batch_sampler"] = own  # A DataLoader refuses the assignment.
    return own


def behave_as_on(layout: Layout, batches: PreparedBatchSampler) -> None:
    """Have the sampler and the prepared schedulers do what Accelerate has them do on the layout's ranks."""
    batches.layout, sampler = layout, batches.batch_sampler.sampler
    if layout.ranks > 1 and can_shuffle_again(sampler) and sampler.generator is None:
        with torch.random.fork_rng(devices=[]):  # Accelerate makes a generator only for several ranks.
            sampler.generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
    _step_schedulers_as_on(layout, batches.given)


class DispatchedShares:
    """Has a loader that rank 0 reads for all make a layout's batches, and cuts them for these ranks."""

    def __init__(self, loader: Any) -> None:
        rank, ranks = rank_and_size()
        self.given = Layout(ranks, loader.batch_sampler.batch_size // (ranks if loader.split_batches else 1))
        self.last: Share | None = None
        self._rank, self._ranks = rank, ranks
        self._cut, self._is_filling = loader.slice_fn, False
        self._state = SimpleNamespace(process_index=rank, device=loader.state.device, num_processes=ranks)
        begin, fills = loader.begin, not loader._drop_last

        def begin_pass() -> None:
            self._is_filling = fills
            begin()

        loader.slice_fn, loader.state, loader.begin = self, self._state, begin_pass

    def keep(self, layout: Layout, loader: Any) -> None:
        base, self._state.num_processes = loader.base_dataloader, layout.ranks
        size = layout.global_batch_size if loader.split_batches else layout.batch_size
        base.batch_sampler.batch_size = size
        vars(base)["batch_size"] = base.batch_size and size  # It refuses an assignment.
        _step_schedulers_as_on(layout, self.given)

    def __call__(self, batch: Any, part: slice, process_index: int, num_processes: int) -> Any:
        """Stand in for `slice_fn`. Its first call in a pass takes the samples that fill the last batch."""
        if self._is_filling:
            self._is_filling = False
        else:
            total = (part.stop - part.start) * num_processes
            start, stop = (total * each // self._ranks for each in (self._rank, self._rank + 1))
            self.last = Share(stop - start, total, self._ranks)
            # A rank with no sample would miss the others' collectives. Its share counts as none.
            part = slice(start, stop) if stop > start else slice(0, 1)
        return self._cut(batch, part, process_index=self._rank, num_processes=self._ranks)


def is_dispatched(loader: Any) -> bool:
    """Return whether rank 0 reads it for all."""
    return hasattr(loader, "slice_fn")


def has_order_of_rank_0(loader: Any) -> bool:
    """Return whether rank 0 reads it for all, in an order that it can draw again beside any other ranks."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return is_dispatched(loader) and (is_stream(loader) or can_shuffle_again(sampler) or _is_seeded(sampler))


def ranks_per_share(loader: Any) -> int:
    """Return how many ranks get the same batches, as under tensor or context parallelism."""
    if is_dispatched(loader):
        return rank_and_size()[1] if loader.submesh_tp else 1
    config = sys.modules["accelerate.state"].AcceleratorState._shared_state.get("parallelism_config")
    return int(config.tp_size * config.cp_size) if config else 1


def dispatched_shares(loader: Any) -> DispatchedShares | None:
    """Return what cuts a dispatched loader's batches from now on, if any number of ranks can share them."""
    if not (has_order_of_rank_0(loader) and iterates_like(loader.batch_sampler, BatchSampler)):
        return None
    if loader.use_stateful_dataloader or ranks_per_share(loader) > 1:
        return None
    return loader.slice_fn if isinstance(loader.slice_fn, DispatchedShares) else DispatchedShares(loader)


def _is_seeded(sampler: Any) -> bool:
    return isinstance(sampler, SequentialSampler) or type(sampler).__name__ == "SeedableRandomSampler"


def _step_schedulers_as_on(layout: Layout, given: Layout) -> None:
    # A prepared scheduler takes one step for each process, and asks this name for their number.
    processes = rank_and_size()[1] * layout.ranks // given.ranks
    state = SimpleNamespace(num_processes=processes)
    vars(sys.modules["accelerate.scheduler"])["AcceleratorState"] = lambda: state
