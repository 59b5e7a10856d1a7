"""Values come back that the loop changes without assigning a variable, or in a function that yields."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch

from support.interrupting import interrupted, undisturbed


def edits_a_table(enter, fault):
    table = pd.DataFrame(0.0, index=["loss"], columns=["total"])
    with enter({}) as run:
        for _ in run.epochs(2):
            for batch in run.batches([1, 2]):
                fault()
                table.loc["loss", "total"] += batch
    return table.to_dict()


def yields_each_epoch(enter, fault):
    def train():
        for _ in run.epochs(2):
            total = 0
            for batch in run.batches([1, 2]):
                fault()
                total += batch
            yield total

    totals = []
    with enter({}) as run:
        for total in train():
            totals.append(total)
    return totals


class Centering:
    def __init__(self, module):
        self.mean = torch.zeros(1)
        module.register_forward_hook(self.center)

    def center(self, module, inputs, output):
        self.mean = 0.5 * self.mean + output.detach()
        return output - self.mean


def has_a_hook(enter, fault):
    model, outputs = torch.nn.Linear(1, 1), []
    Centering(model)
    with enter({"model": model}) as run:
        for _ in run.steps(4):
            fault()
            outputs.append(model(torch.ones(1)).item())
    return outputs


def draws_from_a_librarys_sampler(enter, fault):
    sampler, drawn = pytest.importorskip("scipy.stats.qmc").LatinHypercube(2, seed=0), []
    with enter({}) as run:
        for _ in run.steps(4):
            fault()
            drawn.append(sampler.random(2).tolist())
    return drawn


def counts_in_a_functions_attribute(enter, fault):
    def step():
        fault()
        step.calls += 1

    step.calls = 0
    with enter({}) as run:
        for _ in run.steps(4):
            step()
    return step.calls


def keys_a_dict_by_parameters(enter, fault):
    model = torch.nn.Linear(1, 1)
    average, counts = {each: each.detach().clone() for each in model.parameters()}, defaultdict(int)
    with enter({"model": model}) as run:
        for _ in run.steps(4):
            fault()
            for each in model.parameters():
                counts[each] += 1
                each.data += average[each].lerp_(each.data, 0.5) * counts[each]
    return [each.tolist() for each in model.parameters()]


def fills_an_array_of_objects(enter, fault):
    buffer = np.zeros(6, object)
    with enter({}) as run:
        for step in run.steps(4):
            fault()
            buffer[step] = np.arange(2) + step, "next"
    return repr(buffer)


class WithNegatives(torch.utils.data.Dataset):
    place = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.place = (self.place + 1) % 5
        return self.place


def moves_a_cursor_as_it_loads(enter, fault):
    loader, seen = torch.utils.data.DataLoader(WithNegatives()), []
    with enter({}) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                fault()
                seen.append(batch.item())
    return seen


@pytest.mark.parametrize(
    "train",
    [
        edits_a_table,
        fills_an_array_of_objects,
        moves_a_cursor_as_it_loads,
        keys_a_dict_by_parameters,
        yields_each_epoch,
        has_a_hook,
        draws_from_a_librarys_sampler,
        counts_in_a_functions_attribute,
    ],
)
def test_it_resumes_exactly(directory, train):
    result, processes = interrupted(train, directory, "preempt")
    assert result == undisturbed(train)
    assert processes >= 4
