"""A table of Keras scripts, which a job runs with `fit` and a test with `model.fit`.

Each case builds everything anew, as a new process would. Usage: fit_cases.py KERAS CASE...
"""

import contextlib
import functools
import importlib
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import reknit
from reknit.errors import EXIT_PREEMPTED
from reknit.tensorflow.step_loops import StepLoops

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(25, 4)).astype("float32")  # The last batch of 8 has one row.
Y = X[:, :3].argmax(1).astype("int32")
LENGTHS = np.resize([6, 6, 5, 6, 1, 0, 2, 1], (27, 1))
TOKENS = np.where(np.arange(6) < LENGTHS, RANDOM.randint(1, 5, (27, 6)), 0)
TAGS = RANDOM.randint(0, 3, (27, 6))
WEIGHTS = np.resize([5, 5, 1, 1, 0.2, 0, 0.5, 0.1], (6, 27)).T.astype("float32")
WORDS = np.resize(["ant", "bee", "cat", "dog", "eel"], (24, 1))
ARRAYS = {"batch_size": 8, "epochs": 2, "shuffle": False}
ROWS, COINS = 24, 1000
CASES = {}
HOOKS = [
    ("on_epoch_begin", 1),
    ("on_train_batch_begin", 1),
    ("on_test_begin", 1),
    ("on_test_batch_begin", 4),
    ("on_test_batch_end", 2),
    ("on_test_end", 1),
    ("on_epoch_end", 1),
    ("on_train_batch_end", 2),
]


def case(function=None, *, preempt=(("on_train_batch_end", 6),), also_calm=False):
    """Add a case. Each entry of `preempt` ends one launch, at that call of that hook.

    With `also_calm`, it also runs undisturbed, and must end with the same bits.
    """
    if function is None:
        return functools.partial(case, preempt=preempt, also_calm=also_calm)
    CASES[function.__name__] = function, preempt, also_calm
    return function


class Script:
    """What a case needs to know of how it is run."""

    def __init__(self, keras, folder, fit):
        self.keras, self.layers, self.folder, self.fit = keras, keras.layers, folder, fit
        self.is_keras3 = keras.__name__ == "keras"
        self.is_resumed = self.is_keras_alone = False
        self.rank = int(os.environ.get("RANK", 0))
        self.scope = contextlib.nullcontext
        self.total = lambda own: own

    def compiled(self, model, optimizer, loss, **options):
        values = np.random.RandomState(1)
        for weight in model.trainable_weights:
            weight.assign(values.normal(size=weight.shape).astype("float32") / 2)
        model.compile(optimizer, loss, **options)
        return model

    def classifier(self, optimizer, *, layers=(), **dense):
        with self.scope():
            hidden = self.layers.Dense(5, "tanh", **dense)
            stack = [
                self.keras.Input([4]),
                hidden,
                *(make() for make in layers),
                self.layers.Dense(3, "softmax"),
            ]
            loss = "sparse_categorical_crossentropy"
            return self.compiled(self.keras.Sequential(stack), optimizer(), loss, metrics=["accuracy"])

    def counts(self, data, width=ROWS, optimizer=None, **options):
        """Return how often each example was trained on, which the model's weights count."""
        with self.scope():
            count = self.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            model = self.keras.Sequential([self.keras.Input([width]), count])
            model.compile(optimizer() if optimizer else self.keras.optimizers.SGD(1.0), self.minus_sum())
        self.fit(model, data, epochs=2, **options)
        held = sum(np.asarray(each) / 4 for each in getattr(model.optimizer, "_accumulated_gradients", ()))
        return {"counts": (model.get_weights()[0] - held).ravel()}

    def minus_sum(self):
        class MinusSum(self.keras.losses.Loss):
            def call(self, y, predicted):
                return -predicted

        return MinusSum(reduction="sum")

    def records(self, finish=lambda ids: ids, size=6, **options):
        (file := self.folder / f"rows-{self.rank}" / "rows.txt").parent.mkdir(exist_ok=True)
        file.write_text("\n".join(map(str, range(ROWS))))
        records = reknit.Records(file, global_batch_size=size, shuffle=True, epochs=1, **options)
        return records.to_tf_dataset(lambda lines: finish(tf.strings.to_number(lines, tf.int32)))


def one_hot(ids):
    return tf.one_hot(ids, ROWS), tf.cast(ids, tf.float32)[:, None]


def outcome(model, history):
    weights = [np.asarray(each).ravel() for each in model.trainable_weights]
    return {"weights": np.concatenate(weights), "epochs": history.epoch} | history.history


@case
def unseeded_shuffles(script):
    files = tf.data.Dataset.range(4).shuffle(4)
    sloppy = {"num_parallel_calls": 2, "deterministic": False}
    rows = files.interleave(lambda file: tf.data.Dataset.range(file, ROWS, 4), 2, **sloppy)
    augmented = rows.map(lambda row: row + tf.random.uniform([], 0, 1, tf.int64))
    return script.counts(augmented.shuffle(ROWS).batch(6).map(one_hot).prefetch(2))


def with_coins(script):
    """Return an augmentation that tosses coins for each row in each of the ways that scripts do."""
    dropout, generator = script.layers.Dropout(0.5), tf.random.Generator.from_seed(1)
    toss = tf.function(lambda: tf.random.uniform([COINS]) < 0.5)

    def augment(ids):
        ones = tf.ones([tf.size(ids), COINS])
        heads = [
            tf.random.normal(tf.shape(ones)) < 0,
            dropout(ones, training=True) > 0,
            generator.uniform(tf.shape(ones)) < 0.5,
            tf.map_fn(
                lambda row: tf.cond(row % 2 == 0, toss, lambda: ~toss()), ids, fn_output_signature=tf.bool
            ),
        ]
        return tf.cast(tf.concat(heads, 1), tf.float32), one_hot(ids)[1]

    return augment


def tosses(script, data, **options):
    """Each weight counts heads in 48 tosses. Their variance is 12 only if all tosses are independent."""
    heads = script.counts(data, 4 * COINS, **options)["counts"].reshape(4, COINS)
    # Under Keras they are not: the threads of a parallel `map` read the same seed.
    return {"is independent": (abs(heads.var(1) - 12) < 2.4) | script.is_keras_alone, "random": heads.ravel()}


@case(preempt=[("on_train_batch_end", 3), ("on_train_batch_end", 2)], also_calm=True)
def augmentation_in_map(script):
    data = tf.data.Dataset.range(12).batch(6).map(with_coins(script), 2).repeat().prefetch(2)
    return tosses(script, data, steps_per_epoch=4)


@case(also_calm=True)
def augmentation_of_records(script):
    return tosses(script, script.records().map(with_coins(script)))


@case(also_calm=True)
def augmentation_of_buffered_records(script):
    return tosses(script, script.records().unbatch().batch(3).map(with_coins(script)))


@case(also_calm=True)
def augmentation_while_parsing(script):
    return tosses(script, script.records(with_coins(script)))


def shapeless(script, data):
    """Keras 3 needs the shapes, so it gets them."""

    def load(ids):
        return tuple(tf.numpy_function(lambda each: each, [part], tf.float32) for part in one_hot(ids))

    return script.counts(data.map(one_hot if script.is_keras_alone else load), resume="skip")


@case
def batches_of_unknown_rank(script):
    return shapeless(script, tf.data.Dataset.range(ROWS).shuffle(ROWS).batch(7))


@case
def records_of_unknown_rank(script):
    return shapeless(script, script.records()) | {
        "again": shapeless(script, script.records().skip(0))["counts"]
    }


@case(preempt=[("on_train_batch_end", 29)])
def accumulated_gradients(script):
    """The gradients do not depend on the weights, so timing changes nothing unless some get lost."""
    data = tf.data.Dataset.range(ROWS).repeat(4).batch(1).map(one_hot)
    return script.counts(
        data, optimizer=lambda: script.keras.optimizers.SGD(1.0, gradient_accumulation_steps=4)
    )


@case(preempt=())
def data_that_differs_between_workers(script):
    order = np.random.RandomState(script.rank).permutation(ROWS)
    return script.counts(tf.data.Dataset.from_tensor_slices(order).batch(7).map(one_hot))


@case(preempt=[("on_train_batch_end", 2), ("on_train_batch_end", 4)])
def py_dataset_that_shuffles_itself(script):
    class Rows(script.keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.order, self.generator = np.random.default_rng().permutation(ROWS), np.random.default_rng()
            self.x = np.eye(ROWS)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.x[self.order[index::4]], np.zeros((6, 1))

        def on_epoch_end(self):
            np.random.shuffle(self.order)
            self.x = self.generator.permutation(self.x)

    return script.counts(Rows())


@case
def sparse_rows(script):
    with script.scope():
        stack = [script.keras.Input([4], sparse=True), script.layers.Dense(1)]
        model = script.compiled(script.keras.Sequential(stack), script.keras.optimizers.SGD(0.1), "mse")
    rows = tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(X * (X > 0)), X[:, :1]))
    return outcome(model, script.fit(model, rows.batch(8), epochs=2))


@case
def records_shuffled_and_batched_again(script):
    kept = script.records().unbatch().filter(lambda row: row % 5 > 0)
    return script.counts(kept.shuffle(8).batch(2).map(one_hot).prefetch(2))


@case
def records_of_a_table(script):
    ids = np.arange(ROWS)
    file = script.folder / f"rows-{script.rank}" / "rows.parquet"
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": ids, "copies": [[each] * (1 + each % 3) for each in ids]}), file)
    records = reknit.Records(file, global_batch_size=7, shuffle=True, epochs=1, last_batch="short")

    def parse(batch):
        return tf.reduce_sum(tf.one_hot(batch["copies"], ROWS), 1), one_hot(batch["id"])[1]

    return script.counts(records.to_tf_dataset(parse))


@case(preempt=[("on_train_batch_end", 1), ("on_train_batch_end", 4)])
def records_of_which_one_worker_drops_batches(script):
    """What is dropped depends on the workers, so this returns only what must hold for any number."""

    def finish(records):
        return records.filter(lambda ids: tf.reduce_min(ids) > 2).ignore_errors().map(one_hot).prefetch(2)

    counts = script.counts(finish(script.records()))["counts"]
    read = sum(rows.numpy().sum(0) for rows, _ in finish(script.records()).repeat(2))
    return {"trained on what all read": all(counts == script.total(read)), "most": counts.max()}


@case(preempt=[("on_train_batch_end", 2), ("on_train_batch_end", 2)])
def records_filtered_by_one_reader(script):
    kept = script.records().filter(lambda ids: tf.reduce_min(ids) > 0).ignore_errors()
    return script.counts(kept.map(one_hot))


@case(also_calm=True)
def dropout_and_noise(script):
    class Coins(script.layers.Layer):
        def call(self, inputs):
            rows, units = tf.shape(inputs)[0], inputs.shape[1]
            heads = [
                tf.random.uniform([rows, units]) < 0.5,
                tf.random.categorical(tf.zeros([rows, 2]), units) == 0,
                tf.random.gamma([rows, units], 1.0) < np.log(2),
                tf.random.poisson([rows, units], np.log(2)) == 0,
                tf.reshape(tf.random.shuffle(tf.range(rows * units)) % 2 == 0, [rows, units]),
            ]
            return tf.concat([inputs * tf.cast(each, tf.float32) for each in heads], 1)

    with script.scope():
        inputs = script.keras.Input([1000])
        noisy = script.layers.Concatenate()([script.layers.Dropout(0.5)(inputs) / 2, Coins()(inputs)])
        count = script.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = script.keras.Model(inputs, count(noisy))
        model.compile(script.keras.optimizers.SGD(1.0), script.minus_sum())
    script.fit(model, np.ones((16, 1000)), np.zeros((16, 1)), batch_size=2, shuffle=False)
    # Each weight counts heads in 16 tosses. Their variance is 4 only if all tosses are independent.
    heads = model.get_weights()[0].reshape(-1, 1000)
    return {"is independent": abs(heads.var(1) - 4) < 0.8, "random": heads.ravel()}


@case(preempt=())
def masks_and_weights(script):
    keras, names = script.keras, ["mean", "sum", "weighted", "function"]
    entropy = functools.partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)

    def of_the_batch(y, predicted):
        y = tf.cast(y, tf.float32)
        return tf.reduce_sum(predicted[..., 0] ** 2 * y) / tf.reduce_sum(y)

    with script.scope():
        tokens = keras.Input([6], dtype="int32")
        embedded = script.layers.Embedding(5, 4, mask_zero=True)(tokens)
        outputs = [script.layers.Dense(3, name=name)(embedded) for name in names[:3]]
        outputs.append(script.layers.Dense(3, name="function")(script.layers.Embedding(5, 4)(tokens)))
        weighted = entropy(reduction="mean_with_sample_weight") if script.is_keras3 else entropy()
        losses = [entropy(), entropy(reduction="sum"), weighted, of_the_batch]
        metrics = {"mean": ["accuracy"], "sum": [], "weighted": ["accuracy"], "function": [of_the_batch]}
        model = script.compiled(
            keras.Model(tokens, outputs), keras.optimizers.SGD(0.5), losses,
            loss_weights=[1, 0.02, 1, 1], weighted_metrics=[metrics[name] for name in names[:3]] + [[]],
            metrics=[[], [], [], metrics["function"]],
        )  # fmt: skip
    weights = (WEIGHTS, WEIGHTS, WEIGHTS, WEIGHTS[:, 0] if script.is_keras3 else None)
    data = tf.data.Dataset.from_tensor_slices((TOKENS, (TAGS,) * 4, weights))
    history = script.fit(model, data.batch(9), epochs=2, validation_data=data.take(16).batch(8))
    # Keras itself weights each output's loss by the shape that it happened to trace for.
    of_outputs = tuple(f"{name}_loss" for name in names)
    return {key: each for key, each in outcome(model, history).items() if not key.endswith(of_outputs)}


@case(preempt=())
def own_train_step(script):
    """As on keras.io: the loss mixes one of Keras's with means of the script's own, and goes to a tracker."""
    keras = script.keras

    class Twins(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.tracker = script.layers.Dense(2), keras.metrics.Mean(name="total")
            self.dense.build((None, 4))

        def train_step(self, batch):
            ((left, right),) = batch
            with tf.GradientTape() as tape:
                one, other = self.dense(left), self.dense(right)
                loss = self.compute_loss(y=right[:, :2], y_pred=one) + tf.reduce_mean((one - other) ** 2)
                loss += tf.nn.scale_regularization_loss(tf.nn.l2_loss(self.dense.kernel))
            weights = self.dense.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.tracker.update_state(loss, sample_weight=tf.shape(left)[0])
            return {"total": self.tracker.result()}

        def call(self, pair):
            return self.dense(pair[0])

    with script.scope():
        model = script.compiled(Twins(), keras.optimizers.SGD(0.1), "mse")
    return outcome(model, script.fit(model, [X[:19], X[6:]], **ARRAYS))


@case
def optimizer_options(script):
    options = {"global_clipnorm": 0.5, "use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3}
    options |= {"gradient_accumulation_steps": 3} if script.is_keras3 else {}
    model = script.classifier(
        lambda: script.keras.optimizers.AdamW(0.05, weight_decay=0.1, **options),
        kernel_regularizer="l2",
        activity_regularizer="l2",
        kernel_constraint=script.keras.constraints.MaxNorm(1.0),
    )
    history = script.fit(model, X, Y, class_weight={0: 1.0, 1: 3.0, 2: 0.5}, **ARRAYS | {"epochs": 3})
    scores = model.evaluate(X[:24], Y[:24], batch_size=8, verbose=0)
    result = {"evaluate": scores, "predict": model.predict(X, verbose=0)}
    return outcome(model, history) | result | script.last_checkpoint(model)


@case(preempt=[("on_train_batch_end", 2)], also_calm=True)
def groups_of_steps(script):
    """The last batch has one row, and the parts of the records' last batch differ in size."""
    with script.scope():
        stack = [script.keras.Input([4]), script.layers.Dense(3, "softmax")]
        model = script.compiled(
            script.keras.Sequential(stack), script.keras.optimizers.Adam(0.05),
            "sparse_categorical_crossentropy", steps_per_execution=5,
        )  # fmt: skip
    with mock.patch.object(StepLoops, "run", autospec=True, side_effect=StepLoops.run) as calls:
        history = script.fit(model, X, Y, validation_data=(X[:24], Y[:24]), **ARRAYS | {"batch_size": 2})
        data = script.records(size=5, last_batch="short").map(
            lambda ids: (tf.gather(X, ids), tf.gather(Y, ids))
        )
        if script.is_keras_alone:  # tf_keras must know the length.
            data = data.apply(tf.data.experimental.assert_cardinality(5))
        script.fit(model, data, initial_epoch=2, epochs=4)
    has_groups = script.is_keras_alone or max(len(each.args[-1]) for each in calls.call_args_list) > 1
    return outcome(model, history) | {"has groups": has_groups}


@case
def loss_scaling(script):
    keras = script.keras
    options = {"initial_scale": 3.0, "dynamic_growth_steps": 2}
    model = script.classifier(
        lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.5), **options)
    )
    return outcome(model, script.fit(model, X[:24], Y[:24], **ARRAYS | {"epochs": 3}))


@case(preempt=())
def synchronized_batch_normalization(script):
    normalization = functools.partial(script.layers.BatchNormalization, synchronized=True)
    model = script.classifier(lambda: script.keras.optimizers.SGD(0.1, clipnorm=0.5), layers=[normalization])
    x, y = np.concatenate([X, X[:2]]), np.concatenate([Y, Y[:2]])
    return outcome(model, script.fit(model, x, y, **ARRAYS))


@case
def preprocessing_layers(script):
    keras, layers, numbers = script.keras, script.layers, 100 + 20 * X[:24]

    def build(is_other):
        """A restart, or another worker, may get its vocabulary in another order and adapt to other rows."""
        words, rows = (np.unique(WORDS)[::-1], numbers[:9]) if is_other else (np.unique(WORDS), numbers)
        with contextlib.nullcontext() if script.is_keras3 else script.scope():  # tf_keras insists on it.
            lookup = layers.StringLookup(vocabulary=words.tolist())
            text = layers.TextVectorization(output_mode="tf_idf")
            text.set_vocabulary(words.tolist(), np.arange(1.0, 6.0) * (2 if is_other else 1))
            bins = layers.Discretization(num_bins=3, output_mode="multi_hot")
        if script.is_keras3:
            bins.adapt(rows)
        else:  # Its `adapt` fails on several workers.
            bins.bin_boundaries = np.quantile(rows, [1 / 3, 2 / 3]).tolist()
        with script.scope():
            normalization = layers.Normalization()
            normalization.build((None, 4))
            if not script.is_resumed:
                normalization.set_weights([rows.mean(0), rows.var(0), np.array(0)])
                normalization.finalize_state()
            word, number = keras.Input([1], dtype="string"), keras.Input([4])
            embedded = layers.Flatten()(layers.Embedding(6, 2)(lookup(word)))
            features = [embedded, layers.Flatten()(text(word)), normalization(number), tf_float(bins(number))]
            model = keras.Model((word, number), layers.Dense(1)(layers.Concatenate()(features)))
            return script.compiled(model, keras.optimizers.SGD(0.02), "mse")

    tf_float = layers.Lambda(lambda value: tf.cast(value, tf.float32), output_shape=(3,))
    model = build(is_other=script.is_resumed or script.rank)
    data = tf.data.Dataset.from_tensor_slices(((WORDS, numbers), X[:24, :1])).batch(8)
    return outcome(model, script.fit(model, data, epochs=3))


@case(preempt=HOOKS, also_calm=True)
def callbacks(script):
    keras, is_keras3 = script.keras, script.is_keras3

    class Score(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.steps, self.losses = 0, []

        def on_epoch_begin(self, epoch, logs=None):
            bias = self.model.layers[0].bias
            bias.assign(np.asarray(bias) * 0.9)

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1

        def on_epoch_end(self, epoch, logs):
            self.losses.append(logs["loss"])
            logs["score"] = self.steps + sum(self.losses)

    model = script.classifier(lambda: keras.optimizers.SGD(0.3, 0.5, use_ema=True, ema_momentum=0.5))
    own = [
        *([keras.callbacks.SwapEMAWeights()] if is_keras3 else []),
        Score(),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.TerminateOnNaN(),
        keras.callbacks.ModelCheckpoint(
            f"{script.folder}/{{epoch}}.weights.h5", save_best_only=True, save_weights_only=True
        ),
        keras.callbacks.CSVLogger(script.folder / "log.csv"),
        keras.callbacks.TensorBoard(str(script.folder / "board"), write_graph=False),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(twice=2 * logs["loss"])),
    ]
    if not script.rank:
        (script.folder / "log.csv").unlink(missing_ok=True)  # As on a new host.
    worsening = X[:24], (Y[:24] + 1) % 3
    options = ARRAYS | {"epochs": 20, "validation_data": worsening, "validation_batch_size": 6}
    result = outcome(model, script.fit(model, X[:24], Y[:24], callbacks=own, **options))
    if not script.rank:
        result["csv"] = np.loadtxt(script.folder / "log.csv", delimiter=",", skiprows=1)
        result["files"] = sorted(int(each.name.split(".")[0]) for each in script.folder.glob("*.h5"))
    return result | script.last_checkpoint(model)


@case(preempt=[("on_train_batch_end", 2), ("on_test_batch_end", 2)], also_calm=True)
def stateful_recurrence(script):
    keras, rows = script.keras, X[:24].reshape(12, 2, 4)
    stack = [keras.Input([2, 4], batch_size=3), script.layers.SimpleRNN(2, stateful=True)]
    model = script.compiled(keras.Sequential(stack), keras.optimizers.SGD(0.1), "mse")
    data = tf.data.Dataset.from_tensor_slices((rows, rows[:, 0, :2])).batch(3, drop_remainder=True)
    return outcome(model, script.fit(model, data, epochs=2, validation_data=data))


@case(preempt=[("on_train_batch_end", 8)])
def two_stages(script):
    keras = script.keras
    model = script.classifier(lambda: keras.optimizers.Adam(0.05))

    def compile_with(optimizer, trainable):
        model.layers[0].trainable = trainable
        with script.scope():
            model.compile(optimizer(0.05), "sparse_categorical_crossentropy")

    compile_with(keras.optimizers.Adam, trainable=False)
    frozen = outcome(model, script.fit(model, X[:24], Y[:24], keep=1, validation_split=0.3, **ARRAYS))
    compile_with(keras.optimizers.RMSprop, trainable=True)
    later = ARRAYS | {"initial_epoch": 2, "epochs": 4}
    tuned = outcome(model, script.fit(model, X[:24], Y[:24], keep=1, **later))
    return tuned | script.last_checkpoint(model) | {f"frozen {name}": each for name, each in frozen.items()}


def run(name, script):
    script.keras.utils.set_random_seed(0)
    if name in ("unseeded_shuffles", "records_shuffled_and_batched_again"):
        tf.random.set_seed(None)
    result = CASES[name][0](script)
    return {key: np.asarray(value, float).ravel().tolist() for key, value in result.items()}


def as_in_a_new_process():
    importlib.import_module("reknit.tensorflow.fitting")._finished.clear()
    importlib.import_module("reknit.worker.resume")._runs_left.clear()


def with_keras_alone(name, keras, folder):
    def fit(model, *args, resume=None, keep=None, **options):
        return model.fit(*args, verbose=0, **options)

    folder.mkdir(parents=True, exist_ok=True)
    script = Script(importlib.import_module(keras), folder, fit)
    script.is_keras_alone = True
    script.last_checkpoint = lambda model: {"saved": np.concatenate(model.get_weights(), None)}
    return run(name, script)


def with_reknit(name, keras, strategy, folder, preemptions):
    def fit(model, *args, callbacks=(), **options):
        options |= {"directory": folder / "run", "callbacks": [*callbacks, preempter], "verbose": 0}
        return reknit.tensorflow.fit(model, *args, **options)

    def total(own):
        if strategy.num_replicas_in_sync == 1:
            return own
        return strategy.reduce("SUM", strategy.run(lambda: tf.constant(own)), None).numpy()

    def last_checkpoint(model):
        fresh = script.classifier(keras.optimizers.SGD)
        with reknit.Checkpoints(folder / "run") as checkpoints:
            checkpoints.restore({"model": fresh}, only="model", skip="model/optimizer")
        return {"saved": np.concatenate(fresh.get_weights(), None)}

    def preempt_at(hook, number):
        _calls = []

        def count(*args, **options):
            _calls.append(hook)
            if len(_calls) == number:
                signal.raise_signal(signal.SIGTERM)

        (callback := keras.callbacks.LambdaCallback()).__dict__[hook] = count
        return callback

    folder.mkdir(parents=True, exist_ok=True)
    for launch, (hook, number) in enumerate([*preemptions, ("on_train_begin", None)]):
        as_in_a_new_process()
        script, preempter = Script(keras, folder, fit), preempt_at(hook, number)
        script.scope, script.last_checkpoint, script.total = strategy.scope, last_checkpoint, total
        script.is_resumed = launch > 0
        try:
            result = run(name, script)
        except SystemExit as ending:
            if ending.code != EXIT_PREEMPTED:
                raise
        else:
            assert number is None, f"{name} was not preempted at {hook}"
    return result


def check(name, results, expected):
    """Hold the results against Keras's, and those of a preempted run against those of a calm one."""
    got = results["preempted"]
    assert results.get("calm", got) == got, name
    assert got.keys() == expected.keys(), name
    for key in got.keys() - {"random"}:
        np.testing.assert_allclose(got[key], expected[key], 1e-5, 1e-5, err_msg=f"{name}: {key}")


def results_of(name, keras, strategy):
    _, preemptions, also_calm = CASES[name]
    results = {"preempted": with_reknit(name, keras, strategy, Path(name, "preempted"), preemptions)}
    if also_calm:
        results["calm"] = with_reknit(name, keras, strategy, Path(name, "calm"), ())
    return results


if __name__ == "__main__":
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})  # It only takes time.
    strategy, keras = reknit.tensorflow.strategy(), importlib.import_module(sys.argv[1])
    importlib.import_module("reknit.tensorflow.epochs")._HEED_SIGNALS_EVERY = 3
    importlib.import_module("reknit.tensorflow.step_loops")._SECONDS = 1000
    for name in sys.argv[2:]:
        print("case", name)
        results = results_of(name, keras, strategy)
        Path(name, f"{os.environ['RANK']}.json").write_text(json.dumps(results))
