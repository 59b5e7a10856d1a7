"""A split without a seed is the same after a restart."""

import itertools

import torch
from torch.utils.data import DataLoader, random_split

import reknit

from support.interrupting import interrupted, new_process, undisturbed


def test_a_restart_trains_and_validates_on_the_first_split(directory):
    def train(enter, fault):
        parts = random_split(range(12), [8, 4], torch.Generator().manual_seed(next(seeds)))
        training, validation = (DataLoader(each, 4, shuffle=True) for each in parts)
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
