"""Lists the commits of both tiers, and gives each the small objects that only the other has."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import LARGEST_MANIFEST
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.tiers.store import is_resident
from reknit.storage import Missing, Store
from reknit.threads import for_each
from reknit.units import KIB

_AT_ONCE = 16


class Catalog(NamedTuple):
    kept: list[Commit]
    """What `keep` retains, in order. The local tier has all their manifests."""
    dropped: set[Commit]
    """What it has dropped. A manifest that has merely vanished from the local tier is not among them."""
    drained: list[Commit]
    """What the directory has, in order."""
    is_pruned: bool
    """Someone else has deleted commits from the directory, and may have left their packs."""

    @property
    def pending(self) -> list[Commit]:
        return sorted(set(self.kept).difference(self.drained))


def synchronize(local: Repository, directory: Repository) -> Catalog:
    """Make the local tier know exactly the directory's commits and the pending ones, with their scores."""
    here, drained = set(local.commits()), directory.commits()
    dropped = set(marked(local, keys.DROPPED))
    if (newest := max([Commit(0, 0, 0), *here, *drained])) != _named_in(local.store, keys.NEWEST_SEEN):
        local.store.put(keys.NEWEST_SEEN, newest.key.encode())
    # Someone has deleted these from the directory, after their packs had left the local tier.
    gone = {each for each in here.difference(drained) if not is_resident(local.store, each)}
    gone = {each for each in gone if not directory.exists(each)}
    for commit in gone | (here & dropped):
        local.store.delete(commit.key)
        local.forget(commit)
    new = set(drained) - here - dropped
    _copy(directory.store, local.store, {each.key for each in new})
    kept = (here - gone - dropped) | new
    in_both = kept.intersection(drained)
    ours, theirs = (
        {key for key in each.beside_manifests if keys.noted_on(key) in in_both} for each in (local, directory)
    )
    _copy(local.store, directory.store, ours - theirs)
    _copy(directory.store, local.store, theirs - ours)
    return Catalog(sorted(kept), dropped, drained, bool(gone - dropped))


def note_dropped(local: Store, commits: Sequence[Commit]) -> None:
    """Mark those that the directory may have. The others need no mark, so none pile up in an outage."""
    seen = _named_in(local, keys.NEWEST_SEEN) if commits else None
    for commit in commits:
        if not seen or commit <= seen:
            local.put(commit.key + keys.DROPPED, b"")


def never_arrived(disk: Store) -> list[Commit]:
    """Return the commits that may exist only on the local tier, going by one disk alone."""
    arrived = _named_in(disk, keys.ARRIVED)
    with_shards = set(map(keys.written_by, disk.list(keys.SHARDS)))
    return [each for each in Repository(disk).commits() if each.order in with_shards and each != arrived]


def marked(repository: Repository, suffix: str) -> list[Commit]:
    """Return the commits that had that mark in the last listing."""
    marks = (key.removesuffix(suffix) for key in repository.beside_manifests if key.endswith(suffix))
    return list(filter(None, map(Commit.parse, marks)))


def _named_in(local: Store, key: str) -> Commit | None:
    with suppress(Missing):
        return Commit.parse(bytes(local.read(key, 0, KIB)).decode(errors="replace"))
    return None


def _copy(source: Store, target: Store, names: set[str]) -> None:
    def copy(key: str) -> None:
        with suppress(Missing):
            target.put(key, source.read(key, 0, LARGEST_MANIFEST))

    for_each(copy, names, threads=_AT_ONCE)
