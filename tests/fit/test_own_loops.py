"""A TensorFlow loop of the script's own under `Run`, where an exception stands for a crash."""

import contextlib
import importlib
import random
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import random_seed

import reknit

STEPS = 5


class Crash(Exception):
    pass


def drawn(make, directory, crash_at=None):
    """Return what each step draws. Without a directory, the loop runs without reknit."""
    tf.random.set_seed(0)
    draw, state = make()
    state["seen"] = []
    with reknit.Run(state, directory=directory) if directory else contextlib.nullcontext() as run:
        for step in run.steps(STEPS) if run else range(STEPS):
            if step == crash_at:
                raise Crash
            state["seen"].append([np.asarray(each).tolist() for each in tf.nest.flatten(draw(step))])
            if run and step + 1 == crash_at:
                run.save()
    return state["seen"]


def resumed(make, directory):
    with pytest.raises(Crash):
        drawn(make, directory, crash_at=3)
    return drawn(make, directory)


def usual_ops(seed=None):
    return [
        tf.random.uniform([3], seed=seed),
        tf.random.uniform([2], 0, 1000, tf.int32, seed=seed),
        tf.random.normal([2, 2], seed=seed),
        tf.random.truncated_normal([5], seed=seed),
        tf.random.shuffle(tf.range(11), seed=seed),
        tf.random.gamma([2], [0.5, 2.0], seed=seed),
        tf.random.categorical([[0.0, 1.0, -np.inf, 0.5]] * 3, 5, seed=seed),
        tf.nn.dropout(tf.ones([16], tf.float64), 0.5, seed=seed),
    ]


def eager():
    return lambda step: [usual_ops(), usual_ops(seed=1), tf.random.gamma([2], 1.0, seed=step)], {}


def traced():
    inner = tf.function(lambda: tf.random.normal([2]))

    @tf.function
    def draw(is_even):
        branch = tf.cond(is_even, inner, lambda: tf.random.uniform([2]))
        in_loop = tf.map_fn(lambda each: each + tf.random.normal([]), tf.zeros(2), parallel_iterations=1)
        return usual_ops(), branch, in_loop, inner(), inner()

    return lambda step: draw(tf.constant(step % 2 == 0)), {}


def seeded_while_tracing():
    np.random.seed(0)
    draw = tf.function(lambda: tf.random.normal([2], seed=np.random.randint(10**6)))
    return lambda step: draw(), {}


def seeded_again_in_the_loop():
    noise = tf.function(lambda: tf.random.normal([2]))

    def draw(step):
        if step % 2 == 0:
            tf.random.set_seed(step)
        return noise(), tf.random.normal([2]), tf.random.normal([2], seed=1)

    return draw, {}


def tf_keras_dropout():
    keras = importlib.import_module("tf_keras")
    keras.backend.experimental.disable_tf_random_generator()
    model = keras.Sequential(
        [keras.Input([16]), keras.layers.Dropout(0.3), keras.layers.Dropout(0.3, seed=1)]
    )
    return lambda step: model(tf.ones([1, 16]), training=True), {"model": model}


@pytest.mark.parametrize(
    "make", [eager, traced, seeded_while_tracing, seeded_again_in_the_loop, tf_keras_dropout]
)
def test_random_ops_draw_after_a_crash_what_they_draw_without_reknit(directory, make):
    assert resumed(make, directory) == drawn(make, None)


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["traced", "eager"])
def test_the_other_random_ops_resume_and_do_not_repeat(tmp_path, wrap):
    def draw():
        return [
            tf.random.categorical(tf.zeros([8, 999]), 9, seed=1),
            tf.random.poisson([9], [5.0, 9.0], seed=1),
        ]

    def make():
        function = wrap(draw)
        return lambda step: function(), {}

    calm = drawn(make, tmp_path / "calm")
    assert resumed(make, tmp_path / "crashed") == calm
    assert [len(set(map(str, each))) for each in zip(*calm, strict=True)] == [STEPS] * 2


@pytest.mark.parametrize(
    "wrap",
    [tf.function, pytest.param(lambda function: function, marks=pytest.mark.slow)],
    ids=["traced", "eager"],
)
def test_sampled_classes_are_after_a_crash_what_they_are_without_reknit(directory, wrap):
    def draw():
        labels, weights = tf.constant([[1], [40]], tf.int64), tf.reshape(tf.range(100.0), [50, 2]) / 100
        return [
            *tf.random.uniform_candidate_sampler(labels, 1, 9, True, 50, seed=1),
            *tf.random.log_uniform_candidate_sampler(labels, 1, 9, False, 50, seed=1),
            *tf.random.log_uniform_candidate_sampler(labels, 1, 45, True, 50, seed=1),
            tf.nn.sampled_softmax_loss(weights, tf.zeros(50), labels, tf.ones([2, 2]), 5, 50),
        ]

    def make():
        function = wrap(draw)
        return lambda step: tf.concat([tf.reshape(tf.cast(each, float), [-1]) for each in function()], 0), {}

    np.testing.assert_allclose(resumed(make, directory), drawn(make, None), 1e-6)


def test_a_seeded_op_that_cannot_be_counted_is_refused_and_the_remedy_resumes(tmp_path):
    def draw(step, seed=None):
        return tf.random.fixed_unigram_candidate_sampler(
            [[0]], 1, 9, False, 3, unigrams=[1, 2, 3], seed=seed
        )[0]

    with pytest.raises(reknit.ConfigError, match="outside any"):
        drawn(lambda: (tf.function(draw), {}), tmp_path / "traced")
    with pytest.raises(reknit.ConfigError, match="outside any"):
        drawn(lambda: (lambda step: draw(step, seed=1), {}), tmp_path / "own seed")
    assert resumed(lambda: (draw, {}), tmp_path / "eager") == drawn(lambda: (draw, {}), None)


WARMED_UP = """
import contextlib, sys, tensorflow as tf, reknit

def lines(run_of):
    tf.random.set_seed(0)
    noise = tf.function(lambda: tf.random.normal([2]))
    sample = tf.function(lambda: tf.random.categorical([[0.0] * 9], 9))
    draw = lambda: str([noise(), tf.random.shuffle(tf.range(9), seed=1)])
    before, state = [draw(), str(sample())], {"seen": []}
    with run_of(state) as run:
        for step in run.steps(4) if run else range(4):
            if step == crashes[-1]:
                raise KeyError(crashes.pop())
            state["seen"].append(draw())
    return before, state["seen"], draw()

crashes = [None]
expected = lines(lambda state: contextlib.nullcontext())
reknit.tensorflow.strategy()
crashes.append(3)
for _ in range(2):
    with contextlib.suppress(KeyError):
        got = lines(lambda state: reknit.Run(state, directory=sys.argv[1], save_every=1))
assert got == expected, (got, expected)
"""


@pytest.mark.slow
def test_after_strategy_a_run_goes_on_from_what_was_drawn_before_it(directory, tmp_path):
    (script := tmp_path / "train.py").write_text(WARMED_UP)
    subprocess.run([sys.executable, script, directory], check=True)


def drawn_at_the_top(loop, directory, crash_at=None):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    tf.random.set_global_generator(tf.random.Generator.from_seed(0))
    noise, state = tf.function(lambda: tf.random.normal([2])), {"seen": []}

    def draw():
        order = tf.data.Dataset.range(9).shuffle(9).batch(9).get_single_element()
        values = (
            order,
            noise(),
            tf.random.normal([2]),
            tf.random.normal([2], seed=1),
            tf.random.get_global_generator().normal([2]),
        )
        return [np.asarray(each).tolist() for each in (*values, keras.random.normal([2]), random.random())]

    with (
        reknit.Run(state, directory=directory, save_every=1) if directory else contextlib.nullcontext() as run
    ):
        top = draw()
        for epoch in run.epochs(2) if run and loop == "epochs" else range(2 if loop == "epochs" else 1):
            _epochs_own = draw() if loop == "epochs" else None
            for step in (run.steps(3) if loop == "steps" else run.batches(range(3))) if run else range(3):
                if 3 * epoch + step == crash_at:
                    raise Crash
                state["seen"].append([top, _epochs_own, draw()])
    return state["seen"]


@pytest.mark.parametrize(("loop", "crashes"), [("steps", [1, 2]), ("batches", [2]), ("epochs", [2, 3, 4])])
def test_the_top_of_the_block_and_of_an_epoch_draw_what_they_first_drew(directory, loop, crashes):
    for step in crashes:
        with pytest.raises(Crash):
            drawn_at_the_top(loop, directory, step)
    assert drawn_at_the_top(loop, directory) == drawn_at_the_top(loop, None)


def test_a_function_that_has_drawn_in_a_run_can_be_exported_there(tmp_path):
    tf.random.set_seed(0)
    module = tf.Module()
    module.sample = tf.function(lambda: tf.random.normal([2]))
    with reknit.Run({}, directory=tmp_path / "run"):
        first = module.sample()
        tf.saved_model.save(module, tmp_path / "exported")
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path / "exported").sample(), first)


def with_an_optimizer(name):
    keras = importlib.import_module(name)
    model, optimizer = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]), keras.optimizers.SGD(0.1)

    def work():
        optimizer.apply_gradients((tf.ones_like(each), each) for each in model.trainable_variables)

    return {"model": model, "optimizer": optimizer}, work


def with_a_variable(_):
    weights = tf.Variable(tf.zeros([100, 100]))
    return {"weights": weights}, lambda: weights.assign_add(tf.ones_like(weights))


@pytest.mark.parametrize("has_worked", [False, True])
@pytest.mark.parametrize(
    ("make", "name"), [(with_an_optimizer, "keras"), (with_an_optimizer, "tf_keras"), (with_a_variable, None)]
)
def test_the_step_of_a_break_counts_if_its_work_was_done(directory, make, name, has_worked):
    state, work = make(name)
    with reknit.Run(state, directory=directory) as run:
        for step in run.steps(9):
            if step < 3 or has_worked:
                work()
            if step == 3:
                break
    assert reknit.Checkpoints(directory).committed() == [3 + has_worked]


def test_metrics_after_advance_go_with_the_weights_that_were_measured(directory):
    state, work = with_an_optimizer("keras")
    with reknit.Run(state, directory=directory) as run:
        for _ in range(4):
            work()
            run.advance()
            if run.step == 2:
                run.save(metrics={"val_loss": 1.0})
    assert reknit.Checkpoints(directory).committed() == [2, 4]


class Annealed(tf.Module):
    def __init__(self, depth=1):
        self.weight = tf.Variable(1.0)
        self.temperature, self.mean, self.last = 1.0, np.zeros(2), tf.constant(0.0)
        self.history, self.counts = [], {"seen": [0]}
        self.parts = [Annealed(0)] if depth else []

    def __call__(self, rows):
        self.temperature *= 0.5
        self.mean += self.temperature
        self.last += self.weight
        self.history.append(self.temperature)
        self.counts["seen"][0] += 1
        self.weight.assign_add(self.mean[0] + sum(self.history) + self.counts["seen"][0])
        return float(self.weight + self.last) + sum(each(rows) for each in self.parts)


class AnnealedLayer(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def call(self, rows):
        self.temperature *= 0.5
        return rows * self.temperature


def annealed(module, directory, crash_at=None):
    seen = []
    with reknit.Run({"module": module}, directory=directory, save_every=1) as run:
        for step in run.steps(STEPS):
            if step == crash_at:
                raise Crash
            seen.append(float(tf.reduce_sum(module(tf.ones([1, 1])))))
    return seen


@pytest.mark.parametrize("make", [Annealed, lambda: keras.Sequential([keras.Input([1]), AnnealedLayer()])])
def test_a_modules_python_and_numpy_attributes_come_back(tmp_path, make):
    for step in 2, 4:
        with pytest.raises(Crash):
            annealed(make(), tmp_path, step)
    module = make()
    assert annealed(make(), tmp_path) == [float(tf.reduce_sum(module(tf.ones([1, 1])))) for _ in range(STEPS)]


def distilled(package, directory, crash_at=None):
    """Only the student is in the state."""
    keras = importlib.import_module(package)
    keras.utils.set_random_seed(0)
    student, average = (keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]) for _ in range(2))
    optimizer, mean, noise = (
        keras.optimizers.Adam(0.1),
        keras.metrics.R2Score(),
        tf.random.Generator.from_seed(1),
    )
    norm = keras.layers.BatchNormalization()  # Only the loop builds it.
    flatten, bank = keras.layers.Flatten(), tf.Variable(tf.zeros([2**20, 2]))
    counts, state = [tf.Variable(0.0) for _ in range(101)], {"all": tf.train.Checkpoint(student=student)}
    with (
        reknit.Run(state, directory=directory, save_every=1) if directory else contextlib.nullcontext() as run
    ):
        teacher = keras.models.clone_model(student)
        for frozen, weight in zip(teacher.weights, student.weights, strict=True):
            frozen.assign(weight)
        for step in run.steps(STEPS) if run else range(STEPS):
            if step == crash_at:
                raise Crash
            rows = norm(noise.normal([4, 2]), training=True) + norm.moving_mean + counts[-1].assign_add(1)
            rows += bank.scatter_nd_add([[1]], rows[:1] / 100)[1]
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((student(flatten(rows)) - teacher(rows) - average(rows)) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, student.weights), student.weights, strict=True))
            for frozen, weight in zip(average.weights, student.weights, strict=True):
                frozen.assign((frozen + weight) / 2)
            mean.update_state(rows[:, :1], student(rows))
    return [each.tolist() for each in student.get_weights()], float(mean.result())


@pytest.mark.parametrize("package", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_variables_outside_the_state_come_back(directory, package):
    for step in 2, 4:
        with pytest.raises(Crash):
            distilled(package, directory, step)
    assert distilled(package, directory) == distilled(package, None)


def test_a_run_inside_another_leaves_tensorflow_as_it_was(tmp_path):
    get_seed = random_seed.get_seed
    with reknit.Run({}, directory=tmp_path / "outer"), reknit.Run({}, directory=tmp_path / "inner"):
        assert random_seed.get_seed is not get_seed
    assert random_seed.get_seed is get_seed
