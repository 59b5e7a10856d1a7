"""The attributes that training has changed in a model come back, whoever saves and whoever restores."""

import numpy as np
import pytest

from reknit import Checkpoints, Run

from support.interrupting import interrupted, new_process, undisturbed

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


def under_a_run(directory, steps, **options):
    new_process(directory)
    with Run({"model": (model := Net())}, directory=directory, **options) as run:
        for _ in run.steps(steps):
            train(model, 1)
    return model


def test_what_a_run_has_saved_is_restored_by_hand(directory):
    under_a_run(directory, 1), under_a_run(directory, 2)
    with Checkpoints(directory) as checkpoints:
        checkpoints.restore({"net": (model := Net())}, only="net", rename={"model": "net"})
    assert train(model, 2) == train(Net(), 4)


@pytest.mark.slow
def test_an_evaluator_scores_the_model_with_its_attributes(launch, directory):
    script = launch.script("""
        import torch, reknit
        model = torch.nn.Linear(1, 1)
        model.temperature = 8.0
        with reknit.Run({"model": model}, evaluate=lambda: print("at", model.temperature) or {"x": 1}) as run:
            for _ in run.steps(2):
                model.temperature /= 2
    """)
    assert "at 2.0" in launch.run("--dir", directory, "--evaluator", script).finish()


@pytest.mark.parametrize("way", ["same directory", "init_from", "init_from a run"])
def test_a_run_keeps_what_it_has_begun_with_through_its_restarts(directory, tmp_path, way):
    if way == "init_from a run":
        under_a_run(directory, 2)
    else:
        with Checkpoints(directory) as checkpoints:
            checkpoints.restore(state := {"model": Net()})
            train(state["model"], 2)
            checkpoints.save(0, state)
    home, options = (
        (directory, {}) if way == "same directory" else (tmp_path / "new", {"init_from": directory})
    )
    new_process(home)
    with Run({"model": Net()}, directory=home, **options) as run:
        for _ in run.steps(1):  # This changes nothing, and so no variable has the attributes.
            pass
    under_a_run(home, 2, **options)
    assert train(under_a_run(home, 3, **options), 1) == train(Net(), 5)


class Recurrent(torch.nn.Module):
    """It keeps state in each place that no `state_dict` has."""

    def __init__(self):
        super().__init__()
        self.cell, self.activation, self.loss = torch.nn.GRUCell(2, 2), torch.nn.ReLU(), torch.nn.MSELoss()
        self.hidden, self._calls, self.place = torch.zeros(2), 0, 0
        self.register_buffer("queue", torch.zeros(3, 2), persistent=False)

    def forward(self, x):
        self._calls += 1
        self.hidden = self.cell(x * self._calls, self.hidden.detach())
        self.queue[self.place], self.place = self.hidden.detach(), (self.place + 1) % 3
        return self.loss(self.activation(self.hidden), self.queue.sum(0))


def train_recurrent(model, step):
    model.zero_grad()
    model(torch.ones(2)).backward()
    for each in model.parameters():
        each.data -= each.grad
    if step == 1:
        model.activation, model.loss.reduction = torch.nn.LeakyReLU(0.3), "sum"
    return model.cell.weight_hh.tolist()


def recurrent_script(enter, fault):
    with enter({"model": (model := Recurrent())}) as run:
        for step in run.steps(5):
            fault()
            train_recurrent(model, step)
    return model.cell.weight_hh.tolist()


@pytest.mark.parametrize("how", ["preempt", pytest.param("kill", marks=pytest.mark.slow)])
def test_a_run_restores_buffers_recurrent_states_and_swapped_layers(directory, how):
    result, launches = interrupted(recurrent_script, directory, how)
    assert launches > 2
    assert result == undisturbed(recurrent_script)


def test_a_restore_by_hand_does_so_too(directory):
    for step in range(5):
        new_process(directory)
        with Checkpoints(directory) as checkpoints:
            checkpoints.restore(state := {"model": Recurrent()})
            weights = train_recurrent(state["model"], step)
            checkpoints.save(step, state)
    assert weights == undisturbed(recurrent_script)


def test_a_hook_that_training_has_added_comes_back(directory):
    def halve(gradient):
        return gradient / 2

    for steps in 1, 2:
        new_process(directory)
        with Run({"model": (model := Net())}, directory=directory) as run:
            for step in run.steps(steps):
                if step == 0:
                    model.layers[0].weight.register_hook(halve)
    model.layers[0].weight.sum().backward()
    assert model.layers[0].weight.grad.unique().tolist() == [0.5]


def test_what_changed_before_the_first_look_is_named(directory, caplog):
    train(model := Net(), 2)
    with Checkpoints(directory) as checkpoints:
        checkpoints.save(2, {"model": model})
        checkpoints.restore({"model": Net()})
    assert "keep their values: model/temperature, model/layers.1.length" in caplog.text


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
