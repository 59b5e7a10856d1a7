"""A loop on `run.steps` that reads its own loader gets its variables back too, with no warning."""

import copy
import io
import logging
import time
from datetime import datetime

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

from support.interrupting import interrupted, undisturbed

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS, TOTAL = torch.arange(12.0).reshape(6, 2) / 10, 8


def cycle(loader):
    while True:
        yield from loader


def made():
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return model, optimizer, {"model": model, "optimizer": optimizer}


def train_on(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := (model(batch.float()) - 1).square().mean()).backward()
    optimizer.step()
    return loss.item()


def weights(model):
    return [each.tolist() for each in model.parameters()]


def running_loss_steers_the_rate(enter, fault):
    model, optimizer, state = made()
    batches, running = cycle(DataLoader(ROWS, 2, shuffle=True)), 0.0
    with enter(state) as run:
        for _ in run.steps(TOTAL):
            fault()
            running = 0.9 * running + 0.1 * train_on(model, optimizer, next(batches))
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + running)
    return weights(model), running


def validation_from_a_second_generator(enter, fault):
    model, optimizer, state = made()
    seeded = torch.Generator().manual_seed(1)
    loader, held_out = DataLoader(ROWS, 2, shuffle=True, generator=seeded), DataLoader(ROWS[:5], shuffle=True)
    batches, validation, best, best_weights = cycle(loader), cycle(held_out), float("inf"), None
    with enter(state) as run:
        for step in run.steps(TOTAL):
            fault()
            train_on(model, optimizer, next(batches))
            if step % 3 == 2:
                with torch.no_grad():
                    score = sum(model(next(validation)).item() for _ in range(2))
                if score < best:
                    best, best_weights = score, copy.deepcopy(model)
                else:
                    optimizer.param_groups[0]["lr"] /= 2
    return weights(model), weights(best_weights), len(loader), seeded.get_state().tolist()


def fetched_ahead_and_replaced(enter, fault):
    model, optimizer, state = made()
    loader = DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 1, 0))
    batches, epoch, losses = iter(loader), 0, []
    batch = next(batches)
    with enter(state) as run:
        for _ in run.steps(TOTAL):
            fault()
            losses.append(train_on(model, optimizer, batch))
            try:
                batch = next(batches)
            except StopIteration:
                epoch += 1
                loader.sampler.set_epoch(epoch)
                batches = iter(loader)
                batch = next(batches)
    return weights(model), losses, epoch


class Endless:
    def __init__(self, loader):
        self.loader, self.batches, self.count = loader, iter(loader), 0

    def __next__(self):
        self.count += 1
        try:
            return next(self.batches)
        except StopIteration:
            self.batches = iter(self.loader)
            return next(self.batches)


def an_iterator_class(enter, fault):
    model, optimizer, state = made()
    batches, total = Endless(DataLoader(ROWS, 2, shuffle=True)), 0
    with enter(state) as run:
        for _ in run.steps(TOTAL):
            fault()
            total += train_on(model, optimizer, next(batches) / batches.count)
    return weights(model), total


def a_stream_that_draws_from_a_variable(enter, fault):
    rng = np.random.default_rng(0)

    class Shuffled(IterableDataset):
        def __iter__(self):
            return (ROWS[each] * rng.random() for each in rng.permutation(6))

    model, optimizer, state = made()
    batches = cycle(DataLoader(Shuffled(), 2))
    with enter(state) as run:
        for _ in run.steps(TOTAL):
            fault()
            train_on(model, optimizer, next(batches))
    return weights(model), rng.random()


def with_a_bar_a_logger_and_timers(enter, fault):
    model, optimizer, state = made()
    batches, total, logger, sink = cycle(DataLoader(ROWS, 2, shuffle=True)), 0, None, io.StringIO()
    last, started, spent = time.time(), datetime.now(), None
    with enter(state) as run:
        for _ in (bar := tqdm(run.steps(TOTAL), file=sink)):
            fault()
            total += train_on(model, optimizer, next(batches))
            logger, took, last = logger or logging.getLogger("script"), time.time() - last, time.time()
            spent = max(spent or started - started, datetime.now() - started)
            bar.set_description(f"{took} {spent}")
            print(total, file=sink)
    return weights(model), total


SCRIPTS = [running_loss_steers_the_rate, validation_from_a_second_generator, fetched_ahead_and_replaced]
SCRIPTS += [an_iterator_class, a_stream_that_draws_from_a_variable, with_a_bar_a_logger_and_timers]


@pytest.mark.parametrize("how", ["preempt", pytest.param("kill", marks=pytest.mark.slow)])
@pytest.mark.parametrize("train", SCRIPTS)
def test_a_script_ends_as_without_reknit(directory, caplog, train, how):
    result, processes = interrupted(train, directory, how)
    assert result == undisturbed(train)
    assert processes > 3
    assert "The loop" not in caplog.text
