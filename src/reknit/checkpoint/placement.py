"""Decides where the packs of a save go, and when they count as stored."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.keys import Commit, Order
from reknit.checkpoint.format.manifest import Spread
from reknit.checkpoint.replication.store import SpreadStore
from reknit.checkpoint.repository.pack_index import is_stored
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.tiers import catalog
from reknit.checkpoint.tiers.repository import TierRepository
from reknit.checkpoint.tiers.store import TieredStore, is_resident
from reknit.net.disks import Disks
from reknit.storage import Location, RetryingStore, open_store, resolve
from reknit.threads import map_all

_AT_ONCE = 16


class Placement(ABC):
    store: RetryingStore
    spread: Spread | None = None
    """What the manifest records, if the packs are spread over disks."""
    repository_type = Repository

    @property
    def name(self) -> str:
        """Where a save goes, to begin a sentence with."""
        return self.store.location

    @property
    def source(self) -> RetryingStore:
        """What a restore reads."""
        return self.store

    def for_restoring(self, repository: Repository) -> Repository:
        return repository

    def note_dropped(self, commits: Sequence[Commit]) -> None:  # noqa: B027
        """Hear that `keep` has dropped these commits, before their manifests are deleted."""

    def take_no_room(self, commits: Sequence[Commit]) -> set[Order]:
        """Return those of these commits whose deletion would free nothing here."""
        return set()

    @abstractmethod
    def writer_name(self, rank: int, host: int) -> str:
        """Return the part of a pack's key that names its writer. It may decide where the pack goes."""

    def not_durable(self, packs: Mapping[str, int]) -> set[str]:
        """Return those of these packs, given with their sizes, that a commit must not refer to."""
        found = map_all(lambda key: self._is_stored(key, packs[key]), packs, threads=_AT_ONCE)
        return {key for key, is_stored in zip(packs, found, strict=True) if not is_stored}

    @abstractmethod
    def _is_stored(self, key: str, size: int) -> bool: ...


class OneLocation(Placement):
    """A directory or a bucket that all ranks share."""

    def __init__(self, store: RetryingStore) -> None:
        self.store = store

    def writer_name(self, rank: int, host: int) -> str:
        return keys.writer(rank, None, host)

    def _is_stored(self, key: str, size: int) -> bool:
        return is_stored(self.store, key, size)


class PrivateDisks(Placement):
    """Each pack goes to its writer's disk and to the next ones."""

    def __init__(self, disks: SpreadStore, timeout: float) -> None:
        self.store = RetryingStore(disks, timeout)
        self.spread = Spread(disks.hosts, disks.replicas)
        self._disks = disks

    def writer_name(self, rank: int, host: int) -> str:
        return keys.writer(rank, self._disks.own, host)

    def _is_stored(self, key: str, size: int) -> bool:
        holders = [self._disks.disks[disk] for disk in self._disks.holders(key)]
        return self.store.retry("read", lambda: all(is_stored(disk, key, size) for disk in holders))


class LocalTier(PrivateDisks):
    """Private disks before the directory. A save never waits for that, since the agents copy to it."""

    repository_type = TierRepository

    @property
    def name(self) -> str:
        return "The local tier"

    @property
    def source(self) -> RetryingStore:
        location, timeout = self.store.location, self.store.timeout
        return self.store.over(TieredStore(self._disks, lambda: open_store(location, timeout=timeout)))

    def for_restoring(self, repository: Repository) -> Repository:
        both = TierRepository(self.source)
        both.damaged = repository.damaged
        return both

    def note_dropped(self, commits: Sequence[Commit]) -> None:
        catalog.note_dropped(self.store, commits)

    def take_no_room(self, commits: Sequence[Commit]) -> set[Order]:
        return {commit.order for commit in commits if not is_resident(self.store, commit)}


def open_placement(directory: Location, timeout: float, disks: Disks | None) -> Placement:
    if disks:
        kind = LocalTier if disks.tier else PrivateDisks
        return kind(SpreadStore.open(resolve(directory), disks), timeout)
    return OneLocation(open_store(directory, timeout=timeout))
