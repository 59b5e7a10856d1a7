"""However a script leaves `with` without an error, what it has is committed, and a restart adds nothing."""

import sys
from contextlib import suppress

import numpy as np
import pytest
import torch

from reknit import Checkpoints, ConfigError, Keep, Run

from support.checkpoints import on_ranks, restore
from support.interrupting import new_process
from support.processes import free_port


def break_after_the_work(run, train, until):
    for step in run.steps(1000):
        train(step)
        if step == until - 1:
            break


def break_before_the_work(run, train, until):
    for step in run.steps(1000):
        if step >= until:
            break
        train(step)


def exit_with_0(run, train, until):
    for step in run.steps(1000):
        train(step)
        if step == until - 1:
            sys.exit(0)


def zip_loader_first(run, train, until):
    for _, step in zip(range(run.step, until), run.steps(until), strict=False):
        train(step)


def zip_steps_first(run, train, until):
    for step, _ in zip(run.steps(1000), range(run.step, until), strict=False):
        train(step)


def advance(run, train, until):
    for step in range(run.step, until):
        train(step)
        run.advance()


def with_numpy():
    state = {"w": np.zeros(3)}
    return state, lambda step: np.add(state["w"], step + 1, out=state["w"]), lambda: state["w"].tolist()


def with_plain_values():
    state = {"seen": []}
    return state, lambda step: state["seen"].append(step), lambda: state["seen"]


def with_a_fused_optimizer():
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def train(step):
        model(torch.tensor([float(step)])).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"model": model, "optimizer": optimizer}, train, model.weight.tolist


@pytest.mark.parametrize("make", [with_numpy, with_plain_values, with_a_fused_optimizer])
@pytest.mark.parametrize(
    "loop",
    [break_after_the_work, break_before_the_work, exit_with_0, zip_loader_first, zip_steps_first, advance],
)
def test_each_way_out_commits_and_the_next_command_goes_on(directory, loop, make):
    _, train_alone, expected = make()
    for began, until in (0, 5), (5, 9):
        new_process(directory)
        state, train, _ = make()
        with suppress(SystemExit), Run(state, directory=directory) as run:
            loop(run, train, until)
        for step in range(began, until):
            train_alone(step)
        stored, _, weights = make()
        assert (restore(directory, stored), run.step, weights()) == (until, until, expected())


def test_an_exception_leaves_its_half_step_unsaved_and_says_what_is_lost(directory, capsys):
    state = {"n": 0}
    with suppress(KeyError), Run(state, directory=directory, save_every=2) as run:
        for step in run.steps(10):
            state["n"] += 1
            if step == 3:
                run.save()
                raise KeyError
    assert restore(directory, state) == state["n"] == 2
    assert "1 step was lost" in capsys.readouterr().err


def by_steps(run, state, total):
    for _ in run.steps(total):
        state["w"] += 1


def by_epochs(run, state, total):
    for _ in run.epochs(total):
        for _ in run.batches([0]):
            state["w"] += 1


@pytest.mark.parametrize("loop", [by_steps, by_epochs])
def test_code_after_the_loop_reaches_the_export_but_not_the_resumed_training(directory, loop):
    def train(total):
        state = {"w": np.zeros(1)}
        with Run(state, directory=directory, keep=1) as run:
            loop(run, state, total)
            state["w"] *= 100

    for total in 3, 3, 5:
        in_a_new_process(directory)
        train(total)
        assert restore(directory, stored := {"w": np.zeros(1)}) == total
        assert stored["w"][0] == 100 * total


def in_a_new_process(directory):
    sys.modules["reknit.worker.resume"]._runs_left.pop(str(directory), None)


def test_a_second_run_of_one_script_builds_on_what_the_first_left(directory):
    state = {"w": np.zeros(1)}
    for total in 3, 5:
        with Run(state, directory=directory) as run:
            for _ in run.steps(total):
                state["w"] += 1
            state["w"] *= 100
    assert state["w"][0] == 30_200


def test_a_zip_in_each_epoch_counts_every_step(directory):
    state, trained = {"w": np.zeros(1)}, []
    with Run(state, directory=directory) as run:
        for _ in range(5):
            for _, step in zip(range(4), run.steps(12), strict=False):
                state["w"] += 1
                trained.append(step)
    assert (trained, run.step) == (list(range(12)), 12)


def test_code_after_a_stop_and_a_break_is_applied_once(directory):
    for _ in range(2):
        in_a_new_process(directory)
        with Run(state := {"w": np.zeros(1)}, directory=directory) as run:
            for _ in run.steps(100):
                state["w"] += 10
                run.stop()
                break
            state["w"] /= 10
        assert state["w"][0] == 1


@pytest.fixture
def restarting(directory, monkeypatch):
    """Makes each process of the test one more start of the same job, as under torchrun."""

    def start(restarts):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        in_a_new_process(directory)

    return start


def test_a_run_that_is_tried_again_after_an_error_has_not_ended(directory, restarting):
    for restarts in 0, 1:
        restarting(restarts)
        for fits in False, True:
            with suppress(MemoryError), Run(state := {"n": 0}, directory=directory, save_every=1) as run:
                for step in run.steps(10):
                    if not fits or (step == 5 and not restarts):
                        raise MemoryError
                    state["n"] += 1
            if run.step == 10:
                break
    assert state["n"] == 10


def test_a_loop_that_goes_on_after_the_end_always_sees_the_final_state(directory, restarting):
    for restarts in 0, 1:
        restarting(restarts)
        with Run(state := {"w": np.zeros(1)}, directory=directory) as run:
            target = run.step + 10
            while run.step < target:
                state["w"] += 1
                run.advance()
            assert state["w"][0] == 10
        assert run.step == restore(directory, state) == 10
    restarting(2)
    with pytest.raises(ConfigError, match="already ended at step 10"), Run(state, directory=directory) as run:
        list(iter(run.advance, None))


def test_steps_that_count_from_their_start_are_not_trained_again_under_torchrun(directory, restarting):
    for restarts in 0, 1:
        restarting(restarts)
        with Run({}, directory=directory) as run:
            list(run.steps(run.step + 10))
        assert run.step == 10


def test_a_loop_whose_end_depends_on_its_start_is_not_trained_again(launch, directory):
    script = launch.script("""
        import os, reknit
        with reknit.Run({}) as run:
            list(run.steps(run.step + 10))
        print("ends at", run.step, flush=True)
        os._exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    assert launch.run("--dir", directory, script).finish().count("ends at 10\n") == 2


def test_an_unchanged_state_is_not_committed_twice(directory):
    for _ in range(2):
        with Run({"w": np.ones(3)}, directory=directory, keep=None) as run:
            assert len(list(run.steps(2))) in (0, 2)
            np.random.random()
    assert len(list(directory.glob("manifests/*"))) == 1


def test_a_save_and_a_stop_before_a_break_count(directory):
    with Run({}, directory=directory, keep=Keep(best="loss")) as run:
        for _ in run.steps(10):
            run.save(metrics={"loss": 1})
            run.stop()
            break
    assert (run.stopped, Checkpoints(directory).restore({}, step="best")) == (True, 1)


def test_ranks_that_break_together_commit_one_step(directory):
    def train(rank):
        state, work, _ = with_numpy()
        with Run(state if rank else {}, directory=directory) as run:
            break_before_the_work(run, work, 4)
        return run.step

    assert on_ranks(2, train) == [4, 4]


ENDS_EARLY = """
    import os, numpy as np, reknit
    state = {"w": np.zeros(1)}
    with reknit.Run(state, directory="early") as run:
        for step in run.steps(100):
            state["w"] += 1
            if step == 6:
                break
        state["w"] *= 2
    epochs = {"w": np.zeros(1)}
    with reknit.Run(epochs, directory="epochs") as run:
        for batch in range(5):
            epochs["w"] += 1
            run.advance()
    stages = {"w": np.zeros(1)}
    for amount, last in (1, 2), (10, 5):
        with reknit.Run(stages, directory="stages") as run:
            while True:
                stages["w"] += amount
                if not run.advance() or run.step == last:
                    break
    print("ends with", state["w"][0], epochs["w"][0], stages["w"][0], flush=True)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
"""


@pytest.mark.parametrize(
    "launcher", [["reknit", "run"], ["torch.distributed.run", "--max-restarts=1", "--local-addr=127.0.0.1"]]
)
def test_a_restart_after_the_loop_trains_no_further(launch, launcher):
    ports = [f"--master-port={free_port()}"] * (launcher[0] != "reknit")
    output = launch.python("-m", *launcher, *ports, launch.script(ENDS_EARLY)).finish()
    assert output.count("ends with 14.0 5.0 32.0") == 2
