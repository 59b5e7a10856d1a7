"""A host's part of a save, which its first rank does: it plans the writing, writes the shard, and prunes."""

import logging
from collections import defaultdict
from contextlib import suppress

from reknit.checkpoint.format import shards
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Damage, Item, ItemTable, Pack
from reknit.checkpoint.placement import Placement
from reknit.checkpoint.repository import pruning
from reknit.checkpoint.repository.pack_index import sample_of
from reknit.checkpoint.repository.references import References
from reknit.checkpoint.repository.roots import read_root
from reknit.checkpoint.save import planner, sharing
from reknit.checkpoint.save.messages import (
    Assignment,
    CommitResult,
    HostPart,
    HostWritten,
    WritePlan,
    Written,
)
from reknit.checkpoint.save.planner import Part
from reknit.errors import ReknitError
from reknit.threads import gc_paused

log = logging.getLogger("reknit")


class HostCommitter:
    def __init__(self, placement: Placement, host: int, ranks: list[int]) -> None:
        """`ranks` leaves out parameter servers, which only add parts to the state of their chief."""
        self._placement = placement
        self._store = placement.store
        self._host = host
        self._ranks = ranks
        self._references = References(self._store)
        self._previous: tuple[Commit, dict[str, Pack]] | None = None
        self._parts: list[Part] = []
        self._items: dict[str, list[Item]] = {}
        self._sections: dict[int, dict[str, list[Item]]] = {}
        self._packs: dict[str, Pack] = {}
        self._reused_sample: dict[str, int] = {}
        self._has_leftovers = False

    @gc_paused()
    def describe(self, parts: list[Part]) -> HostPart:
        self._parts, self._items = parts, planner.merge_items(parts, len(self._ranks))
        return HostPart(
            self._ranks,
            sharing.outline(self._items, len(self._ranks)),
            planner.merge_notes([part.notes for part in parts]),
            planner.content_of(self._items),
        )

    @gc_paused()
    def plan(self, assignment: Assignment) -> list[WritePlan]:
        """Return for each rank the pieces that it must write, and the reused packs that it must check."""
        sections: defaultdict[int, dict[str, list[Item]]] = defaultdict(dict)
        for (name, variants), audience in zip(self._items.items(), assignment.stored_for, strict=True):
            if audience != sharing.NOT_STORED:
                sections[audience][name] = sharing.as_stored(variants)
        needed = set[str]().union(*map(planner.hashes_in, sections.values()))
        reused = self._reusable(assignment.base, needed) if assignment.base else {}
        unwritten = needed.difference(*(pack.pieces for pack in reused.values()))
        parts, self._parts, self._items = self._parts, [], {}
        self._sections, self._packs = sections, reused
        self._reused_sample = sample_of(_sizes(reused), assignment.base.sequence) if assignment.base else {}
        shares = planner.assign_writers(parts, unwritten), planner.assign_checkers(parts, reused)
        return list(map(WritePlan, *shares))

    @gc_paused()
    def write_shard(self, commit: Commit, written: list[Written]) -> HostWritten:
        new = {key: pack for part in written for key, pack in part.packs.items()}
        self._packs = packs = dict(sorted((self._packs | new).items()))
        tables = {
            audience: ItemTable(items, planner.cut_down(packs, planner.hashes_in(items)))
            for audience, items in self._sections.items()
        }
        shard, data = shards.encode(commit.shard_key(self._host), self._ranks, tables)
        self._store.put(shard.key, data)
        self._references.remember(commit, shard, packs)
        sample = sample_of(_sizes(new), commit.sequence) | self._reused_sample
        return HostWritten(
            shard,
            sum(length for pack in packs.values() for _, length in pack.pieces.values()),
            sum(pack.size for pack in new.values()),
            {name for part in written for name in part.non_finite},
            any(part.has_nan for part in written),
            min(self._placement.not_durable(sample), default=None),
            self._has_leftovers,
        )

    def finish(self, outcome: CommitResult) -> None:
        """Build on the commit that was made, and delete this host's share of what it has displaced."""
        commit = outcome.saved.commit
        self._previous, self._sections, self._packs = (commit, self._packs), {}, {}
        self._has_leftovers = False
        try:
            pruning.delete(self._store, outcome.cleanup.garbage(self._references))
        except ReknitError as error:
            self._has_leftovers = True
            log.warning("Step %d is committed, but older checkpoints were not pruned. %s", commit.step, error)

    def _reusable(self, base: Commit, needed: set[str]) -> dict[str, Pack]:
        previous = self._previous[1] if self._previous and self._previous[0] == base else None
        packs = planner.reusable(self._packs_of(base) if previous is None else previous, needed)
        sizes, not_durable = _sizes(packs), self._placement.not_durable
        is_sound = previous is not None and not not_durable(sample_of(sizes, base.sequence))
        gone = set() if is_sound else not_durable(sizes)
        return {key: pack for key, pack in packs.items() if key not in gone}

    def _packs_of(self, commit: Commit) -> dict[str, Pack]:
        """Return the packs of the host that had this one's number. Those of others are not its to reuse."""
        with suppress(Damage):
            root = read_root(self._store, commit)
            if self._host < len(root.shards):
                return shards.read_packs(self._store, root.shards[self._host])
            return {} if self._host else root.packs
        return {}


def _sizes(packs: dict[str, Pack]) -> dict[str, int]:
    return {key: pack.size for key, pack in packs.items()}
