"""Loaders that look alike each get their own place back, and none may be read ahead of `run.batches`."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader

import reknit

from support.interrupting import interrupted, undisturbed

ROWS = torch.arange(6.0)


class Endless:
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def __next__(self):
        try:
            return next(self.batches)
        except StopIteration:
            self.batches = iter(self.loader)
            return next(self.batches)


def on_two_lines(run, fault, seen, first, second):
    for _ in run.steps(7):
        fault()
        seen.append(next(first).tolist())
        seen.append(next(second).tolist())


def on_one_line(run, fault, seen, first, second):
    for _ in run.steps(7):
        fault()
        for each in first, second:
            seen.append(next(each).tolist())


@pytest.mark.parametrize(("loop", "size"), [(on_two_lines, 3), (on_one_line, 2)])
def test_two_loaders_of_one_kind_and_length_resume(directory, loop, size):
    def train(enter, fault):
        gc.collect()
        first, second = (
            Endless(DataLoader(ROWS, 2, shuffle=True)),
            Endless(DataLoader(-ROWS, size, shuffle=True)),
        )
        with enter(state := {"seen": []}) as run:
            loop(run, fault, state["seen"], first, second)
        return state

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


def test_two_such_loaders_that_one_line_reads_by_turns_are_refused(directory):
    loaders = [Endless(DataLoader(ROWS)), Endless(DataLoader(-ROWS))]
    refusal = pytest.raises(reknit.StateError, match="by turns")
    with refusal, reknit.Run({}, directory=directory) as run:
        for step in run.steps(3):
            next(loaders[step % 2])
    assert run.step == 1


def one_ahead(batches):
    last = next(batches)
    for batch in batches:
        yield last
        last = batch


def by_next(batches):
    while (batch := next(batches, None)) is not None:
        yield batch


@pytest.mark.parametrize(("wrap", "is_refused"), [(one_ahead, True), (by_next, False)])
def test_a_prefetcher_around_the_batches_is_refused_at_once(directory, wrap, is_refused):
    model, trained = torch.nn.Linear(1, 1), []
    expected = pytest.raises(reknit.ConfigError, match="reads ahead") if is_refused else nullcontext()
    with expected, reknit.Run({"model": model}, directory=directory) as run:
        for row in wrap(run.batches(ROWS)):
            trained.append(model(row[None]).backward())
            model.zero_grad()  # So a step leaves no trace, as one that a `GradScaler` skips.
    assert len(trained) == (0 if is_refused else len(ROWS))
