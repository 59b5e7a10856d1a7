"""A value that the loop changes comes back wherever the script keeps it, or the run is refused."""

import copy
import functools
import itertools
import multiprocessing
import queue
import random
import re
import secrets
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import reknit
from reknit.state.heap import objects_of_types

from support.holders import HOLDERS, VALUES, as_main, random_case, script
from support.interrupting import interrupted, new_process, undisturbed


def check(train, directory, caplog):
    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)
    assert not caplog.text


# Three scripts have every kind of place, one inside the other.
@pytest.mark.parametrize(("part", "value"), [(0, "list"), (1, "tally"), (2, "order")])
def test_a_value_comes_back_from_every_kind_of_place(directory, caplog, part, value):
    check(as_main(script(list(HOLDERS)[part::3], value, "epochs")), directory, caplog)


@pytest.mark.parametrize("value", VALUES)
def test_every_kind_of_change_comes_back(directory, caplog, value):
    check(as_main(script(["closure"], value, "steps")), directory, caplog)


def test_a_model_may_have_settings_that_raise_a_key_error_for_a_missing_attribute(directory, caplog):
    check(as_main(script(["own_dict", "layer"], "tally", "steps")), directory, caplog)


# The manual names the two places that are not followed at every depth.
SEEDS = [seed for seed in range(200) if {"tensor", "long_list"}.isdisjoint(random_case(seed)[0])]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_value_comes_back_from_random_places(directory, caplog, seed):
    check(as_main(script(*random_case(seed))), directory, caplog)


class Training:
    def __init__(self, fault):
        self.model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh(), nn.Dropout(0.2)), nn.Identity())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.fault, self.kept = fault, None

    def update(self, target=1.0):
        self.fault()
        self.optimizer.zero_grad()
        (self.model(torch.ones(4, 2)) - target).square().mean().backward()
        self.optimizer.step()


def in_epochs(begin, target, end):
    """Return a script of three epochs, from what it does before them, in each step and after each epoch."""

    def train(enter, fault):
        it = Training(fault)
        it.kept = begin(it)
        with enter(it.state) as run:
            for epoch in run.epochs(3):
                for _ in run.batches([0, 1]):
                    it.update(target(it))
                end(it, epoch)
        return [each.tolist() for each in it.model.parameters()]

    return train


def mask_gradients(it, epoch):
    for each in it.model.parameters():
        mask = each.abs() > 0.3
        each.register_hook(lambda gradient, mask=mask: gradient * mask)


def swap_layers(it, epoch):
    it.model[1], it.model[2] = nn.Sequential(nn.Dropout(0.5)), nn.Sequential(nn.Tanh(), nn.ReLU())


def average_in_attributes(it):
    for each in it.model.parameters():
        each.average = 0.5 * getattr(each, "average", 0) + each.detach()
    return it.model[0].bias.average


class Individual:
    def __init__(self):
        self.gene, self.age = random.random(), 0


def pick(it):
    random.shuffle(it.kept)
    it.kept[0].age += 1
    return it.kept[0].gene * it.kept[0].age


def select(it, epoch):
    it.kept.sort(key=lambda each: each.gene)
    it.kept[0] = Individual()


def warm_up_again(it, epoch):
    parts = [lr_scheduler.LinearLR(it.optimizer, total_iters=1), lr_scheduler.StepLR(it.optimizer, 1)]
    it.kept = it.kept or lr_scheduler.SequentialLR(it.optimizer, parts, [1])


def scale(it):
    return it.kept.partial_fit(np.random.rand(3, 1)).transform([[1.0]]).item()


def cluster(it, epoch):
    kind = pytest.importorskip("sklearn.preprocessing").StandardScaler
    it.kept = kind().fit(it.model[0].weight.detach().numpy().reshape(-1, 1))


def count(it, seen=[]):  # noqa: B006
    seen.append(1)
    return len(seen)


def bind(it, epoch):
    it.kept = functools.partial(lambda a, b: a * b, epoch + 2)


def play(it, epoch):
    pool = it.kept["pool"]
    pool.append(copy.deepcopy(it.model))
    it.kept["opponent"] = pool[-1]


def register(it, epoch):
    it.model[0].register_buffer(f"task_{epoch}", it.model[0].bias.detach().clone())


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.labels, self.settings = [1.0], {"scale": 1}


def relabel(it, epoch):
    it.kept.labels.extend([2.0])
    it.kept.settings["scale"] += 1


class Registry:
    _instance = None

    @classmethod
    def get(cls):
        cls._instance = cls._instance or Individual()
        cls._instance.age += 1
        return cls._instance.age


def delay(it):
    it.kept.put(random.random())
    return it.kept.get() if it.kept.full() else 0.0


def add_one(it):
    it.kept.value += 1
    return it.kept.value


def nothing(*arguments):
    return None


def one(it):
    return 1.0


SCRIPTS = {
    "added hooks": (nothing, one, mask_gradients),
    "a removed hook": (
        lambda it: it.model.register_forward_hook(lambda module, inputs, output: output / 2),
        one,
        lambda it, epoch: it.kept.remove(),
    ),
    "swapped layers": (nothing, one, swap_layers),
    "attributes of parameters": (nothing, average_in_attributes, nothing),
    "copies of the model": (
        lambda it: [],
        lambda it: sum(each(torch.ones(2)).detach() for each in it.kept),
        lambda it, epoch: it.kept.append(copy.deepcopy(it.model).eval()),
    ),
    "a population": (lambda it: [Individual() for _ in range(4)], pick, select),
    "a schedule of schedules": (nothing, lambda it: (it.kept and it.kept.step()) or 1.0, warm_up_again),
    "a library's running statistics": (
        lambda it: pytest.importorskip("sklearn.preprocessing").StandardScaler(),
        scale,
        nothing,
    ),
    "what a library has fitted": (nothing, lambda it: it.kept.mean_.item() if it.kept else 1.0, cluster),
    "a partial function": (
        lambda it: float,
        lambda it: it.kept(1),
        bind,
    ),
    "self-play": (
        lambda it: {"opponent": (first := copy.deepcopy(it.model)), "pool": [first]},
        lambda it: (it.kept["opponent"](torch.ones(2)) + it.kept["pool"][0](torch.ones(2))).detach(),
        play,
    ),
    "added buffers": (nothing, lambda it: sum(it.model.buffers()), register),
    "an edited dataset": (
        lambda it: Rows(),
        lambda it: sum(it.kept.labels) / it.kept.settings["scale"],
        relabel,
    ),
    "a singleton": (lambda it: setattr(Registry, "_instance", None), lambda it: Registry.get(), nothing),
    "a queue": (lambda it: queue.Queue(2), delay, nothing),
    "a shared number": (lambda it: multiprocessing.Value("i"), add_one, nothing),
    "proxies": (lambda it: [weakref.proxy(it), weakref.proxy(Individual()), mock.Mock()], one, nothing),
    "an operator": (
        lambda it: torch.relu,
        lambda it: it.kept(torch.ones(2)),
        lambda it, epoch: setattr(it, "kept", torch.tanh),
    ),
    "a default argument": (lambda it: count.__defaults__[0].clear(), count, nothing),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_as_without_reknit(directory, caplog, name):
    check(in_epochs(*SCRIPTS[name]), directory, caplog)


def trains_a_list_of_tensors(enter, fault):
    weights = [torch.ones(2, requires_grad=True), torch.zeros(1, requires_grad=True)]
    optimizer, shift = torch.optim.Adam(weights, 0.1), torch.ones(1, requires_grad=True)
    with enter({"optimizer": optimizer}) as run:
        for _ in run.steps(3):
            fault()
            optimizer.zero_grad()
            (weights[0] + weights[1] + shift).square().sum().backward()
            optimizer.step()
    return [each.tolist() for each in [*weights, shift.grad]]


def has_two_names_for_a_list(enter, fault):
    episodes, episode, table = [], None, np.zeros((2, 1))
    rows = list(table)
    with enter({}) as run:
        for step in run.steps(4):
            fault()
            if step % 2 == 0:
                episodes.append(episode := [])
            episode.append(step)
            rows[step % 2] += step
    return episodes, table.tolist()


def swaps_two_models(enter, fault):
    first, second = Training(fault), Training(fault)
    online, target = first.model, second.model
    with enter({"first": online, "second": target}) as run:
        for _ in run.steps(3):
            fault()
            online[0].bias.data += 2 * target[0].bias.data
            online, target = target, online
    return first.model[0].bias.tolist(), second.model[0].bias.tolist()


class Decay:
    def __init__(self):
        self.steps, self.factor = 0, 1.0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


def has_a_state_dict_that_forgets(enter, fault):
    decay = Decay()
    with enter({"decay": decay}) as run:
        for _ in run.steps(3):
            fault()
            decay.steps, decay.factor = decay.steps + 1, decay.factor / 2
    return vars(decay)


class Preconditioned(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), 0.1)
        self.layer, self.scales = model[0], {}

    def step(self):
        self.scales[self.layer] = self.scales.get(self.layer, 1) + self.layer.weight.grad.square()
        self.layer.weight.grad /= self.scales[self.layer]
        super().step()


def has_an_optimizer_with_statistics_by_layer(enter, fault):
    it = Training(fault)
    it.optimizer = Preconditioned(it.model)
    with enter({"model": it.model, "optimizer": it.optimizer}) as run:
        for _ in run.steps(3):
            it.update(5.0)
    return it.model[0].weight.tolist()


@pytest.mark.parametrize(
    "train",
    [
        has_an_optimizer_with_statistics_by_layer,
        trains_a_list_of_tensors,
        has_two_names_for_a_list,
        swaps_two_models,
        has_a_state_dict_that_forgets,
    ],
)
def test_a_loop_on_steps_ends_as_without_reknit(directory, caplog, train):
    check(train, directory, caplog)


def test_a_hugging_face_dataset_that_an_epoch_chooses_by_the_model_comes_back(directory, caplog):
    datasets = pytest.importorskip("datasets")

    def train(enter, fault):
        it, rows = Training(fault), datasets.Dataset.from_dict({"y": range(8)}).with_format("torch")
        model = it.model
        with enter(it.state) as run:
            for _ in run.epochs(2):
                chosen = rows.select((model[0].bias[0] * torch.arange(8) * 999).sin().argsort()[:4].tolist())
                for batch in run.batches(DataLoader(chosen, 2)):
                    it.update(batch["y"] / 8)
        return model[0].bias.tolist()

    check(train, directory, caplog)


def new_prior(it, epoch=0):
    it.kept = torch.distributions.Normal(epoch + 1.0, 1.0)
    return it.kept


def test_an_attribute_that_cannot_be_saved_is_refused_when_it_is_used(directory):
    with pytest.raises(reknit.StateError, match=r"`it\.kept`, a Normal"):
        interrupted(in_epochs(new_prior, lambda it: it.kept.sample(), new_prior), directory, "preempt")


def test_one_that_is_assigned_before_each_use_does_no_harm(directory, caplog):
    check(in_epochs(new_prior, lambda it: new_prior(it).sample(), nothing), directory, caplog)


def test_an_iterator_in_an_attribute_is_refused_before_the_first_step(directory):
    def train(enter, fault):
        it = Training(fault)
        it.kept = itertools.cycle([1.0, 2.0, 3.0])
        with enter(it.state) as run:
            for _ in run.batches([0, 1]):
                it.update(next(it.kept))

    with pytest.raises(reknit.ConfigError, match=r"`it\.kept` is an iterator"):
        interrupted(train, directory, "kill")


@pytest.mark.parametrize("is_split_anew", [True, False])
def test_rows_that_are_split_anew_are_refused_and_edited_ones_are_not(directory, is_split_anew):
    def train(epochs):
        order = np.random.default_rng(epochs if is_split_anew else 0).permutation(100)
        rows = torch.arange(100.0)[order[:70]] + (0 if is_split_anew else epochs / 4)
        loader = DataLoader(TensorDataset(rows), 70)
        new_process(directory)
        with reknit.Run({}, directory=directory) as run:
            for _ in run.epochs(epochs):
                list(run.batches(loader))
        return run.step

    train(1)
    with pytest.raises(reknit.StateError, match="split its data anew") if is_split_anew else nullcontext():
        assert train(2) == 2


class Client:
    """It stands for a library's, by its module."""

    __module__ = "scipy"

    def __init__(self):
        self.token, self.headers, self.calls = "", [], 0


def test_a_librarys_text_is_not_saved_since_it_may_be_a_credential(directory):
    pytest.importorskip("scipy")
    client, _token = Client(), secrets.token_hex()
    with reknit.Run({}, directory=directory) as run:
        for _ in run.steps(1):
            vars(client).update(token=_token, headers=[("Authorization", _token)], calls=1)
    stored = b"".join(each.read_bytes() for each in Path(directory).rglob("*") if each.is_file())
    assert b"client.calls" in stored
    assert _token.encode() not in stored


OTHER_MODULE = """
HISTORY, SCALE, CALLS = [], 1.0, 0

class Meter:
    def add(self, value):
        global CALLS
        CALLS += 1
        HISTORY.append(value)
        return _total()

def _total():
    return sum(HISTORY) * SCALE + CALLS
"""


def test_the_globals_of_another_module_come_back(directory, tmp_path, monkeypatch, caplog):
    (tmp_path / "meters.py").write_text(OTHER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    train = as_main(
        "import sys\n"
        "sys.modules.pop('meters', None)\n"
        "import meters\n"
        "meter, result = meters.Meter(), []\n"
        "with _enter({}) as run:\n"
        "    for step in run.steps(3):\n"
        "        _fault()\n"
        "        result.append(meter.add(step))\n"
        "        meters.SCALE *= 2\n"
    )
    check(train, directory, caplog)


class Endless(DataLoader):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield next(self.iterator)


def test_a_loader_that_draws_all_passes_from_one_iterator_is_refused_at_once(directory):
    def train(enter, fault):
        loader = Endless(range(4))
        with enter({}) as run:
            for _ in run.epochs(2):
                list(run.batches(loader))

    with pytest.raises(reknit.ConfigError, match="persistent_workers"):
        interrupted(train, directory, "kill")


class Prefetcher:
    def __init__(self):
        self.loader = DataLoader(range(3), shuffle=True)
        self.reset()

    def reset(self):
        self.iterator = iter(self.loader)

    def next(self):
        return next(self.iterator, None)


def resets_a_prefetcher(enter, fault):
    prefetcher, seen = Prefetcher(), []
    with enter({}) as run:
        for _ in run.epochs(2):
            prefetcher.reset()
            for batch in run.batches(iter(prefetcher.next, None)):
                fault()
                seen.append(batch.item())
    return seen


def carries_a_hidden_state(enter, fault):
    zeros, seen = torch.zeros(1), []
    with enter({}) as run:
        for _ in run.epochs(2):
            hidden = zeros, zeros
            for batch in run.batches([1, 2]):
                fault()
                hidden = hidden[0] + batch, hidden[1] - batch
            seen.append(torch.cat(hidden).tolist())
    return seen


class Reshuffling(torch.utils.data.Sampler):
    def __iter__(self):
        for _ in range(2):
            yield from np.random.permutation(3).tolist()


def shuffles_again_in_a_pass(enter, fault, workers=0):
    loader, seen = DataLoader(range(3), sampler=Reshuffling(), num_workers=workers), []
    with enter({}) as run:
        for batch in run.batches(loader):
            fault()
            seen.append((batch.item(), np.random.rand(700)[0]))
    return seen


def collects_loaders_between_stages(enter, fault):
    tests, seen = [], []
    with enter({}) as run:
        for task in range(3):
            tests.append(DataLoader(range(task + 1)))
            for _ in run.epochs(task + 1):
                for _ in run.batches([0, 1]):
                    fault()
                    seen.append([len(each) for each in tests])
    return seen


def test_loaders_that_are_collected_between_stages_come_back(directory):
    seen = interrupted(collects_loaders_between_stages, directory, "preempt")[0]
    assert seen == [[1], [1], [1, 2], [1, 2], [1, 2, 3], [1, 2, 3]]


class Switch:
    def before_epoch(self, epoch, model, rows):
        if epoch == 1:
            model.is_late = True
            rows.switch()


class Switched(Rows):
    _is_switched = False

    def switch(self):
        self._is_switched = True


def calls_hooks_by_name(enter, fault):
    model, rows, hook, seen = nn.Sequential(nn.Linear(1, 1)), Switched(), Switch(), []
    model.is_late = False
    with enter({"model": model}) as run:
        for epoch in run.epochs(3):
            getattr(hook, "_".join(["before", "epoch"]))(epoch, model, rows)
            for _ in run.batches([0, 1]):
                fault()
                seen.append((model.is_late, vars(rows).copy()))
    return seen


@pytest.mark.parametrize(
    "train",
    [
        resets_a_prefetcher,
        carries_a_hidden_state,
        shuffles_again_in_a_pass,
        pytest.param(functools.partial(shuffles_again_in_a_pass, workers=1), id="with a worker"),
        calls_hooks_by_name,
    ],
)
def test_a_loop_on_batches_ends_as_without_reknit(directory, caplog, train):
    check(train, directory, caplog)


def test_a_structure_that_is_too_large_to_follow_is_named_on_entry(directory, caplog, monkeypatch):
    monkeypatch.setattr("reknit.worker.loops.walk._MOST_FAR_LEAVES", 50)
    chain = Individual()
    chain.next = [[[[[[[Individual() for _ in range(9)] for _ in range(9)]]]]]]
    with reknit.Run({}, directory=directory) as run:
        for _ in run.steps(1):
            chain.age += 1
    assert re.search("So much can be reached from .*`chain`", caplog.text)


def test_a_dataset_that_each_epoch_makes_is_not_saved(directory):
    with reknit.Run({}, directory=directory) as run:
        for _ in run.epochs(2):
            rows = TensorDataset(torch.rand(2, 2**19))
            for _ in run.batches(DataLoader(rows)):
                assert rows.tensors
                run.save()
    assert sum(each.stat().st_size for each in Path(directory).rglob("*")) < 2**20


def test_a_search_of_the_heap_does_not_disturb_a_thread_that_builds_a_tuple():
    interval, is_done = sys.getswitchinterval(), threading.Event()

    def build():
        while not is_done.is_set():
            tuple(each for each in range(1000))

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        building, counter = pool.submit(build), enumerate("")
        found = [counter in objects_of_types({enumerate}) for _ in range(5000)]
        is_done.set()
    sys.setswitchinterval(interval)
    assert all(found)
    assert building.exception() is None
