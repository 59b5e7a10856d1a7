"""Checks the arguments of `fit`, and assembles its training loop."""

import inspect
import math
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

import msgspec
import tensorflow as tf

from reknit import units
from reknit.arguments import one_of, whole_number
from reknit.cluster.discovery import is_evaluator
from reknit.cluster.tf_config import current_cluster
from reknit.errors import ConfigError
from reknit.ipc.context import current_context
from reknit.state import keras_preprocessing
from reknit.state.inputs import input_of
from reknit.state.inventory import State
from reknit.state.keras_kinds import keras_of
from reknit.storage import Location, resolve
from reknit.tensorflow.callbacks import callback_list
from reknit.tensorflow.epochs import FitLoop, Schedule
from reknit.tensorflow.evaluation import Executions, make_inference_work
from reknit.tensorflow.feeds.base import Feed, Resume
from reknit.tensorflow.feeds.choice import data_of, feed_of
from reknit.tensorflow.feeds.pipelines import splits_without_a_seed
from reknit.tensorflow.feeds.records import BufferedRecordsFeed
from reknit.tensorflow.feeds.tensors import is_arrays, map_tensors, rows_in
from reknit.tensorflow.patching import replaced
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.python_state import PythonState
from reknit.tensorflow.steps import Stepper
from reknit.worker.evaluator import Evaluate
from reknit.worker.loops.resizing import WITH_MIN_HOSTS
from reknit.worker.options import Options


class _Finished(NamedTuple):
    optimizer: weakref.ref[Any]
    epochs: int
    stage: int
    call: int
    orders: dict[int, Any]
    iterators: dict[int, Feed]
    """The feeds that have read from iterators, by the identity of those."""
    behind: Feed | None
    """The training data, if a restart has not read the batches that it gave before."""


_finished: dict[str, _Finished] = {}
"""The last `fit` that this process finished in each directory."""


def fit(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    epochs: int = 1,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    callbacks: Iterable[Any] | None = (),
    verbose: int | str = "auto",
    shuffle: bool = True,
    seed: int | None = None,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    resume: Resume = "exact",
    state: State | None = None,
    evaluate: Evaluate | None = None,
    **options: Any,
) -> Any:
    """Train as Keras's `fit` does, inside a `Run` that gets the other `options`. Batches are global.

    `resume` says what becomes of data whose position cannot be saved. `state` is saved beside the model. An
    evaluator scores each checkpoint on `validation_data`, and with `evaluate`. Returns a `History` that
    covers earlier launches too.
    """
    _check_model(model)
    _check_options(options)
    one_of(resume, get_args(Resume), "resume")
    for name, count in ("epochs", epochs), ("steps_per_epoch", steps_per_epoch), ("batch_size", batch_size):
        if count is not None:
            whole_number(count, name)
    whole_number(initial_epoch, "initial_epoch", least=0)
    location = _location_of(options.get("directory"))
    stage, call = _call_after(before := _finished.get(location), model, epochs, initial_epoch)
    orders, iterators = (before.orders, before.iterators) if before and call else ({}, {})
    peers, data = Peers(model.distribute_strategy), data_of(x, y, sample_weight)
    if validation_split and validation_data is None:
        data, validation_data = _split(data, validation_split)
    _check_split(data)
    if before and before.behind and not (call or is_arrays(data) or is_evaluator()):
        with replaced(PythonState, first_orders=before.orders):
            before.behind.catch_up()  # This stage may go on with that generator, or with what it has changed.
    training = iterators.get(id(data)) or feed_of(
        data, peers, batch_size, shuffle=shuffle, seed=seed, resume=resume
    )
    iterators_now = {id(data): training} if isinstance(data, Iterator) else {}
    _check_resizable(training)
    training.begin_training(stage, call)
    if seed is None:
        training.follow_keras(model, steps_per_epoch)
    validation = None
    if validation_data is not None:
        is_tuple = isinstance(validation_data, tuple | list)
        held_out = data_of(*validation_data) if is_tuple else validation_data
        size = validation_batch_size or (batch_size if is_arrays(held_out) else None)
        if id(held_out) == id(data) or not (validation := iterators.get(id(held_out))):
            validation = feed_of(held_out, peers, size, seed=seed)
        if isinstance(held_out, Iterator):
            iterators_now.setdefault(id(held_out), validation)
        if seed is None:
            validation.follow_keras_in_validation(model, validation_steps, training)
    schedule = Schedule(
        initial_epoch,
        epochs,
        Executions(model).steps_for(_steps_in(training, steps_per_epoch, "steps_per_epoch"), training),
        _steps_in(validation, validation_steps, "validation_steps") if validation else None,
        validation_freq,
    )
    if options.get("init_from") is not None and options.get("only") is None:
        options["only"], skip = "model", options.get("skip", ())
        options["skip"] = [*([skip] if isinstance(skip, str) else skip), "model/optimizer"]

    stepper = Stepper(model, peers, class_weight, stage)
    _share_adapted_values(model, peers)
    stepper.build(training)
    make_inference_work(model)
    params = {"epochs": epochs, "steps": schedule.steps or training.length}
    with (
        callback_list(model, callbacks, verbose, params) as listeners,
        replaced(PythonState, first_orders=orders),
    ):
        model.history = history = keras_of(model).callbacks.History()
        history.set_model(model)
        history.set_params(listeners.params)
        loop = FitLoop(model, stepper, training, validation, schedule, listeners)
        loop.train(state or {}, evaluate, options, stage)
    behind = training if training.to_skip else None
    _finished[location] = _Finished(
        weakref.ref(model.optimizer), epochs, stage, call, orders, iterators_now, behind
    )
    return history


def _check_model(model: Any) -> None:
    if getattr(model, "optimizer", None) is None:
        raise ConfigError("`fit` takes a Keras model that has been compiled with an optimizer.")
    cluster = current_cluster()
    kinds = tf.distribute.MultiWorkerMirroredStrategy, tf.distribute.ParameterServerStrategy
    has_peers = cluster.rank is not None and len(cluster.trainers) > 1
    if has_peers and not isinstance(model.distribute_strategy, kinds):
        raise ConfigError(
            "The job has several workers, but the model knows nothing of them. "
            "Build and compile it inside `with reknit.tensorflow.strategy().scope():`."
        )


def _check_options(options: dict[str, Any]) -> None:
    known = {*inspect.signature(Options).parameters, *inspect.signature(fit).parameters}
    if name := min(options.keys() - known, default=None):
        raise ConfigError(f"`fit` has no argument {name!r}.{units.did_you_mean(name, known)}")


def _check_split(data: Any) -> None:
    if isinstance(data, tf.data.Dataset) and splits_without_a_seed(data):
        raise ConfigError(
            "This dataset is split by `take`, `skip` or `shard` after a shuffle that has no seed. "
            "Each worker and each restart would make another split, and train on held-out rows. "
            "Give that shuffle a `seed`."
        )


def _check_resizable(feed: Feed) -> None:
    context, source = current_context(), input_of(feed)
    is_buffered = isinstance(feed, BufferedRecordsFeed) and source and not source.is_solo()
    if is_buffered and context and context.full_world_size:
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and this pipeline holds back records of each worker's share, as `shuffle` "
            "and `batch` do. Leave both to `Records`, or make it with solo=True."
        )


def _location_of(directory: Location | None) -> str:
    context = current_context()
    return resolve(given) if (given := directory or (context and context.directory)) else ""


def _call_after(before: _Finished | None, model: Any, epochs: int, initial_epoch: int) -> tuple[int, int]:
    """Return this call's stage, and its number in that. Only a call that raises the total stays in one."""
    if before is None:
        return 0, 0
    trains_on = before.optimizer() is model.optimizer and epochs > before.epochs and not initial_epoch
    return (before.stage, before.call + 1) if trains_on else (before.stage + 1, 0)


def _share_adapted_values(model: Any, peers: Peers) -> None:
    """Give all workers the chief's vocabularies, bins and statistics, as the strategy does with weights."""
    if peers.size == 1:
        return
    for layer in model._flatten_layers():
        found = keras_preprocessing.adapted_values(layer), keras_preprocessing.statistics_of(layer)
        for adapted in filter(None, found):
            adapted.put(msgspec.msgpack.decode(peers.from_chief(msgspec.msgpack.encode(adapted.get()))))


def _split(data: Any, share: float) -> tuple[Any, Any]:
    rows = rows_in(data) if is_arrays(data) else 0
    if not 0 < (cut := math.floor(rows * (1 - share))) < rows:
        raise ConfigError(f"validation_split={share} needs arrays, and must leave rows on both sides.")
    return map_tensors(lambda array: array[:cut], data), map_tensors(lambda array: array[cut:], data)


def _steps_in(feed: Feed, given: int | None, name: str) -> int | None:
    if given is None and feed.length == math.inf:
        if name == "steps_per_epoch" and feed.steps_per_epoch:
            return feed.steps_per_epoch
        raise ConfigError(f"This data never ends, so `fit` needs `{name}`.")
    return given
