"""A healthy job on three hosts is left alone."""

import subprocess
import sys
import time

import pytest

from support.network import hosts_flag
from support.processes import SCRIPTS, wait_until


@pytest.mark.slow
def test_neither_a_blip_of_the_network_nor_busy_cores_restart_a_job(network, machines, tmp_path):
    go_on = ["--at", "each", "step % 20 or print('at', step), os.path.exists('enough') and run.stop()"]
    script = [SCRIPTS / "counter.py", "--steps", 10**6, "--pause", 0.02, "--save-every", "1s", *go_on]
    agents = [
        each.reknit("run", hosts_flag(machines), "--dir", network.disk / "run", *script) for each in machines
    ]
    agents[0].expect(r"\] at 20")
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(8)]
    try:
        for machine in machines[1], machines[0]:
            machine.unplug()
            time.sleep(3)  # How long it lasts is the fault.
            machine.plug_in()
            seen = agents[0].output.count("] at ")
            wait_until(lambda: agents[0].output.count("] at ") > seen + 8)  # noqa: B023
    finally:
        for each in busy:
            each.kill()
            each.wait()
    (tmp_path / "enough").touch()
    assert not [each for each in agents if "Restarting" in each.finish()]
