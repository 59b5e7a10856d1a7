"""What only real interfaces can show about finding each other."""

import re
import signal

import pytest

from support.hosts import EVERY_SAVE
from support.network import hosts_flag
from support.processes import SCRIPTS, wait_until

COUNTER = SCRIPTS / "counter.py"


def test_each_absent_host_is_named_with_its_reason(machines):
    hosts = "node0:7700,node1:7700,node5:7700,10.78.0.1:7700,nowhere.invalid:7700"
    output = machines[0].reknit("run", "--hosts", hosts, "--join-timeout", 6, COUNTER).finish(1)
    last = output.partition("Gave up after 6 s (--join-timeout) on:")[2]
    assert "(node1:7700): nothing listens on its port" in last
    assert re.search(r"\(node5:7700\): (there is no route|it does not answer)", last)
    assert "(10.78.0.1:7700): there is no route" in last
    assert "(nowhere.invalid:7700): its name" in last


def test_workers_get_the_interface_that_leads_to_their_peers(launch, machines):
    machines[1].call("ip", "link", "add", "docker0", "up", "type", "bridge")
    machines[1].call("ip", "address", "add", "172.17.0.1/16", "dev", "docker0")
    script = launch.script(
        "import os; print(os.environ['GLOO_SOCKET_IFNAME'], os.environ['NCCL_SOCKET_IFNAME'])"
    )
    for agent in [machine.reknit("run", hosts_flag(machines), script) for machine in machines]:
        assert "eth0 =eth0" in agent.finish()


@pytest.mark.slow
def test_a_host_that_wakes_up_after_its_replacement_harms_nothing(network, machines):
    flags = ["run", hosts_flag(machines), "--dir", network.disk / "run", COUNTER, "--steps", 200]
    gate = network.folder / "gate"
    flags += [*EVERY_SAVE, "--at", 50, f"while not os.path.exists('{gate}'): print('held'); time.sleep(1)"]
    agents = [machine.reknit(*flags) for machine in machines]
    for index in 2, 0:
        agents[index].expect(r"\] held")
        sleeper, machine = agents[index], machines[index]
        frozen = machine.processes()
        for process in frozen:
            process.suspend()
        machine.unplug()
        # Like a virtual machine that comes back with another address.
        machine.call("ip", "link", "set", "eth0", "address", f"02:00:00:00:01:0{index}")
        machine.call("ip", "address", "flush", "dev", "eth0")
        machine.call("ip", "address", "add", f"{network.ip_of(20 + index)}/24", "dev", "eth0")
        machines[index] = network.boot(index)
        agents[index] = machines[index].reknit(*flags)
        agents[0].expect("Resumed from step")
        machine.plug_in()
        for process in reversed(frozen):
            process.resume()
        sleeper.signal(signal.SIGCONT)  # nsenter stops with its child.
        assert "Another agent has taken the place of" in sleeper.finish(1)
        wait_until(lambda: all("python" not in each.name() for each in machine.processes()))  # noqa: B023
    gate.touch()
    for agent in agents:
        assert "ended at 200" in agent.finish()
    assert "Done after 2 restarts" in agents[1].output
