"""A quick sample of the generated scripts. `make generated` tries 500."""

import json
import struct

import pytest

from generated import comparing
from generated.interruptions import AGENT, launcher_of, with_points
from generated.probe import digest
from generated.writers import WEIGHTS, script_of
from support.processes import ROOT

SAMPLE = 12
CAMPAIGN = """
    import dataclasses, sys
    from pathlib import Path

    import generated.__main__
    from generated.campaign import try_all
    from generated.writers import script_of

    scripts = [script_of(int(seed)) for seed in sys.argv[1:]]
    # No checkpoint has a variable whose name begins with an underscore, so this one must be found out.
    faulty = scripts[0].text.replace('x, y = batch["x"]', 'x, y = batch["x"] + next(_calls) / 9')
    faulty = faulty.replace("RANK, RANKS =", "_calls = itertools.count()\\nRANK, RANKS =")
    try_all([*scripts, dataclasses.replace(scripts[0], seed=-1, text=faulty)], Path.cwd())
    """


def test_interruptions_change_nothing_in_a_sample_and_a_planted_fault_is_found(launch, tmp_path):
    scripts = (each for each in map(script_of, range(100)) if each.kind == "torch")
    seeds = [each.seed for each in scripts if launcher_of(each) != AGENT][:SAMPLE]
    output = launch.python(launch.script(CAMPAIGN), *seeds, PYTHONPATH=str(ROOT / "tests")).finish()
    *outcomes, planted = map(json.loads, (tmp_path / "outcomes").read_text().splitlines())

    assert [each["seed"] for each in outcomes if each["verdict"] not in ("equal", "refused")] == []
    equal = [each for each in outcomes if each["verdict"] == "equal"]
    assert len(equal) >= SAMPLE - 2
    signals = [line.split()[0] for each in equal for line in each["signals"]]
    assert min(signals.count("SIGKILL"), signals.count("SIGTERM")) >= 5
    assert {source for each in equal for source in each["resumed_from"]} >= {"checkpoint", "snapshot"}
    assert planted["verdict"] == "different"
    assert "make generated FIRST_SEED=-1 SCRIPTS=1" in output
    assert "next(_calls)" in output


def test_a_seed_gives_one_script_whose_plain_form_has_no_reknit():
    scripts = [script_of(seed) for seed in range(60)]
    assert {each.kind for each in scripts} == WEIGHTS.keys()
    for script in scripts:
        assert script == script_of(script.seed)
        assert "reknit" not in script.plain
        assert "reknit" in script.with_reknit
        compile(with_points(script.with_reknit), "train.py", "exec")


def leave(folder, trained, weight=b"right"):
    folder.mkdir()
    lines = [f"process {each}" if each.isdigit() else each for each in trained]
    (folder / "trained-0").write_text("\n".join(lines))
    (folder / "report-0").write_text(json.dumps({"results": {"/model/weight": digest(weight)}}))
    return folder


@pytest.mark.parametrize(
    ("trained", "weight", "is_right"),
    [
        ("0abc12bcd", b"right", True),
        ("0abcd", b"wrong", False),
        ("0ab1d", b"right", False),
        ("0abbcd", b"right", False),
        ("0abc", b"right", False),
        ("0abcd1e", b"right", False),
    ],
)
def test_only_batches_that_were_lost_may_be_trained_on_again(tmp_path, trained, weight, is_right):
    right, interrupted = leave(tmp_path / "right", "0abcd"), leave(tmp_path / "other", trained, weight)
    assert (comparing.differences(right, interrupted, ranks=1) == []) == is_right


@pytest.mark.parametrize("saved", [b"right", b"older"])
def test_the_last_checkpoint_must_have_the_final_weights(tmp_path, saved):
    header = json.dumps({"weight": {"data_offsets": [0, 5]}}).encode()
    (exported := tmp_path / "last.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + saved)
    missing = comparing.missing_from_checkpoint(leave(tmp_path / "right", "0a"), exported)
    assert len(missing) == (saved != b"right")
