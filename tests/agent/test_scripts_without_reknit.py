"""A script that would begin again at step 0 is restarted only if the user asks."""

import os
import signal

import pytest

from reknit.agent.controller import reports
from reknit.agent.controller.restart_policy import RestartDecision
from reknit.config.restarts import job_to_run
from reknit.ipc import messages
from reknit.worker.bootstrap.script import gives_all_ranks_the_same_data, uses_run

from simulation.cluster import Cluster
from support.processes import ROOT

DIES_ONCE = """
    import os
    print("launched")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), 9)
"""
MODULES = {
    "helper.py": "from reknit import Run",
    "optional.py": "def attach():\n import reknit\nif __name__ == '__main__':\n import reknit",
    "package/__init__.py": "",
    "package/__main__.py": "from .training import loop",
    "package/plain.py": "import os",
    "package/training/loop.py": "from ..deep import run",
    "package/deep.py": "import reknit.torch",
    "src/elsewhere.py": "import reknit",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in MODULES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)

    def missing_line(source="", **settings):
        (tmp_path / "train.py").write_text(source)
        return job_to_run(
            settings if "module" in settings else {"script": "train.py", **settings}
        ).missing_line

    return missing_line


@pytest.mark.parametrize(
    ("source", "settings", "is_restarted"),
    [
        ("import os, reknit", {}, True),
        ("import helper", {}, True),
        ("try:\n import reknit\nexcept ImportError:\n pass", {}, True),
        ("def main():\n import reknit\nif __name__ == '__main__':\n sys.exit(main())", {}, True),
        ("import elsewhere", {"env": {"PYTHONPATH": "src"}}, True),
        ("", {"module": "package"}, True),
        ("", {"max_restarts": 3}, True),
        ("", {"module": "package.plain"}, False),
        ("import optional", {}, False),
        ("if arguments.reknit:\n import reknit", {}, False),
        ("from os import reknit  # import reknit", {}, False),
        ("not Python", {}, False),
    ],
)
def test_the_source_shows_an_import_that_depends_on_nothing(project, source, settings, is_restarted):
    assert (not project(source, **settings)) == is_restarted


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("import transformers as tf; tf.Trainer().train()", "reknit.transformers.attach(trainer)"),
        ("from trl import SFTTrainer", "reknit.transformers.attach(trainer)"),
        ("import transformers, lightning as L; L.Trainer().fit()", "reknit.lightning.attach(trainer)"),
        ("import keras; model.fit()", "reknit.tensorflow.fit("),
        ("from lightning import Fabric", "reknit.Run("),
        ("import torch, transformers", "reknit.Run("),
    ],
)
def test_the_line_to_add_fits_the_script(project, source, line):
    assert line in project(source)


def test_reknits_own_source_on_the_path_is_not_taken_for_the_scripts(project):
    assert "reknit.Run(" in project("if wanted:\n import reknit", env={"PYTHONPATH": str(ROOT / "src")})


@pytest.mark.parametrize(
    ("source", "is_watched"),
    [
        ("import reknit; reknit.lightning.attach(trainer)", True),
        ("from reknit.transformers import attach", True),
        ("from reknit import lightning as adapter", True),
        ("import reknit, lightning, transformers", False),
    ],
)
def test_an_adapter_counts_as_a_run(launch, source, is_watched):
    assert uses_run([str(launch.script(source))]) == is_watched


HELPER = """
import reknit
class Model: ...
class Trainer:
    def fit(self): loop()
    def score(self): ...
def loop():
    with reknit.Run({}): ...
def train(): loop()
def main(): train()
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(
    ("source", "is_watched"),
    [
        ("from helper import main; main()", True),
        ("import helper as own; own.train()", True),
        ("from helper import *; train()", True),
        ("from helper import Trainer; Trainer().fit()", True),
        ("from helper import Trainer; Trainer().score()", False),
        ("from helper import Model\ndef main(): Model().train()\nmain()", False),
    ],
)
def test_a_run_in_a_helper_module_counts_if_the_script_leads_to_it(launch, source, is_watched):
    launch.script(HELPER, "helper.py")
    assert uses_run([str(launch.script(source))]) == is_watched


def test_it_is_not_restarted_and_the_plan_names_the_line(launch):
    script = launch.script(DIES_ONCE + "    from transformers import Trainer")
    plan, _, rest = launch.run(script).finish(1).partition("launched")
    assert "none unless the script imports reknit, or you pass --max-restarts" in plan
    assert "add `reknit.transformers.attach(trainer)`" in plan
    assert "launched" not in rest
    assert "a restart would begin anew" in rest


@pytest.mark.parametrize(
    "source",
    [DIES_ONCE + "    import reknit", "    assert __import__('rek' + 'nit').ConfigError" + DIES_ONCE],
    ids=["after the failure", "that no source shows"],
)
def test_an_import_brings_restarts(launch, source):
    assert "Done after 1 restart" in launch.run(launch.script(source)).finish()


@pytest.mark.parametrize("line", ["import reknit.tensorflow as rtf", "from reknit import tensorflow as rtf"])
@pytest.mark.parametrize("owner", ["rtf", "model"])
def test_fit_is_found_under_an_alias(project, line, owner):
    project(f"import keras\n{line}\n{owner}.fit()")
    assert uses_run(["train.py"]) == gives_all_ranks_the_same_data(["train.py"]) == (owner == "rtf")


def test_its_killed_agent_is_not_started_again(launch):
    launch.script("import os, time; print('under', os.getppid(), 'now'); time.sleep(600)", "train.py")
    job = launch.python("-m", "reknit.platforms.respawn", launch.script("script: train.py", "job.yaml"))
    os.kill(int(job.expect(r"under (\d+) now")[1]), signal.SIGKILL)
    assert "No restart is left" in job.finish(1)


def test_its_killed_agent_is_started_again_once_it_has_imported_reknit(launch):
    script = """
        import os, pathlib, time
        assert "REKNIT_RESTART_PIPE" not in os.environ
        __import__("rek" + "nit")
        mark = pathlib.Path(__file__).with_name("launches")
        with mark.open("a") as file:
            file.write("x")
        if len(mark.read_text()) == 1:
            os.kill(os.getpid(), 9)  # The restart shows that the agent has heard of the import.
        if len(mark.read_text()) == 2:
            print("under", os.getppid(), "now")
            time.sleep(600)
    """
    launch.script(script, "train.py")
    job = launch.python("-m", "reknit.platforms.respawn", launch.script("script: train.py", "job.yaml"))
    os.kill(int(job.expect(r"under (\d+) now")[1]), signal.SIGKILL)
    assert "Starting it again" in job.finish()


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("imports", [False, True])
def test_the_same_holds_when_a_host_is_lost(lost, imports):
    cluster = Cluster(0, uses_run=False, missing_line="a line", steps=200)
    cluster.run_for(5)
    if imports:
        cluster.generation.workers[1].report(messages.ImportsReknit())
    cluster.run_for(1)
    cluster.agents[lost].exit()
    cluster.run_for(30)
    endings = [
        each for _, each in cluster.reports if isinstance(each, reports.JobOver | reports.FollowerGaveUp)
    ]
    assert [each.why for each in endings] == ([] if imports else [RestartDecision.WOULD_BEGIN_ANEW])
