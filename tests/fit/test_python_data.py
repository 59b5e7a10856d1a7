"""Data whose Python code keeps generators, counters and orders, against `model.fit`."""

import functools
import importlib
import itertools
import os
import pathlib
import random
import re
import signal

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scripts import fit_cases as table

import reknit
from reknit.tensorflow.feeds.choice import feed_of
from reknit.tensorflow.peers import Peers

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")

X = np.random.RandomState(0).normal(size=(16, 4)).astype("float32")
Y = X[:, :1] * 2
SIGNATURE = tf.TensorSpec([4]), tf.TensorSpec([1])
rng, epoch = None, 0


def jitter(x):
    return x + rng.normal(size=x.shape).astype("float32")


def global_generator(keras=None, folder=None):
    global rng
    rng = np.random.default_rng(1)

    def augment(x, y):
        return tf.ensure_shape(tf.numpy_function(jitter, [x], tf.float32), x.shape), y

    return tf.data.Dataset.from_tensor_slices((X, Y)).map(augment).batch(4).prefetch(2)


def from_generator(rows):
    return tf.data.Dataset.from_generator(rows, output_signature=SIGNATURE).batch(4)


def shuffled_in_place(keras, folder):
    order, files, own = np.arange(8), [pathlib.Path(str(each)) for each in range(8, 16)], random.Random(1)

    def rows():
        np.random.shuffle(order)
        for index in *order, *(int(each.name) for each in files):
            yield X[index], Y[index]
        own.shuffle(files)

    return from_generator(rows)


def counting_epochs(keras, folder):
    global epoch
    epoch = 0

    def rows():
        global epoch
        epoch += 1
        for index in np.random.default_rng(epoch).permutation(16):
            yield X[index], Y[index]

    return from_generator(rows)


def counting_epochs_apart(keras, folder):
    passes = 0

    def rows():
        nonlocal passes
        passes += 1
        yield from zip(X + passes, Y, strict=True)

    return from_generator(rows)


class Augmenter:
    def __init__(self, keras):
        self.steps = [random.Random(1).random, np.random.RandomState(2).rand, np.random.default_rng(3).random]
        self.layer, self.generator = keras.layers.GaussianNoise(0.1, seed=1), tf.random.Generator.from_seed(1)

    def __call__(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        noise = sum(step() for step in self.steps) + self.calls / 100
        return self.layer(x, training=True) + self.generator.normal([]) + noise


def object_in_py_function(keras, folder):
    augmenter = Augmenter(keras)

    def augment(x, y):
        return tf.ensure_shape(tf.py_function(augmenter, [x], tf.float32), x.shape), y

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).map(augment)


def parsed_records(keras, folder):
    global_generator()
    (folder / "rows.txt").write_text("\n".join(map(str, range(16))))

    def parse(lines):
        rows = tf.strings.to_number(lines, tf.int32)
        x = tf.numpy_function(jitter, [tf.gather(X, rows)], tf.float32)
        return tf.ensure_shape(x, [None, 4]), tf.gather(Y, rows)

    return reknit.Records(folder / "rows.txt", global_batch_size=4, epochs=1).to_tf_dataset(parse)


def counting_batches(keras, folder):
    class Rows(keras.utils.Sequence):
        reads = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.reads += 1
            return X[index::4] + self.reads, Y[index::4]

    return Rows()


def counting_records(keras, folder):
    (folder / "rows.txt").write_text("\n".join(map(str, range(16))))
    reads = 0

    def count():
        nonlocal reads
        return np.full([4, 4], reads := reads + 1, "float32")

    def parse(lines):
        return tf.ensure_shape(tf.numpy_function(count, [], tf.float32), [4, 4]), lines

    return reknit.Records(folder / "rows.txt", global_batch_size=4, epochs=1).to_tf_dataset(parse)


def py_dataset(keras, folder):
    global_generator()

    class Rows(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.order = np.arange(16)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            rows = self.order[index::4]
            return jitter(X[rows]) + np.float32(np.random.normal()), Y[rows]

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    return Rows()


def trained(keras, make, folder, fit, preempt_at=None, **options):
    table.as_in_a_new_process()
    keras.utils.set_random_seed(3)
    model, _steps = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")

    def count(batch, logs):
        _steps.append(batch)
        if len(_steps) == preempt_at:
            signal.raise_signal(signal.SIGTERM)

    data, held_out = make(keras, folder), make(keras, folder)
    options |= {"verbose": 0, "callbacks": [keras.callbacks.LambdaCallback(on_train_batch_end=count)]}
    if make in (py_dataset, global_generator, counting_batches, counting_epochs_apart):
        options["validation_data"] = held_out
    histories = [fit(model, data, initial_epoch=at, epochs=at + 3, **options).history for at in (0, 3)]
    return [each.tolist() for each in model.get_weights()], histories


@pytest.mark.parametrize(
    ("package", "make", "options"),
    [
        ("keras", py_dataset, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("tf_keras", py_dataset, {}),
                ("keras", py_dataset, {"steps_per_epoch": 4, "validation_steps": 4}),
                ("keras", global_generator, {}),
                ("keras", shuffled_in_place, {}),
                ("tf_keras", counting_epochs, {}),
                ("keras", object_in_py_function, {}),
                ("keras", parsed_records, {}),
                ("keras", counting_batches, {}),
                ("keras", counting_epochs_apart, {}),
            ]
        ),
    ],
)
def test_it_ends_with_the_bits_of_model_fit(tmp_path, package, make, options):
    def fit(*args, **options):
        return reknit.tensorflow.fit(*args, directory=tmp_path / "run", resume="skip", **options)

    keras = importlib.import_module(package)
    for step in 6, 2, 10:
        with pytest.raises(SystemExit, match="75"):
            trained(keras, make, tmp_path, fit, step, **options)
    assert trained(keras, make, tmp_path, fit, **options) == trained(
        keras, make, tmp_path, keras.Model.fit, **options
    )


def in_calls(kind, fit, calls, preempt_at=None):
    """Train on a generator that shuffles a list of the script's. A callback shuffles another."""
    keras = importlib.import_module("keras")
    table.as_in_a_new_process()
    keras.utils.set_random_seed(3)
    model, _steps = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    files, rates, own = [*map(str, range(16))], [0.01, 0.02, 0.03, 0.04, 0.05], random.Random(1)

    def one_pass():
        own.shuffle(files)
        for rows in np.array(files, int).reshape(4, 4):
            yield X[rows], Y[rows]

    def endless():
        while True:
            yield from one_pass()

    def count(batch, logs):
        _steps.append(batch)
        if len(_steps) == preempt_at:
            signal.raise_signal(signal.SIGTERM)

    def choose_rate(epoch, logs):
        random.Random(epoch).shuffle(rates)
        model.optimizer.learning_rate = rates[0]

    generator, signature = endless(), (tf.TensorSpec([4, 4]), tf.TensorSpec([4, 1]))
    make = {
        "dataset": lambda: tf.data.Dataset.from_generator(one_pass, output_signature=signature),
        "same generator": lambda: generator,
        "new generator": endless,
    }[kind]
    options = {"steps_per_epoch": None if kind == "dataset" else 3, "verbose": 0}
    options |= {"validation_data": ((X + at, Y) for at in itertools.count()), "validation_steps": 1}
    options["callbacks"] = [
        keras.callbacks.LambdaCallback(on_train_batch_end=count, on_epoch_end=choose_rate)
    ]
    for first, last in calls:
        history = fit(model, make(), initial_epoch=first, epochs=last, **options).history
    return [each.tolist() for each in model.get_weights()], history["val_loss"][-1]


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        ("dataset", 0),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("same generator", 0), ("same generator", 2), ("new generator", 2)]
        ),
    ],
)
def test_a_second_call_goes_on_with_a_list_as_the_first_has_shuffled_it(directory, kind, first):
    fit, calls = (
        functools.partial(reknit.tensorflow.fit, directory=directory, resume="skip"),
        [(0, 2), (first, 4)],
    )
    with pytest.raises(SystemExit, match="75"):
        in_calls(kind, fit, calls, 10)
    # Between two calls, Keras drops what it has read ahead of one generator.
    alone = [(0, 2), (2, 4)] if kind == "new generator" else [(0, 4)]
    weights, loss = in_calls(kind, fit, calls)
    assert weights == in_calls(kind, importlib.import_module("keras").Model.fit, alone)[0]
    kernel, bias = map(np.array, weights)
    assert loss == pytest.approx(np.mean(((X + 3) @ kernel + bias - Y) ** 2), 1e-4)  # The fourth batch.


@pytest.mark.parametrize("package", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_the_variables_and_generators_of_callbacks_come_back(directory, package):
    keras = importlib.import_module(package)

    def trained(fit, preempt_at=None):
        table.as_in_a_new_process()
        keras.utils.set_random_seed(3)
        model, weight, _steps = (
            keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]),
            tf.Variable(1.0),
            [],
        )
        model.compile("sgd", lambda y, predicted: weight * tf.square(y - predicted))

        class Average(keras.callbacks.Callback):
            def __init__(self):
                super().__init__()
                self.copy, self.rng = (
                    keras.Sequential.from_config(model.get_config()),
                    np.random.default_rng(0),
                )

            def on_train_batch_end(self, batch, logs=None):
                for mean, each in zip(self.copy.weights, self.model.weights, strict=True):
                    mean.assign(mean + np.float32(self.rng.random()) * (each - mean))
                _steps.append(batch)
                if len(_steps) == preempt_at:
                    signal.raise_signal(signal.SIGTERM)

        anneal = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: weight.assign(weight / 2))
        fit(model, X, Y, batch_size=4, epochs=3, callbacks=[average := Average(), anneal], verbose=0)
        return [each.tolist() for each in (*model.get_weights(), *average.copy.get_weights())]

    fit = functools.partial(reknit.tensorflow.fit, directory=directory)
    with pytest.raises(SystemExit, match="75"):
        trained(fit, 6)
    assert trained(fit) == trained(keras.Model.fit)


class Meter:
    def __init__(self):
        self.losses = []


@pytest.mark.parametrize("package", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_what_callbacks_and_the_model_keep_elsewhere_comes_back(directory, package):
    keras = importlib.import_module(package)

    def trained(fit, preempt_at=None):
        global epoch
        table.as_in_a_new_process()
        keras.utils.set_random_seed(3)
        epoch, meter, center, noise = 0, Meter(), tf.Variable(0.0), tf.random.Generator.from_seed(1)

        class Centered(keras.Sequential):
            def train_step(self, data):
                center.assign(center / 2 + noise.normal([]))
                return super().train_step((data[0] * self.scale, data[1] - center))

        class Anneal(keras.callbacks.Callback):
            def on_epoch_begin(self, number, logs=None):
                self.meter = Meter()

            def on_train_batch_end(self, batch, logs=None):
                for each in meter, self.meter:
                    each.losses.append(float(logs["loss"]))
                if len(meter.losses) == preempt_at:
                    signal.raise_signal(signal.SIGTERM)

            def on_epoch_end(self, number, logs=None):
                global epoch
                epoch += 1
                self.model.scale /= epoch + sum(self.meter.losses) / 100

        model = Centered([keras.Input([4]), keras.layers.Dense(1)])
        model.scale = 1.0
        model.compile("sgd", "mse", run_eagerly=package == "keras")
        fit(model, X, Y, batch_size=4, epochs=3, callbacks=[Anneal()], verbose=0)
        return [each.tolist() for each in model.get_weights()], meter.losses, model.scale

    fit = functools.partial(reknit.tensorflow.fit, directory=directory)
    for step in 6, 7:
        with pytest.raises(SystemExit, match="75"):
            trained(fit, step)
    assert trained(fit) == trained(keras.Model.fit)


def test_a_callback_that_makes_variables_during_training_is_refused(directory):
    keras = importlib.import_module("keras")

    class Best(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.best = keras.models.clone_model(self.model)

    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(reknit.ConfigError, match="`best` has got variables"):
        reknit.tensorflow.fit(model, X, Y, callbacks=[Best()], directory=directory, verbose=0)


def taken(feed, count):
    return [np.asarray(batch[0]).tolist() for _ in range(count) if (batch := feed.take())]


@pytest.mark.parametrize("at", [5, 12])
@pytest.mark.parametrize(
    "make",
    [
        global_generator,
        shuffled_in_place,
        counting_epochs,
        object_in_py_function,
        parsed_records,
        counting_batches,
        counting_records,
    ],
)
def test_it_resumes_in_a_later_pass(tmp_path, make, at):
    def begun():
        np.random.seed(0)
        return feed_of(make(importlib.import_module("keras"), tmp_path), Peers(None), None, resume="skip")

    taken(calm := begun(), at)
    state, shared = calm.state_dict(), np.random.get_state()
    rest = taken(calm, 6)
    taken(calm, 14 - at)  # To the end of a pass, so that nothing reads ahead any more.
    (resumed := begun()).load_state_dict(state)
    np.random.set_state(shared)
    assert taken(resumed, 6) == rest


def test_a_restart_that_gets_other_batches_is_refused():
    def rows():
        for index in np.random.default_rng().permutation(16):
            yield X[index], Y[index]

    first, second = (feed_of(from_generator(rows), Peers(None), None, resume="skip") for _ in range(2))
    first.take()
    second.load_state_dict(first.state_dict())
    with pytest.raises(reknit.ConfigError, match="other batches"):
        second.take()


class Loader:
    """Counts its passes, and keeps something under `name` that no checkpoint can hold."""

    def __init__(self, name, make):
        self.name, self.make, self.passes, self.visits = name, make, 0, np.zeros(10_000, np.int8)
        self.names = np.array([*"abcdefgh"], object)
        setattr(self, name, None)
        self.images = [np.broadcast_to(np.float32(index), [2**23]) for index in range(16)]

    def __iter__(self):
        setattr(self, self.name, self.make())
        self.passes += 1
        self.visits[-1] += 1
        random.Random(self.passes).shuffle(self.images)
        np.random.RandomState(self.passes).shuffle(self.names)
        for image, name in zip(self.images[:2], self.names, strict=False):
            yield X[:4] + self.passes + self.visits[-1] + image[0] + ord(name), Y[:4]


@pytest.mark.parametrize("make", [lambda: np.zeros(2**28 + 1, np.int8), object], ids=["large", "object"])
def test_a_change_that_cannot_be_saved_is_refused_unless_it_is_marked(make):
    def begun(name, state=None):
        feed = feed_of(Loader(name, make), Peers(None), None, resume="skip")
        if state:
            feed.load_state_dict(state)
        return feed

    taken(unmarked := begun("cache"), 3)
    state = unmarked.state_dict()
    with pytest.raises(reknit.ConfigError, match="has changed `cache`"):
        unmarked.take()
    with pytest.raises(reknit.ConfigError, match="has changed `cache`"):
        begun("cache", state).take()
    taken(calm := begun("_cache"), 7)
    resumed = begun("_cache", calm.state_dict())
    assert taken(resumed, 6) == taken(calm, 6)


class Files:
    """Holds one file at a time, which is too large to save."""

    def __init__(self):
        self.number, self.rows, self.reads, self.scale = None, None, 0, 1

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index // 3 != self.number:
            self.number, self.rows = index // 3, np.full([2**17, 4], index // 3, "float32")
        self.reads += 1
        return self.rows[:4] * self.scale + self.reads, Y[:4]

    def on_epoch_end(self):
        pass


class Images(Files):
    """Loads each batch once, into memory that may hold anything."""

    def __init__(self):
        super().__init__()
        self.rows = np.random.default_rng().random([6, 2**17, 4], "float32")
        self.is_loaded = np.zeros(6, bool)

    def __getitem__(self, index):
        if not self.is_loaded[index]:
            self.rows[index], self.is_loaded[index] = index, True
        self.reads += 1
        return self.rows[index, :4] * self.scale + self.reads, Y[:4]


def begun_with(data, state=None, **options):
    feed = feed_of(data, Peers(None), None, **options)
    feed.begin_training(0, 0)
    if state:
        feed.load_state_dict(state)
    return feed


@pytest.mark.parametrize("kind", [Files, Images])
def test_a_py_dataset_loads_again_what_is_too_large_to_save(kind):
    taken(calm := begun_with(data := kind()), 4)
    data.scale = 3  # As a callback would.
    resumed = begun_with(kind(), calm.state_dict())
    assert taken(resumed, 6) == taken(calm, 6)


class Mixed(Files):
    """Each batch depends on the one before, which is too large to be taken for a counter."""

    def __getitem__(self, index):
        before, self.rows = self.rows, np.full([2**17, 4], index, "float32")
        return self.rows[:4] + (0 if before is None else before[:4]), Y[:4]


class Relabelled(Files):
    """Its hook shuffles by labels that other code has changed."""

    def __init__(self):
        self.rows = np.arange(2**19, dtype="float32").reshape(-1, 4)
        self.weights, self.table = [1.0] * 200, pd.DataFrame({"label": np.zeros(6, "float32")})

    def __getitem__(self, index):
        return self.rows[index::6][:4] * self.weights[150] + self.table.label[index], Y[:4]

    def on_epoch_end(self):
        self.rows = np.random.permutation(self.rows) * np.float32(self.weights[150])


class Visited(Files):
    def __init__(self):
        self.visits, self.rng, self.image = np.zeros(2**18), np.random.default_rng(0), None

    def __getitem__(self, index):
        self.visits[index] += 1
        self.image = object()
        return X[:4] * self.visits[index] + self.rng.random(), Y[:4]

    def on_epoch_end(self):
        self.rng = np.random.default_rng(np.random.randint(9))


@pytest.mark.parametrize("kind", [Mixed, Relabelled, Visited])
def test_a_py_dataset_gets_back_large_values_that_are_no_caches(kind):
    taken(calm := begun_with(data := kind(), resume="exact"), 9)
    if kind is Relabelled:  # As a callback would.
        data.rows[7] += 1
        data.weights[150], data.table.loc[4, "label"] = 2.0, 5.0
    taken(calm, 7)
    resumed = begun_with(kind(), calm.state_dict(), resume="exact")
    assert taken(resumed, 9) == taken(calm, 9)


class Sample:
    def __init__(self, dataset):
        self.dataset, self.seen = dataset, Meter()


class Annotated(Files):
    def __init__(self):
        self.labels = [{"boxes": np.zeros(2, "float32"), "class": -1} for _ in range(300)]
        self.samples, self.reads = [Sample(self) for _ in range(300)], 0

    def __getitem__(self, index):
        self.reads += 1
        total = sum(at * (each["class"] + each["boxes"][1]) for at, each in enumerate(self.labels))
        return X[:4] + total, Y[:4]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_change_deep_in_a_long_list_comes_back(is_shuffled):
    taken(calm := begun_with(data := Annotated(), resume="exact"), 2)
    data.labels[200]["class"], data.labels[250]["boxes"][1] = -2, 3  # As a callback would.
    if is_shuffled:
        data.labels.reverse()
    resumed = begun_with(Annotated(), calm.state_dict(), resume="exact")
    assert taken(resumed, 9) == taken(calm, 9)


@pytest.mark.parametrize("name", [pytest.param("rows", marks=pytest.mark.slow), "mapped", "samples"])
def test_one_changed_value_in_what_cannot_be_saved_is_refused(tmp_path, name):
    data = Annotated()
    if name != "samples":
        np.memmap(file := tmp_path / "rows", np.float32, "w+", shape=2**26 + 1)
        os.utime(file, (0, 0))
        setattr(data, name, np.memmap(file, "f4") if name == "mapped" else np.zeros(2**26 + 1, "f4"))
    taken(feed := begun_with(data, resume="exact"), 1)
    feed.state_dict()
    feed.check_changes()
    if name == "samples":
        data.samples[200].seen.losses.append(1.0)
    else:
        getattr(data, name)[123_457] = 1
    feed.state_dict()
    with pytest.raises(reknit.ConfigError, match=f"has changed `{name}`"):
        feed.check_changes()


@pytest.mark.slow
def test_one_changed_row_of_a_large_variable_outside_the_model_comes_back(directory):
    keras = importlib.import_module("keras")

    def trained(fit, preempt_at=None):
        table.as_in_a_new_process()
        keras.utils.set_random_seed(3)
        bank = tf.Variable(tf.zeros([2**19, 4]))

        class Remembering(keras.Sequential):
            def train_step(self, data):
                bank.scatter_nd_add([[1]], data[0][:1])
                return super().train_step((data[0] + bank[1], data[1]))

        model = Remembering([keras.Input([4]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: batch == preempt_at and signal.raise_signal(signal.SIGTERM)
        )
        fit(model, X, Y, batch_size=4, callbacks=[stop], verbose=0)
        return [each.tolist() for each in model.get_weights()]

    fit = functools.partial(reknit.tensorflow.fit, directory=directory)
    with pytest.raises(SystemExit, match="75"):
        trained(fit, 1)
    assert trained(fit) == trained(keras.Model.fit)


def test_looking_at_a_py_dataset_leaves_it_as_it_was():
    begun_with(data := Visited())
    assert not data.visits.any()


class Wrapper(Files):
    def __init__(self, name):
        self.name = name
        setattr(self, name, itertools.count())

    def __getitem__(self, index):
        return X[:4] + next(getattr(self, self.name)), Y[:4]


def test_a_py_dataset_that_reads_an_iterator_is_refused_unless_it_is_marked():
    with pytest.raises(reknit.ConfigError, match="reads from `numbers`"):
        begun_with(Wrapper("numbers"), resume="exact").take()
    assert begun_with(Wrapper("_numbers"), resume="exact").take()


def test_a_restart_is_refused_if_the_hooks_make_other_rows_than_those_that_were_too_large_to_save():
    class Unseeded(Relabelled):
        def on_epoch_end(self):
            self.rows = np.random.default_rng().permutation(self.rows) + np.random.random()

    taken(calm := begun_with(Unseeded(), resume="exact"), 8)
    with pytest.raises(reknit.ConfigError, match="has changed `rows`"):
        begun_with(Unseeded(), calm.state_dict(), resume="exact").take()


def test_the_iterator_of_an_image_data_generator_resumes(monkeypatch):
    # The tests' processes hide SciPy from Keras while that loads.
    module = importlib.import_module("tf_keras.src.preprocessing.image")
    monkeypatch.setattr(module, "scipy", importlib.import_module("scipy"), raising=False)

    def begun(state=None):
        images = importlib.import_module("tf_keras").preprocessing.image.ImageDataGenerator()
        return begun_with(images.flow(X.reshape(16, 2, 2, 1), Y, batch_size=4, seed=1), state, resume="exact")

    taken(calm := begun(), 7)
    resumed = begun(calm.state_dict())
    assert taken(resumed, 6) == taken(calm, 6)


def test_a_py_dataset_that_shuffles_its_files_without_a_seed_gets_its_first_order():
    class Shuffled(Files):
        def __init__(self):
            self.names = [str(each) for each in np.random.default_rng().permutation(24)]
            self.labels = np.array(self.names, "float32")

        def __getitem__(self, index):
            return np.array(self.names[index::6], "float32"), self.labels[index::6]

        def on_epoch_end(self):
            self.names.reverse()

    tf.random.set_seed(None)
    taken(calm := begun_with(Shuffled()), 9)
    resumed = begun_with(Shuffled(), calm.state_dict())
    assert taken(resumed, 9) == taken(calm, 9)


def test_an_object_that_is_loaded_on_first_use_is_not_refused():
    class Tokens:
        tokenizer = None

        def __iter__(self):
            self.tokenizer = self.tokenizer or re.compile("a")
            yield from zip(np.split(X, 4), np.split(Y, 4), strict=True)

    taken(calm := begun_with(Tokens(), resume="skip"), 7)
    resumed = begun_with(Tokens(), calm.state_dict(), resume="skip")
    assert taken(resumed, 6) == taken(calm, 6)


def test_a_counter_of_validation_data_comes_back_unless_training_shares_it():
    def begun():
        training, held_out = Files(), Files()
        training.shared = held_out.shared = []
        return held_out, begun_with(training), begun_with(held_out)

    data, training, validation = begun()
    taken(validation, 7)
    data.shared.append(1)
    state = validation.validation_state(training)
    data, _, resumed = begun()
    resumed.load_validation_state(state, None)
    assert (data.reads, data.shared) == (6, [])


def endless_records(folder):
    def parse(lines):
        index = tf.strings.to_number(lines, tf.int32)
        return tf.gather(X, index), tf.gather(Y, index)

    (folder / "held-out.txt").write_text("\n".join(map(str, range(16))))
    return reknit.Records(folder / "held-out.txt", global_batch_size=2, epochs=None).to_tf_dataset(parse)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda _: ((X + count, Y) for count in itertools.count()),
        endless_records,
        lambda folder: endless_records(folder).shuffle(3, seed=1),
    ],
    ids=["generator", "records", "buffered records"],
)
def test_endless_validation_data_goes_on_after_a_restart(tmp_path, make):
    def history(name, preempt_at=None):
        held_out = make(tmp_path)
        fit = functools.partial(reknit.tensorflow.fit, directory=tmp_path / name, resume="skip")
        keras, options = (
            importlib.import_module("keras"),
            {"validation_data": held_out, "validation_steps": 3},
        )
        return trained(keras, counting_epochs, tmp_path, fit, preempt_at, **options)

    with pytest.raises(SystemExit, match="75"):
        history("stopped", 18)
    assert history("stopped") == history("calm")
