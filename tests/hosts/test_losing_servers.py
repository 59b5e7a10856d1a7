"""Asynchronous jobs on hosts with private disks."""

import json
import re

import pytest

from support.network import hosts_flag
from support.processes import SCRIPTS, wait_until

pytestmark = pytest.mark.timeout(900)

LOOP = SCRIPTS / "coordinator_job.py"


def newest_step(machine):
    manifests = (machine.storage / "run" / "manifests").glob("*.json")
    return max((int(each.stem.rpartition("-")[2]) for each in manifests), default=0)


@pytest.mark.parametrize("lost", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_servers_host_is_lost_with_its_disk_and_no_bit_changes(network, lost):
    machines = [network.boot(index) for index in range(2)]

    def start(machine):
        flags = ["--dir", network.disk / "run", "--ps-per-host", 1]
        return machine.reknit("run", hosts_flag(machines), *flags, LOOP, "--hold-at", 5)

    agents = [start(machine) for machine in machines]
    saved = agents[0].expect(r"held at 5 with (\w+)")[1]
    wait_until(lambda: all(newest_step(machine) == 5 for machine in machines))
    machines[lost] = network.replace(machines[lost])
    agents[1 - lost].expect(rf"host {lost} \(node{lost}:7700\) was lost")
    agents[lost] = start(machines[lost])
    agents[0].expect(f"from 5 with 5 completed and {saved}")
    assert "ended at 20 with 20 completed" in agents[0].finish()
    agents[1].finish()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "lost", "is_shared"), [(["--spares", 1], 0, False), (["--min-hosts", 2], 1, True)]
)
def test_a_job_with_servers_goes_on_without_a_host(network, machines, directory, flags, lost, is_shared):
    flags = [*flags, "--dir", directory if is_shared else network.disk / "run", "--ps-per-host", 1]
    agents = [each.reknit("run", hosts_flag(machines), *flags, LOOP, "--hold-at", 5) for each in machines]
    saved = agents[0].expect(r"held at 5 with (\w+)")[1]
    disks = [directory] if is_shared else [each.storage / "run" for each in machines[:2]]
    wait_until(lambda: all(list(each.glob("manifests/*5.json")) for each in disks))
    machines[lost].power_off()
    del agents[lost]
    output = "".join(agent.finish() for agent in agents)
    assert f"from 5 with 5 completed and {saved}" in output
    assert "ended at 20 with 20 completed" in output


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_servers_start_from_another_run_that_is_spread_over_their_disks(network, directory, is_shared):
    machines = [network.boot(index) for index in range(2)]

    def train(folder, *arguments):
        flags = [hosts_flag(machines), "--dir", folder, "--ps-per-host", 1, "--replicas", 1]
        agents = [machine.reknit("run", *flags, LOOP, "--steps", 5, *arguments) for machine in machines]
        return "".join(agent.finish() for agent in agents)

    trained = re.search(r"ended at 5 (with 5 completed and \w+)", train(network.disk / "base"))[1]
    tuned = directory if is_shared else network.disk / "tuned"
    assert f"from 0 {trained}" in train(tuned, "--init-from", network.disk / "base")


@pytest.mark.slow
def test_a_workers_host_vanishes_and_training_goes_on(network):
    machines = [network.boot(index) for index in range(4)]
    cluster = {"chief": ["node0:7700"], "worker": ["node1:7700", "node2:7700"], "ps": ["node3:7700"]}

    def start(index, role, position):
        config = json.dumps({"cluster": cluster, "task": {"type": role, "index": position}})
        return machines[index].reknit(
            "run", "--dir", network.disk / "run", LOOP, "--steps", 10**6, TF_CONFIG=config
        )

    def await_commits():
        first = newest_step(machines[0])
        wait_until(lambda: newest_step(machines[0]) > first + 20)

    chief = start(0, "chief", 0)
    start(1, "worker", 0), start(2, "worker", 1), start(3, "ps", 0)
    await_commits()
    machines[1].unplug()
    chief.expect(r"node1:7700\) was lost.* Training goes on without worker 0")
    await_commits()
    machines[1] = network.replace(machines[1])
    start(1, "worker", 0).expect("worker 0 is pid")
    machines[2] = network.replace(machines[2])
    chief.expect("Training goes on without worker 1")
    start(2, "worker", 1)
    await_commits()
    assert "Restarting" not in chief.output


@pytest.mark.slow
def test_a_job_with_servers_grows_and_every_closure_counts_once(network, machines, directory):
    def start(machine):
        flags = [hosts_flag(machines), "--min-hosts", 2, "--dir", directory, "--ps-per-host", 1]
        return machine.reknit("run", *flags, LOOP, "--steps", 10**6)

    first, _ = start(machines[1]), start(machines[2])
    first.expect("from 0 with 0 completed")
    start(machines[0])
    committed = first.expect(r"from 2 to 3 hosts(?s:.*?)Step (\d+) is committed")[1]
    first.expect(f"from {committed} with {committed} completed")
    assert "Restarting" not in first.output
