"""`fit` in this process, where a callback's exception stands for a crash."""

import contextlib
import importlib
import json
import signal
import time

import numpy as np
import pytest
import tensorflow as tf
from scripts import fit_cases as table

import reknit
from reknit.cluster.tf_config import current_cluster
from reknit.tensorflow.feeds.choice import feed_of
from reknit.tensorflow.feeds.iterated import DatasetFeed
from reknit.tensorflow.feeds.pipelines import with_repeatable_order
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.strategies import default_communication

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(70, 4)).astype("float32")
Y = (X[:, 0] > X[:, 1]).astype("int32")
RANDOM_IMAGE = RANDOM.uniform(size=(16, 16, 3)).astype("float32")


class Crash(Exception):
    pass


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return importlib.import_module(request.param)


@pytest.fixture
def keras3():
    return importlib.import_module("keras")


def build(keras):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, "softmax")])
    model.set_weights([np.random.RandomState(1).normal(size=each.shape) for each in model.weights])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def crashing(keras, after):
    _seen = []

    def count(batch, logs):
        _seen.append(batch)
        if len(_seen) == after:
            raise Crash

    return keras.callbacks.LambdaCallback(on_train_batch_end=count)


def train(keras, directory, arguments, crashes=()):
    """Each launch builds everything anew, as a new process would."""
    for after in *crashes, None:
        table.as_in_a_new_process()
        tf.random.set_seed(None)
        model, options = build(keras), {"epochs": 3, "verbose": 0} | arguments()
        options["callbacks"] = [*options.get("callbacks", ()), crashing(keras, after)]
        try:
            history = reknit.tensorflow.fit(model, directory=directory, save_every=1, **options)
        except Crash:
            continue
        assert after is None
    return [each.tolist() for each in model.get_weights()], history.history


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def unseeded(**options):
    tf.random.set_seed(None)
    return rows().shuffle(len(X), **options)


def generated():
    signature = tf.TensorSpec([4]), tf.TensorSpec([], tf.int32)
    return tf.data.Dataset.from_generator(lambda: zip(X, Y, strict=True), output_signature=signature)


def records(folder, **options):
    (folder / "rows.txt").write_text("".join(f"{index}\n" for index in range(len(X))))

    def parse(lines):
        indexes = tf.strings.to_number(lines, tf.int32)
        return tf.gather(X, indexes), tf.gather(Y, indexes)

    return reknit.Records(folder / "rows.txt", global_batch_size=16, shuffle=True, **options).to_tf_dataset(
        parse
    )


@pytest.mark.parametrize(
    ("keras", "name"),
    [
        ("keras", "stateful_recurrence"),
        ("tf_keras", "stateful_recurrence"),
        ("keras", "augmentation_in_map"),
        ("keras", "batches_of_unknown_rank"),
    ],
    indirect=["keras"],
)
def test_cases_of_the_table_in_one_process(keras, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("reknit.tensorflow.epochs._HEED_SIGNALS_EVERY", 3)
    results = table.results_of(name, keras, tf.distribute.get_strategy())
    table.check(name, results, table.with_keras_alone(name, keras.__name__, tmp_path))


SOURCES = {
    "arrays": lambda _: {"x": X, "y": Y, "batch_size": 16},
    "dataset": lambda _: {"x": rows().shuffle(70).batch(16).prefetch(2)},
    "endless": lambda _: {"x": rows().shuffle(70, seed=1).repeat().batch(16), "steps_per_epoch": 5},
    "passes across epochs": lambda _: {"x": rows().shuffle(70, seed=1).batch(20), "steps_per_epoch": 5},
    "generator": lambda _: {
        "x": ((X[at : at + 9 + at % 2], Y[at : at + 9 + at % 2]) for at in range(60)),
        "steps_per_epoch": 5,
        "resume": "skip",
    },
    "records": lambda folder: {"x": records(folder)},
    "records by the epoch": lambda folder: {"x": records(folder, epochs=1, last_batch="short")},
}


@pytest.mark.parametrize("source", SOURCES)
def test_it_resumes_in_mid_epoch_and_at_its_end(keras3, tmp_path, monkeypatch, source):
    # A periodic save is skipped while another is in flight, and these must fall on known steps.
    monkeypatch.setattr("reknit.worker.save_scheduler.SaveScheduler._is_any_busy", lambda *_: False)

    def arguments():
        return SOURCES[source](tmp_path) | {"validation_data": (X[:20], Y[:20])}

    calm = train(keras3, tmp_path / "calm", arguments)
    assert train(keras3, tmp_path / "crashed", arguments, crashes=[3, 4, 3]) == calm
    assert train(keras3, tmp_path / "crashed", arguments) == calm
    assert len(calm[1]["val_loss"]) == 3


def test_data_that_cannot_be_saved_needs_a_choice(keras3, directory):
    for data in generated().batch(16), iter([(X, Y)]):
        with pytest.raises(reknit.ConfigError, match=r'resume="skip".*resume="restart"'):
            reknit.tensorflow.fit(build(keras3), data, directory=directory)
    train(keras3, directory, lambda: {"x": generated().batch(16), "resume": "restart"}, crashes=[8])
    assert reknit.Checkpoints(directory).committed()[-1] > 15


def test_restart_goes_back_to_the_start_of_the_epoch_and_no_further(keras3, tmp_path):
    def arguments():
        return {"x": generated().repeat().batch(8), "steps_per_epoch": 3, "resume": "restart", "epochs": 2}

    train(keras3, tmp_path, arguments, crashes=[6])
    state = {"data": keras3.callbacks.Callback()}
    state["data"].state_dict, state["data"].load_state_dict = dict, state.update
    reknit.Checkpoints(tmp_path).restore(state, only="data")
    assert (state["taken"], state["epoch_start"]) == (6, (0, 6))


def test_a_model_without_call_keeps_all_its_optimizers(keras3, tmp_path):
    class Pair(keras3.Model):
        def __init__(self):
            super().__init__()
            self.net, self.own_optimizer = build(keras3), keras3.optimizers.Adam(0.1)
            self.net.optimizer = None

        def train_step(self, rows):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.net(rows[:, :4])[:, 0])
            self.own_optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
            return {"score": loss}

    def fit(name, epochs):
        table.as_in_a_new_process()
        (model := Pair()).compile()
        reknit.tensorflow.fit(model, X, epochs=epochs, directory=tmp_path / name, verbose=0)
        return model.net.get_weights()[0].tolist()

    fit("resumed", 1)
    assert fit("resumed", 2) == fit("calm", 2)


def test_a_py_dataset_is_shuffled(keras3, directory):
    tf.random.set_seed(
        None
    )  # In a seeded script, `fit` also reads the first batches once more, as Keras does.

    class Batches(keras3.utils.PyDataset):
        num_batches = 7

        def __getitem__(self, index):
            seen.append(index)
            return X[index::7], Y[index::7]

    seen = []
    reknit.tensorflow.fit(build(keras3), Batches(), epochs=2, directory=directory, verbose=0)
    assert sorted(seen[:7]) == sorted(seen[7:]) == list(range(7))
    assert seen[:7] != seen[7:]


def test_a_second_fit_that_raises_the_total_trains_on(keras3, directory):
    model = build(keras3)
    for epochs in 1, 2:
        history = reknit.tensorflow.fit(model, X, Y, epochs=epochs, directory=directory, verbose=0)
    assert history.epoch == [0, 1]
    assert int(model.optimizer.iterations) == 6


def test_the_best_epoch_is_kept_by_a_score_that_a_callback_adds(keras3, directory):
    tf.random.set_seed(None)  # The scores depend on the order, and an earlier test may have set a seed.
    keep = reknit.Keep(last=1, best="score")
    score = keras3.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(score=logs["val_loss"]))
    options = {
        "batch_size": 16,
        "epochs": 3,
        "validation_data": (X, 1 - Y),
        "callbacks": [score],
        "verbose": 0,
    }
    reknit.tensorflow.fit(build(keras3), X, Y, directory=directory, keep=keep, **options)
    assert reknit.Checkpoints(directory).committed() == [5, 15]


def test_a_signal_in_a_long_validation_is_heeded(keras3, tmp_path):
    def arguments(*callbacks):
        return {"x": X, "y": Y, "validation_data": rows().batch(1), "callbacks": callbacks}

    seen = []
    preempt = keras3.callbacks.LambdaCallback(
        on_test_batch_end=lambda batch, logs: (seen.append(batch), signal.raise_signal(signal.SIGTERM))
    )
    with pytest.raises(SystemExit, match="75"):
        train(keras3, tmp_path / "run", lambda: arguments(preempt))
    assert len(seen) < len(X)
    assert train(keras3, tmp_path / "run", arguments) == train(keras3, tmp_path / "calm", arguments)


def test_init_from_takes_the_weights_alone(keras3, tmp_path):
    weights, _ = train(keras3, tmp_path / "first", lambda: {"x": X, "y": Y})
    model, seen = build(keras3), []
    look = keras3.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seen.append(model.get_weights()[0].tolist())
    )
    reknit.tensorflow.fit(
        model, X, Y, directory=tmp_path / "next", init_from=tmp_path / "first", callbacks=[look]
    )
    assert seen == weights[:1]
    assert int(model.optimizer.iterations) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda keras: {"x": rows().repeat().batch(4)}, "needs `steps_per_epoch`"),
        (lambda keras: {"x": rows()}, r"Add `.batch\(SIZE\)`"),
        (lambda keras: {"x": X, "y": Y[:5]}, "differ in their number of rows"),
        (lambda keras: {"x": rows().batch(4), "batch_size": 4}, "`batch_size` is for arrays"),
        (lambda keras: {"x": X, "y": Y, "epochs": 0}, "epochs must be"),
        (lambda keras: {"x": iter([(X, Y)]), "epochs": 2, "resume": "skip"}, "can be read only once"),
        (lambda keras: {"x": X, "y": Y, "callbacks": [keras.callbacks.BackupAndRestore("b")]}, "by itself"),
        (lambda keras: {"x": X, "y": Y, "epoch": 1}, "has no argument 'epoch'"),
        (lambda keras: {"x": X.tolist(), "y": Y.tolist()}, "NumPy arrays"),
        (lambda keras: {"x": X, "y": Y, "validation_data": rows().batch(99, True)}, "gave no batch"),
        (lambda keras: {"x": unseeded(reshuffle_each_iteration=False).skip(9).batch(4)}, "another split"),
        (lambda keras: {"x": unseeded().batch(4).cache().take(9)}, "another split"),
    ],
)
def test_mistakes_are_named(keras3, directory, arguments, message):
    with pytest.raises(reknit.ConfigError, match=message):
        reknit.tensorflow.fit(build(keras3), directory=directory, **arguments(keras3))


def test_a_callback_that_shares_a_name_with_one_of_keras_keeps_just_the_same_fields(keras3, directory):
    class ModelCheckpoint(keras3.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.best = getattr(self, "best", 0) + 1

    for epochs in 1, 2:
        table.as_in_a_new_process()
        own = ModelCheckpoint()
        reknit.tensorflow.fit(build(keras3), X, Y, epochs=epochs, callbacks=[own], directory=directory)
    assert own.best == 2


@pytest.mark.parametrize("data", [lambda: (X, Y), lambda: (unseeded().batch(32),)], ids=["arrays", "dataset"])
def test_each_stage_has_an_order_of_its_own(keras3, directory, data):
    tf.random.set_seed(None)
    model, losses = build(keras3), set()
    model.optimizer.learning_rate = 0.0
    for _ in range(2):
        history = reknit.tensorflow.fit(model, *data(), steps_per_epoch=1, directory=directory, verbose=0)
        losses.add(history.history["loss"][0])
    assert len(losses) == 2


def as_py_dataset(arrays):
    class Rows(importlib.import_module("keras").utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.x, self.y = arrays

        def __len__(self):
            return len(self.x) // 10

        def __getitem__(self, index):
            return self.x[10 * index :][:10], self.y[10 * index :][:10]

    return {"x": Rows()}


KINDS = {
    "arrays": lambda arrays: {"x": arrays[0], "y": arrays[1], "batch_size": 10},
    "dataset": lambda arrays: {"x": tf.data.Dataset.from_tensor_slices(arrays).batch(10)},
    "PyDataset": as_py_dataset,
}


@pytest.mark.parametrize(
    "kind", ["arrays", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("dataset", "PyDataset"))]
)
def test_a_restart_with_another_split_is_refused_and_a_new_run_may_take_it(keras3, tmp_path, kind):
    def arguments():
        rows = np.random.default_rng().permutation(len(X))[:50]
        return KINDS[kind]((X[rows], Y[rows])) | {"epochs": 1}

    with pytest.raises(reknit.ConfigError, match="The training data has changed"):
        train(keras3, tmp_path / "old", arguments, crashes=[3])
    table.as_in_a_new_process()
    model, options = build(keras3), {"init_from": tmp_path / "old", "only": "model", "verbose": 0}
    reknit.tensorflow.fit(model, directory=tmp_path / "new", **arguments(), **options)
    assert int(model.optimizer.iterations) in (1 + 5, 2 + 5)  # The crash may have overtaken a save.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "PyDataset"])
def test_arrays_that_a_restart_shuffles_anew_train_in_their_first_order(keras3, tmp_path, kind):
    def trained(name, seeds, crashes):
        def arguments():
            rows = np.random.default_rng(next(seeds)).permutation(np.arange(80) % len(X))
            return KINDS[kind]((X[rows], Y[rows])) | {"epochs": 2}

        return train(keras3, tmp_path / name, arguments, crashes)

    np.testing.assert_equal(trained("crashed", iter(range(3)), [4, 7]), trained("calm", iter([0]), []))


@pytest.mark.parametrize(
    "kind", ["arrays", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("dataset", "PyDataset"))]
)
def test_a_restart_with_one_other_row_is_refused(keras3, directory, kind):
    rows = np.arange(200) % len(X)
    launches = iter([rows, np.where(np.arange(200) == 1, 0, rows)])

    def arguments():
        own = next(launches)
        return KINDS[kind]((X[own], Y[own])) | {"epochs": 1}

    with pytest.raises(reknit.ConfigError, match="The training data has changed"):
        train(keras3, directory, arguments, crashes=[3])


@pytest.mark.slow
def test_a_call_that_trains_on_may_have_other_data_but_must_get_it_again(keras3, directory):
    def script(second, crash_after=None):
        table.as_in_a_new_process()
        model, options = build(keras3), {"directory": directory, "save_every": 1, "verbose": 0}
        reknit.tensorflow.fit(model, X[:30], Y[:30], batch_size=5, **options)
        callbacks = [crashing(keras3, crash_after)]
        reknit.tensorflow.fit(
            model, X[second], Y[second], batch_size=5, epochs=2, callbacks=callbacks, **options
        )
        return int(model.optimizer.iterations)

    with pytest.raises(Crash):
        script(slice(30, 70), 5)
    with pytest.raises(reknit.ConfigError, match="The training data has changed"):
        script(slice(20, 60))
    assert script(slice(30, 70)) == 6 + 8


def test_branches_of_one_shuffle_stay_aligned():
    shuffled = unseeded(reshuffle_each_iteration=False)
    both = tf.data.Dataset.zip(shuffled.map(lambda x, y: x), shuffled.map(lambda x, y: x))
    np.testing.assert_array_equal(*next(iter(with_repeatable_order(both.batch(len(X)), 0))))


def test_a_split_of_a_filled_cache_stays_as_it_is():
    cached = tf.data.Dataset.range(20).shuffle(20, seed=1)
    list(cached)
    order = list((cached := cached.cache()).as_numpy_iterator())
    assert list(with_repeatable_order(cached.take(9), 0).as_numpy_iterator()) == order[:9]


class Wrapped(type(tf.data.Dataset.range(1).take(1))):
    """A step that does not keep its argument, and so cannot be built again."""

    def __init__(self, rows):
        super().__init__(rows, -1)


def drawing_from_a_generator(rows):
    generator = tf.random.Generator.from_seed(0)
    return rows.map(lambda row: row + generator.normal([]))


def interleaved(**options):
    return lambda rows: rows.interleave(tf.data.Dataset.from_tensors, num_parallel_calls=2, **options)


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (drawing_from_a_generator, "draws from a generator"),
        (lambda rows: rows.filter(lambda row: tf.random.uniform([]) < 0.9), "has no seed"),
        (lambda rows: rows.map(tf.abs, 2, deterministic=False), "may change the order"),
        (interleaved(deterministic=False), "may change the order"),
        (interleaved(), None),
        (lambda rows: rows.filter(lambda row: tf.random.uniform([], seed=1) < 0.9), None),
    ],
)
def test_a_pipeline_that_cannot_be_rebuilt_is_refused_if_a_restart_would_read_other_batches(step, problem):
    tf.random.set_seed(None)
    rows = step(tf.data.Dataset.from_tensor_slices(X))
    DatasetFeed(rows.batch(8), Peers(None), "skip", 0)
    with pytest.raises(reknit.ConfigError, match=problem) if problem else contextlib.nullcontext():
        DatasetFeed(Wrapped(rows).batch(8), Peers(None), "skip", 0)


def test_parallel_steps_are_made_to_keep_their_order():
    def slow_first(row):
        return tf.numpy_function(lambda each: time.sleep(0 if each else 0.2) or each, [row], tf.int64)

    sloppy = tf.data.Dataset.range(4).map(slow_first, 4, deterministic=False)
    assert list(with_repeatable_order(sloppy, 0).as_numpy_iterator()) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("own", "on_host", "workers", "expected"),
    [(1, 8, 8, "NCCL"), (4, 8, 2, "NCCL"), (1, 1, 1, "NCCL"), (1, 1, 2, "AUTO"), (0, 0, 2, "AUTO")],
)
def test_workers_with_gpus_of_their_own_use_nccl(monkeypatch, own, on_host, workers, expected):
    addresses = [f"{host}:{2000 + index}" for host in "ab" for index in range(workers)]
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind] * own)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [kind] * on_host)
    assert default_communication(current_cluster()).implementation.name == expected


@pytest.mark.parametrize("step", [lambda data: data.filter(lambda x, y: True), lambda data: data.skip(1)])
def test_records_resume_from_a_checkpoint_that_has_only_counted_their_batches(tmp_path, step):
    def feed():
        peers = Peers(tf.distribute.get_strategy())
        return feed_of(step(records(tmp_path, epochs=1)), peers, None, resume="skip")

    calm, resumed = feed(), feed()
    while calm.take() is not None:
        pass
    calm.take()
    resumed.load_state_dict({"passes": 1, "taken": 1, "epoch_start": (1, 0)})
    np.testing.assert_array_equal(resumed.take()[0], calm.take()[0])


def augmented(augment, seed=0, resume="skip"):
    """Return what becomes of four equal images, which is the same in any number of threads."""
    images = tf.data.Dataset.from_tensors(RANDOM_IMAGE).repeat(4).map(augment, 4)
    feed = feed_of(images.batch(4), Peers(None), None, seed=seed, resume=resume)
    return tf.nest.map_structure(np.asarray, feed.take())


def test_an_image_and_its_mask_are_augmented_alike(keras):
    first, second = (keras.layers.RandomRotation(0.4, seed=7) for _ in range(2))

    def augment(image):
        crops = [tf.image.random_crop(image, [3, 3, 3], seed=1) for _ in range(2)]
        return first(image, training=True), second(image, training=True), *crops

    turned, turned_mask, cropped, cropped_mask = augmented(augment)
    np.testing.assert_array_equal(turned, turned_mask)
    np.testing.assert_array_equal(cropped, cropped_mask)
    assert len(np.unique(turned, axis=0)) == 4
    assert len(np.unique(cropped, axis=0)) > 1


def distorted_crop(image):
    begin, size, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image), tf.zeros([1, 0, 4]), use_image_if_no_bounding_boxes=True
    )
    return tf.image.resize(tf.slice(image, begin, size), [8, 8])


def beside_other_state(keras):
    lookup, scales = keras.layers.StringLookup(vocabulary=["a"]), tf.Variable([1.0, 2.0])
    return lambda image: image * tf.gather(scales, lookup("a")) + tf.random.normal([])


def one_of_two(image):
    branches = [lambda: tf.image.random_hue(image, 0.3), lambda: tf.image.random_brightness(image, 0.3)]
    return tf.switch_case(tf.random.uniform([], 0, 2, tf.int32), branches)


@pytest.mark.parametrize(
    "make",
    [
        lambda keras: distorted_crop,
        lambda keras: one_of_two,
        lambda keras: keras.layers.Pipeline([keras.layers.RandomFlip(), keras.layers.RandomZoom(0.3)]),
        beside_other_state,
    ],
)
def test_augmentation_differs_between_rows_and_repeats_with_the_seed(keras3, make):
    augment = make(keras3)
    images = augmented(augment)
    assert len(np.unique(images, axis=0)) == 4
    np.testing.assert_array_equal(
        augmented(augment, resume="skip" if make is beside_other_state else "exact"), images
    )
    assert not np.array_equal(augmented(augment, seed=1), images)


@pytest.mark.parametrize(("is_shared", "seed"), [(True, 0), (False, 0), (False, None)])
def test_a_generator_without_shapes_loses_no_batch(is_shared, seed):
    def rows():
        yield from np.random.permutation(6)[:, None]

    def begun():
        np.random.seed(seed)
        shared = rows()
        dataset = tf.data.Dataset.from_generator((lambda: shared) if is_shared else rows, tf.int64)
        feed = feed_of(dataset, Peers(None), None, resume="skip")
        assert feed.spec.shape.rank == 1
        return feed

    calm = begun()
    seen = [int(calm.take()[0]) for _ in range(2)]
    state = calm.state_dict()
    seen += [int(calm.take()[0]) for _ in range(4)]
    assert sorted(seen) == list(range(6))
    (resumed := begun()).load_state_dict(state)
    assert [int(resumed.take()[0]) for _ in range(4)] == seen[2:]
