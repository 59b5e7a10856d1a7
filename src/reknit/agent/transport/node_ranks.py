"""Decides which host gets which place in a job whose command line names only the first host."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from reknit import units
from reknit.cluster.nodes import MeetingPoint, NodeList, is_placeholder, placeholder
from reknit.net.addresses import loopback_ip
from reknit.net.tasks import Task

_GONE_AFTER = 5.0  # A host that waits asks several times a second.
_RESERVED_FOR = 10.0  # An agent has this long to start and join, before its place may go to another.


class NodeRankRequest(msgspec.Struct, tag=True):
    process: str
    """Tells apart two hosts that give the same address."""
    host: str
    port: int
    rank: int | None
    terms: dict[str, str]
    running_job: tuple[Task, ...] = ()
    """The hosts of the job that it has been waiting on as a spare."""

    def at(self, position: int) -> Task:
        return Task("host", position, self.host, self.port)


class NodeRankGrant(msgspec.Struct, tag=True):
    hosts: tuple[Task, ...]
    index: int
    relocated: list[Task] = []
    """The hosts that are elsewhere than `hosts` says."""
    first: Task | None = None
    """Where the first host is, unless it is the one that answers."""


class NodeRankRefusal(msgspec.Struct, tag=True):
    reason: str
    """As it follows the first host's name."""
    running_job: tuple[Task, ...] = ()
    leader: Task | None = None
    """Where to ask instead."""


def disagreement(point: MeetingPoint, theirs: dict[str, str]) -> NodeRankRefusal | None:
    """Return the answer to a host that was started for another job, or None."""
    differences = [
        f"{name} is {value} there and {theirs.get(name, 'absent')} here"
        for name, value in point.terms.items()
        if theirs.get(name) != value
    ]
    return NodeRankRefusal(f"different settings: {'; '.join(differences)}") if differences else None


class _Participant(NamedTuple):
    request: NodeRankRequest
    heard_at: float


class WaitList:
    """The hosts that have come to the first one, before there are enough of them."""

    def __init__(self, point: MeetingPoint, least: int | None = None) -> None:
        self._point = point
        self._least = least or point.size
        self._enough_since = math.inf
        self._participants: OrderedDict[str, _Participant] = OrderedDict()
        """In the order in which they last asked."""
        self._answer: NodeRankRefusal | None = None

    def admit(self, request: NodeRankRequest, now: float) -> NodeRankRefusal:
        """Note that a host waits, and return what for. The first host's agent hands out the places."""
        if refusal := disagreement(self._point, request.terms):
            return refusal
        self._forget_silent(now)
        # All hosts ask several times a second, so a repeated request must not cost a pass over the others.
        if (known := self._participants.pop(request.process, None)) is None or known.request != request:
            self._answer = None
            if refusal := self._conflict(request):
                return refusal
        if len(self._participants) + 1 < self._point.size:
            self._participants[request.process] = _Participant(request, now)
        if not self._answer:
            absent = units.bullets(list(self.absent(now)), most=8).replace("\n", "\n  ")
            self._answer = NodeRankRefusal(f"it waits for:{absent}" if absent.strip() else "it is starting")
        return self._answer

    def _conflict(self, request: NodeRankRequest) -> NodeRankRefusal | None:
        for other, _ in self._participants.values():
            if other.host == request.host and other.port == request.port:
                return NodeRankRefusal(
                    f"another host has the address {other.at(0).address}: check --local-addr"
                )
            if other.rank is not None and other.rank == request.rank:
                return NodeRankRefusal(
                    f"{other.host} has --node-rank {other.rank} too: give each host its own"
                )
        return None

    def absent(self, now: float) -> dict[str, str]:
        """Return the hosts that have not come, by rank if those that have come have ranks."""
        point, present = self._point, self._present(now)
        if not (missing := point.size - 1 - len(present)):
            return {}
        ranks = {each.rank for each in present}
        reason = f"not heard from at {point.first.address}"
        if loopback_ip(point.first.host):
            reason += ", which only this machine can reach"
        if None not in ranks and (ranks or point.rank is not None):
            return {f"the host with --node-rank {n}": reason for n in range(1, point.size) if n not in ranks}
        here = ", ".join([point.first.host, *sorted(each.host for each in present)][:16])
        return {f"{missing} more of the {point.size} hosts": f"{reason}. Here so far: {here}"}

    def hosts(self, now: float) -> tuple[Task, ...] | None:
        """Return the hosts in their order, once all are there, or enough have been for a while."""
        point, present = self._point, self._present(now)
        self._enough_since = min(self._enough_since, now) if len(present) + 1 >= self._least else math.inf
        if len(present) + 1 < point.size and now < self._enough_since + point.last_call:
            return None
        ranked = {each.rank: each for each in present}
        # By address and not by arrival, so that the same hosts get the same ranks in the next launch.
        unranked = iter(sorted((each for each in present if each.rank is None), key=lambda each: each.at(0)))
        participants = {n: ranked.get(n) or next(unranked, None) for n in range(1, point.size)}
        return (
            point.first,
            *(each.at(n) if each else placeholder(n, point.first.port) for n, each in participants.items()),
        )

    def _present(self, now: float) -> list[NodeRankRequest]:
        self._forget_silent(now)
        return [each.request for each in self._participants.values()]

    def _forget_silent(self, now: float) -> None:
        while self._participants and now - next(iter(self._participants.values())).heard_at >= _GONE_AFTER:
            self._participants.popitem(last=False)
            self._answer = None


class NodeTable:
    """Where each host of a running job is. A replacement keeps the lost host's id, at its own address."""

    def __init__(self, nodes: NodeList, now: float) -> None:
        self._hosts, self._own = nodes.hosts, nodes.index
        self._known = nodes.relocated
        if (
            nodes.meeting
        ):  # The first host may call itself by a name that means nothing here, such as 0.0.0.0.
            self._known[nodes.ids[0]] = nodes.meeting.first
        if nodes.own_address:
            self.move(nodes.own_address)
        self._connections = [0] * nodes.size
        self._reserved_until = [
            -math.inf if is_placeholder(each) else now + _RESERVED_FOR for each in nodes.hosts
        ]

    def address(self, index: int) -> Task:
        return self._known.get(self._hosts[index].address, self._hosts[index])

    def learn(self, address: Task) -> None:
        """Take an agent's word for where it is, unless its place has been given out since this one began."""
        self._known.setdefault(self._hosts[address.position].address, address)

    def move(self, address: Task) -> bool:
        """Take a newer word for where an agent is, and return whether it is news."""
        is_news = self.address(address.position) != address
        self._known[self._hosts[address.position].address] = address
        return is_news

    def connect(self, index: int) -> None:
        self._connections[index] += 1
        self._reserved_until[index] = -math.inf

    def disconnect(self, index: int) -> None:
        self._connections[index] -= 1

    def own_place(self, request: NodeRankRequest) -> int | None:
        """Return the place that has the host's address already."""
        return next((n for n in self._wanted(request) if self.address(n) == request.at(n)), None)

    def vacancies(self, request: NodeRankRequest, now: float) -> Iterator[int]:
        """Yield the places that the host may take, unless an agent still answers there."""
        return (
            n
            for n in self._wanted(request)
            if n != self._own and not self._connections[n] and self._reserved_until[n] <= now
        )

    def give(self, index: int, request: NodeRankRequest, now: float) -> NodeRankGrant:
        self.move(request.at(index))
        self._reserved_until[index] = now + _RESERVED_FOR
        relocated = [each for each in self._known.values() if each.position]
        return NodeRankGrant(self._hosts, index, relocated, self.address(0) if self._own else None)

    def _wanted(self, request: NodeRankRequest) -> list[int]:
        return [n for n in range(1, len(self._hosts)) if request.rank in (None, n)]
