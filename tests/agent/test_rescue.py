"""A restart takes the large tensors from a survivor, and all else from each rank's step record."""

import json
import re
import signal

import pytest

from reknit import Checkpoints
from reknit.worker.call_stack import CallStack

SCRIPT = """
    import hashlib, os, signal, sys, time, numpy as np, reknit
    from step_records import use_records

    use_records()
    rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    loop, *faults = sys.argv[1:]
    die = lambda: os.kill(os.getpid(), 9)
    state = {"weights": np.zeros(20_000), "own": 0.0}
    np.random.seed(rank)

    def train():
        draw = np.random.random()
        if restarts < len(faults) and run.step == 4 * (restarts + 1):
            run._session._parts.boundaries.is_any("begin the step", lambda: True)
            exec(faults[restarts])
        run._session._parts.boundaries.is_any("sum gradients", lambda: True)  # It hangs if a rank is gone.
        state["weights"] += np.random.default_rng(run.step).random(20_000)
        state["own"] += draw

    with reknit.Run(state) as run:
        print("from", run.step)
        if loop == "steps":
            for step in run.steps(20):
                train()
        while run.step < 20:
            train()
            run.advance()
    print("result", hashlib.sha256(state["weights"]).hexdigest(), state["own"])
"""


def results(output):
    return sorted(re.findall(r"\[rank \d\] result .*", output))


def starts(output):
    return list(map(int, re.findall(r"\[rank 0\] from (\d+)", output)))


@pytest.fixture
def job(launch, directory, tmp_path):
    script = launch.script(SCRIPT)

    def run(loop, *faults):
        output = launch.run(
            "--dir", directory, "-n", 2, "--stall-timeout", "5s", script, loop, *faults
        ).finish()
        calm = launch.run("--dir", tmp_path / "calm", "-n", 2, "--snapshots", "off", script, loop).finish()
        assert len(results(calm)) == 2
        assert results(output) == results(calm)
        return output

    return run


@pytest.mark.parametrize("loop", ["steps", "advance"])
def test_a_rank_that_is_killed_raises_hangs_or_is_stopped_costs_no_step(job, launch, directory, loop):
    faults = [
        "rank and die()",
        "rank or 1 / 0",
        "rank or os.kill(os.getpid(), signal.SIGSTOP)",
        "rank and time.sleep(600)",
    ]
    faults = faults if loop == "steps" else faults[:2]
    assert starts(job(loop, *faults)) == [4 * each for each in range(len(faults) + 1)]
    failures = json.loads(launch.reknit("status", directory, "--json").finish())["failures"]
    assert [(each["resumed_from"], each["steps_lost"]) for each in failures] == [("rescue", 0)] * len(faults)
    assert "It was rescued from a survivor." in launch.reknit("status", directory).finish()
    assert Checkpoints(directory).committed() == [20]


ONE_ELEMENT = """
state["weights"][12_345] += 1
run._session._parts.boundaries.is_any("write", lambda: True)
rank and die()
"""
IN_THE_RESCUE = """
from reknit.checkpoint.memory.copier import CopyPlan
CopyPlan._finish = lambda *arguments: die()
run._session._parts.boundaries.is_any("get ready", lambda: True)
rank and die()
"""


def test_a_changed_element_or_a_second_kill_gives_way_to_the_snapshot(job):
    output = job("steps", ONE_ELEMENT, IN_THE_RESCUE)
    assert output.count("since no survivor still had the state of the last step.") == 2
    assert output.count("It is a snapshot in memory.") == 2


STUCK_ON_THE_DEVICE = """
from reknit.state.tensor import ArrayTensor

class Device:
    from contextlib import nullcontext as own_stream

    def synchronize(self):
        open("stuck", "w").close()
        time.sleep(600)

if not rank:
    ArrayTensor.device = Device()
    run.advance()
while not os.path.exists("stuck"):
    time.sleep(0.01)
die()
"""


def test_a_survivor_that_has_run_ahead_of_its_device_and_waits_for_it_is_rescued(job):
    assert "from step 4. It was rescued from a survivor." in job("advance", STUCK_ON_THE_DEVICE)


def test_a_preemption_in_a_long_step_commits_the_last_finished_one(launch, directory):
    stuck = "print('stuck'), time.sleep(600)"
    process = launch.run("--dir", directory, "-n", 2, "--grace", "6s", launch.script(SCRIPT), "steps", stuck)
    process.expect(r"\] stuck")
    process.signal(signal.SIGTERM)
    process.finish(75)
    assert Checkpoints(directory).committed() == [4]


def test_a_loop_is_known_to_go_on_only_once_it_is_back_before_the_call():
    seen, stack = [], None
    for _ in range(2):
        seen.append(stack and stack.has_looped())
        stack = CallStack()
        seen.append(stack.has_looped())
    assert [*seen, stack.has_looped()] == [None, False, True, False, False]
