"""Lightning on several ranks under `reknit run`, with real kills and signals."""

import json
import os
import re
import shutil
import signal

import pytest

from reknit.events import types

from support.events import charts_in_report, events_in
from support.processes import ROOT, SCRIPTS

JOB = SCRIPTS / "lightning_job.py"


def result(output, name):
    return json.loads(re.findall(rf"{name} (\{{.*\}})", output)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks"), [("ddp", 2), ("ddp", 3), ("fsdp", 2), ("fsdp1", 2), ("tensor", 2), ("pruning", 2)]
)
def test_a_job_with_kills_ends_as_without_reknit(launch, directory, kind, ranks):
    output = launch.run("--dir", directory, "-n", ranks, JOB, kind, "step 6", "validation 8").finish()
    assert result(output, "attached") == result(output, "plain")
    assert "could not be saved" not in output
    assert [each.step > 0 for each in events_in(directory, types.Resumed) if each.step is not None] == [
        True
    ] * 2
    status = json.loads(launch.reknit("status", directory, "--json").finish())
    assert (status["step"], status["total"], status["restarts"]) == (12, 12, 2)
    assert {"loss", "loss_epoch", "val_loss"} <= status["metrics"].keys()
    assert status["seconds"]["validation"] > 0
    assert {"loss", "loss_epoch", "val_loss"} <= charts_in_report(launch, directory)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp1"])
def test_a_best_file_from_the_middle_of_an_accumulation_is_written_again(launch, directory, kind):
    faults = "step 2", "lose step 4"
    output = launch.run("--dir", directory, "-n", 2, JOB, kind, *faults).finish()
    assert "Done after 2 restarts" in output
    assert result(output, "attached") == result(output, "plain")
    assert result(output, "plain")["best"] == "epoch=0-step=1.ckpt"


@pytest.mark.slow
def test_under_ddp_a_kill_and_a_hang_lose_no_step_and_a_long_validation_is_no_stall(launch, directory):
    flags = "--dir", directory, "-n", 2, "--snapshots", "every-step", "--stall-timeout", 15
    faults = "step 3", "hang step 7", "linger validation 8"
    # No snapshot is taken while a checkpoint that a step count has asked for is being written.
    output = launch.run(*flags, JOB, "ddp", *faults, SAVE_EVERY="100").finish()
    assert result(output, "attached") == result(output, "plain")
    resumes = events_in(directory, types.Resumed)[1:]
    assert [(each.step, each.steps_lost) for each in resumes] == [(3, 0), (7, 0)]
    killed, stalled = events_in(directory, types.Failed)
    assert "SIGKILL" in killed.cause
    assert re.search(
        r"stalled, with no step.*wait for rank 1, at \S+lightning_job.py:\d+ in fail", stalled.cause
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sampler", "batches", "fsdp", "kept"])
def test_a_preempted_job_goes_on_with_another_number_of_ranks(launch, directory, kind):
    # With --min-hosts the first global batch of 3 is kept, which two ranks share unevenly.
    sizes, flags = ((1, 2), ["--min-hosts", 1]) if kind == "kept" else ((2, 1), [])
    flags += ["--dir", directory, "--cold", "--max-restarts", 0]
    output = launch.run(*flags, "-n", sizes[0], JOB, kind, "preempt step 5").finish(75)
    output += launch.run(*flags, "-n", sizes[1], JOB, kind, "preempt step 5").finish()
    trained = [
        (int(epoch), json.loads(rows)) for epoch, rows in re.findall(r"trained (\d) (\[.*?\])", output)
    ]
    assert sorted((epoch, row) for epoch, rows in trained for row in rows) == [
        (epoch, row) for epoch in range(3) for row in range(24)
    ]
    attached, plain = result(output, "attached"), result(output, "plain")
    assert (attached["step"], attached["best"]) == (plain["step"], plain["best"])
    assert attached["norm"] == pytest.approx(plain["norm"], rel=1e-5)
    assert attached["epochs"] == [pytest.approx([11.5, 276, 23, 276, 276, 276, 276], rel=1e-5)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_any_number_of_ranks_goes_on_from_the_middle_of_an_accumulation(launch, directory, tmp_path, ranks):
    flags = "--min-hosts", 1, "--dir", directory, "--cold", "--max-restarts", 0
    launch.run(*flags, "-n", 2, JOB, "accumulating", "preempt validation 1").finish(75)
    shutil.rmtree(next(tmp_path.glob("**/attached/**/checkpoints")))
    output = launch.run(*flags, "-n", ranks, JOB, "accumulating", "none").finish()
    assert len(re.findall("trained 0", output)) == ranks  # Only the epoch's last batch was left.
    attached, plain = result(output, "attached"), result(output, "plain")
    assert attached["best"] == plain["best"] == "epoch=0-step=1.ckpt"
    assert attached["best loss"][0] == pytest.approx(plain["best loss"][0], rel=1e-5)
    assert attached["weights"] == pytest.approx(plain["weights"], abs=1e-5 if ranks == 1 else 0)


@pytest.mark.slow
def test_a_metric_without_a_reduction_serves_more_ranks_and_is_refused_on_fewer(launch, directory):
    def run(ranks, fault, *flags):
        flags += "--dir", directory, "--cold", "--max-restarts", 0
        return launch.run(*flags, "-n", ranks, JOB, "unreduced", fault)

    assert "OwnSum has no reduction" in run(1, "none", "--min-hosts", 1).finish(2)
    run(1, "preempt step 4").finish(75)
    run(2, "preempt step 9").finish(75)
    assert "Finish the epoch on 2 ranks" in run(1, "none").finish(1)
    output = run(2, "none").finish()
    expected = result(output, "plain")["epochs"]
    assert result(output, "attached")["epochs"] == [pytest.approx(each, rel=1e-4) for each in expected]


@pytest.mark.slow
def test_a_correlation_and_a_list_of_masks_count_every_batch_through_changes_of_size(launch, directory):
    flags = "--min-hosts", 1, "--dir", directory, "--cold", "--max-restarts", 0
    launch.run(*flags, "-n", 3, JOB, "correlation", "preempt step 1").finish(75)
    launch.run(*flags, "-n", 2, JOB, "correlation", "preempt step 5").finish(75)
    output = launch.run(*flags, "-n", 1, JOB, "correlation", "none").finish()
    expected = result(output, "plain")["epochs"]
    assert result(output, "attached")["epochs"] == [pytest.approx(each, rel=1e-4) for each in expected]


@pytest.mark.slow
def test_the_example_learns_through_a_kill(launch, directory):
    job = launch.run("--dir", directory, "-n", 2, ROOT / "examples/lightning_digits.py", "--epochs", 6)
    workers = job.workers()
    job.expect("Epoch 1:")
    os.kill(workers[1], signal.SIGKILL)
    job.expect("Resumed")
    assert float(re.search(r"Held-out accuracy of the best model: ([\d.]+)%", job.finish())[1]) > 85


@pytest.mark.slow
@pytest.mark.parametrize(("page", "number"), [("lightning", 0), ("accelerate", 0), ("accelerate", 1)])
def test_the_manuals_scripts_run(launch, directory, page, number):
    source = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[number]
    assert "reknit: Done" in launch.run("--dir", directory, "--cold", "-n", 2, launch.script(source)).finish()


@pytest.mark.slow
def test_an_evaluator_scores_the_checkpoints(launch, directory):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lightning.md").read_text(), re.DOTALL)
    attach = """
def evaluate():
    return {"norm": trainer.lightning_module.net.weight.norm().item()}

reknit.lightning.attach(trainer, evaluate=evaluate, save_every=10)"""
    script = launch.script(source.replace("reknit.lightning.attach(trainer)", attach) + "print(evaluate())\n")
    output = launch.run("--dir", directory, "--cold", "-n", 2, "--evaluator", script).finish()
    last = events_in(directory, types.Scored)[-1]
    assert last.step == 24
    assert str(last.metrics) in output
