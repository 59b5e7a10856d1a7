"""Shards: one host's tables of items, a line each, and a last line with the sizes of its packs."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec

from reknit.checkpoint.format import keys, manifest
from reknit.checkpoint.format.manifest import (
    LARGEST_MANIFEST,
    Count,
    Damage,
    ItemTable,
    Line,
    Pack,
    Shard,
    ShardSection,
)
from reknit.errors import CheckpointError
from reknit.state.box import Box, Shape, coalesce
from reknit.storage import Missing, Store
from reknit.units import MIB

T = TypeVar("T")


def encode(key: str, ranks: list[int], tables: dict[int, ItemTable]) -> tuple[Shard, bytes]:
    """Return a shard's entry in the manifest, and its bytes. `tables` has one for each audience."""
    data = bytearray()

    def add(content: object) -> Line:
        offset, line = len(data), msgspec.json.encode(content) + b"\n"
        data.extend(line)
        return Line(offset, len(line), manifest.digest(line))

    sections = [ShardSection(audience, add(table), _regions(table)) for audience, table in tables.items()]
    packs = add({name: pack.size for table in tables.values() for name, pack in table.packs.items()})
    if len(data) > LARGEST_MANIFEST:
        raise CheckpointError(
            f"The list of one host's tensors would exceed {LARGEST_MANIFEST // MIB} MiB. Save fewer tensors."
        )
    return Shard(key, ranks, sections, packs), bytes(data)


def read_table(store: Store, shard: Shard, section: ShardSection) -> ItemTable:
    table = _read(store, shard, section.table, ItemTable)
    _check(store, shard, table.packs)
    if flaw := next(manifest.table_flaws(table, is_whole=False), None):
        raise manifest.invalid(f"{store.location}/{shard.key}", flaw)
    return table


def read_packs(store: Store, shard: Shard) -> dict[str, Pack]:
    """Return a shard's packs, each with the pieces that any of its sections needs."""
    packs: dict[str, Pack] = {}
    for section in shard.sections:
        for key, pack in read_table(store, shard, section).packs.items():
            packs.setdefault(key, pack).pieces.update(pack.pieces)
    return packs


def read_pack_sizes(store: Store, shard: Shard) -> dict[str, int]:
    sizes = _read(store, shard, shard.packs, dict[str, Count])
    _check(store, shard, sizes)
    return sizes


def read_bytes(store: Store, shard: Shard) -> bytes:
    """Return a whole shard, after checking every line."""
    lines = *(section.table for section in shard.sections), shard.packs
    return b"".join(_read_line(store, shard, line) for line in lines)


def _read(store: Store, shard: Shard, line: Line, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(_read_line(store, shard, line), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise manifest.invalid(f"{store.location}/{shard.key}", str(error)) from None


def _read_line(store: Store, shard: Shard, line: Line) -> memoryview:
    def is_intact(data: memoryview) -> bool:
        return manifest.digest(data) == line.hash

    try:
        data = store.read(shard.key, line.offset, line.length)
    except Missing as error:
        raise Damage(str(error)) from None
    if is_intact(data):
        return data
    if copy := store.recover(shard.key, line.offset, line.length, is_intact):
        return copy
    flaw = "is truncated" if len(data) < line.length else "does not match its hash"
    raise Damage(f"{store.location}/{shard.key} {flaw}.")


def _check(store: Store, shard: Shard, packs: Iterable[str]) -> None:
    """Refuse other names, since they would be read, and deleted with the commit."""
    host = keys.host_of(shard.key)
    for key in packs:
        if not keys.is_pack(key) or keys.host_of(key) != host:
            where = f"{store.location}/{shard.key}"
            raise manifest.invalid(where, f"{key!r} is not the name of a pack of host {host}")


def _regions(table: ItemTable) -> list[tuple[Shape, Box]]:
    sharded = (item for variants in table.items.values() for item in variants if item.placement == "sharded")
    layouts = {(item.shape, item.boxes) for item in sharded}
    return sorted({(shape, box) for shape, boxes in layouts for box in coalesce(boxes)})
