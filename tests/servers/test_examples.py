"""The examples that use `fit`, run small."""

import os
import re
import signal

import pytest

from support.processes import wait_until

pytestmark = pytest.mark.timeout(900)

DICTIONARY = """\
# Version :: test
Haus {n}; Gebäude {n} [arch.] | Häuser {pl} :: house; building | houses
grüner Aal (Speise) :: boiled eel [Br.]
"""


def test_translation_learns_and_is_scored(launch, tmp_path, examples):
    (tmp_path / "de-en").write_text(DICTIONARY, encoding="utf-8")
    launch.python(examples / "prepare_de_en.py", "data", "--dictionary", "de-en").finish()
    pairs = tmp_path / "data" / "train.tsv"
    assert pairs.read_text(encoding="utf-8") == "house\tHaus\nhouses\tHäuser\nboiled eel\tgrüner Aal\n"

    small = ["--epochs", 2, "--steps-per-epoch", 40, "--width", 32, "--layers", 1, "--experts", 3]
    job = launch.run("--dir", "run", "--evaluator", "-n", 2, examples / "translate.py", pairs, pairs, *small)
    loss, chrf = re.search(r"Step 80 scores val_loss (\S+), chrF (\S+)\.", job.finish()).groups()
    assert float(loss) < 3
    assert 0 < float(chrf) <= 100


def test_the_detector_finishes_through_a_killed_worker_and_a_killed_server(launch, directory, examples):
    launch.python(examples / "prepare_digits.py", "digits", "--canvases", 200).finish()
    detect = [examples / "detect.py", "digits"]
    launch.run("--dir", "backbone", *detect, "--pretrain", "--epochs", 1).finish()
    options = ["--backbone", "backbone", "--epochs", 3, "--steps-per-epoch", 40, "--save-every", 10]
    job = launch.run("--dir", directory, "-n", 3, "--ps-per-host", 3, "--evaluator", *detect, *options)
    pids = dict(re.findall(r"(\w+ \d) is pid (\d+)", job.expect("Started.*")[0]))
    job.expect("loaded 8 items: model/backbone")
    wait_until(lambda: list(directory.glob("manifests/*.json")))
    os.kill(int(pids["worker 1"]), signal.SIGKILL)
    job.expect("Replacing it while training goes on")
    os.kill(int(pids["ps 2"]), signal.SIGKILL)
    job.expect(r"ps 2 on .*: killed by SIGKILL")
    output = job.finish()
    losses = [float(each) for each in re.findall(r"scores val_loss (\S+), f1", output)]
    assert "Step 120 scores" in output
    assert losses[-1] < 40  # An untrained head starts near 150.
