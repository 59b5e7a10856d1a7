"""Merges the parts of a host's ranks, and decides which of them writes what."""

import math
from collections import defaultdict
from collections.abc import Hashable

import msgspec

from reknit.checkpoint.format.manifest import CommitMetadata, Item, Pack, Piece, digest
from reknit.state.dtypes import ITEMSIZES
from reknit.state.inventory import GLOBAL_GENERATORS, RUN_PARTS

_WORTH_KEEPING = 0.25
"""A pack with less of it still in use is written anew, which bounds the stored size."""


class Part(msgspec.Struct):
    items: dict[str, Item]
    notes: CommitMetadata


def merge_items(parts: list[Part], world_size: int) -> dict[str, list[Item]]:
    """Return each name's variants, the lowest rank's first. Ranks with equal bytes share a variant.

    Any parts beyond `world_size` come from the parameter servers of a lone rank.
    """
    if len(parts) == 1:
        return {name: [item] for name, item in parts[0].items.items()}
    grouped: defaultdict[str, dict[Hashable, dict[int, Item]]] = defaultdict(dict)
    for rank, part in enumerate(parts):
        for name, item in part.items.items():
            content = tuple(item.pieces) if item.placement == "per-rank" else item.mesh
            key = item.kind, item.placement, item.dtype, item.shape, content
            grouped[name].setdefault(key, {})[rank] = item
    return {name: [_join(each, world_size) for each in found.values()] for name, found in grouped.items()}


def merge_notes(notes: list[CommitMetadata]) -> CommitMetadata:
    """Merge the ranks' metadata. The lowest rank that gives a metric decides its value."""
    metrics = {name: value for each in reversed(notes) for name, value in each.metrics.items()}
    return msgspec.structs.replace(notes[0], metrics=metrics, stopped=any(each.stopped for each in notes))


def content_of(items: dict[str, list[Item]]) -> str:
    """Return a hash of a state, apart from the generators and modes that a last evaluation changes."""
    lasting = [
        (name, [(each.dtype, each.shape, sorted(each.pieces)) for each in items[name]])
        for name in sorted(items)
        if not name.startswith((f"{GLOBAL_GENERATORS}/", f"{RUN_PARTS}/flags"))
    ]
    return digest(msgspec.msgpack.encode(lasting))


def hashes_in(items: dict[str, list[Item]]) -> set[str]:
    return {piece.hash for variants in items.values() for item in variants for piece in item.pieces}


def reusable(previous: dict[str, Pack], needed: set[str]) -> dict[str, Pack]:
    """Return the previous commit's packs that are worth referring to, cut down to what is `needed`."""
    return {
        key: pack
        for key, pack in cut_down(previous, needed).items()
        if sum(length for _, length in pack.pieces.values()) >= _WORTH_KEEPING * pack.size
    }


def cut_down(packs: dict[str, Pack], needed: set[str]) -> dict[str, Pack]:
    """Return the packs that have any of the `needed` pieces, with only those."""
    live = ((key, {h: span for h, span in pack.pieces.items() if h in needed}) for key, pack in packs.items())
    return {key: Pack(packs[key].size, pieces) for key, pieces in live if pieces}


def assign_writers(parts: list[Part], unwritten: set[str]) -> list[set[str]]:
    """Give each piece to the least loaded rank that has it."""
    if len(parts) == 1:
        return [unwritten]
    holders: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for rank, part in enumerate(parts):
        for item in part.items.values():
            for piece in item.pieces:
                if piece.hash in unwritten:
                    holders[piece.hash, math.prod(piece.shape) * ITEMSIZES[item.dtype]].add(rank)
    shares: list[set[str]] = [set() for _ in parts]
    loads = [0] * len(parts)
    for (piece_hash, nbytes), ranks in sorted(holders.items(), key=lambda entry: len(entry[1])):
        writer = min(ranks, key=loads.__getitem__)
        shares[writer].add(piece_hash)
        loads[writer] += nbytes
    return shares


def assign_checkers(parts: list[Part], reused: dict[str, Pack]) -> list[dict[str, Pack]]:
    """Give each reused piece to a rank that holds it, which reads it back and can write it again."""
    if len(parts) == 1:
        return [reused]
    holders: dict[str, list[int]] = {piece_hash: [] for pack in reused.values() for piece_hash in pack.pieces}
    for rank, part in enumerate(parts):
        for piece_hash in holders.keys() & (p.hash for item in part.items.values() for p in item.pieces):
            holders[piece_hash].append(rank)
    shares: list[dict[str, Pack]] = [{} for _ in parts]
    for number, (key, pack) in enumerate(reused.items()):
        for piece_hash, span in pack.pieces.items():
            rank = holders[piece_hash][number % len(holders[piece_hash])]
            shares[rank].setdefault(key, Pack(pack.size, {})).pieces[piece_hash] = span
    return shares


def _join(by_rank: dict[int, Item], world_size: int) -> Item:
    first = next(iter(by_rank.values()))
    pieces: dict[Hashable, Piece] = {}
    for item in by_rank.values():
        for piece in item.pieces:
            pieces.setdefault((piece.start, piece.shape), piece)
    ranks = None if len(by_rank) >= world_size else list(by_rank)
    return msgspec.structs.replace(first, pieces=list(pieces.values()), ranks=ranks)
