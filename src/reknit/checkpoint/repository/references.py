"""Tells which packs and shards no commit refers to any more, without listing them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from reknit.checkpoint.format import keys, shards
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Damage, Manifest, Shard
from reknit.checkpoint.repository.roots import read_root
from reknit.storage import Store

_REMEMBERED = 8
"""Of the newest commits. What an older one refers to is seldom asked for."""


class References:
    """Only the shards of one host refer to a pack, so each host can do this for its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Commit, dict[int, set[str]]] = {}

    def remember(self, commit: Commit, shard: Shard, packs: Iterable[str]) -> None:
        self._known[commit] = {keys.host_of(shard.key): {shard.key, *packs}}

    def objects_of(self, shard: Shard) -> dict[str, int]:
        """Return a shard and its packs, with their sizes. Those of a damaged one are left to a sweep."""
        found = {shard.key: shard.packs.offset + shard.packs.length}
        with suppress(Damage):
            found |= shards.read_pack_sizes(self._store, shard)
        return found

    def unreferenced(self, objects: Mapping[str, int], kept: Sequence[Commit]) -> dict[str, int]:
        """Return the `objects` that none of the `kept` commits, which are in order, can refer to."""
        unclaimed = {
            key: order
            for key in objects
            if (keys.is_pack(key) or keys.is_shard(key)) and (order := keys.written_by(key))
        }
        garbage = objects.keys() - unclaimed.keys()
        for commit in reversed(kept):
            # This commit, and all older ones, were made before these were written.
            garbage |= (later := {key for key, order in unclaimed.items() if order > commit.order})
            by_host: defaultdict[int, set[str]] = defaultdict(set)
            for key in unclaimed.keys() - later:
                by_host[keys.host_of(key)].add(key)
            left = self._not_referred_to(commit, by_host)
            if not (unclaimed := {key: unclaimed[key] for key in left}):
                break
        self._known = {commit: self._known[commit] for commit in kept[-_REMEMBERED:] if commit in self._known}
        return {key: objects[key] for key in (*garbage, *unclaimed)}

    def _not_referred_to(self, commit: Commit, by_host: dict[int, set[str]]) -> set[str]:
        """A commit that cannot be read may refer to any of them, and keeps them for its repair."""
        known, left = self._known.setdefault(commit, {}), set[str]()
        if unknown := by_host.keys() - known.keys():
            with suppress(Damage):
                root = read_root(self._store, commit)
                for host in unknown:
                    with suppress(Damage):
                        known[host] = self._read(root, host)
        return left.union(*(own - known[host] for host, own in by_host.items() if host in known))

    def _read(self, root: Manifest, host: int) -> set[str]:
        if host >= len(root.shards):
            return set(root.packs)
        return {root.shards[host].key, *shards.read_pack_sizes(self._store, root.shards[host])}
