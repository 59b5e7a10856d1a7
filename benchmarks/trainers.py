"""What `attach` costs a step, and what a kill a minute costs beside the trainer's own checkpoints.

`python -m benchmarks.trainers [lightning] [transformers]`. A machine's speed drifts, so each figure is
reckoned from one job's own steps. A step's work runs from its forward pass to the end of its update.

- Added to a step: the mean time between the work of two steps, less that of a job which saves nothing.
- Lost in a minute: the time from a kill until the job is as far again, and that added time for a minute.

reknit runs on its defaults. The peer runs under torchrun, and saves at the interval that Young's formula
gives for its saves' cost. Its kills come at evenly spaced places in that interval.
"""

import itertools
import math
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.common import scratch, verdict
from benchmarks.launchers import ENVIRONMENT, LAUNCHERS

MEAN_TIME_BETWEEN_KILLS = 60
KILLS = int(os.environ.get("BENCH_KILLS", 2))
SECONDS = float(os.environ.get("BENCH_SECONDS", 10))
"""For which a job's undisturbed steps are timed."""
SETTLING = float(os.environ.get("BENCH_SETTLING", 15))  # Standbys may still be importing.
TRIAL_INTERVAL, TRIAL_SAVES = 8, 5


class Step(NamedTuple):
    number: int
    pid: int
    began: float
    ended: float


@contextmanager
def steps_of(library, tool, interval=1, on_save=lambda seconds: None):
    def read(lines):
        for line in lines:
            if found := re.search(r"saved in (\S+) s", line):
                on_save(float(found[1]))
            if found := re.search(r"step (\d+) pid (\d+) from (\S+) to (\S+)", line):
                yield Step(int(found[1]), int(found[2]), float(found[3]), float(found[4]))
        raise RuntimeError(f"The {library} job under {tool} has ended:\n{log.read_text()[-3000:]}")

    with scratch() as folder, (log := folder / "errors").open("w") as errors:
        script = [Path(__file__).with_name("trainers_job.py"), library, tool, folder / "job", str(interval)]
        job = subprocess.Popen(
            [sys.executable, "-m", *LAUNCHERS["reknit" if tool == "reknit" else "torchrun"], *script],
            env=ENVIRONMENT | {"TMPDIR": str(folder)},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        try:
            yield read(job.stdout)
        finally:
            job.terminate()
            try:
                job.communicate(timeout=5)
            except subprocess.TimeoutExpired:  # Lightning's own handler can hang. torchrun passes this on.
                job.send_signal(signal.SIGINT)
                job.communicate()


def run_for(steps, seconds, at_least=3):
    seen = [next(steps)]
    while seen[-1].ended < seen[0].ended + seconds or len(seen) < at_least:
        seen.append(next(steps))
    return seen


def gaps(seen):
    return [later.began - earlier.ended for earlier, later in itertools.pairwise(seen)]


def lost_by_kill(steps, last, step_time, share):
    """Kill a worker that far into the next step, and return the seconds by which that step ends later."""
    time.sleep(share * step_time)
    os.kill(last.pid, signal.SIGKILL)
    reached = next(each for each in steps if each.pid != last.pid and each.number > last.number)
    return reached.ended - last.ended - (reached.number - last.number) * step_time


def compare(library):
    shares = [(each + 0.5) / KILLS for each in range(KILLS)]
    with steps_of(library, "bare") as steps:
        seen = run_for(steps, SECONDS / 2)[1:]
    gap, step_time = mean(gaps(seen)), (seen[-1].ended - seen[0].ended) / (len(seen) - 1)

    saves = []
    with steps_of(library, "torchrun", TRIAL_INTERVAL, saves.append) as steps:
        run_for(steps, 0, TRIAL_SAVES * TRIAL_INTERVAL + 2)
    assert len(saves) == TRIAL_SAVES, f"{library} saved {len(saves)} times"
    cost = median(saves)
    interval = max(2, round(math.sqrt(2 * cost * MEAN_TIME_BETWEEN_KILLS) / step_time))
    print(f"{library}: a step takes {step_time:.3f} s, and its own save {cost:.3f} s every {interval} steps")

    with steps_of(library, "torchrun", interval) as steps:
        theirs = []
        for share in shares:
            place = int(share * interval)
            last = next(each for each in steps if each.number >= interval and each.number % interval == place)
            theirs.append(lost_by_kill(steps, last, step_time, share))
    their_loss = mean(theirs) + MEAN_TIME_BETWEEN_KILLS * cost / (interval * step_time)

    with steps_of(library, "reknit") as steps:
        run_for(steps, SETTLING)
        added = (mean(gaps(run_for(steps, SECONDS))) - gap) / step_time
        ours = [lost_by_kill(steps, run_for(steps, SECONDS / 5)[-1], step_time, share) for share in shares]
    our_loss = mean(ours) + MEAN_TIME_BETWEEN_KILLS * max(0, added)

    print(f"{library}: a kill costs {mean(ours):.2f} s with reknit, and {mean(theirs):.2f} s without")
    print(f"{library}: a minute loses {our_loss:.2f} s with reknit, and {their_loss:.2f} s without")
    verdict(f"{library}: lost time, reknit / its own checkpoints", our_loss / their_loss, at_most=0.2)
    verdict(f"{library}: added to a step, %", 100 * added, at_most=1.5)


for name in sys.argv[1:] or ["lightning", "transformers"]:
    compare(name)
