"""Decides which host stores each item that several hosts hold, from a short outline of each host's items.

Rank 0 does this for all hosts. So it works on a name's whole column at a time, and on each layout once.
"""

import functools
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from reknit import units
from reknit.checkpoint.format.manifest import Audience, Item
from reknit.errors import StateError
from reknit.state.box import Box, Shape, coalesce, is_covered
from reknit.state.dtypes import ITEMSIZES
from reknit.units import KIB

NOT_STORED = -1
_LARGE = 64 * KIB
"""Smaller items are not worth a section on every host, which each of their readers would have to fetch."""


class Division(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A host's part of a sharded or a replicated variant."""

    mesh: int
    dtype: str
    shape: Shape
    boxes: tuple[Box, ...]
    positions: tuple[int, ...] | None
    """Among the host's ranks. None stands for all."""


class HostLayout(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How a host holds a name. Most names share theirs with many others."""

    divisions: tuple[Division, ...]
    mesh: int | None
    """The lowest, if it is sharded."""
    is_replicated: bool
    is_large: bool
    is_on_all_ranks: bool
    variants: int


class Outline(msgspec.Struct, array_like=True):
    names: bytes
    """Compressed, and in order. Most hosts have the same ones, which are then decoded once."""
    digests: list[bytes]
    layouts: list[int]
    """For each name, a position in `distinct_layouts`."""
    distinct_layouts: list[HostLayout]


class Sharing(NamedTuple):
    stored_for: list[Sequence[int]]
    """For each host and each of its names, the audience for which it stores that, or `NOT_STORED`."""
    audiences: list[Audience]
    first_hosts: list[int]
    varying: set[str]
    partial: set[str]


def outline(items: dict[str, list[Item]], ranks: int) -> Outline:
    """Describe the items of a host that has so many `ranks`."""
    joined = functools.cache(coalesce)
    distinct: dict[HostLayout, int] = {}
    digests, layouts = [], []
    for variants in items.values():
        divisions = tuple(
            Division(each.mesh, each.dtype, each.shape, joined(each.boxes), _positions(each))
            for each in variants
            if each.placement != "per-rank"
        )
        layout = HostLayout(
            divisions,
            _lowest_mesh(variants),
            variants[0].placement == "replicated",
            sum(ITEMSIZES[i.dtype] * math.prod(p.shape) for i in variants for p in i.pieces) >= _LARGE,
            sum(len(each.ranks or range(ranks)) for each in variants) >= ranks,
            len(variants),
        )
        layouts.append(distinct.setdefault(layout, len(distinct)))
        digests.append(xxhash.xxh3_128_digest(msgspec.msgpack.encode(as_stored(variants))))
    return Outline(zlib.compress(msgspec.msgpack.encode(list(items)), 1), digests, layouts, list(distinct))


def as_stored(variants: list[Item]) -> list[Item]:
    """Count the meshes from the lowest, so that hosts with equal bytes in other meshes can share them."""
    if not (lowest := _lowest_mesh(variants)):
        return variants
    return [msgspec.structs.replace(each, mesh=max(0, each.mesh - lowest)) for each in variants]


def share_out(outlines: list[Outline], ranks: list[list[int]]) -> Sharing:
    """Choose one host to store each item. Raises `StateError` if a divided tensor lacks a part."""
    return _Planner(ranks).plan(outlines)


class _Column(NamedTuple):
    """A name, on each host that has it."""

    hosts: tuple[int, ...]
    digests: tuple[bytes, ...]
    layouts: tuple[int, ...]


class _Facts(NamedTuple):
    is_divided: bool
    is_large: bool
    is_on_all_ranks: bool
    has_variants: bool
    ranks_with_gaps: list[int]


class _Planner:
    def __init__(self, ranks: list[list[int]]) -> None:
        self._ranks = ranks
        self._layouts: list[HostLayout] = []
        self._audiences: dict[Audience, int] = {}
        self._facts = functools.cache(self._find_facts)
        self._twins = functools.cache(self._find_twins)
        self._audience_of_all = functools.cache(lambda hosts: self._number(tuple((h, None) for h in hosts)))

    def plan(self, outlines: list[Outline]) -> Sharing:
        alike: defaultdict[bytes, list[int]] = defaultdict(list)
        for host, each in enumerate(outlines):
            alike[each.names].append(host)
        names = {key: msgspec.msgpack.decode(zlib.decompress(key), type=list[str]) for key in alike}
        columns: defaultdict[str, list[_Column]] = defaultdict(list)
        numbers: dict[HostLayout, int] = {}
        for key, members in alike.items():
            hosts = tuple(members)
            digests = zip(*(outlines[host].digests for host in hosts), strict=True)
            layouts = zip(*(_renumbered(outlines[host], numbers) for host in hosts), strict=True)
            for name, of_name, laid_out in zip(names[key], digests, layouts, strict=True):
                columns[name].append(_Column(hosts, of_name, laid_out))
        self._layouts = list(numbers)

        sharing, choices = Sharing([()] * len(outlines), [], [], set(), set()), {}
        for name, parts in columns.items():
            column = parts[0] if len(parts) == 1 else _Column(*map(_chained, zip(*parts, strict=True)))
            choices[name] = iter(self._place(name, column, sharing))
        for key, members in alike.items():
            by_name = [tuple(itertools.islice(choices[name], len(members))) for name in names[key]]
            for host, row in zip(members, zip(*by_name, strict=True), strict=False):
                sharing.stored_for[host] = row
        first_hosts = sorted({parts[0].hosts[0] for parts in columns.values()})
        return sharing._replace(audiences=list(self._audiences), first_hosts=first_hosts)

    def _place(self, name: str, column: _Column, sharing: Sharing) -> Sequence[int]:
        """Return for each host of the column the audience for which it stores the name."""
        hosts, digests, layouts = column
        facts, contents = self._facts(hosts, layouts), len(set(digests))
        if facts.ranks_with_gaps:
            raise StateError(
                f"Cannot save {name!r}: the shards on {units.ranks(facts.ranks_with_gaps)} do not make up "
                "the whole tensor. Every rank that holds a shard must have it in its state, under the "
                "same name."
            )
        if facts.has_variants or (contents > 1 and not facts.is_divided):
            sharing.varying.add(name)
        if not facts.is_on_all_ranks:
            sharing.partial.add(name)
        if self._layouts[layouts[0]].is_replicated:  # Each host has copied other pieces, and all need all.
            everyone = self._audience_of_all(hosts)
            choice = {
                n: everyone if self._layouts[n].divisions[0].boxes else NOT_STORED for n in set(layouts)
            }
            return [everyone, *map(choice.__getitem__, layouts[1:])]

        is_shared = contents == 1 or (facts.is_large and contents < len(hosts))
        seen: dict[bytes, int] = {}
        firsts = tuple(map(seen.setdefault, digests, itertools.count())) if is_shared else None
        alone, groups = self._twins(hosts, layouts, firsts)
        chosen = list(alone)
        for audience, members in groups:
            # The content decides, so that what is frozen or tied comes to the same host every time.
            turn = int.from_bytes(digests[members[0]][:4]) % len(members) if facts.is_large else 0
            chosen[members[turn]] = audience
        return chosen

    def _find_twins(
        self, hosts: tuple[int, ...], layouts: tuple[int, ...], firsts: tuple[int, ...] | None
    ) -> tuple[list[int], list[tuple[int, list[int]]]]:
        """Group a column by its `firsts`. Return the audiences of the lone hosts, and the larger groups."""
        by_first: defaultdict[int, list[int]] = defaultdict(list)
        for position, first in enumerate(firsts or range(len(hosts))):
            by_first[first].append(position)
        alone, groups = [NOT_STORED] * len(hosts), []
        for members in by_first.values():
            audience = self._number(tuple((hosts[at], self._layouts[layouts[at]].mesh) for at in members))
            if len(members) == 1:
                alone[members[0]] = audience
            else:
                groups.append((audience, members))
        return alone, groups

    def _find_facts(self, hosts: tuple[int, ...], layouts: tuple[int, ...]) -> _Facts:
        distinct = [self._layouts[number] for number in set(layouts)]
        tensors: defaultdict[tuple[int, str, Shape], set[Box]] = defaultdict(set)
        for division in (division for each in distinct for division in each.divisions):
            tensors[_tensor_of(division)].update(division.boxes)
        with_gaps = next((each for each, boxes in tensors.items() if not is_covered(each[2], boxes)), None)
        is_divided = all(len(each.divisions) == each.variants for each in distinct)
        return _Facts(
            is_divided,
            any(each.is_large for each in distinct),
            len(hosts) == len(self._ranks) and all(each.is_on_all_ranks for each in distinct),
            len(tensors) > 1 or any(each.variants > 1 for each in distinct),
            sorted(self._holders(with_gaps, hosts, layouts)) if with_gaps else [],
        )

    def _holders(
        self, tensor: tuple[int, str, Shape], hosts: tuple[int, ...], layouts: tuple[int, ...]
    ) -> Iterator[int]:
        for host, number in zip(hosts, layouts, strict=True):
            for each in self._layouts[number].divisions:
                if _tensor_of(each) == tensor:
                    ranks = self._ranks[host]
                    yield from ranks if each.positions is None else (ranks[at] for at in each.positions)

    def _number(self, audience: Audience) -> int:
        return self._audiences.setdefault(audience, len(self._audiences))


def _positions(item: Item) -> tuple[int, ...] | None:
    return None if item.ranks is None else tuple(item.ranks)


def _lowest_mesh(variants: list[Item]) -> int | None:
    return min((each.mesh for each in variants if each.placement == "sharded"), default=None)


def _renumbered(host: Outline, numbers: dict[HostLayout, int]) -> list[int]:
    """Return a host's layouts by their `numbers` among all hosts', and add those that are new."""
    own = [numbers.setdefault(layout, len(numbers)) for layout in host.distinct_layouts]
    return list(map(own.__getitem__, host.layouts))


def _chained(parts: Sequence[tuple]) -> tuple:  # type: ignore[type-arg]
    return tuple(itertools.chain.from_iterable(parts))


def _tensor_of(division: Division) -> tuple[int, str, Shape]:
    return division.mesh, division.dtype, division.shape
