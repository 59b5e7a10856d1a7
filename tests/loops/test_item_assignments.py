"""A few items that a loop assigns in a large variable come back, though a sample would miss them."""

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


def test_a_script_ends_as_without_reknit(directory, monkeypatch):
    monkeypatch.setattr(contents, "_SURVEYED_BYTES", 8000)
    monkeypatch.setattr(contents, "_SURVEYED_SCALARS", 2000)
    assert interrupted(assigns_items, directory, "preempt")[0] == undisturbed(assigns_items)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("a[i] = b", "a"),
        ("a[i] += b[i]", "a"),
        ("a[b[i]][0], i = b, 1", "a"),
        ("a[i if b else 0 : 2] = b", "a"),
        ("i = 0; a[i] = b", "a"),
        ("a.b[i] = a", "b"),
        ("count(a, i)", "visits"),
        ("i = a[i]", ""),
    ],
)
def test_only_the_code_that_is_still_to_run_counts(line, names):
    namespace = {"count": count, "look": lambda: assigned_from(sys._getframe(1))}
    exec(f"def f(a, b, i, c):\n c[0] = 1\n yield look()\n {line}", namespace)
    assert next(namespace["f"](0, 0, 0, [0])) == set(names.split())
