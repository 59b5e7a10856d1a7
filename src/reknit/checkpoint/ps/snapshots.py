"""The chief's snapshots in a job with parameter servers. Each server copies its own variables.

The chief decides when, and into which buffer. A snapshot then has a part for each of these writers.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from reknit.checkpoint.format.manifest import Item
from reknit.checkpoint.memory.candidates import Offer, Route
from reknit.checkpoint.memory.hosts import HostBuffers
from reknit.checkpoint.memory.layout import Label, SnapshotId
from reknit.checkpoint.memory.source import SnapshotSource
from reknit.checkpoint.memory.store import NoRoom, SnapshotStore
from reknit.checkpoint.ps.client import ParameterServerClient
from reknit.checkpoint.save.items import WriteItem
from reknit.errors import PeerError, StorageError
from reknit.net.snapshot_homes import SnapshotHomes
from reknit.state.tensor import Tensor


class ChiefSnapshotStore(SnapshotStore):
    def __init__(self, homes: SnapshotHomes, servers: ParameterServerClient) -> None:
        super().__init__(homes, servers.writers.subchannel("snapshots"))
        self.reader_node = ""  # The servers do the reading, so each part is best read where it was written.
        self._servers = servers

    def offers(self) -> list[Offer]:
        return super().offers() + self._servers.list_snapshots()

    def source(self, route: Route) -> SnapshotSource:
        return _ServedSource(self.buffers, route, self._servers)

    def write(
        self, slot: int, name: SnapshotId, label: Label, sources: dict[str, WriteItem], *, can_split: bool
    ) -> float:
        began, label = time.monotonic(), msgspec.structs.replace(label, servers=self._servers.count)
        try:
            rest, copying = self._servers.take_snapshot(slot, name, label, sources)
        except StorageError as error:
            self._servers.tidy()
            raise NoRoom(str(error).rstrip(".")) from None
        waited = time.monotonic() - began
        return waited + copying + super().write(slot, name, label, rest, can_split=False)

    def close(self, *, free: bool) -> None:
        super().close(free=free)
        with suppress(PeerError):
            self._servers.close_snapshots(free=free)


class _ServedSource(SnapshotSource):
    """The chief reads only the tables of the servers' parts, and leaves their bytes to them."""

    def __init__(self, buffers: HostBuffers, route: Route, servers: ParameterServerClient) -> None:
        super().__init__(route.name, [buffers.part(route.name, each) for each in route.parts], [], None)
        self._own = buffers.source(route.of_writer(0))
        self._route = route
        self._servers = servers

    def fill(self, targets: Iterable[tuple[Item, Tensor]]) -> None:
        super().fill(self._servers.fill_from_snapshot(self._route, list(targets)))

    def check_for_nan(self) -> None:
        self._own.check_for_nan()
        self._servers.check_for_nan(self._route)

    def to_save(self) -> dict[str, WriteItem]:
        """Return the chief's part. The servers join the save with theirs."""
        self._servers.save_snapshot(self.label.step, self._route)
        return self._own.to_save()
