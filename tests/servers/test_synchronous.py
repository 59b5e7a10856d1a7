"""`fit` under `MultiWorkerMirroredStrategy`."""

import re

import pytest

from support.processes import SCRIPTS


@pytest.mark.slow
def test_a_rank_that_hangs_in_fit_is_named_and_replaced(launch):
    hang = ["--at", 6, "rank and not restarts and time.sleep(10**6)"]
    output = launch.run(
        "--dir", "run", "-n", 2, "--stall-timeout", 15, SCRIPTS / "fit_job.py", *hang
    ).finish()
    assert re.search(r"rank 1 on .*: stalled, with no step .* The others wait for rank 1", output)
    first, second = re.findall(r"fitted 33 33 .*", output)
    assert first == second


def test_a_rank_that_is_killed_in_fit_is_rescued_from_the_other(launch):
    script = launch.script("""
        import hashlib, os, sys, keras, numpy as np, reknit
        from step_records import use_records

        use_records()
        strategy = reknit.tensorflow.strategy()
        x = np.random.RandomState(0).normal(size=(96, 160)).astype("float32")
        is_victim = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        for directory, fails_at in ("calm", None), ("killed", 6 if is_victim else None):
            keras.utils.set_random_seed(0)
            with strategy.scope():
                layers = keras.layers.Dense(160), keras.layers.Dropout(0.2), keras.layers.Dense(1)
                model = keras.Sequential([keras.Input([160]), *layers])
                model.compile("adam", "mse")
            kill = keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda batch, logs: batch == fails_at and os.kill(os.getpid(), 9)
            )
            reknit.tensorflow.fit(model, x, x[:, 0], batch_size=8, callbacks=[kill], directory=directory)
            print(directory, "gives", hashlib.sha256(b"".join(map(bytes, model.get_weights()))).hexdigest())
    """)
    output = launch.run("-n", 2, script).finish()
    assert "Resumed from step 6. It was rescued from a survivor. No step was lost." in output
    assert output.count("killed gives") == 2
    assert len(set(re.findall(r"gives (\w+)", output))) == 1


@pytest.mark.slow
def test_a_rank_that_is_killed_among_groups_of_steps_changes_no_bit(launch):
    script = launch.script("""
        import hashlib, os, keras, numpy as np, reknit, tensorflow as tf

        strategy = reknit.tensorflow.strategy()
        x = np.random.RandomState(0).normal(size=(1001, 16)).astype("float32")
        is_victim = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        for directory, fails_at in ("calm", None), ("killed", 80 if is_victim else None):
            keras.utils.set_random_seed(0)
            with strategy.scope():
                noise = keras.layers.Lambda(lambda rows: rows + tf.random.normal(tf.shape(rows)), (16,))
                layers = noise, keras.layers.Dropout(0.2), keras.layers.Dense(1)
                model = keras.Sequential([keras.Input([16]), *layers])
                model.compile("adam", "mse", steps_per_execution=16)
            kill = keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda batch, logs: batch == fails_at and os.kill(os.getpid(), 9)
            )
            options = {"callbacks": [kill], "directory": directory, "save_every": 25}
            reknit.tensorflow.fit(model, x, x[:, 0], batch_size=8, epochs=2, **options)
            print(directory, "gives", hashlib.sha256(b"".join(map(bytes, model.get_weights()))).hexdigest())
    """)
    output = launch.run("-n", 2, script).finish()
    assert re.search(r"Resumed from step (50|[67]\d|80)\b", output)
    assert output.count("killed gives") == 2
    assert len(set(re.findall(r"gives (\w+)", output))) == 1


@pytest.mark.slow
def test_random_ops_and_the_metrics_of_fit_outlast_a_change_of_size(launch):
    script = launch.script("""
        import signal, sys, keras, numpy as np, reknit, tensorflow as tf

        strategy = reknit.tensorflow.strategy()
        keras.utils.set_random_seed(0)
        draw = tf.function(lambda: strategy.run(lambda: tf.random.uniform([])))
        with reknit.Run(state := {"seen": []}, directory="loop") as run:
            for step in run.steps(int(sys.argv[1])):
                state["seen"].append(float(draw()))
        tf.random.set_seed(0)
        print("drew the same:", state["seen"] == [float(draw()) for _ in state["seen"]])

        with strategy.scope():
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.0), "mae")
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: batch == 1 and signal.raise_signal(signal.SIGTERM)
        )
        rows = np.arange(16.0)[:, None] ** 2
        history = reknit.tensorflow.fit(model, rows, rows, batch_size=4, callbacks=[stop], directory="fit")
        print("loss", history.history["loss"])
    """)
    assert launch.run("-n", 2, "--max-restarts", 0, script, 2).finish(75).count("drew the same: True") == 2
    output = launch.run(script, 4).finish()
    assert "drew the same: True" in output
    assert "loss [77.5]" in output
