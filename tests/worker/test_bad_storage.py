"""Under `Run`, bad storage costs checkpoints and never training."""

from pathlib import Path

import psutil
import pytest

from reknit import Checkpoints, Run, StorageError
from reknit.threads import gc_paused

from support.checkpoints import noise
from support.disks import needs_mounts, on_small_disk
from support.processes import SCRIPTS, wait_until


@pytest.mark.parametrize("fault", ["down", pytest.param("denied", marks=pytest.mark.slow)])
def test_training_goes_on_through_an_outage_in_bounded_memory(bucket, proxy, fault, caplog):
    state, reader = {"w": noise(0, 5_000_000)}, Checkpoints(bucket)
    with gc_paused(), Run(state, directory=bucket, save_every=1) as run:  # A large heap is seldom collected.

        def step_until(condition):
            return wait_until(lambda: (state["w"].fill(run.step), run.advance(), condition())[-1])

        step_until(lambda: len(reader.committed()) == 2)
        proxy.fault = lambda request: fault
        began, memory = run.step, psutil.Process().memory_info().rss
        step_until(lambda: "The last durable checkpoint is step" in caplog.text and run.step > began + 50)
        step_until(lambda: "was not saved" in caplog.text or run.save())
        assert psutil.Process().memory_info().rss - memory < 200e6
        proxy.fault, ended = lambda request: None, run.step
        step_until(lambda: reader.committed()[-1] > ended)


def test_a_final_save_that_cannot_be_committed_fails_the_run(bucket, proxy):
    def train():
        with Run({}, directory=bucket, timeout=3) as run:
            for _ in run.steps(2):
                proxy.fault = lambda request: "down" if "packs" in request.path else None

    with pytest.raises(StorageError, match=r"Step 2 could not be committed.*no durable checkpoint"):
        train()


FILLS_THE_DISK = """
    import os, sys, numpy as np, reknit
    state = {"w": np.zeros(50_000)}
    with reknit.Run(state, timeout=sys.argv[1]) as run:
        for step in run.steps(7):
            state["w"] += np.random.random(50_000)
            step == 3 and os.system("cat /dev/zero > disk/junk 2> /dev/null")
"""


@needs_mounts
def test_the_last_save_waits_for_room_with_the_state_in_memory(launch):
    job = on_small_disk(launch, "size=1m", "run", "--dir", "disk/run", launch.script(FILLS_THE_DISK), "10m")
    job.expect(r"Step 7 is the last, and is not saved.*No space left.*Holding it in memory")
    Path(f"/proc/{job.pid}/cwd/disk/junk").unlink()
    assert job.finish().endswith("Done. The last durable checkpoint is step 7.\n")


@needs_mounts
def test_a_last_save_that_never_succeeds_is_not_trained_again(launch):
    job = on_small_disk(launch, "size=1m", "run", "--dir", "disk/run", launch.script(FILLS_THE_DISK), "1s")
    assert job.finish(1).endswith("(7 steps were lost)\n")
    assert "Restarting" not in job.output


@needs_mounts
def test_a_full_disk_clears_and_saving_resumes(launch):
    fill = (
        "os.path.exists('filled') or (open('disk/junk', 'wb').write(bytes(120_000_000)), open('filled', 'w'))"
    )
    free = "os.path.exists('may-free') and os.path.exists('disk/junk') and os.remove('disk/junk')"
    end = "os.path.exists('may-end') and run.stop()"
    script = [SCRIPTS / "counter.py", "--steps", 10**9, "--size", 1, "--at", 0, fill]
    grow = "state.update(big=np.random.random(3_000_000))"
    script += ["--at", "each", grow, "--at", "each", free, "--at", "each", end]
    job = on_small_disk(launch, "size=130m", "run", "--dir", "disk/run", *script)
    job.expect(r"was not saved.*No space left.*no durable checkpoint yet")
    launch.script("", "may-free")
    job.expect("Saving works again")
    launch.script("", "may-end")
    assert "Restarting" not in job.finish()


@needs_mounts
def test_a_restart_waits_for_room(launch):
    fill_and_die = "restarts or (os.system('cat /dev/zero > disk/junk'), die())"
    script = [SCRIPTS / "counter.py", "--save-every", 100, "--at", 3, fill_and_die]
    job = on_small_disk(launch, "size=1m", "run", "--dir", "disk/run", *script)
    job.expect(r"attempts.*No space left.*Retrying")
    Path(f"/proc/{job.pid}/cwd/disk/junk").unlink()
    assert "Done after 1 restart" in job.finish()


@needs_mounts
def test_a_read_only_directory_gives_one_message(launch):
    output = on_small_disk(launch, "ro", "run", "--dir", "disk/run", SCRIPTS / "counter.py").finish(2)
    assert "Read-only file system" in output
    assert output.count("\n") == 1
