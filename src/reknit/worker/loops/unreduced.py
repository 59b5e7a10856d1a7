"""Refuses steps that end in an accumulation without communication, in a job whose size may change.

Each rank then has gradients of its own, which another number of ranks cannot take over.
"""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from reknit.errors import ConfigError
from reknit.state.heap import instances_of
from reknit.worker.loops.resizing import WITH_MIN_HOSTS


class UnreducedGradients:
    """Watches the first step."""

    def __init__(self, *, is_checked: bool) -> None:
        self._is_unreduced = False
        self._hook: Any = is_checked and register_optimizer_step_post_hook(
            torch.compiler.disable(self._note_update)
        )

    def note_backward(self) -> None:
        if self._hook:
            wrappers = instances_of("torch.nn.parallel", "DistributedDataParallel")
            groups = instances_of("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup")
            syncs = [each.require_backward_grad_sync for each in wrappers]
            self._is_unreduced = not all(syncs + [each.reduce_grads for each in groups])

    def end_step(self) -> None:
        self.close()
        if self._is_unreduced:
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and this one ends with "
                "gradients that the ranks have not summed, as under `no_sync`. Make the whole accumulation "
                "one step, as in `run.batches(loader, per_step=4)`."
            )

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None

    def _note_update(self, *arguments: object) -> None:
        self._is_unreduced = False
