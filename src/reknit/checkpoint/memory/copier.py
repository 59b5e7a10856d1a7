"""Copies a rank's state into a buffer. It is fast enough for every step, since it reuses its last plan."""

import functools
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_128_digest

from reknit.checkpoint.format.manifest import Item
from reknit.checkpoint.memory.buffer import SharedBuffer
from reknit.checkpoint.memory.layout import (
    BODY,
    NOT_COPIED,
    Entry,
    Extent,
    Header,
    HostShare,
    Label,
    SnapshotId,
    Table,
    Trailer,
)
from reknit.checkpoint.save.items import WriteItem
from reknit.checkpoint.save.snapshot import CORES, PIECE_ALIGNMENT, Chunk, cut, round_up
from reknit.state.box import Box
from reknit.state.dtypes import Array, dtype_named
from reknit.state.inventory import is_runs_own
from reknit.state.tensor import Device, Tensor
from reknit.threads import map_all
from reknit.units import KIB, MIB

_SMALL = 64 * KIB
"""A tensor below this size is not worth splitting among the ranks, or leaving to a survivor."""
_WORTH_THREADS = 64 * MIB


class Taken(NamedTuple):
    header: Header
    own_end: int
    """Where the tensors end that no other host has."""


class _Place(NamedTuple):
    tensor: int
    """Its position among the sources."""
    box: Box
    out: Array | None
    """None for a piece that is not copied."""
    data: memoryview


class CopyPlan:
    """Where each piece goes, for sources with these names, types and shapes."""

    def __init__(
        self, sources: dict[str, WriteItem], share: HostShare | None, *, is_record: bool = False
    ) -> None:
        """Without a `share`, this rank has everything. A step record copies nothing that is `rescuable`."""
        tensors = {name: each for name, each in sources.items() if each.kind == "tensor"}
        self._signature = _signature(sources, share)
        shared = {name: each for name, each in tensors.items() if share and _is_worth_splitting(each.tensor)}
        own = {name: each for name, each in tensors.items() if name not in shared}
        positions = {id(each.tensor): position for position, each in enumerate(sources.values())}
        self.left_out = list(rescuable(sources)) if is_record else []
        self._left_out = {id(sources[name].tensor) for name in self.left_out}
        self._extents: list[Extent] = []
        self._tensors: list[int] = []
        self._compared: list[int] = []
        self._places: dict[SharedBuffer, tuple[Array, list[_Place]]] = {}
        self._several: dict[int, list[Box]] = {}
        self.nbytes = BODY
        entries = self._lay_out(own, HostShare(0, 1), positions, is_split=False)
        self.own_end = self.nbytes
        entries |= self._lay_out(shared, share or HostShare(0, 1), positions, is_split=True)
        self._share = share if shared else None
        self._threads = CORES if sum(each.length for each in self._extents) > _WORTH_THREADS else 1
        self._table = msgspec.Raw(msgspec.msgpack.encode(Table(entries, self._extents)))

    def fits(self, sources: dict[str, WriteItem], share: HostShare | None) -> bool:
        return _signature(sources, share) == self._signature

    def copy(
        self, sources: dict[str, WriteItem], buffer: SharedBuffer, name: SnapshotId, label: Label
    ) -> Taken:
        """Replace what the buffer holds. A kill at any instant leaves it whole, or marked as empty."""
        tensors = [each.tensor for each in sources.values()]
        devices = {each.device for each in tensors if each.device}
        places = self._begin(tensors, buffer, devices)
        hashes = self._copy_from_devices(tensors, places, devices) if devices else self._copy(tensors, places)
        replicas = (
            xxh3_128_digest(b"".join([hashes[each] for each in self._compared])) if self._share else b""
        )
        trailer = Trailer(label, self._table, b"".join(hashes), _values(sources), self._share, replicas)
        return Taken(self._finish(buffer, name, trailer), self.own_end)

    def copy_aside(
        self, sources: dict[str, WriteItem], buffer: SharedBuffer, name: SnapshotId, label: Label
    ) -> Trailer:
        """Copy tensors from any thread, without waiting for a device's work, which may never end."""
        tensors = [each.tensor for each in sources.values()]
        places = self._begin(tensors, buffer, set())

        def read(place: _Place) -> tuple[bytes, bytes]:
            tensor = tensors[place.tensor]
            assert place.out is not None
            with tensor.device.own_stream() if tensor.device else nullcontext():
                tensor.read(place.box, place.out)
            own = xxh3_128_digest(place.data)
            return own, tensor.fingerprint_of(place.out) or own

        hashes, fingerprints = map(b"".join, zip(*map_all(read, places, threads=CORES), strict=True))
        trailer = Trailer(label, self._table, hashes, {}, None, b"", fingerprints)
        self._finish(buffer, name, trailer)
        return trailer

    def _begin(self, tensors: list[Tensor], buffer: SharedBuffer, devices: set[Device]) -> list[_Place]:
        buffer.write(0, Header().encode())
        for position, boxes in self._several.items():
            tensors[position].expect_reads(boxes)
        return self._places_in(buffer, buffer.reserve(self.nbytes, devices), tensors)

    def _finish(self, buffer: SharedBuffer, name: SnapshotId, trailer: Trailer) -> Header:
        buffer.write(self.nbytes, encoded := msgspec.msgpack.encode(trailer))
        buffer.write(
            0, (header := Header(*name, self.nbytes, len(encoded), xxh3_128_digest(encoded))).encode()
        )
        return header

    def _copy(self, tensors: list[Tensor], places: list[_Place]) -> list[bytes]:
        def read(place: _Place) -> bytes:
            position, box, out, data = place
            if out is None:
                return tensors[position].fingerprint(box)()
            tensors[position].read(box, out)
            return xxh3_128_digest(data)  # While the bytes are in the cache.

        return map_all(read, places, threads=self._threads) if self._threads > 1 else list(map(read, places))

    def _copy_from_devices(
        self, tensors: list[Tensor], places: list[_Place], devices: set[Device]
    ) -> list[bytes]:
        """Queue all the work on this thread, and then wait for it once."""
        results: list[Callable[[], bytes]] = []
        for position, box, out, data in places:
            if out is None:
                results.append(tensors[position].fingerprint(box))
            else:
                tensors[position].read(box, out)
                results.append(functools.partial(xxh3_128_digest, data))
        for device in devices:
            device.synchronize()
        return map_all(operator.call, results, threads=self._threads)

    def _lay_out(
        self, sources: dict[str, WriteItem], share: HostShare, positions: dict[int, int], *, is_split: bool
    ) -> dict[str, Entry]:
        extents: dict[int, list[int]] = {}
        whole = cut(sources, 0, 1)
        for identity, own in cut(sources, *share).items():
            extents[identity], first, boxes = [], len(self._extents), {chunk.box for chunk in own}
            for chunk in whole[identity]:
                is_own = chunk.box in boxes
                is_copied = is_own and identity not in self._left_out
                if is_own:
                    extents[identity].append(len(self._extents))
                    self._add_extent(chunk, positions[identity], is_copied=is_copied)
                # All ranks have a fingerprint of every piece, so that a restart can compare the replicas.
                if is_split and (not is_own or (is_copied and chunk.tensor.device)):
                    self._add_extent(chunk, positions[identity], is_copied=False)
                if chunk.tensor.placement == "replicated":
                    self._compared.append(len(self._extents) - 1)
            if len(reads := self._extents[first:]) > 1:
                self._several[positions[identity]] = [Box(each.start, each.shape) for each in reads]
        return {
            name: Entry(each.as_item(), extents[id(each.tensor)], is_split) for name, each in sources.items()
        }

    def _add_extent(self, chunk: Chunk, position: int, *, is_copied: bool) -> None:
        self._tensors.append(position)
        self._extents.append(Extent(*chunk.box, self.nbytes if is_copied else NOT_COPIED, chunk.nbytes))
        if is_copied:
            self.nbytes = round_up(self.nbytes + chunk.nbytes, PIECE_ALIGNMENT)

    def _places_in(self, buffer: SharedBuffer, memory: Array, tensors: list[Tensor]) -> list[_Place]:
        if buffer not in self._places or self._places[buffer][0] is not memory:
            places = [
                _Place(
                    position,
                    Box(extent.start, extent.shape),
                    None
                    if extent.offset == NOT_COPIED
                    else np.ndarray(
                        extent.shape, dtype_named(tensors[position].dtype), memory, extent.offset
                    ),
                    memory.data[extent.offset : extent.offset + extent.length],
                )
                for position, extent in zip(self._tensors, self._extents, strict=True)
            ]
            self._places[buffer] = memory, places
        return self._places[buffer][1]


def rescuable(sources: dict[str, WriteItem]) -> dict[str, WriteItem]:
    """Return the large tensors, which a survivor may have too. Gradients that are pending are its own."""
    return {
        name: each
        for name, each in sources.items()
        if each.kind == "tensor" and each.tensor.nbytes >= _SMALL and not is_runs_own(name)
    }


def _is_worth_splitting(tensor: Tensor) -> bool:
    return tensor.placement == "replicated" and tensor.nbytes >= _SMALL


def _signature(sources: dict[str, WriteItem], share: HostShare | None) -> list[object]:
    first: dict[int, str] = {}  # Tied weights have several names.
    return [share] + [
        (name, first.setdefault(id(tensor), name), tensor.dtype, tensor.shape, tensor.box, tensor.placement)
        if kind == "tensor"
        else name
        for name, (tensor, kind, _, _) in sources.items()
    ]


def _values(sources: dict[str, WriteItem]) -> dict[str, tuple[Item, bytes]]:
    return {
        name: (each.as_item(), each.tensor.contiguous(each.tensor.box).tobytes())
        for name, each in sources.items()
        if each.kind != "tensor"
    }
