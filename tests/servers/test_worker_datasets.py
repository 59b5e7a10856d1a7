"""Datasets that asynchronous workers read themselves."""

import os
import re
import signal

import pytest

pytestmark = [pytest.mark.timeout(900), pytest.mark.slow]

# Each step counts the row that it has read.
SCRIPT = """
    import os, sys, time, tensorflow as tf, reknit

    strategy = reknit.tensorflow.strategy()
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    with strategy.scope():
        reads = tf.Variable(tf.zeros([30], tf.int32))

    def make_dataset(context=None):
        rows = tf.data.Dataset.range(30).shuffle(30, seed=1)
        return rows.map(lambda row: (row, tf.random.uniform([])), 2).prefetch(3)

    @tf.function
    def count(rows):
        reads.assign_add(tf.one_hot(next(rows)[0], 30, dtype=tf.int32))

    rows = iter(coordinator.create_per_worker_dataset(eval(sys.argv[1])))
    with reknit.Run({"reads": reads, "rows": rows}, save_every=10) as run:
        for step in run.steps(30):
            exec(sys.argv[2])
            coordinator.schedule(count, (rows,))
    print("read", sum(reads.numpy()), "rows, each at most", max(reads.numpy()), "times")
"""


def start(launch, workers, dataset, body, *flags):
    script = launch.script(SCRIPT)
    return launch.run("--dir", "run", "-n", workers, "--ps-per-host", 1, *flags, script, dataset, body)


@pytest.mark.parametrize(("workers", "dataset"), [(1, "make_dataset"), (2, "make_dataset()")])
def test_after_restarts_each_worker_goes_on_in_its_dataset(launch, workers, dataset):
    body = "(restarts, step) in ((0, 13), (1, 24)) and os.kill(os.getpid(), 9)"
    output = start(launch, workers, dataset, body).finish()
    assert output.count("Resumed from step") == 2
    assert int(re.search(r"read 30 rows, each at most (\d+)", output)[1]) <= workers


def test_a_replaced_worker_goes_on_from_its_last_saved_position(launch, tmp_path):
    body = "if step == 10:\n print('held')\n while not os.path.exists('go'): time.sleep(0.02)"
    job = start(launch, 1, "make_dataset", body, "--snapshots", "off")
    job.expect(r"\] held")
    os.kill(int(re.search(r"worker 0 is pid (\d+)", job.output)[1]), signal.SIGKILL)
    job.expect("Replacing it while training goes on")
    (tmp_path / "go").touch()
    assert "read 30 rows, each at most 1 times" in job.finish()


def test_a_save_goes_on_without_a_worker_that_has_just_died(launch, tmp_path):
    body = (
        "if step == 5:\n coordinator.join(); print('held')\n"
        " while not os.path.exists('go'): time.sleep(0.02)\n run.save()"
    )
    job = start(launch, 2, "make_dataset", body)
    job.expect(r"\] held")
    os.kill(int(re.search(r"worker 0 is pid (\d+)", job.output)[1]), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert "read 30 rows" in (output := job.finish())
    assert "Restarting" not in output


def test_an_iterator_that_is_not_in_the_state_is_refused_unless_it_is_marked(launch):
    script = SCRIPT.replace(', "rows": rows', "").replace(
        "for step in", "print(run.step)\n        for step in"
    )

    def run(directory, text):
        flags = ["--dir", directory, "--ps-per-host", 1, "--max-restarts", 0]
        return launch.run(*flags, launch.script(text), "make_dataset", "")

    assert "Put it in the state" in run("refused", script).finish(2)
    marked = script.replace("rows = iter", "_rows = iter").replace("(rows,)", "(_rows,)")
    assert "read 30 rows" in run("marked", marked).finish()


def test_a_distributed_dataset_is_refused(launch):
    dataset = "lambda: strategy.distribute_datasets_from_function(make_dataset)"
    assert "or a function that returns one" in start(launch, 1, dataset, "", "--max-restarts", 0).finish(1)
