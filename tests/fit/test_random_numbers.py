"""What `fit` draws in one process: the numbers of `model.fit`, and the same ones after a restart."""

import functools
import importlib
import itertools
import random
import signal

import numpy as np
import pytest
import tensorflow as tf
from scripts import fit_cases as table

import reknit
from reknit.tensorflow.feeds.choice import feed_of
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.step_loops import StepLoops
from reknit.tensorflow.steps import Stepper

X = np.random.RandomState(0).normal(size=(22, 4)).astype("float32")
Y = X[:, :1] * 2


def noisy_model(keras):
    seeds = np.random.default_rng(0)

    class Noise(keras.layers.Layer):
        def call(self, inputs):  # As Keras's backend does in the variational autoencoder on keras.io.
            return inputs + tf.random.normal(tf.shape(inputs), seed=int(seeds.integers(10**6))) / 10

    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.3), Noise(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([4]), *layers])
    model.compile("sgd", "mse")
    return model


def trained(keras, arguments, directory=None, preempt_at=None):
    """Return the weights and the epochs. Without a directory, Keras trains alone."""
    table.as_in_a_new_process()
    keras.utils.set_random_seed(3)
    model, _steps = noisy_model(keras), []

    def count(batch, logs):
        _steps.append(batch)
        if len(_steps) == preempt_at:
            signal.raise_signal(signal.SIGTERM)

    options = arguments() | {"epochs": 3, "verbose": 0}
    options["callbacks"] = [keras.callbacks.LambdaCallback(on_train_batch_end=count)]
    if directory:
        history = reknit.tensorflow.fit(model, directory=directory, **options)
    else:
        history = model.fit(**{name: each for name, each in options.items() if name != "resume"})
    return [each.tolist() for each in model.get_weights()], history.epoch


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def in_python(data, *, has_shape=True):
    def jitter(x):
        return x + np.float32(np.random.normal() + random.random()) + tf.random.uniform([])

    def augment(x, y):
        jittered = tf.py_function(jitter, [x], tf.float32)
        return tf.ensure_shape(jittered, x.shape) if has_shape else jittered, y

    return data.map(augment)


def augmented():
    noise = tf.function(lambda x: x + tf.random.normal(tf.shape(x)) / 10)

    def augment(x, y):
        image = tf.image.random_flip_left_right(tf.reshape(tf.random.shuffle(x), [2, 2, 1]))
        if tf.random.uniform([]) < 0.5:
            image = tf.image.random_brightness(image, 0.2)
        return noise(noise(tf.reshape(image, [4]))), y

    return rows().shuffle(22).map(augment).batch(6).map(lambda x, y: (noise(x), y)).prefetch(2)


def drifting(data):
    def drift(offset, row):
        return offset + tf.random.uniform([]) / 100, (row[0] + offset, row[1])

    return data.scan(0.0, drift)


def chosen_at_random():
    def copies(x, y):
        return tf.data.Dataset.from_tensors((x, y)).repeat(tf.random.uniform([], 1, 4, tf.int64))

    kept = rows().shuffle(22).filter(lambda x, y: tf.random.uniform([]) < 0.7)
    return kept.flat_map(copies).interleave(copies, 2).batch(12)


DATA = {
    "augmented": lambda: {"x": augmented(), "validation_data": augmented().skip(1)},
    "scan": lambda: {"x": drifting(rows().shuffle(22)).batch(6)},
    "chosen at random": lambda: {"x": chosen_at_random()},
    "augmented and repeated": lambda: {
        "x": augmented().repeat().prefetch(8),
        "steps_per_epoch": 5,
        "validation_data": drifting(chosen_at_random().unbatch()).repeat().batch(6),
        "validation_steps": 12,
    },
    "cached": lambda: {"x": rows().shuffle(22).cache().shuffle(5).batch(6)},
    "augmented and cached": lambda: {"x": augmented().cache().repeat(), "steps_per_epoch": 5},
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 6},
    "shuffle": lambda: {"x": rows().shuffle(22).batch(6)},
    "arrays that run out": lambda: {"x": X, "y": Y, "batch_size": 6, "steps_per_epoch": 3},
    "a shuffle that runs out": lambda: {"x": rows().shuffle(22).batch(6), "steps_per_epoch": 3},
    "shuffled twice": lambda: {"x": rows().shuffle(22).shuffle(5).batch(6)},
    "unknown length": lambda: {"x": rows().shuffle(22, seed=1).filter(lambda x, y: x[0] > -2).batch(6)},
    "endless": lambda: {"x": rows().shuffle(22).repeat().batch(6), "steps_per_epoch": 5},
    "py_function": lambda: {"x": in_python(rows()).batch(4).prefetch(2), "resume": "skip"},
}
QUICK = [("keras", "arrays"), ("keras", "augmented"), ("tf_keras", "a shuffle that runs out")]


@pytest.mark.parametrize(
    ("package", "name"),
    [
        pytest.param(package, name, marks=() if (package, name) in QUICK else pytest.mark.slow)
        for package in ("keras", "tf_keras")
        for name in DATA
    ],
)
def test_a_seeded_script_ends_with_the_bits_of_model_fit(directory, package, name):
    keras = importlib.import_module(package)
    if package == "tf_keras":
        keras.backend.experimental.disable_tf_random_generator()
    with pytest.raises(SystemExit, match="75"):
        trained(keras, DATA[name], directory, preempt_at=2 if "out" in name else 7)
    assert trained(keras, DATA[name], directory) == trained(keras, DATA[name])


class OwnStep(tf.data.Dataset):
    """A step that `fit` cannot rebuild."""

    def __init__(self, given):
        self._parts = [given]
        super().__init__(given._variant_tensor)

    def _inputs(self):
        return self._parts

    @property
    def element_spec(self):
        return self._parts[0].element_spec


def in_two_stages(keras, make, fit, options, preempt_at=None):
    table.as_in_a_new_process()
    keras.utils.set_random_seed(3)
    model, data, _hooks = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]), make(), []
    model.compile("sgd", "mse", steps_per_execution=options.get("steps_per_execution", 1))
    next(iter(data))

    class Decay(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.1 / (1 + batch)

        def on_train_batch_end(self, batch, logs=None):
            self.model.layers[0].bias.assign([batch / 10])
            _hooks.append(batch)
            if len(_hooks) == preempt_at:
                signal.raise_signal(signal.SIGTERM)

    for first in 0, 2:
        steps = options.get("steps_per_epoch")
        fit(
            model,
            data,
            initial_epoch=first,
            epochs=first + 2,
            steps_per_epoch=steps,
            callbacks=[Decay()],
            verbose=0,
        )
    return [each.tolist() for each in model.get_weights()]


STAGES = {
    "shuffle": (lambda: rows().shuffle(22).batch(6), {}),
    "shuffled twice": (lambda: rows().shuffle(22).batch(6).shuffle(4), {}),
    "cached": (lambda: rows().shuffle(22).cache().batch(6), {}),
    "all steps given": (lambda: rows().shuffle(22).batch(6), {"steps_per_epoch": 4}),
    "not rebuilt": (lambda: OwnStep(rows().shuffle(22)).batch(6), {}),
    "not rebuilt, skipped": (lambda: OwnStep(rows().shuffle(22)).batch(6), {"resume": "skip"}),
    "groups of steps": (lambda: rows().shuffle(22).batch(3), {"steps_per_execution": 3}),
    "endless groups": (lambda: rows().repeat().batch(3), {"steps_per_execution": 3, "steps_per_epoch": 7}),
}


@pytest.mark.parametrize(
    ("package", "name"),
    [
        pytest.param(
            package, name, marks=() if (package, name) == ("keras", "groups of steps") else pytest.mark.slow
        )
        for package in ("keras", "tf_keras")
        for name in STAGES
    ],
)
def test_stages_after_a_look_at_the_data_end_with_the_bits_of_model_fit(directory, package, name):
    keras, (make, options) = importlib.import_module(package), STAGES[name]
    fit = functools.partial(reknit.tensorflow.fit, directory=directory, resume=options.get("resume", "exact"))
    for count in 2, 10 if name == "cached" else 7:
        with pytest.raises(SystemExit, match="75"):
            in_two_stages(keras, make, fit, options, count)
    assert in_two_stages(keras, make, fit, options) == in_two_stages(keras, make, keras.Model.fit, options)


@pytest.mark.parametrize("package", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_groups_of_steps_run_in_few_calls_and_resume_from_any_save(directory, monkeypatch, package):
    keras, sizes, run = importlib.import_module(package), [], StepLoops.run
    monkeypatch.setattr("reknit.tensorflow.step_loops._SECONDS", 1000)
    monkeypatch.setattr(StepLoops, "run", lambda *args: sizes.append(len(args[-1])) or run(*args))

    def trained(fit, preempt_at=None):
        table.as_in_a_new_process()
        keras.utils.set_random_seed(3)
        model, _hooks = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]), []
        model.compile("sgd", "mse", steps_per_execution=8)

        def note(batch, logs):
            _hooks.append(batch)
            if len(_hooks) == preempt_at:
                signal.raise_signal(signal.SIGTERM)

        data, callbacks = rows().take(21).batch(2), [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
        history = fit(model, data, epochs=2, validation_data=data, callbacks=callbacks, verbose=0)
        return [each.tolist() for each in model.get_weights()], history.history

    fit = functools.partial(reknit.tensorflow.fit, directory=directory, save_every=7, keep=None)
    with pytest.raises(SystemExit, match="75"):
        trained(fit, preempt_at=2)
    assert trained(fit) == trained(keras.Model.fit)
    assert len(sizes) < sum(sizes) / 1.5
    with reknit.Checkpoints(directory) as checkpoints:
        assert checkpoints.committed()[:3] == [7, 11, 14]


def validated(keras, is_split, steps, fit, preempt_at=None, steps_per_epoch=None, then=lambda data: data):
    """Return what two stages score, and the order that the script gets after them."""
    table.as_in_a_new_process()
    keras.utils.set_random_seed(3)
    model, _calls = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]), itertools.count(1)
    model.compile("sgd", "mse")
    data = rows().shuffle(22)
    held_out = (data if is_split else rows().shuffle(22)).skip(12).batch(4)
    options = {"validation_data": held_out, "validation_steps": steps, "verbose": 0}
    options["steps_per_epoch"], epochs = steps_per_epoch, 4 if steps_per_epoch else 2
    options["callbacks"] = [
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: (
                next(_calls) == preempt_at and signal.raise_signal(signal.SIGTERM)
            )
        )
    ]
    training = then(data.take(12)).batch(4)
    stages = [fit(model, training, initial_epoch=at, epochs=at + epochs, **options) for at in (0, epochs)]
    return [each.history for each in stages], next(iter(held_out))[1].numpy().tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("package", "steps", "resume"),
    [("keras", 1, "skip"), ("keras", 2, "exact"), ("keras", 3, "exact"), ("tf_keras", 3, "exact")],
)
def test_a_shuffle_that_validation_shares_has_the_orders_of_model_fit_in_short_epochs(
    directory, package, steps, resume
):
    keras, fit = (
        importlib.import_module(package),
        functools.partial(reknit.tensorflow.fit, directory=directory, resume=resume),
    )
    for count in 2, 3:
        with pytest.raises(SystemExit, match="75"):
            validated(keras, True, None, fit, count, steps)
    assert validated(keras, True, None, fit, None, steps) == validated(
        keras, True, None, keras.Model.fit, None, steps
    )


def looked_at(data):
    next(iter(data))
    return data.shuffle(5)


AFTER_A_SPLIT = {
    "a further shuffle": (lambda data: data.shuffle(5).map(lambda x, y: (noise(x), y)), None),
    "a shuffle after a look": (looked_at, None),
    "unknown length": (lambda data: data.filter(lambda x, y: True), 2),
    "a further shuffle in short epochs": (lambda data: data.shuffle(5), 2),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("package", "name"), [*(("keras", each) for each in AFTER_A_SPLIT), ("tf_keras", "a further shuffle")]
)
def test_each_shuffle_has_the_orders_of_model_fit_whoever_else_reads_it(directory, package, name):
    keras, (then, steps) = importlib.import_module(package), AFTER_A_SPLIT[name]
    fit = functools.partial(reknit.tensorflow.fit, directory=directory)
    for count in 4, 5:
        with pytest.raises(SystemExit, match="75"):
            validated(keras, True, None, fit, count, steps, then)
    assert validated(keras, True, None, fit, None, steps, then) == validated(
        keras, True, None, keras.Model.fit, None, steps, then
    )


@pytest.mark.slow
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize(("is_split", "steps"), [(False, None), (False, 2), (True, None), (True, 2)])
def test_shuffled_validation_data_has_the_orders_of_model_fit(directory, package, is_split, steps):
    keras = importlib.import_module(package)
    fit = functools.partial(reknit.tensorflow.fit, directory=directory)
    for count in 4, 6:
        with pytest.raises(SystemExit, match="75"):
            validated(keras, is_split, steps, fit, count)
    assert validated(keras, is_split, steps, fit) == validated(keras, is_split, steps, keras.Model.fit)


def test_arrays_keep_the_order_of_a_checkpoint_from_before_they_followed_keras():
    tf.random.set_seed(0)
    old, new = (feed_of((X, Y), Peers(None), 6, shuffle=True) for _ in range(2))
    new.follow_keras(noisy_model(importlib.import_module("keras")), None)
    old.take()
    new.load_state_dict({"passes": 0, "taken": 1, "epoch_start": (0, 0), "batch_size": 6})
    np.testing.assert_array_equal(new.take()[0], old.take()[0])


def noise(row):
    return tf.cast(row, tf.float32) + tf.random.uniform([])


def inner(file):
    return tf.data.Dataset.range(6 * file, 6 * file + 6)


def with_a_layer(files):
    layer = importlib.import_module("keras").layers.GaussianNoise(0.01, seed=1)

    def augment(row):
        return layer(tf.cast(row, tf.float32) + 0.5, training=True)

    return files.flat_map(lambda file: inner(file).map(augment, 2)).batch(4)


def twice_nested(files):
    def read(file):
        return inner(file).flat_map(lambda row: tf.data.Dataset.from_tensors(row).map(noise))

    return files.interleave(read, 2).batch(4)


def from_text(files):
    def parse(row, line):
        return {"a": noise(row), "b": tf.strings.split([line])}

    def read(file):
        lines = tf.data.Dataset.zip(inner(file), tf.data.TextLineDataset(__file__).take(6))
        return lines.shuffle(3, seed=1).map(parse, tf.data.AUTOTUNE).prefetch(1)

    return files.interleave(read, 2).map(lambda row: row["a"]).batch(4)


def filtered_at_random(files):
    return files.flat_map(inner).repeat(2).filter(lambda row: tf.random.uniform([]) < 0.5).batch(4)


PIPELINES = {
    "interleave": lambda files: files.interleave(lambda file: inner(file).map(noise), 2, 1, 2).batch(4),
    "files of text": from_text,
    "layer": with_a_layer,
    "twice nested": twice_nested,
    "inner shuffle": lambda files: files.flat_map(lambda file: inner(file).shuffle(6)).batch(4),
    "map_and_batch": lambda files: files.flat_map(inner).apply(tf.data.experimental.map_and_batch(noise, 4)),
    "filter": filtered_at_random,
    "scan": lambda files: files.flat_map(inner).scan(0, lambda seen, row: (seen + 1, noise(row))).batch(4),
}


def rest_of_pass(feed):
    batches = []
    while (batch := feed.take()) is not None:
        batches += np.ravel(tf.nest.flatten(batch)[0]).tolist()
    return batches


@pytest.mark.parametrize("resume", ["exact", pytest.param("skip", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PIPELINES)
def test_draws_anywhere_in_a_pipeline_resume(name, resume):
    tf.random.set_seed(None)
    calm, resumed = (
        feed_of(PIPELINES[name](tf.data.Dataset.range(4)), Peers(None), None, resume=resume) for _ in "ab"
    )
    first = rest_of_pass(calm)
    calm.take()
    resumed.load_state_dict(calm.state_dict())
    assert (rest := rest_of_pass(resumed)) == rest_of_pass(calm) != first[4:]
    assert rest_of_pass(resumed) == rest_of_pass(calm)
    assert rest
    if name != "filter":
        assert sorted(map(int, first)) == list(range(24))
        assert len({each % 1 for each in first}) == (1 if name == "inner shuffle" else 24)


def records_parsed_in_python(folder):
    (folder / "rows.txt").write_text("\n".join(map(str, range(24))))

    def parse(lines):
        jittered = tf.numpy_function(lambda: np.random.random(4), [], tf.float64)
        return tf.strings.to_number(lines, tf.float64) + tf.ensure_shape(jittered, [4])

    return reknit.Records(folder / "rows.txt", global_batch_size=4, epochs=1).to_tf_dataset(parse)


@pytest.mark.parametrize(
    "make",
    [
        lambda _: in_python(rows()).batch(2).prefetch(4),
        lambda _: in_python(rows(), has_shape=False).batch(2).prefetch(4),
        records_parsed_in_python,
    ],
    ids=["map", "map without shapes", "parse"],
)
def test_python_code_in_a_pipeline_draws_the_same_after_a_restart(tmp_path, make):
    def read(folder, steps):
        table.as_in_a_new_process()
        importlib.import_module("keras").utils.set_random_seed(0)
        state = {"data": feed_of(make(tmp_path), Peers(None), None, resume="skip"), "seen": []}
        assert state["data"].spec is not None
        with reknit.Run(state, directory=tmp_path / folder) as run:
            for _ in run.steps(steps):
                state["seen"].append(np.ravel(tf.nest.flatten(state["data"].take())[0]).tolist())
        return state["seen"]

    read("resumed", 2)
    assert read("resumed", 6) == read("calm", 6)


@pytest.mark.parametrize(("ranks", "saved_by", "totals"), [(2, 3, [6, 0]), (2, 1, [2, 0]), (1, 2, [4])])
def test_after_a_change_of_size_the_metrics_are_the_sum_over_the_old_ranks(ranks, saved_by, totals):
    keras = importlib.import_module("keras")
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    def stepper(rank, size):
        peers = Peers(None)
        peers.rank, peers.size, peers.is_chief = rank, size, not rank
        return Stepper(model, peers)

    model.metrics[0].update_state(2.0)
    states = [stepper(rank, saved_by).state_dict() for rank in range(saved_by)]
    for rank in range(ranks):
        stepper(rank, ranks).load_states(states)
        assert float(model.metrics[0].total) == totals[rank]
