"""Restores a session's state, and puts together the parts that it then runs on."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple, get_args

from reknit.arguments import one_of, parse_interval
from reknit.checkpoint.memory.restoring import FoundSnapshot
from reknit.checkpoint.restore.selection import Selection
from reknit.cluster.group import ControlGroup
from reknit.errors import ConfigError
from reknit.events import types
from reknit.ipc.context import WorkerContext
from reknit.state.inventory import RunPart, State
from reknit.worker import model_attributes
from reknit.worker.boundaries import Boundaries
from reknit.worker.collective_timeouts import lifting_collective_timeouts
from reknit.worker.consensus import StepConsensus
from reknit.worker.directory import open_manager
from reknit.worker.options import Hyperparameters, Options
from reknit.worker.provisional_policy import ProvisionalPolicy
from reknit.worker.resume import ResumePoint, WarmStart, report_resumed, resume
from reknit.worker.save_scheduler import DurableCommit, SaveScheduler
from reknit.worker.snapshot_memory import SnapshotMemory
from reknit.worker.snapshots import Snapshots
from reknit.worker.telemetry.metrics import MetricsReporter
from reknit.worker.telemetry.sink import EventSink
from reknit.worker.telemetry.timer import StepTimer
from reknit.worker.undo import Undo

if TYPE_CHECKING:
    from reknit.worker.torch_parts import TorchParts

_USUAL_GRACE = 30.0  # Of torchrun, Slurm and Kubernetes.


class Parts(NamedTuple):
    """What exists only between a session's `start` and its `close`."""

    sink: EventSink
    timer: StepTimer
    saves: SaveScheduler
    consensus: StepConsensus
    metrics: MetricsReporter
    resumed: ResumePoint
    memory: SnapshotMemory
    snapshots: Snapshots
    boundaries: Boundaries
    undo: Undo
    torch: "TorchParts | None"


class Starter:
    def __init__(self, state: State, options: Options, worker: WorkerContext | None) -> None:
        """Check the options, and open the directory."""
        directory = worker.directory if worker and options.directory is None else options.directory
        if directory is None:
            raise ConfigError(
                "Run has no directory. Start with `reknit run --dir DIR`, or pass directory=DIR."
            )
        init_from, every = options.init_from, options.save_every
        selection = Selection(
            options.only, options.skip, options.rename, options.broadcast, always=model_attributes.ATTRIBUTES
        )
        if init_from is None and not (selection.is_everything and options.init_step == "latest"):
            raise ConfigError(
                "`init_step`, `only`, `skip` and `rename` choose from `init_from`, which is not given."
            )
        self.run_parts: dict[str, RunPart] = {model_attributes.PART: model_attributes.InheritedAttributes()}
        self._hyperparameters = one_of(options.hyperparameters, get_args(Hyperparameters), "hyperparameters")
        self._state = state
        self._worker = worker
        self._every_steps, self._every_seconds = (
            (None, None) if every is None else parse_interval(every, "save_every")
        )
        self.manager = open_manager(
            directory, options.keep, options.timeout, worker, run_parts=self.run_parts
        )
        self.manager.add_to_saves = model_attributes.add_for_saving
        self._warm_start = None if init_from is None else WarmStart(init_from, options.init_step, selection)
        self._selection = Selection(broadcast=options.broadcast)

    @property
    def grace(self) -> float:
        return self._worker.grace if self._worker else _USUAL_GRACE

    def start(
        self,
        cleanup: ExitStack,
        first_step: int,
        report_end: Callable[[EventSink, SaveScheduler, BaseException | None], None],
    ) -> Parts:
        """Claim the directory and restore the state. `cleanup` gets what ends the parts again."""
        manager, group, worker = self.manager, self.manager.group, self._worker
        if worker:
            cleanup.enter_context(lifting_collective_timeouts())
        sink = EventSink(manager.store.location, group.rank, group.size, has_agent=bool(worker))
        timer, started = StepTimer(sink), time.monotonic()
        saves = SaveScheduler(manager, self._state, sink, timer)
        cleanup.push(lambda kind, error, traceback: report_end(sink, saves, error))
        cleanup.callback(manager.release)
        sink.send(types.Entered(manager.store.location))
        torch = self._add_torch_parts(cleanup)
        memory = SnapshotMemory(manager, self._state, self._selection, worker)
        cleanup.push(lambda kind, error, traceback: memory.close(free=error is None))
        resumed = resume(manager, self._state, self._selection, self._warm_start, sink, timer, worker, memory)
        resumed = resumed._replace(first_step=resumed.first_step + first_step)
        failure = worker.last_failure_in(manager.store.location) if worker else None
        if found := resumed.summary:
            saves.durable = DurableCommit(found.commit, found.time)
            if torch:
                torch.choose_hyperparameters(self._hyperparameters, resumed, sink)
        if memory.restored:
            commits = memory.must_free or bool(failure and failure.may_come_again)
            saves.take_over(memory.restored, commits=commits)
        timer.resume(resumed.step)
        report_resumed(resumed, memory, failure, time.monotonic() - started, sink)
        consensus = StepConsensus(
            group.subchannel("steps"), resumed.step, self._save_times(memory.restored), manager.store.timeout
        )
        cleanup.callback(consensus.close)
        if memory.must_free and (not memory.restored or saves.has_committed()):
            memory.close(free=True)
        snapshots = Snapshots(manager, self._state, memory, timer, saves, resumed.origin)
        cleanup.callback(snapshots.stop)
        if resumed.is_over:
            snapshots.stop()

        def find_copy(ranks: ControlGroup) -> FoundSnapshot | None:
            snapshots.rescue()
            return memory.find_newest(ranks)

        consensus.on_overdue = lambda ranks: saves.commit_last_copy(ranks, find_copy)
        provisional = ProvisionalPolicy(self.grace, resumed.step, is_async=bool(manager.servers))
        boundaries = Boundaries(manager, resumed, saves, snapshots, consensus, provisional, self._every_steps)
        metrics = MetricsReporter(sink, timer, has_peers=group.size > 1)
        cleanup.callback(metrics.close)
        undo = Undo(manager, self._state, self._selection, memory, timer, boundaries)
        return Parts(
            sink, timer, saves, consensus, metrics, resumed, memory, snapshots, boundaries, undo, torch
        )

    def _add_torch_parts(self, cleanup: ExitStack) -> "TorchParts | None":
        if "torch" not in sys.modules:
            return None
        from reknit.worker.torch_parts import TorchParts

        parts = cleanup.enter_context(closing(TorchParts()))
        self.run_parts |= parts.by_name
        return parts

    def _save_times(self, snapshot: FoundSnapshot | None) -> Iterator[float]:
        """Yield the seconds until each timed save. After a failure the first may come early.

        A script that saves by steps gets none, since its state may be whole only at those steps.
        """
        if seconds := self._every_seconds:
            early = self._worker.history.first_save_within if self._worker else None
            yield seconds - snapshot.label.unsaved_for if snapshot else min(early or seconds, seconds)
            yield from itertools.repeat(seconds)
