"""Tells which packs a directory has, and which of the others may be on disks that are not here."""

from contextlib import suppress
from functools import cached_property

import msgspec

from reknit import units
from reknit.checkpoint.format import keys
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import PACK_BYTES, Damage, Spread
from reknit.checkpoint.replication import ring
from reknit.checkpoint.repository.retention import Summary
from reknit.checkpoint.repository.roots import pack_sizes, read_root
from reknit.storage import Missing, Store

_MOST_NAMED = 8
_SAMPLE = 32
"""So many packs are looked for at a time. A wipe or an expiry rule takes far more than one."""


class PackIndex:
    """As of one listing of the packs, unless it is given their `sizes`."""

    def __init__(self, store: Store, sizes: dict[str, int] | None = None) -> None:
        self.sizes = store.list(keys.PACKS) if sizes is None else sizes
        self._store = store
        self._last_read: tuple[Commit, dict[str, int]] | None = None
        self._unreadable: dict[Commit, str] = {}

    def packs_of(self, summary: Summary) -> dict[str, int]:
        """Return the sizes of a commit's packs, or none if its manifest or a shard is damaged."""
        if not (self._last_read and self._last_read[0] == summary.commit):
            try:
                self._last_read = (
                    summary.commit,
                    pack_sizes(self._store, read_root(self._store, summary.commit)),
                )
            except Damage as damage:
                self._last_read, self._unreadable[summary.commit] = (summary.commit, {}), str(damage)
        return self._last_read[1]

    def damage(self, summary: Summary) -> str | None:
        """Name a damaged shard, or a pack that is neither here nor on an absent disk."""
        away = self.on_offline_disks(summary)
        for key, size in self.packs_of(summary).items():
            # The listing alone may be stale.
            if self.sizes.get(key, 0) < size and key not in away and not is_stored(self._store, key, size):
                return self._missing(key)
        return self._unreadable.get(summary.commit)

    def lost_copy(self, summary: Summary) -> str | None:
        """Name a copy that this disk was given and no longer has, while another disk may."""
        for key, disks in self.on_offline_disks(summary).items():
            if summary.spread and disks != ring.holders(key, summary.spread):
                return self._missing(key)
        return self._unreadable.get(summary.commit)

    def on_offline_disks(self, summary: Summary) -> dict[str, frozenset[int]]:
        """Return the packs that are not here but may be on absent disks, each with those disks."""
        lacking = [key for key, size in self.packs_of(summary).items() if self.sizes.get(key, 0) < size]
        if not (found := lacking and self.spread_of(summary)):
            return {}
        attempt, spread = found
        present = {disk for number, disk in self._seats if number == attempt}
        holders = {key: ring.holders(key, spread) - present for key in lacking}
        return {key: disks for key, disks in holders.items() if disks}

    def required_disks(self, summary: Summary) -> str | None:
        """Say what must be brought here to make a spread commit whole, as in "the disk of a or b"."""
        if not (found := (away := self.on_offline_disks(summary)) and self.spread_of(summary)):
            return None
        hosts, groups = found[1].hosts, ring.fewest(away.values())
        wanted = [" or ".join(hosts[disk] for disk in group) for group in groups[:_MOST_NAMED]]
        return f"the disk of {', and of '.join(wanted)}{', and more' * (len(groups) > _MOST_NAMED)}"

    def spread_of(self, summary: Summary) -> tuple[int, Spread] | None:
        """Return the attempt and the disks that hold a commit's packs.

        A commit from before the job used several disks has no such record, so its packs may be on any.
        """
        written_in, _ = summary.notes.copy_of or summary.commit.order
        if summary.spread:
            return written_in, summary.spread
        for attempt, disk in self._seats:
            with suppress(Missing, msgspec.DecodeError, UnicodeDecodeError):
                if attempt > written_in:
                    data = self._store.read(keys.seat_key(attempt, disk), 0, units.MIB)
                    hosts = msgspec.json.decode(data, type=list[str])
                    return attempt, Spread(hosts, len(hosts))
        return None

    @cached_property
    def _seats(self) -> list[tuple[int, int]]:
        return seats_in(self._store)

    def _missing(self, key: str) -> str:
        return f"{self._store.location}/{key} is missing or truncated."


def is_stored(store: Store, key: str, size: int) -> bool:
    """Ask for a pack's last byte."""
    with suppress(Missing):
        return 0 < size <= PACK_BYTES and bool(store.read(key, size - 1, 1))
    return False


def sample_of(sizes: dict[str, int], turn: int) -> dict[str, int]:
    """Return some of the packs, and others in each turn."""
    stride = max(1, -(-len(sizes) // _SAMPLE))
    return dict(list(sizes.items())[turn % stride :: stride])


def seats_in(store: Store) -> list[tuple[int, int]]:
    """Return each attempt that this disk was part of, and its place among that attempt's disks."""
    return sorted(filter(None, map(keys.parse_seat, store.list(keys.SEATS))))
