"""Runs a model's test steps, for validation and for `model.evaluate`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from reknit.errors import ConfigError
from reknit.state.keras_kinds import is_keras3, keras_of
from reknit.tensorflow.callbacks import callback_list
from reknit.tensorflow.feeds.base import Feed
from reknit.tensorflow.feeds.choice import data_of, feed_of
from reknit.tensorflow.feeds.tensors import is_arrays
from reknit.tensorflow.patching import replaced
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.scheduler import Logs
from reknit.tensorflow.steps import Stepper, steps_per_execution

_ONCE = "A generator can be read only once: make it endless, and give the number of steps."
RAN_OUT = f"The data has run out, and gives nothing on a new pass. {_ONCE}"


class Executions:
    """The groups of `steps_per_execution` steps. Keras calls the batch hooks once for each."""

    def __init__(self, model: Any) -> None:
        self.size = steps_per_execution(model)
        self._are_whole = is_keras3(model)

    def steps_for(self, steps: int | None, feed: Feed) -> int | None:
        """Return the steps that Keras takes for that many. Keras 3 completes the group, if there is data."""
        if not (steps and self._are_whole):
            return steps
        return int(min(steps + -steps % self.size, max(steps, feed.length or math.inf)))

    def last_index(self, steps: int) -> int:
        """Return the batch that Keras names to the callbacks after that many steps."""
        return steps - 1 + (-steps % self.size if self._are_whole else 0)


def batches_of(feed: Feed, count: int | None, *, spans_passes: bool = False) -> Iterator[Any]:
    """Yield the rest of this pass, but at most `count` batches."""
    for _ in itertools.count() if count is None else range(count):
        if (batch := feed.take()) is None and not (spans_passes and (batch := feed.take()) is not None):
            return
        yield batch


def run_test_steps(
    stepper: Stepper,
    feed: Feed,
    steps: int | None,
    executions: Executions,
    callbacks: Any,
    between_batches: Callable[[int], object] = lambda index: None,
) -> Logs:
    callbacks.on_test_begin()
    stepper.reset()
    done, steps, size = 0, executions.steps_for(steps, feed), executions.size

    def most_steps() -> int:
        return size - done % size

    for group in stepper.groups("test", feed, batches_of(feed, steps), most_steps):
        if not done % size:
            callbacks.on_test_batch_begin(done)
        logs = stepper.run("test", feed, group.batches)
        first, done = done, done + len(group.batches)
        if not done % size:
            callbacks.on_test_batch_end(done - 1, logs)
        for index in range(first, done):
            between_batches(index)
    if not done:  # Its loss of 0 would pass for the best.
        raise ConfigError(f"The data to evaluate on gave no batch. {_ONCE}")
    if done % size:
        callbacks.on_test_batch_end(executions.last_index(done), logs)
    if done == steps:
        feed.rewind()
    logs = stepper.finish()
    callbacks.on_test_end(logs)
    return logs


def make_inference_work(model: Any) -> None:
    """Replace this model's `evaluate` and `predict` under a strategy, where Keras's fail or are inexact."""
    if model.distribute_strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return
    for name, function in ("evaluate", _evaluate), ("predict", _predict):
        if getattr(type(model), name) is getattr(keras_of(model).Model, name):
            vars(model)[name] = functools.partial(function, model)


def _evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Iterable[Any] | None = None,
    return_dict: bool = False,
    **loading: Any,
) -> Any:
    """Evaluate as validation does. `loading` takes tf_keras's options for reading ahead, to no effect."""
    peers, data = Peers(model.distribute_strategy), data_of(x, y, sample_weight)
    feed, stepper = feed_of(data, peers, batch_size if is_arrays(data) else None), Stepper(model, peers)
    if steps is None and feed.length == math.inf:
        raise ConfigError("This data never ends, so `evaluate` needs `steps`.")
    stepper.build(feed, "test")
    with callback_list(model, callbacks, verbose, {"epochs": 1, "steps": steps or feed.length}) as listeners:
        logs = run_test_steps(stepper, feed, steps, Executions(model), listeners)
    if return_dict:
        return logs
    order = {metric.name: index for index, metric in enumerate(model.metrics)}
    results = [logs[name] for name in sorted(logs, key=lambda name: order.get(name, len(order)))]
    return results[0] if len(results) == 1 else results


def _predict(model: Any, *args: Any, **options: Any) -> Any:
    """Predict in this process alone, as without a strategy, so that any one worker may call it."""
    if tf.distribute.has_strategy():
        return type(model).predict(model, *args, **options)
    strategy = "_distribute_strategy" if is_keras3(model) else "_distribution_strategy"
    with replaced(model, **{strategy: None}, _jit_compile=False, _cluster_coordinator=None):
        return type(model).predict(model, *args, **options)
