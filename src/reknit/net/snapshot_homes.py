"""Where a worker finds the memory that its snapshots are kept in."""

from typing import NamedTuple

import msgspec

from reknit.net.channel import Endpoint

SNAPSHOT_SLOTS = 0, 1
RECORD_SLOTS = 2, 3
RESCUE_SLOT = 4
SLOTS = *SNAPSHOT_SLOTS, *RECORD_SLOTS, RESCUE_SLOT


class BufferKey(NamedTuple):
    """Names one of an agent's buffers. It has no rank in it, since ranks change with the hosts."""

    position: int
    """That of the worker which writes it, among the workers of its host."""
    slot: int
    is_guest: bool = False
    """Whether that worker is on the host before this one."""


class SnapshotHomes(msgspec.Struct, frozen=True):
    node: str
    ranks: list[int]
    """Those on this host. Parameter servers count as the ranks after the chief's."""
    files: list[tuple[BufferKey, str]]
    """This host's buffers. The agent owns them, so they outlive the workers."""
    agents: dict[str, Endpoint] = {}
    """Those of the other hosts that train."""
    next_node: str | None = None
    """The host that keeps a copy of what only this one has."""
    is_every_step: bool = False
    """Whether to take a snapshot after every step, whatever that costs."""
