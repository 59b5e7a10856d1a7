"""Turns one rank's request into one step at which all ranks act.

Ranks may be steps apart, and blocked in collectives, so their background threads vote. Each names the
next step boundary that it can still stop at, and waits there for the result. The highest wins.
A step on which nobody has a request costs no message.
"""

import functools
import math
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import msgspec

from reknit.cluster.group import ControlGroup, RoundType
from reknit.cluster.kvstore import IDLE_WAIT
from reknit.errors import PeerError
from reknit.threads import spawn
from reknit.worker.snapshot_pace import SnapshotPace


class StepRequests(msgspec.Struct, frozen=True):
    periodic: bool = False
    save: bool = False
    stop: bool = False
    preempt: bool = False
    metrics: dict[str, float] = {}
    provisional: bool = False
    """Copy the state to memory, and save the copy only if it comes to `overdue`."""
    overdue: bool = False
    """A preemption has waited too long for the end of a step. This one is served at once."""
    snapshot: bool = False
    pace: SnapshotPace | None = None
    """How to take snapshots from now on."""
    copy_after: frozenset[int] = frozenset()
    """Later steps after which to copy the state, since a long one may follow."""

    @staticmethod
    def merged(several: Iterable["StepRequests"]) -> "StepRequests":
        """Merge requests. The first to give a metric decides its value."""
        return functools.reduce(operator.or_, several)

    def __or__(self, other: "StepRequests") -> "StepRequests":
        return StepRequests(
            self.periodic or other.periodic,
            self.save or other.save,
            self.stop or other.stop,
            self.preempt or other.preempt,
            other.metrics | self.metrics,
            self.provisional or other.provisional,
            self.overdue or other.overdue,
            self.snapshot or other.snapshot,
            min(filter(None, (self.pace, other.pace)), default=None),
            self.copy_after | other.copy_after,
        )

    def __bool__(self) -> bool:
        """Return whether they ask for a save of any kind."""
        return self.provisional or self.periodic or self.must_save

    @property
    def must_save(self) -> bool:
        return self.save or self.stop or self.preempt


NOTHING = StepRequests()

_VOTE: RoundType[tuple[int, StepRequests], tuple[int, StepRequests]] = RoundType(
    tuple[int, StepRequests], tuple[int, StepRequests]
)


class StepConsensus:
    def __init__(self, group: ControlGroup, step: int, save_times: Iterator[float], timeout: float) -> None:
        """`save_times` gives the seconds until each periodic save, from the one before."""
        self.on_overdue: Callable[[ControlGroup], object] = lambda group: None
        """All ranks call it after the same vote, with a group for rounds of its own."""
        self._group = group
        self._is_overdue = False
        self._save_times = save_times if group.is_chief else iter(())
        self._timeout = timeout
        self._changed = threading.Condition()
        self._next_boundary = step + 1
        self._requests = NOTHING
        self._cast = NOTHING
        self._in_vote = NOTHING
        self._promised: int | None = None
        self._decided: dict[int, StepRequests] = {}
        self._error: Exception | None = None
        self._is_closed = False
        spawn("agreeing on steps", self._serve)

    def request(self, requests: StepRequests) -> None:
        with self._changed:
            self._requests = requests | self._requests

    def report_overdue(self) -> None:
        """Have all ranks call `on_overdue` now. Any thread may ask."""
        self._is_overdue = True
        self._group.kvstore.set({self._wakeup_key(0): b""})

    def at_step_boundary(self, step: int) -> StepRequests:
        """Return what all ranks do after this step. Wait only if a vote may choose this boundary.

        If they save, the caller must add the `unsent_metrics` that each had before this call.
        """
        if self._requests is not NOTHING:
            with self._changed:
                self._await_votes(step)
                if self._decided.get(step, NOTHING).save:  # A further vote would save the next step too.
                    self.take_save()
                self._cast, self._requests = self._requests, NOTHING
            self._group.kvstore.set({self._wakeup_key(0): b""})
        with self._changed:
            self._await_votes(step)
            if self._error:
                raise self._error
            self._next_boundary = step + 1
            return self._decided.pop(step, NOTHING)

    @property
    def unsent_metrics(self) -> dict[str, float]:
        return self._requests.metrics

    def take_save(self) -> StepRequests:
        """Return the request to save that no vote has seen yet, for a caller that serves it itself."""
        with self._changed:
            if not (own := self._requests).save:
                return NOTHING
            rest = msgspec.structs.replace(own, save=False, metrics={})
            self._requests = NOTHING if rest == NOTHING else rest
        return StepRequests(save=True, metrics=own.metrics)

    def take_unsent(self) -> StepRequests:
        """Return the requests that no vote has seen yet, for a caller that serves them itself."""
        with self._changed:
            requests, self._requests = self._requests, NOTHING
        return requests

    def unserved(self) -> StepRequests:
        """Return the requests that came too late for a step boundary."""
        with self._changed:
            found = self._requests, self._cast, self._in_vote, *self._decided.values()
        return StepRequests.merged([NOTHING, *(each for each in found if each is not NOTHING)])

    def close(self) -> None:
        self._is_closed = True
        with suppress(PeerError):
            self._group.kvstore.set({self._wakeup_key(self._group.rank): b""})

    def _await_votes(self, step: int) -> None:
        while not self._error and (self._cast is not NOTHING or self._promised == step):
            if not self._changed.wait(3 * self._timeout):
                raise PeerError(f"Rank 0 did not answer at step {step}. Has it left the run?")

    def _serve(self) -> None:
        group = self._group
        due = time.monotonic() + next(self._save_times, math.inf)
        try:
            while True:
                patience = min(max(0, due - time.monotonic()), IDLE_WAIT)
                is_woken = group.kvstore.pop([self._wakeup_key(group.rank)], patience)
                if self._is_closed:
                    return
                if is_due := time.monotonic() >= due:
                    due = time.monotonic() + max(next(self._save_times, math.inf), 0.01)
                if is_woken or is_due:
                    self._hold_vote(StepRequests(periodic=is_due))
        except Exception as error:  # noqa: BLE001  The training thread raises it.
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _hold_vote(self, timed: StepRequests) -> None:
        group = self._group
        if group.is_chief:
            group.kvstore.set({self._wakeup_key(rank): b"" for rank in range(1, group.size)})
        with self._changed:
            self._promised, self._in_vote, self._cast = self._next_boundary, self._cast, NOTHING
            overdue, self._is_overdue = StepRequests(overdue=self._is_overdue), False
            vote = self._promised, self._in_vote | timed | overdue
        step, requests = group.gather_broadcast(_VOTE, "agree on a step", lambda: vote, _count, self._timeout)
        with self._changed:
            self._decided[step] = self._decided.get(step, NOTHING) | requests
            self._promised, self._in_vote = None, NOTHING
            self._changed.notify_all()
        if requests.overdue:
            self.on_overdue(group)

    def _wakeup_key(self, rank: int) -> str:
        return f"{self._group.channel}/wakeup/{rank}"


def _count(votes: list[tuple[int, StepRequests]]) -> tuple[int, StepRequests]:
    return max(step for step, _ in votes), StepRequests.merged(requests for _, requests in votes)
