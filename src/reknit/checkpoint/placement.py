"""Decides where the packs of a save go, and when they count as stored."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.manifest import Spread
from reknit.checkpoint.replication.store import SpreadStore
from reknit.checkpoint.repository.pack_index import is_stored
from reknit.net.disks import Disks
from reknit.storage import Location, RetryingStore, open_store, resolve
from reknit.threads import map_all

_AT_ONCE = 16


class Placement(ABC):
    store: RetryingStore
    spread: Spread | None = None
    """What the manifest records, if the packs are spread over disks."""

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


def open_placement(directory: Location, timeout: float, disks: Disks | None) -> Placement:
    if disks:
        return PrivateDisks(SpreadStore.open(resolve(directory), disks), timeout)
    return OneLocation(open_store(directory, timeout=timeout))
