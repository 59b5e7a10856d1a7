"""`Run` with no agent."""

import itertools
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

from reknit import CheckpointError, Checkpoints, ConfigError, Keep, Run, StateError, SupersededError
from reknit.storage.local import LocalStore

from support.checkpoints import noise, on_ranks, restore, save
from support.processes import wait_until


def committed(directory):
    return Checkpoints(directory).committed()


def test_it_resumes_with_the_generators_and_then_yields_nothing(directory):
    def train(total):
        random.seed(0)
        np.random.seed(0)
        state = {"draws": []}
        with Run(state, directory=directory) as run:
            steps = [
                (step, state["draws"].append(random.random() + np.random.random()))[0]
                for step in run.steps(total)
            ]
        return steps, state["draws"]

    assert train(2)[0] == [0, 1]
    steps, draws = train(4)
    assert steps == [2, 3]
    assert len(set(draws)) == 4
    assert train(4) == ([], draws)
    assert committed(directory) == [2, 4]


def test_advance_serves_a_loop_of_ones_own(directory):
    with Run({}, directory=directory, save_every=None) as run:
        while run.advance():
            if run.step == 3:
                run.stop()
    assert committed(directory) == [4]


def test_a_stop_is_recorded(directory):
    for expected in [0, 1], []:
        with Run({}, directory=directory) as run:
            assert [(step, step == 1 and run.stop())[0] for step in run.steps(10)] == expected
        assert (run.step, run.stopped) == (2, True)
    assert list(Checkpoints(directory).follow()) == [2]


def test_metrics_choose_the_best_also_after_the_loop(directory):
    with Run({}, directory=directory, keep=Keep(last=1, best="score", mode="max")) as run:
        for step in run.steps(5):
            run.save(metrics={"score": -abs(step - 1)})
        assert run.step == 5
    assert committed(directory) == [2, 5]
    with Run({}, directory=directory, keep=Keep(last=1, best="score", mode="max")) as run:
        run.save(metrics={"score": 1})
    assert committed(directory) == [5]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_commits_and_exits_with_75(directory, number):
    def train():
        with Run({}, directory=directory) as run:
            for step in run.steps(10):
                if step == 3:
                    os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    with pytest.raises(SystemExit) as caught:
        train()
    assert (caught.value.code, committed(directory), signal.getsignal(number)) == (75, [4], before)


def test_periodic_saves_are_skipped_on_all_ranks_while_one_is_in_flight(directory, monkeypatch):
    may_write, put = threading.Event(), LocalStore.put

    def slow_put(store, key, data):
        if "-r1-" in key:
            may_write.wait()
        put(store, key, data)

    def train(rank):
        with Run({"w": noise(rank)}, directory=directory, save_every=2, keep=None) as run:
            for step in run.steps(10):
                if step == 9:
                    may_write.set()

    monkeypatch.setattr(LocalStore, "put", slow_put)
    assert on_ranks(2, train) == [None, None]
    assert committed(directory) == [2, 10]


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 5))])
def test_ranks_at_different_speeds_act_at_one_step(directory, seed):
    def train(rank):
        dice, state = random.Random(seed * 3 + rank), {"n": 0}
        with Run(state, directory=directory, save_every="0.02s", keep=None) as run:
            for step in run.steps(10**9):
                state["n"] += 1
                time.sleep(dice.random() * 0.003)
                if dice.random() < 0.05:
                    run.save()
                if rank == seed % 3 and step == 60:
                    run.stop()
        return run.step

    [last] = set(on_ranks(3, train))
    assert committed(directory)[-1] == last > 60
    for step in committed(directory):
        assert restore(directory, state := {"n": 0}, step=step) == state["n"]


def test_timed_saves_come_by_themselves(directory):
    with Run({}, directory=directory, save_every="0.05s") as run:
        wait_until(lambda: run.advance() and len(committed(directory)) == 3)
        assert run.step >= 3


def test_a_rank_in_a_phase_is_waited_for_past_the_timeout(directory):
    def train(rank):
        with Run({}, directory=directory, timeout=1.5) as run:
            for _ in run.steps(1):
                if rank == 1:
                    with run.phase("validation"):
                        time.sleep(4)

    assert on_ranks(2, train) == [None, None]


def test_init_from_applies_only_to_a_new_run(tmp_path, directory, capsys):
    save(tmp_path / "base", {"net": {"body": noise(1), "head": noise(2)}}, step=500)
    options = {"init_from": tmp_path / "base", "rename": {"net": "model"}, "skip": "model/head"}
    for expected in noise(1), noise(1) + 1:
        state = {"model": {"body": noise(3), "head": noise(4, 5)}}
        with Run(state, directory=directory, **options) as run:
            assert np.array_equal(state["model"]["body"], expected)
            for _ in run.steps(1):
                state["model"]["body"] += 1
    assert capsys.readouterr().err.count("left as they were 1 item: model/head") == 1


def test_init_from_nothing_is_an_error(tmp_path, directory):
    with pytest.raises(CheckpointError, match="has no checkpoint"):
        Run({}, directory=directory, init_from=tmp_path / "typo").__enter__()


def test_a_state_that_cannot_be_saved_is_refused_on_entry(directory):
    with pytest.raises(StateError, match="'lock'"):
        Run({"lock": threading.Lock()}, directory=directory).__enter__()


def test_an_overtaken_run_stops(directory):
    def train():
        with Run({}, directory=directory, save_every=1) as run:
            save(directory, {})
            for _ in run.steps(10**9):
                pass

    with pytest.raises(SupersededError):
        train()


def test_a_loss_that_stays_non_finite_is_reported_once(directory, caplog):
    with Run({}, directory=directory) as run:
        for step in run.steps(30):
            run.log(loss=float("nan") if step == 2 or step >= 10 else 1.0, accuracy=float("nan"))
    assert [record.getMessage()[:46] for record in caplog.records] == [
        "'loss' has been non-finite (nan) since step 10"
    ]


@pytest.mark.parametrize("value", ["1", [1, 2], np.zeros(2), None])
def test_a_metric_is_one_number(directory, value):
    with Run({}, directory=directory) as run, pytest.raises(ConfigError, match="'loss' must be one number"):
        run.log(loss=value)


def test_it_needs_a_directory():
    with pytest.raises(ConfigError, match="--dir"):
        Run({})


def test_the_top_of_the_block_draws_the_same_numbers_in_a_script_without_pytorch(launch, directory):
    script = launch.script("""
        import os, random, reknit

        random.seed(0)
        with reknit.Run({}, save_every=1) as run:
            noise, drawn = random.random(), []
            for step in run.steps(4):
                drawn.append(noise + random.random())
                if step == 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                    raise KeyError
        print("drew", drawn)
    """)
    noise, *numbers = itertools.islice(iter(random.Random(0).random, None), 5)
    assert f"drew {[noise + each for each in numbers]}" in launch.run("--dir", directory, script).finish()


@pytest.mark.parametrize(
    "call",
    [Run.advance, lambda run: run.steps(3), lambda run: [*run.epochs(2)], lambda run: [*run.batches("ab")]],
)
def test_a_loop_before_the_block_says_where_it_belongs(directory, call):
    with pytest.raises(ConfigError, match="belongs inside"):
        call(Run({}, directory=directory))
