"""`Checkpoints` brings back the NumPy and Python attributes that training has changed in a model."""

import numpy as np
import pytest

from reknit import Checkpoints

torch = pytest.importorskip("torch")


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.counts, self.recent = 0, np.zeros(3), []

    def forward(self, x):
        self.seen += 1
        self.counts[self.seen % 3] += 1
        self.recent = [*self.recent[-2:], float(x.detach().sum())]
        return x * self.seen + float(self.counts[0]) + sum(self.recent) / 100


class Positions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.table = 0, None

    def forward(self, x):
        if self.length != len(x):
            self.length, self.table = len(x), torch.arange(len(x))
        return x + self.table


class Net(torch.nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), Positions(), Head())
        self.temperature, self.scale = 2.0, scale


def train(model, steps):
    for _ in range(steps):
        model.zero_grad()
        (model.layers(torch.ones(2)).square().sum() * model.scale / model.temperature).backward()
        for each in model.parameters():
            each.data -= each.grad / 1000
        model.temperature *= 0.9
    return model.layers[0].weight.tolist()


def test_training_goes_on_as_if_undisturbed(directory):
    for _ in range(3):
        with Checkpoints(directory) as checkpoints:
            step = checkpoints.restore(state := {"model": Net()}) or 0
            weights = train(state["model"], 2)
            checkpoints.save(step + 2, state)
    assert weights == train(Net(), 6)


def test_an_edit_counts_and_a_part_brings_its_own_attributes(directory):
    with Checkpoints(directory) as checkpoints:
        checkpoints.restore(state := {"net": Net()})
        checkpoints.save(0, state)
        train(state["net"], 2)
        checkpoints.save(2, state)
        model = Net(scale=3.0)
        checkpoints.restore({"model": model}, only="model", skip="model/layers", rename={"net": "model"})
        assert (model.scale, model.temperature, model.layers[2].seen) == (3.0, 2.0 * 0.9 * 0.9, 0)
        checkpoints.restore(state, step=0)
    assert train(state["net"], 3) == train(Net(), 3)


def test_what_changed_before_the_first_look_is_named(directory, caplog):
    train(model := Net(), 2)
    with Checkpoints(directory) as checkpoints:
        checkpoints.save(2, {"model": model})
        checkpoints.restore({"model": Net()})
    assert "keep their values: model/temperature, model/layers.2.counts" in caplog.text


@pytest.mark.slow
def test_a_keras_layers_attributes_come_back(directory):
    keras = pytest.importorskip("keras")

    class Gate(keras.layers.Dense):
        def __init__(self):
            super().__init__(2)
            self.temperature = 2.0

    first, second = (keras.Sequential([keras.Input((2,)), Gate()]) for _ in range(2))
    with Checkpoints(directory) as checkpoints:
        checkpoints.restore({"model": first})
        first.layers[0].temperature = 0.5
        checkpoints.save(1, {"model": first})
        checkpoints.restore({"model": second})
    assert second.layers[0].temperature == 0.5
