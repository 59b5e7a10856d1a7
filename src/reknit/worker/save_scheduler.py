"""Decides when a run saves, and what a failed save means. Bad storage costs checkpoints, never training."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import msgspec

from reknit import units
from reknit.checkpoint.format.keys import Commit, Order
from reknit.checkpoint.format.manifest import Origin
from reknit.checkpoint.manager import CheckpointManager
from reknit.checkpoint.memory.restoring import FoundSnapshot
from reknit.checkpoint.save.messages import Saved
from reknit.cluster.group import ControlGroup, RoundType
from reknit.errors import ReknitError, StateError, StorageError, Unrecoverable
from reknit.events import types
from reknit.state.inventory import State
from reknit.threads import spawn
from reknit.worker.consensus import NOTHING, StepRequests
from reknit.worker.telemetry.sink import EventSink
from reknit.worker.telemetry.timer import StepTimer

_WARN_EVERY = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0

_ANY: RoundType[bool, bool] = RoundType(bool, bool)
_Copies = tuple[bool, int | None]
_COPIES: RoundType[_Copies, tuple[bool, bool]] = RoundType(_Copies, tuple[bool, bool])

log = logging.getLogger("reknit")


class Unsaved(StorageError, Unrecoverable):
    """The last save has failed for good. A restart would only train the same steps and fail again."""


class DurableCommit(NamedTuple):
    commit: Commit
    time: float


class _Provisional(NamedTuple):
    step: int
    save: Callable[[], Future[Saved]]


class SaveScheduler:
    def __init__(self, manager: CheckpointManager, state: State, sink: EventSink, timer: StepTimer) -> None:
        self.durable: DurableCommit | None = None
        """The last commit, or the one that was restored."""
        self.fatal: Exception | None = None
        """A failure that is not the storage's, for the training thread to raise."""
        self.met_at = 0.0
        """When all ranks had arrived for the last copy of the state."""
        self._manager = manager
        self._state = state
        self._sink = sink
        self._timer = timer
        self.turns = manager.group.subchannel("turns")
        self._pending: Future[None] | None = None
        self._last_asked = -1, NOTHING
        """The step and the requests of the last save that was begun."""
        self._resume_from: Order | None = None
        """The commit that a restart prefers to that save."""
        self._unsaved_since = time.monotonic()
        self._failure: StorageError | None = None
        self._next_warning = 0.0
        self._provisional: _Provisional | None = None
        self.copies_in_use = threading.Lock()
        """Guards the provisional save and the snapshots, which a preemption commits from another thread."""
        manager.store.warn = self._warn

    def save(
        self,
        step: int,
        requests: StepRequests,
        origin: Origin,
        *,
        only_if_changed: bool = False,
    ) -> None:
        """Copy the state, and save it in the background. All ranks call this with the same arguments."""
        with self._timer.doing("saving"), self._together(step):
            started = time.monotonic()
            if self._is_any_busy(step) and not requests.must_save:
                return
            self._provisional = None
            self.settle(fail_fast=True)
            if self._failure and self._last_asked[0] == step:  # Its metrics are still this step's.
                requests, only_if_changed = requests | self._last_asked[1], False
            future = self._manager.save(
                step,
                self._state,
                requests.metrics,
                stopped=requests.stop,
                origin=origin,
                only_if_changed=only_if_changed,
            )
            self._resume_from = origin.resume_from
            self._follow(step, requests, future, started)

    @property
    def unsaved_for(self) -> float:
        """The seconds of training that no checkpoint has."""
        return time.monotonic() - self._unsaved_since

    @property
    def in_flight(self) -> tuple[int, StepRequests]:
        """The step of the save that is in flight, and what it was asked for."""
        return self._last_asked if self._is_busy else (-1, NOTHING)

    def take_over(self, snapshot: FoundSnapshot, *, commits: bool) -> None:
        """Go on from a snapshot. With `commits` it is saved, in case the job is about to fail for good."""
        started, label = time.monotonic(), snapshot.label
        self._unsaved_since = started - label.unsaved_for
        self.durable = snapshot.durable and DurableCommit(*snapshot.durable)
        if commits and label.world_size == self.turns.size:
            with self._timer.doing("saving"):
                future = self._save_snapshot(snapshot, is_rescue=True)
            self._follow(label.step, NOTHING, future, started, is_rescue=True)

    def save_provisionally(self, step: int, origin: Origin) -> None:
        """Copy the state for `commit_last_copy`, unless a save is in flight. All ranks must call it."""
        with self._timer.doing("saving"), self._together(step):
            if not self._is_any_busy(step):
                self._provisional = None
                with suppress(StateError):  # A save that is needed will say so.
                    if save := self._manager.save_provisionally(step, self._state, origin):
                        self._provisional = _Provisional(step, save)

    def commit_last_copy(
        self, group: ControlGroup, find_snapshot: Callable[[ControlGroup], FoundSnapshot | None]
    ) -> None:
        """Commit the newest copy of the state that all ranks have. The training thread may be busy."""
        is_free = self.copies_in_use.acquire(blocking=False)
        try:
            own = self._provisional if is_free else None
            report = is_free and not self._is_busy, own and own.step
            are_idle, are_same = group.gather_broadcast(
                _COPIES, "find a copy to save", lambda: report, _compare_copies, self._manager.store.timeout
            )
            if not are_idle:
                return
            copy, snapshot = own if are_same else None, find_snapshot(group)
            if snapshot and not (copy and copy.step >= snapshot.label.step):
                copy = _Provisional(snapshot.label.step, functools.partial(self._save_snapshot, snapshot))
            if copy:
                self._sink.note(
                    f"The job is preempted, and this step has not ended. Saving step {copy.step}."
                )
                self._provisional = None
                self._follow(copy.step, NOTHING, copy.save(), time.monotonic())
        finally:
            if is_free:
                self.copies_in_use.release()

    def drop_provisional(self) -> None:
        with self.copies_in_use:
            self._provisional = None

    def settle(self, *, fail_fast: bool) -> None:
        """Wait for the save in flight. With `fail_fast`, it gives up on storage that is down."""
        if self._pending and not self._pending.done():
            manager = self._manager
            with (
                self._timer.using(manager.store, "saving"),
                manager.fail_fast() if fail_fast else nullcontext(),
            ):
                wait([self._pending])
        if self.fatal:
            raise self.fatal

    def has_committed(self) -> bool:
        """Wait for the save in flight, and return whether this attempt has a commit."""
        self.settle(fail_fast=True)
        return bool(self.durable and self.durable.commit.attempt == self._manager.saver.attempt)

    def resume_point_of(self, step: int) -> Order | None:
        """Wait for the save in flight, and return the commit of that step as its loop left it, if any."""
        self.settle(fail_fast=self._last_asked[0] != step)
        if self.durable and self.durable.commit.step == step:
            return self._resume_from or self.durable.commit.order
        return None

    def save_last(
        self, step: int, requests: StepRequests, origin: Origin, *, only_if_changed: bool = False
    ) -> None:
        """Commit this process's last save, trying for as long as it would take to train its steps again."""
        store, started, pause = self._manager.store, time.monotonic(), _FIRST_PAUSE
        patience = max(store.timeout, started - self._unsaved_since)
        while True:
            self.save(step, requests | StepRequests(save=True), origin, only_if_changed=only_if_changed)
            self.settle(fail_fast=False)
            if not self._failure:
                break
            if self.turns.gather_broadcast(
                _ANY,
                f"save step {step} again",
                lambda: time.monotonic() - started > patience,
                any,
                store.timeout,
            ):
                raise Unsaved(f"Step {step} could not be committed. {self._failure} {self._age()}")
            if pause == _FIRST_PAUSE and self.turns.is_chief:
                self._warn(
                    f"Step {step} is the last, and is not saved. {self._failure} "
                    f"Holding it in memory, and trying for up to {units.duration(patience)}."
                )
            with self._timer.phase("waiting for storage"):
                time.sleep(min(pause := min(2 * pause, _LONGEST_PAUSE), patience / 4))
        with self._timer.using(store, "saving"):
            self._manager.check_reused()

    @contextmanager
    def _together(self, step: int) -> Iterator[None]:
        """Lock the provisional save once all ranks are here. Until then, a preemption may yet need it."""
        self._is_any_busy(step)
        self.met_at = time.monotonic()
        with self.copies_in_use:
            yield

    @property
    def _is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def _save_snapshot(self, snapshot: FoundSnapshot, *, is_rescue: bool = False) -> Future[Saved]:
        notes = msgspec.structs.replace(snapshot.label.notes, is_rescue=is_rescue)
        return self._manager.saver.start(snapshot.label.step, snapshot.source.to_save, notes)

    def _is_any_busy(self, step: int) -> bool:
        is_busy, timeout = self._is_busy, self._manager.store.timeout
        return self.turns.gather_broadcast(_ANY, f"reach step {step}", lambda: is_busy, any, timeout)

    def _follow(
        self,
        step: int,
        requests: StepRequests,
        future: Future[Saved],
        started: float,
        *,
        is_rescue: bool = False,
    ) -> None:
        blocked, self._last_asked = time.monotonic() - started, (step, requests)
        self._pending = spawn(
            "following a save", lambda: self._see_through(step, future, started, blocked, is_rescue)
        )

    def _see_through(
        self, step: int, future: Future[Saved], started: float, blocked: float, is_rescue: bool
    ) -> None:
        try:
            saved = future.result()
        except StorageError as error:
            if self.turns.is_chief and (self._failure is None or time.monotonic() >= self._next_warning):
                self._warn(f"Step {step} was not saved. {error}")
            self._failure = error
        except Exception as error:  # noqa: BLE001
            self.fatal = error
        else:
            self._failure = None
            if not saved.is_new:
                return
            if self._next_warning:
                self._sink.note(f"Saving works again: step {step} is committed.")
            self.durable = DurableCommit(saved.commit, time.time())
            if not is_rescue:  # That one is not kept, and so must not put off the next periodic save.
                self._unsaved_since = started
            self._next_warning = 0.0
            if self.turns.is_chief:
                self._sink.send(types.Committed(step, saved.nbytes, time.monotonic() - started, blocked))

    def _warn(self, problem: str | ReknitError) -> None:
        self._next_warning = time.monotonic() + _WARN_EVERY
        log.warning("%s %s", problem, self._age() if self._pending else "")

    def _age(self) -> str:
        if self.durable is None:
            return "There is no durable checkpoint yet."
        age = units.duration(max(0, time.time() - self.durable.time))
        return f"The last durable checkpoint is step {self.durable.commit.step}, {age} old."


def _compare_copies(ranks: list[_Copies]) -> tuple[bool, bool]:
    """Return whether all ranks could save now, and whether their provisional saves are of one step."""
    return all(is_idle for is_idle, _ in ranks), len({step for _, step in ranks}) == 1
