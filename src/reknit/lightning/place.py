"""Saves where a `fit` stands, and brings a trainer that has just started back there.

Lightning's own resume guesses the place from its counters, and is not exact. Here the trainer starts as
for a new run. Then the hooks that began the interrupted epoch run again with the generators that they had,
since they may change the data, and whatever else they do is undone.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Literal
from unittest import mock

from reknit.errors import StateError
from reknit.lightning.accumulation import OwnGradients, put_gradients
from reknit.lightning.best_file import BestFiles
from reknit.lightning.epoch_sums import EpochSums
from reknit.lightning.fetching import DataSetup
from reknit.lightning.library import Library
from reknit.lightning.loggers import LogFolders
from reknit.lightning.metrics import LoggedMetrics
from reknit.lightning.model_checkpoints import ModelCheckpoints
from reknit.lightning.progress import LoopCounters, is_at_last_batch
from reknit.lightning.state import TrainerObjects
from reknit.lightning.validation import put_validation, record_validation
from reknit.state.holder import Holder
from reknit.state.inventory import Inventory, naming
from reknit.worker.loops.passes import Place
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.session import Session
from reknit.worker.trainers.patching import Method, wrap_method
from reknit.worker.trainers.run import TrainerRun
from reknit.worker.trainers.sums import RankSums
from reknit.worker.trainers.variables import TrainerVariables

PART = "lightning"
After = Literal["batch", "validation", "epoch"]


class TrainerPlace:
    _variables: TrainerVariables

    def __init__(
        self,
        trainer: Any,
        library: Library,
        run: TrainerRun,
        objects: TrainerObjects,
        data: DataSetup,
        log_folders: LogFolders,
    ) -> None:
        self.after: After = "epoch"
        """What was done last. "validation" also stands for the end of a batch that has none."""
        self.validates = False
        """Whether a validation follows the last batch."""
        self.own_gradients: OwnGradients | None = None
        """Set for a save in the middle of an accumulation."""
        self.saved: Place | None = None
        """The restored place, until the trainer is back there."""
        self.metrics = LoggedMetrics(trainer, library)
        self.epoch_sums = EpochSums(trainer)
        self.sums = RankSums(lambda: None if self.saved else self.epoch_sums.read())
        self.model_checkpoints = ModelCheckpoints(trainer, library)
        self._counters = LoopCounters(trainer)
        self.best_files = BestFiles(trainer, run, self.model_checkpoints, self._counters)
        self._trainer = trainer
        self._library = library
        self._run = run
        self._objects = objects
        self._data = data
        self._loaders = data.loaders
        self._log_folders = log_folders
        self._has_begun = False
        self._at_reload: Place | None = None
        self._at_epoch_start: Place | None = None
        self._undo: Callable[[], None] = lambda: None

    def holder(self, inventory: Inventory) -> Holder:
        return SavedPlace(self._record, lambda place: setattr(self, "saved", place))

    @property
    def _session(self) -> Session:
        return self._run.session

    @property
    def is_resized(self) -> bool:
        return bool(self.saved and self.saved["ranks"] != self._session.world_size)

    def begin(self, caller: FrameType, patches: ExitStack) -> None:
        """Start keeping the place, once the session has restored what it has."""
        self._variables = self._objects.variables(
            self._run.state, self._session.objects, caller, may_resize=self._data.layouts() is not None
        )
        if saved := self.saved:
            self._undo = self._session.undo_point()
            left = self._log_folders.resume(saved["loggers"], is_over=self._session.is_over)
            self.model_checkpoints.resume(saved["model_checkpoints"], left)
        else:
            self._log_folders.start_afresh()
            self.model_checkpoints.start_afresh()
            self.best_files.take_over()
        self._log_folders.count_rows(patches)
        self.model_checkpoints.overwrite_leftovers(patches)
        self._has_begun = True
        if not saved:
            with naming("trainer"):  # What cannot be saved is refused now, not at the first save.
                self.holder(Inventory({})).dump()

    def note_reload(self) -> None:
        if not self.saved:
            self._at_reload = self._moment()

    def note_epoch_start(self) -> None:
        if not self.saved:
            self._at_epoch_start = self._moment()

    def go_back(self) -> None:
        """Make the loaders as they were made, and run the hooks that began an unfinished epoch."""
        saved, loop = self.saved, self._trainer.fit_loop
        assert saved
        if self.rebuild_best_files(may_overwrite=True):
            self._undo()
            self.put_values()
        self._counters.forget_restart()
        self._at_reload, self._at_epoch_start = saved["at_reload"], saved["at_epoch_start"]
        is_in_epoch = saved["after"] != "epoch"
        with self._without_effects():
            self._data.keep_layouts(saved["layouts"])
            if self._at_reload:
                self._put_moment(self._at_reload)
                loop._combined_loader = None
                loop.setup_data()
            loop._last_train_dl_reload_epoch = saved["loaders_made_in_epoch"]
            put_validation(self._trainer, saved["validation"], is_resized=self.is_resized)
            if is_in_epoch:
                self._put_moment(saved["at_epoch_start"])
                loop.on_advance_start()
        self._loaders.restore(saved["loaders"], is_in_epoch=is_in_epoch)

    def rebuild_best_files(self, *, may_overwrite: bool) -> bool:
        """Look for the files of the restored place. Return whether the state must now be put back."""
        saved = self.saved
        assert saved

        def load_best(name: str) -> Place:
            then = self._run.best.restore(name, self._objects.state(), PART)
            is_resized = then["ranks"] != self._session.world_size
            self._objects.put(then["objects"], is_resized=is_resized)
            self._variables.put_attributes(then["variables"], is_resized=is_resized)
            return dict(then["best_files"]["loops"].get(name, {"counters": then["counters"], "loaders": {}}))

        self.model_checkpoints.find_lost(saved["model_checkpoints"])
        self.best_files.put(saved["best_files"])
        return self.best_files.rebuild_if_lost(load_best, may_overwrite=may_overwrite)

    def batches_done_now(self) -> int | None:
        """Return the count that has the restored epoch end with its data, if its length has changed."""
        assert self.saved
        before, now = self.saved["batches"], self._trainer.num_training_batches
        left, done = self._loaders.batches_left(), self.saved["batches_done"]
        if left is None:
            return None
        length = len(self._trainer.fit_loop._combined_loader.flattened[0])
        if self.saved["own_gradients"] is not None:
            if (now, length - left) == (before, done):  # The global batch is the same.
                return None
            raise StateError(
                "The checkpoint is in the middle of an accumulation, so its epoch cannot be divided anew. "
                "Train one more step with the same number of ranks and the same batch size."
            )
        if now < length:  # `limit_train_batches`
            left = min(left, now - done * now // before)
        return int(now if done == before else max(0, now - left))

    def set_batches_done(self, count: int) -> None:
        self._counters.set_batches_done(count)

    def arrive(self) -> None:
        """Undo the code that has run a second time."""
        saved = self.saved
        assert saved
        self._undo()
        self.put_values(has_arrived=True)
        if not self.is_resized:
            put_gradients(self._trainer, saved["own_gradients"] or {})
        elif saved["after"] != "epoch":
            self.epoch_sums.check_resized(self.sums.saved, saved["ranks"])
        if saved["is_out_of_time"] and not self._is_out_of_time():  # `max_time` has been raised.
            self._trainer.should_stop = False
        self._trainer.fit_loop._restarting = saved["is_restarting"]
        self.after, self.validates, self.saved = saved["after"], saved["validates"], None
        self._session.mark_caught_up()

    def put_values(self, *, has_arrived: bool = False) -> None:
        assert self.saved
        self._counters.put(self.saved["counters"])
        self.metrics.put(self.saved["metrics"])
        self._objects.put(self.saved["objects"], is_resized=self.is_resized)
        self._variables.put(self.saved["variables"], is_resized=self.is_resized, has_arrived=has_arrived)
        self.best_files.point_to_moved()
        self.epoch_sums.put(self.sums.saved, self._trainer.strategy.root_device)

    def _record(self) -> Place | None:
        if self.saved or not self._has_begun:
            return self.saved
        trainer, loop = self._trainer, self._trainer.fit_loop
        return {
            "after": self.after,
            "validates": self.validates,
            "own_gradients": self.own_gradients,
            "ranks": self._session.world_size,
            "batches": trainer.num_training_batches,
            "batches_done": loop.epoch_loop.batch_progress.current.ready,
            # The epoch that began from `ckpt_path` does not step its plateau schedulers.
            "is_restarting": loop._restarting and self.after != "epoch",
            "is_out_of_time": self._is_out_of_time(),
            "at_reload": self._at_reload,
            "at_epoch_start": None if self.after == "epoch" else self._at_epoch_start,
            "loaders_made_in_epoch": loop._last_train_dl_reload_epoch,
            "loaders": self._loaders.place(
                is_in_epoch=self.after != "epoch", is_at_last_batch=is_at_last_batch(trainer)
            ),
            "layouts": self._data.layouts(),
            "validation": record_validation(trainer),
            "counters": self._counters.record(),
            "metrics": self.metrics.record(),
            "objects": self._objects.record(),
            "variables": self._variables.record(),
            "loggers": self._log_folders.record(),
            "model_checkpoints": self.model_checkpoints.record(),
            "best_files": self.best_files.record(),
        }

    def _moment(self) -> Place:
        return self._variables.moment() | {"counters": self._counters.record()}

    def _put_moment(self, moment: Place) -> None:
        assert self.saved
        self.put_values()
        self._counters.put(moment["counters"])
        self._variables.put_moment(moment, self.saved["variables"], is_resized=self.is_resized)

    @contextmanager
    def _without_effects(self) -> Iterator[None]:
        """Keep hooks that run a second time from what no restore undoes."""

        def add_unless_there(add: Method, group: Any) -> None:
            given = group["params"]
            listed = [given] if hasattr(given, "requires_grad") else list(given)
            parameters = {id(each[1] if isinstance(each, tuple) else each) for each in listed}
            groups = add.__self__.param_groups  # type: ignore[attr-defined]
            if not any(id(each) in parameters for own in groups for each in own["params"]):
                add(group | {"params": listed})

        muted = [
            (self._trainer, "save_checkpoint"),
            *((each, "log_metrics") for each in self._trainer.loggers),
        ]
        with ExitStack() as patches:
            for owner, name in muted:
                patches.enter_context(mock.patch.object(owner, name))
            for each in self._trainer.optimizers:
                if hasattr(each, "add_param_group"):  # DeepSpeed's has none.
                    wrap_method(patches, each, "add_param_group", add_unless_there)
            yield

    def _is_out_of_time(self) -> bool:
        timers = (each for each in self._trainer.callbacks if self._library.is_a(each, "callbacks", "Timer"))
        return any((left := each.time_remaining()) is not None and left <= 0 for each in timers)
