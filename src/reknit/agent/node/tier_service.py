"""This host's part in a local tier. Each host copies its own packs, and the leader also directs that."""

import threading
from collections.abc import Callable

from reknit.agent import protocol
from reknit.agent.controller.effects import Input
from reknit.agent.node.drain_service import DrainService
from reknit.checkpoint.replication.peer import PeerStore
from reknit.checkpoint.replication.reconcile import Reconciliation
from reknit.checkpoint.replication.store import SpreadStore
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.tiers.disks import TierDisks
from reknit.checkpoint.tiers.opening import open_tier
from reknit.checkpoint.tiers.transfer import Transfers
from reknit.cluster.nodes import NodeId
from reknit.events.types import Noted
from reknit.net.disks import Disks
from reknit.storage import RetryingStore, Unavailable, open_store
from reknit.storage.scratch import ScratchStore
from reknit.text import printable

_PATIENCE = 60.0


class TierService:
    def __init__(self, directory: str, report: Callable[[Input], object]) -> None:
        self._directory = directory
        self._report = report
        self._lock = threading.Lock()
        self._client: RetryingStore | None = None
        self._spread: SpreadStore | None = None
        self._transfers: Transfers | None = None
        self._absent: set[NodeId] = set()
        self._opening: protocol.OpenTier | None = None
        self._drain: DrainService | None = None

    def set_disks(self, layout: Disks) -> None:
        self.close()
        self._spread = spread = SpreadStore.open(self._directory, layout)
        spread.warn = self._warn
        self._transfers, self._absent = Transfers(spread, self._open_directory), set()

    def answer(self, question: bytes) -> bytes:
        if not (transfers := self._transfers):
            raise Unavailable("Its agent has left this generation.")
        return transfers.answer(question)

    def opener(self, command: protocol.OpenTier, everywhere: SpreadStore) -> Callable[[], Reconciliation]:
        """Return the slow work of `command`. It starts the drain, unless the generation has ended by then."""
        self._opening, disks = command, self._disks()
        job = JobId(command.job_id, command.is_restart, command.ticket)

        def set_aside(index: int) -> str:
            disk = everywhere.disks[index]
            assert isinstance(disk, PeerStore | ScratchStore)
            return disk.set_aside()

        def work() -> Reconciliation:
            directory = self._open_directory()
            directory.timeout, directory.warn = _PATIENCE, self._warn
            found = open_tier(
                everywhere.with_retries(_PATIENCE), disks, directory, job, self._warn, set_aside
            )
            with self._lock:
                if self._opening is command:
                    self._start(job.name)
            return found

        return work

    def go_on_without(self, node: NodeId) -> None:
        with self._lock:
            if not (self._spread and node in self._spread.hosts):
                return
            self._absent.add(node)
            if self._drain and self._opening:
                flush = self._drain.stop()
                self._drain = None
                if len(self._absent) < len(self._spread.hosts):
                    self._start(self._opening.job_id)
                if flush:
                    self.flush(flush)

    def wake(self) -> None:
        if drain := self._drain:
            drain.wake()

    def flush(self, command: protocol.Flush) -> None:
        if self._drain:
            self._drain.flush(command)
        else:
            self._report(protocol.Flushed("The disks of the local tier are not open."))

    def stop_draining(self) -> None:
        with self._lock:
            if self._drain:
                self._drain.stop()
            self._drain = self._opening = None

    def close(self) -> None:
        self.stop_draining()
        if self._transfers:
            self._transfers.cancel()
        self._transfers = None

    def _start(self, job: str) -> None:
        self._drain = DrainService(self._disks(), self._open_directory(), job, self._report)

    def _disks(self) -> TierDisks:
        assert self._spread
        asks = [disk.ask if isinstance(disk, PeerStore) else self.answer for disk in self._spread.disks]
        return TierDisks(self._spread, asks, self._absent)

    def _open_directory(self) -> RetryingStore:
        """Return a store of the caller's own. All share one client, which knows a lost mount as such."""
        self._client = self._client or open_store(self._directory)
        return self._client.for_background()

    def _warn(self, text: str) -> None:
        self._report(Noted(printable(text), is_warning=True))
