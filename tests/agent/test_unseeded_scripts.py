"""A script that sets no seed prepares the same data at each start of a run, and other data in another run."""

import re
import shutil
import sys

import pytest

SCRIPT = """
    import os, random, sys
    import numpy as np
    {imports}
    import reknit

    classes = list(set("abcdefghijklmnop"))
    drawn = [random.random(), np.random.rand(), np.random.default_rng().random(), {more}]
    print("rank", os.environ["RANK"], "prepared", "".join(classes), *drawn)
    with reknit.Run({{}}) as run:
        for step in run.steps(int(sys.argv[1])):
            print("fresh", np.random.default_rng().random())
            if step == 1 and sys.argv[2:] and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), 9)
"""


def prepared(output, rank=0):
    return [line.split() for line in re.findall(rf"rank {rank} prepared (.*)", output)]


def have_no_draw_in_common(one, other):
    return set(one[1:]).isdisjoint(other[1:])


@pytest.fixture
def script(launch):
    return launch.script(SCRIPT.format(imports="", more=""))


@pytest.mark.parametrize(
    "imports",
    ["import torch", pytest.param("import torch._dynamo, lightning, keras", marks=pytest.mark.slow)],
)
def test_a_warm_restart_draws_as_the_first_start_did(launch, directory, imports):
    script = launch.script(SCRIPT.format(imports=imports, more="torch.rand(1).item()"))
    output = launch.run("--dir", directory, script, 3, "die").finish()
    first, second = prepared(output)
    assert "Started warm" in output
    assert first == second
    fresh = re.findall(r"fresh (.*)", output)
    assert len(set(fresh)) == len(fresh) >= 3


@pytest.mark.parametrize("has_tier", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_seed_goes_with_the_run_and_differs_between_ranks(launch, directory, tmp_path, script, has_tier):
    def run(where, steps):
        flags = ["--local-dir", tmp_path / f"local-{steps}"] if has_tier else []
        output = launch.run("--dir", where, "-n", 2, *flags, script, steps).finish()
        return prepared(output, 0) + prepared(output, 1)

    first = run(directory, 2)
    assert have_no_draw_in_common(*first)
    assert first[0][0] == first[1][0]
    shutil.move(directory, tmp_path / "moved")
    launch.reknit("checkpoints", "rollback", tmp_path / "moved").finish()
    assert run(tmp_path / "moved", 3) == first
    assert have_no_draw_in_common(run(directory, 4)[0], first[0])


@pytest.mark.parametrize(("data", "is_alike"), [("rows", True), ("reknit.Records(rows)", False)])
def test_workers_that_give_fit_the_same_data_make_the_same_split(launch, directory, data, is_alike):
    launch.script("", "keras.py")
    script = launch.script(f"""
        import os, random, numpy as np, keras, reknit
        drawn = random.random(), np.random.rand(), np.random.default_rng().random()
        print("rank", os.environ["RANK"], "prepared -", *drawn)

        def train(model, rows):
            reknit.tensorflow.fit(model, {data})
    """)
    output = launch.run("--dir", directory, "-n", 2, script).finish()
    (first,), (second,) = prepared(output, 0), prepared(output, 1)
    assert first == second if is_alike else have_no_draw_in_common(first, second)


@pytest.mark.parametrize("first", ["import reknit", pytest.param("", marks=pytest.mark.slow)])
def test_a_module_under_no_python_is_seeded_wherever_its_package_imports_reknit(
    launch, directory, tmp_path, first
):
    (tmp_path / "project").mkdir()
    launch.script(first, "project/__init__.py")
    launch.script("from project import loop", "project/train.py")
    launch.script(SCRIPT.format(imports="", more=""), "project/loop.py")
    command = sys.executable, "-m", "project.train", 3, "dies"
    one, other = prepared(launch.run("--dir", directory, "--no-python", *command).finish())
    assert one == other


@pytest.mark.slow
def test_a_leader_with_an_empty_disk_learns_the_seed(hosts, script):
    def run(steps):
        agents = [
            hosts.reknit(each, ["run"], ["--dir", hosts.disks[each], script, steps]) for each in range(3)
        ]
        return [prepared(agent.finish(), rank)[0] for rank, agent in enumerate(agents)]

    first = run(2)
    shutil.rmtree(hosts.disks[0])
    assert run(4) == first


@pytest.mark.parametrize(("seeding", "starts"), [("", 2), ("np.random.seed(0)", 1)])
def test_a_directory_that_only_the_script_names_keeps_its_seed(launch, seeding, starts):
    script = launch.script(f"""
        import sys, numpy as np, reknit
        {seeding}
        split = np.random.permutation(20)
        with reknit.Run({{}}, directory="run") as run:
            print("prepared", *split, np.random.default_rng().random() * {starts - 1})
            for step in run.steps(int(sys.argv[1])):
                pass
    """)
    first, second = (launch.run(script, steps).finish() for steps in (2, 4))
    assert re.findall("prepared .*", first) == re.findall("prepared .*", second) != []
    assert second.count("reknit: Started") == starts


def test_the_scripts_own_seeds_win(launch, directory):
    script = launch.script("""
        import random
        random.seed(1)
        import numpy as np
        np.random.seed(2)
        import reknit
        print("drew", random.random(), np.random.rand(), np.random.default_rng(3).random(), hash("a"))
        with reknit.Run({}, directory="run"):
            pass
    """)
    plain = launch.python(script, PYTHONHASHSEED="4").finish()
    launched = launch.run("--dir", directory, script, PYTHONHASHSEED="4").finish()
    assert re.findall("drew .*", launched) == re.findall("drew .*", plain) != []


@pytest.mark.parametrize(("first_line", "start"), [("", "warm"), ("random.seed(0)", "cold")])
def test_a_library_that_draws_as_it_loads_does_so_at_a_restart_too(
    launch, directory, tmp_path, first_line, start
):
    (library := tmp_path / "site-packages").mkdir()
    (library / "keras.py").write_text("import random; random.random()")
    imports = f"{first_line}\n    import keras\n    del sys.modules['keras']"
    script = launch.script(SCRIPT.format(imports=imports, more=""))
    output = launch.run("--dir", directory, script, 3, "die", PYTHONPATH=library).finish()
    first, second = prepared(output)
    assert first == second
    assert ("starts cold" in output) == (start == "cold")


def test_a_script_without_a_run_draws_anew_at_a_restart(launch, directory):
    launch.script("", "keras.py")
    script = launch.script("""
        import os, random, numpy, keras
        print("rank 0 prepared -", random.random(), numpy.random.rand())
        if (restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) < 2:
            os.kill(os.getpid(), 9)
    """)
    first, second, third = prepared(launch.run("--dir", directory, "--max-restarts", 2, script).finish())
    assert have_no_draw_in_common(first, second)
    assert have_no_draw_in_common(second, third)
