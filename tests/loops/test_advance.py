"""A loop of the script's own around `advance` or `steps` resumes with all that it does between two steps."""

import contextlib
import io
import itertools
import random
import sched
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

import reknit
from reknit.checkpoint.repository.repository import Repository
from reknit.storage import open_store

from support.interrupting import Killed, interrupted, new_process, undisturbed

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS, PASS, EPOCHS, TOTAL = torch.arange(6.0), 3, 3, 7


def new_state():
    return {"seen": [], "rate": 1.0}


def work(state, batch=0.0):
    state["seen"].append(float(batch) + state["rate"] * random.random() + torch.rand(()).item())
    return state["seen"][-1]


def validate(state):
    state["rate"] *= 0.5
    return float(sum(DataLoader(ROWS, shuffle=True))) + random.random()


def validates_after_advance(enter, fault):
    best, step = 99.0, 0
    with enter(state := new_state()) as run:
        noise = random.random()
        while step < TOTAL:
            fault()
            work(state, noise + best)
            run.advance()
            step += 1
            if step % 2 == 0:
                best = min(best, validate(state))
    return state, best


def leaves_after_advance(enter, fault):
    total = 0
    with enter(state := new_state()) as run:
        while True:
            try:
                fault()
                total += work(state)
            finally:
                run.advance()
            if total > 5:
                break
    return state, total


def a_generator_of_its_own(enter, fault):
    with enter(state := new_state()) as run:
        rng, other, losses = np.random.default_rng(0), torch.Generator().manual_seed(0), []
        for _ in range(run.step, TOTAL):
            fault()
            losses.append(work(state, rng.random() + torch.rand((), generator=other)))
            run.advance()
    return state, losses


def drawn_from(rng):
    while True:
        yield rng.random()


def reads_a_generator(enter, fault):
    rng, count = random.Random(0), 0
    with enter(state := new_state()) as run:
        for batch in drawn_from(rng):
            fault()
            work(state, batch)
            count += 1
            run.advance()
            if count == TOTAL:
                break
    return state


def skips_in_a_generator(enter, fault):
    rng, total = random.Random(0), 0.0
    with enter(state := new_state()) as run:
        for batch in itertools.islice(drawn_from(rng), run.step, TOTAL):
            fault()
            total += work(state, batch + total)
            run.advance()
    return state


def works_out_its_epoch(enter, fault):
    best = 99.0
    with enter(state := new_state()) as run:
        first, done = divmod(run.step, PASS)
        for epoch in range(first, EPOCHS):
            total, order = 0.0, random.sample(range(PASS), PASS)
            state["rate"] += 1
            for number in range(done, PASS):
                fault()
                total += work(state, order[number] + epoch + best)
                run.advance()
            done, best = 0, min(best, total + validate(state))
    return state, best


def one_epoch(run, state, loader, fault):
    total, done = 0.0, run.step % len(loader)
    for number, batch in enumerate(loader):
        if number < done:
            continue
        fault()
        total += work(state, batch.sum())
        run.advance()
    return total


def skips_batches_in_a_function(enter, fault):
    loader, history = DataLoader(ROWS, 2), []
    with enter(state := new_state()) as run:
        for _ in range(run.step // PASS, EPOCHS):
            history.append(one_epoch(run, state, loader, fault) + validate(state))
    return state, history


def counts_past_all_it_has_had(enter, fault):
    seen, total = 0, 0.0
    with enter(state := new_state()) as run:
        for epoch in range(EPOCHS):
            state["rate"] *= 0.9
            for batch in range(PASS):
                seen += 1
                if seen <= run.step:
                    continue
                fault()
                total += work(state, batch + epoch + total)
                run.advance()
    return state, total


def counts_past_them_without_an_epoch(enter, fault):
    seen = 0
    with enter(state := new_state()) as run:
        for _ in range(EPOCHS):
            for batch in DataLoader(ROWS, 2, generator=torch.Generator()):
                rows, seen = batch.sum(), seen + 1
                if seen <= run.step:
                    continue
                fault()
                work(state, rows)
                run.advance()
    return state


def keeps_its_epoch_in_the_state(enter, fault):
    with enter(state := new_state() | {"epoch": 0}) as run:
        for epoch in range(state["epoch"], EPOCHS):
            state["epoch"], total = epoch, 0.0
            for _ in range(run.step - epoch * PASS, PASS):
                fault()
                total += work(state)
                run.advance()
            state["rate"] += total
    return state


def two_stages(enter, fault):
    with enter(state := new_state()) as run:
        while run.step < 3:
            fault()
            work(state)
            run.advance()
        validate(state)
        total = 0.0
        while run.step < TOTAL:
            fault()
            total += work(state, total)
            run.advance()
    return state


def advances_in_a_generator(enter, fault):
    def counted(run):
        for step in range(run.step, TOTAL):
            yield step
            run.advance()
            state["rate"] *= 0.9

    with enter(state := new_state()) as run:
        for step in counted(run):
            fault()
            work(state, step)
    return state


def saves_its_best_before_the_scheduler(enter, fault):
    with enter(state := new_state()) as run:
        while run.step < TOTAL:
            fault()
            work(state)
            run.advance()
            run.save(metrics={"loss": validate(state)})
            state["rate"] += 1
    return state


def steps_in_each_epoch(enter, fault):
    best, bad = 99.0, 0
    with enter(state := new_state()) as run:
        for epoch in range(EPOCHS):
            total = 0.0
            for _ in run.steps((epoch + 1) * PASS):
                fault()
                total += work(state, best + bad)
            score = total + validate(state)
            best, bad = min(best, score), bad + (score > best)
    return state, best, bad


def steps_from_its_epoch(enter, fault):
    best = 99.0
    with enter(state := new_state()) as run:
        for epoch in range(run.step // PASS, EPOCHS):
            total = 0.0
            for _ in run.steps((epoch + 1) * PASS):
                fault()
                total += work(state, best)
            best = min(best, total + validate(state))
    return state, best


def steps_in_two_stages(enter, fault):
    with enter(state := new_state()) as run:
        for _ in run.steps(3):
            fault()
            work(state)
        validate(state)
        for _ in run.steps(TOTAL):
            fault()
            work(state)
    return state


def steps_beside_an_iterator_that_it_moves(enter, fault):
    rng, total = random.Random(0), 0.0
    with enter(state := new_state()) as run:
        batches = itertools.islice(drawn_from(rng), run.step, None)
        for _ in run.steps(TOTAL):
            fault()
            total += work(state, next(batches) + total)
    return state


def reads_a_generator_in_each_epoch(enter, fault):
    with enter(state := new_state()) as run:
        for _ in range(run.step // PASS, 2):
            for number in (each for each in range(run.step % PASS, PASS)):
                fault()
                work(state, number)
                run.advance()
            validate(state)
    return state


def has_a_progress_bar(enter, fault):
    with enter(state := new_state()) as run:
        for _ in range(int(run.step / PASS), 2):
            for _ in tqdm(range(run.step % PASS, PASS), file=io.StringIO()):
                fault()
                work(state)
                run.advance()
            validate(state)
    return state


def asks_for_its_step_in_each_epoch(enter, fault):
    loader = DataLoader(ROWS, 2)
    with enter(state := new_state()) as run:
        for epoch in range(int(run.step / PASS), 2):
            while run.step < (epoch + 1) * len(loader):
                fault()
                work(state)
                run.advance()
            validate(state)
    return state


def saves_its_best_at_the_last_batch(enter, fault):
    with enter(state := new_state()) as run:
        for _ in range(run.step // PASS, 2):
            for batch in itertools.islice(DataLoader(ROWS, 2), run.step % PASS, None):
                fault()
                loss = work(state, batch.sum())
                run.advance()
                run.save(metrics={"loss": loss})
            validate(state)
    return state


class Trainer:
    def __init__(self):
        self.state, self.epoch, self.count = new_state(), 0, 0

    def one_epoch(self, run, fault):
        count = self.count
        for number in range(run.step - self.epoch * PASS, PASS):
            fault()
            work(self.state, number + count)
            count += 1
            run.advance()
        self.count = count

    def fit(self, enter, fault):
        with enter(self.state) as run:
            for self.epoch in range(run.step // PASS, EPOCHS):
                self.one_epoch(run, fault)
        return self.state


def keeps_its_epoch_in_an_attribute(enter, fault):
    return Trainer().fit(enter, fault)


class Rows:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        return self.position


def reads_an_iterator_of_its_own_class(enter, fault):
    rows = Rows()
    with enter(state := new_state()) as run:
        for row in rows:
            fault()
            work(state, row)
            run.advance()
            if row == PASS:
                break
    return state


class Stream(IterableDataset):
    def __init__(self, state, *, goes_on):
        self.state, self.goes_on = state, goes_on

    def __iter__(self):
        for number in range(TOTAL):
            self.state["rows"] += 1
            yield self.state["rows"] if self.goes_on else number


def reads_a_stream_that_counts(*, goes_on):
    def train(enter, fault):
        with enter(state := new_state() | {"rows": 0}) as run:
            for row in DataLoader(Stream(state, goes_on=goes_on)):
                fault()
                work(state, row)
                run.advance()
                if state["rows"] >= PASS + 1:
                    break
        return state

    return train


def counts_in_the_stream_of_an_epoch(enter, fault):
    with enter(state := new_state() | {"rows": 0}) as run:
        for _ in run.epochs(1):
            for rows in run.batches(DataLoader(Stream(state, goes_on=False), 2)):
                fault()
                work(state, rows.sum() + state["rows"])
    return state


def set_up(stack, enter, state):
    @contextlib.contextmanager
    def experiment():
        with enter(state) as run:
            yield run

    return stack.enter_context(experiment())


def enters_through_helpers(enter, fault):
    count = 0
    with contextlib.ExitStack() as stack:
        run = set_up(stack, enter, state := new_state())
        while count < PASS:
            fault()
            work(state)
            run.advance()
            count += 1
    return state


def divides_to_find_its_epoch(enter, fault):
    with enter(state := new_state()) as run:
        for epoch in range(int(run.step / PASS), 2):
            for number in (each for each in range(run.step - epoch * PASS, PASS)):
                fault()
                work(state, number)
                run.advance()
            validate(state)
    return state


def advances_twice_in_a_round(enter, fault):
    with enter(state := new_state()) as run:
        while run.step < 2 * PASS:
            fault()
            first = work(state)
            run.advance()
            work(state, first)
            run.advance()
    return state


class Callback:
    def __init__(self, run, fault):
        self.run, self.fault, self.best = run, fault, None

    def begin(self):
        self.best = 99.0

    def on_batch(self, state):
        self.fault()
        self.best = min(self.best, work(state, self.best / 2))
        self.run.advance()


def a_library_calls_it_back(enter, fault):
    with enter(state := new_state()) as run:
        callback, events, count = Callback(run, fault), sched.scheduler(), 0

        def on_event():
            nonlocal count
            state["rate"], count = count, count + 1
            callback.on_batch(state)

        for number in range(run.step, PASS):
            events.enterabs(number, 0, on_event)
        callback.begin()
        events.run()
    return state, callback.best, count


SCRIPTS = [
    divides_to_find_its_epoch,
    advances_twice_in_a_round,
    a_library_calls_it_back,
    reads_a_generator_in_each_epoch,
    has_a_progress_bar,
    asks_for_its_step_in_each_epoch,
    saves_its_best_at_the_last_batch,
    keeps_its_epoch_in_an_attribute,
    reads_an_iterator_of_its_own_class,
    pytest.param(reads_a_stream_that_counts(goes_on=True), id="a_stream_that_goes_on_from_the_state"),
    pytest.param(reads_a_stream_that_counts(goes_on=False), id="a_stream_that_only_counts"),
    counts_in_the_stream_of_an_epoch,
    enters_through_helpers,
    validates_after_advance,
    leaves_after_advance,
    a_generator_of_its_own,
    reads_a_generator,
    skips_in_a_generator,
    works_out_its_epoch,
    skips_batches_in_a_function,
    counts_past_all_it_has_had,
    counts_past_them_without_an_epoch,
    keeps_its_epoch_in_the_state,
    two_stages,
    advances_in_a_generator,
    saves_its_best_before_the_scheduler,
    steps_in_each_epoch,
    steps_from_its_epoch,
    steps_in_two_stages,
    steps_beside_an_iterator_that_it_moves,
]


@pytest.mark.parametrize("how", ["preempt", pytest.param("kill", marks=pytest.mark.slow)])
@pytest.mark.parametrize("train", SCRIPTS)
def test_a_script_ends_as_without_reknit(directory, train, how):
    tracer = sys.gettrace()
    result, processes = interrupted(train, directory, how)
    assert result == undisturbed(train)
    assert processes > 2
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("caught", [KeyError, ()])
def test_only_an_exception_that_leaves_the_loop_calls_a_save_off(directory, caught):
    """One rank may catch one that the others never see, and they would wait for it in their save."""
    with reknit.Run({}, directory=directory) as run:
        with contextlib.suppress(KeyError):
            for _ in range(run.step, 2):
                run.save()
                run.advance()
                with contextlib.suppress(caught):
                    {}.popitem()
                if run.step:
                    break
        run._session.wait_for_save()
        assert bool(run._session._parts.saves.durable) == bool(caught)


@pytest.mark.slow
def test_a_compiled_model_runs_while_the_loop_is_awaited(directory):
    model, results = torch.compile(torch.nn.Linear(1, 1), backend="eager", fullgraph=True), []
    with reknit.Run({"model": model}, directory=directory, save_every=1) as run:
        results.append(model(torch.ones(1)))
        while run.step < 2:
            run.advance()
            results.append(model(torch.ones(1)))
    assert len({each.item() for each in results}) == 1


def take_steps(run, batches):
    for _ in run.steps(5):
        next(batches)


class Patience:
    waited = 0


def saves_at_the_top(enter, measure):
    patience, count = Patience(), 0
    with enter(state := new_state() | {"w": np.zeros(1)}) as run:
        while run.step < TOTAL:
            count += 1
            if run.step % 2:
                patience.waited += 1
                run.save(metrics={"loss": measure(run, state)})
            state["w"] += work(state, count + patience.waited)
            run.advance()
    return state


def learn(state, batch):
    torch.ones((), requires_grad=True).backward()
    state["w"] += work(state, batch.sum())


def cycle(loader):
    while True:
        yield from loader


def reads_a_batch_before_it_saves(enter, measure):
    batches = cycle(DataLoader(ROWS, 2, shuffle=True))
    with enter(state := new_state() | {"w": np.zeros(1)}) as run:
        while run.step < TOTAL:
            batch = next(batches)
            if run.step % 2:
                run.save(metrics={"loss": measure(run, state)})
            learn(state, batch)
            run.advance()
    return state["seen"]


def saves_at_the_top_of_a_step(enter, measure):
    data = reknit.torch.Batches(ROWS, global_batch_size=2, shuffle=True)
    with enter(state := new_state() | {"w": np.zeros(1), "data": data}) as run:
        for step, batch in zip(run.steps(TOTAL), data, strict=False):
            if step % 2:
                run.save(metrics={"loss": measure(run, state)})
            learn(state, batch)
    return state["seen"]


def save_now_and_then(run, state, measure):
    if run.step % 2:
        run.save(metrics={"loss": measure(run, state)})


def saves_in_a_function(enter, measure):
    with enter(state := new_state() | {"w": np.zeros(1)}) as run:
        while run.step < TOTAL:
            save_now_and_then(run, state, measure)
            state["w"] += work(state)
            run.advance()
    return state


def saves_between_loops(enter, measure):
    with enter(state := new_state()) as run:
        for epoch in range(EPOCHS):
            for _ in run.steps((epoch + 1) * PASS):
                work(state)
            run.save(metrics={"loss": measure(run, state)})
            state["rate"] += 1
    return state


def saves_between_loops_from_its_epoch(enter, measure):
    with enter(state := new_state()) as run:
        for epoch in range(run.step // PASS, EPOCHS):
            for _ in run.steps((epoch + 1) * PASS):
                work(state)
            run.save(metrics={"loss": measure(run, state)})
            state["rate"] += 1
    return state


def saves_at_the_top_of_each_epoch(enter, measure):
    with enter(state := new_state() | {"w": np.zeros(1)}) as run:
        for epoch in range(EPOCHS):
            if epoch:
                run.save(metrics={"loss": measure(run, state)})
            for _ in range(2):
                state["w"] += work(state)
                run.advance()
        for _ in range(1):
            state["w"] += work(state)
            run.advance()
        run.save(metrics={"loss": measure(run, state)})
        for _ in range(1):
            state["w"] += work(state)
            run.advance()
    return state


@pytest.mark.parametrize(
    "script",
    [
        saves_at_the_top,
        reads_a_batch_before_it_saves,
        saves_at_the_top_of_a_step,
        saves_in_a_function,
        saves_between_loops,
        saves_between_loops_from_its_epoch,
        saves_at_the_top_of_each_epoch,
    ],
)
def test_a_resume_from_a_save_between_steps_validates_once(directory, script):
    def measure(run, state):
        if run.step not in measured:
            measured.append(run.step)
            if isinstance(run, reknit.Run):
                raise Killed
        return validate(state)

    measured = []
    result, processes = interrupted(lambda enter, fault: script(enter, measure), directory, "preempt")
    assert result == undisturbed(lambda enter, fault: script(enter, measure))
    assert processes > 3
    repository = Repository(open_store(directory))
    labelled = {each.commit.step for each in repository.summaries(repository.commits()) if each.notes.metrics}
    assert set(measured[1:]) <= labelled <= set(measured)


def test_a_save_after_the_work_and_before_advance_holds_that_work(directory):
    with reknit.Run(state := {"trained": 0}, directory=directory, keep=reknit.Keep(1, best="loss")) as run:
        while run.step < 5:
            state["trained"] += 1
            run.save(metrics={"loss": abs(state["trained"] - 3)})
            run.advance()
    assert (reknit.Checkpoints(directory).restore(state, step="best"), state) == (3, {"trained": 3})


class Curriculum(Dataset):
    def __init__(self):
        self.level = self.reads = 0
        self.rows, self.shard, self._cache = [0, 1, 2, 3], None, None

    def harder(self):
        self.level += 1

    def shuffle(self):
        random.shuffle(self.rows)

    def augment(self):
        self.transform = torch.nn.Tanh()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.shard != 1:
            self.shard, self._cache = 1, threading.Lock()
        self.reads += 1
        with self._cache:
            return self.rows[index] * self.reads + self.level


@pytest.mark.parametrize("how", ["preempt", "kill"])
def test_what_a_datasets_own_methods_change_comes_back_and_its_cache_does_not(directory, how):
    def train(enter, fault):
        loader = DataLoader(Curriculum(), 2)
        with enter(state := new_state()) as run:
            for _ in run.epochs(EPOCHS):
                for batch in run.batches(loader):
                    fault()
                    work(state, batch.sum())
                loader.dataset.harder()
                loader.dataset.shuffle()
        return state

    assert interrupted(train, directory, how)[0] == undisturbed(train)


def test_a_transform_that_an_earlier_epoch_gave_the_dataset_comes_back(directory):
    def train(enter, fault):
        loader, seen = DataLoader(Curriculum(), 2), []
        with enter({}) as run:
            for epoch in run.epochs(EPOCHS):
                if epoch == 1:
                    loader.dataset.augment()
                for batch in run.batches(loader):
                    fault()
                    seen.append(batch.tolist())
        return seen

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


def counting():
    position = 0
    while True:
        yield ROWS[position % 6]
        position += 1


def endlessly(rows):
    while True:
        yield from rows


@pytest.mark.parametrize("make", [counting, lambda: endlessly([1, 2, 3]), lambda: itertools.cycle([1, 2])])
def test_an_iterator_whose_place_nobody_keeps_is_refused(directory, make):
    batches = make()
    with (
        pytest.raises(reknit.ConfigError, match=r"`batches`.*start anew"),
        reknit.Run({}, directory=directory) as run,
    ):
        take_steps(run, batches)
    assert run.step == 1


def test_a_generator_that_only_draws_global_numbers_is_not(directory):
    def train(enter, fault):
        batches = drawn_from(random)
        with enter(state := new_state()) as run:
            for _ in run.steps(3):
                fault()
                work(state, next(batches))
        return state

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)


def while_it_has_steps(run, state, total):
    while run.step < total:
        work(state)
        run.advance()
    state["seen"].reverse()


def from_its_step(run, state, total):
    for epoch in range(run.step // 2, total // 2):
        for _ in range(run.step, 2 * epoch + 2):
            work(state)
            run.advance()
        state["rate"] *= 0.5


@pytest.mark.parametrize("loop", [while_it_has_steps, from_its_step])
def test_a_longer_run_starts_from_before_what_follows_the_loop(directory, loop):
    def train(folder, total):
        new_process(folder)
        with reknit.Run(state := new_state(), directory=folder) as run:
            loop(run, state, total)
            state["rate"] = -state["rate"]
        reknit.Checkpoints(folder).restore(final := new_state())
        assert final == state
        return state

    assert train(directory / "longer", 2) == train(directory / "longer", 2)
    assert train(directory / "longer", 4) == train(directory / "whole", 4)


def test_code_that_follows_the_block_costs_a_step_nothing(directory):
    with reknit.Run(state := new_state(), directory=directory) as run:
        while run.step < 2:
            run.advance()
            assert not run._steps.on_advance._saves.at_end
    validate(state)
