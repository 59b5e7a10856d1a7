"""Owns the memory of this host's snapshots, and keeps copies for the host before it."""

from reknit.agent.spec import WorkerSpec
from reknit.checkpoint.memory.service import AgentBuffers
from reknit.cluster.membership import Membership
from reknit.net.channel import Endpoint, derive
from reknit.net.server import Server, blocking
from reknit.net.snapshot_homes import SnapshotHomes


class SnapshotService:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._buffers = AgentBuffers()
        self._server: Server | None = None

    def serve(self, generation: str, ip: str) -> int:
        """Listen under a new port and secret, which locks older workers out. Return the port, or 0."""
        self.close()
        if not self._spec.nodes.hosts or self._spec.job.snapshots == "off":
            return 0
        self._server = Server(ip, 0, self._secret(generation), blocking(self._buffers.serve))
        return self._server.port

    def homes(self, membership: Membership) -> SnapshotHomes | None:
        """Return what the processes that hold the state on this host need to know."""
        job, ranks, own = self._spec.job, membership.ranks, self._spec.nodes.own_id
        by_node: dict[str, list[int]] = {}
        for writer, rank in enumerate([*range(ranks.world_size), *ranks.with_role("ps")]):
            by_node.setdefault(ranks.node_of(rank), []).append(writer)
        if job.snapshots == "off" or not job.max_restarts or own not in by_node:
            return None
        nodes = list(by_node)
        secret = self._secret(membership.generation)
        agents = {
            node: Endpoint(member.ip, member.snapshot_port, secret)
            for node, member in membership.members.items()
            if node in by_node and node != own
        }
        following = nodes[(nodes.index(own) + 1) % len(nodes)] if agents else None
        files = self._buffers.files(
            len(by_node[own]), len(by_node[nodes[nodes.index(own) - 1]]) if agents else 0
        )
        return SnapshotHomes(own, by_node[own], files, agents, following, job.snapshots != "auto")

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    def _secret(self, generation: str) -> str:
        return derive(self._spec.nodes.secret, f"snapshots {generation}")
