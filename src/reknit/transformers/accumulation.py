"""Keeps a `Trainer`'s global batch in a job that may go on without some of its hosts."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from reknit.errors import ConfigError
from reknit.state.inputs import input_of
from reknit.transformers.full_steps import FullSteps
from reknit.worker.loops.accelerate_batches import has_plain_batches
from reknit.worker.loops.accelerate_passes import has_one_order, splits_batches
from reknit.worker.loops.resizing import WITH_MIN_HOSTS


def accumulation_for(
    trainer: Any, loader: Any, full_world_size: int, world_sizes: Sequence[int], patches: ExitStack
) -> int:
    """Return the batches for a step that keep the global batch of a job that may lack some of its hosts."""
    args = trainer.args
    steps: int = args.gradient_accumulation_steps
    if trainer.get_tp_size() * trainer.get_cp_size() > 1:
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and only the script knows how another number would share the model and the "
            "batches. With tensor or context parallelism, give --spares in place of --min-hosts."
        )
    if input_of(loader):
        return steps
    if not (hasattr(loader, "base_dataloader") and has_one_order(loader)):
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and reknit cannot share out this loader anew. Use the trainer's own loader "
            "with its usual sampler, a stream with `dispatch_batches` and at most one worker, or "
            "reknit.torch.Batches. To keep one size, give --spares in place of --min-hosts."
        )
    if splits_batches(loader):
        return steps
    if has_plain_batches(loader) and trainer.accelerator.even_batches and not loader.use_stateful_dataloader:
        is_full = full_world_size == args.world_size
        return steps if is_full else FullSteps(trainer, loader, full_world_size).install(patches)
    batches = steps * full_world_size
    if odd := [size for size in (args.world_size, *world_sizes) if batches % size]:
        multiple = math.lcm(full_world_size, args.world_size, *world_sizes) // full_world_size
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and {odd[0]} ranks cannot share a step's {batches} batches of this loader, "
            "since Accelerate deals them out one to each rank. Make gradient_accumulation_steps a multiple "
            f"of {multiple}, raise --min-hosts, or use reknit.torch.Batches."
        )
    return batches // int(args.world_size)
