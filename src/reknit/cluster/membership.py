"""The hosts that take part in one generation, which is one start of the worker group."""

from functools import cached_property

import msgspec

from reknit.cluster.nodes import NodeId
from reknit.cluster.ranks import RankAssignment


class Member(msgspec.Struct, frozen=True, array_like=True):
    roles: list[str]
    ip: str = ""
    """Empty for an evaluator's host that has not come."""
    ports: list[int] = []
    """One for each of its processes, and a last one for PyTorch's store."""
    snapshot_port: int = 0


class Membership(msgspec.Struct, frozen=True, dict=True):
    """The controller makes it, and each host takes its ranks and its peers' addresses from it."""

    generation: str
    members: dict[NodeId, Member]
    """In the order of their ranks. Those that wait come last, and have no roles."""
    leader: NodeId
    """The host that serves the key-value store. It need not train."""

    @cached_property
    def ranks(self) -> RankAssignment:
        return RankAssignment.of({node: member.roles for node, member in self.members.items()})

    @property
    def first(self) -> Member:
        return next(iter(self.members.values()))

    def position_of(self, node: NodeId) -> int:
        return list(self.members).index(node)

    def address_of(self, rank: int) -> tuple[str, int]:
        node = self.ranks.node_of(rank)
        return self.members[node].ip, self.members[node].ports[self.ranks.on_node(node).index(rank)]
