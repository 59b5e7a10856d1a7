"""What a job remembers of its hosts. Every host has a copy, since any may come to lead."""

import msgspec

from reknit.cluster.nodes import NodeId
from reknit.net.tasks import Task


class LeftOut(msgspec.Struct, frozen=True):
    is_slow: bool
    """Otherwise it was the first cause of too many failures."""
    place: int
    """Among the hosts that trained."""
    agent: str


class Roster(msgspec.Struct):
    trainers: list[NodeId] = []
    """In the order of their ranks."""
    announced: list[NodeId] = []
    """The trainers that the user was last told of."""
    present: list[NodeId] = []
    """In the order in which they would lead."""
    departures: dict[NodeId, int] = {}
    """How many times running each has left after a short stay."""
    left_out: dict[NodeId, LeftOut] = {}
    troubled_places: list[int] = []
    """Where a second host did as badly as the first, so that the cause lies with those ranks."""
    suspect: NodeId | None = None
    streak: int = 0
    """How many failures running the suspect has caused."""
    addresses: dict[NodeId, Task] = {}
    """Of the hosts that got their place at a meeting."""
