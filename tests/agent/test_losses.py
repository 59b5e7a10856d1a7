"""A job goes on after what it can survive, and says how much it lost to what it cannot."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

from reknit import Checkpoints

from support.checkpoints import save
from support.disks import needs_mounts, on_small_disk
from support.processes import SCRIPTS, wait_until

COUNTER = SCRIPTS / "counter.py"


def test_after_a_failure_without_snapshots_the_first_save_comes_early(launch, directory):
    script = launch.script("""
        import os, time, reknit
        with reknit.Run({}) as run:
            for step in run.steps(10**9):
                time.sleep(0.01)
                if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and step == 3:
                    os._exit(1)
    """)
    job = launch.run("--dir", directory, "--snapshots", "off", script)
    assert wait_until(Checkpoints(directory).committed, timeout=120)[0] > 0
    job.signal(signal.SIGTERM)
    assert "lost" not in job.finish(75).splitlines()[-1]


def test_a_script_that_saves_by_steps_gets_no_early_save(launch, directory):
    die = "restarts < 2 and step == 60 + restarts and die()"
    arguments = ["--steps", 70, "--save-every", 70, "--pause", 0.02, "--at", "each", die]
    output = launch.run("--dir", directory, "--snapshots", "off", COUNTER, *arguments).finish()
    assert re.findall(r"\] from (\d+)", output) == ["0"] * 3


def test_commits_of_checkpoints_refill_the_budget_too(launch, directory):
    script = launch.script("""
        import os, sys, reknit
        with reknit.Checkpoints(sys.argv[1]) as checkpoints:
            checkpoints.save(step := (checkpoints.restore({}) or 0) + 1, {})
        sys.exit(step < 3)
    """)
    assert "Done after 2 restarts" in launch.run("--max-restarts", 1, script, directory).finish()


def test_the_last_line_and_status_count_the_lost_steps(launch, directory):
    settle = "run._session._parts.saves.settle(fail_fast=False), die()"
    output = launch.run("--dir", directory, "--max-restarts", 1, COUNTER, "--at", 8, settle).finish(1)
    assert output.endswith("at step 8: killed by SIGKILL (3 steps were lost)\n")
    assert json.loads(launch.reknit("status", directory, "--json").finish())["lost_steps"] == 3
    assert "3 steps were lost" in launch.reknit("status", directory).finish()


def test_a_preemption_that_cannot_save_counts_them_too(launch, directory):
    stuck = "os.kill(os.getppid(), signal.SIGTERM), sum(range(10**12))"  # It keeps the GIL.
    output = launch.run("--dir", directory, "--grace", "0.5s", COUNTER, "--at", 4, stuck).finish(75)
    assert output.endswith("Preempted. 4 steps were lost. Run the same command to go on.\n")


LOSES_ITS_DIRECTORY = """
    import os, sys, reknit
    with reknit.Run({}, timeout=sys.argv[2]) as run:
        print("from", run.step)
        for step in run.steps(3):
            pass
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.rename(sys.argv[1], "away"), os.mkdir(sys.argv[1]), os._exit(1)
"""


def test_a_job_that_has_seen_a_commit_never_starts_afresh(launch, directory):
    output = launch.run("--dir", directory, launch.script(LOSES_ITS_DIRECTORY), directory, "1s").finish(1)
    assert "had a checkpoint of step 3, and now has none. It was emptied or unmounted" in output
    assert output.count("from 0") == 1


def test_it_goes_on_if_the_directory_comes_back(launch, directory, tmp_path):
    job = launch.run("--dir", directory, launch.script(LOSES_ITS_DIRECTORY), directory, "10m")
    job.expect("Waiting up to 30 s for it to come back")
    for folder in "attempts", "packs", "shards", "manifests":
        shutil.move(tmp_path / "away" / folder, directory)
    assert "from 3" in job.finish()


def test_an_emptied_tmpdir_harms_neither_the_workers_nor_their_restart(launch, directory, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    clean = f"restarts or __import__('shutil').rmtree('{scratch}')"
    script = [COUNTER, "--at", 2, clean, "--at", 12, "restarts or time.sleep(600)"]
    output = launch.run("--dir", directory, "--stall-timeout", 3, *script, TMPDIR=str(scratch)).finish()
    assert "at step 12: stalled, with no step for 3 s. It is at " in output
    assert "counter.py" in output.partition("It is at ")[2].splitlines()[0]
    assert "Done after 1 restart" in output


@needs_mounts
def test_a_full_tmpdir_is_named(launch, directory, tmp_path):
    fill = "os.system('cp -rl disk/reknit-* disk/links; cat /dev/zero > disk/junk'), die()"
    command = ["run", "--dir", directory, COUNTER, "--at", 2, fill]
    output = on_small_disk(launch, "size=1m", *command, TMPDIR=str(tmp_path / "disk")).finish(1)
    assert "could not be started: No space left on device. It needs a few small files in" in output
    assert "Traceback" not in output


def test_an_older_job_that_restarts_leaves_the_directory_to_a_newer_one(launch, directory):
    wait = "restarts or (print('starting'), time.sleep(600))"
    job = launch.run("--dir", directory, COUNTER, "--at", -1, wait)
    [worker] = job.workers()
    job.expect("starting")
    with Checkpoints(directory) as newer:
        newer.save(1, {"w": np.ones(1)})
        os.kill(worker, signal.SIGKILL)
        assert "A newer job has taken over" in job.finish(1)
        newer.save(2, {"w": np.ones(1)})
    assert newer.committed() == [1, 2]


HANGS_ONCE = """
    import os, sys, time, numpy as np, reknit
    from reknit.checkpoint.restore import reader
    from reknit.checkpoint.save import snapshot
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        exec(f"{sys.argv[1]} = lambda *args: time.sleep(600)")
    with reknit.Run({"w": np.ones(1)}) as run:
        for step in run.steps(2):
            pass
"""


@pytest.mark.parametrize(
    ("wedged", "activity"), [("reader.Reader.fill", "restoring"), ("snapshot.Slot.examine", "saving")]
)
def test_a_hang_in_a_restore_or_a_save_is_a_stall(launch, directory, wedged, activity):
    save(directory, {"w": np.ones(1)})
    output = launch.run("--dir", directory, "--stall-timeout", 3, launch.script(HANGS_ONCE), wedged).finish()
    assert f"stalled, with no progress in {activity} for 3 s" in output
    assert "Done after 1 restart" in output


def test_a_variable_that_is_too_long_is_named(launch):
    job_file = launch.script(f"script: {COUNTER}\nenv:\n  BIG: {'x' * 140_000}\n", "job.yaml")
    assert "BIG has 140,004 bytes" in launch.run("--job", job_file).finish(2)
