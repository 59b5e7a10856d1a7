"""Scripts with several loops in one block, or that replace their optimizer in an epoch, resume exactly."""

import functools
import queue

import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split

import reknit

from support.interrupting import Killed, interrupted, new_process, undisturbed

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = torch.arange(8.0).reshape(8, 1) / 8


class Training:
    def __init__(self, fault):
        self.model = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.loss, self._fault = torch.nn.MSELoss(), fault

    def update(self, target, rows=ROWS):
        self._fault()
        self.model.zero_grad()
        self.loss(self.model(rows), rows * 0 + target).backward()
        self.optimizer.step()

    def weights(self):
        return [each.tolist() for each in self.model.parameters()]


def total(run, before, own):
    """Only `Run` counts all loops' steps or epochs together."""
    return before + own if isinstance(run, reknit.Run) else own


def first_epochs(run, training, *, stops):
    for epoch in run.epochs(9 if stops else 1):
        for rows in run.batches(DataLoader(ROWS, 4, shuffle=True)):
            training.update(1.0, rows)
        if stops and epoch == 0:
            break


def first_steps(run, training, *, stops):
    for step in run.steps(9 if stops else 2):
        training.update(1.0)
        if stops and step == 1:
            break


def first_advance(run, training, *, stops):
    done = 0
    while done < 2:
        training.update(1.0)
        done += 1
        run.advance()


def then_epochs(run, training, noise, after_epochs):
    loader = DataLoader(random_split(ROWS, [4, 4])[0], 2, shuffle=True)
    for _ in run.epochs(total(run, after_epochs, 1)):
        for rows in run.batches(loader):
            training.update(noise, rows)


def then_steps(run, training, noise, after_epochs):
    for _ in run.steps(4) if isinstance(run, reknit.Run) else range(2):
        training.update(noise)


def then_advance(run, training, noise, after_epochs):
    left = 2
    while left:
        training.update(noise)
        left -= 1
        run.advance()


@pytest.mark.parametrize("how", ["preempt", pytest.param("kill", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("first", "stops", "second"),
    [
        (first_epochs, True, then_epochs),
        (first_epochs, False, then_steps),
        (first_steps, True, then_steps),
        (first_steps, False, then_advance),
        (first_advance, False, then_epochs),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (first_epochs, False, then_epochs),
                (first_epochs, True, then_steps),
                (first_epochs, True, then_advance),
                (first_epochs, False, then_advance),
                (first_steps, True, then_epochs),
                (first_steps, False, then_epochs),
                (first_advance, False, then_steps),
                (first_advance, False, then_advance),
            ]
        ),
    ],
)
def test_any_loop_may_follow_any_other(directory, first, second, stops, how):
    def train(enter, fault):
        training = Training(fault)
        with enter(training.state) as run:
            first(run, training, stops=stops)
            training.optimizer.param_groups[0]["lr"] *= 0.5
            second(run, training, torch.randn(1), first is first_epochs)
        return training.weights()

    assert interrupted(train, directory, how)[0] == undisturbed(train)


def stops_each_stage_early(enter, fault):
    def fit(loader, target):
        for _ in run.epochs(100):
            for rows in run.batches(loader):
                training.update(target, rows)
            break

    training, generator = Training(fault), np.random.default_rng(0)
    with enter(training.state) as run:
        for target in range(3):
            fit(DataLoader(Subset(ROWS, generator.permutation(8)[:4].tolist()), 2), target)
    return training.weights()


def counts_on_from_the_first_stage(enter, fault):
    training, bad = Training(fault), 0
    with enter(training.state) as run:
        for epoch in run.epochs(100):  # noqa: B007
            for rows in run.batches(ROWS.split(4)):
                training.update(bad, rows)
            if (bad := bad + 1) == 2:
                break
        for _ in run.epochs(total(run, epoch + 1, 2)):
            for rows in run.batches(ROWS.split(4)):
                training.update(bad, rows)
            bad = 0
    return training.weights()


def leaves_in_mid_epoch(enter, fault):
    training = Training(fault)
    with enter(training.state) as run:
        for _ in run.epochs(5):
            for rows in run.batches(ROWS.split(4)):
                training.update(1.0, rows)
                break
            break
        for _ in run.epochs(2):
            for rows in run.batches(ROWS.split(4)):
                training.update(2.0, rows)
    return training.weights()


def unfreezes_in_an_epoch(enter, fault):
    training, scheduler = Training(fault), None
    with enter(training.state) as run:
        for epoch in run.epochs(3):
            if epoch == 1:
                groups = [{"params": each.parameters()} for each in training.model[::2]]
                training.optimizer = optimizer = torch.optim.Adam(groups)
                scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=5)
                training.loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0]))
            for rows in run.batches(ROWS.split(4)):
                training.update(0.5, rows)
                if scheduler:
                    scheduler.step()
    return training.weights()


def replaces_its_optimizer_at_a_step(enter, fault):
    training = Training(fault)
    with enter(training.state) as run:
        for step in run.steps(5):
            training.update(1.0)
            if step == 1:
                training.optimizer = torch.optim.RMSprop(training.model.parameters())
                training.loss = torch.nn.SmoothL1Loss(beta=0.3)
    return training.weights()


def halving(step, *, every):
    return 0.5 ** (step / every)


def warms_up_again(enter, fault):
    training, length = Training(fault), 3
    scheduler = LambdaLR(training.optimizer, lambda step: 1.0)
    with enter(training.state | {"scheduler": scheduler}) as run:
        for step in run.steps(5):
            if step == 1:
                training.optimizer = torch.optim.Adam(
                    [{"params": each.parameters()} for each in training.model[::2]]
                )
                functions = [lambda step: (step + 1) / length, functools.partial(halving, every=2)]
                scheduler = LambdaLR(training.optimizer, functions)
            training.update(1.0)
            scheduler.step()
    return training.weights()


def labels_its_data_in_each_epoch(enter, fault):
    def labelled(model):
        labels = model(ROWS).detach()
        return Subset(TensorDataset(ROWS, labels), labels.flatten().argsort()[:3].tolist())

    training, known = Training(fault), TensorDataset(ROWS[:1], ROWS[:1])
    with enter(training.state) as run:
        for _ in run.epochs(2):
            guessed = labelled(training.model)
            for rows, labels in run.batches(DataLoader(ConcatDataset([known, guessed]), 2, shuffle=True)):
                training.update(labels + 1, rows)
    return training.weights()


def goes_from_easy_rows_to_hard_ones(enter, fault):
    training = Training(fault)
    with enter(training.state) as run:
        for _ in run.epochs(1):
            order = training.model(ROWS).mul(99).sin().flatten().argsort()
            for indices in run.batches(order.split(3)):
                training.update(1.0, ROWS[indices])
    return training.weights()


class TableRows(torch.utils.data.Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.table["label"].iloc[index]


def labels_a_table_in_the_call(enter, fault):
    def labelled(model):
        return DataLoader(TableRows(pd.DataFrame({"label": model(ROWS).detach().flatten().numpy()})), 3)

    training = Training(fault)
    with enter(training.state) as run:
        for _ in run.epochs(1):
            for labels in run.batches(labelled(training.model)):
                training.update(labels.sum())
    return training.weights()


class Annealed(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        for each in self.param_groups[0]["params"]:
            each.data -= each.grad / (9 + self.count)


def counts_in_its_optimizer(enter, fault):
    training = Training(fault)
    training.optimizer = Annealed(training.model.parameters())
    with enter(training.state | {"optimizer": training.optimizer}) as run:
        for _ in run.steps(3):
            training.update(1.0)
    return training.weights()


@pytest.mark.parametrize("how", ["preempt", pytest.param("kill", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "train",
    [
        stops_each_stage_early,
        counts_on_from_the_first_stage,
        leaves_in_mid_epoch,
        unfreezes_in_an_epoch,
        replaces_its_optimizer_at_a_step,
        warms_up_again,
        goes_from_easy_rows_to_hard_ones,
        labels_a_table_in_the_call,
        counts_in_its_optimizer,
        labels_its_data_in_each_epoch,
    ],
)
def test_other_shapes_resume_exactly(directory, train, how):
    assert interrupted(train, directory, how)[0] == undisturbed(train)


def test_a_head_of_another_size_between_two_loops_is_refused_at_once(directory):
    training = Training(lambda: None)
    with reknit.Run(training.state, directory=directory) as run:
        first_epochs(run, training, stops=False)
        training.model[2] = torch.nn.Linear(3, 2)
        with pytest.raises(reknit.ConfigError, match=r"changes the parameter 'model/2\.bias'"):
            next(run.epochs(2))


def test_a_second_fold_does_not_take_the_first_ones_checkpoint(directory):
    def train(steps):
        training = Training(lambda: None)
        with reknit.Run(training.state, directory=directory) as run:
            return list(run.steps(steps))

    assert train(2) + train(3) == [0, 1, 2]
    with pytest.raises(reknit.ConfigError, match="a directory of its own"):
        train(2)


def test_a_fold_that_has_stopped_early_stays_so_when_a_later_one_resumes(tmp_path):
    def train(fails_in):
        for fold in range(2):
            new_process(tmp_path / str(fold))
            with reknit.Run({}, directory=tmp_path / str(fold), save_every=1) as run:
                for epoch in run.epochs(9):
                    for _ in run.batches("a"):
                        if (fold, epoch) == fails_in:
                            raise Killed
                        trained.put((fold, epoch))
                    if epoch >= 1:
                        break

    trained = queue.SimpleQueue()  # A list would be restored.
    with pytest.raises(Killed):
        train((1, 1))
    train(None)
    assert [trained.get() for _ in range(trained.qsize())] == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_loop_that_would_go_on_after_its_break_is_refused(directory):
    def train(enter, fault):
        training = Training(fault)
        with enter(training.state) as run:
            while run.step < 30:
                training.update(1.0)
                run.advance()
                if run.step == 2:
                    break
            while run.step < 5:
                training.update(2.0)
                run.advance()

    with pytest.raises(reknit.StateError, match="a loop that had ended"):
        interrupted(train, directory, "preempt")
