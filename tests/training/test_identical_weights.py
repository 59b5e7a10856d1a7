import json
import re

import pytest

from support.processes import SCRIPTS, free_port


def results(output, size):
    found = dict(re.findall(r"result of (\d): (\w+)", output))
    assert len(found) == size
    return found


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("size", "storage"), [(2, "bucket"), (3, "directory")])
@pytest.mark.parametrize("script", ["torch_job.py", "keras_job.py"])
def test_killed_runs_end_like_an_undisturbed_one(launch, tmp_path, request, script, size, storage):
    def train(directory, *flags):
        return launch.run("--dir", directory, "-n", size, *flags).finish()

    expected = results(train(tmp_path / "calm", "--max-restarts", 0, SCRIPTS / script), size)
    shown = json.loads(launch.reknit("checkpoints", "show", tmp_path / "calm", "--json").finish())
    for item in shown["items"]:
        is_trained = re.search(r"^optimizer/|(weight|bias|kernel|gamma|beta)$", item["name"])
        assert item["placement"] == ("replicated" if is_trained else "per-rank")
    output = train(request.getfixturevalue(storage), SCRIPTS / script, "--kill")
    assert re.findall(r"reknit: rank (\d) on .*killed by SIGKILL", output) == [str(size - 1), "0"]
    assert output.count("Started warm") == output.count("Resumed from step") == 2
    assert results(output, size) == expected


def test_torchrun_needs_no_agent(launch, tmp_path):
    def train(name, *flags):
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--max-restarts=2",
            "--rdzv-backend=c10d",
        ]
        local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--tee=1"]
        settings = {"DIRECTORY": str(tmp_path / name), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return launch.python(*torchrun, *local, SCRIPTS / "torch_job.py", *flags, **settings).finish()

    output = train("killed", "--kill")
    assert output.count("Resumed from step") == 2
    assert results(output, 2) == results(train("calm"), 2)


def test_tensorflow_needs_no_agent_and_takes_a_legacy_master(launch, directory):
    master, worker = (f"127.0.0.1:{free_port()}" for _ in range(2))
    tasks = [
        launch.python(
            SCRIPTS / "keras_job.py",
            DIRECTORY=str(directory),
            TF_CONFIG=json.dumps(
                {"cluster": {"master": [master, worker]}, "task": {"type": "master", "index": index}}
            ),
        )
        for index in range(2)
    ]
    for task in tasks:
        assert "result of" in task.finish()
    [*_, newest] = json.loads(launch.reknit("checkpoints", "list", directory, "--json").finish())
    assert (newest["step"], newest["world_size"]) == (30, 2)


def test_an_absent_tensorflow_peer_is_named(launch):
    me, peer = (f"127.0.0.1:{free_port()}" for _ in range(2))
    config = json.dumps({"cluster": {"worker": [me, peer]}, "task": {"type": "worker", "index": 0}})
    output = launch.python(
        "-c", "import reknit; reknit.tensorflow.strategy(timeout=1)", TF_CONFIG=config
    ).finish(1)
    assert f"worker 1 ({peer}): nothing listens on its port" in output


@pytest.mark.parametrize(("example", "size"), [("torch_lm.py", 2), ("keras_lm.py", 2)])
def test_the_examples_learn(launch, tmp_path, directory, examples, example, size):
    command = [examples / example, "--steps", 21]
    output = launch.run(
        "--dir", directory, "-n", size, "--cold", *command, XDG_CACHE_HOME=str(tmp_path)
    ).finish()
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first - 1


def test_the_previous_releases_job_file_trains(launch, tmp_path, directory, previous_examples):
    line = ["--job", previous_examples / "job.yaml", "--dir", directory, "--", "--steps", 21]
    first, last = re.findall(r"loss ([\d.]+)", launch.run(*line, XDG_CACHE_HOME=str(tmp_path)).finish())
    assert float(last) < float(first) - 1


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_the_previous_releases_demo_ends_with_identical_weights(
    launch, tmp_path, previous_examples, framework
):
    demo = launch.python(previous_examples / "demo.py", framework, XDG_CACHE_HOME=str(tmp_path))
    demo.expect("with a worker killed")
    demo.expect("killed by SIGKILL")
    assert "The weights are identical." in demo.finish()
