"""A table or a function that the loop has assigned comes back, and what cannot is refused."""

import csv
import io
import itertools
import logging
import operator
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pandas as pd
import pytest
import torch
from tqdm import tqdm

import reknit
from reknit.worker.loops.tables import describe_table, remake_table

from support.interrupting import interrupted, new_process, undisturbed


def halve(value):
    return value / 2


def tables_and_functions(enter, fault):
    history, scale, activation = pd.DataFrame(columns=["epoch", "total"]), float, torch.nn.functional.relu
    with enter({}) as run:
        for epoch in run.epochs(3):
            total = len(history)
            for each in run.batches([-1.0, 2.0]):
                fault()
                total += scale(activation(torch.tensor(each)).item())
            history.loc[len(history)] = [epoch, total]
            scale, activation = halve, torch.nn.functional.leaky_relu
    return history.to_dict()


def things_of_a_process(enter, fault):
    total, bar, writer, file, logger, thread, uploads = 0, None, None, None, None, None, []
    started, longest, pool = time.localtime(), None, ThreadPoolExecutor(1)
    with enter({}) as run, pool:
        for epoch in run.epochs(2):
            for each in (inner := tqdm(run.batches([1.0, 2.0]), disable=True)):
                fault()
                policy = torch.distributions.Normal(each, 1)
                total += policy.sample().item()
                bar, logger = (
                    tqdm(disable=True) if bar is None else bar,
                    logger or logging.getLogger("script"),
                )
                file = file or io.StringIO()
                writer = writer or csv.writer(file)
                writer.writerow([total, started, longest])
                started, longest = time.localtime(), datetime.now() - datetime.min
                inner.set_description(str(total))
                uploads.append(pool.submit(int))
            total += policy.mean.item()
            if thread:
                thread.join()
            (thread := threading.Thread(target=int, args=[epoch])).start()
    return total


@pytest.mark.parametrize("train", [tables_and_functions, things_of_a_process])
def test_a_script_ends_as_without_reknit(directory, caplog, train):
    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)
    assert "The loop" not in caplog.text


def test_a_table_keeps_its_labels_and_types():
    columns = {
        "n": [1, 2],
        "name": ["a", None],
        "at": pd.to_datetime(["2020-01-01", "2020-01-02"]),
        7: [[1], 2],
    }
    table = pd.DataFrame(columns, index=pd.Index(["x", "y"], name="row"))
    pd.testing.assert_frame_equal(remake_table(describe_table(table)), table)
    pd.testing.assert_series_equal(remake_table(describe_table(table["n"])), table["n"])


@pytest.mark.parametrize("make", [itertools.count, lambda: (each for each in range(9))])
def test_an_iterator_that_the_loop_draws_from_is_refused_at_once(directory, make):
    rates = make()
    with pytest.raises(reknit.ConfigError, match="`rates`"), reknit.Run({}, directory=directory) as run:  # noqa: PT012
        for _ in run.batches(range(3)):
            next(rates)
    assert run.step == 0


def test_what_cannot_come_back_is_refused_until_the_script_does_without_it(directory):
    def train(total):
        new_process(directory)
        scale, logger = None, None
        with reknit.Run({}, directory=directory) as run:
            for _ in run.epochs(total):
                logger, scale = logger or logging.getLogger("script"), scale or operator.itemgetter(0)

    def edited(total):
        new_process(directory)
        _scale, logger = None, None
        with reknit.Run({}, directory=directory) as run:
            for _ in run.epochs(total):
                logger, _scale = logger or logging.getLogger("script"), _scale or operator.itemgetter(0)
        return logger.name

    train(1)
    with pytest.raises(reknit.StateError, match="`scale` a itemgetter"):
        train(2)
    edited.__code__ = edited.__code__.replace(co_qualname=train.__code__.co_qualname)
    assert edited(2) == "script"
