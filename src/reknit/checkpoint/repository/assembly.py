"""Joins the sections of a commit's shards into items, and reads only those that a rank needs."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

import msgspec

from reknit.checkpoint.format import manifest, shards
from reknit.checkpoint.format.manifest import Item, ItemTable, Manifest, Pack, Piece, Shard, ShardSection
from reknit.state.box import Box, Shape
from reknit.state.tensor import Tensor
from reknit.storage import Store
from reknit.threads import gc_paused, map_all

_READERS = 8

_Holders = tuple[tuple[int, ...], tuple[int, ...] | None]
"""Hosts, and positions among the ranks of each. None stands for all."""


@dataclass(slots=True)
class _Variant:
    item: Item
    pieces: dict[tuple[Shape, Shape], Piece] = field(default_factory=dict)
    holders: set[_Holders] = field(default_factory=set)


class Assembly:
    """Its `manifest` begins as the root, and gains the items and packs of each section that is read."""

    def __init__(self, store: Store, root: Manifest) -> None:
        self.manifest = msgspec.structs.replace(root, items=dict(root.items), packs=dict(root.packs))
        self._store = store
        self._root = root
        self._variants: defaultdict[str, dict[Hashable, _Variant]] = defaultdict(dict)
        self._unread = {id(section): (shard, section) for shard in root.shards for section in shard.sections}
        self._of_all_ranks: dict[bool, Assembly] = {}

    def read_all(self) -> Manifest:
        self._add_hosts(range(len(self._root.shards)))
        for name, variants in self.manifest.items.items() if self._root.shards else ():
            for item in variants:
                self._check_covered(name, item, Box.whole(item.shape))
        return self.manifest

    def read_for(self, rank: int, world_size: int) -> Manifest:
        """Read what this rank had, or at another world size the first variant of every name."""
        root = self._root
        own = [host for host, shard in enumerate(root.shards) if rank in shard.ranks]
        self._add_hosts(set(own if world_size == root.world_size else root.first_hosts))
        return self.manifest

    def cover(self, targets: Iterable[tuple[Item, Tensor]]) -> None:
        """Add to these items the pieces that their tensors need of other hosts."""
        if not self._root.shards:
            return
        wanted = [(item, box) for item, tensor in targets for box, _ in tensor.parts]
        gaps = [(item, box) for item, box in wanted if _volume_in(box, item) != box.volume]
        by_shape: defaultdict[Shape, set[Box]] = defaultdict(set)
        for item, box in gaps:
            by_shape[item.shape].add(box)
        overlapping = [
            (shard, section)
            for shard, section in (self._unread.values() if gaps else ())
            if any(
                region.overlap(box) for shape, region in section.regions for box in by_shape.get(shape, ())
            )
        ]
        self._add(overlapping, None)
        names = {id(item): name for name, variants in self.manifest.items.items() for item in variants}
        for item, box in gaps:
            self._check_covered(names[id(item)], item, box)

    def variants_of(self, name: str) -> list[Item]:
        """Return a name's variants on all ranks, and add the packs that hold them."""
        known = self.manifest.items.get(name, [])
        if name not in self._root.varying:
            return known
        is_sharded = any(item.placement == "sharded" for item in known)
        if is_sharded not in self._of_all_ranks:
            everyone = self._of_all_ranks[is_sharded] = Assembly(self._store, self._root)
            everyone._add_hosts(range(len(self._root.shards)), with_sharded=is_sharded)
            self._add_packs(everyone.manifest.packs)
        return self._of_all_ranks[is_sharded].manifest.items.get(name, known)

    def _add_hosts(self, hosts: Collection[int], *, with_sharded: bool = True) -> None:
        audiences = {
            number
            for number, audience in enumerate(self._root.audiences)
            if any(host in hosts and (with_sharded or mesh is None) for host, mesh in audience)
        }
        self._add([each for each in self._unread.values() if each[1].audience in audiences], hosts)

    @gc_paused()
    def _add(self, sections: list[tuple[Shard, ShardSection]], hosts: Collection[int] | None) -> None:
        """Read sections, as these `hosts` hold them. With None, they only add to variants that are known."""
        tables = map_all(lambda each: shards.read_table(self._store, *each), sections, threads=_READERS)
        meshes = {number: self._by_mesh(number, hosts) for number in {each.audience for _, each in sections}}
        # What the hosts of other meshes hold of a section is still unread, and `cover` may need it.
        is_done = {number: len(each) == len(self._by_mesh(number, None)) for number, each in meshes.items()}
        for (_, section), table in zip(sections, tables, strict=True):
            if is_done[section.audience]:
                del self._unread[id(section)]
            self._add_packs(table.packs)
            for mesh, members in meshes[section.audience].items():
                self._join(table, mesh, members)
        ranks: dict[frozenset[_Holders], list[int] | None] = {}
        for name in dict.fromkeys(name for table in tables for name in table.items if name in self._variants):
            variants = self._variants[name].values()
            for each in variants:
                if (holders := frozenset(each.holders)) not in ranks:
                    ranks[holders] = self._ranks_of(holders)
                each.item.pieces, each.item.ranks = list(each.pieces.values()), ranks[holders]
            self.manifest.items[name] = sorted((each.item for each in variants), key=lambda i: i.ranks or [])

    def _by_mesh(self, audience: int, hosts: Collection[int] | None) -> dict[int, tuple[int, ...]]:
        members: dict[int, list[int]] = {}
        for host, mesh in self._root.audiences[audience]:
            if hosts is None:
                members[mesh or 0] = []
            elif host in hosts:
                members.setdefault(mesh or 0, []).append(host)
        return {mesh: tuple(each) for mesh, each in members.items()}

    def _join(self, table: ItemTable, first_mesh: int, hosts: tuple[int, ...]) -> None:
        for name, items in table.items.items():
            for item in items:
                mesh = first_mesh + item.mesh if item.placement == "sharded" else 0
                content = tuple(item.pieces) if item.placement == "per-rank" else mesh
                key = item.kind, item.placement, item.dtype, item.shape, content
                if hosts and key not in self._variants[name]:
                    self._variants[name][key] = _Variant(msgspec.structs.replace(item, mesh=mesh))
                if variant := self._variants.get(name, {}).get(key):
                    variant.pieces.update(zip(item.boxes, item.pieces, strict=True))
                    variant.holders.add((hosts, None if item.ranks is None else tuple(item.ranks)))

    def _ranks_of(self, holders: Iterable[_Holders]) -> list[int] | None:
        ranks = {
            rank
            for hosts, positions in holders
            for host in hosts
            for position, rank in enumerate(self._root.shards[host].ranks)
            if positions is None or position in positions
        }
        return None if len(ranks) == self._root.world_size else sorted(ranks)

    def _add_packs(self, packs: dict[str, Pack]) -> None:
        for key, pack in packs.items():
            self.manifest.packs.setdefault(key, Pack(pack.size, {})).pieces.update(pack.pieces)

    def _check_covered(self, name: str, item: Item, box: Box) -> None:
        if _volume_in(box, item) != box.volume:
            where = f"{self._store.location}/{self._root.commit.key}"
            raise manifest.invalid(where, f"the pieces of {name!r} do not cover it")


def _volume_in(box: Box, item: Item) -> int:
    if box.shape == item.shape:
        return sum(math.prod(piece.shape) for piece in item.pieces)
    return sum(overlap.volume for piece in item.pieces if (overlap := box.overlap(piece.box)))
