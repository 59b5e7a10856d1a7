"""Three hosts under one seeded trace of spot losses and returns, beside torchrun's elastic mode with DCP.

The hosts are agents on loopback that share a directory. A loss kills all processes of one without notice, so
its connections close at once. The first host stays, since torchrun's rendezvous would go with it.

Goodput is the steps that lasted, over those that the live hosts could have done at the speed of that job's
median step at each size. A host is live from the moment its command is started again.
"""

import os
import random
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.common import Timings, scratch, verdict
from benchmarks.launchers import ENVIRONMENT

HOSTS = 3
SECONDS = float(os.environ.get("BENCH_SECONDS", 110))
LOSSES = int(os.environ.get("BENCH_KILLS", 2))
SETTLING = 8  # Seconds after a start, in which standbys may still be importing.
PATIENCE = 120
# torchrun's defaults are 30 s for latecomers and 15 s for a silent host. With 1 s and 2 s, it failed to grow
# on a busy machine.
PEER_WAITS = os.environ.get(
    "BENCH_PEER_WAITS", "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=5"
)


class Step(NamedTuple):
    number: int
    pid: int
    size: int
    began: float
    ended: float


class Cluster:
    def __init__(self, tool, folder):
        self.steps = [[] for _ in range(HOSTS)]
        self.remarks = []
        """When reknit said something on the first host."""
        self._tool, self._folder, self._agents = tool, folder, {}
        self._last_lines = deque(maxlen=60)
        self._secret = secrets.token_hex(32)
        with ExitStack() as held:
            listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(HOSTS)]
            self._addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in listeners]

    def start(self, host):
        launcher = [
            *("reknit", "run", "--hosts", ",".join(self._addresses), f"--host-index={host}"),
            *("--min-hosts=2", f"--dir={self._folder}"),
        ]
        if self._tool == "torchrun":
            launcher = [
                *("torch.distributed.run", f"--nnodes=2:{HOSTS}", "--monitor-interval=0.01"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint={self._addresses[0]}", "--local-addr=127.0.0.1"),
                f"--rdzv-conf=is_host={int(host == 0)},{PEER_WAITS}",
            ]
        script = [Path(__file__).with_name("elastic_job.py"), self._tool, self._folder]
        variables = {"TMPDIR": str(self._folder), "REKNIT_TOKEN": self._secret, "OMP_NUM_THREADS": "1"}
        self._agents[host] = agent = subprocess.Popen(
            [sys.executable, "-m", *launcher, "--max-restarts=99", *script],
            env=ENVIRONMENT | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        threading.Thread(target=self._read, args=(host, agent.stdout), daemon=True).start()

    def kill(self, host):
        agent = self._agents.pop(host)
        with suppress(psutil.NoSuchProcess):
            for each in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        agent.wait()

    def close(self):
        for host in list(self._agents):
            self.kill(host)

    def restart_after(self, moment, size):
        """Return the first host's last step before the next restart on `size` hosts, and its first after."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            for before, after in pairwise(list(self.steps[0])):
                if after.ended > moment and after.pid != before.pid and after.size == size:
                    return before, after
            time.sleep(0.05)
        sys.exit(f"{''.join(self._last_lines)}{self._tool} took no step on {size} hosts in {PATIENCE} s.")

    def settle(self):
        deadline = time.monotonic() + PATIENCE
        while not (self.steps[0] and self.steps[0][-1].size == HOSTS):
            assert time.monotonic() < deadline, f"{self._tool} has not started"
            time.sleep(0.05)
        time.sleep(SETTLING)

    def _read(self, host, lines):
        with lines:
            for line in lines:
                if found := re.search(r"step (\d+) pid (\d+) of (\d+) from (\S+) to (\S+)", line):
                    numbers = found.groups()
                    self.steps[host].append(Step(*map(int, numbers[:3]), *map(float, numbers[3:])))
                    continue
                self._last_lines.append(f"host {host} | {line}")
                if host == 0 and line.startswith("reknit: "):
                    self.remarks.append(time.monotonic())


def trace():
    """Yield which host goes, when, and when it returns, in seconds from the start."""
    generator, period = random.Random(0), SECONDS / LOSSES
    for number in range(LOSSES):
        lost = (number + generator.uniform(0.02, 0.12)) * period
        yield 1 + number % (HOSTS - 1), lost, lost + generator.uniform(0.3, 0.45) * period


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))
    return time.monotonic()


def goodput(tool, cluster, timings):
    """Play the trace. A tool that is late holds the next event up, and its trace is that much longer."""
    started, first, short_for = time.monotonic(), cluster.steps[0][-1], 0
    for host, loss, comeback in trace():
        killed = sleep_until(started + loss)
        cluster.kill(host)
        _, step = cluster.restart_after(killed, HOSTS - 1)
        assert step.number > 0, "the state was not restored"
        timings[f"kill to the next step, {tool}"].append(step.ended - killed)
        if tool == "reknit":
            noticed = next(each for each in cluster.remarks if each > killed)
            timings["noticing to the next step, reknit"].append(step.ended - noticed)
        returned = sleep_until(started + comeback)
        cluster.start(host)
        before, after = cluster.restart_after(returned, HOSTS)
        timings[f"pause for growing, {tool}"].append(after.ended - before.ended)
        timings[f"return to the first step on all, {tool}"].append(after.ended - returned)
        short_for += returned - killed
    sleep_until(started + SECONDS)
    steps = list(cluster.steps[0])
    short, full = (median(s.ended - s.began for s in steps if s.size == size) for size in (HOSTS - 1, HOSTS))
    possible = short_for / short + (steps[-1].ended - first.ended - short_for) / full
    share = (steps[-1].number - first.number) / possible
    print(
        f"{tool}: goodput {share:.1%}, with steps of {full:.3f} s on {HOSTS} hosts and {short:.3f} s on fewer"
    )
    return share


def time_warm_restarts(cluster, timings):
    for _ in range(LOSSES):
        taken = len(cluster.steps[1])
        while len(cluster.steps[1]) < taken + 10:  # The kill follows a step's end, as growing does.
            time.sleep(0.002)
        killed = time.monotonic()
        os.kill(cluster.steps[1][-1].pid, signal.SIGKILL)
        before, after = cluster.restart_after(killed, HOSTS)
        timings["pause for a warm restart, reknit"].append(after.ended - before.ended)


timings, shares = Timings(), {}
try:
    for tool in "reknit", "torchrun":
        with scratch() as folder, closing(Cluster(tool, folder)) as cluster:
            for host in range(HOSTS):
                cluster.start(host)
            cluster.settle()
            shares[tool] = goodput(tool, cluster, timings)
            if tool == "reknit":
                time_warm_restarts(cluster, timings)
finally:
    timings.show()
timings.compare("kill to the next step, reknit", "kill to the next step, torchrun", 5)
verdict("from noticing to the next step, s", timings.median("noticing to the next step, reknit"), at_most=1)
timings.compare("pause for growing, reknit", "pause for a warm restart, reknit", 1)
verdict("reknit's goodput, %", 100 * shares["reknit"], at_least=95)
