"""Runs a Keras model's own `train_step` and `test_step` under any strategy."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import global_seed

from reknit.state.keras_kinds import is_a, is_keras3
from reknit.state.keras_models import optimizers_of
from reknit.state.keras_optimizers import backing
from reknit.state.tf_servers import ClosureQueue
from reknit.state.tf_tensors import assign_all, local_copies
from reknit.tensorflow import workarounds
from reknit.tensorflow.feeds.base import Feed
from reknit.tensorflow.feeds.tensors import map_tensors, with_rows
from reknit.tensorflow.global_batch import GlobalBatch
from reknit.tensorflow.patching import replaced
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.randomness import Randomness
from reknit.tensorflow.replicas import on_this_replica, own_rows, rows_of, with_a_row
from reknit.tensorflow.scheduler import Logs, Scheduler
from reknit.tensorflow.step_loops import StepLoops


class StepGroup(NamedTuple):
    batches: list[Any]
    has_run_out: bool
    """Whether looking for more has ended the data's pass."""


class Stepper:
    def __init__(
        self, model: Any, peers: Peers, class_weight: Mapping[int, float] | None = None, stage: int = 0
    ) -> None:
        self._model = model
        self._peers = peers
        self._class_weight = class_weight
        self._strategy = strategy = model.distribute_strategy
        self._replicas: int = strategy.num_replicas_in_sync
        self._is_async = isinstance(strategy, tf.distribute.ParameterServerStrategy)
        self._is_alone = not (self._is_async or self._replicas > 1)
        self._is_keras3 = is_keras3(model)
        self._full_rows: int | None = None
        """Batches of this size have a trace of their own, as in Keras, since each trace has its own draws."""
        self._scheduler = Scheduler(strategy) if self._is_async else None
        self._functions: dict[tuple[object, ...], Any] = {}
        has_loops = not (self._is_async or model.run_eagerly) and steps_per_execution(model) > 1
        self._loops = {kind: StepLoops(peers) for kind in ("train", "test") if has_loops}
        self._logs: Logs = {}
        self.randomness = Randomness(model, stage, is_async=self._is_async)

    def build(self, feed: Feed, kind: str = "train") -> None:
        """Create the weights, slots and metrics, without training."""
        has_call = any("call" in vars(each) for each in _own_classes(self._model))
        has_targets = isinstance(feed.spec, tuple) and len(feed.spec) > 1
        is_own_step = not getattr(self._model, f"{kind}_step").__module__.startswith("keras.")
        # The script's own step may make its targets from the inputs, and Keras cannot build a loss without.
        can_build = self._is_keras3 and has_call and (has_targets or not is_own_step)
        # A layer may draw a seed each time that it is called, so a seeded script is traced as Keras would.
        is_as_keras = self._is_keras3 and self._is_alone and global_seed() is not None
        if can_build and (self._model.run_eagerly or not is_as_keras):
            with self._strategy.scope():
                self._model._symbolic_build(data_batch=feed.spec)
        if feed.full_rows and is_as_keras:
            with suppress(ValueError):  # A `map` may have changed the number of rows.
                self._function(kind, feed, is_even=True, rows=feed.full_rows)
                self._full_rows = feed.full_rows
        if feed.may_end_short or not self._full_rows:
            self._function(kind, feed, is_even=self._is_even(feed, feed.batch_size))

    def forget_traces(self) -> None:
        """Trace again, since a restore has replaced a constant or a table that the step uses."""
        self._functions.clear()

    def groups(
        self, kind: str, feed: Feed, batches: Iterator[Any], most: Callable[[], int]
    ) -> Iterator[StepGroup]:
        """Yield the batches in groups for `run`, each of at most `most()` batches."""
        for first in batches:
            loops = self._loops.get(kind)
            wanted = 1
            if loops and loops.can_run(self._function_for(kind, feed, first)):
                wanted = min(most(), loops.most_steps)
            taken = [first, *itertools.islice(batches, wanted - 1)]
            yield StepGroup(taken, has_run_out=len(taken) < wanted)

    def run(self, kind: str, feed: Feed, batches: Sequence[Any]) -> Logs:
        """Run a step on each batch, and return the last logs, or in an asynchronous job recent ones."""
        loops = self._loops.get(kind)
        for alike in loops.stackable(batches) if loops and len(batches) > 1 else [batches]:
            function = self._function_for(kind, feed, alike[0])
            if loops and loops.can_run(function):
                self._logs = dict(loops.run(function, alike))
                continue
            for batch in alike:
                self._logs = dict(
                    self._scheduler.schedule(function, batch) if self._scheduler else function(batch)
                )
        if self._scheduler and kind == "test":  # `Run` paces training.
            ClosureQueue(self._strategy).throttle()
        return self._logs

    def latest_logs(self) -> Logs:
        """Return the logs of the last step. In an asynchronous job, this waits for all steps."""
        if self._scheduler:
            self._logs |= self._scheduler.join()
        return self._logs

    def finish(self) -> Logs:
        """Return the metrics over all ranks and all steps since `reset`. All ranks must call it."""
        logs = self.latest_logs()
        with self._strategy.scope():
            metrics = self._model.get_metrics_result()
        if logs and logs.keys() != metrics.keys():
            # As in Keras, the step chooses the logs. A tracker of the loss that it leaves unused gives 0.
            metrics = {
                name: each for name, each in metrics.items() if name in logs and (name != "loss" or each)
            }
        logs = {name: np.asarray(value).tolist() for name, value in (logs | metrics).items()}
        # A step may return numbers that are not metrics. Callbacks on all ranks must act on the same ones.
        others = sorted(name for name in logs.keys() - metrics.keys() if isinstance(logs[name], float))
        if others and self._peers.size > 1:
            means = self._peers.gather([logs[name] for name in others], tf.float64).mean(0)
            logs |= zip(others, means.tolist(), strict=True)
        return logs

    def average_statistics(self) -> None:
        """Give all replicas the same model. tf_keras does so by itself, whenever it reads these."""
        if self._is_keras3 and self._replicas > 1 and (variables := self._statistics()):
            own = [np.mean([copy.numpy() for copy in local_copies(each)], 0) for each in variables]
            row = np.concatenate([each.ravel() for each in own])
            means = np.split(self._peers.gather(row, tf.float64).mean(0), np.cumsum([v.size for v in own]))
            for variable, value, mean in zip(variables, own, means, strict=False):
                assign_all(local_copies(variable), mean.reshape(value.shape).astype(value.dtype))

    def reset(self) -> None:
        if self._scheduler:
            self._scheduler.reset()
        self._logs = {}
        self._model.reset_metrics()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's part of the epoch's metrics. Its number keeps equal parts from being merged."""
        logs = self.latest_logs()
        sums = [np.sum([copy.numpy() for copy in copies], 0) for copies in self._metric_copies()]
        return self.randomness.state_dict() | {
            "rank": [self._peers.rank, self._peers.size],
            "metrics": [total.tolist() for total in sums],
            "logs": {name: np.asarray(value).tolist() for name, value in logs.items()},
        }

    def load_states(self, states: list[dict[str, Any]]) -> None:
        """Load this rank's state, or after a change of size those of all ranks that saved."""
        state = states[0]
        self.reset()
        self.randomness.load_state_dict(state)
        metrics = self._metric_copies()
        if [np.shape(each) for each in state["metrics"]] == [tuple(copies[0].shape) for copies in metrics]:
            self._logs = state["logs"]  # If the metrics have changed, they count from here instead.
            is_resized = len(states) > 1 or state.get("rank", [0, self._peers.size])[1] != self._peers.size
            if is_resized and not self._peers.is_chief:  # The chief takes over the sums of all.
                return
            for copies, *parts in zip(metrics, *(each["metrics"] for each in states), strict=True):
                copies[0].assign(np.sum(parts, 0).astype(copies[0].dtype.as_numpy_dtype))

    def _is_even(self, feed: Feed, rows: int) -> bool:
        return self._replicas == 1 or not (rows % self._replicas or feed.may_be_uneven)

    def _function_for(self, kind: str, feed: Feed, batch: Any) -> Any:
        rows = feed.batch_size if feed.is_shared_out or self._replicas == 1 else rows_of(batch)
        is_full = kind == "train" and self._full_rows and _row_counts(batch) == {self._full_rows}
        is_even = self._is_even(feed, rows)
        return self._function(kind, feed, is_even=is_even, rows=self._full_rows if is_full else None)

    def _function(self, kind: str, feed: Feed, *, is_even: bool, rows: int | None = None) -> Any:
        if (key := (kind, is_even, rows, *tf.nest.flatten(feed.spec))) not in self._functions:
            self._functions[key] = self._trace(kind, feed, is_even, rows)
        return self._functions[key]

    def _metric_copies(self) -> list[tuple[Any, ...]]:
        return [local_copies(variable) for variable in self._metric_variables()]

    def _metric_variables(self) -> list[Any]:
        return [backing(variable) for metric in self._model.metrics for variable in metric.variables]

    def _statistics(self) -> list[Any]:
        """Return the moving statistics of batch normalization, which each replica updates for itself."""
        layers = [each for each in self._model._flatten_layers() if is_a(each, "BatchNormalization")]
        return [backing(each) for layer in layers if layer.trainable for each in layer.non_trainable_weights]

    def _trace(self, kind: str, feed: Feed, is_even: bool, rows: int | None) -> Any:
        """Trace the step for one signature. Ranks that retraced apart would mismatch their collectives."""
        model, strategy = self._model, self._strategy
        parts = len(strategy.extended.worker_devices) if feed.is_shared_out else self._replicas
        global_batch = GlobalBatch(model, is_even=is_even)

        def on_replica(batch: Any) -> Any:
            if kind == "train" and self._class_weight:
                batch = _with_class_weights(batch, self._class_weight)
            batch = own_rows(batch, parts)
            self.randomness.begin_step()
            if self._replicas > 1:
                global_batch.begin_step(rows_of(batch))
            return (self._step if is_even else self._uneven_step)(kind, batch)

        def run(batch: Any) -> Any:
            return strategy.experimental_local_results(strategy.run(on_replica, args=(batch,)))[0]

        is_alone = self._is_alone
        if is_alone and model.run_eagerly and self._is_keras3:
            return run
        is_compiled = is_alone and model.jit_compile is True
        function = tf.function(run, jit_compile=is_compiled)
        with (
            strategy.scope(),
            # Otherwise TensorFlow warns that the step is not being scheduled, which it will be.
            replaced(strategy.extended, _being_scheduled=True),
            # A lone replica draws Keras's own numbers, whose counts the run saves, except under XLA.
            self.randomness.tracing(replaces_ops=is_compiled or not is_alone),
            global_batch.tracing(),
            ExitStack() as patches,
        ):
            if self._is_keras3 and not is_alone:
                for optimizer in optimizers_of(model).values():
                    if self._is_async:
                        patches.enter_context(workarounds.accumulating_atomically(optimizer))
                    patches.enter_context(workarounds.accumulating_the_sum(optimizer))
                    if self._replicas > 1:
                        patches.enter_context(workarounds.clipping_after_the_sum(optimizer))
                        patches.enter_context(workarounds.overflowing_together(optimizer))
            return function.get_concrete_function(with_rows(feed.spec, rows))

    def _step(self, kind: str, batch: Any) -> Logs:
        step: Callable[[Any], Logs] = getattr(self._model, f"{kind}_step")
        if not (self._is_async and self._is_keras3):
            return step(batch)
        with workarounds.atomic_counters(self._model):
            logs = step(batch)
        metrics = dict(self._model.get_metrics_result())
        return metrics if metrics.keys() == logs.keys() else logs

    def _uneven_step(self, kind: str, batch: Any) -> Logs:
        """Run a step in which a replica may have no rows. It then steps on zeros, to no effect."""
        variables = map(on_this_replica, (*self._metric_variables(), *self._statistics()))
        before = [(each, tf.identity(each)) for each in variables]
        logs = self._step(kind, map_tensors(with_a_row, batch))
        for variable, value in before:
            variable.assign(tf.where(rows_of(batch) > 0, variable, value))
        return logs


def steps_per_execution(model: Any) -> int:
    size = model.steps_per_execution
    return int(size.numpy() if hasattr(size, "numpy") else size or 1)


def _row_counts(batch: Any) -> set[int]:
    return {leaf.shape[0] for leaf in tf.nest.flatten(batch) if leaf is not None}


def _own_classes(model: Any) -> Iterator[type]:
    """Yield the subclasses of Keras's `Model`. If none has `call`, only `train_step` can build the model."""
    return itertools.takewhile(lambda kind: kind.__module__ != "keras.src.models.model", type(model).__mro__)


def _with_class_weights(batch: Any, class_weight: Mapping[int, float]) -> Any:
    x, y, *given = batch
    is_one_hot = y.shape.rank > 1 and y.shape[-1] != 1
    labels = (
        tf.argmax(y, -1, tf.int32) if is_one_hot else tf.cast(y[..., 0] if y.shape.rank > 1 else y, tf.int32)
    )
    table = [float(class_weight.get(label, 1)) for label in range(max(class_weight) + 2)]
    weights = tf.gather(table, tf.minimum(labels, len(table) - 1))
    return x, y, weights * tf.cast(given[0], tf.float32) if given else weights
