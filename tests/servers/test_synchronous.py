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
