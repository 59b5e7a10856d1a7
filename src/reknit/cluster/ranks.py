"""Gives each process of a job its role, its rank and its host."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from reknit import units
from reknit.cluster.nodes import NodeId, NodeList

_ORDER = ("chief", "worker", "ps", "evaluator")


class RoleInstance(NamedTuple):
    role: str
    position: int
    """Among the processes of its role."""
    node: NodeId


def assign_roles(
    nodes: NodeList, workers: int, servers: int, *, evaluator: bool, trainers: list[NodeId] | None = None
) -> dict[NodeId, list[str]]:
    """Return the roles of the processes on each host, or on `trainers`. The counts are for each host."""
    ids = trainers or nodes.ids
    tasks = list(map(nodes.role_of, ids))
    if nodes.is_lone_evaluator:
        return {nodes.own_id: ["evaluator"]}
    has_server_hosts = "ps" in tasks
    roles: dict[NodeId, list[str]] = {}
    for node, task in zip(ids, tasks, strict=True):
        if task in ("ps", "evaluator"):
            roles[node] = [task]
        elif has_server_hosts:
            roles[node] = [] if task == "chief" else ["worker"] * workers
        else:
            roles[node] = ["worker"] * workers + ["ps"] * servers
    if servers or has_server_hosts:
        roles[ids[0]].append("chief")
    if evaluator and "evaluator" not in tasks:
        roles[ids[-1]].append("evaluator")
    return roles


@dataclass(frozen=True)
class RankAssignment:
    """A process's rank is its place in `instances`. Those that run the training loop come first."""

    instances: tuple[RoleInstance, ...]

    @classmethod
    def of(cls, roles: Mapping[NodeId, Sequence[str]]) -> "RankAssignment":
        placed = [(role, node) for node, own in roles.items() for role in own]
        counts: Counter[str] = Counter()
        instances = []
        for role, node in sorted(placed, key=lambda each: _ORDER.index(each[0])):
            instances.append(RoleInstance(role, counts[role], node))
            counts[role] += 1
        return cls(tuple(instances))

    @cached_property
    def is_async(self) -> bool:
        return bool(self.with_role("ps"))

    @cached_property
    def world_size(self) -> int:
        """How many processes run the training loop."""
        return 1 if self.is_async else len(self.with_role("worker")) or 1

    @cached_property
    def evaluator(self) -> int | None:
        """The evaluator's rank, unless it is a job of its own beside a cluster that does not list it."""
        return next((rank for rank in self.with_role("evaluator") if rank), None)

    def __str__(self) -> str:
        if not (workers := self.with_role("worker")):
            return "an evaluator that follows the directory"
        text = units.count(len(workers), "worker")
        if self.is_async:
            text += f" and {units.count(len(self.with_role('ps')), 'parameter server')}, asynchronous"
        else:
            text += ", synchronous"
        return f"{text}, and an evaluator" if self.evaluator else text

    def role_of(self, rank: int) -> str:
        return self.instances[rank].role

    def node_of(self, rank: int) -> NodeId:
        return self.instances[rank].node

    def with_role(self, role: str) -> list[int]:
        return [rank for rank, each in enumerate(self.instances) if each.role == role]

    def on_node(self, node: NodeId) -> list[int]:
        return self._by_node.get(node, [])

    def is_auxiliary(self, rank: int) -> bool:
        """Return whether training goes on without this process, so that it can be restarted alone."""
        return rank >= self.world_size and self.role_of(rank) != "ps"

    def is_auxiliary_node(self, node: NodeId) -> bool:
        return all(map(self.is_auxiliary, self.on_node(node)))

    def is_tf_server(self, rank: int) -> bool:
        """Return whether this process runs only what the chief sends it, and not the script."""
        return rank >= self.world_size and rank != self.evaluator

    def name(self, rank: int) -> str:
        role, position, _ = self.instances[rank]
        if role in ("chief", "evaluator"):
            return role
        return f"{role if self.is_async else 'rank'} {position}"

    def names(self, ranks: Iterable[int]) -> str:
        ranks = sorted(ranks)
        is_plain = not self.is_async and all(self.role_of(rank) == "worker" for rank in ranks)
        return units.ranks(ranks) if is_plain else ", ".join(map(self.name, ranks))

    @cached_property
    def _by_node(self) -> dict[NodeId, list[int]]:
        found: dict[NodeId, list[int]] = {}
        for rank, each in enumerate(self.instances):
            found.setdefault(each.node, []).append(rank)
        return found
