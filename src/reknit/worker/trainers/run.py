"""Does for one call of a trainer's `fit` or `train` what `Run` does for a loop."""

import dataclasses
import logging
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from reknit import units
from reknit.errors import ConfigError
from reknit.ipc.context import current_context
from reknit.state.inventory import RunPart, State
from reknit.state.scalars import finite_metrics
from reknit.storage import resolve
from reknit.worker.consensus import StepRequests
from reknit.worker.loops.resizing import kept_batches
from reknit.worker.options import Options
from reknit.worker.script_session import goes_on, running
from reknit.worker.session import Session
from reknit.worker.trainers.best_model import BestModels, Monitor

log = logging.getLogger("reknit")

finished_stages: Counter[str] = Counter()
"""How many trainings this process has finished, by directory. Each has a stage of its own there."""


class Attachment(NamedTuple):
    """What `attach` was given."""

    state: State | None
    options: Options

    @classmethod
    def of(cls, state: State | None, options: Mapping[str, Any]) -> "Attachment":
        known = {field.name for field in dataclasses.fields(Options)}
        if name := min(options.keys() - known, default=None):
            raise ConfigError(f"`attach` has no argument {name!r}.{units.did_you_mean(name, known)}")
        return cls(state, Options(**options))


class TrainerRun:
    """Each boundary returns whether training goes on, and exits the process after a preemption."""

    state: State
    session: Session
    best: BestModels
    _trained: Callable[[], list[Any]]

    def __init__(self, attachment: Attachment) -> None:
        self._further, self.options = attachment
        self._worker = worker = current_context()
        directory = worker.directory if worker and self.options.directory is None else self.options.directory
        if directory is None:
            raise ConfigError(
                "The run has no directory. Start with `reknit run --dir DIR`, or pass directory=DIR to "
                "`attach`."
            )
        self.location = resolve(directory)
        self.stage = finished_stages[self.location]
        self.full_world_size = worker.full_world_size if worker else None
        """The ranks that the job has with all its hosts, if it may go on without some."""
        self.world_sizes = worker.world_sizes if worker else ()
        self.kept_batches = kept_batches(worker)
        self._as_opened: list[Any] = []
        self._requests = StepRequests()
        self._scores: dict[str, Any] = {}

    def open(self, own: State, trained: Callable[[], list[Any]], monitor: Monitor | None) -> None:
        """Make the session. `trained` returns the optimizers and schedulers, which must stay the same."""
        if taken := own.keys() & (self._further or {}).keys():
            raise ConfigError(f"`state` has the key {min(taken)!r}, which `attach` uses itself. Rename it.")
        # A restore replaces a plain value, and must do that in the script's own dict.
        self.state = own if self._further is None else ChainMap(self._further, own)
        self._trained, self._as_opened = trained, trained()
        self.best = BestModels(monitor, self.options, self.location, self.stage)
        self.session = Session(self.state, self.best.options, self._worker, stage=self.stage)

    def running(self, parts: Mapping[str, RunPart], steps_loaded: int) -> AbstractContextManager[None]:
        """Restore, and commit at the end. `steps_loaded` are those of the trainer's own checkpoint."""
        self.session.run_parts |= {**parts, "best_models": self.best}
        return running(self.session, first_step=0 if self.stage else steps_loaded)

    def keep_schedules(self) -> None:
        """Have a `LambdaLR` that the script has computed from the number of ranks stay as it began."""
        settings: Any = self.session.run_parts["hyperparameters"]
        if self.full_world_size and settings.has_kept_saved:
            for name in settings.restore_functions():
                log.warning("The function of %r gives other rates than when the run began.", name)

    def finish(self) -> None:
        finished_stages[self.location] += 1

    def note_scores(self, metrics: Mapping[str, Any]) -> None:
        """Have the next boundary save, if the script keeps checkpoints by one of these."""
        self._scores |= metrics

    def note_best(self, name: str, step: int, metric: str, score: float) -> None:
        """Have the next boundary save, since the trainer has written a new best model."""
        self._requests |= self.best.note(name, step, metric, score)

    def ask_to_save(self, *, may_skip: bool = False) -> None:
        """Have the next boundary save. With `may_skip` it need not, if a save is still in flight."""
        self._requests |= StepRequests(periodic=may_skip, save=not may_skip)

    def end_step(self, *, hold: bool = False) -> bool:
        """Count a step. With `hold`, saves wait for the `pause` that must follow."""
        self._check_unreplaced()
        if not hold and (requests := self._take_requests()):
            self.session.request(requests)
        return goes_on(self.session.end_step(hold=lambda: hold))

    def before_long_work(self) -> bool:
        """Let a preemption save here, and keep the step from a failure in an evaluation."""
        self._check_unreplaced()
        return goes_on(self.session.before_long_work(can_save=lambda: True))

    def pause(self, *, save: bool = False, stop: bool = False) -> bool:
        """Have the ranks meet between two steps, and serve the saves that have waited for that."""
        self._check_unreplaced()
        requests = self._take_requests() | StepRequests(save=save, stop=stop)
        return goes_on(self.session.between_steps(requests))

    def _take_requests(self) -> StepRequests:
        requests, scores = self._requests, self._scores
        self._requests, self._scores = StepRequests(), {}
        if getattr(self.options.keep, "best", None) in scores:
            requests |= StepRequests(save=True, metrics=finite_metrics(scores))
        return requests

    def _check_unreplaced(self) -> None:
        if list(map(id, self._trained())) != list(map(id, self._as_opened)):
            raise ConfigError(
                "A hook has replaced an optimizer or a scheduler, which a resumed run would not have. End "
                "training at this step, and go on with the new ones in a second call."
            )
