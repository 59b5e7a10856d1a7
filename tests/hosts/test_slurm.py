"""`reknit submit --on slurm` and `srun reknit run`, on a real Slurm of two nodes."""

import re
import sys

import pytest

from support.processes import wait_until
from support.schedulers import Slurm
from support.submitting import Project, assert_arrived_intact, assert_no_step_lost


@pytest.fixture
def nodes(network):
    return [network.boot(index) for index in range(2)]


@pytest.fixture
def slurm(network, nodes):
    return Slurm(network, nodes)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_job_survives_a_killed_worker_a_killed_task_and_its_time_limit(slurm, nodes, project):
    file = project.write(dir="runs/first", host_count=2, time_limit="1h", grace="2m", gpus_per_host=1)
    job = slurm.reknit("submit", file, "--on", "slurm")
    number = job.expect(r"as Slurm job (\d+)")[1]
    nodes[1].call("kill", "-9", job.expect(r"rank 1\] training in (\d+)")[1])
    nodes[1].call("kill", "-9", job.expect(r"rank 1\] training in \d+ under (\d+)")[1])
    job.expect(r"rank 1\] training")

    # Slurm's own warning comes at its next look at the clock.
    slurm.call("scontrol", "update", f"JobId={number}", "TimeLimit=2")
    wait_until(lambda: "Restarts=1" in slurm.call("scontrol", "show", "job", number))
    slurm.call("scontrol", "update", f"JobId={number}", "TimeLimit=60")
    project.finish()
    output = job.finish()
    assert "got SIGUSR1" in output
    assert "agent was killed by SIGKILL" in output
    assert output.count("] finished") == 2
    assert_arrived_intact(output, ranks=2)
    assert_no_step_lost(output)


@pytest.mark.slow
def test_stopping_commits_and_is_not_requeued(slurm, project):
    def submit(*flags, options=("--comment", "it's $HOME")):
        settings = {"options": ["=".join(options)], "setup": "echo set up", "python": sys.executable}
        file = project.write(dir="runs/first", host_count=2, slurm=settings)
        return slurm.reknit("submit", file, "--on", "slurm", *flags)

    [line] = submit(options=("--partition", "absent")).finish(1).splitlines()
    assert "sbatch failed: invalid partition specified: absent" in line
    assert not slurm.call("squeue", "--noheader")

    submit("--detach", options=("--begin", "now+1hour")).finish()
    assert "demo has stopped" in submit("--stop").finish()

    stopped = submit()
    stopped.expect("slurm . set up")
    stopped.expect(r"rank 0\] training")
    assert slurm.call("squeue", "--noheader", "--format=%k") == "it's $HOME\n"
    assert "already running" in submit().finish(2)
    assert "demo has stopped" in submit("--stop").finish()
    stopped.finish(75)
    assert not slurm.call("squeue", "--noheader")

    cancelled = submit()
    cancelled.expect(r"rank 0\] training")
    slurm.call("scancel", "--name=demo")
    assert_no_step_lost(stopped.output + cancelled.finish(75))

    project.finish()
    assert_no_step_lost(cancelled.output + submit().finish())


def test_a_setup_that_fails_is_named(slurm, project):
    file = project.write(dir="runs/first", slurm={"setup": ["set -e", "cat no-such-module"]})
    output = slurm.reknit("submit", file, "--on", "slurm").finish(1)
    assert "no-such-module" in output
    assert "within the lines of `setup`" in output


def test_srun_in_a_users_own_script(slurm, project):
    def srun(*options):
        run = [sys.executable, "-m", "reknit", "run", "--job", project.write(dir="runs/first")]
        return slurm.login.command(
            "srun", "--nodes=2", *options, *run, REKNIT_TOKEN="x" * 32, **slurm.environment
        )

    project.finish()
    output = srun("--ntasks-per-node=1", "--gpus-per-node=2").finish()
    assert "This is host 1 (node1:" in output
    assert re.search(r"rank 3 +worker, GPU 1", output)
    assert_arrived_intact(output, ranks=4)
    assert "Use `srun --ntasks-per-node=1`" in srun("--ntasks=4").finish(2)


def test_a_preempted_job_commits_and_is_requeued(slurm, project):
    job = slurm.reknit("submit", project.write(dir="runs/first", host_count=2), "--on", "slurm")
    job.expect("preemption   leaves 50 s to save")  # The partition's GraceTime, and KillWait.
    job.expect(r"rank 0\] training")
    slurm.call(
        "sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"
    )
    job.expect("Preempted. The last durable")
    project.finish()
    assert_no_step_lost(job.finish())


@pytest.fixture
def three_nodes(network):
    """A Slurm that soon notices a lost node, and whose controller is on none of them."""
    nodes = [network.boot(index) for index in range(3)]
    return Slurm(network, nodes, network.boot(3), "SlurmdTimeout=20\nReturnToService=2"), nodes


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_job_outlives_its_first_node_is_requeued_without_it_and_outlives_another(
    network, three_nodes, project
):
    slurm, nodes = three_nodes
    file = project.write(dir="runs/first", host_count=3, min_hosts=2)
    job = slurm.reknit("submit", file, "--on", "slurm")
    number = job.expect(r"as Slurm job (\d+)")[1]
    job.expect("one of 3")
    nodes[0].power_off()
    job.expect("one of 2")
    wait_until(lambda: slurm.call("squeue", "--noheader", "--format=%T %N") == "RUNNING node[1-2]\n")

    slurm.serve(network.boot(0))
    slurm.call("scancel", "--signal=USR1", number)  # As before the time limit.
    job.expect("this task requeues the job")
    wait_until(lambda: "Restarts=1" in slurm.call("scontrol", "show", "job", number))
    slurm.call("scontrol", "update", f"JobId={number}", "StartTime=now")
    job.expect("one of 3")
    nodes[2].power_off()
    job.expect("one of 2")
    project.finish()
    output = job.finish()
    assert (output.count("] finished"), output.count("] from 0")) == (2, 3)
    assert "JobState=COMPLETED" in slurm.call("scontrol", "show", "job", number)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_spare_takes_the_first_nodes_place_and_the_nodes_are_given_back(three_nodes, project):
    slurm, nodes = three_nodes
    job = slurm.reknit("submit", project.write(dir="runs/first", host_count=3, spares=1), "--on", "slurm")
    job.expect(r"task 0 . \[rank \d\] training")
    nodes[0].power_off()
    job.expect(r"task 2 . \[rank \d\] training")
    project.finish()
    output = job.finish()
    assert (output.count("] finished"), output.count("] from 0")) == (2, 2)
    assert not slurm.call("squeue", "--noheader")
