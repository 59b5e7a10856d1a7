"""Reads and writes PyTorch tensors: on the CPU, on an accelerator, or sharded as DTensors."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from reknit.errors import StateError
from reknit.state.box import Box, Shape
from reknit.state.dtypes import ITEMSIZES, Array, dtype_named
from reknit.state.tensor import ArrayTensor, PinningError, Placement, Tensor
from reknit.threads import in_background

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable
_COLUMNS = 1021  # A prime, so that the rows of a matrix seldom begin in the same column.
_WORDS_AT_ONCE = 1 << 22  # The sum may widen its input, in memory that training needs.


def wrap(tensor: Any, placement: Placement = "per-rank") -> Tensor:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise StateError("it has no memory yet. Run one forward pass, or call `to_empty`, first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise StateError("only dense tensors can be saved. Keep its indices and values as dense tensors.")
    if not is_dtensor(tensor):
        return _wrap_local(tensor, placement, tuple(tensor.shape), None)
    if any(part.is_partial() for part in tensor.placements):
        raise StateError("this DTensor is a partial sum. Redistribute it first.")
    with torch.no_grad():
        local = tensor.to_local()
    [chunk] = tensor.__create_chunk_list__()
    box = Box(tuple(chunk.offsets), tuple(local.shape))
    wrapped = _wrap_local(local, "sharded", tuple(tensor.shape), box)
    wrapped.mesh = int(tensor.device_mesh.mesh.min())
    return wrapped


def as_tensor(value: Any) -> Tensor | None:
    return wrap(value) if isinstance(value, torch.Tensor) else None


def allocate(dtype: str, shape: Shape, like: Any) -> tuple[Tensor, Callable[[], Any]]:
    tensor = empty(dtype, shape, like)
    return wrap(tensor), lambda: tensor


def empty(dtype: str, shape: Shape, like: Any) -> Any:
    """Return a new tensor, on the device of `like` and sharded as it is, as far as the shape allows."""
    torch_dtype = getattr(torch, dtype)
    if not isinstance(like, torch.Tensor):
        return torch.empty(shape, dtype=torch_dtype)
    if tuple(like.shape) == shape:
        return torch.empty_like(like, dtype=torch_dtype, requires_grad=False)
    if not is_dtensor(like) or len(shape) != like.ndim:
        return torch.empty(shape, dtype=torch_dtype, device=like.device)
    # A factored slot, such as Adafactor's, is sharded only along the axes that it keeps.
    dtensors = sys.modules["torch.distributed.tensor"]
    placements = [
        part if part.is_shard() and shape[part.dim] == like.shape[part.dim] else dtensors.Replicate()
        for part in like.placements
    ]
    return dtensors.empty(shape, dtype=torch_dtype, device_mesh=like.device_mesh, placements=placements)


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def sum_of_words(tensor: Any) -> int:
    """Compute a checksum on the tensor's own device, since a copy to the host would stall the step."""
    return int(sum(part.sum(dtype=torch.int64) for part in _words(tensor).split(_WORDS_AT_ONCE)))


def _sums_by_row_and_column(tensor: Any) -> Any:
    """Sum the words in both directions, so that changes which cancel out or swap values still show."""
    words = _words(tensor)
    end = len(words) - len(words) % _COLUMNS
    table = words[:end].view(-1, _COLUMNS)
    return torch.cat([table.sum(0, dtype=torch.int64), table.sum(1, dtype=torch.int64), words[end:].long()])


def _words(tensor: Any) -> Any:
    word = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return tensor.contiguous().reshape(-1).view(word)


def _wrap_local(local: Any, placement: Placement, shape: Shape, box: Box | None) -> Tensor:
    dtype = str(local.dtype).removeprefix("torch.")
    ordinary = type(local) in (torch.Tensor, torch.nn.Parameter) and not (local.is_conj() or local.is_neg())
    if local.is_cpu and ordinary and dtype in ITEMSIZES and local.numel():
        return ArrayTensor(_view(local, dtype_named(dtype)), placement, shape, box)
    return _CopiedTensor(local.detach(), dtype, shape, placement, box)


def _view(tensor: Any, dtype: np.dtype[Any]) -> Array:
    """View it as an array. Unlike `Tensor.numpy`, this takes every dtype and leaves the storage resizable."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
        "typestr": f"|V{dtype.itemsize}",
    }
    # The script may give the tensor other memory, while a rescue reads this view.
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor.detach())).view(dtype)


@dataclass(frozen=True)
class CudaDevice:
    index: int

    def pin(self, memory: Array) -> Callable[[], object]:
        runtime = torch.cuda.cudart()

        # A new thread's device is 0, where a call without the guard would open a context of some 500 MB.
        def register() -> Any:
            with torch.cuda.device(self.index):
                return runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, _FOR_EVERY_GPU)

        def unregister() -> None:
            with torch.cuda.device(self.index):
                runtime.cudaHostUnregister(memory.ctypes.data)

        # A failure stays with its thread, whose next kernel would report it. PyTorch has no call to clear it.
        if (status := in_background(register).result()) != runtime.cudaError.success:
            raise PinningError(runtime.cudaGetErrorString(status))
        return unregister

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        # PyTorch's streams do not wait for the default one, in which a collective may be stuck.
        with torch.cuda.device(self.index), torch.cuda.stream(stream := torch.cuda.Stream(self.index)):
            yield
            stream.synchronize()


class _CopiedTensor(Tensor):
    """Memory that only PyTorch can reach."""

    def __init__(self, local: Any, dtype: str, shape: Shape, placement: Placement, box: Box | None) -> None:
        super().__init__(dtype, shape, placement, box)
        self._local = local
        self.device = CudaDevice(local.device.index) if local.is_cuda else None

    def read(self, box: Box, out: Array) -> None:
        self._share(out).copy_(self._local[box.within(self.box)], non_blocking=self._local.is_cuda)

    def write(self, box: Box, data: Array) -> None:
        self._local[box.within(self.box)].copy_(self._share(np.require(data, requirements=["C", "A", "W"])))

    def checksum(self) -> int:
        return sum_of_words(self._local) if self.device else super().checksum()

    def fingerprint(self, box: Box) -> Callable[[], bytes]:
        if not self.device:
            return super().fingerprint(box)
        sums = _sums_by_row_and_column(self._local[box.within(self.box)])
        return lambda: xxh3_128_digest(sums.cpu().numpy().data)

    def fingerprint_of(self, copy: Array) -> bytes | None:
        return (
            xxh3_128_digest(_sums_by_row_and_column(self._share(copy)).numpy().data) if self.device else None
        )

    def _share(self, array: Array) -> Any:
        return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(self._local.dtype).view(array.shape)
