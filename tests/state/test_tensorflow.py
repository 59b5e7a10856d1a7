import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import reknit
from reknit import StateError
from reknit.state.keras_models import optimizers_of

from support.checkpoints import restore, round_trip, save

INPUTS = np.random.default_rng(0).random((8, 4), dtype=np.float32)


@pytest.fixture
def tf():
    return importlib.import_module("tensorflow")


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    module = importlib.import_module(request.param)
    if request.param == "tf_keras":
        module.backend.experimental.enable_tf_random_generator()
    return module


def build(keras, seed, width=8):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    inner = keras.Sequential([layers.Dense(width), layers.BatchNormalization(), layers.Dropout(0.5)])
    return keras.Sequential([keras.Input([4]), inner, layers.Dense(2)])


def train(tf, state, steps):
    model = state["model"]
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(INPUTS, training=True) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        state["optimizer"].apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return state


def assert_same_weights(first, second):
    for one, other in zip(first.weights, second.weights, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


@pytest.mark.parametrize("kind", ["adam", "loss scale", "legacy"])
def test_a_fresh_model_and_optimizer_train_on_identically(directory, tf, keras, kind):
    if kind == "legacy" and keras.__name__ == "keras":
        pytest.skip("Keras 3 has no legacy optimizers")

    def state(seed):
        optimizer = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).Adam(0.1 + seed)
        wrapped = keras.mixed_precision.LossScaleOptimizer(optimizer) if kind == "loss scale" else optimizer
        return {"optimizer": wrapped, "model": build(keras, seed)}

    original = train(tf, state(0), 2)
    resumed = round_trip(directory, original, state(1))
    assert_same_weights(train(tf, original, 2)["model"], train(tf, resumed, 2)["model"])


def dump_as_format_1(holder):
    described = {"class": type(holder._inner).__name__, "built_for": holder.built_for(joins_parts=False)}
    return described, holder._tensors(joins_parts=False)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (1, 2), (3, 1), (2, 2)])
def test_the_slots_of_a_legacy_optimizer_restore_into_other_partitions(
    directory, tf, monkeypatch, before, after
):
    if before == after:  # The previous release has stored each partition's slots apart.
        monkeypatch.setattr("reknit.state.keras_optimizers.KerasOptimizerHolder.dump", dump_as_format_1)
    sharded = importlib.import_module("tensorflow.python.distribute.sharded_variable").ShardedVariable

    def state(count):
        parts = [
            tf.Variable(each, name=f"table/part_{at}") for at, each in enumerate(np.split(INPUTS[:6], count))
        ]
        optimizer = importlib.import_module("tf_keras").optimizers.legacy.Adam(0.1)
        table = sharded(parts) if count > 1 else parts[0]
        return {"table": table, "bias": tf.Variable(1.0), "optimizer": optimizer}

    def stepped(state):
        variables = [*getattr(state["table"], "variables", [state["table"]]), state["bias"]]
        state["optimizer"].apply_gradients([(each**2, each) for each in variables])
        return np.concatenate([each.numpy().ravel() for each in variables])

    stepped(original := state(before))
    fresh = state(after)
    if before == after:  # That layout restores only into an optimizer that is built, as it always did.
        stepped(fresh)
    resumed = round_trip(directory, original, fresh)
    np.testing.assert_allclose(stepped(resumed), stepped(original), rtol=1e-6)


def test_a_compiled_model_brings_its_optimizer(directory, keras):
    original, fresh = build(keras, 0), build(keras, 1)
    for model in original, fresh:
        model.compile("adam", "mse", metrics=["mae"])
    original.train_on_batch(INPUTS, INPUTS[:, :2])
    round_trip(directory, {"model": original}, {"model": fresh})
    for model in original, fresh:
        model.train_on_batch(INPUTS, INPUTS[:, :2])
    assert_same_weights(original, fresh)


def test_another_width_is_a_mismatch(directory, keras):
    save(directory, {"model": build(keras, 0)})
    with pytest.raises(StateError, match=r"dense/kernel: float32\[4, 9\] in the state, float32\[4, 8\]"):
        restore(directory, {"model": build(keras, 0, width=9)})


def test_keras_without_tensorflow_is_refused(directory, monkeypatch):
    model = build(importlib.import_module("keras"), 0)
    monkeypatch.delitem(sys.modules, "tensorflow")
    with pytest.raises(StateError, match=r"^Cannot save 'model': .* TensorFlow backend only"):
        save(directory, {"model": model})


def test_a_module_with_a_generator_an_iterator_and_a_table(directory, tf):
    def module(seed):
        module = tf.Module()
        module.weights = [tf.Variable([seed], dtype=tf.bfloat16), {"name": tf.Variable(str(seed))}]
        module.noise = tf.random.Generator.from_seed(seed)
        module.data = iter(tf.data.Dataset.range(100).shuffle(10, seed=3))
        module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        return module

    def observe(module):
        seen = module.weights[0], module.weights[1]["name"], module.noise.normal([]), next(module.data)
        return [each.numpy() for each in (*seen, module.table.lookup(tf.constant(1, tf.int64)))]

    original = module(1)
    original.table.insert(*tf.constant([1, 5], tf.int64))
    observe(original)
    assert observe(round_trip(directory, {"m": original}, {"m": module(2)})["m"]) == observe(original)


def test_a_stateful_pipeline_is_refused_on_entry(directory, tf):
    dataset = tf.data.Dataset.from_generator(lambda: [1], output_signature=tf.TensorSpec([], tf.int32))
    with pytest.raises(StateError, match="stateless"):
        reknit.Run({"data": iter(dataset)}, directory=directory).__enter__()


def test_a_save_holds_the_value_at_the_call(directory, tf):
    variable = tf.Variable(tf.zeros(5_000_000))
    with reknit.Checkpoints(directory) as checkpoints:
        checkpoints.save(1, {"v": variable})
        variable.assign_add(tf.ones_like(variable))
        checkpoints.restore({"v": variable})
    assert not variable.numpy().any()


def test_layers_go_by_the_users_names_or_else_by_their_order(directory, keras):
    def model(*names):
        return keras.Sequential([keras.Input([2]), *(keras.layers.Dense(2, name=name) for name in names)])

    old, new = model("task_1", "task_2", None, None), model("task_2", "task_1", None, None)
    save(directory, {"model": old})
    restore(directory, {"model": new}, skip="model/dense")
    pairs = zip([old.layers[index] for index in (1, 0, 2, 3)], new.layers, strict=True)
    assert [np.array_equal(one.kernel, other.kernel) for one, other in pairs] == [True, True, False, True]


def test_an_unbuilt_optimizer_follows_a_rename(directory, tf, keras):
    original = train(tf, {"model": build(keras, 0), "optimizer": keras.optimizers.Adam()}, 2)
    save(directory, original)
    restore(
        directory,
        state := {"net": build(keras, 1), "optimizer": keras.optimizers.Adam()},
        rename={"model": "net"},
    )
    assert state["optimizer"].iterations.numpy() == 2


def test_a_model_that_was_never_adapted_predicts_as_the_saved_one(directory, tf, keras):
    def model(words):
        lookup, normalization = keras.layers.IntegerLookup(vocabulary=words), keras.layers.Normalization()
        ids, numbers = keras.Input([1], dtype="int64"), keras.Input([4])
        return keras.Model((ids, numbers), (lookup(ids), normalization(numbers))), normalization

    (original, normalization), (fresh, _) = model([7, 8, 9]), model([9, 7, 8])
    normalization.adapt(100 * INPUTS)
    rows = np.resize([7, 8, 9], (8, 1)), INPUTS
    fresh.predict_on_batch(rows)  # It traces the old table and statistics.
    round_trip(directory, {"model": original}, {"model": fresh})
    np.testing.assert_equal(fresh.predict_on_batch(rows), original.predict_on_batch(rows))


def test_a_layer_keeps_what_it_gives_to_the_saving_hooks_of_keras(directory, keras):
    class Scale(keras.layers.Dense):
        factor, note = 1.0, ""

        def save_own_variables(self, store):
            super().save_own_variables(store)
            store["factor"] = self.factor

        def load_own_variables(self, store):
            self.factor = float(store["factor"])

        def save_assets(self, folder):
            Path(folder, "note").write_text(self.note)

        def load_assets(self, folder):
            self.note = Path(folder, "note").read_text()

    original, fresh = Scale(1), Scale(1)
    original.factor, original.note = 3.0, "kept"
    for layer in original, fresh:
        layer(INPUTS)
    round_trip(directory, {"layer": original}, {"layer": fresh})
    assert (fresh.factor, fresh.note) == (3.0, "kept")


def test_optimizers_in_a_list_or_a_dict_are_found():
    import keras

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    first, second, third = (keras.optimizers.Adam() for _ in range(3))
    model.pair, model.by_name = [first, second], {"head": third}
    expected = {"optimizer.pair.0": first, "optimizer.pair.1": second, "optimizer.by_name.head": third}
    assert optimizers_of(model).items() >= expected.items()
