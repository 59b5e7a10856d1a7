"""Scripts that reorder or extend their data in place, or count their stages, resume exactly."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Sampler, Subset

import reknit

from support.interrupting import interrupted, new_process, undisturbed


def shuffled_batches(rows):
    random.shuffle(rows)
    for start in range(0, len(rows), 2):
        yield rows[start : start + 2]


def shuffles_in_a_generator(enter, fault):
    rows, seen = list(range(6)), []
    with enter({}) as run:
        for _ in run.epochs(2):
            for batch in run.batches(shuffled_batches(rows)):
                fault()
                seen.append(batch)
    return seen


class Bins(Sampler):
    def __init__(self):
        self.bins = [list(range(start, start + 4)) for start in (0, 4, 8)]

    def __iter__(self):
        for each in self.bins:
            np.random.shuffle(each)
            yield each


def shuffles_in_a_sampler(enter, fault):
    loader, seen = DataLoader(range(12), batch_sampler=Bins()), []
    with enter({}) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                fault()
                seen.append(batch.tolist())
    return seen


class Episodes(Sampler):
    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(5):
            yield torch.randperm(12)[:4].tolist()


def draws_each_batch(enter, fault, workers=0):
    loader, seen = DataLoader(range(12), batch_sampler=Episodes(), num_workers=workers), []
    with enter({}) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                fault()
                seen.append((batch + torch.rand(())).tolist())
    return seen


def draws_each_batch_for_a_worker(enter, fault):
    return draws_each_batch(enter, fault, 1)


def labels_more_samples(enter, fault):
    labelled, seen = Subset(range(9), [0, 1]), []
    with enter({}) as run:
        for _ in run.epochs(3):
            for batch in run.batches(DataLoader(labelled, 2)):
                fault()
                seen.append(batch.tolist())
            labelled.indices.append(random.randrange(9))
    return seen


def count_to_four(run, fault, state):
    count = 0
    while count < 4:
        fault()
        state["total"] += count
        count += 1
        run.advance()


def has_its_block_in_one_line(enter, fault):
    with enter(state := {"total": 0}) as run: count_to_four(run, fault, state)  # fmt: skip  # noqa: E701
    return state


@pytest.mark.parametrize(
    "train",
    [
        shuffles_in_a_generator,
        shuffles_in_a_sampler,
        draws_each_batch,
        draws_each_batch_for_a_worker,
        labels_more_samples,
        has_its_block_in_one_line,
    ],
)
def test_a_script_ends_as_without_reknit(directory, train):
    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


def test_a_running_total_of_epochs_is_added_to_once(directory):
    def train(enter, fault):
        total, seen = 0, []
        with enter({}) as run:
            for size, epochs in (1, 1), (2, 2):
                total += epochs
                for epoch in run.epochs(total):
                    for _ in run.batches(range(size)):
                        fault()
                        seen.append((epoch, size))
        return seen

    assert interrupted(train, directory, "preempt")[0] == [(0, 1), (1, 2), (1, 2), (2, 2), (2, 2)]


def test_an_optimizer_that_has_replaced_the_states_comes_back(directory):
    def train(epochs):
        new_process(directory)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.bias])
        with reknit.Run({"model": model, "optimizer": optimizer}, directory=directory) as run:
            for epoch in run.epochs(epochs):
                if epoch == 1:
                    optimizer = torch.optim.SGD(model.parameters())
                for _ in run.batches(range(2)):
                    optimizer.step()
        return len(optimizer.param_groups[0]["params"])

    assert train(2) == train(3) == 2
