"""Learns a job's hosts before the agent starts, from a command line that names only the first, or an etcd."""

import asyncio
import errno
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from reknit.agent.protocol import NodeInfo
from reknit.agent.transport.etcd import FirstHostKey
from reknit.agent.transport.join import JoinRequest
from reknit.agent.transport.node_ranks import (
    NodeRankGrant,
    NodeRankRefusal,
    NodeRankRequest,
    WaitList,
    disagreement,
)
from reknit.cluster.nodes import MeetingPoint, NodeId, NodeList, is_this_machine, parse_hosts
from reknit.errors import ConfigError, PeerError
from reknit.net import addresses
from reknit.net.channel import Endpoint, dial
from reknit.net.deadline import JoinDeadline
from reknit.net.server import AsyncChannel, Server
from reknit.net.tasks import Task
from reknit.threads import spawn

_ASK_EVERY = 0.3
_SURVIVORS_CALL_WITHIN = 1.0
_ANSWER_WITHIN = 12.0  # The first host may probe a lost one before it answers.

_KeepWaiting = Callable[[Mapping[str, str]], None]


def meet(
    point: MeetingPoint, secret: str, timeout: float, say: Callable[[str], object], least: int | None = None
) -> NodeList:
    """Return the job's hosts, once all or the `least` have come, or a running job has a place for this."""
    deadline = JoinDeadline(timeout, time.monotonic())

    def keep_waiting(reasons: Mapping[str, str]) -> None:
        if wait := deadline.check(reasons, time.monotonic()):
            if wait.has_expired:
                raise PeerError(str(wait))
            say(str(wait))
        time.sleep(_ASK_EVERY)

    if point.etcd:
        return _meet_through_etcd(FirstHostKey(point.etcd, point), point, secret, keep_waiting, say, least)
    return _meet_at_first(point, secret, keep_waiting, say, least)


class _FirstHostChanged(Exception):
    """The first host was lost before it had given this one a place."""


def _meet_through_etcd(
    key: FirstHostKey,
    point: MeetingPoint,
    secret: str,
    keep_waiting: _KeepWaiting,
    say: Callable[[str], object],
    least: int | None,
) -> NodeList:
    first: Task | None = None

    def wait_for_first(reasons: Mapping[str, str]) -> None:
        nonlocal first
        keep_waiting(reasons)
        with suppress(OSError):
            if (found := key.elect(first)) != first:
                first = found
                raise _FirstHostChanged

    while first is None:
        try:
            first = key.elect(None)
        except OSError as error:
            keep_waiting({f"etcd at {point.first.address}": addresses.reason(error)})
    while True:
        with suppress(_FirstHostChanged):
            nodes = _meet_at_first(replace(point, first=first), secret, wait_for_first, say, least, key.renew)
            spawn("keeping the first host's address", partial(key.maintain, nodes, first))
            return nodes


def _meet_at_first(
    point: MeetingPoint,
    secret: str,
    keep_waiting: _KeepWaiting,
    say: Callable[[str], object],
    least: int | None,
    announce: Callable[[Task], None] = lambda first: None,
) -> NodeList:
    """Lead the meeting, and `announce` that for as long as it lasts, or ask the first host for a place."""

    def keep_leading(reasons: Mapping[str, str]) -> None:
        announce(point.first)
        keep_waiting(reasons)

    is_local = point.first.host in ("0.0.0.0", "::") or is_this_machine(point.first.host)
    if point.rank == 0 or (point.rank is None and point.may_lead and is_local):
        try:
            server = _MeetingServer(point, secret, least)
        except OSError as error:
            # Of several agents on the first machine that have no rank, the one that gets the port leads.
            if point.rank == 0 or error.errno != errno.EADDRINUSE:
                raise ConfigError(
                    f"Cannot listen on port {point.first.port}: {error.strerror}. "
                    "Give only one host --node-rank 0, or choose another port."
                ) from None
        else:
            if not is_local:
                say(f"warning: This is the first host, but {point.first.host} is not one of its addresses.")
            with closing(server):
                hosts = server.await_hosts(keep_leading)
                # Only with etcd may the first host be elsewhere than the one that it replaces.
                own = point.first if point.etcd and point.first != hosts[0] else None
                return NodeList(hosts, 0, secret, meeting=point, own_address=own, relocated=server.relocated)
    return _ask_for_node_rank(point, secret, keep_waiting, shares_machine=is_local)


class _MeetingServer:
    """Listens at the first host's port, until its agent takes that over."""

    def __init__(self, point: MeetingPoint, secret: str, least: int | None) -> None:
        self.relocated: dict[NodeId, Task] = {}
        self._point = point
        self._wait_list = WaitList(point, least)
        self._lock = threading.Lock()
        self._of_running_job: tuple[Task, ...] | None = None
        self._server = Server(addresses.loopback_ip(point.first.host), point.first.port, secret, self._serve)

    def close(self) -> None:
        self._server.close()

    def await_hosts(self, keep_waiting: _KeepWaiting) -> tuple[Task, ...]:
        time.sleep(_SURVIVORS_CALL_WITHIN)  # Newcomers must not start afresh beside a job that lives on.
        while True:
            with self._lock:
                now = time.monotonic()
                if hosts := self._of_running_job or self._wait_list.hosts(now):
                    return hosts
                absent = self._wait_list.absent(now)
            keep_waiting(absent)

    async def _serve(self, channel: AsyncChannel) -> None:
        async with asyncio.timeout(_ANSWER_WITHIN):
            request = await channel.recv_message(NodeRankRequest | JoinRequest)
        if isinstance(request, NodeRankRequest):
            if request.running_job and not disagreement(self._point, request.terms):
                # A spare may call before the job's own hosts have noticed that their leader is lost.
                self._of_running_job = request.running_job
            with self._lock:
                answer = self._wait_list.admit(request, time.monotonic())
            await channel.send_message(answer)
        elif not disagreement(self._point, settings := request.info.settings):
            # An agent is calling the lost host that this one replaces. It calls again in a moment.
            self.relocated = request.info.status.roster.addresses if request.info.status else {}
            self._of_running_job = parse_hosts(settings["--hosts"], "The running job")


def _ask_for_node_rank(
    point: MeetingPoint, secret: str, keep_waiting: _KeepWaiting, *, shares_machine: bool
) -> NodeList:
    first, process = point.first, secrets.token_hex(8)
    asked = first
    running_job: tuple[Task, ...] = ()
    callers: list[Task] = []

    async def note_caller(channel: AsyncChannel) -> None:
        """Learn where the job is, if it calls on the lost host that had this address."""
        async with asyncio.timeout(_ANSWER_WITHIN):
            caller: NodeInfo = (await channel.recv_message(JoinRequest)).info
        if caller.address and not disagreement(point, caller.settings):
            callers[:] = [caller.address]

    with closing(_hold_port(first, secret, note_caller, shares_machine=shares_machine)) as held:
        port = held.port
        while True:
            try:
                with closing(dial(Endpoint(asked.host, asked.port, secret), _ANSWER_WITHIN)) as channel:
                    # The address that leads to the first host needs no name service to lead back.
                    host = point.own_host or channel.stream.getsockname()[0]
                    request = NodeRankRequest(process, host, port, point.rank, point.terms, running_job)
                    channel.send_message(request)
                    answer = channel.recv_message(NodeRankGrant | NodeRankRefusal)
            except (OSError, UnicodeError) as error:
                answer = NodeRankRefusal(addresses.reason(error))
            if isinstance(answer, NodeRankGrant):
                own, point = request.at(answer.index), replace(point, first=answer.first or asked)
                relocated = {answer.hosts[each.position].address: each for each in answer.relocated}
                return NodeList(
                    answer.hosts, answer.index, secret, meeting=point, own_address=own, relocated=relocated
                )
            running_job = answer.running_job or running_job
            keep_waiting({str(asked): answer.reason})
            asked = answer.leader or (callers.pop() if callers else first)


def _hold_port(
    first: Task, secret: str, serve: Callable[[AsyncChannel], Awaitable[object]], *, shares_machine: bool
) -> Server:
    """Open the port for this host's agent: the same as the first host's if it can, or else a free one."""
    ip = addresses.loopback_ip(first.host)
    if not shares_machine:
        with suppress(OSError):
            return Server(ip, first.port, secret, serve)
    return Server(ip, 0, secret, serve)
