"""Agrees with the other ranks on what to save or copy between two steps, and does it."""

import time
from collections.abc import Callable, Iterable

import msgspec

from reknit.checkpoint.format.keys import Order
from reknit.checkpoint.manager import CheckpointManager
from reknit.cluster.group import RoundType
from reknit.worker.consensus import NOTHING, StepConsensus, StepRequests
from reknit.worker.long_steps import ClockForecast, Deadlines
from reknit.worker.provisional_policy import ProvisionalPolicy
from reknit.worker.resume import ResumePoint
from reknit.worker.save_scheduler import SaveScheduler
from reknit.worker.snapshots import Conditions, Snapshots

_ANY: RoundType[bool, bool] = RoundType(bool, bool)
_PAUSE: RoundType[StepRequests, StepRequests] = RoundType(StepRequests, StepRequests)


class Boundaries:
    """All ranks make the same calls in the same order. Each returns the requests that it has served."""

    def __init__(
        self,
        manager: CheckpointManager,
        resumed: ResumePoint,
        saves: SaveScheduler,
        snapshots: Snapshots,
        consensus: StepConsensus,
        provisional: ProvisionalPolicy,
        every_steps: int | None,
    ) -> None:
        self._timeout = manager.store.timeout
        self._plans_copies = manager.group.is_chief
        self._resumed = resumed
        self._saves = saves
        self._snapshots = snapshots
        self._consensus = consensus
        self._provisional = provisional
        self._every_steps = every_steps
        self._held = NOTHING
        self._copy_after: set[int] = set()

    @property
    def unserved(self) -> StepRequests:
        return self._held | self._consensus.unserved()

    def after_step(
        self,
        step: int,
        *,
        is_last: bool,
        may_be_last: bool,
        hold: Callable[[], bool],
        postpone: Callable[[], object] | None,
    ) -> StepRequests:
        """Save if it is time, unless `hold` puts that off. `postpone` has `after_postponing` do it."""
        consensus, snapshots = self._consensus, self._snapshots
        if self._plans_copies:
            self._plan_copies(step, may_be_last=may_be_last, is_postponed=bool(postpone))
        if pace := snapshots.end_step():
            consensus.request(StepRequests(pace=pace))
        own_metrics = consensus.unsent_metrics
        requests = self._without_snapshots(step, consensus.at_step_boundary(step))
        if requests.save:  # A rank that was slow to get here may have asked too.
            requests = self._merged(step, StepRequests(metrics=own_metrics)) | requests
        if is_last:
            requests |= StepRequests(save=True)
        elif self._every_steps and step % self._every_steps == 0:
            requests |= StepRequests(periodic=True)
        if self._held is not NOTHING:
            requests, self._held = requests | self._held, NOTHING
        if requests is NOTHING and not snapshots.is_due:
            return NOTHING
        if postpone and not requests.stop:
            self._held = requests
            postpone()
            return NOTHING
        return self._serve_unless_held(step, requests, hold, is_last=is_last, may_be_last=may_be_last)

    def share_saves(self, step: int) -> None:
        """Have any rank's `save` served after this step, though the others have come to its end first."""
        if (agreed := self._merged(step, self._consensus.take_save())).save:
            self._held = agreed | self._held

    def after_postponing(self, step: int, *, can_go_on: bool, hold: Callable[[], bool]) -> StepRequests:
        if not (can_go_on or self._held.save):
            return NOTHING
        requests, self._held = self._held, NOTHING
        return self._serve_unless_held(step, requests, hold, is_last=False, may_be_last=not can_go_on)

    def between_steps(
        self, step: int, own: StepRequests, *, may_be_last: bool = False, resume_from: Order | None = None
    ) -> StepRequests:
        """Serve all that any rank has asked for."""
        self._provisional.end_pause(time.monotonic())
        return self._serve(step, self._pause(step, own), may_be_last=may_be_last, resume_from=resume_from)

    def before_long_work(self, step: int, own: StepRequests, *, hold: Callable[[], bool]) -> StepRequests:
        """Serve a preemption or copy the state, unless a rank must `hold`. Saves wait for the work's end."""
        is_due = self._plans_copies and self._provisional.begin_pause(time.monotonic())
        self._held = agreed = self._pause(step, own | StepRequests(provisional=is_due))
        is_wanted = agreed.preempt or agreed.provisional or self._snapshots.is_due
        if not is_wanted or self.is_any(f"save step {step}", hold):
            return NOTHING
        if agreed.preempt:
            return self._serve(step, agreed)
        self._held = msgspec.structs.replace(agreed, provisional=False) or NOTHING
        self._snapshots.is_urgent |= agreed.provisional
        return self._serve(step, StepRequests(provisional=agreed.provisional))

    def expect_long_steps(
        self, step: int, intervals: Callable[[], Iterable[int]], deadlines: Deadlines
    ) -> None:
        if self._plans_copies:
            self._provisional.forecast.state(intervals(), step)
            self._provisional.clocks = ClockForecast(deadlines)

    def is_any(self, activity: str, own: Callable[[], bool]) -> bool:
        return self._saves.turns.gather_broadcast(_ANY, activity, own, any, self._timeout)

    def drain(self) -> float:
        """Wait for the steps that are scheduled, while the watchdog can see it. Return the seconds lost."""
        return sum(pending.drain() for pending in self._resumed.pending_steps)

    def _serve_unless_held(
        self, step: int, requests: StepRequests, hold: Callable[[], bool], *, is_last: bool, may_be_last: bool
    ) -> StepRequests:
        is_held = hold()
        if requests:  # A rank that saved alone would wait for one that has gone on to the next step.
            is_held = self.is_any(f"reach step {step}", lambda: is_held)
        if is_held and not (is_last and requests.stop):
            self._snapshots.put_off()
            self._held = requests
            return NOTHING
        return self._serve(step, requests, may_be_last=may_be_last)

    def _is_owed(self, requests: StepRequests) -> bool:
        """Return whether they ask for a save that a restart from a later step would not ask for again."""
        return requests.must_save or (requests.periodic and bool(self._every_steps))

    def _plan_copies(self, step: int, *, may_be_last: bool, is_postponed: bool) -> None:
        policy, now = self._provisional, time.monotonic()
        if not self._held.provisional and policy.is_due(now):
            self._consensus.request(StepRequests(provisional=True))
        if steps := policy.end_step(step, now, self._snapshots.seconds_each):
            if may_be_last:  # The long work may follow `advance`, and a resume from there would skip it.
                earlier = [each - 1 if each > step + 1 else each for each in steps]
                steps = earlier + steps if is_postponed else earlier
            self._consensus.request(StepRequests(copy_after=frozenset(steps)))

    def _pause(self, step: int, own: StepRequests) -> StepRequests:
        """Return all that any rank has asked for and that has not been served."""
        own |= (
            self._held | self._consensus.take_unsent() | StepRequests(snapshot=self._snapshots.is_overdue())
        )
        self._held = NOTHING
        return self._without_snapshots(None, self._merged(step, own))

    def _merged(self, step: int, own: StepRequests) -> StepRequests:
        return self._saves.turns.gather_broadcast(
            _PAUSE, f"pause after step {step}", lambda: own, StepRequests.merged, self._timeout
        )

    def _without_snapshots(self, step: int | None, agreed: StepRequests) -> StepRequests:
        """Pass on what the ranks have agreed about snapshots, and return the rest."""
        self._copy_after |= agreed.copy_after
        if step is not None and step in self._copy_after:
            self._copy_after = {each for each in self._copy_after if each > step}
            self._snapshots.is_urgent = True
            agreed |= StepRequests(snapshot=True) if self._snapshots.is_on else StepRequests(provisional=True)
        self._snapshots.note_boundary(step, agreed.pace, is_asked=agreed.snapshot)
        if agreed is NOTHING or not agreed:
            return NOTHING
        return msgspec.structs.replace(agreed, snapshot=False, pace=None, copy_after=frozenset())

    def _serve(
        self,
        step: int,
        requests: StepRequests,
        *,
        may_be_last: bool = False,
        resume_from: Order | None = None,
    ) -> StepRequests:
        saves, snapshots, origin = self._saves, self._snapshots, self._resumed.origin
        if resume_from:
            origin = msgspec.structs.replace(origin, resume_from=resume_from)
        idle = self.drain() if requests or snapshots.is_due else 0.0
        arrived = time.monotonic()
        if requests.preempt:
            saves.save_last(step, requests, origin)
            return requests
        if requests.periodic or requests.must_save:
            saves.save(step, requests, origin)
        elif requests.provisional and not snapshots.is_on:  # Or a snapshot is that copy.
            saves.save_provisionally(step, origin)
        if requests and not snapshots.is_on:
            self._provisional.note_copy(saves.met_at - idle, time.monotonic())
        elif (
            snapshots.is_on
            and (snapshots.is_due or requests.provisional)
            and not (requests.stop or resume_from)
        ):
            began = time.monotonic()
            saving, asked = saves.in_flight
            awaits_save = self._is_owed(asked)
            # One that awaits a save is of no use before its commit, and overwrites one that is.
            is_wanted = not awaits_save or (snapshots.is_urgent and saving < step)
            snapshots.take(
                step,
                is_wanted=is_wanted and not self._is_owed(self.unserved),
                conditions=Conditions(may_be_last, awaits_save),
                compares=requests.provisional,
                idle=idle,
            )
            if requests.provisional:
                self._provisional.note_copy(began - idle, time.monotonic())
        self._provisional.leave_out(time.monotonic() - arrived)
        return requests
