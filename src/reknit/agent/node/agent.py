"""Carries out the controller's commands on this host, and reports what happens here."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

from reknit.agent import protocol
from reknit.agent.controller.effects import Input
from reknit.agent.node.ballot_service import BallotService
from reknit.agent.node.lease_service import LeaseService
from reknit.agent.node.pending_start import WAIT_FOR_STANDBYS, PendingStart
from reknit.agent.node.replica_service import ReplicaService
from reknit.agent.node.snapshot_service import SnapshotService
from reknit.agent.output.console import STDERR, Console
from reknit.agent.process.environment import HostServices, kv_secret
from reknit.agent.process.manager import ProcessManager
from reknit.agent.spec import WorkerSpec
from reknit.agent.transport.join import JoinServer
from reknit.agent.transport.queue import Arrival, EventQueue
from reknit.cluster.kvserver import KVServer
from reknit.ipc.restart_pipe import ImportNotice
from reknit.net.addresses import free_ports
from reknit.net.channel import Endpoint
from reknit.threads import spawn

_LOOPBACK = "127.0.0.1"


class NodeAgent:
    """Runs on the main thread alone."""

    def __init__(self, spec: WorkerSpec, console: Console, log_dir: Path) -> None:
        self._import_notice = ImportNotice()
        self._queue = queue = EventQueue()
        self._ballots = BallotService(spec, queue.put)
        self._leases = LeaseService(spec, queue.put)
        self.joins = JoinServer(spec, queue, self._ballots.ballot)
        self.replicas = ReplicaService(spec, queue.put)
        self.failure_lines: list[str] = []
        self._processes = ProcessManager(spec, console, log_dir, queue.wakeup_fd)
        self._snapshots = SnapshotService(spec)
        self._spec = spec
        self._console = console
        self._kv_server: KVServer | None = None
        self._host_kvstore: Endpoint | None = None
        self._preparing: protocol.Prepare | None = None
        self._starting: PendingStart | None = None
        self._preloads_until: float | None = None

    def execute(self, command: protocol.Command) -> None:
        processes = self._processes
        match command:
            case protocol.Say():
                self._console.write(STDERR, f"reknit: {command.text}\n".encode())
                if command.explains_failure:
                    self.failure_lines.append(command.text)
            case protocol.Print():
                self._console.write(STDERR, command.text.encode())
            case protocol.ShowProgress():
                self._console.show_progress(command.text)
            case protocol.JobStatus():
                self.joins.note_status(command)
                if command.imports_reknit:
                    self._import_notice.send()
            case protocol.LeaderLoss():
                self.joins.remember(command)
            case protocol.SetStanding():
                self.joins.info.standing = command.standing
                if command.standing not in (protocol.Standing.LEADING, protocol.Standing.RUNNING):
                    self._leases.release()
                    self.replicas.tier.stop_draining()
            case protocol.Join(leader):
                self._answer_later(lambda: self.joins.join(leader))
            case protocol.Vote():
                self._ballots.vote(command)
                self.joins.info.ballot = self._ballots.ballot
            case protocol.TakeLease():
                self._leases.take(command)
            case protocol.EndLease():
                self._leases.end(command.exit_status)
            case protocol.Probe(absent):
                self._answer_later(lambda: self.joins.probe(absent))
            case protocol.BeginGeneration():
                self._leases.release()
                self.replicas.begin_generation(command, self.joins.ip)
            case protocol.SetStorageTopology():
                self.replicas.set_topology(command)
            case protocol.Reconcile():
                self.replicas.reconcile(command)
            case protocol.OpenTier():
                self.replicas.open_tier(command)
            case protocol.WakeDrain():
                self.replicas.tier.wake()
            case protocol.DrainWithout(node):
                self.replicas.tier.go_on_without(node)
            case protocol.Flush():
                self.replicas.tier.flush(command)
            case protocol.Repair():
                self.replicas.repair(command.plan)
            case protocol.Prepare():
                self._preparing = command
                self._answer_prepare()
            case protocol.Start():
                self._ballots.note_start()
                self._start_workers()
                homes = self._snapshots.homes(command.membership)
                self._starting = PendingStart(command, self._spec.nodes.own_id, homes)
                if command.ranks is not None or not processes.is_warming:
                    self._start_workers()
            case protocol.Signal():
                processes.send(command.ranks, command.number)
                self._cancel_start(command.ranks, command.number)
            case protocol.Kill():
                processes.kill(command.ranks)
                self._cancel_start(command.ranks, signal.SIGKILL)
            case protocol.WarmUp():
                processes.warm_up(command.ranks)
                if 0 in command.ranks and self._spec.job.is_elastic(self._spec.nodes.size):
                    self._queue.put(processes.imports())
            case protocol.Preload():
                processes.preload(command.imports, self.joins.ip)
                self._preloads_until = time.monotonic() + WAIT_FOR_STANDBYS
            case protocol.TellWorkers():
                self._start_workers()
                processes.tell(command.ranks, command.command)
            case protocol.WatchActivity():
                processes.watches_activity = command.is_on
            case protocol.Mute():
                processes.mute()
            case protocol.DumpStacks():
                self._queue.put(protocol.Stacks(processes.stacks()))
            case protocol.EndGeneration():
                self._preparing = self._starting = None
                self._leases.release()
                self._close_kv_server()
                processes.clear()
                self._console.show_progress("")

    def poll(self, timeout: float) -> list[Arrival]:
        """Return the events that have come, waiting at most for the timeout or the next heartbeat."""
        seen = self._processes.poll(timeout)
        self._answer_prepare()
        if pending := self._starting:
            for event in seen:
                if isinstance(event, protocol.Heartbeat):
                    event.workers |= pending.statuses()
            if pending.is_overdue or not (self._processes.is_warming and pending.ranks):
                self._start_workers()
        if self._preloads_until and (
            not self._processes.is_warming or time.monotonic() > self._preloads_until
        ):
            self._preloads_until = None
            self._queue.put(protocol.StandbysReady())
        # The queue comes first, so that no worker is heard of before `Started`.
        return [*self._queue.take(), *map(Arrival, seen)]

    def close(self) -> None:
        self.joins.close()
        self._leases.close()
        self.replicas.close()
        self._snapshots.close()
        self._close_kv_server()
        self._processes.close()

    def _answer_later(self, work: Callable[[], Input | None]) -> None:
        def answer() -> None:
            if (event := work()) is not None:
                self._queue.put(event)

        spawn("looking for other hosts", answer)

    def _start_workers(self) -> None:
        pending, self._starting = self._starting, None
        if pending:
            services = HostServices(self.replicas.disks, pending.snapshots, self._host_kvstore)
            for event in self._processes.start(pending.command, services):
                self._queue.put(event)

    def _cancel_start(self, ranks: list[int], number: int) -> None:
        if self._starting:
            for exited in self._starting.cancel(ranks, number):
                self._queue.put(exited)

    def _answer_prepare(self) -> None:
        """Answer once the last workers' processes are gone."""
        if not self._preparing or self._processes.leftovers.are_exiting:
            return
        if stuck := self._processes.leftovers.give_up():
            self._console.say(
                f"warning: SIGKILL did not end pid {', '.join(map(str, stuck))} of the last launch, which "
                "may still hold GPU memory. A driver or a mount may be stuck. Going on."
            )
        prepare, self._preparing = self._preparing, None
        self._close_kv_server()
        secret, kv_port = kv_secret(self._spec, prepare.generation), 0
        if self.joins.info.standing is protocol.Standing.LEADING:
            self._kv_server = KVServer(self.joins.ip, secret)
            kv_port = self._kv_server.port
        elif prepare.processes > 1:
            self._kv_server = KVServer(_LOOPBACK, secret)
            self._host_kvstore = Endpoint(_LOOPBACK, self._kv_server.port, secret)
        snapshot_port = self._snapshots.serve(prepare.generation, self.joins.ip)
        # TensorFlow opens its ports only after a long import, so they are reserved.
        ports = free_ports(prepare.processes + 1, reserved=prepare.processes)
        self._queue.put(protocol.Prepared(prepare.generation, ports, kv_port, snapshot_port))

    def _close_kv_server(self) -> None:
        if self._kv_server:
            self._kv_server.close()
        self._kv_server = self._host_kvstore = None
