"""What a controller takes in, and what it asks the loop around it to do."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from reknit.agent.controller.reports import Report
from reknit.agent.protocol import Command, LeaderLoss, LocalEvent
from reknit.cluster.nodes import NodeId
from reknit.cluster.ranks import RankAssignment
from reknit.events.types import Event


class Timer(enum.Enum):
    BEGIN = enum.auto()
    """The first input of a controller."""
    RETRY = enum.auto()
    DEADLINE = enum.auto()
    FIRST_CAUSE = enum.auto()
    STACKS = enum.auto()


Input = Event | Command | LocalEvent | Timer


class Send(NamedTuple):
    node: NodeId
    message: Command | Event


class SetTimer(NamedTuple):
    """Replaces the timer's earlier setting."""

    timer: Timer
    at: float | None
    """None cancels it."""


class Disconnect(NamedTuple):
    node: NodeId


class Exit(NamedTuple):
    status: int


class Lead(NamedTuple):
    """A follower's last effect, which `HostController` carries out."""

    loss: LeaderLoss | None
    was_preempted: bool
    """The last leader was."""


class Follow(NamedTuple):
    """Likewise, of a leader that has found a better one."""

    leader: NodeId


Effect = Send | SetTimer | Disconnect | Exit | Lead | Follow | Report | Event
"""A report or an event is for the screen and the log."""


class Outbox:
    """Collects the effects of one step, for all parts of a controller."""

    def __init__(self, own: NodeId) -> None:
        self.own = own
        self.present = {own: None}
        """The hosts that are connected, in the order of their arrival."""
        self.now = 0.0
        self._effects: list[Effect] = []

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def send(self, command: Command, nodes: Iterable[NodeId] | None = None) -> None:
        """Send a command to those of these hosts that are connected, or to all."""
        wanted = reversed(self.present) if nodes is None else nodes  # This host is slowest to send to.
        self._effects += [Send(node, command) for node in wanted if node in self.present]

    def send_for(
        self, assignment: RankAssignment, ranks: Iterable[int], command: Callable[[list[int]], Command]
    ) -> None:
        """Send each host a command about its own share of these ranks."""
        by_node: defaultdict[NodeId, list[int]] = defaultdict(list)
        for rank in sorted(ranks):
            by_node[assignment.node_of(rank)].append(rank)
        for node, own in by_node.items():
            self.send(command(own), [node])

    def set_timer(self, timer: Timer, seconds: float) -> None:
        self.emit(SetTimer(timer, self.now + seconds))

    def cancel_timers(self) -> None:
        self._effects += [SetTimer(timer, None) for timer in Timer]

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
