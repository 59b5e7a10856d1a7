"""The long lists of records that reinforcement learning keeps come back whole."""

import dataclasses
import operator
import random
from collections import deque, namedtuple

import numpy as np
import pytest
import torch

import reknit
from reknit.worker.loops import histories

from support.interrupting import interrupted, undisturbed

Transition = namedtuple("transition", ["state", "following", "reward"])


@dataclasses.dataclass
class Experience:
    state: object
    following: object
    reward: float


def as_tuple(*fields):
    return fields


class Memory:
    def __init__(self, items):
        self.items = items


@pytest.mark.parametrize(
    ("record", "make", "per_step"),
    [
        (Transition, lambda: deque(maxlen=5), 2),
        (Experience, deque, 2),
        (Transition, lambda: deque(maxlen=5000), 2000),
        (Experience, list, 2000),
        (as_tuple, deque, 2000),
    ],
)
def test_a_script_ends_as_without_reknit(directory, record, make, per_step):
    def train(enter, fault):
        memory, drawn = Memory(make()), []
        with enter({}) as run:
            for _ in run.steps(4):
                fault()
                for number, state in enumerate(torch.rand(per_step, 2)):
                    memory.items.append(record(state, state + 1 if number % 3 else None, random.random()))
                drawn += random.choices(memory.items, k=2)
        return repr(drawn), repr(list(memory.items)[::97]), len(memory.items), type(memory.items)

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


def test_an_item_that_cannot_be_saved_is_refused_when_the_loop_uses_it(directory):
    def train(enter, fault):
        opponents = deque()
        with enter({}) as run:
            for _ in run.steps(3):
                fault()
                opponents.append(operator.itemgetter(0))
                opponents[0]("a")

    with pytest.raises(reknit.StateError, match="`opponents`"):
        interrupted(train, directory, "preempt")


def test_a_history_that_cannot_be_saved_keeps_its_length_and_does_not_stop_training(directory):
    def train(enter, fault):
        figures, by_step, total = [], {}, 0
        with enter({}) as run:
            for step in run.steps(3):
                fault()
                figures.append(operator.itemgetter(0))
                by_step[step] = {"figure": operator.itemgetter(0), "total": total}
                total += step
        return total, len(figures), {step: each["total"] for step, each in by_step.items()}

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


@pytest.mark.parametrize("seed", range(10))
def test_packing_keeps_each_item_and_its_type(seed):
    rng = random.Random(seed)
    kinds = [
        rng.random,
        lambda: rng.randrange(2 ** rng.choice([8, 70])),
        lambda: rng.random() < 0.5,
        lambda: np.float32(rng.random()),
        lambda: np.full(2, rng.randrange(9)),
        lambda: np.zeros(rng.randrange(3)),
        lambda: rng.choice([None, 0.5]),
        lambda: rng.choice(["a", 1]),
    ]
    columns = rng.sample(kinds, 3)
    for value in (
        [columns[0]() for _ in range(1001)],
        deque(tuple(each() for each in columns) for _ in range(101)),
    ):
        assert repr(histories.unpack(histories.pack(value))) == repr(value)
