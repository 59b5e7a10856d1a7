"""Serves this host's disk to its peers, tests whether they share it, and copies packs between disks."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress

import msgspec

from reknit.agent import protocol
from reknit.agent.controller.effects import Input
from reknit.agent.node.lease_service import lease_prefix
from reknit.agent.node.tier_service import TierService
from reknit.agent.spec import WorkerSpec
from reknit.checkpoint.format import keys
from reknit.checkpoint.replication.peer import DiskService
from reknit.checkpoint.replication.reconcile import RepairPlan, reconcile, repair
from reknit.checkpoint.replication.store import SpreadStore, open_disk
from reknit.errors import ReknitError, StorageError, exit_status
from reknit.events.types import Noted
from reknit.net.channel import derive
from reknit.net.disks import Disk, Disks
from reknit.net.server import Server, blocking
from reknit.storage import LocalStore, RetryingStore, Store, Unavailable, is_bucket
from reknit.text import printable
from reknit.threads import spawn

_PATIENCE = 60.0

log = logging.getLogger("reknit")


class ReplicaService:
    def __init__(self, spec: WorkerSpec, report: Callable[[Input], object]) -> None:
        self.disks: Disks | None = None
        """None unless the directory is spread."""
        self._spec = spec
        self._report = report
        directory = spec.job.dir
        self._directory = directory if directory and spec.nodes.hosts and not is_bucket(directory) else ""
        if spec.tier and directory:
            self._directory = directory
        self.tier = TierService(self._directory, report)
        self._generation = ""
        self._layout: Disks | None = None
        self._server: Server | None = None
        self._service: DiskService | None = None

    def begin_generation(self, command: protocol.BeginGeneration, ip: str) -> None:
        self.close()
        self._generation = generation = command.generation
        self.disks = None
        if not (self._directory and command.opens_disk):
            has_bucket = is_bucket(self._spec.job.dir or "")
            self._report(protocol.GenerationReady(generation, ip, has_lease=has_bucket))
            return
        self._service = DiskService(self._open())
        self._server = Server(ip, 0, self._secret, blocking(self._service.serve))
        port = self._server.port
        self._in_background(
            lambda: protocol.GenerationReady(
                generation, ip, self._probe(generation), port, has_lease=self._has_lease()
            ),
            lambda why, _: protocol.GenerationReady(generation, ip, problem=why.replace(generation, "*")),
        )

    def set_topology(self, command: protocol.SetStorageTopology) -> None:
        self._delete_probe()
        tier = self._spec.tier
        self._layout = Disks(command.disks, command.own, self._spec.job.replicas, self._secret, tier)
        if tier:
            self.disks = self._layout
            self.tier.set_disks(self._layout)
            if self._service and command.own is not None:
                self._service.on_ask = self.tier.answer
        elif self._directory and (len(command.disks) > 1 or command.own is None):
            self.disks = self._layout
        elif not command.has_remote_reader:
            self.close()

    def reconcile(self, command: protocol.Reconcile) -> None:
        generation, spread = command.generation, self._spread(command.donors)

        def work() -> protocol.Reconciled:
            plans, newcomers, needs = reconcile(spread, len(command.donors), may_wait=command.may_wait)
            return protocol.Reconciled(generation, plans, newcomers, needs=needs)

        self._in_background(
            work, lambda why, status: protocol.Reconciled(generation, problem=why, final_status=status)
        )

    def open_tier(self, command: protocol.OpenTier) -> None:
        generation, open_and_drain = (
            command.generation,
            self.tier.opener(command, self._without_retries(command.donors)),
        )
        self._in_background(
            lambda: protocol.Reconciled(generation, open_and_drain().plans),
            lambda why, status: protocol.Reconciled(generation, problem=why, final_status=status),
        )

    def repair(self, plan: RepairPlan) -> None:
        spread = self._spread()

        def fetch() -> protocol.RepairDone:
            sizes = repair(spread, spread.disks[spread.own], plan)
            return protocol.RepairDone(len(sizes), sum(sizes))

        self._in_background(fetch, lambda why, _: protocol.RepairDone(problem=why))

    def peer_disks(self) -> list[Store]:
        if not (layout := self.disks) or len(layout.all) == 1:
            return []
        return [disk for number, disk in enumerate(self._spread().disks) if number != layout.own]

    def close(self) -> None:
        self.tier.close()
        self._delete_probe()
        if self._server:
            self._server.close()
        self._server = None

    @property
    def _secret(self) -> str:
        return derive(self._spec.nodes.secret, self._generation)

    def _open(self) -> LocalStore:
        return open_disk(self._directory, self._spec.tier)

    def _has_lease(self) -> bool:
        if self._spec.tier:  # The leases are in the directory, which all hosts share.
            return True
        nodes = self._spec.nodes
        names = self._open().list(keys.JOBS) if self._spec.job.is_elastic(nodes.size) else ()
        return any(name.startswith(lease_prefix(nodes)) for name in names)

    def _spread(self, donors: Sequence[Disk] = ()) -> SpreadStore:
        return self._without_retries(donors).with_retries(_PATIENCE)

    def _without_retries(self, donors: Sequence[Disk]) -> SpreadStore:
        assert self._layout
        layout = msgspec.structs.replace(self._layout, all=[*self._layout.all, *donors])
        spread = SpreadStore.open(self._directory, layout)
        spread.warn = lambda text: self._report(Noted(text, is_warning=True))
        return spread

    def _probe(self, generation: str) -> int:
        """Race the other hosts to create one name, and return the winner. It is the same on a shared disk."""
        store, key = self._open(), keys.PROBE + generation

        def winner() -> int:
            store.create(key, b"%d" % self._spec.nodes.index)
            if not (found := bytes(store.read(key, 0, 9))).isdigit():
                raise Unavailable(f"{store.location}/{key} is being written by another host.")
            return int(found)

        return RetryingStore(store, _PATIENCE).retry("write", winner)

    def _delete_probe(self) -> None:
        key = keys.PROBE + self._generation

        def delete() -> None:
            with suppress(ReknitError):
                self._open().delete(key)

        if self._server:
            wait([spawn("deleting a probe", delete)], timeout=1)  # The mount may be dead.

    def _in_background(self, work: Callable[[], Input], on_error: Callable[[str, int | None], Input]) -> None:
        """Report the result of work on storage, unless it comes after its generation."""
        generation = self._generation

        def run() -> None:
            try:
                event = work()
            except StorageError as error:
                event = on_error(printable(str(error)), None)
            except Exception as error:  # The leader waits for an answer.
                if not isinstance(error, ReknitError):
                    log.exception("The work on the disks has failed.")
                event = on_error(printable(str(error) or repr(error)), exit_status(error))
            if generation == self._generation:
                self._report(event)

        spawn("working on the disks", run)
