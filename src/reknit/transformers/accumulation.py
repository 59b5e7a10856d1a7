"""Keeps a `Trainer`'s global batch in a job that may go on without some of its hosts."""

import logging
from contextlib import ExitStack
from typing import Any

from reknit.errors import ConfigError
from reknit.state.inputs import input_of
from reknit.transformers.full_steps import FullSteps
from reknit.worker.loops.accelerate_batches import has_plain_batches
from reknit.worker.loops.accelerate_passes import has_one_order, splits_batches
from reknit.worker.loops.resizing import WITH_MIN_HOSTS

log = logging.getLogger("reknit")


def accumulation_for(trainer: Any, loader: Any, full_world_size: int, patches: ExitStack) -> int:
    """Return the batches for a step that keep the global batch of a job that may lack some of its hosts."""
    args = trainer.args
    steps: int = args.gradient_accumulation_steps
    if input_of(loader):
        return steps
    if not (hasattr(loader, "base_dataloader") and has_one_order(loader)):
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and reknit cannot share out this loader anew. Use the trainer's own loader "
            "with its usual sampler, a stream with `dispatch_batches` and at most one worker, or "
            "reknit.torch.Batches. To keep one size, give --spares in place of --min-hosts."
        )
    if splits_batches(loader) or full_world_size == args.world_size:
        return steps
    if has_plain_batches(loader):
        return FullSteps(trainer, loader, full_world_size).install(patches)
    kept: int = max(1, round(steps * full_world_size / args.world_size))
    if kept * args.world_size != steps * full_world_size and not args.process_index:
        log.warning(
            "A step has %d batches on all ranks together, and would have %d with all hosts. To keep that "
            "number, make gradient_accumulation_steps a multiple of %d.",
            *(kept * args.world_size, steps * full_world_size, args.world_size),
        )
    return kept
