"""`reknit status`, `reknit report` and a save on a run of 30 days, with a generated log and checkpoints."""

import functools
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import msgspec
import numpy as np

import reknit
from benchmarks.common import ROUNDS, scratch, verdict
from reknit.events import types
from reknit.events.rollups import roll_up
from reknit.events.tensorboard import encode_metrics
from reknit.storage import LocalStore

DAYS = float(os.environ.get("BENCH_DAYS", 30))
KEPT = int(DAYS * 100)
REQUESTS = "put", "create", "read", "list", "delete"
HOSTS = [f"10.0.0.{number}:7700" for number in range(16)]
STACKS = 'Thread 0x7f (most recent call first):\n  File "train.py", line 80 in step\n' * 300
PEAK_MEMORY = """
import atexit, re, sys
from reknit.cli import main
@atexit.register
def tell():
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
main()
"""


def job(start, step, seconds, chance):
    """Yield one job's events: a step a second, a save a minute, and a failure about every hour."""
    yield types.JobStarted(["train.py"], 128, HOSTS[0], len(HOSTS), names=HOSTS, time=start)
    now, restarts = start, 0
    while now < start + seconds:
        yield types.Launched(restarts, True, time=now + 1)
        yield types.Entered("run", time=now + 2)
        yield types.Resumed(step, 1.0, steps_lost=0 if restarts else None, time=now + 3)
        yield types.Stepping(step + 1, time=(now := now + 4))
        for tick in range(1, min(chance.randint(100, 1340), int(start + seconds - now) // 5 + 2)):
            now, step = now + 5, step + 5
            spent = {"training": tick * 4.9 + chance.random() / 100, "saving": tick * 0.1, "restoring": 1.0}
            metrics = {name: repr(chance.random()) for name in ("loss", "accuracy", "rate", "norm")}
            shares = chance.random() / 10, chance.random() / 10
            yield types.Pace(step, None, 1.0, spent, metrics, *shares, (3, shares[1]), time=now, rank=0)
            if tick % 12 == 0:
                yield types.Committed(step, 10**9, 2.0, 0.1, time=now, rank=0)
        index, restarts = chance.randrange(len(HOSTS)), restarts + 1
        yield types.Failed(
            HOSTS[index], step, "killed", host_index=index, detail=STACKS, time=now, rank=index
        )
    yield types.JobEnded("preempted", time=now)


def write_log(folder, start):
    """Write the segments that ten jobs in a row leave, as the previous release would too."""
    (folder / "events").mkdir(parents=True)
    chance, seconds, encoder = random.Random(0), DAYS * 8640, msgspec.json.Encoder()
    for number in range(10):
        events = list(job(begun := start + number * (seconds + 60), int(number * seconds), seconds, chance))
        first = 0
        while left := len(events) - first:
            last = first + next(size for size in (256, 16, 1) if size <= left)
            name = f"events/{int(begun * 1e6)}-0badf00d-{first + 1:06}-{last:06}.jsonl"
            (folder / name).write_bytes(encoder.encode_lines(events[first:last]))
            first = last


def write_metrics(folder, start):
    """Write a file every two minutes, with a point every ten steps."""
    (folder / "tensorboard").mkdir()
    for first in range(0, int(DAYS * 86400), 120):
        steps = range(first, first + 120, 10)
        points = [(step, start + step, {"loss": repr(1 / (1 + step)), "rate": "0.1"}) for step in steps]
        key, data = encode_metrics([types.Measured(points, time=start + first)])
        (folder / key).write_bytes(data)


def write_checkpoints(folder):
    with mock.patch("os.fsync"), reknit.Checkpoints(folder, keep=None) as checkpoints:
        for step in range(int(DAYS * 70)):
            checkpoints.save(step, {"weight": np.full(4, step)})


def saves_after(folder, kept):
    """Return the most requests that a save makes with that many checkpoints kept, and its median seconds."""
    requests, seconds = [], []
    with reknit.Checkpoints(folder, keep=None) as checkpoints, ExitStack() as patches:
        save = functools.partial(save_and_wait, checkpoints)
        with mock.patch("os.fsync"):
            for step in range(kept):
                save(step)
        spies = [
            patches.enter_context(
                mock.patch.object(LocalStore, name, autospec=True, side_effect=getattr(LocalStore, name))
            )
            for name in REQUESTS
        ]
        for step in range(kept, kept + 5 * ROUNDS):
            before, started = sum(each.call_count for each in spies), time.perf_counter()
            save(step)
            seconds.append(time.perf_counter() - started)
            requests.append(sum(each.call_count for each in spies) - before)
    return max(requests), np.median(seconds)


def save_and_wait(checkpoints, step):
    checkpoints.save(step, {"weight": np.full(4, step)})
    checkpoints.wait()


def compare_saves(root):
    (few, fast), (many, slow) = (saves_after(root / f"kept-{kept}", kept) for kept in (10, KEPT))
    for kept, requests, seconds in (10, few, fast), (KEPT, many, slow):
        print(f"a save with keep=None and {kept:,} checkpoints: {requests} requests, {seconds * 1000:.1f} ms")
    verdict(f"requests of a save with {KEPT:,} checkpoints / with 10", many / few, at_most=1)
    verdict(f"time of a save with {KEPT:,} checkpoints / with 10", slow / fast, at_most=1.25)


def measure(*arguments):
    """Return a command's output, its seconds and its peak memory in MB."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", PEAK_MEMORY, *arguments], capture_output=True, check=True)
    return done.stdout, time.perf_counter() - started, int(done.stderr.split()[-1]) * 1024 / 1e6


@contextmanager
def timed(name):
    started = time.perf_counter()
    yield
    print(f"{name:70} {time.perf_counter() - started:8.2f}")


def main(folder):
    start = time.time() - DAYS * 86400 - 3600
    with timed("generating the run, s"):
        write_log(folder, start)
        write_metrics(folder, start)
        write_checkpoints(folder)
    for name in "events", "tensorboard", "manifests":
        sizes = LocalStore(folder).list(name)
        print(f"{name}: {len(sizes):,} objects, {sum(sizes.values()) / 1e6:.0f} MB")

    from_everything, seconds, peak = measure("status", folder, "--json")
    print(f"{'status without a rollup, as after the previous release, s':70} {seconds:8.2f}")
    verdict("status without a rollup, MB", peak, at_most=150)
    with timed("rolling up, which a job does in parts as it runs, s"):
        while roll_up(LocalStore(folder)):
            pass
    outputs, times, peaks = zip(*(measure("status", folder, "--json") for _ in range(ROUNDS)), strict=True)
    assert set(outputs) == {from_everything}, "The rollup has changed the status."
    verdict("status, s", np.median(times), at_most=1)
    verdict("status, MB", max(peaks), at_most=150)
    print(f"{'reknit --version, which only starts, s':70} {measure('--version')[1]:8.2f}")
    _, seconds, peak = measure("report", folder, "-o", folder / "report.html")
    print(f"{'report, s':70} {seconds:8.2f}")
    verdict("report, MB", peak, at_most=150)


if __name__ == "__main__":
    with scratch() as root:
        main(root / "run")
        compare_saves(root)
