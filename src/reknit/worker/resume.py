"""Begins a run from its own newest checkpoint, from another run's, or afresh."""

import logging
import os
from collections import Counter
from typing import Any, NamedTuple

from reknit import units
from reknit.checkpoint.format.manifest import Origin
from reknit.checkpoint.manager import CheckpointManager
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.repository import Step
from reknit.checkpoint.repository.retention import Summary, diverged
from reknit.checkpoint.restore.selection import Selection
from reknit.checkpoint.save.items import collect
from reknit.cluster.group import LEFT_TO_THE_WATCHDOG, RoundType
from reknit.errors import CheckpointError, ConfigError, StateError
from reknit.events import types
from reknit.ipc.context import LastFailure, WorkerContext
from reknit.ipc.messages import OtherSeed, RunsLeft, send_report
from reknit.state.inputs import ResumableInput
from reknit.state.inventory import Inventory, PendingSteps, State
from reknit.storage import Location, open_store
from reknit.worker import later_runs, model_attributes
from reknit.worker.bootstrap.seeding import has_used_seed
from reknit.worker.directory import disks_of_all_hosts
from reknit.worker.loops.checks import check_loaders
from reknit.worker.loops.resizing import check_resizable
from reknit.worker.snapshot_memory import SnapshotMemory
from reknit.worker.telemetry.sink import EventSink
from reknit.worker.telemetry.timer import StepTimer

_Settings = dict[str, dict[str, str]]
_Beginning = tuple[Origin, bool, int]
_COMPARE: RoundType[_Settings, _Beginning] = RoundType(_Settings, _Beginning)

_runs_left: Counter[str] = Counter()
"""How many runs this process has left without an error, by directory. One that failed is tried again."""

log = logging.getLogger("reknit")


class WarmStart(NamedTuple):
    location: Location
    step: Step
    selection: Selection


class ResumePoint(NamedTuple):
    summary: Summary | None
    pending_steps: list[PendingSteps]
    inputs: list[ResumableInput]
    objects: dict[str, Any]
    origin: Origin
    has_ended: bool
    """Whether an earlier process of this job has been through this run, and left it without an error."""
    first_step: int = 0
    """Where a stage that has no commit yet begins: at the last step of the one before."""
    is_stage: bool = False
    """Whether it is a trainer's call of `fit` or `train`, and not a loop of the script's own."""

    @property
    def step(self) -> int:
        return self.summary.commit.step if self.summary else self.first_step

    @property
    def is_over(self) -> bool:
        """Whether the run must take no further step."""
        return bool(self.summary and self.summary.notes.stopped) or self.is_repeat

    @property
    def is_repeat(self) -> bool:
        """Whether the state is one that this run has already ended with, so that nothing may change it."""
        if not (self.summary and (then := self.summary.notes.origin)):
            return False
        is_same_job = bool(self.origin.job) and then.job == self.origin.job
        has_left = (then.run, then.has_left) > (self.origin.run, False)
        return self.has_ended or (has_left and (is_same_job or self.summary.notes.stopped))


def note_run_left(manager: CheckpointManager, worker: WorkerContext | None) -> None:
    _runs_left[location := manager.store.location] += 1
    if worker and manager.group.is_chief:
        send_report(RunsLeft(worker.key_of(location), _runs_left[location]))


def resume(
    manager: CheckpointManager,
    state: State,
    selection: Selection,
    warm_start: WarmStart | None,
    sink: EventSink,
    timer: StepTimer,
    worker: WorkerContext | None,
    memory: SnapshotMemory,
) -> ResumePoint:
    """Check the state, claim the directory, and restore."""
    later_runs.end_earlier_run(manager.store.location)
    inventory = manager.inventory_of(state)
    if not _runs_left[manager.store.location]:  # A later run goes on with the iterators of the one before.
        check_loaders(inventory.objects)
    if worker and worker.full_world_size:
        check_resizable(inventory)
    collect(inventory)  # What cannot be saved is refused now, not at the first save.
    if inventory.copies:
        raise StateError(
            f"{inventory.copies[0]!r} is the result of `state_dict()`, which does not change as training "
            "goes on. Put the object itself in the state."
        )
    manager.remember_plain_values(inventory)
    model_attributes.note_untrained(inventory.objects, is_whole=False)
    pending_steps, inputs = list(inventory.pending_steps.values()), list(inventory.inputs.values())
    settings = {name: each.settings() for name, each in inventory.inputs.items()}
    for each in inputs:
        each.watch(timer.beat)
    objects = inventory.objects
    del inventory

    def begin(reports: list[_Settings]) -> _Beginning:
        _check_alike(reports)
        number = _runs_left[location := manager.store.location]
        ended = worker.history.runs_left.get(worker.key_of(location), 0) if worker else 0
        origin, newest = Origin(manager.context.job.name, number), manager.repository.newest()
        if not newest:
            return origin, number < ended, 0
        then = newest.notes.origin
        if origin.job and not worker:
            ended = then.run + then.has_left if then and then.job == origin.job else 0
        if manager.stage is None:
            if (
                number >= ended
                and then
                and then.has_left
                and later_runs.is_followed(manager.store, newest.commit)
            ):
                ended = max(ended, then.run + 1)
            return origin, number < ended, 0
        return origin, number < ended or newest.notes.stage > manager.stage, newest.commit.step

    with manager.store.observed(timer.beat):  # Before the claim, which would write to a bare mount point.
        manager.await_known_commit()
        if worker and manager.group.is_chief and not (worker.restarts or _runs_left.total()):
            _check_seed(manager, worker)
    # Before restoring, so that an older job can commit nothing that this one would miss.
    manager.claim(wait_for_ranks=LEFT_TO_THE_WATCHDOG if worker else 0)
    origin, has_ended, first_step = manager.group.gather_broadcast(
        _COMPARE, "compare its input", lambda: settings, begin, manager.store.timeout
    )
    is_stage = manager.stage is not None
    with timer.using(manager.store, "restoring"):
        if not has_ended and (snapshot := memory.resume(origin)):
            summary = Summary.of(snapshot.source.manifest)
            return ResumePoint(summary, pending_steps, inputs, objects, origin, has_ended, 0, is_stage)
        if restored := manager.restore(
            lambda: manager.inventory_of(state), "latest", selection, run=origin.run
        ):
            summary = restored.summary
            if manager.group.is_chief:
                _warn_if_diverged(manager, summary)
            return ResumePoint(summary, pending_steps, inputs, objects, origin, has_ended, 0, is_stage)
        memory.check_untouched()
        if warm_start:
            _start_from(warm_start, manager, state, sink, timer)
    return ResumePoint(None, pending_steps, inputs, objects, origin, has_ended, first_step, is_stage)


def report_resumed(
    resumed: ResumePoint, memory: SnapshotMemory, failure: LastFailure | None, seconds: float, sink: EventSink
) -> None:
    """Say where the run goes on from, and after a failure what that has cost."""
    summary, snapshot = resumed.summary, memory.restored
    event = types.Resumed(summary and summary.commit.step, seconds, bool(snapshot))
    event.is_rescue = bool(snapshot and snapshot.is_rescue)
    if snapshot and snapshot.durable:
        event.checkpoint_step = snapshot.durable[0].step
    if failure and not resumed.is_repeat and not resumed.has_ended:
        event.steps_lost = max(0, failure.step - resumed.step)
        event.why = memory.why_no_later_step if event.steps_lost else ""
    if summary and summary.notes.stopped:
        sink.note(f"Resumed from step {summary.commit.step}, where the run was stopped.")
    elif summary or event.steps_lost:
        sink.note(str(event))
    sink.send(event)


def _check_seed(manager: CheckpointManager, worker: WorkerContext) -> None:
    """Have the job start again if its agents did not know the run's seed, as without `--dir`."""
    if has_used_seed():
        seed = fencing.stored_seed(manager.store)
        if seed not in ("", worker.history.seed):
            send_report(OtherSeed(seed))
            os._exit(1)


def _warn_if_diverged(manager: CheckpointManager, summary: Summary) -> None:
    flaw = "NaN" if summary.has_nan else None
    if summary.non_finite and not flaw:
        repository = manager.repository
        earlier = repository.summaries([commit for commit in repository.commits() if commit < summary.commit])
        flaw = "infinity" if diverged(summary, earlier) else None
    if flaw:
        log.warning(
            "Step %d has %s in its tensors. `reknit checkpoints list` shows one without.",
            *(summary.commit.step, flaw),
        )


def _check_alike(reports: list[_Settings]) -> None:
    seen: dict[tuple[str, str], dict[str, list[int]]] = {}
    for rank, report in enumerate(reports):
        for name, settings in report.items():
            for setting, value in settings.items():
                seen.setdefault((name, setting), {}).setdefault(value, []).append(rank)
    for (name, setting), values in seen.items():
        if len(values) > 1:
            sides = "; ".join(f"{value} on {units.ranks(ranks)}" for value, ranks in list(values.items())[:4])
            raise ConfigError(
                f"The ranks differ in the {setting} of {name!r}: {sides}. They divide one sequence, so they "
                "would repeat some records and miss others. Give every rank the same files, in the same "
                "order, and the same options. For a rank's own data, pass solo=True."
            )


def _start_from(
    warm_start: WarmStart, manager: CheckpointManager, state: State, sink: EventSink, timer: StepTimer
) -> None:
    store = open_store(warm_start.location, timeout=manager.store.timeout)

    def inventory() -> Inventory:
        """Leave out the global generators, since a new run has a seed of its own."""
        return model_attributes.for_restoring(Inventory(state), warm_start.selection, is_for_a_run=True)

    with store.observed(timer.beat), disks_of_all_hosts(store, manager) as joined:
        restored = manager.restore(inventory, warm_start.step, warm_start.selection, other=joined or store)
    if restored is None:
        raise CheckpointError(
            f"init_from is {store.location}, which has no checkpoint. "
            "Correct it, or bring other formats in with `reknit checkpoints import`."
        )
    sink.note(f"Starting from {store.location}. {restored.report}")
