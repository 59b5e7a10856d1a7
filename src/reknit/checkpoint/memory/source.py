"""Presents a snapshot as a checkpoint, so that the usual code restores it or commits it."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reknit.checkpoint.format import manifest
from reknit.checkpoint.format.manifest import Damage, Item, Manifest, Pack, Piece, digest
from reknit.checkpoint.memory.layout import NOT_COPIED, Read, SnapshotId, Trailer
from reknit.checkpoint.memory.rescue import rescued_pieces
from reknit.checkpoint.restore.reader import Reader
from reknit.checkpoint.save import planner
from reknit.checkpoint.save.items import WriteItem
from reknit.state.box import Box
from reknit.state.dtypes import Array, dtype_named, has_nan
from reknit.state.tensor import Tensor
from reknit.storage import Missing


class BufferContent(NamedTuple):
    """What one buffer holds."""

    read: Read
    trailer: Trailer


class SnapshotSource:
    """A snapshot as a manifest, and a source of its pieces. Each is a pack of its own."""

    location = "memory"

    def __init__(
        self,
        name: SnapshotId,
        parts: list[BufferContent],
        shares: list[BufferContent],
        rescue: BufferContent | None,
    ) -> None:
        """With one of the `parts`, the manifest has only that rank's items. May raise `Damage`."""
        self.label = label = parts[0].trailer.label
        self._pieces: dict[str, tuple[Read, int, str]] = {}
        self._packs: dict[str, Pack] = {}
        self._rescue = rescue
        self._rescued = rescued_pieces(rescue.trailer) if rescue else {}
        if len(parts) == 1:
            items = {item_name: [item] for item_name, item in self._own_items(parts[0]).items()}
        else:
            items = planner.merge_items([self._to_merge(each) for each in parts], label.world_size)
            _check_whole(items)
        for share in shares:
            for item_name, item in self._items(share, is_split=True):
                if (first := items.setdefault(item_name, [item])[0]) is not item:
                    first.pieces += item.pieces
        self.manifest = Manifest(
            manifest.VERSION,
            name.attempt,
            label.saves_begun,
            label.step,
            0.0,
            label.world_size,
            False,
            label.notes,
            items,
            self._packs,
        )

    def reader(self) -> Reader:
        return Reader(self, self.manifest)

    def fill(self, targets: Iterable[tuple[Item, Tensor]]) -> None:
        self.reader().fill(targets)

    def check_for_nan(self) -> None:
        """Raise `Damage` if a piece holds NaN or fails its hash."""

        def check(piece_hash: str, data: memoryview) -> None:
            if has_nan(np.frombuffer(data, np.uint8), self._pieces[piece_hash][2]):
                raise Damage("it holds NaN")

        self.reader().fetch(self._pieces, check)

    def to_save(self) -> dict[str, WriteItem]:
        reader = self.reader()
        return {
            name: WriteItem(_KeptTensor(item, reader), item.kind, item.owner, item.home)
            for name, [item] in self.manifest.items.items()
        }

    def read(self, key: str, offset: int, length: int, scratch: memoryview | None = None) -> memoryview:
        read, start, _ = self._pieces[key]
        try:
            return memoryview(read(start + offset, length))
        except OSError as error:
            raise Missing(f"another host's part of it cannot be read: {error}") from None

    def recover(self, key: str, offset: int, length: int, is_good: object) -> None:
        """Return no other copy. The checkpoint is the way out of damage."""

    def _own_items(self, part: BufferContent) -> dict[str, Item]:
        items = dict(self._items(part, is_split=False))
        for name, (item, data) in part.trailer.values.items():
            items[name] = item
            item.pieces = [Piece((0,), item.shape, digest(data))]
            self._add(item.pieces[0].hash, functools.partial(_slice, data), 0, len(data), "uint8")
        return items

    def _to_merge(self, part: BufferContent) -> planner.Part:
        items = self._own_items(part)
        for item in items.values():
            if item.placement == "replicated":  # The rank has its own copy, which may have drifted.
                item.placement = "per-rank"
        return planner.Part(items, self.label.notes)

    def _items(self, part: BufferContent, *, is_split: bool) -> Iterator[tuple[str, Item]]:
        for name, entry, extents in part.trailer.pieces():
            if entry.is_split == is_split:
                for extent, at in extents:
                    read, offset, found = part.read, extent.offset, part.trailer.hashes[at]
                    if offset == NOT_COPIED:
                        if not (self._rescue and (piece := self._rescued.get((name, extent.start, found)))):
                            raise Damage(f"no survivor has {name} as rank {part.trailer.label.rank} had it")
                        read, (offset, found) = self._rescue.read, piece
                    entry.item.pieces.append(Piece(extent.start, extent.shape, found.hex()))
                    self._add(found.hex(), read, offset, extent.length, entry.item.dtype)
                yield name, entry.item

    def _add(self, piece_hash: str, read: Read, offset: int, length: int, dtype: str) -> None:
        self._pieces[piece_hash] = read, offset, dtype
        self._packs[piece_hash] = Pack(length, {piece_hash: (0, length)})


class _KeptTensor(Tensor):
    """This rank's part of a tensor, as a snapshot has it."""

    def __init__(self, item: Item, reader: Reader) -> None:
        super().__init__(item.dtype, item.shape, item.placement)
        self.mesh, self.is_statistic = item.mesh, item.is_statistic
        self._hashes = {piece.box: piece.hash for piece in sorted(item.pieces, key=lambda each: each.start)}
        self._reader = reader

    @property
    def parts(self) -> Sequence[tuple[Box, Tensor]]:
        return [(box, self) for box in self._hashes]

    def read(self, box: Box, out: Array) -> None:
        outer = next(each for each in self._hashes if each.overlap(box))

        def deliver(_: str, data: memoryview) -> None:
            out[...] = np.ndarray(outer.shape, dtype_named(self.dtype), data)[box.within(outer)]

        self._reader.fetch([self._hashes[outer]], deliver)

    def checksum(self) -> int:
        return int(digest("".join(self._hashes.values()).encode())[:15], 16)

    def write(self, box: Box, data: Array) -> None:
        raise TypeError("A snapshot is only read.")


def _check_whole(items: dict[str, list[Item]]) -> None:
    for name, variants in items.items():
        if any(sum(math.prod(p.shape) for p in each.pieces) != math.prod(each.shape) for each in variants):
            raise Damage(f"the ranks' shards of {name} do not make up the whole tensor")


def _slice(data: bytes, offset: int, length: int) -> bytes:
    return data[offset : offset + length]
