"""Finds the rank, or the host, that the others keep waiting for."""

import statistics

import msgspec

from reknit.cluster.nodes import NodeId
from reknit.cluster.ranks import RankAssignment
from reknit.events import types

_GAP = 0.3
_STREAK = 3
_HOST_GAP = 0.5  # The others would be twice as fast without it, which pays even for one host of two.
_HOST_STREAK = 6


class Stragglers:
    def __init__(self, size: int, gap: float = _GAP, streak: int = _STREAK) -> None:
        self._size, self._gap, self._needed = size, gap, streak
        self._waiting: dict[int, float] = {}
        self._suspect: int | None = None
        self._streak = 0

    def note(self, pace: types.Pace) -> tuple[int, float] | None:
        """Return the rank that hardly waits and the share for which the others do, once for each streak."""
        if not pace.steps_per_second:
            return None
        self._waiting[pace.rank or 0] = pace.waiting
        if len(self._waiting) < max(2, self._size):
            return None
        (rank, least), *others = sorted(self._waiting.items(), key=lambda entry: entry[1])
        typical, self._waiting = statistics.median(share for _, share in others), {}
        before = self._streak if rank == self._suspect else 0
        self._suspect, self._streak = rank, before + 1 if typical - least >= self._gap else 0
        return (rank, typical) if self._streak == self._needed else None


class SlowHosts:
    """Takes each host as its slowest rank, since several ranks of a slow host would take turns at that."""

    def __init__(self, ranks: RankAssignment) -> None:
        self._ranks = ranks
        self._nodes = list(dict.fromkeys(map(ranks.node_of, range(ranks.world_size))))
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._stragglers = Stragglers(len(self._nodes), _HOST_GAP, _HOST_STREAK)
        self._paces: dict[int, types.Pace] = {}

    def note(self, pace: types.Pace) -> NodeId | None:
        ranks, rank = self._ranks, pace.rank or 0
        self._paces[rank], node = pace, ranks.node_of(rank)
        own = [each for each in ranks.on_node(node) if each < ranks.world_size]
        if not own or not all(each in self._paces for each in own):
            return None
        slowest = min(map(self._paces.pop, own), key=lambda each: each.waiting)
        found = self._stragglers.note(msgspec.structs.replace(slowest, rank=self._places[node]))
        return self._nodes[found[0]] if found else None
