"""A `for` around `advance` goes on at its place after a restart, or is refused at its first step."""

import io
import itertools
import random
import textwrap
from argparse import Namespace

import numpy as np
import pytest
import torch
from loops.test_advance import new_state, validate, work
from tqdm import tqdm, trange

import reknit
from reknit.torch import Batches

from support.interrupting import interrupted, new_process, undisturbed

HELPERS = """
def minibatches(rows):
    for at in range(0, len(rows), 2):
        yield rows[at : at + 2]

def noise():
    while True:
        yield random.random()

def left(run):
    return 3 - run.step

def one_epoch(run, model, rows):
    for row in rows:
        model["sum"] += row
        run.advance()
"""

ANEW = [
    "for number, step in enumerate(range(total), 1): STEP",
    "for _ in range(2): for _ in range(2): STEP",
    "for step in range(3): step += 1; STEP",
    "for row in rows: use(row); STEP",
    "for row in rows: if row > 5: continue\nuse(row); STEP",
    "for number, (row, _) in enumerate(zip(rows, array)): use(row); STEP",
    "for row in tqdm(rows, disable=True): use(row); STEP",
    "bar = tqdm(rows, disable=True); for row in bar: use(row); STEP",
    "for at in np.random.permutation(total): use(at); STEP",
    "for part in torch.randperm(6).split(2): use(part); STEP",
    "for step in itertools.count(): use(step); STEP; if step > 2: break",
    "for _ in rows: if not run.advance(): break",
    "for _ in rows: if run.step % 2 == 0: print(run.step)\nSTEP",
    "for epoch in range(run.step // 3, 2): for row in rows: use(row); STEP",
    "for epoch in range(run.step // 3, 2): order = random.sample(rows, 3); for row in order: STEP",
    "for epoch in range(run.step // 3, 2): one_epoch(run, state, rows)",
    "for epoch in run.epochs(2): for _ in range(2): STEP",
    "for epoch in range(2): for _ in range(min(2, total - run.step)): STEP",
    "for epoch in (1, 2): for batch in batches: STEP",
    "while run.step < 6: for _ in rows: STEP",
    "NO INPUT for batch in minibatches(rows): use(batch); STEP",
]

PLACED = [
    "for step in range(run.step, 3): use(step); STEP",
    "for _ in range(total - run.step): STEP",
    "rest = total - run.step; for _ in range(rest): STEP",
    "for _ in range(left(run)): STEP",
    "for _ in range(total - len(state['losses'])): STEP",
    "for step in range(scheduler.last_epoch, 3): use(step); STEP",
    "first = int(str(0)); for step in range(first, 3): use(step); STEP",
    "first = int(str(0)); for step in trange(first, 3, disable=True): use(step); STEP",
    "first = int(str(0)); for step in itertools.count(first): use(step); STEP; if step > 1: break",
    "args.first = run.step; for step in range(args.first, args.steps): use(step); STEP",
    "done = 0; for row in rows[done:]: use(row); done += 1; STEP",
    "one_epoch(run, state, rows[run.step :])",
    "rest = rows[run.step :]; one_epoch(run, state, rest)",
    "for row in itertools.islice(rows, run.step, None): use(row); STEP",
    "for step in range(3): if step >= run.step: use(step); STEP",
    "for _ in trange(10**9, disable=True): STEP; if run.step >= 3: break",
    "for _ in itertools.count(): STEP; if random.random() < 0.5: break",
    "for row in noise(): use(row); STEP; if run.step == 3: break",
    "for number, batch in enumerate(batches): use(number); STEP",
    "for epoch in range(batches.epoch, 2): for batch in batches: STEP",
    "for epoch in itertools.count(): print(epoch); for batch in batches: STEP; if run.step == 2: return",
    "for epoch in range(2): for step in range(run.step, 3 * epoch + 3): use(step); STEP",
]


def train(loop, directory):
    """Run a loop that is written in one line. A colon opens a block, and a new line ends the innermost."""
    has_input, loop = "NO INPUT " not in loop, loop.removeprefix("NO INPUT ")
    lines, depth = [], 0
    for part in loop.replace("STEP", "run.advance()").replace(": ", ":; ").split("\n"):
        for line in part.split("; "):
            lines.append("    " * depth + line)
            depth += line.endswith(":")
        depth -= 1
    body = textwrap.indent("\n".join(lines), " " * 8)
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    batches = Batches(range(6), global_batch_size=2, epochs=1)
    state = {"sum": 0, "losses": [], "scheduler": scheduler} | ({"data": batches} if has_input else {})
    run = reknit.Run(state, directory=directory)
    names = {"__name__": __name__, "use": id, "args": Namespace(first=0, steps=3), "total": 3, "size": 1}
    names |= {"rows": [1, 2, 3], "array": np.arange(3), "tqdm": tqdm, "trange": trange, "np": np}
    names |= {"itertools": itertools, "random": random, "torch": torch, "state": state}
    exec(f"{HELPERS}\ndef main(run, scheduler, batches):\n    with run:\n{body}", names)
    names["main"](run, scheduler, batches)
    return run


@pytest.mark.parametrize("loop", ANEW)
def test_a_loop_that_would_begin_anew_is_refused_before_anything_is_saved(directory, loop):
    with pytest.raises(reknit.ConfigError, match=r"loop in line \d+ .* first item again.*run\.batches"):
        train(loop, directory)
    assert reknit.Checkpoints(directory).committed() == []


@pytest.mark.parametrize("loop", PLACED)
def test_a_loop_that_goes_to_its_place_is_not(directory, loop):
    assert train(loop, directory).step > 0


def counts_steps(enter, fault):
    with enter(state := new_state()) as run:
        for step in range(10, 0, -3):
            fault()
            work(state, step)
            run.advance()
            validate(state)
    return state, step


def begins_at_a_setting(enter, fault):
    first, total = 1, 4
    with enter(state := new_state()) as run:
        for epoch in range(first, total):
            for step in tqdm(range(total), desc="training", disable=True):
                fault()
                work(state, epoch * step)
                run.advance()
    return state


def has_progress_bars(enter, fault):
    with enter(state := new_state()) as run:
        for epoch in trange(2, disable=True):
            bar = tqdm(range(2), file=io.StringIO())
            for step in bar:
                fault()
                bar.set_postfix(loss=work(state, epoch + step))
                run.advance()
    return state


class Trainer:
    def __init__(self, state):
        self.state, self.steps = state, 4

    def step(self, number):
        work(self.state, number)

    def train(self, run, fault, batch_size):
        for number in range(self.steps):
            if batch_size - number < 2:
                continue
            fault()
            self.step(number + run.step % 2)
            run.advance()


def takes_its_length_from_settings(enter, fault):
    args = Namespace()
    args.epochs = 1
    with enter((state := new_state()) | {"config": (config := {"epochs": 1})}) as run:
        for epoch in range(args.epochs + config["epochs"]):
            length = 3 if run.step < 2 else 2
            for number in range(2 * epoch, 2 * epoch + length):
                fault()
                work(state, number)
                run.advance()
        Trainer(state).train(run, fault, 4)
    return state


def trains_on_each_rollout_twice(enter, fault):
    with enter(state := new_state()) as run:
        for _iteration in range(2, 0, -1):
            rollout = [random.random(), random.random()]
            for _epoch in range(2):
                random.shuffle(rollout)
                for at in range(2):
                    fault()
                    work(state, rollout[at])
                    run.advance()
    return state


def one_epoch(run, state, fault, rows, done):
    batches = range(0, len(rows) - state["margin"], 2)
    for at in batches:
        fault()
        work(state, rows[at] + done)
        done += 1
        run.advance()
    return done


def grows_its_data(enter, fault):
    rows, done = [0.0], 0
    with enter(state := new_state() | {"margin": 1}) as run:
        for epoch in tqdm(range(2), initial=run.step, disable=True) if state else range(2):
            rows += [random.random(), (lambda: epoch)()]
            for at in range(0, len(rows), 2):
                fault()
                work(state, rows[at])
                run.advance()
        done = one_epoch(run, state, fault, rows, done)
    return state, epoch, done


def sets_up_each_stage(loop):
    def train(enter, fault):
        with enter(state := new_state()) as run:
            state["rate"] = 5.0
            for _ in range(2):
                fault()
                work(state)
                run.advance()
            state["rate"] = 3.0
            loop(run, state, fault)
        return state

    return train


def on_steps(run, state, fault):
    for _ in run.steps(5):
        fault()
        work(state)


def on_epochs(run, state, fault):
    for _ in run.epochs(1):
        for _ in run.batches(range(2)):
            fault()
            work(state)


def sets_up_two_ranges(enter, fault):
    with enter(state := new_state()) as run:
        state["rate"] = 5.0
        stage(run, state, fault, 2)
        state["rate"] = 3.0
        stage(run, state, fault, 3)
    return state


def counts_epochs_and_steps(enter, fault):
    best = 99.0
    with enter(state := new_state()) as run:
        for epoch in range(1, 3):
            total, order = 0.0, random.sample(range(3), 3)
            state["rate"] += 1
            for at in tqdm(range(len(order)), disable=True):
                fault()
                total += work(state, order[at] + epoch + best)
                run.advance()
            best = min(best, total + validate(state))
    return state, best


def stage(run, state, fault, steps):
    for _ in range(steps):
        fault()
        work(state, steps)
        run.advance()


def trains_in_stages(enter, fault):
    with enter(state := new_state()) as run:
        stage(run, state, fault, 2)
        validate(state)
        stage(run, state, fault, 3)
        for _ in range(2):
            stage(run, state, fault, 2)
    return state


def trains_a_critic_twice_in_each_round(enter, fault):
    with enter(state := new_state()) as run:
        while run.step < 6:
            for _ in range(2):
                fault()
                score = work(state)
                run.advance()
            fault()
            work(state, score)
            run.advance()
    return state


def counts_the_epochs_of_its_batches(enter, fault):
    batches = Batches(range(4), global_batch_size=2, epochs=1, shuffle=True)
    with enter((state := new_state()) | {"data": batches}) as run:
        for epoch in range(2):
            for batch in batches:
                fault()
                work(state, batch.sum() + epoch)
                run.advance()
    return state


@pytest.mark.parametrize("how", ["preempt", pytest.param("kill", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "script",
    [
        counts_steps,
        begins_at_a_setting,
        has_progress_bars,
        grows_its_data,
        pytest.param(sets_up_each_stage(on_steps), id="then_steps"),
        pytest.param(sets_up_each_stage(on_epochs), id="then_epochs"),
        sets_up_two_ranges,
        takes_its_length_from_settings,
        trains_on_each_rollout_twice,
        counts_epochs_and_steps,
        trains_in_stages,
        trains_a_critic_twice_in_each_round,
        counts_the_epochs_of_its_batches,
    ],
)
def test_a_loop_over_a_range_ends_as_without_reknit(directory, script, how):
    result, processes = interrupted(script, directory, how)
    assert result == undisturbed(script)
    assert processes > 2
    assert "range" not in globals()
    assert trange.__module__.startswith("tqdm")


def test_a_test_at_the_top_of_an_epoch_that_would_drop_its_rest_is_refused(directory):
    def train(enter, fault):
        with enter({}) as run:
            for _epoch in range(2):
                if run.step >= 1:
                    break
                for _ in range(2):
                    fault()
                    run.advance()

    with pytest.raises(reknit.StateError, match="Move the test that leaves it"):
        interrupted(train, directory, "preempt")


def test_an_edit_that_hides_the_checkpoints_loop_is_refused(directory):
    def train(run):
        for _ in range(3):
            run.advance()
            run._session.request_preemption()

    with pytest.raises(SystemExit), reknit.Run({}, directory=directory) as run:
        train(run)
    with (
        pytest.raises(reknit.StateError, match="has been edited"),
        reknit.Run({}, directory=directory) as run,
    ):
        stage(run, new_state(), lambda: None, 3)


def test_each_command_trains_its_whole_range_once_the_last_has_ended(directory):
    for total in 3, 6:
        new_process(directory)
        with reknit.Run(state := new_state(), directory=directory) as run:
            stage(run, state, lambda: None, 3)
        assert run.step == total
