"""Hosts that were told only the first one's address find each other, and can be replaced."""

import re
import signal
from contextlib import closing

from reknit.agent.transport.meeting import meet
from reknit.agent.transport.node_ranks import NodeRankRequest, NodeTable, WaitList
from reknit.cluster.nodes import MeetingPoint, NodeList, is_placeholder, parse_hosts
from reknit.net import addresses
from reknit.net.channel import Endpoint, dial
from reknit.net.deadline import LAST_CALL
from reknit.threads import in_background

from support.hosts import EVERY_SAVE, SECRET
from support.processes import SCRIPTS, free_port, wait_until

COUNTER = SCRIPTS / "counter.py"
HOSTS = parse_hosts("a:1,b:1,c:1", "")
POINT = MeetingPoint(HOSTS[0], 3)


def request(host, rank=None, process=None, **terms):
    return NodeRankRequest(process or host, host, 1, rank, POINT.terms | terms)


def held_until(gate):
    wait = f"while not os.path.exists('{gate}'): print('held'); time.sleep(0.2)"
    return [COUNTER, *EVERY_SAVE, "--at", 12, wait]


def test_hosts_are_ordered_by_rank_and_then_by_address():
    for participants, order in [([("c",), ("b",)], "abc"), ([("b",), ("c", 1)], "acb")]:
        wait_list = WaitList(POINT)
        for participant in participants:
            assert wait_list.hosts(0) is None
            wait_list.admit(request(*participant), 0)
        assert "".join(each.host for each in wait_list.hosts(0)) == order


def test_a_host_that_does_not_fit_is_told_why_and_a_silent_one_is_forgotten():
    wait_list = WaitList(POINT)
    assert "--node-rank 2" in wait_list.admit(request("b", 1), 0).reason
    assert "b has --node-rank 1 too" in wait_list.admit(request("c", 1), 0).reason
    assert "--local-addr" in wait_list.admit(request("b", 2, "other"), 0).reason
    assert "is none there and 7 here" in wait_list.admit(request("c", 2, **{"--rdzv-id": "7"}), 0).reason
    wait_list.admit(request("c", 2), 60)
    assert list(wait_list.absent(60)) == ["the host with --node-rank 1"]


def test_only_the_place_of_a_lost_host_is_vacant():
    table = NodeTable(NodeList(HOSTS, meeting=POINT), 0)
    assert list(table.vacancies(request("d"), 1)) == []
    table.connect(1), table.connect(2), table.disconnect(2)
    assert list(table.vacancies(request("d"), 1)) == [2]
    assert list(table.vacancies(request("d", 1), 1)) == []
    table.give(2, request("d"), 1)
    table.learn(HOSTS[2])  # The lost host wakes up.
    assert table.own_place(request("d")) == 2
    assert list(table.vacancies(request("e"), 2)) == []


def test_a_new_first_host_starts_no_second_job_with_a_spare():
    running = parse_hosts(f"127.0.0.1:{free_port()},127.0.0.1:{free_port()}", "")
    point = MeetingPoint(running[0], 2)
    nodes = in_background(lambda: meet(point, SECRET, 60, print))
    wait_until(lambda: not addresses.absent([point.first]))
    with closing(dial(Endpoint("127.0.0.1", point.first.port, SECRET), 60)) as channel:
        channel.send_message(NodeRankRequest("spare", "127.0.0.1", free_port(), None, point.terms, running))
        assert nodes.result(60).hosts == running


def test_the_deadline_says_who_is_missing(launch):
    line = ["--nnodes", 3, "--master_port", free_port(), "--rdzv_conf", "timeout=6"]
    first, second, stranger = (
        launch.run(*line, "--node_rank", rank, COUNTER, REKNIT_TOKEN=secret)
        for rank, secret in enumerate([SECRET, SECRET, "another"])
    )
    assert re.search(r"Gave up after 6 s .*\n.*--node-rank 2: not heard from", first.finish(1))
    assert re.search(r"it waits for:\n +the host with --node-rank 2", second.finish(1))
    assert "wrong secret" in stranger.finish(1)


def test_ranked_hosts_rejoin_with_the_same_command(launch, tmp_path):
    line = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--dir", "run"]

    def start(rank):
        return launch.run(*line, f"--node_rank={rank}", *held_until(tmp_path / "gate"), REKNIT_TOKEN=SECRET)

    agents = [start(0), start(1)]
    for rank in 1, 0:
        for agent in agents:
            agent.expect(r"\] held")
        agents[rank].signal(signal.SIGKILL)
        agents[rank].finish(-signal.SIGKILL)
        agents[rank] = start(rank)
        for agent in agents:
            agent.expect("Resumed from step")
    (tmp_path / "gate").touch()
    for rank, agent in enumerate(agents):
        assert re.search(rf"{rank}\] ended at 30(?s:.*)Done after 2 restarts", agent.finish())


def test_a_spare_at_another_address_and_a_new_first_host_rejoin(network, machines):
    line = [
        "run",
        "--nnodes=3",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=node0",
        "--dir",
        network.disk / "run",
    ]
    line += held_until(gate := network.folder / "gate")
    agents = [machine.reknit(*line) for machine in machines]
    for agent in agents:
        agent.expect(r"\] held")
    agents[1] = network.boot(5).reknit(*line)
    agents[1].expect("can only replace a lost one")
    machines[1].power_off()
    agents[1].expect(rf"takes the place of host 1 \({network.ip_of(1)}:29400\)")
    for agent in agents:
        agent.expect(r"Resumed from step(?s:.*)\] held")
    agents[0] = network.replace(machines[0]).reknit(*line)
    agents[0].expect("Resumed from step")
    gate.touch()
    for rank, agent in enumerate(agents):
        assert re.search(rf"{rank}\] ended at 30(?s:.*)Done after 2 restarts", agent.finish())


def test_the_command_line_may_have_the_last_call_last_longer():
    wait_list = WaitList(MeetingPoint(HOSTS[0], 3, last_call=30), least=2)
    for now in range(0, 40, 4):
        wait_list.admit(request("b"), now)
        assert bool(wait_list.hosts(now)) == (now >= 30)


def test_a_range_of_hosts_starts_with_open_places_after_a_short_while():
    wait_list = WaitList(POINT, least=2)
    for now in 0, 4, 8, 12:
        wait_list.admit(request("b"), now)
        assert bool(hosts := wait_list.hosts(now)) == (now >= LAST_CALL)
    assert list(map(is_placeholder, hosts)) == [False, False, True]
    assert list(NodeTable(NodeList(hosts, meeting=POINT), 0).vacancies(request("d"), 0)) == [2]
