"""Real agents on loopback go on without a host, and take it back. Their scripts need no framework."""

import json
import re
import signal

import pytest

from support.hosts import EVERY_SAVE, SECRET
from support.processes import SCRIPTS, free_port

SIZE = (
    "print('size', os.environ['WORLD_SIZE'], 'as', rank) if step == run._session.resumed_step + 1 else None"
)


def until(gate):
    """For counter.py: it takes steps until the gate exists, and says its size in each launch."""
    stop = f"run.stop() if os.path.exists('{gate}') else None"
    return ["--steps", 10**6, "--pause", 0.05, "--at", "each", SIZE, "--at", "each", stop, *EVERY_SAVE]


def await_size(agents, size):
    return [int(agent.expect(rf"size {size} as (\d)")[1]) for agent in agents]


def kill(agent):
    agent.signal(signal.SIGKILL)
    agent.finish(-signal.SIGKILL)


def test_private_disks_survive_the_leader_and_then_a_second_host_and_grow_again(hosts, tmp_path, launch):
    def start(index):
        return hosts.start(index, *until(tmp_path / "gate"), among=(0, 1, 2, 3), flags=["--min-hosts", 2])

    agents = [start(index) for index in range(4)]
    await_size(agents, 4)
    hosts.await_commit(range(4))
    kill(agents[0])
    assert await_size(agents[1:], 3) == [0, 1, 2]
    hosts.await_commit(range(1, 4))
    kill(agents[2])
    await_size([agents[1], agents[3]], 2)
    agents[0] = start(0)
    assert await_size([agents[1], agents[3], agents[0]], 3) == [0, 1, 2]
    (tmp_path / "gate").touch()
    outputs = [agents[index].finish() for index in (0, 1, 3)]
    assert "Starting again" not in outputs[1]
    committed = re.search(r"Changing the hosts(?s:.*?)Step (\d+) is committed", outputs[1])[1]
    assert f"Resumed from step {committed}." in outputs[0]

    status = hosts.ask(1, "status")
    assert [(each["before"], each["after"]) for each in status["changes"]] == [(4, 3), (3, 2), (2, 3)]
    assert status["training"] == [hosts.addresses[index] for index in (1, 3, 0)]
    assert status["absent"] == [hosts.addresses[2]]
    launch.reknit("report", hosts.disks[1]).finish()
    assert "shrank from 4 to 3 hosts" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_spare_takes_each_place_in_turn_and_the_result_is_the_same(hosts, tmp_path, launch, shared):
    hosts.disks = [tmp_path / "shared"] * 3 if shared else hosts.disks
    held = "print('held'); time.sleep(600)"
    holds = ["--at", 12, f"if restarts == 0: {held}", "--at", 22, f"if restarts == 1: {held}"]

    def start(index):
        return hosts.start(index, *EVERY_SAVE, *holds, flags=["--spares", 1])

    agents = [start(index) for index in range(3)]
    agents[2].expect(r"Host 2 \(\S+\) waits: it is a spare")
    for agent in agents[:2]:
        agent.expect(r"\] held")
    kill(agents[1])
    agents[2].expect(r"\[rank 1\] held")
    agents[1] = start(1)
    agents[1].expect(r"Host 1 \(\S+\) waits: it is a spare")
    if not shared:
        hosts.await_tiebreaker(1)
    kill(agents[0])
    results = [
        re.search(r"\[rank (\d)\] ended at 30 with (\S+)", agent.finish()).groups() for agent in agents[1:]
    ]
    calm = launch.run("--dir", tmp_path / "calm", "-n", 2, SCRIPTS / "counter.py").finish()
    assert results == sorted(re.findall(r"\[rank (\d)\] ended at 30 with (\S+)", calm))


@pytest.mark.slow
def test_two_preempted_hosts_hand_over_their_packs_and_lose_no_step(hosts, tmp_path):
    arguments = [*until(tmp_path / "gate"), "--at", "each", "time.sleep(0.3)"]
    agents = hosts.start_all(*arguments, among=(0, 1, 2, 3), flags=["--min-hosts", 2, "--snapshots", "off"])
    await_size(agents, 4)
    for agent in agents[:2]:  # They are neighbours, so some packs are on no other disk.
        agent.signal(signal.SIGTERM)
    committed = re.search(r"Step (\d+) is committed", agents[0].finish(75))[1]
    agents[1].finish(75)
    for agent in agents[2:]:
        agent.expect(rf"Resumed from step {committed}\.")
    await_size(agents[2:], 2)
    (tmp_path / "gate").touch()
    assert all("was lost" not in agent.finish() for agent in agents[2:])


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--min-hosts", 1], "One host may not train alone here"),
        pytest.param(["--min-hosts", 2, "--replicas", 1], "with --replicas 1", marks=pytest.mark.slow),
    ],
)
def test_what_private_disks_cannot_promise_is_refused(hosts, flags, reason):
    for output in hosts.train(flags=flags, status=2):
        assert reason in output
        assert "Started" not in output


@pytest.mark.slow
def test_a_torchrun_range_starts_small_and_takes_newcomers_and_its_first_host_back(launch, tmp_path):
    line = ["--nnodes=2:4", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--dir", "run"]

    def start(*flags):
        return launch.run(
            *line, *flags, SCRIPTS / "counter.py", *until(tmp_path / "gate"), REKNIT_TOKEN=SECRET
        )

    other = ["--rdzv-conf", "is_host=0"]
    agents = [start(), start(*other)]
    await_size(agents, 2)
    agents.append(start(*other))
    await_size(agents, 3)
    kill(agents[0])
    await_size(agents[1:], 2)
    agents[0] = start()
    assert await_size(agents, 3) == [2, 0, 1]
    agents.append(start(*other))  # The first host does not lead now, and sends it on.
    await_size(agents, 4)
    (tmp_path / "gate").touch()
    for agent in agents:
        assert ".invalid" not in agent.finish()
    assert len(json.loads(launch.reknit("status", "run", "--json").finish())["training"]) == 4
