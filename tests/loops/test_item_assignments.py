"""A few items that a loop assigns in a large variable come back, though a sample would miss them."""

import operator
import sys

import numpy as np
import pytest

from reknit.worker.loops import contents
from reknit.worker.loops.item_assignments import assigned_from

from support.interrupting import interrupted, undisturbed


class Bank:
    def __init__(self):
        self.rows = np.zeros(4000)

    def update(self, index):
        self.rows[index] += index


def count(visits, index):
    visits[index] += 1


def assigns_items(enter, fault):
    table, visits, bank = np.zeros(4000), [0] * 4000, Bank()
    with enter({}) as run:
        for step in run.steps(3):
            fault()
            table[step + 1] = step + 1
            count(visits, step + 1)
            bank.update(step + 1)
    return table.sum(), sum(visits), bank.rows.sum()


def bump(counts, index):
    counts[index] += 1


class Agent:
    def __init__(self):
        self.wins = 0

    def win(self):
        self.wins += 1


def changes_items_under_other_names(enter, fault):
    table, visits, sums, agents = (
        np.zeros((4000, 2)),
        [0] * 4000,
        np.zeros(4000),
        [Agent() for _ in range(150)],
    )
    with enter({}) as run:
        for step in run.steps(3):
            fault()
            row = table[step + 1]
            row += 1
            bump(visits, step + 1)
            np.add.at(sums, [step + 1], 1)
            agents[step + 1].win()
    return table.sum(), sum(visits), sums.sum(), sum(each.wins for each in agents)


class ReplayBuffer(Bank):
    __module__ = "numpy"

    def add(self, index):
        self.rows[index] = index


def has_a_library_change_items(enter, fault):
    table, buffer = np.zeros(4000), ReplayBuffer()
    with enter({}) as run:
        for step in run.steps(3):
            fault()
            operator.setitem(table, step + 1, 1)
            buffer.add(step + 1)
    return table.sum(), buffer.rows.sum()


@pytest.mark.parametrize(
    "train", [assigns_items, changes_items_under_other_names, has_a_library_change_items]
)
def test_a_script_ends_as_without_reknit(directory, monkeypatch, train):
    monkeypatch.setattr(contents, "_SURVEYED_BYTES", 8000)
    monkeypatch.setattr(contents, "_SURVEYED_SCALARS", 2000)
    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("a[i] = b", "a"),
        ("a[i] += b[i]", "a"),
        ("a[b[i]][0], i = b, 1", "a"),
        ("a[i if b else 0 : 2] = b", "a"),
        ("i = 0; a[i] = b", "a"),
        ("a.b[i] = a", "b"),
        ("count(a, i)", "visits count a i"),
        ("i = a.reshape(2)\n i[0] = 1", "i a reshape"),
        ("i = a.copy()\n i[0] = 1", "i"),
        ("i = a[i]", ""),
        ("heapq.heapreplace(a, b[i])", "a"),
        ("draw(b[0], image=a)", "a"),
        ("i = random.choice(a) + len(b)", ""),
    ],
)
def test_only_the_code_that_is_still_to_run_counts(line, names):
    namespace = {"count": count, "look": lambda: assigned_from(sys._getframe(1))}
    exec(f"def f(a, b, i, c):\n c[0] = 1\n yield look()\n {line}", namespace)
    assert next(namespace["f"](0, 0, 0, [0])) == set(names.split())
