"""A restart resumes from the snapshots in its agent's memory. None of these jobs has a framework."""

import json
import re
import signal

import numpy as np
import pytest

from reknit.agent.spec import WorkerSpec
from reknit.checkpoint.format.manifest import CommitMetadata
from reknit.checkpoint.memory.buffer import SharedBuffer
from reknit.checkpoint.memory.copier import CopyPlan
from reknit.checkpoint.memory.layout import BODY, HostShare, Label, SnapshotId, read_trailer
from reknit.checkpoint.memory.room import snapshots_that_fit
from reknit.checkpoint.memory.service import AgentBuffers
from reknit.checkpoint.memory.store import SnapshotStore
from reknit.checkpoint.save.items import WriteItem
from reknit.cluster.group import ControlGroup
from reknit.cluster.nodes import NodeList
from reknit.config.job import Job
from reknit.net.snapshot_homes import BufferKey, SnapshotHomes
from reknit.state.tensor import ArrayTensor

from support.hosts import IN_STEP
from support.processes import SCRIPTS

COUNTER = SCRIPTS / "counter.py"
EVERY_STEP = ["--snapshots", "every-step"]
NO_SAVES = ["--save-every", 1000]


def starts(output, rank=0):
    return [int(step) for step in re.findall(rf"\[rank {rank}\] from (\d+)", output)]


def result(output):
    return sorted(re.findall(r"\[rank \d\] ended at .*", output))


def checkpoints(launch, directory):
    return [
        each["step"]
        for each in json.loads(launch.reknit("checkpoints", "list", directory, "--json").finish())
    ]


def test_no_kind_of_failure_costs_a_finished_step(launch, directory, tmp_path):
    faults = ["die()", "1 / 0", "os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(600)"]
    at = [
        part
        for n, fault in enumerate(faults)
        for part in ("--at", 3 + 4 * n, f"restarts == {n} and ({fault})")
    ]
    flags = ["--dir", directory, "--stall-timeout", "4s", *EVERY_STEP]
    output = launch.run(*flags, COUNTER, *NO_SAVES, *at).finish()
    assert starts(output) == [0, 3, 7, 11, 15]
    assert "Resumed from step 3. It is a snapshot in memory. No step was lost." in output
    assert result(output) == result(launch.run("--dir", tmp_path / "calm", COUNTER).finish())
    failures = json.loads(launch.reknit("status", directory, "--json").finish())["failures"]
    assert [(each["resumed_from"], each["steps_lost"]) for each in failures] == [("snapshot", 0)] * 4
    assert "Resumed from step 7. It is a snapshot" in launch.reknit("status", directory).finish()
    launch.reknit("report", directory, "-o", page := tmp_path / "report.html").finish()
    assert page.read_text().count("No step was lost.") == 4


def test_by_default_a_failure_costs_a_moment_of_short_steps(launch, directory):
    script = [COUNTER, "--steps", 1500, "--pause", 0.002, "--save-every", "5m"]
    process = launch.run("--dir", directory, *script, "--at", 1000, "restarts or die()")
    assert int(process.expect(r"Resumed from step (\d+). It is a snapshot in memory.")[1]) > 0


def test_a_rank_that_runs_ahead_keeps_a_snapshot_that_all_have(launch, directory, tmp_path):
    lag = "rank and not restarts and (time.sleep(0.1), step == 6 and die())"
    output = launch.run(
        "--dir", directory, "-n", 2, *EVERY_STEP, COUNTER, *NO_SAVES, "--at", "each", lag
    ).finish()
    assert starts(output, 0) == starts(output, 1)
    assert "It is a snapshot in memory." in output
    assert result(output) == result(launch.run("--dir", tmp_path / "calm", "-n", 2, COUNTER).finish())


IN_A_RESTORE = """
from reknit.checkpoint.restore.reader import Reader
if restarts == 1:
    Reader.fill = lambda *arguments: die()
"""
IN_A_COPY = """
from reknit.checkpoint.memory.buffer import SharedBuffer
if not restarts:
    SharedBuffer.reserve = lambda *arguments: die()
"""


def test_a_kill_in_a_snapshot_and_another_in_its_restore(launch, directory):
    at = ["--at", -1, IN_A_RESTORE, "--at", 8, IN_A_COPY]
    output = launch.run("--dir", directory, *EVERY_STEP, COUNTER, *NO_SAVES, *at).finish()
    assert starts(output) == [0, 8]
    assert "Resumed from step 8. It is a snapshot in memory. 1 step was lost, since" in output


def test_a_crash_that_repeats_ends_the_job_with_its_steps_committed(launch, directory):
    settle = ["--at", "each", "run._session._parts.saves.settle(fail_fast=False)"]
    output = launch.run("--dir", directory, *EVERY_STEP, COUNTER, *settle, "--at", 18, "1 / 0").finish(1)
    assert starts(output) == [0, 18]
    assert checkpoints(launch, directory) == [5, 10, 15, 18]
    assert starts(launch.run("--dir", directory, COUNTER, "--steps", 20).finish()) == [18]
    assert checkpoints(launch, directory) == [10, 15, 20]


HANGING_SAVE = """
from reknit.checkpoint.save.writer import PackWriter
if not restarts:
    PackWriter.write = lambda *arguments: time.sleep(600)
"""


def test_a_save_that_a_failure_cuts_short_is_made_again(launch, directory):
    at = ["--at", -1, HANGING_SAVE, "--at", 8, "restarts or die()"]
    output = launch.run("--dir", directory, *EVERY_STEP, COUNTER, "--steps", 9, *at).finish()
    assert starts(output) == [0, 4]
    assert checkpoints(launch, directory) == [5, 9]


def test_the_timer_of_save_every_runs_on_through_restarts(launch, directory):
    fault = "step == run._session.resumed_step + 3 and (die() if restarts == 2 else 1 / 0)"
    script = [COUNTER, "--steps", 12, "--pause", 0.2, "--save-every", "1.5s", "--at", "each", fault]
    launch.run("--dir", directory, *EVERY_STEP, *script).finish()
    assert checkpoints(launch, directory)[0] < 12


def test_a_preemption_in_a_long_step_commits_the_last_snapshot(launch, directory, tmp_path):
    stuck = ["--at", 9, "print('stuck'), time.sleep(600)"]
    process = launch.run("--dir", directory, "--grace", "4s", *EVERY_STEP, COUNTER, *NO_SAVES, *stuck)
    process.expect(r"\] stuck")
    process.signal(signal.SIGTERM)
    assert "The last durable checkpoint is step 9. Run the same" in process.finish(75)
    resumed = launch.run("--dir", directory, COUNTER).finish()
    assert result(resumed) == result(launch.run("--dir", tmp_path / "calm", COUNTER).finish())


DAMAGE = """
for each in run._session._parts.memory.store._own:
    each.write(4096, b"damage")
die()
"""


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (DAMAGE, "does not match its hash"),
        ("state['weights'][1] = np.nan", "it holds NaN"),
    ],
    ids=["damage", "nan"],
)
def test_a_bad_snapshot_gives_way_to_the_checkpoint(launch, directory, fault, why):
    at = ["--at", "each", "run._session._parts.saves.settle(fail_fast=False)"]
    at += [
        "--at",
        12,
        f"restarts or exec({fault!r})",
        "--at",
        14,
        "assert np.isfinite(state['weights']).all()",
    ]
    output = launch.run("--dir", directory, *EVERY_STEP, COUNTER, *at).finish()
    assert starts(output) == [0, 10]
    assert re.search(rf"steps were lost, since the snapshot was not usable: .*{why}", output)


def test_a_damaged_snapshot_and_no_checkpoint_start_the_script_anew(launch, directory, tmp_path):
    output = launch.run(
        "--dir", directory, *EVERY_STEP, COUNTER, *NO_SAVES, "--at", 7, f"restarts or exec({DAMAGE!r})"
    ).finish()
    assert starts(output) == [0, 0]
    assert result(output) == result(launch.run("--dir", tmp_path / "calm", COUNTER).finish())


@pytest.mark.parametrize(
    ("available", "said"),
    [
        (
            10**6,
            r"(?s)plan: no snapshots, since one needs 8.*7 steps were lost, since no snapshot had",
        ),
        (2_500_000, r"(?s)holding 1\n.*Resumed from step 7. It is a snapshot in memory."),
    ],
    ids=["none", "one"],
)
def test_a_host_with_little_room_keeps_one_snapshot_or_says_that_it_does_without(
    launch, directory, available, said
):
    short = f"import reknit.checkpoint.memory.store as s; s.available_memory = lambda: {available}"
    count = "(store := run._session._parts.memory.store) and print('holding', len(store.offers()))"
    at = ["--at", -1, short, "--at", 7, count, "--at", 7, "restarts or die()"]
    output = launch.run("--dir", directory, *EVERY_STEP, COUNTER, "--size", 10**5, *NO_SAVES, *at).finish()
    assert re.search(said, output)


def test_the_change_of_plan_is_said_if_only_a_later_rank_lacks_the_room(launch, directory):
    short = "import reknit.checkpoint.memory.store as s\nif rank: s.available_memory = lambda: 0"
    script = [COUNTER, "--size", 10**5, *NO_SAVES, *IN_STEP, "--at", -1, short]
    output = launch.run("--dir", directory, "-n", 2, *EVERY_STEP, *script).finish()
    assert output.count("Change of plan: no snapshots") == 1


def test_the_plan_gives_the_largest_state_that_a_snapshot_has_room_for(monkeypatch):
    monkeypatch.setattr("reknit.agent.spec.available_memory", lambda: 8 * 10**9)
    plan = WorkerSpec.of(Job(script="train.py"), NodeList()).describe()
    assert "snapshots    auto, but none if this host's state needs over 3.0 GB" in plan
    assert [snapshots_that_fit(8000, state, state) for state in (2000, 3000, 3001, 9000)] == [2, 1, 0, 0]


AS_AFTER_AN_OOM_KILL = """
from reknit.ipc.context import History
History.has_run_out_of_memory = bool(restarts)
"""


def test_a_step_that_has_run_out_of_memory_gets_that_of_the_snapshots(launch, directory):
    held = "sum(os.stat(path).st_size for _, path in run._worker.snapshots.files)"
    at = ["--at", -1, AS_AFTER_AN_OOM_KILL, "--at", 7, f"{held} > 10**5 and die()"]
    flags = ["--dir", directory, *EVERY_STEP]
    assert starts(launch.run(*flags, COUNTER, "--size", 10**5, *NO_SAVES, *at).finish()) == [0, 7]
    assert checkpoints(launch, directory) == [30]


NAN_ON_ONE_RANK = """
    import os, pathlib, time, numpy as np, reknit
    rank, is_first = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    class Gathered:
        calls = 0

        def state_dict(self):
            self.calls += 1
            pathlib.Path(f"{is_first} {self.calls} {rank}").touch()
            while not pathlib.Path(f"{is_first} {self.calls} {1 - rank}").exists():
                time.sleep(0.005)
            return {}

        def load_state_dict(self, saved):
            pass

    state = {"shard": np.full(2, np.nan if rank and is_first else 0.0), "gathered": Gathered()}
    with reknit.Run(state) as run:
        print("from", run.step)
        for step in run.steps(6):
            run._session._parts.boundaries.is_any("sum gradients", lambda: True)
            assert not (is_first and step == 4)
"""


def test_nan_on_one_rank_leaves_no_other_waiting_in_a_state_dict(launch, directory):
    output = launch.run("--dir", directory, "-n", 2, *EVERY_STEP, launch.script(NAN_ON_ONE_RANK)).finish()
    assert starts(output) == [0, 0]
    assert "it holds NaN" in output


LEFT_AFTER_ADVANCE = """
    import os, reknit
    state = {"count": 0}
    with reknit.Run(state) as run:
        while True:
            state["count"] += 1
            run.advance()
            if state["count"] >= 5:
                break
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
    print("count", state["count"])
"""


def test_a_loop_that_was_left_after_advance_trains_no_further(launch, directory):
    output = launch.run("--dir", directory, *EVERY_STEP, launch.script(LEFT_AFTER_ADVANCE)).finish()
    assert "Resumed from step 4." in output
    assert "count 5\n" in output


TWO_RUNS = """
    import os, reknit
    for name in "ab":
        state = {"seen": []}
        with reknit.Run(state, directory=name) as run:
            for step in run.steps(6):
                if (name, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("b", 4, "0"):
                    os.kill(os.getpid(), 9)
                state["seen"].append(f"{name}{step}")
                print("trained", name, step)
"""


def test_a_run_that_has_ended_leaves_a_later_one_its_snapshots(launch):
    output = launch.run(*EVERY_STEP, launch.script(TWO_RUNS)).finish()
    assert re.findall(r"trained (.) (\d)", output) == [
        (name, str(step)) for name in "ab" for step in range(6)
    ]


TRIED_AGAIN = """
    import shutil, numpy as np, reknit
    for remedy in "go on", "leave the NaN behind", "start afresh", "", "end":
        state = {"weights": np.zeros(2)}
        try:
            with reknit.Run(state, directory="tries") as run:
                print("from", run.step)
                for step in run.steps(9):
                    if remedy == "" or (remedy != "end" and step == run._session.resumed_step + 3):
                        raise ValueError
                    state["weights"] += np.nan if remedy == "leave the NaN behind" else 1
        except ValueError:
            if remedy == "start afresh":
                shutil.rmtree("tries")
"""


def test_a_script_that_catches_an_error_gets_no_nan_and_nothing_that_it_has_deleted(launch):
    assert starts(launch.run(*EVERY_STEP, launch.script(TRIED_AGAIN)).finish()) == [0, 3, 0, 0, 0]


def replicas_hash(weights, rank):
    buffer = SharedBuffer(AgentBuffers().files(1)[0][1])
    sources = {"weights": WriteItem(ArrayTensor(weights, "replicated"))}
    label = Label("", rank, 2, 1, 0, CommitMetadata(), 0, False)
    taken = CopyPlan(sources, HostShare(rank, 2)).copy(sources, buffer, SnapshotId(1, 1), label)
    return read_trailer(buffer.read, taken.header).replicas


@pytest.mark.parametrize("shape", [(20000,), (1, 20000), (1100, 1100), (64, 64, 3, 3)])
def test_large_replicas_that_differ_in_one_element_are_told_apart(shape):
    weights = np.random.default_rng(0).random(shape)
    assert replicas_hash(weights, 0) == replicas_hash(weights.copy(), 1)
    for index in 0, weights.size // 3, -1:
        drifted = weights.copy()
        drifted.flat[index] += 1
        assert replicas_hash(drifted, 1) != replicas_hash(weights, 0) != replicas_hash(drifted, 0)


def test_a_host_that_is_left_alone_frees_what_it_kept_for_its_neighbour():
    store = SnapshotStore(SnapshotHomes("a", [0], AgentBuffers().files(1, guests=2)), ControlGroup.solo())
    kept, sizes = store.buffers.local[BufferKey(1, 0, is_guest=True)], []
    kept.write(BODY, b"shard")
    for step in 1, 2, 3:
        label = Label("", 0, 1, step, 0, CommitMetadata(), 0, False)
        store.take(SnapshotId(2, step), label, {"w": WriteItem(ArrayTensor(np.ones(2)))}, can_split=False)
        sizes.append(kept.size - BODY)
    assert sizes == [5, 5, 0]


# It stands for a rank that has put its model in evaluation mode, to draw samples.
ONE_RANK_HOLDS = """
    import os, time, reknit
    from reknit.worker.loops.epochs import Epochs
    rank, is_first = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    Epochs._is_validating = lambda self: not rank and run.step in (3, 7)
    with reknit.Run({}, save_every=3, keep=None) as run:
        print("from", run.step)
        for epoch in run.epochs(1):
            for batch in run.batches(range(12)):
                run._session._parts.saves.settle(fail_fast=False)
                run._session._parts.boundaries.is_any("sum gradients", lambda: True)
                if is_first and batch == 8:
                    os.kill(os.getpid(), 9)
"""


def test_ranks_stay_in_step_when_one_puts_off_a_save_or_a_snapshot(launch, directory):
    output = launch.run("--dir", directory, "-n", 2, *EVERY_STEP, launch.script(ONE_RANK_HOLDS)).finish()
    assert starts(output, 0) == starts(output, 1) == [0, 8]
    assert checkpoints(launch, directory) == [4, 6, 9, 12]


HOLDS_TO_THE_END_OF_AN_EPOCH = """
    import os, reknit
    from reknit.worker import provisional_policy, snapshots
    from reknit.worker.loops.epochs import Epochs
    snapshots.EVERY_STEP = pace = snapshots.SnapshotPace(4)
    snapshots.PacePolicy.review = lambda *arguments, **options: pace
    snapshots.SHARE_OF_TIME, provisional_policy._LEAST_INTERVAL = 0, 10**6
    Epochs._is_validating = lambda self: os.environ["RANK"] == "0" and run.step >= 8
    with reknit.Run({}, timeout=20) as run:
        for epoch in run.epochs(2):
            for batch in run.batches(range(5)):
                pass
    print("ended at", run.step)
"""


def test_a_snapshot_that_one_rank_has_put_off_brings_all_to_the_same_rounds(launch, directory):
    output = launch.run("--dir", directory, "-n", 2, launch.script(HOLDS_TO_THE_END_OF_AN_EPOCH)).finish()
    assert output.count("ended at 10") == 2
    assert "Restarting" not in output
