"""Weighs each rank's loss by its share of the batch, so that the gradient is the global batch's.

DDP and FSDP average the ranks' gradients, which is right only if all have as many samples. The weight goes
in where a backward pass begins, so it serves any wrapper, and leaves the loss that the script logs alone.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from reknit.state.inputs import ResumableInput, Share


class RankWeights:
    def __init__(
        self, inputs: Callable[[], Iterable[ResumableInput]], share_of_pass: Callable[[], Share | None]
    ) -> None:
        self._inputs = inputs
        self._share_of_pass = share_of_pass
        self._positions: dict[int, object] = {}
        """Where each input stood when the last step ended."""

    def end_step(self) -> None:
        self._positions = {id(each.identity()): each.position() for each in self._inputs()}

    def weight(self) -> float:
        """Return this rank's samples over the mean of all ranks', in the batches that this step has drawn."""
        inputs = {id(each.identity()): each for each in self._inputs()}
        drawn = (each.share() for key, each in inputs.items() if each.position() != self._positions.get(key))
        shares = [each for each in (*drawn, self._share_of_pass()) if each]
        if all(each.own * each.ranks == each.total for each in shares):
            return 1.0
        return sum(each.own for each in shares) / sum(each.total / each.ranks for each in shares)


@contextmanager
def weighing_losses(weight: Callable[[], float]) -> Iterator[None]:
    """Multiply the gradients of each `loss.backward()` by `weight()`. PyTorch has no hook for that."""
    original = torch.autograd.backward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(tensors: Any, grad_tensors: Any = None, *arguments: Any, **options: Any) -> None:
        # A call that brings its gradients goes on with a pass that was weighed, as checkpointing does.
        if grad_tensors is None and (factor := weight()) != 1.0:
            losses = [tensors] if isinstance(tensors, torch.Tensor) else tensors
            grad_tensors = [torch.full_like(each, factor) if each.numel() == 1 else None for each in losses]
        original(tensors, grad_tensors, *arguments, **options)

    vars(torch.autograd)["backward"] = backward
    try:
        yield
    finally:
        vars(torch.autograd)["backward"] = original
