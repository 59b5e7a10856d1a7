"""Works out which hosts share a disk, and follows the copying of packs between the disks."""

from reknit.agent import protocol
from reknit.agent.controller import reports
from reknit.agent.controller.effects import Outbox
from reknit.cluster.nodes import NodeId
from reknit.cluster.ranks import RankAssignment
from reknit.net.disks import Disk


class StorageTopology:
    """The disks of one generation."""

    def __init__(
        self, out: Outbox, ranks: RankAssignment, answers: dict[NodeId, protocol.GenerationReady]
    ) -> None:
        self._out = out
        self._ranks = ranks
        self._disk_of = {n: each.disk for n, each in answers.items() if not ranks.is_auxiliary_node(n)}
        servers: dict[int | None, NodeId] = {}
        for node, disk in self._disk_of.items():  # The first host on each disk serves it.
            servers.setdefault(disk, node)
        self._numbers = {disk: number for number, disk in enumerate(servers)}
        self.disks = [Disk(node, answers[node].ip, answers[node].port) for node in servers.values()]
        idle: dict[int | None, NodeId] = {}
        for node, each in answers.items():
            if each.port and each.disk not in servers:
                idle.setdefault(each.disk, node)
        self.donors = [Disk(node, answers[node].ip, answers[node].port) for node in idle.values()]
        """The disks of hosts that do not train. They get no copies, but may have some from before."""
        self.repairing: set[NodeId] = set()
        self._repairs: list[protocol.RepairDone] = []
        self._lost: set[NodeId] = set()

    def copies(self, replicas: int) -> int:
        """Return how many of the disks that are left are sure to have each pack of the newest commit."""
        is_repaired = sum(not each.problem for each in self._repairs) == len(self.disks)
        return (min(replicas, len(self.disks)) if is_repaired else 1) - len(self._lost)

    def note_departure(self, node: NodeId) -> None:
        if node in (disk.host for disk in self.disks):
            self._lost.add(node)
            self.repairing.clear()  # A repair needs every disk.

    def announce(self, node: NodeId) -> None:
        ranks = self._ranks
        own = self._numbers[self._disk_of[node]] if node in self._disk_of else None
        is_read_remotely = bool(ranks.evaluator and ranks.is_auxiliary_node(ranks.node_of(ranks.evaluator)))
        self._out.send(
            protocol.SetStorageTopology(self.disks, own, is_read_remotely or bool(self.donors)), [node]
        )

    def begin_repairs(self, found: protocol.Reconciled, *, expects_empty_disks: bool) -> None:
        empty = [] if expects_empty_disks else [self.disks[number].host for number in found.empty_disks]
        self._out.emit(reports.DisksReconciled(empty))
        if len(self.disks) == 1:
            return
        self.repairing = {disk.host for disk in self.disks}
        for disk, plan in zip(self.disks, found.plans, strict=True):
            self._out.send(protocol.Repair(plan), [disk.host])

    def on_repair_done(self, node: NodeId, done: protocol.RepairDone) -> None:
        if node not in self.repairing:
            return
        self.repairing.remove(node)
        self._repairs.append(done)
        if done.problem:
            self._out.emit(reports.RepairFailed(node, done.problem))
        if self.repairing:
            return
        packs, nbytes = sum(each.packs for each in self._repairs), sum(each.nbytes for each in self._repairs)
        if packs and not any(each.problem for each in self._repairs):
            self._out.emit(reports.Repaired(packs, nbytes))
