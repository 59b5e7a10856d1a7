"""What a script keeps in its model, its dataset and its own objects comes back, or is refused."""

import dataclasses
import enum
import os
import pathlib
from collections import defaultdict, namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, random_split

import reknit
from reknit.errors import StateError
from reknit.worker.loops.contents import survey
from reknit.worker.loops.descriptions import remake
from reknit.worker.loops.older import Older
from reknit.worker.loops.references import VariableRemaker

from support.interrupting import interrupted, new_process, undisturbed

pytestmark = pytest.mark.filterwarnings("ignore")


class Annealed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.linear = torch.nn.Dropout(0.1), torch.nn.Linear(2, 1)
        self.temperature, self.calls = 1.0, 0

    def forward(self, x):
        self.calls += 1
        return self.linear(self.dropout(x)) * self.temperature / self.calls


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.shift, self.cache, self.is_loaded = 1, None, False

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if not self.is_loaded:
            self.cache, self.is_loaded = [torch.full((2,), each / 6) for each in range(6)], True
        return self.cache[index] + self.shift


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0


class Stage(enum.Enum):
    WARM = 1
    MAIN = 2


class Options(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Callback:
    def __init__(self, history, meters):
        self.history, self.meters = history, meters


Best = namedtuple("Best", "epoch path")


def train_on(model, optimizer, x):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    return loss.item()


def counter():
    count = 0

    def following():
        nonlocal count
        return (count := count + 1)

    return following


def settings_in_objects(enter, fault):
    class Config:
        steps = 0

    model, rows, following = Annealed(), Rows(), counter()
    optimizer, options = torch.optim.SGD(model.parameters(), 0.1), Options(steps=0)
    with enter({"model": model, "optimizer": optimizer}) as run:
        part = random_split(rows, [4, 2])[0]
        loader, other = DataLoader(part, 2), DataLoader(part, 2, shuffle=True)
        for epoch in run.epochs(3):
            for x in run.batches(loader):
                fault()
                Config.steps, options.steps = Config.steps + 1, options.steps + 2
                train_on(model, optimizer, x + following() / (Config.steps + options.steps + 1))
            model.temperature *= 0.5
            model.dropout.p += 0.1
            if epoch == 0:
                rows.shift, loader = 0, other
    return model.linear.weight.tolist()


def objects_made_in_the_loop(enter, fault):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    overall, losses, results, counts = Meter(), [], [], defaultdict(lambda: 1)
    best, stage = None, Stage.WARM
    with enter({"model": model, "optimizer": optimizer}) as run:
        for epoch in run.epochs(2):
            own, by_name = Meter(), {}
            callback = Callback(losses, [own, overall])
            for x in run.batches(torch.ones(2, 2)):
                fault()
                callback.history.append(loss := train_on(model, optimizer, x * stage.value))
                for meter in *callback.meters, by_name.setdefault("loss", Meter()):
                    meter.total += loss
                counts[stage.name] += 1
            results += [own, by_name["loss"]]
            best, stage = best or Best(epoch, pathlib.Path(f"epoch-{epoch}")), Stage.MAIN
    return overall, losses, results, best, dict(counts)


def a_new_optimizer_for_the_second_stage(enter, fault):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam([model.bias])
    with enter({"model": model, "optimizer": optimizer}) as run:
        for total in 1, 2:
            for _ in run.epochs(total if isinstance(run, reknit.Run) else 1):
                for x in run.batches(torch.ones(2, 2)):
                    fault()
                    train_on(model, optimizer, x)
            optimizer = torch.optim.Adam(model.parameters())
    return model.weight.tolist()


@pytest.mark.parametrize(
    "train", [settings_in_objects, objects_made_in_the_loop, a_new_optimizer_for_the_second_stage]
)
def test_a_script_ends_as_without_reknit(directory, train):
    result, processes = interrupted(train, directory, "preempt")
    assert result == undisturbed(train)
    assert processes > 3


def test_a_chain_of_schedulers_from_an_earlier_epoch_comes_back_also_if_the_script_now_has_stages(directory):
    def chain(optimizer):
        parts = [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.9, 0.5)]
        return torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [1])

    def train(*, in_stages, total):
        new_process(directory)
        model = torch.nn.Linear(2, 1)
        optimizer, scheduler = torch.optim.SGD(model.parameters()), None
        with reknit.Run({"model": model, "optimizer": optimizer}, directory=directory) as run:
            if in_stages:
                list(run.epochs(1))
                scheduler = chain(optimizer)
            for epoch in run.epochs(total):
                if epoch == 1:
                    scheduler = chain(optimizer)
                for x in run.batches(torch.ones(1, 2)):
                    train_on(model, optimizer, x)
                if scheduler:
                    scheduler.step()
        return scheduler.last_epoch

    train(in_stages=False, total=2)
    assert train(in_stages=False, total=3) == 2
    assert train(in_stages=True, total=4) == 3


@pytest.mark.parametrize(
    "loop",
    [
        lambda run: [each for each in run.batches("ab")],  # noqa: C416
        lambda run: sum(len(each) for each in run.batches("ab")),
        lambda run: list(zip([0.1, 0.2], run.epochs(2), strict=True)),
        lambda run: list(enumerate(run.epochs(2))),
    ],
)
def test_a_loop_whose_progress_is_in_no_variable_is_refused(directory, loop):
    with pytest.raises(reknit.ConfigError, match="resumes"), reknit.Run({}, directory=directory) as run:
        loop(run)


def test_a_total_that_is_too_long_to_save_is_refused(directory):
    def train(enter, fault):
        with enter({}) as run:
            for _ in run.epochs(1):
                losses = []
                for each in run.batches(range(2)):
                    fault()
                    losses += [] if each else [None] * 1_000_001

    with pytest.raises(StateError, match="`losses`"):
        interrupted(train, directory, "preempt")


@pytest.mark.parametrize("weights", [[1.0] * 50_000, dict.fromkeys(range(5000), 1), np.ones(1_000_000)])
def test_a_change_to_one_sample_of_many_is_noticed(weights):
    before = survey(weights, ())
    weights[7] = 0.5
    assert survey(weights, ()) != before


def test_a_checkpoint_cannot_name_a_class_of_a_library():
    with pytest.raises(StateError, match="Popen"):
        remake(("instance", ("subprocess", "Popen"), {}), None, ())


@pytest.mark.parametrize(
    "description",
    [
        ("method", "getcwd", [("older", None, ("os", 1))]),
        ("partial", None, [("older", None, ("getcwd", 1)), ("data", None, ()), ("data", None, {})]),
        ("closure", ("os", ("makedirs", 0)), []),
        ("estimator", ("subprocess", "Popen"), {}),
        ("class", ("subprocess", "Popen"), None),
    ],
)
def test_a_checkpoint_cannot_bind_a_librarys_code(description):
    older = Older({})
    older.note(os, "os"), older.note(os.getcwd, "getcwd")
    with pytest.raises(StateError):
        VariableRemaker(older, (), set(), [], "it").remake(description, None)
