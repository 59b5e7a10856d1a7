"""Goes on with another number of ranks or another batch size, also in the middle of an epoch."""

import copy
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import skip_first_batches

from reknit.errors import ConfigError, StateError
from reknit.state.inputs import input_of
from reknit.worker.loops.resizing import WITH_MIN_HOSTS

log = logging.getLogger("reknit")


class _Rest(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A sampler or a stream without its first items."""

    def __init__(self, whole: Any, skipped: int) -> None:
        self.sampler, self._skipped = whole, skipped  # Under that name, a pass finds its generators.

    def __len__(self) -> int:
        return max(0, len(self.sampler) - self._skipped)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self._skipped, None)


def accumulation_for(loader: Any, args: Any, full_world_size: int) -> int:
    """Return the batches for a step that keep the global batch of a job that may lack some of its hosts."""
    steps: int = args.gradient_accumulation_steps
    if input_of(loader):
        return steps
    is_prepared = hasattr(loader, "base_dataloader")
    if not is_prepared or order_of(loader, 1) != order_of(loader, 2) or _reads_in_turns(loader):
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and reknit cannot share out this loader anew. Use the trainer's own loader "
            "with its usual sampler, a stream with `dispatch_batches` and at most one worker, or "
            "reknit.torch.Batches. To keep one size, give --spares in place of --min-hosts."
        )
    if _splits_batches(loader):
        return steps
    kept: int = max(1, round(steps * full_world_size / args.world_size))
    if kept * args.world_size != steps * full_world_size and not args.process_index:
        log.warning(
            "A step has %d batches on all ranks together, and would have %d with all hosts. To keep that "
            "number, make gradient_accumulation_steps a multiple of %d.",
            *(kept * args.world_size, steps * full_world_size, args.world_size),
        )
    return kept


def samples_per_batch(loader: Any, ranks: int) -> int | None:
    """Return how many samples all ranks together get in one batch of a prepared loader, if that is fixed."""
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size and size * (1 if _splits_batches(loader) else ranks)


def _reads_in_turns(loader: Any) -> bool:
    """Return whether several workers read a stream, so that its order depends on the batch size."""
    return isinstance(loader.dataset, torch.utils.data.IterableDataset) and loader.num_workers > 1


def _splits_batches(loader: Any) -> bool:
    return any(
        getattr(each, "split_batches", False) for each in (loader, loader.batch_sampler, loader.dataset)
    )


def order_of(loader: Any, ranks: int) -> str:
    """Return a description that two prepared loaders share if they have their samples in one order."""
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        is_whole = ranks == 1 or hasattr(loader, "slice_fn")  # With `dispatch_batches`, rank 0 reads for all.
        turns = f" in turns of {loader.batch_size}" if _reads_in_turns(loader) else ""
        return f"a stream{turns}" + ("" if is_whole else f" in {ranks} shards")
    sampler = getattr(_batch_samplers(loader)[-1], "sampler", None)
    if (name := type(sampler).__name__) in ("SeedableRandomSampler", "SequentialSampler"):
        return f"a {name}"
    if name == "LengthGroupedSampler":
        return f"a {name} with groups of {getattr(sampler, 'batch_size', None)}"
    return f"a {name} on {ranks} ranks with batches of {samples_per_batch(loader, ranks)}"


def rest_of(loader: Any, samples: int, per_batch: int) -> tuple[Any, int]:
    """Return a loader without the first `samples` of this one, and how many batches fewer it has."""
    batches, is_uneven = divmod(samples, per_batch)
    if not is_uneven:
        return skip_first_batches(loader, batches), batches
    rest = skip_first_batches(loader, 0)
    base = vars(rest.base_dataloader)  # A DataLoader refuses to have these attributes assigned.
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        if _reads_in_turns(loader):
            raise StateError(
                f"The checkpoint is {samples:,} samples into a stream that several workers read, which is no "
                f"whole number of batches of {per_batch}. Finish the epoch at the size that began it."
            )
        base["dataset"] = _Rest(loader.dataset, samples)
        return rest, batches
    samplers = [copy.copy(each) for each in _batch_samplers(loader)]
    for outer, inner in itertools.pairwise(samplers):
        outer.batch_sampler = inner
    samplers[-1].sampler = _Rest(samplers[-1].sampler, samples)
    base["batch_sampler"] = samplers[0]
    return rest, len(loader) - len(rest)


def _batch_samplers(loader: Any) -> list[Any]:
    """Return the loader's batch sampler, and each that it wraps."""
    found = [loader.batch_sampler]
    while inner := getattr(found[-1], "batch_sampler", None):
        found.append(inner)
    return found
