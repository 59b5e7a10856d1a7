"""The agent's only loop: it feeds events and the time to a controller, and carries out the effects."""

import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NoReturn

from reknit import units
from reknit.agent import protocol
from reknit.agent.controller.effects import Disconnect, Exit, Follow, Input, Lead, Send, SetTimer, Timer
from reknit.agent.controller.host import HostController
from reknit.agent.node.agent import NodeAgent
from reknit.agent.output.console import Console
from reknit.agent.output.messages import Messages
from reknit.agent.output.recorder import EventRecorder
from reknit.agent.process.logs import log_dir_for
from reknit.agent.spec import WorkerSpec
from reknit.agent.transport.connections import NodeConnections
from reknit.checkpoint.repository import fencing
from reknit.cluster.nodes import TOKEN, NodeId, NodeList
from reknit.config.job import Job
from reknit.errors import StorageError
from reknit.storage import open_store

_TICKET_WITHIN = 10.0
_USUAL_OPEN_FILES = 1024
_CONNECTIONS_OF_A_RANK = 16


def run_agent(
    job: Job,
    nodes: NodeList,
    platform: str,
    warnings: list[str],
    on_start: Callable[[Callable[[str], object]], object],
) -> tuple[int, str]:
    """Run this host's share of a job. Return its exit status, and why it failed if it did.

    `on_start` is called once the agent handles signals, with a function that prints a line.
    """
    spec, log_dir = WorkerSpec.of(job, nodes), log_dir_for(job)
    _allow_open_files(_USUAL_OPEN_FILES + _CONNECTIONS_OF_A_RANK * len(spec.ranks.instances))
    with closing(Console()) as console:
        lines = [*spec.describe(), f"logs         {log_dir}"]
        if platform:
            lines.append(f"platform     {platform}")
        if job.platform_grace < job.grace:
            lines.append(f"preemption   leaves {units.duration(job.platform_grace)} to save")
        console.say(f"Plan{units.bullets(lines, most=100)}")
        for warning in warnings:
            console.say(f"warning: {warning}")
        with closing(NodeAgent(spec, console, log_dir)) as node:
            on_start(console.say)
            status = _Loop(spec, node, Messages(spec, log_dir)).run()
    if status == protocol.EXIT_TO_MEET_AGAIN:
        _start_over(nodes.secret)
    return status, "".join(f"{line}\n" for line in reversed(node.failure_lines))


def _start_over(secret: str) -> NoReturn:
    """Run the same command in this process, since every part of an agent holds the list of hosts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))  # Until it can handle them.
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {TOKEN: secret})


def _allow_open_files(count: int) -> None:
    """Raise the soft limit as far as the hard one allows, since every rank connects to the leader."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))


class _Loop:
    def __init__(self, spec: WorkerSpec, node: NodeAgent, messages: Messages) -> None:
        self._spec = spec
        self._node = node
        self._connections = NodeConnections()
        self._recorder = EventRecorder(spec, messages, self._send, node.replicas.peer_disks)
        self._timers = dict.fromkeys(Timer, math.inf)

    def run(self) -> int:
        with closing(self._recorder):
            controller = self._make_controller()
            for node, event in self._inputs():
                for effect in controller.step(node, event, time.monotonic()):
                    match effect:
                        case Exit(status):
                            return status
                        case Send(to, message):
                            self._send(to, message)
                        case SetTimer(timer, at):
                            self._timers[timer] = math.inf if at is None else at
                        case Disconnect(peer):
                            self._connections.close(peer)
                        case Lead() | Follow():
                            raise AssertionError(effect)
                        case _:
                            self._recorder.take(effect)
        raise AssertionError("The inputs never end.")

    def _make_controller(self) -> HostController:
        job, nodes, info, ticket = self._spec.job, self._spec.nodes, self._node.joins.info, 0
        with suppress(StorageError):  # Then the first claim takes a ticket.
            if job.dir:
                store = open_store(job.dir, timeout=_TICKET_WITHIN)
                # Now and not at the first claim, or a job with a long start-up would pass for the newer one.
                if not (nodes.index or nodes.is_lone_evaluator):
                    ticket = fencing.take_ticket(store)
                info.seed = fencing.stored_seed(store)
        return HostController(job, nodes, info, ticket)

    def _inputs(self) -> Iterator[tuple[NodeId, Input]]:
        """Yield what is due, one at a time, since each step may cancel a timer or close a connection."""
        own = self._spec.nodes.own_id
        yield own, Timer.BEGIN
        while True:
            for arrival in self._node.poll(min(self._timers.values()) - time.monotonic()):
                if self._connections.admit(arrival):
                    yield arrival.node or own, arrival.event
            for timer in Timer:
                if self._timers[timer] <= time.monotonic():
                    self._timers[timer] = math.inf
                    yield own, timer

    def _send(self, node: NodeId, message: object) -> None:
        if node != self._spec.nodes.own_id:
            self._connections.send(node, message)
        elif isinstance(message, protocol.Command):
            self._node.execute(message)
