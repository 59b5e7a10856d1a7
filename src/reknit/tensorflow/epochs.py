"""The loop of `fit`, which can resume at any batch."""

import functools
import logging
import numbers
from collections import ChainMap
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from reknit.checkpoint.repository.retention import Keep
from reknit.cluster.discovery import is_evaluator
from reknit.errors import EXIT_DONE, ConfigError
from reknit.ipc.context import current_context
from reknit.state import keras_preprocessing
from reknit.state.generators import Generator
from reknit.state.inventory import Inventory, State
from reknit.state.keras_kinds import is_keras3, keras_of
from reknit.state.keras_models import optimizers_of
from reknit.state.keras_optimizers import backing, variables_of
from reknit.state.objects import Tree
from reknit.state.scalars import finite_metrics
from reknit.state.tf_tensors import parts_of
from reknit.tensorflow.callbacks import CallbackStates, may_change_the_model_to_validate
from reknit.tensorflow.evaluation import RAN_OUT, Executions, batches_of, run_test_steps
from reknit.tensorflow.feeds.arrays import ArrayFeed
from reknit.tensorflow.feeds.base import Feed
from reknit.tensorflow.savepoints import Savepoint
from reknit.tensorflow.scheduler import Logs
from reknit.tensorflow.steps import Stepper
from reknit.worker.consensus import NOTHING, StepRequests
from reknit.worker.evaluator import Evaluate
from reknit.worker.options import Options
from reknit.worker.script_session import goes_on, running
from reknit.worker.session import Session

_HEED_SIGNALS_EVERY = 50  # Batches of validation.

log = logging.getLogger("reknit")


class Schedule(NamedTuple):
    initial_epoch: int
    epochs: int
    steps: int | None
    """In an epoch. With None, it is one pass over the data."""
    validation_steps: int | None
    validation_freq: int | Container[int]

    def validates_after(self, epoch: int) -> bool:
        every = self.validation_freq
        return (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every


class FitLoop:
    def __init__(
        self,
        model: Any,
        stepper: Stepper,
        training: Feed,
        validation: Feed | None,
        schedule: Schedule,
        callbacks: Any,
    ) -> None:
        self._model = model
        self._stepper = stepper
        self._training = training
        self._validation = validation
        self._schedule = schedule
        self._steps_per_epoch = schedule.steps or training.length
        self._callbacks = callbacks
        self._executions = Executions(model)
        self._callback_states = CallbackStates(callbacks.callbacks)
        # Keras hands its callbacks a copy of the logs, so only a last callback sees what they have added.
        self._epoch_logs: list[Logs] = []
        note = keras_of(model).callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: self._epoch_logs.append(logs)
        )
        callbacks.callbacks.append(note)
        self._epoch, self._batch = schedule.initial_epoch, 0
        self._results: Logs | None = None
        """The epoch's, from its last step until it is closed."""
        self._validation_passes = 0
        self._validation_calls = validation.hook_calls() if validation else None
        self._before_validation: dict[str, Any] | None = None
        """The state of the data that is being validated on, since a restart validates again."""
        self._extra: State = {}
        self._save_every: object = None

    def train(self, extra: State, evaluate: Evaluate | None, options: dict[str, Any], stage: int) -> None:
        model, keep, self._save_every = self._model, options.get("keep"), options.get("save_every")
        own = {
            "model": model,
            "data": self._training,
            "callbacks": self._callback_states,
            "fit": _Progress(self),
        }
        if clash := own.keys() & extra.keys():
            raise ConfigError(f"`state` has the key {min(clash)!r}, which `fit` uses itself. Rename it.")
        scores = (lambda: self._score(evaluate)) if evaluate or self._validation else None
        state, self._extra = ChainMap(extra, own), extra
        session = Session(state, Options(evaluate=scores, **options), current_context(), stage=stage)
        model.stop_training, model.history.history, model.history.epoch = False, {}, []
        if is_evaluator():
            if session.score_checkpoints():
                return  # The script goes on to its next `fit`, as the workers' have.
            raise SystemExit(EXIT_DONE)
        self._callbacks.on_train_begin()  # Before the restore, since callbacks reset themselves in it.
        feeds = filter(None, (self._training, self._validation))
        self._callback_states.mark_initial(model, extra, [each.code for each in feeds])
        with running(session):
            self._after_restore()
            self._callback_states.mark_restored()
            if self._validation and self._validation.to_skip:
                with session.working("skipping batches") as beat:
                    self._validation.catch_up(beat)
            model.stop_training = session.is_stopped
            if per_epoch := self._steps_per_epoch:
                session.expect(
                    session.step + int(per_epoch) * (self._schedule.epochs - self._epoch) - self._batch
                )
            # An epoch that a callback has stopped is still validated and closed.
            while self._epoch < self._schedule.epochs and (
                not session.is_over or (session.is_stopped and self._batch)
            ):
                self._train_one_epoch(session, keep.best if isinstance(keep, Keep) else None)
            with session.phase("callbacks"):  # The session then saves whatever this changes.
                self._finish()

    def state_dict(self) -> dict[str, Any]:
        history = self._model.history
        return self._stepper.state_dict() | {
            "epoch": self._epoch,
            "batch": self._batch,
            "results": self._results,
            "validation_passes": self._validation_passes,
            "validation_calls": self._validation_calls,
            "validation_draws": self._validation.code.draws() if self._validation else {},
            "validation_code": self._before_validation or self._validation_state(),
            "history": history.history,
            "epochs": history.epoch,
        }

    def load_states(self, states: list[dict[str, Any]]) -> None:
        state = states[0]
        self._epoch, self._batch, self._results = state["epoch"], state["batch"], state["results"]
        self._validation_passes = state.get("validation_passes", 0)
        self._validation_calls = state.get("validation_calls")
        if self._validation:
            self._validation.load_validation_state(state.get("validation_code", {}), self._validation_calls)
            self._validation.code.set_draws(state.get("validation_draws", {}))
        self._model.history.history, self._model.history.epoch = state["history"], state["epochs"]
        self._stepper.load_states(states)

    def _validation_state(self) -> dict[str, Any]:
        return self._validation.validation_state(self._training) if self._validation else {}

    def _after_restore(self) -> None:
        if any(map(keras_preprocessing.derives_state, self._model._flatten_layers())):
            self._stepper.forget_traces()
        if self._validation:
            steps = None if is_evaluator() else self._schedule.validation_steps
            self._validation.skip_to(self._validation_passes, steps)

    def _train_one_epoch(self, session: Session, best: str | None) -> None:
        self._begin_epoch()
        if self._results is None:
            if not session.is_stopped:
                self._take_steps(session)
            self._results = self._stepper.finish()
            self._stepper.average_statistics()
            self._training.mark_epoch()
            if not session.is_over:  # Validation or a callback may outlast a preemption's grace period.
                goes_on(session.before_long_work(can_save=lambda: True))
        logs = dict(self._results)
        if self._validation and self._schedule.validates_after(self._epoch):
            self._before_validation = self._validation_state()
            if not self._training.restarts_epoch:
                self._validation.check_changes()
            with session.working("validation") as beat, self._interruptible(session, beat) as between:
                logs |= self._validate(between)
            self._before_validation = None
            self._validation_passes = self._validation.passes
            self._validation_calls = self._validation.hook_calls()
        with session.phase("callbacks"):
            logs = self._end_epoch(logs)
            self._training.close_epoch()
        self._callback_states.check_variables()
        self._callback_states.check_iterators()
        has_run_out = self._batch < (self._schedule.steps or 0)
        self._epoch, self._batch, self._results = self._epoch + 1, 0, None
        scalars = {name: value for name, value in logs.items() if isinstance(value, numbers.Real)}
        session.log({name: value for name, value in scalars.items() if name.startswith("val_")})
        saves = bool(best) or self._epoch == self._schedule.epochs
        is_validated = self._schedule.validates_after(self._epoch - 1)
        if best and is_validated and best not in self._model.history.history:
            _warn_of_absent(best, logs)
        stops = bool(self._model.stop_training) or (has_run_out and not is_keras3(self._model))
        goes_on(session.between_steps(StepRequests(save=saves, stop=stops, metrics=finite_metrics(scalars))))

    def _begin_epoch(self) -> None:
        if not self._batch:
            self._stepper.reset()
            self._callbacks.on_epoch_begin(self._epoch)
            self._callback_states.check_iterators()
            return
        # Callbacks prepare themselves in it, but what it did to the state is already in the checkpoint.
        states, savepoint = self._callback_states.copy(), self._savepoint(with_weights=True)
        self._callbacks.on_epoch_begin(self._epoch)
        self._callback_states.load_state_dict(states)
        savepoint.go_back()
        if self._training.restarts_epoch and self._results is None and not self._model.stop_training:
            self._batch = 0
            self._stepper.reset()

    def _take_steps(self, session: Session) -> None:
        if self._training.to_skip:  # After `_begin_epoch`, which would undo what the data draws meanwhile.
            with session.working("skipping batches") as beat:
                self._training.catch_up(beat)
        steps, size = self._schedule.steps, self._executions.size

        def most_steps() -> int:
            left, every = size - self._batch % size, self._save_every
            return min(left, every - session.step % every) if isinstance(every, int) else left

        for group in self._stepper.groups("train", self._training, self._batches_left(), most_steps):
            if not self._batch % size:
                self._callbacks.on_train_batch_begin(self._batch)
            logs = self._stepper.run("train", self._training, group.batches)
            for _ in group.batches[1:]:  # The state is already that of the last step, so a save must wait.
                self._batch += 1
                session.end_step(hold=lambda: True)
            if self._batch + 1 == self._steps_per_epoch:  # Or the callbacks would never see the last steps.
                logs = self._stepper.latest_logs()
            session.log(_scalars(logs))
            if not (self._batch + 1) % size:
                self._callbacks.on_train_batch_end(self._batch, logs)
                if self._model.stop_training:  # Perhaps on this rank alone.
                    session.request(StepRequests(stop=True))
            self._batch += 1
            # A restart from a pass that has ended would add the next one to this epoch.
            if not goes_on(session.end_step(hold=functools.partial(bool, group.has_run_out))):
                return
        if not self._batch:
            raise ConfigError(RAN_OUT)
        if self._batch % size:
            last = self._executions.last_index(self._batch)
            self._callbacks.on_train_batch_end(last, self._stepper.latest_logs())
        if steps and self._batch < steps and session.is_chief:
            log.warning("The data ran out after %d of `steps_per_epoch`=%d steps.", self._batch, steps)

    def _batches_left(self) -> Iterator[Any]:
        """Yield the rest of the epoch. As in Keras, it ends with the data, but it is never empty."""
        feed, steps, taken = self._training, self._schedule.steps, self._batch
        if steps and not taken:
            for batch in batches_of(feed, 1, spans_passes=True):
                taken += 1
                yield batch
        is_repeated = isinstance(feed, ArrayFeed) and not is_keras3(self._model)
        yield from batches_of(feed, steps and steps - taken, spans_passes=bool(steps) and is_repeated)

    def _end_epoch(self, logs: Logs) -> Logs:
        """Run the callbacks, and return the logs with what they have added."""
        history = self._model.history
        self._callbacks.on_epoch_end(self._epoch, logs)
        logs = {name: np.asarray(value).tolist() for name, value in self._epoch_logs.pop().items()}
        history.on_epoch_end(self._epoch, logs)
        return logs

    def _finish(self) -> None:
        model = self._model
        for feed in filter(None, (self._training, self._validation)):
            feed.finish()
        if hasattr(model.optimizer, "finalize_variable_values"):
            with model.distribute_strategy.scope():
                model.optimizer.finalize_variable_values(model.trainable_weights)
        self._callbacks.on_train_end({name: values[-1] for name, values in model.history.history.items()})

    def _validate(self, between_batches: Callable[[int], object]) -> Logs:
        assert self._validation
        steps = self._schedule.validation_steps
        logs = run_test_steps(
            self._stepper, self._validation, steps, self._executions, self._callbacks, between_batches
        )
        return {f"val_{name}": value for name, value in logs.items()}

    @contextmanager
    def _interruptible(self, session: Session, beat: Callable[[], object]) -> Iterator[Callable[[int], None]]:
        """Yield what to call after each batch of validation, so that a long one heeds a preemption.

        A restart validates again, so the checkpoint must have the state from before: a callback may have
        swapped the weights, and the model may have drawn random numbers.
        """

        def between_batches(index: int) -> None:
            beat()
            if before and (index + 1) % _HEED_SIGNALS_EVERY == 0:
                self._stepper.latest_logs()  # No step may be running while the variables change.
                with before.visited():
                    goes_on(session.between_steps(NOTHING))

        assert self._validation
        length = self._schedule.validation_steps or self._validation.length
        with ExitStack() as held:
            before = None
            if length is None or length >= _HEED_SIGNALS_EVERY:
                held.enter_context(self._callback_states.held())
                swaps = any(map(may_change_the_model_to_validate, self._callbacks.callbacks))
                before = self._savepoint(with_weights=swaps)
            yield between_batches

    def _savepoint(self, *, with_weights: bool) -> Savepoint:
        inventory = Inventory(ChainMap(self._extra, {"model": self._model}), run_parts={})
        generators = [each for each in inventory.holders.values() if isinstance(each, Generator)]
        for feed in filter(None, (self._training, self._validation)):
            generators += feed.code.generators.values()
        variables = [backing(each) for each in inventory.variables.values()]
        if with_weights:
            optimizers = optimizers_of(self._model).values()
            variables += [each for optimizer in optimizers for each in variables_of(optimizer)]
        else:
            variables = [each for each in variables if not parts_of(each)[0].trainable]
        for layer in self._model._flatten_layers():
            variables += keras_preprocessing.carried_states(layer)
        return Savepoint(generators, [*variables, self._stepper.randomness.count])

    def _score(self, evaluate: Evaluate | None) -> Logs:
        self._after_restore()
        logs = _scalars(self._validate(lambda batch: None)) if self._validation else {}
        return logs | dict(evaluate() if evaluate else {})


class _Progress(Tree):
    """The loop's state. At another size, it needs each old rank's part of the metrics."""

    takes_all_ranks = True

    def __init__(self, loop: FitLoop) -> None:
        super().__init__(loop.state_dict, loop.load_states)


def _warn_of_absent(best: str, logs: Logs) -> None:
    if not ((context := current_context()) and context.has_evaluator):
        log.warning("No epoch has the metric %r to keep the best by. There are: %s.", best, ", ".join(logs))


def _scalars(logs: Logs) -> Logs:
    return {
        name: value
        for name, value in logs.items()
        if not isinstance(value, list) and getattr(value, "shape", ()) == ()
    }
