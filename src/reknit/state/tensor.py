"""The interface through which checkpoints read and write an array of any framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

import numpy as np
import xxhash

from reknit.errors import StateError
from reknit.state.box import Box, Shape
from reknit.state.dtypes import ITEMSIZES, Array, dtype_named, name_of
from reknit.state.host_memory import prefer_huge_pages
from reknit.units import MIB

_HUGE_PAGE = 2 * MIB
Placement = Literal["replicated", "sharded", "per-rank"]


class PinningError(Exception):
    """The driver will not pin the memory. Copies to it still work."""


class Device(Protocol):
    """An accelerator, whose copies must be ordered with the calling thread's work."""

    def pin(self, memory: Array) -> Callable[[], object]:
        """Make copies to `memory` fast, and return a function that undoes it. May raise `PinningError`."""

    def synchronize(self) -> None: ...

    def own_stream(self) -> AbstractContextManager[object]:
        """Have this thread's copies wait for no other work. They are done when it is left."""


class Tensor(ABC):
    """This rank's part of a logical tensor. Boxes are in the coordinates of the whole."""

    device: Device | None = None
    is_writable = True
    is_statistic = False
    """True if one rank's copy serves for all, although the ranks' copies differ."""
    knows_its_layout = True
    """False for a new tensor that had no live one to take its sharding from."""
    mesh = 0
    """The lowest rank that shares a sharded tensor. Two meshes may hold two tensors of one name."""

    def __init__(self, dtype: str, shape: Shape, placement: Placement = "per-rank", box: Box | None = None):
        if dtype not in ITEMSIZES:
            raise StateError(f"its dtype, {dtype}, is not numeric. Convert it to numbers, or to a list.")
        self.dtype = dtype
        self.shape = shape
        self.placement = placement
        self.box = box or Box.whole(shape)

    @property
    def nbytes(self) -> int:
        """The size of this rank's part."""
        return sum(box.volume for box, _ in self.parts) * ITEMSIZES[self.dtype]

    @property
    def parts(self) -> Sequence[tuple[Box, "Tensor"]]:
        """The boxes that this rank holds, and what holds each."""
        return ((self.box, self),)

    def expect_reads(self, boxes: Sequence[Box]) -> None:  # noqa: B027  Few tensors need it.
        """Say that each of these boxes is about to be read once, so that the reads can share work."""

    def expect_writes(self) -> None:  # noqa: B027  Few tensors need it.
        """Say that all of it is about to be written."""

    @abstractmethod
    def read(self, box: Box, out: Array) -> None:
        """Copy `box` to `out`. With a `device`, call on the training thread and then synchronize."""

    @abstractmethod
    def write(self, box: Box, data: Array) -> None:
        """Set `box` from `data`, which is only valid during the call. Any thread may call."""

    def checksum(self) -> int:
        """Return a number that is equal on replicas with equal bytes. Call it as you would `read`."""
        hasher = xxhash.xxh3_64()
        boxes = [box for own, _ in self.parts for box in own.split(MIB // ITEMSIZES[self.dtype])]
        self.expect_reads(boxes)
        for box in boxes:
            hasher.update(self.contiguous(box).reshape(-1).view(np.uint8).data)
        return hasher.intdigest()

    def fingerprint(self, box: Box) -> Callable[[], bytes]:
        """Start on 16 bytes that change with the content of `box`, and return a function that gives them."""
        found = xxhash.xxh3_128_digest(self.contiguous(box).reshape(-1).view(np.uint8).data)
        return lambda: found

    def fingerprint_of(self, copy: Array) -> bytes | None:
        """Return the `fingerprint` of a box from its copy, or None if that is the copy's hash."""
        return None

    def contiguous(self, box: Box) -> Array:
        """Return the content of `box`, which may be a view."""
        copy = np.empty(box.shape, dtype_named(self.dtype))
        self.read(box, copy)
        return copy


class ServedTensor(Tensor):
    """A tensor on a parameter server, which can pass through files on that server's host."""

    server: int

    @abstractmethod
    def export(self, tensors: Sequence["ServedTensor"], stem: str) -> str:
        """Write the bytes of `tensors`, all on this one's server, to one file, and return its path."""

    @abstractmethod
    def take_in(self, file: str) -> None: ...


class Partitioned(Tensor):
    """Several tensors as parts of one. A box that is read or written lies within one of them."""

    def __init__(self, shape: Shape, parts: Sequence[tuple[Box, Tensor]]) -> None:
        is_whole = sum(box.volume for box, _ in parts) == Box.whole(shape).volume
        super().__init__(parts[0][1].dtype, shape, "per-rank" if is_whole else "sharded")
        self._parts = parts

    @property
    def parts(self) -> Sequence[tuple[Box, Tensor]]:
        return self._parts

    def expect_reads(self, boxes: Sequence[Box]) -> None:
        located = [self._locate(box) for box in boxes]
        for _, part in self._parts:
            part.expect_reads([inner for holder, inner in located if holder is part])

    def read(self, box: Box, out: Array) -> None:
        part, inner = self._locate(box)
        part.read(inner, out)

    def write(self, box: Box, data: Array) -> None:
        part, inner = self._locate(box)
        part.write(inner, data)

    def _locate(self, box: Box) -> tuple[Tensor, Box]:
        outer, part = next(each for each in self._parts if each[0].overlap(box))
        return part, Box(tuple(map(int.__sub__, box.start, outer.start)), box.shape)


class JoinedTensor(Tensor):
    """A whole tensor of `library` that is only read, from shards that need never be put together."""

    is_writable = False

    def __init__(self, library: str, shape: Shape, shards: Sequence[tuple[Box, Tensor]]) -> None:
        super().__init__(shards[0][1].dtype, shape)
        self.library, self._shards = library, shards

    def read(self, box: Box, out: Array) -> None:
        for place, shard in self._shards:
            if common := place.overlap(box):
                inner = Box(tuple(map(int.__sub__, common.start, place.start)), common.shape)
                shard.read(inner, out[common.within(box)])

    def write(self, box: Box, data: Array) -> None:
        raise StateError("it can only be read.")


class ArrayTensor(Tensor):
    """A NumPy array, or memory of another library that NumPy can view."""

    def __init__(
        self,
        array: Array,
        placement: Placement = "per-rank",
        shape: Shape | None = None,
        box: Box | None = None,
    ) -> None:
        super().__init__(name_of(array.dtype), array.shape if shape is None else shape, placement, box)
        self.array = array
        self.is_writable = array.flags.writeable

    @classmethod
    def empty(cls, dtype: str, shape: Shape) -> "ArrayTensor":
        return cls(np.empty(shape, dtype_named(dtype)))

    def read(self, box: Box, out: Array) -> None:
        out[...] = self.array[box.within(self.box)]

    def expect_writes(self) -> None:
        # Most of a restore's time would go to faulting in small pages.
        if self.array.nbytes >= _HUGE_PAGE and self.array.flags.c_contiguous:
            prefer_huge_pages(self.array.ctypes.data, self.array.nbytes)

    def write(self, box: Box, data: Array) -> None:
        self.array[box.within(self.box)] = data

    def contiguous(self, box: Box) -> Array:
        return np.ascontiguousarray(self.array[box.within(self.box)])
