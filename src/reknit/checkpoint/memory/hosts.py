"""All buffers that a worker can reach: its own host's as files, and the other hosts' through their agents."""

import functools
import queue
import time
from collections.abc import Iterator
from contextlib import suppress

from reknit.checkpoint.format.manifest import Damage
from reknit.checkpoint.memory.buffer import SharedBuffer
from reknit.checkpoint.memory.candidates import Address, Offer, Route
from reknit.checkpoint.memory.copier import Taken
from reknit.checkpoint.memory.layout import BODY, Header, SnapshotId, read_trailer
from reknit.checkpoint.memory.service import PeerBuffers
from reknit.checkpoint.memory.source import BufferContent, SnapshotSource
from reknit.net.snapshot_homes import BufferKey, SnapshotHomes
from reknit.threads import spawn
from reknit.units import MIB

_SENT_AT_ONCE = 8 * MIB


class HostBuffers:
    def __init__(self, homes: SnapshotHomes) -> None:
        """Raises `OSError` if this host's cannot be opened."""
        self.node = homes.node
        self.local = {key: SharedBuffer(path) for key, path in homes.files}
        self._agents = functools.cache(lambda node: PeerBuffers(homes.agents[node]))
        self._next_node = homes.next_node

    def offers(self) -> Iterator[Offer]:
        """Yield what this host has."""
        for key, buffer in self.local.items():
            if trailer := read_trailer(buffer.read, header := Header.read(buffer.read)):
                yield Offer(
                    header.id, trailer.label, Address(self.node, key), trailer.share, trailer.replicas
                )

    def source(self, route: Route) -> SnapshotSource:
        """May raise `Damage`."""
        parts, shares = ([self.part(route.name, at) for at in own] for own in (route.parts, route.shares))
        return SnapshotSource(route.name, parts, shares, route.rescue and self.part(route.name, route.rescue))

    def copy_to_next(self, key: BufferKey, taken: Taken) -> None:
        """Copy all but the replicated tensors, which the next host has anyway. May raise `OSError`."""
        assert self._next_node
        write = functools.partial(self._agents(self._next_node).write, key._replace(is_guest=True))
        buffer, header = self.local[key], taken.header
        write(0, Header().encode())
        for start in range(BODY, taken.own_end, _SENT_AT_ONCE):
            write(start, buffer.read(start, min(_SENT_AT_ONCE, taken.own_end - start)))
        write(header.trailer_at, buffer.read(header.trailer_at, header.trailer_length))
        if Header.read(buffer.read) == header:  # Or a later step record has replaced it meanwhile.
            write(0, header.encode())

    def discard(self, address: Address) -> None:
        """Mark a buffer as empty."""
        if address.node == self.node:
            self.local[address.key].write(0, Header().encode())
        else:
            with suppress(OSError):  # Then its host is lost, and the buffer with it.
                self._agents(address.node).write(address.key, 0, Header().encode())

    def free(self, key: BufferKey) -> None:
        """Give a buffer's memory back, and that of its copy."""
        self.local[key].free()
        with suppress(OSError):
            if self._next_node:
                self._agents(self._next_node).free(key._replace(is_guest=True))

    def part(self, name: SnapshotId, address: Address) -> BufferContent:
        node, key = address
        read = self.local[key].view if node == self.node else functools.partial(self._agents(node).read, key)
        try:
            trailer = read_trailer(read, header := Header.read(read))
        except OSError as error:
            raise Damage(f"its part on {node} cannot be read: {error}") from None
        if trailer is None or header.id != name:
            raise Damage(f"its part on {node} is gone")
        return BufferContent(read, trailer)


class RecordSender:
    """Copies step records to the next host in the background. If that is slow, it sends only the newest."""

    def __init__(self, buffers: HostBuffers) -> None:
        self.seconds = 0.0
        """The processor time that the last copy took."""
        self._buffers = buffers
        self._work: queue.SimpleQueue[tuple[BufferKey, Taken] | None] = queue.SimpleQueue()
        spawn("copying step records", self._serve)

    def submit(self, key: BufferKey, taken: Taken) -> None:
        self._work.put((key, taken))

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        while work := self._work.get():
            if self._work.empty():
                began = time.thread_time()
                with suppress(OSError):
                    self._buffers.copy_to_next(*work)
                self.seconds = time.thread_time() - began
