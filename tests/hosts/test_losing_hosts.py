"""Three hosts with private disks train with a real framework, and lose one another."""

import json
import re
import shutil

import pytest

from support.checkpoints import files, flip_bit
from support.hosts import await_size, has_deciding_vote, until
from support.network import hosts_flag
from support.processes import SCRIPTS, wait_until

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def start(network, machines):
    """With PyTorch alone, since the chaos campaign puts TensorFlow jobs through the same losses."""

    def start(machine, among=machines, name="run", flags=(), **environment):
        script = SCRIPTS / "torch_job.py"
        directory = network.disk / name
        return machine.reknit("run", hosts_flag(among), "--dir", directory, *flags, script, **environment)

    return start


def results(agents):
    return [re.search(r"result of \d: (\w+)", agent.finish())[1] for agent in agents]


def await_hold(agents):
    for agent in agents:
        agent.expect("held at")


def test_a_job_outlives_each_host_and_a_partition_with_the_same_weights(network, machines, start):
    expected = results([start(machine, name="calm") for machine in machines])
    options = {"HOLD_AT": "9 14 19 25"}
    agents = [start(machine, **options) for machine in machines]
    for index in 2, 1, 0:
        await_hold(agents)
        others = agents[:index] + agents[index + 1 :]
        machines[index] = network.replace(machines[index])
        for agent in others:
            agent.expect(rf"host {index} \(node{index}:7700\) was lost")
        agents[index] = start(machines[index], **options)
        agents[index].expect(rf"node{index}:7700 has no checkpoint of its own.* To start afresh")
        for agent in agents:
            agent.expect("Resumed from step")

    await_hold(agents)
    machines[1].unplug()
    agents[0].expect(r"host 1 \(node1:7700\) was lost: it has been silent for 7 s")
    agents[0].expect(r"Waiting up to .* for:\n.*node1:7700")
    agents[1].expect(r"Waiting up to .* for:\n.*node0:7700")
    machines[1].plug_in()
    assert results(agents) == expected


@pytest.mark.slow
def test_a_warm_spare_replaces_the_leader_and_then_a_host_that_is_cut_off(network, machines, start):
    expected = results([start(machine, machines[:2], "calm") for machine in machines[:2]])
    options = {"flags": ["--spares", 1, "--snapshots", "every-step"], "HOLD_AT": "9 19"}
    agents = [start(machine, **options) for machine in machines]
    await_hold(agents[:2])
    machines[0] = network.replace(machines[0])
    agents[2].expect(r"In the place of host 0 \(node0:7700\): host 2(?s:.*)Started warm: rank 0")
    await_hold(agents[1:])
    agents[0] = start(machines[0], **options)
    agents[0].expect("Host 0 .* waits: it is a spare")
    wait_until(lambda: has_deciding_vote(machines[0].storage / "run"))
    machines[2].unplug()
    agents[0].expect("Started warm: rank 0")
    assert results(agents[:2]) == expected


@pytest.mark.parametrize("storage", ["disks", pytest.param("shared", marks=pytest.mark.slow)])
def test_only_one_side_of_a_partition_trains_and_the_other_rejoins(network, machines, storage):
    flags = (
        ["--dir", network.disk / "run", "--min-hosts", 2]
        if storage == "disks"
        else ["--dir", "run", "--min-hosts", 1]
    )
    command = [
        "run",
        hosts_flag(machines),
        *flags,
        SCRIPTS / "counter.py",
        *until(gate := network.folder / "gate"),
    ]
    agents = [machine.reknit(*command) for machine in machines]
    await_size(agents, 3)
    machines[0].unplug()
    assert await_size(agents[1:], 2) == [0, 1]
    agents[0].expect("Waiting up to")
    machines[0].plug_in()
    assert await_size(agents, 3) == [2, 0, 1]
    gate.touch()
    outputs = [agent.finish() for agent in agents]
    assert outputs[0].count("reknit: Started") == 2
    assert "Restarting" not in outputs[1]


def test_two_of_three_resume_and_a_rotten_pack_is_repaired(network, machines, start):
    results([start(machine) for machine in machines])
    machines[0].power_off()
    two = machines[1:]
    # The packs that node1 wrote are on node2 as well.
    rotten = [pack for pack in files(machines[1].storage / "run", "packs") if "h1" in pack.name][-1]
    good = rotten.read_bytes()
    flip_bit(rotten, 0)
    outputs = [agent.finish() for agent in [start(machine, among=two) for machine in two]]
    assert all("Resumed from step 30" in output for output in outputs)
    assert "was damaged on node1:7700, and is repaired from node2:7700" in outputs[0]
    assert "to bring the number of copies back up" in outputs[0]
    assert rotten.read_bytes() == good
    for machine in two:
        entries = json.loads(machine.reknit("checkpoints", "verify", network.disk / "run", "--json").finish())
        assert len({entry["step"] for entry in entries}) == 3
        assert {(entry["share_here"], entry["damage"]) for entry in entries} == {(1, None)}


def test_a_wrong_secret_is_refused(machines, start):
    flags = ["--join-timeout", 8]
    agents = [start(machine, flags=flags) for machine in machines[:2]]
    stranger = start(machines[2], flags=flags, REKNIT_TOKEN="another-secret-of-some-length")
    assert "host 0 (node0:7700): wrong secret" in stranger.finish(1)
    for agent in agents:
        output = agent.finish(1)
        assert "host 2 (node2:7700): wrong secret" in output
        assert "Started" not in output


@pytest.mark.slow
def test_a_sharded_state_resumes_on_fewer_hosts_and_on_more(network, machines):
    def train(among):
        directory = network.disk / "run"
        command = ["run", hosts_flag(among), "--dir", directory, SCRIPTS / "fsdp_job.py", directory]
        outputs = [agent.finish() for agent in [machine.reknit(*command) for machine in among]]
        [found] = {re.search(r"(saved|restored) (\w+)", output).groups() for output in outputs}
        return found

    _, digest = train(machines)
    shutil.rmtree(machines[1].storage / "run")
    assert train([machines[2], machines[0]]) == ("restored", digest)
    assert train([*machines, network.boot(3)]) == ("restored", digest)


@pytest.mark.slow
def test_hosts_find_a_job_whose_meeting_point_is_gone(network, machines):
    def start(machine, endpoint="node0"):
        line = ["--nnodes=1:4", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--dir", "run"]
        return machine.reknit("run", *line, SCRIPTS / "counter.py", *until(network.folder / "gate"))

    agents = list(map(start, machines))
    await_size(agents, 3)
    machines[0].power_off()
    machines[2].power_off()
    await_size(agents[1:2], 1)
    agents[2] = start(network.boot(2))
    await_size(agents[1:], 2)
    agents[0] = start(network.boot(5), endpoint="node2")
    await_size(agents, 3)
    (network.folder / "gate").touch()
    for agent in agents:
        agent.finish()
