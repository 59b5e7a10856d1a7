"""Presents the hosts' private disks as one store."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from reknit.checkpoint.format import keys
from reknit.checkpoint.replication import ring
from reknit.checkpoint.replication.peer import LARGEST_BODY, PeerStore
from reknit.errors import StorageError, SupersededError
from reknit.net.channel import Endpoint
from reknit.net.disks import Disks
from reknit.storage import LocalStore, Missing, RetryingStore, Store
from reknit.storage.scratch import ScratchStore
from reknit.threads import map_all

T = TypeVar("T")

_AT_ONCE = 32

log = logging.getLogger("reknit")

Holdings = list[dict[str, int]]


class SpreadStore(Store):
    """A pack goes to `replicas` disks, and anything else to all. It needs every disk to answer."""

    def __init__(self, disks: Sequence[Store], hosts: list[str], own: int, replicas: int) -> None:
        self.location = disks[own].location
        self.disks = disks
        self.hosts = hosts
        self.own = own
        self.replicas = min(replicas, len(disks))
        self.warn: Callable[[str], object] = lambda text: log.warning("%s", text)
        self.repairs = True
        """Whether `recover` writes good bytes over the damaged ones."""
        self._attempts: set[int] = set()
        """Those that have written through this store, and whose packs so lie just where it puts them."""

    @classmethod
    def open(cls, directory: str, layout: Disks) -> "SpreadStore":
        disks: list[Store] = [
            PeerStore(disk.host, Endpoint(disk.ip, disk.port, layout.secret)) for disk in layout.all
        ]
        if layout.own is not None:
            disks[layout.own] = open_disk(directory, layout.tier)
        spread = cls(disks, [disk.host for disk in layout.all], layout.own or 0, layout.replicas)
        spread.location = directory
        return spread

    def with_retries(self, timeout: float) -> "SpreadStore":
        """Return the same disks, each with its own retries, for work on single disks."""
        disks = [RetryingStore(disk, timeout) for disk in self.disks]
        for disk in disks:
            disk.warn = lambda text: None  # The loss of a host is the leader's to tell.
        return self._with(disks, self.hosts, self.own)

    def without(self, hosts: Collection[str]) -> "SpreadStore":
        """Return the other hosts' disks. They serve for anything but writing packs."""
        left = [index for index, host in enumerate(self.hosts) if host not in hosts]
        own = left.index(self.own) if self.own in left else 0
        return self._with([self.disks[index] for index in left], [self.hosts[index] for index in left], own)

    def _with(self, disks: Sequence[Store], hosts: list[str], own: int) -> "SpreadStore":
        spread = SpreadStore(disks, hosts, own, self.replicas)
        spread.location, spread.warn = self.location, self.warn
        return spread

    def put(self, key: str, data: bytes | memoryview) -> None:
        if keys.is_shard(key) and (order := keys.written_by(key)):
            self._attempts.add(order[0])
        self._on(self.holders(key), lambda disk: disk.put(key, data))

    def create(self, key: str, data: bytes) -> bool:
        """Create on all disks, of which the first decides a race. A claim also gives each its seat."""

        def take(index: int) -> bool:
            disk = self.disks[index]
            is_ours = disk.create(key, data) or disk.read(key, 0, len(data) + 1) == data
            if is_ours and (attempt := keys.attempt_number(key)):
                disk.put(keys.seat_key(attempt, index), msgspec.json.encode(self.hosts))
            return is_ours

        if not take(0):
            return False
        if not all(map_all(take, range(1, len(self.disks)), threads=_AT_ONCE)):
            raise SupersededError(f"Another job is starting in {self.location}. Give each its own directory.")
        return True

    def read(self, key: str, offset: int, length: int, scratch: memoryview | None = None) -> memoryview:
        failure: StorageError = Missing(f"{self.location}/{key} is on none of the {len(self.disks)} disks.")
        for index in self._nearest_first(key):
            try:
                return self.disks[index].read(key, offset, length, scratch)
            except Missing:
                continue
            except StorageError as error:
                failure = error
        raise failure

    def recover(
        self, key: str, offset: int, length: int, is_good: Callable[[memoryview], bool]
    ) -> memoryview | None:
        damaged: list[int] = []
        failure = None
        for index in self._nearest_first(key):
            try:
                copy = self.disks[index].read(key, offset, length)
            except Missing:
                continue
            except StorageError as error:
                failure = error
                continue
            if is_good(copy):
                if self.repairs:
                    for each in damaged:
                        self._repair(key, each, index, offset, copy)
                return copy
            damaged.append(index)
        if failure:  # That disk may hold a good copy.
            raise failure
        return None

    def holdings(self, folder: str) -> Holdings:
        """Return each disk's listing."""
        return self._on(range(len(self.disks)), lambda disk: disk.list(folder))

    def holders(self, key: str) -> list[int]:
        """Return the disks that an object is written to."""
        return ring.order(key, len(self.disks))[: self.replicas if keys.is_pack(key) else None]

    def delete(self, key: str) -> None:
        """Delete on all disks, unless it is known where a pack lies. Earlier ones may have been copied."""
        is_own = (order := keys.written_by(key)) and order[0] in self._attempts
        self._on(self.holders(key) if is_own else range(len(self.disks)), lambda disk: disk.delete(key))

    def _nearest_first(self, key: str) -> Iterable[int]:
        return dict.fromkeys([self.own, *ring.order(key, len(self.disks))])

    def _repair(self, key: str, damaged: int, good: int, offset: int, patch: memoryview) -> None:
        """Repair only the range that was checked, since the good copy may have flaws elsewhere."""
        with suppress(StorageError):
            copies = [self.disks[index].read(key, 0, LARGEST_BODY) for index in (damaged, good)]
            whole = bytearray(copies[0] if len(copies[0]) == len(copies[1]) else copies[1])
            whole[offset : offset + len(patch)] = patch
            self.disks[damaged].put(key, memoryview(whole))
            self.warn(f"{key} was damaged on {self.hosts[damaged]}, and is repaired from {self.hosts[good]}.")

    def _on(self, indexes: Iterable[int], work: Callable[[Store], T]) -> list[T]:
        return map_all(work, [self.disks[index] for index in indexes], threads=_AT_ONCE)

    # This comes last, since from here on its name hides the built-in from annotations.
    def list(self, folder: str) -> dict[str, int]:
        return largest(self.holdings(folder))


def open_disk(directory: str, tier: str | None) -> LocalStore:
    """Open this host's own disk: the folder of its local tier, or else the directory."""
    return ScratchStore(Path(tier), keys.PACKS) if tier else LocalStore(Path(directory))


def largest(holdings: Holdings) -> dict[str, int]:
    """Return every key that some disk has, with the size of its longest copy."""
    union: dict[str, int] = {}
    for sizes in holdings:
        for key, size in sizes.items():
            union[key] = max(size, union.get(key, 0))
    return union
