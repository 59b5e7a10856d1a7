"""Each case of the table, under `model.fit` here and under `fit` in a job that is preempted."""

import importlib
import json

import pytest

from support.processes import SCRIPTS

pytestmark = pytest.mark.timeout(900)

OF_THE_STEP = ["dropout_and_noise", "optimizer_options", "preprocessing_layers"]
OF_REPLICAS = ["masks_and_weights", "own_train_step", "synchronized_batch_normalization"]
OF_THE_LOOP = ["callbacks", "two_stages"]
OF_THE_DATA = [
    "unseeded_shuffles",
    "py_dataset_that_shuffles_itself",
    "records_shuffled_and_batched_again",
    "records_of_a_table",
]
OF_MAPS = [
    "augmentation_in_map",
    "augmentation_of_records",
    "augmentation_of_buffered_records",
    "augmentation_while_parsing",
    "batches_of_unknown_rank",
    "records_of_unknown_rank",
]
DIFFERING = "data_that_differs_between_workers"
OF_SHARES = [DIFFERING, "records_of_which_one_worker_drops_batches"]
OF_THE_CHIEF = [*OF_THE_DATA, "records_filtered_by_one_reader"]
# With one worker no gradient is stale, so the result is that of one process. With two, it is that too if the
# gradients do not depend on the weights, as in the cases that count examples.
MIRRORED, SERVER, ASYNCHRONOUS = ["-n", 2], ["--ps-per-host", 1], ["-n", 2, "--ps-per-host", 1]
JOBS = {
    "keras": (
        "keras",
        MIRRORED,
        [*OF_THE_STEP, "loss_scaling", *OF_REPLICAS, *OF_THE_LOOP, *OF_THE_DATA, *OF_SHARES],
    ),
    "tf_keras": ("tf_keras", MIRRORED, [*OF_THE_STEP, *OF_REPLICAS[:2], *OF_THE_DATA[:2]]),
    "keras with a server": ("keras", SERVER, [*OF_THE_STEP, *OF_THE_DATA[:3]]),
}
SLOW_JOBS = {
    "keras, groups": ("keras", MIRRORED, ["groups_of_steps"]),
    "tf_keras, groups": ("tf_keras", MIRRORED, ["groups_of_steps"]),
    "keras, maps": ("keras", MIRRORED, OF_MAPS),
    "keras, sparse": ("keras", MIRRORED, ["sparse_rows", OF_THE_DATA[1]]),
    "tf_keras, sparse": ("tf_keras", MIRRORED, ["sparse_rows"]),
    "tf_keras, the rest": ("tf_keras", MIRRORED, [*OF_THE_LOOP, *OF_THE_DATA[2:], *OF_SHARES, *OF_MAPS[::4]]),
    "keras with a server, the loop": ("keras", SERVER, [*OF_THE_LOOP, *OF_REPLICAS[:2], *OF_MAPS[::4]]),
    "tf_keras with a server": ("tf_keras", SERVER, [*OF_THE_STEP, *OF_THE_LOOP, *OF_REPLICAS[:2]]),
    "keras, asynchronous": ("keras", ASYNCHRONOUS, ["accumulated_gradients", *OF_THE_CHIEF]),
    "tf_keras, asynchronous": ("tf_keras", ASYNCHRONOUS, OF_THE_CHIEF),
}


@pytest.mark.parametrize(
    ("keras", "flags", "names"),
    [pytest.param(*job, id=name) for name, job in JOBS.items()]
    + [pytest.param(*job, id=name, marks=pytest.mark.slow) for name, job in SLOW_JOBS.items()],
)
def test_fit_gives_what_keras_gives(launch, tmp_path, keras, flags, names):
    job = launch.run("--cold", "--max-restarts", 0, *flags, SCRIPTS / "fit_cases.py", keras, *names)
    table = importlib.import_module("scripts.fit_cases")
    expected = {name: table.with_keras_alone(name, keras, tmp_path / name / "alone") for name in names}
    for name in names:
        job.expect(f"case {name}")
    output = job.finish()
    for name in names:
        files = sorted((tmp_path / name).glob("*.json"))
        assert len(files) == (2 if flags == MIRRORED else 1)
        chief, *others = (json.loads(file.read_text()) for file in files)
        table.check(name, chief, expected[name])
        for other in others:
            assert other["preempted"].items() <= chief["preempted"].items(), name
    assert output.count("batches differ") == names.count(DIFFERING)
    assert "AutoGraph could not" not in output
