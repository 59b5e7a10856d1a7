"""`reknit check`, `reknit status`, job files and the terminal."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.cluster.tf_config import parse_tf_config
from reknit.net import addresses

from support.processes import ROOT, SCRIPTS, free_port, wait_until

COUNTER = SCRIPTS / "counter.py"


def workers_at(*addresses):
    return json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": 0}})


def test_flags_override_the_job_file(launch):
    launch.script(
        "import os, sys; print(sys.argv[1:], *map(os.getenv, ['WORLD_SIZE', 'A', 'REKNIT_INPUT_TEXT']))",
        "a.py",
    )
    job = launch.script(
        "script: a.py\nargs: x 'y z'\nworkers_per_host: 3\nenv: {A: b}\ninputs: {text: a.py}", "job.yaml"
    )
    assert (
        f"['x', 'y z', '--lr'] 1 b {job.parent}/a.py"
        in launch.run("--job", job, "-n", 1, "--", "--lr").finish()
    )


def test_a_job_files_text_arrives_in_any_locale(launch, directory):
    launch.script("import os, sys; print(os.fsencode(sys.argv[1]))", "a.py")
    job = launch.script("script: a.py\nargs: [café]", "job.yaml")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "café" in launch.reknit("check", job, **ascii_only).finish()
    assert repr("café".encode()) in launch.run("--job", job, "--dir", directory, **ascii_only).finish()


def test_check_reports_all_errors_at_once(launch):
    job = launch.script("script: absent.py\nmax_restart: 1\ninputs: {text: absent.txt}", "job.yaml")
    output = launch.reknit("check", job, TF_CONFIG=workers_at("a")).finish(2)
    assert output.count("error: ") == 4


def test_check_tries_storage_and_inputs(launch, bucket, s3_server):
    s3_server.client().put_object(Bucket=bucket.split("/")[2], Key="run/data/a.txt", Body=b"x")
    inputs = {"file": "data/a.txt", "folder": "data", "glob": "data/*.txt", "absent": "data/*.csv"}
    settings = {
        "script": str(COUNTER),
        "dir": bucket,
        "inputs": {name: f"{bucket}/{key}" for name, key in inputs.items()},
    }
    output = launch.reknit("check", launch.script(json.dumps(settings), "job.yaml")).finish(2)
    assert "takes a write and gives it back" in output
    assert re.findall(r"error: The input '(\w+)'", output) == ["absent"]


def test_check_tries_ports_and_peers_unless_offline(launch, bucket, proxy):
    job = launch.script(json.dumps({"script": str(COUNTER), "dir": bucket}), "job.yaml")
    with socket.create_server(("127.0.0.1", 0)) as mine, socket.create_server(("127.0.0.1", 0)) as peer:
        ports = mine.getsockname()[1], peer.getsockname()[1], free_port()
        config = workers_at(*(f"127.0.0.1:{port}" for port in ports))
        launch.reknit("check", job, "--offline", TF_CONFIG=config).finish()
        assert not proxy.seen
        assert not select.select([peer], [], [], 0)[0]
        output = launch.reknit("check", TF_CONFIG=config).finish(2)
    assert re.search(r"(?s)is in use.*worker 1 \S+ answers.*worker 2 \S+: nothing listens", output)


def test_a_name_for_loopback_among_other_hosts_is_a_mistake():
    # Numbers and `localhost` resolve with no query, and nothing is dialled.
    [problem] = addresses.loopback_problems(parse_tf_config(workers_at("localhost:1", "192.0.2.1:1")))
    assert problem.startswith("localhost resolves to loopback")
    assert not list(addresses.loopback_problems(parse_tf_config(workers_at("localhost:1", "127.0.0.1:2"))))


def test_the_example_job_file_is_valid(launch):
    assert "2 workers" in launch.reknit("check", "--offline", ROOT / "examples/job.yaml").finish()


def test_status_during_and_after_a_run(launch, directory):
    def status():
        return json.loads(launch.reknit("status", directory, "--json").finish())

    job = launch.run(
        "-n", 2, COUNTER, "--dir", directory, "--steps", 10**9, "--at", 12, "rank and not restarts and die()"
    )
    job.expect("Recovered")
    during = wait_until(lambda: (seen := status())["steps_per_second"] and seen)
    assert (during["state"], during["restarts"], during["failures"][0]["step"]) == ("running", 1, 12)
    job.signal(signal.SIGTERM)
    job.finish(75)
    assert status()["step"] == status()["checkpoint_step"] > 12
    text = launch.reknit("status", directory).finish()
    assert re.search(
        r"(?s)state +preempted.*steps/s.*loss.*rank 1 on .*SIGKILL \(recovered in.*training", text
    )


def test_a_terminal_shows_progress(directory):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "reknit", "run", "--dir", directory, COUNTER, "--steps", "1000000"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as job:
        screen = b""
        while b"left" not in screen:
            screen += os.read(ours, 4096)
        job.terminate()
    assert re.search(rb"\r\x1b\[Kstep [\d,]+ of 1,000,000 \| [\d.]+ steps/s", screen)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("host_count: 2\nspares: 2", "2 hosts, so with --spares 2 none would train"),
        ("host_count: 3\nspares: 1\nmin_hosts: 3", "3 hosts, 1 of them spare, so --min-hosts 3 can never"),
        ("min_hosts: 2\nslurm: {}", "For --on slurm: The job has 1 host, so --min-hosts 2"),
        ("min_hosts: 0", "min_hosts must be a whole number"),
    ],
)
def test_a_size_that_the_hosts_cannot_have_is_refused(launch, settings, message):
    launch.script("", "train.py")
    file = launch.script(f"script: train.py\n{settings}", "job.yaml")
    result = CliRunner().invoke(app, ["check", "--offline", str(file)])
    assert (result.exit_code, message in result.output) == (2, True), result.output
