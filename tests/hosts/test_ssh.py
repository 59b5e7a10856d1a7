"""`reknit submit --on ssh`, from a fourth machine to real sshd."""

import signal
import sys
from contextlib import suppress

import psutil
import pytest

from support.processes import wait_until
from support.schedulers import Sshd
from support.submitting import Project, assert_arrived_intact, assert_no_step_lost


@pytest.fixture
def sshd(network):
    return Sshd(network)


@pytest.fixture
def hosts(sshd, machines):
    return [sshd.serve(machine) for machine in machines]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def submit(network, sshd, project):
    laptop = network.boot(3)

    def run(*flags, count=3, settings=(), **ssh):
        ssh = {"python": sys.executable, "options": ["-F", sshd.user_config]} | ssh
        listed = [f"node{n}:7700" for n in range(count)]
        file = project.write(dir="runs/first", hosts=listed, ssh=ssh, **dict(settings))
        return laptop.reknit("submit", file, "--on", "ssh", *flags)

    run.laptop = laptop
    return run


def pythons_on(*machines):
    def name(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.as_dict(["name", "status"])

    found = [name(each) for machine in machines for each in machine.processes()]
    return [each for each in found if each and "python" in each["name"] and each["status"] != "zombie"]


def test_a_job_outlives_its_submitter_and_its_hosts(network, sshd, hosts, project, submit):
    first = submit(logins=["node0", "second", "root@node2"], folder="~/jobs of 'mine' $é")
    first.expect(r"rank 2\] training")
    secret = (hosts[0].storage / "jobs of 'mine' $é/demo/node0/token").read_text()
    assert not [each for each in hosts[1].processes() if secret in str(each.as_dict(["cmdline"]))]
    first.close()
    assert_arrived_intact(first.output, ranks=3)

    hosts[0].power_off()
    hosts[0] = sshd.serve(network.boot(0, hosts[0].storage))
    again = submit("--follow", folder="~/jobs of 'mine' $é")
    again.expect("node0 is back")
    again.expect(r"rank 2\] training")

    hosts[2] = sshd.serve(network.replace(hosts[2]))
    again.expect("node2 is back")
    again.expect(r"rank 2\] training")

    project.finish()
    output = again.finish()
    assert output.count("] finished") == 3
    assert output.count("Stopped after 2 restarts") == 1
    assert output.count("] from 0") == 3
    assert secret not in output
    wait_until(lambda: not pythons_on(*hosts))


@pytest.mark.slow
def test_stopping_commits_and_submitting_again_goes_on(hosts, project, submit):
    (project.folder / "stale.py").touch()
    assert "--follow" in submit("--detach", count=2).finish()
    assert "is already running on node0, node1" in submit(count=2).finish(2)
    impatient = submit("--follow", count=2)
    agent = impatient.expect(r"rank 1\] training in \d+ under (\d+)")[1]
    psutil.Process(impatient.pid).children()[0].send_signal(signal.SIGINT)
    assert "demo goes on" in impatient.finish(128 + signal.SIGINT)

    hosts[1].call("kill", "-9", agent)
    before = submit("--follow", count=2)
    before.expect("agent was killed by SIGKILL. Starting it again")
    before.expect(r"rank 1\] training")
    assert "demo has stopped" in submit("--stop", count=2).finish()
    before.finish(75)
    wait_until(lambda: not pythons_on(*hosts))

    (project.folder / "stale.py").unlink()
    project.finish()
    assert_no_step_lost(before.output + submit(count=2).finish())
    assert not list(hosts[0].storage.rglob("stale.py"))
    assert "demo is not running" in submit("--stop", count=2).finish()


@pytest.mark.slow
def test_the_time_limit_stops_the_job_as_stop_does(hosts, project, submit):
    before = submit(count=2, settings={"time_limit": "30s"}).finish(75)
    assert "time_limit is reached" in before
    wait_until(lambda: not pythons_on(*hosts))
    project.finish()
    assert_no_step_lost(before + submit(count=2).finish())


def test_each_bad_host_gets_one_message_and_nothing_starts(launch, hosts, submit, tmp_path):
    launch.python("-m", "venv", "--without-pip", tmp_path / "bare").finish()
    (tmp_path / "no-reknit").write_text(f'#!/bin/sh\nexec {tmp_path}/bare/bin/python -I "$@"')
    (tmp_path / "no-reknit").chmod(0o755)
    cases = [
        (
            {"logins": ["node0", "node5"], "count": 2},
            "node5: it cannot be reached (ssh: connect to host node5",
        ),
        ({"logins": ["node0", "stranger"], "count": 2}, "stranger: it refuses your key"),
        ({"python": tmp_path / "no-reknit", "count": 1}, "no-reknit has no reknit. Install it"),
        ({"python": "~/no such/python", "count": 1}, "node0: it has no ~/no such/python"),
    ]
    for settings, message in cases:
        [line] = submit(**settings).finish(2).splitlines()
        assert message in line
    assert "There is no job demo" in submit("--follow").finish(2)

    about = hosts[1].storage / "site/torch-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
    (tmp_path / "own-torch").write_text(
        f'#!/bin/sh\nPYTHONPATH=~/site:$PYTHONPATH exec {sys.executable} "$@"'
    )
    (tmp_path / "own-torch").chmod(0o755)
    holder = "import socket, time; held = socket.create_server(('', 7700)); print('up'); time.sleep(600)"
    hosts[2].command(sys.executable, "-u", "-c", holder).expect("up")
    output = submit(python=tmp_path / "own-torch").finish(2)
    assert "node1: torch is 1.0 there and 2." in output
    assert "node2: port 7700 cannot be opened: Address already in use" in output

    assert not [machine for machine in hosts if (machine.storage / ".reknit").exists()]
    wait_until(lambda: not pythons_on(*hosts[:2]))


def test_a_host_that_cannot_start_ends_the_others(network, sshd, hosts, project, submit):
    (hosts[0].storage / "data.txt").touch()
    ssh = {"python": sys.executable, "options": ["-F", sshd.user_config]}
    file = project.write(hosts="node0:7700 node1:7700", inputs={"text": network.disk / "data.txt"}, ssh=ssh)
    output = submit.laptop.reknit("submit", file, "--on", "ssh").finish(2)
    assert "node1 | reknit: The input 'text'" in output
    wait_until(lambda: not pythons_on(*hosts))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_job_goes_on_and_is_submitted_again_without_its_first_host_and_takes_it_back(
    network, sshd, hosts, project, submit
):
    elastic = {"min_hosts": 2}
    first = submit(settings=elastic)
    first.expect("one of 3")
    hosts[0].power_off()
    first.expect("one of 2")
    assert "demo has stopped" in submit("--stop", settings=elastic).finish()
    first.finish(75)

    again = submit(settings=elastic)
    again.expect("node0: it cannot be reached.* The job starts without it")
    again.expect("one of 2")
    hosts[0] = sshd.serve(network.boot(0, hosts[0].storage))  # It has the first submission's secret.
    again.expect("node0 is back")
    again.expect("one of 3")
    project.finish()
    output = again.finish()
    assert (output.count("] finished"), output.count("] from 0")) == (3, 0)
    wait_until(lambda: not pythons_on(*hosts))
