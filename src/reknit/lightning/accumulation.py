"""Lets any number of ranks go on from a checkpoint in the middle of an accumulation.

DDP averages the gradients only at an accumulation's last batch. The checkpoint gets their mean, which serves
any other number of ranks, and each rank's own beside it, with which the same ranks end bit-identical.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from reknit.lightning.library import uses_fsdp_1

OwnGradients = dict[str, Any]
"""By the parameter's name. None stands for one that only other ranks have used."""


@contextmanager
def averaged_gradients(trainer: Any) -> Iterator[OwnGradients]:
    """Replace the gradients by their mean for a while, and yield this rank's own. All ranks must call it."""
    strategy, own = trainer.strategy, {}
    # FSDP has averaged its gradients already. Those of FSDP 2 are DTensors.
    has_own = trainer.world_size > 1 and not uses_fsdp_1(trainer)
    parameters = dict(trainer.lightning_module.named_parameters()) if has_own else {}
    is_local = [type(each.grad) is torch.Tensor and not each.grad.is_sparse for each in parameters.values()]
    users = strategy.reduce(torch.tensor(is_local, device=strategy.root_device).float(), reduce_op="sum")
    for (name, parameter), count in zip(parameters.items(), users.tolist(), strict=True):
        if count:
            own[name] = None if parameter.grad is None else parameter.grad.to("cpu", copy=True)
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad.copy_(strategy.reduce(parameter.grad.contiguous(), reduce_op="mean"))
    yield own
    put_gradients(trainer, own)


def put_gradients(trainer: Any, own: OwnGradients) -> None:
    for name, gradient in own.items():
        parameter = trainer.lightning_module.get_parameter(name)
        parameter.grad = None if gradient is None else parameter.grad.copy_(gradient)
