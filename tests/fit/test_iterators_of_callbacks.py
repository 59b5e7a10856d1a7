"""A callback's iterator resumes where it was, or is refused."""

import functools
import importlib
import itertools
import signal

import numpy as np
import pytest
from scripts import fit_cases as table

import reknit
from reknit.tensorflow.iterators import iterator_over, remainder_of

X = np.random.RandomState(0).normal(size=(16, 4)).astype("float32")
Y = X[:, :1] * 2


def new_model(keras):
    table.as_in_a_new_process()
    keras.utils.set_random_seed(3)
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("taken", range(8))
@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.cycle([1, 2, 3]),
        lambda: itertools.cycle(range(3)),
        lambda: itertools.count(0.1, 0.1),
        lambda: reversed([1, 2, 3]),
        lambda: iter("abc"),
    ],
)
def test_an_iterator_is_read_without_moving_it(make, taken):
    list(itertools.islice(iterator := make(), taken))
    again = iterator_over(*remainder_of(iterator), None)
    expected = list(itertools.islice(make(), taken, taken + 7))
    assert list(itertools.islice(again, 7)) == list(itertools.islice(iterator, 7)) == expected


@pytest.mark.parametrize("package", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_plain_iterators_come_back(directory, package):
    keras = importlib.import_module(package)

    def trained(fit, preempt_at=None):
        model, steps = new_model(keras), itertools.count(1)

        class Rates(keras.callbacks.Callback):
            def __init__(self):
                super().__init__()
                self.bases, self.queue = itertools.cycle([0.1, 0.05]), [1.0]
                self.factors = iter(self.queue)

            def on_epoch_begin(self, epoch, logs=None):
                self.base = next(self.bases)
                self.decays = iter([self.base / each for each in range(1, 5)])

            def on_train_batch_end(self, batch, logs=None):
                self.queue.append(1 / (step := next(steps)))
                self.model.optimizer.learning_rate.assign(next(self.decays) * next(self.factors))
                if step == preempt_at:
                    signal.raise_signal(signal.SIGTERM)

        fit(model, X, Y, batch_size=4, epochs=3, callbacks=[Rates()], verbose=0)
        return [each.tolist() for each in model.get_weights()], next(steps)

    fit = functools.partial(reknit.tensorflow.fit, directory=directory)
    for step in 2, 10:
        with pytest.raises(SystemExit, match="75"):
            trained(fit, step)
    assert trained(fit) == trained(keras.Model.fit)


@pytest.mark.parametrize("hook", ["on_train_begin", pytest.param("on_epoch_begin", marks=pytest.mark.slow)])
def test_a_generator_is_refused_unless_it_is_the_data_or_marked(directory, hook):
    keras = importlib.import_module("keras")

    def train(name):
        batches = ((X, Y) for _ in range(9))

        def prepare(self, *arguments, **keywords):
            vars(self).update({name: (1 / each for each in range(1, 9)), "batches": batches})

        callback = type("Rates", (keras.callbacks.Callback,), {hook: prepare, "__module__": __name__})()
        options = {"steps_per_epoch": 2, "resume": "skip", "shuffle": False, "verbose": 0}
        return reknit.tensorflow.fit(
            new_model(keras), batches, callbacks=[callback], directory=directory, **options
        )

    with pytest.raises(reknit.ConfigError, match="an iterator in `rates`"):
        train("rates")
    assert train("_rates").epoch == [0]
