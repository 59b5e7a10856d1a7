"""`fit` under `MultiWorkerMirroredStrategy`."""

import json
import re

import numpy as np
import pytest

from support.processes import SCRIPTS


@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
def test_they_match_one_process_and_a_kill_changes_no_bit(launch, tmp_path, keras):
    callbacks = (
        "callbacks=[keras.callbacks.CSVLogger(args.dump + '.csv'), "
        "keras.callbacks.ModelCheckpoint(args.dump + '.weights.h5', save_weights_only=True)]"
    )

    def fit(name, workers, *flags):
        script = [SCRIPTS / "fit_job.py", "--keras", keras, "--data", "dataset", "--fit", callbacks]
        output = launch.run("--dir", name, "-n", workers, *script, "--dump", f"{name}.json", *flags).finish()
        assert len((tmp_path / f"{name}.json.csv").read_text().splitlines()) == 4
        return json.loads((tmp_path / f"{name}.json").read_text()), output

    alone, together = fit("alone", 1)[0], fit("together", 2)[0]
    np.testing.assert_allclose(together["weights"], alone["weights"], atol=1e-5)
    assert together["history"] == {
        name: pytest.approx(each, abs=1e-5) for name, each in alone["history"].items()
    }

    killed, output = fit("killed", 2, "--at", 18, "rank and not restarts and die()")
    assert "Resumed from step" in output
    assert killed == together


def test_a_rank_that_hangs_in_fit_is_named_and_replaced(launch):
    hang = ["--at", 6, "rank and not restarts and time.sleep(10**6)"]
    output = launch.run(
        "--dir", "run", "-n", 2, "--stall-timeout", 15, SCRIPTS / "fit_job.py", *hang
    ).finish()
    assert re.search(r"rank 1 on .*: stalled, with no step .* The others wait for rank 1", output)
    assert output.count("fitted 33 33") == 2
