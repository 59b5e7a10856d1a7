"""Metrics that one rank measures between two steps go with the weights that it has measured."""

import re
import sys
import textwrap

import pytest

import reknit
from reknit.checkpoint.repository.repository import Repository
from reknit.storage import open_store
from reknit.worker.loops.save_sites import saves_on_some_ranks

SCRIPT = """
    import sys, time, torch, torch.distributed as dist, reknit

    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def train(state):
        torch.ones((), requires_grad=True).backward()
        dist.barrier()
        state["trained"] += 1

    def validate(run, state):
        if rank != 0:
            return
        state["validated"] += 1
        time.sleep(0.05)  # A validation takes so long that the other rank gets to the end of the step first.
        run.save(metrics={"loss": abs(state["trained"] - 4)})

    def after_advance(run, state):
        for step in range(6):
            train(state)
            run.advance()
            if step % 2 and run.is_chief:
                run.save(metrics={"loss": abs(state["trained"] - 4)})

    def at_the_top(run, state):
        while run.step < 6:
            if run.step and run.step % 2 == 0:
                validate(run, state)
                dist.barrier()
            train(state)
            run.advance()

    def at_the_top_of_steps(run, state):
        for step in run.steps(6):
            if step and step % 2 == 0:
                validate(run, state)
            train(state)

    def after_an_epoch(run, state):
        for epoch in range(3):
            for batch in range(2):
                train(state)
                run.advance()
            validate(run, state)
            dist.barrier()

    def with_an_epoch_in_the_state(run, state):
        for epoch in range(state["epoch"], 3):
            state["epoch"] = epoch
            for batch in range(run.step % 2, 2):
                train(state)
                run.advance()
            validate(run, state)

    def between_loops(run, state):
        for total in 2, 4, 6:
            for step in run.steps(total):
                train(state)
            validate(run, state)

    def within_steps(run, state):
        for step in run.steps(6):
            train(state)
            validate(run, state)

    def within_batches(run, state):
        for epoch in run.epochs(2):
            for batch in run.batches(range(3)):
                train(state)
                validate(run, state)

    def before_advance(run, state):
        while run.step < 6:
            train(state)
            validate(run, state)
            run.advance()

    def after_steps(run, state):
        for step in run.steps(4):
            train(state)
        validate(run, state)
        state["trained"] = -1

    def after_a_while(run, state):
        while run.step < 4:
            train(state)
            run.advance()
        if rank == 0:
            run.save(metrics={"loss": 0})
        state["trained"] = -1

    for name in sys.argv[2:]:
        state = {"trained": 0, "validated": 0, "epoch": 0}
        with reknit.Run(state, directory=f"{sys.argv[1]}/{name}", keep=reknit.Keep(1, best="loss")) as run:
            globals()[name](run, state)
    dist.destroy_process_group()
"""
LOOPS = re.findall(r"def (\w+)\(run, state\)", SCRIPT)[1:]

ON_ALL_RANKS = """
    import time, torch.distributed as dist, reknit

    dist.init_process_group("gloo")
    with reknit.Run({}, keep=None) as run:
        for step in run.steps(7):
            dist.barrier()
            if step in (1, 4):
                time.sleep(0.2 * (dist.get_rank() == step % 2))
                run.save(metrics={"loss": 10 * step + dist.get_rank()})
    dist.destroy_process_group()
"""

UNNAMED = """
    import sys, torch.distributed as dist, reknit

    dist.init_process_group("gloo")
    number = dist.get_rank()
    reknit.worker.session._MEET_WITHIN = 0.1
    with reknit.Run({}) as run:
        while True:
            dist.barrier()
            run.advance()
            if number == 0:
                run.save(metrics={"loss": 1.0})
"""


def test_the_best_checkpoint_has_the_step_that_was_measured(launch, directory):
    launch.run("--dir", directory / "job", "-n", 2, launch.script(SCRIPT), directory, *LOOPS).finish()
    found = {}
    for name in LOOPS:
        state = {"trained": 0}
        step = reknit.Checkpoints(directory / name).restore(state, step="best", only="trained")
        found[name] = step, state["trained"]
    assert found == dict.fromkeys(LOOPS, (4, 4))


def test_ranks_that_all_save_at_different_times_make_one_checkpoint(launch, directory):
    launch.run("--dir", directory, "-n", 2, launch.script(ON_ALL_RANKS)).finish()
    repository = Repository(open_store(directory))
    found = [(each.commit.step, each.notes.metrics) for each in repository.summaries(repository.commits())]
    assert found == [(2, {"loss": 10}), (5, {"loss": 40}), (7, {})]


def test_a_save_that_the_other_ranks_cannot_foresee_is_refused(launch, directory):
    script = launch.script(UNNAMED.replace("reknit\n", "reknit.worker.session\n", 1))
    assert "Not every rank called `save` after step 1" in launch.run(
        "--dir", directory, "-n", 2, script
    ).finish(2)
    assert not Repository(open_store(directory)).commits()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if dist.get_rank() == 0:\n  SAVE", True),
        ("if step % 9 == 0 and master_process:\n  if better:\n    SAVE", True),
        ("if not accelerator.is_main_process:\n  continue\nSAVE", True),
        ("if args.local_rank:\n  wait()\nelse:\n  SAVE", True),
        ("if rank == 0:\n  print(step)\nSAVE", False),
        ("if rank == 0:\n  print(step)\nelse:\n  wait()\nSAVE", False),
        ("SAVE\nif rank == 0:\n  print(step)", False),
        ("if step % 9 == 0:\n  SAVE", False),
    ],
)
def test_a_test_of_the_rank_is_found(body, expected):
    lines = textwrap.indent(body.replace("SAVE", "run.save(metrics=scores)"), "  ")
    exec(
        f"found = look(frame())\nfor step in nothing:\n{lines}",
        names := {"look": saves_on_some_ranks, "frame": sys._getframe, "nothing": []},
    )
    assert names["found"] == expected
