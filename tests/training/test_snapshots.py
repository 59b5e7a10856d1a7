import re

import pytest

from support.processes import SCRIPTS

SCRIPT = SCRIPTS / "hard_to_rescue.py"


def results(output):
    return dict(re.findall(r"result of (\d): (\w+)", output))


def interrupted(launch, directory, kind, size, *flags, mode=()):
    """Return what each restart says, having compared the result with that of the plain script."""
    plain = launch.run("-n", size, "--max-restarts", 0, SCRIPT, kind).finish()
    output = launch.run("--dir", directory, "-n", size, *flags, SCRIPT, kind, "--reknit", *mode).finish()
    assert len(results(output)) == size
    assert results(output) == results(plain)
    return re.findall(r"Resumed from step \d+\. (.*)", output)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        pytest.param("ddp", 3, marks=pytest.mark.slow),
        ("fsdp", 2),
        pytest.param("zero", 2, marks=pytest.mark.slow),
    ],
)
def test_kills_anywhere_in_a_step_cost_no_step_and_change_no_bit(launch, directory, kind, size):
    said = interrupted(launch, directory, kind, size, "--snapshots", "every-step")
    assert said == ["It is a snapshot in memory. No step was lost."] * 7


def test_a_survivor_is_used_only_while_nothing_has_touched_its_state(launch, directory):
    forward, backward, *in_the_update, write, validation = interrupted(
        launch, directory, "ddp", 3, mode=["--records"]
    )
    assert forward == backward == "It was rescued from a survivor. No step was lost."
    assert len(in_the_update) == 3
    for each in (*in_the_update, write):
        assert "It is a snapshot in memory." in each
        assert "since no survivor still had the state of the last step" in each
    assert "No step was lost." in validation
