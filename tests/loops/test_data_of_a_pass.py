"""Samplers, streams and loaders that change their own data as they are read resume exactly."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from support.interrupting import interrupted, undisturbed


class Identities(Sampler):
    """It goes round each class's samples, across epochs."""

    def __init__(self):
        self.rows = {label: list(range(label, 12, 3)) for label in range(3)}
        self.used = dict.fromkeys(range(3), 0)

    def __iter__(self):
        for _ in range(3):
            label = random.randrange(3)
            yield self.rows[label][self.used[label] : self.used[label] + 2]
            self.used[label] += 2
            if self.used[label] == 4:
                random.shuffle(self.rows[label])
                self.used[label] = 0


def rotate(rows):
    rows.append(rows.pop(0))


class Rotating(Sampler):
    def __init__(self):
        self.rows, self.others = {"a": [0, 1, 2], "b": [3, 4, 5]}, [6, 7, 8]

    def __iter__(self):
        for rows in self.rows.values():
            rows.insert(0, rows.pop())
        rotate(self.others)
        return iter([*self.rows["a"], *self.rows["b"], *self.others])


class Packing(IterableDataset):
    """What does not fill a sample waits for the next epoch."""

    def __init__(self):
        self.buffer = []

    def __iter__(self):
        for token in range(7):
            self.buffer.append(token)
            if len(self.buffer) == 3:
                sample, self.buffer = self.buffer, []
                yield torch.tensor(sample)


class Caching(IterableDataset):
    def __init__(self):
        self.is_loaded, self.rows = False, None

    def __iter__(self):
        if not self.is_loaded:
            self.is_loaded, self.rows = True, memoryview(b"abc")
        yield from self.rows


class Cursor:
    def __init__(self):
        self.index = 0

    def get_iterator(self):
        self.index = 0

        def batches():
            while self.index < 3:
                yield self.index
                self.index += 1

        return batches()


class Endless:
    def __init__(self):
        self.index = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.index += 1
        return self.index


class Permuting:
    def __init__(self):
        self.rows = self.original = torch.arange(6)

    def __iter__(self):
        self.rows, self.at = self.rows[torch.randperm(6)], 0
        return self

    def __next__(self):
        if self.at == 6:
            raise StopIteration
        self.at += 2
        return self.rows[self.at - 2 : self.at] + self.original[:2]


class Wrapping:
    def __init__(self):
        self.rows = [1, 2, 3]

    def __iter__(self):
        random.shuffle(self.rows)
        self.rest = iter(self.rows)
        return self

    def __next__(self):
        return next(self.rest)


def with_identities(workers=0):
    return DataLoader(range(12), batch_sampler=Identities(), num_workers=workers)


def with_rotation():
    return DataLoader(range(9), 3, sampler=Rotating())


def with_packing():
    return DataLoader(Packing())


def with_a_cache():
    return DataLoader(Caching())


def as_it_is(loader):
    return loader


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("how", ["preempt", slow("kill")])
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (with_identities, as_it_is),
        slow(lambda: with_identities(1), as_it_is),
        slow(with_rotation, as_it_is),
        slow(with_packing, as_it_is),
        slow(with_a_cache, as_it_is),
        (Cursor, Cursor.get_iterator),
        slow(Endless, lambda loader: itertools.islice(loader, 3)),
        (Permuting, as_it_is),
        slow(Wrapping, as_it_is),
    ],
)
def test_a_loop_on_batches(directory, caplog, make, read, how):
    def train(enter, fault):
        loader, other, seen = make(), Endless(), []
        with enter({}) as run:
            for _ in run.epochs(3):
                for batch in run.batches(read(loader)):
                    fault()
                    seen.append((str(batch), next(other)))
        return seen

    assert interrupted(train, directory, how)[0] == undisturbed(train)
    assert "anew" not in caplog.text


def cycle(loader):
    while True:
        yield from loader


class Alternating:
    def __init__(self, head, tail):
        self.head, self.tail, self.step = cycle(head), cycle(tail), 0

    def __next__(self):
        self.step += 1
        if self.step % 2:
            return next(self.tail)
        return next(self.head)


@pytest.mark.parametrize("how", ["preempt", slow("kill")])
@pytest.mark.parametrize(
    "make",
    [
        slow(lambda: cycle(with_identities())),
        slow(lambda: cycle(with_rotation())),
        slow(lambda: cycle(with_packing())),
        lambda: Alternating(DataLoader(range(6), 2, shuffle=True), DataLoader(range(6), 2, shuffle=True)),
    ],
)
def test_a_loop_on_steps(directory, make, how):
    def train(enter, fault):
        batches, seen = make(), []
        with enter({}) as run:
            for _ in run.steps(7):
                fault()
                seen.append(next(batches).tolist())
        return seen

    assert interrupted(train, directory, how)[0] == undisturbed(train)


def test_what_the_steps_change_beside_the_pass_stays(directory):
    def counted(progress):
        for row in range(3):
            progress["loaded"] += 1
            yield row

    def train(enter, fault):
        progress = {"loaded": 0, "sum": 0}
        with enter({}) as run:
            for _ in run.epochs(2):
                for row in run.batches(counted(progress)):
                    fault()
                    progress["sum"] += row + progress["loaded"]
        return progress

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)
