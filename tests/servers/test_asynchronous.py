"""Parameter servers on one machine."""

import json
import os
import re
import signal

import pytest

import reknit

from support.checkpoints import files, flip_bit
from support.disks import needs_mounts, on_small_disk
from support.processes import SCRIPTS, is_gone, wait_until

pytestmark = pytest.mark.timeout(900)

LOOP, FIT = SCRIPTS / "coordinator_job.py", SCRIPTS / "fit_job.py"


def pids(job):
    line = job.expect(r"reknit: Started.*\n")[0]
    return {
        name: int(pid) for name, pid in re.findall(r"(?:: |, )([\w ]+) is pid (\d+)", line.partition(": ")[2])
    }


def state(output, when):
    return re.search(rf"{when} (\d+) with (\d+) completed and (\w+)", output).groups()


@pytest.mark.parametrize(("keras", "parts"), [("keras", [0, 0]), ("tf_keras", [2, 3])])
@pytest.mark.slow
def test_two_servers_restore_into_three_into_mirrored_workers_and_into_one_process(launch, keras, parts):
    def run(*flags, parts=0):
        return launch.run("--dir", "run", "--cold", *flags, LOOP, "--keras", keras, "--parts", parts).finish()

    output = run("-n", 2, "--ps-per-host", 2, parts=parts[0])
    saved = state(output, "ended at")
    assert saved[:2] == ("20", "20")
    assert all(map(is_gone, map(int, re.findall(r"is pid (\d+)", output))))
    assert state(run("--ps-per-host", 3, parts=parts[1]), "from") == saved
    assert state(run("-n", 2), "from") == saved
    assert state(run(), "from") == saved


@pytest.mark.slow
def test_variables_never_pass_through_the_chief(launch, directory):
    command = ["--dir", directory, "--ps-per-host", 2, LOOP, "--rows", 500_000]  # 128 MB, and twice in slots.
    for steps in 1, 2:
        output = launch.run(*command, "--steps", steps).finish()
        assert int(re.search(r"grew by (\d+)", output)[1]) < 64e6
    assert "from 1 with 1 completed" in output
    writers = {pack.name.split("-")[2] for pack in files(directory, "packs")}
    assert writers == {"r0", "r1", "r2"}


@needs_mounts
@pytest.mark.slow
def test_a_server_without_room_for_its_scratch_file_costs_saves_and_not_steps(launch, tmp_path):
    command = ["run", "--dir", "run", "--ps-per-host", 1, "--max-restarts", 0, LOOP, "--rows", 100_000]
    command += ["--timeout", "8s"]
    output = on_small_disk(launch, "size=20m", *command, TMPDIR=str(tmp_path / "disk")).finish(1)
    assert "Step 5 was not saved. ps 0 cannot write its scratch file" in output
    assert "Step 20 could not be committed" in output


@pytest.mark.slow
def test_damage_that_a_server_finds_makes_all_fall_back(launch, directory):
    command = ["--dir", directory, "--cold", "--ps-per-host", 2, LOOP]
    launch.run(*command).finish()
    flip_bit([pack for pack in files(directory, "packs") if "-r2-" in pack.name][-1], 0)
    output = launch.run(*command).finish()
    step, completed, _ = state(output, "from")
    assert f"Falling back to step {step}" in output
    assert step == completed != "20"


def test_workers_are_replaced_alone_and_a_server_or_the_chief_with_all(launch, directory):
    job = launch.run("--dir", directory, "-n", 2, "--ps-per-host", 2, LOOP, "--steps", 10**6)

    def await_commits():
        first = max(reknit.Checkpoints(directory).committed(), default=0)
        wait_until(lambda: max(reknit.Checkpoints(directory).committed(), default=0) > first + 20)

    started = pids(job)
    await_commits()
    for name, number, cause in (
        ("worker 0", signal.SIGKILL, "killed by"),
        ("worker 1", signal.SIGSTOP, "stopped by"),
    ):
        os.kill(started[name], number)
        job.expect(rf"{name} on .*: {cause}.* Replacing it while training goes on")
        assert list(pids(job)) == [name]
        await_commits()
    assert "Restarting" not in job.output

    for name in "ps 1", "chief":
        os.kill(started[name], signal.SIGKILL)
        job.expect(rf"reknit: {name} on .*, at step \d+: killed by SIGKILL")
        started = pids(job)
        job.expect("Recovered")
        await_commits()
    for pid in *started.values(), job.pid:  # As Slurm does.
        os.kill(pid, signal.SIGTERM)
    step = re.search(r"Preempted. The last durable checkpoint is step (\d+)", job.finish(75))[1]
    assert reknit.Checkpoints(directory).committed()[-1] == int(step)


@pytest.mark.parametrize(("keras", "parts"), [("keras", 0), ("tf_keras", 2)])
@pytest.mark.slow
def test_fit_counts_every_step_and_every_row(launch, tmp_path, keras, parts):
    fault = ["--at", 18, "restarts or die()"]
    script = [FIT, "--keras", keras, "--parts", parts, "--data", "dataset", "--dump", "result.json", *fault]
    output = launch.run("--dir", "run", "-n", 2, "--ps-per-host", 2, "--evaluator", *script).finish()
    result = json.loads((tmp_path / "result.json").read_text())
    history = result["history"]
    assert result["steps"] == result["iterations"] == 33
    assert history["loss"][-1] < history["loss"][0]
    assert all(abs(161 * each - round(161 * each)) < 1e-3 for each in history["accuracy"])
    last = float(re.search(r"Step 33 scores .*val_loss ([\d.]+\d)", output)[1])
    assert last == pytest.approx(history["val_loss"][-1], rel=1e-3)


def test_fit_fetches_the_logs_of_some_steps_and_always_of_the_first_and_the_last(launch):
    script = launch.script("""
        import contextlib, signal, types, keras, numpy as np, tensorflow as tf, reknit
        from reknit.tensorflow import scheduler
        from reknit.worker.provisional_policy import ProvisionalPolicy

        ProvisionalPolicy.is_due = lambda *_: False  # A copy of the state would wait for all steps too.

        class Echo(keras.Model):
            def train_step(self, batch):
                return {"row": tf.reduce_max(batch[0])}
            test_step = train_step

        with reknit.tensorflow.strategy().scope():
            model = Echo()
            model.add_weight(shape=(1,))
            model.compile("sgd")

        # 8 steps a second. A sample is sure to have arrived three steps later, which is before the last.
        seen, rows = [], np.arange(13.0)
        scheduler.time = types.SimpleNamespace(monotonic=lambda: 10 * len(seen) + len(seen[-1]) / 8)
        watcher = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: seen.append([]),
            on_train_batch_end=lambda _, logs: seen[-1].append(int(logs["row"])),
        )
        options = {"batch_size": 1, "shuffle": False, "callbacks": [watcher], "verbose": 0}
        fitted = reknit.tensorflow.fit(model, rows, rows, epochs=2, validation_data=(-rows, rows), **options)
        print("epochs", fitted.history["row"], fitted.history["val_row"])
        print("batches", [list(dict.fromkeys(each)) for each in seen])

        # With no sample due and no known length, only the checkpoint has the logs of the last step.
        scheduler.time = types.SimpleNamespace(monotonic=lambda: 0)
        data = tf.data.Dataset.from_tensor_slices((rows, rows)).filter(lambda x, y: True).batch(1)
        preempter = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: batch == 12 and signal.raise_signal(signal.SIGTERM)
        )
        with contextlib.suppress(SystemExit):
            reknit.tensorflow.fit(model, data, directory="other", callbacks=[preempter], verbose=0)
        print("resumed", reknit.tensorflow.fit(model, data, directory="other", verbose=0).history["row"])
    """)
    output = launch.run("--dir", "run", "--ps-per-host", 1, "--snapshots", "off", script).finish()
    assert "epochs [12.0, 12.0] [-12.0, -12.0]" in output
    assert "batches [[0, 4, 8, 12], [0, 4, 8, 12]]" in output
    assert "Preempted. Step 13 is committed" in output
    assert "resumed [12.0]" in output


def test_two_masters_and_two_servers_started_by_hand_with_private_disks(hosts):
    cluster = {"master": [0, 1], "ps": [2, 3], "evaluator": [4]}
    tasks = [(role, index) for role, own in cluster.items() for index in range(len(own))]
    agents = [hosts.task(cluster, role, index, FIT) for role, index in reversed(tasks)]
    outputs = [agent.finish() for agent in agents]
    assert "fitted 33 33" in outputs[-1]
    assert all("Step 33 scores" in output for output in outputs)
    assert "1 worker and 2 parameter servers, asynchronous, and an evaluator" in outputs[0]
    assert hosts.copies(among=(0, 2, 3)) == {2}


@pytest.mark.slow
def test_servers_save_to_a_local_tier_and_restore_from_the_directory(launch):
    def run(local):
        return launch.run("--dir", "run", "--local-dir", local, "--cold", "--ps-per-host", 2, LOOP).finish()

    saved = state(run("ssd"), "ended at")
    assert state(run("another"), "from") == saved
