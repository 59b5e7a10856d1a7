"""What a failure or a preemption costs a job with parameter servers."""

import json
import os
import re
import signal

import numpy as np
import pytest

import reknit

from support.processes import SCRIPTS

pytestmark = pytest.mark.timeout(900)

FIT = SCRIPTS / "fit_job.py"
HOLD = "(print('held'), time.sleep(600))"
FROM_SNAPSHOT = r"Resumed from step (\d+). It is a snapshot in memory"
# Each closure adds one to every element, so the sums show whether all parts are of one step.
COUNTER = """
    import os, sys, time, numpy as np, tensorflow as tf, reknit

    halves = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    strategy = reknit.tensorflow.strategy(partitioner=halves)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    with strategy.scope():
        table, single = tf.Variable(tf.zeros([1000, 64])), tf.Variable(0.0)

    @tf.function
    def add(amount, spins):
        for _ in tf.range(spins):
            amount += 0 * tf.reduce_max(tf.random.uniform([1000]))
        for part in *table.variables, single:
            part.assign_add(amount * tf.ones(part.shape), read_value=False)

    def schedule(amount=1.0, spins=0):
        coordinator.schedule(add, (tf.constant(amount), tf.constant(spins, tf.int64)))

    def sums():
        return np.unique(np.append(tf.convert_to_tensor(table), single)).tolist()

    with reknit.Run({"table": table, "single": single}) as run:
        print("from", run.step, "with", sums())
        for step in run.steps(int(sys.argv[1])):
            exec(sys.argv[2])
    print("ended with", sums())
"""


def pid_of(job, name):
    return int(re.findall(rf"{name} is pid (\d+)", job.output)[-1])


def test_a_killed_server_a_killed_chief_and_a_preemption_in_validation_cost_no_step(launch, tmp_path):
    validation = f"keras.callbacks.LambdaCallback(on_test_begin=lambda _: restarts == 2 and {HOLD})"
    script = [FIT, "--fit", f"save_every=None, callbacks=[{validation}]"]
    faults = ["--at", 5, f"restarts == 0 and {HOLD}", "--at", 9, "restarts == 1 and die()"]
    flags = ["--cold", "--ps-per-host", 1, "--snapshots", "every-step", "--grace", 6]
    job = launch.run("--dir", "run", *flags, *script, *faults)
    job.expect(r"\] held")
    os.kill(pid_of(job, "ps 0"), signal.SIGKILL)
    assert [job.expect(FROM_SNAPSHOT)[1] for _ in range(2)] == ["4", "8"]
    job.expect(r"\] held")
    job.signal(signal.SIGTERM)
    assert "The last durable checkpoint is step 11" in job.finish(75)

    results = []
    for name in "run", "calm":
        output = launch.python(FIT, "--fit", f"directory={name!r}", "--dump", "result.json").finish()
        assert ("Resumed from step 11" in output) == (name == "run")
        results.append(json.loads((tmp_path / "result.json").read_text()))
    resumed, calm = results
    np.testing.assert_allclose(resumed["weights"], calm["weights"], atol=1e-5)
    np.testing.assert_allclose(resumed["history"]["loss"], calm["history"]["loss"], 1e-5)


@pytest.mark.slow
def test_without_snapshots_a_preemption_in_validation_costs_no_step(launch, directory):
    validation = f"keras.callbacks.LambdaCallback(on_test_begin=lambda _: {HOLD})"
    flags = ["--ps-per-host", 2, "--max-restarts", 0, "--grace", 6]
    job = launch.run("--dir", directory, *flags, FIT, "--fit", f"save_every=None, callbacks=[{validation}]")
    job.expect(r"\] held")
    job.signal(signal.SIGTERM)
    job.finish(75)
    assert reknit.Checkpoints(directory).committed() == [11]
    assert "fitted 33 33" in launch.run("--dir", directory, FIT).finish()


@pytest.mark.slow
def test_on_default_settings_asynchronous_workers_resume_from_one_step(launch):
    body = "schedule(); restarts == 0 and step == 250 and os.kill(os.getpid(), 9)"
    command = ["--dir", "run", "-n", 2, "--ps-per-host", 2, launch.script(COUNTER), 300, body]
    output = launch.run(*command).finish()
    step = re.search(FROM_SNAPSHOT, output)[1]
    assert f"from {step} with [{step}.0]" in output
    assert "ended with [300.0]" in output


@pytest.mark.slow
def test_nan_on_a_server_is_passed_over_and_an_endless_closure_costs_no_earlier_step(launch, directory):
    body = (
        "assert restarts or step < 6\n"
        "schedule(np.nan if (restarts, step) == (0, 5) else 1.0, 10**12 * (step == 9))\n"
        "step == 9 and print('endless')"
    )
    flags = ["--ps-per-host", 2, "--snapshots", "every-step", "--grace", 6]
    script = launch.script(COUNTER)
    job = launch.run("--dir", directory, *flags, script, 20, body)
    job.expect(r"from 5 with \[5.0\]")
    job.expect(r"\] endless")
    job.signal(signal.SIGTERM)
    job.finish(75)
    output = launch.run("--dir", directory, "--ps-per-host", 1, script, 10, "schedule()").finish()
    assert "from 9 with [9.0]" in output


@pytest.mark.slow
def test_a_replaced_host_gets_its_servers_snapshot_from_the_next(launch, hosts):
    confirmed = "run._session._parts.memory.store._rounds.verdict(None).name != 'PENDING'"
    body = f"while not {confirmed}: time.sleep(0.01)\nrestarts == 0 and step == 7 and {HOLD}\nschedule()"
    script = launch.script(COUNTER)

    def start(index):
        flags = ["--dir", hosts.disks[index], "--ps-per-host", 1, "--snapshots", "every-step"]
        return hosts.reknit(index, ["run"], [*flags, script, 10, body], among=(0, 1))

    first, second = start(0), start(1)
    first.expect(r"\] held")
    second.close()
    second = start(1)
    output = first.finish()
    second.finish()
    assert "from 7 with [7.0]" in output
    assert "ended with [10.0]" in output
