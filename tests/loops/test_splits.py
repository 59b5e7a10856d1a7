"""A split without a seed is the same after a restart."""

import itertools

import torch
from torch.utils.data import DataLoader, Dataset, Subset, random_split

import reknit

from support.interrupting import interrupted, new_process, undisturbed


class Transformed(Dataset):
    def __init__(self, part):
        self.part = part

    def __len__(self):
        return len(self.part)

    def __getitem__(self, index):
        return -self.part[index]


def test_another_fold_is_an_edit(directory):
    def train(fold):
        new_process(directory)
        part = Subset(range(12), [fold, fold + 2])
        with reknit.Run({}, directory=directory) as run:
            list(run.steps(fold + 1))
        return part.indices

    assert (train(0), train(1)) == ([0, 2], [1, 3])


def test_a_restart_trains_and_validates_on_the_first_split(directory):
    def train(enter, fault):
        parts = random_split(range(12), [8, 4], torch.Generator().manual_seed(next(seeds)))
        training, validation = (DataLoader(Transformed(each), 4, shuffle=True) for each in parts)
        with enter(state := {"seen": []}) as run:
            for _ in run.epochs(2):
                for batch in run.batches(training):
                    fault()
                    state["seen"].append(batch.tolist())
                state["seen"] += [each.tolist() for each in validation]
        return state

    seeds = itertools.count()
    expected, seeds = undisturbed(train), itertools.count()
    assert interrupted(train, directory, "preempt")[0] == expected


def test_a_split_of_other_sizes_is_an_edit(directory):
    def train(epochs, sizes):
        new_process(directory)
        part, _ = random_split(range(12), sizes)
        with reknit.Run({}, directory=directory) as run:
            for _ in run.epochs(epochs):
                for _ in run.batches(part):
                    pass
        return run.step

    assert (train(1, [8, 4]), train(2, [10, 2])) == (8, 18)
