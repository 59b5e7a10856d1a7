"""What a kill costs in steps, what snapshots add to a step, and how soon a large state is back."""

import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import numpy as np

from benchmarks.common import scratch, verdict
from benchmarks.launchers import ENVIRONMENT

KILLS = int(os.environ.get("BENCH_KILLS", 100))
STEP_SECONDS = float(os.environ.get("BENCH_STEP", 0.6))
REKNIT = [sys.executable, "-m", "reknit"]


class Step(NamedTuple):
    number: int
    rank: int
    pid: int
    ended: float
    between: float


class Job:
    def __init__(self, process, folder):
        self.folder, self.results = folder, []
        self.steps = self._read(process.stdout)

    def _read(self, lines):
        for line in lines:
            if found := re.search(r"step (\d+) rank (\d) pid (\d+) at (\S+) after (\S+)", line):
                yield Step(*map(int, found.groups()[:3]), *map(float, found.groups()[3:]))
            self.results += re.findall(r"rank (\d) ended at (\d+) with (\w+)", line)

    def kill_after(self, seconds, rank):
        """Kill a rank after so much training, and return the seconds until its next step has ended."""
        own = (step for step in self.steps if step.rank == rank)
        victim = next(own)
        time.sleep(seconds)
        killed = time.monotonic()
        os.kill(victim.pid, signal.SIGKILL)
        return next(step for step in own if step.pid != victim.pid).ended - killed

    def finish(self):
        for _ in self.steps:
            pass
        return sorted(self.results)

    def failures(self):
        return json.loads(subprocess.check_output([*REKNIT, "status", self.folder / "run", "--json"]))[
            "failures"
        ]


@contextmanager
def running(kind, ranks, seconds, **variables):
    with scratch() as folder:
        script = ["-m", "benchmarks.snapshots_job", kind, str(seconds), folder]
        command = [*REKNIT, "run", "--dir", folder / "run", "-n", str(ranks), *script]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(command, env=ENVIRONMENT | variables, **options) as process:
            try:
                yield Job(process, folder)
            finally:
                process.kill()


def steps_redone():
    chance = random.Random(0)
    with running("small", 3, STEP_SECONDS) as job:
        for _ in range(KILLS):
            job.kill_after(STEP_SECONDS * chance.uniform(2, 5), chance.randrange(3))
        (job.folder / "enough").touch()
        results, lost = job.finish(), [each["steps_lost"] for each in job.failures()]
    with running("small", 3, 0, STEPS=results[0][1]) as calm:
        assert calm.finish() == results, "the weights differ"
    print(f"{len(lost)} kills cost {sum(lost)} steps of {STEP_SECONDS} s, and the weights are identical")
    verdict("kills that cost no step, %", 100 * lost.count(0) / len(lost), at_least=95)


def overhead():
    with running("small", 2, 0.1) as job:
        steps = [step for step in islice(job.steps, 200, 800) if step.rank == 0]
    share = sum(step.between for step in steps[1:]) / (steps[-1].ended - steps[0].ended)
    verdict(
        "what snapshots and the rest of Run add to a step of 100 ms, %",
        100 * share / (1 - share),
        at_most=1.5,
    )


def large_state():
    source, target, copies = np.ones(1_490_000_000, np.uint8), np.ones(1_490_000_000, np.uint8), []
    for _ in range(5):
        began = time.perf_counter()
        target[:] = source
        copies.append(time.perf_counter() - began)
    del source, target
    with running("large", 1, 0.02) as job:
        seconds = [job.kill_after(8, 0) for _ in range(4)][1:]
    copy, back = statistics.median(copies), statistics.median(seconds)
    print(f"copying 1.5 GB takes {copy:.2f} s, and from a kill to the next step {back:.2f} s")
    verdict("kill to next step with 1.5 GB, s", back, at_most=round(2 * copy + 0.5, 2))


for part in sys.argv[1:] or ("steps_redone", "overhead", "large_state"):
    globals()[part]()
