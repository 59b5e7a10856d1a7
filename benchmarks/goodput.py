"""The share of a job's time that goes to lasting steps, with a worker killed every minute on average.

Goodput is what the steps would have taken undisturbed and without saves, over what they took. A machine's
speed drifts by more than the losses, so the undisturbed time is that of the loop's body in the same job's
quiet steps, late in a save interval and long after a kill. All that a tool does between steps counts as lost.
torchft does its work inside the body, so its constant cost is not counted, which favours it.
reknit runs on its defaults. The peer saves at the interval that Young's formula gives for its saves' cost.
"""

import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import accumulate, dropwhile, islice
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.common import scratch, verdict
from benchmarks.launchers import ENVIRONMENT, LAUNCHERS

MEAN_TIME_BETWEEN_KILLS = 60
KILLS = int(os.environ.get("BENCH_KILLS", 6))
TRIAL_SAVES, TRIAL_INTERVAL = 25, 16
SETTLING = 15  # Seconds after a start, in which standbys may still be importing.
# It listens on every address, so it gets a network of its own.
TORCHFT = [
    "unshare",
    "-Urn",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
    sys.executable,
    "-m",
    "benchmarks.torchft_launcher",
]


class Step(NamedTuple):
    number: int
    pid: int
    began: float
    ended: float
    age: float
    """Of its process, since the first step."""


@contextmanager
def steps_of(tool, interval, kind="DDP"):
    def read(lines):
        began = {}
        for line in lines:
            if found := re.search(r"step (\d+) pid (\d+) from (\S+) to (\S+)", line):
                number, pid, ended = int(found[1]), int(found[2]), float(found[4])
                yield Step(number, pid, float(found[3]), ended, ended - began.setdefault(pid, ended))

    with scratch() as folder:
        script = [Path(__file__).with_name("goodput_job.py"), tool, folder, str(interval), kind]
        size = ["-n", "1"] if kind == "one rank" else []
        command = TORCHFT if tool == "torchft" else [sys.executable, "-m", *LAUNCHERS[tool], *size]
        job = subprocess.Popen(
            [*command, *script],
            env=ENVIRONMENT | {"TMPDIR": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        try:
            yield dropwhile(lambda step: step.age < SETTLING, read(job.stdout))
        finally:
            job.terminate()
            job.communicate()


def seconds_per_step(steps, interval):
    """Of a quiet step, and of a lasting one with all that was lost."""
    quiet = mean(
        step.ended - step.began
        for step in steps
        if step.age >= SETTLING and step.number % interval >= interval / 2
    )
    return quiet, (steps[-1].ended - steps[0].ended) / (steps[-1].number - steps[0].number)


def best_interval(tool):
    with steps_of(tool, TRIAL_INTERVAL) as steps:
        quiet, actual = seconds_per_step([*islice(steps, TRIAL_SAVES * TRIAL_INTERVAL + 1)], TRIAL_INTERVAL)
    cost = TRIAL_INTERVAL * (actual - quiet)
    # Any shorter, and a save's background work could reach the steps that count as quiet.
    interval = max(TRIAL_INTERVAL, round(math.sqrt(2 * max(0, cost) * MEAN_TIME_BETWEEN_KILLS) / quiet))
    print(f"{tool}: a step takes {quiet:.3f} s and a save {cost:.3f} s, so it saves every {interval} steps")
    return interval


def kills(interval):
    """When each comes, in mean gaps since the start, and where in the save interval.

    The gaps are those of random arrivals. Both take evenly spaced quantiles, so that luck decides little.
    """
    quantiles = [(each + 0.5) / KILLS for each in range(KILLS)]
    gaps, phases = [-math.log(each) for each in quantiles], [int(each * interval) for each in quantiles]
    random.Random(0).shuffle(phases)
    # The longest gap comes first, and half of it is left for the end.
    return zip(((end - gaps[0] / 2) / mean(gaps) for end in accumulate(gaps)), phases, strict=True)


def lost_share(tool, interval, kind="DDP"):
    with steps_of(tool, interval, kind) as steps:
        seen = [next(steps)]

        def run_until(share, phase=None):
            due = seen[0].ended + share * MEAN_TIME_BETWEEN_KILLS
            while time.monotonic() < due or phase not in (None, seen[-1].number % interval):
                seen.append(next(steps))

        for share, phase in kills(interval):
            run_until(share, phase)
            time.sleep((1 - phase / interval) * (seen[-1].ended - seen[-1].began))  # Anywhere in a step.
            os.kill(victim := seen[-1].pid, signal.SIGKILL)
            while seen[-1].pid == victim:
                seen.append(next(steps))
        run_until(KILLS)
    quiet, actual = seconds_per_step(seen, interval)
    print(f"{tool}, {kind}: goodput {quiet / actual:.1%}, with quiet steps of {quiet:.3f} s", flush=True)
    return 1 - quiet / actual


parts = sys.argv[1:] or ["DDP", "FSDP2", "one rank", "torchrun", "torchft"]
lost = {kind: lost_share("reknit", TRIAL_INTERVAL, kind) for kind in parts if not kind.startswith("torch")}
for kind, share in lost.items():
    verdict(f"reknit's goodput with {kind}, %", 100 * (1 - share), at_least=98 if kind == "DDP" else 95)
if "torchrun" in parts:
    theirs = lost_share("torchrun", best_interval("torchrun"))
    verdict("lost time, reknit / torchrun with DCP", lost["DDP"] / theirs, at_most=0.5)
if "torchft" in parts and find_spec("torchft"):
    verdict("lost time, reknit / torchft", lost["DDP"] / lost_share("torchft", TRIAL_INTERVAL), at_most=1)
elif "torchft" in parts:
    print("torchft is left out, since it is not installed.")
