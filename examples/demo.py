"""Trains twice, killing a worker the second time, and compares the weights.

python examples/demo.py [torch|keras]

These steps take a few hundredths of a second, so reknit would by default take a snapshot after only some
of them. The demo asks for one after each, as steps of half a second would get.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILL_AT_STEP = 160


def train(script, directory, *, kill):
    command = [sys.executable, "-m", "reknit", "run", "--dir", directory, "-n", "2"]
    command += ["--snapshots", "every-step", script]
    # On the CPU, since GPU kernels need not give the same bits twice.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    victim = weights = None
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        for line in job.stdout:
            print(line, end="", flush=True)
            if found := re.search(r"rank 1 is pid (\d+)", line):
                victim = int(found[1])
            if found := re.search(r"weights (\w+)", line):
                weights = found[1]
            if kill and f"step {KILL_AT_STEP} " in line:
                time.sleep(0.02)  # Into the next step.
                print(f"\n$ kill -9 {victim}\n", flush=True)
                os.kill(victim, signal.SIGKILL)
                kill = False
    if job.returncode:
        sys.exit(f"The job ended with status {job.returncode}.")
    return weights


script = Path(__file__).with_name(f"{sys.argv[1] if sys.argv[1:] else 'torch'}_lm.py")
with tempfile.TemporaryDirectory() as scratch:
    print("== A run that is left alone\n", flush=True)
    calm = train(script, f"{scratch}/calm", kill=False)
    print("\n== The same run, with a worker killed\n", flush=True)
    killed = train(script, f"{scratch}/killed", kill=True)
print(f"\nleft alone  {calm}\nkilled      {killed}")
if calm != killed:
    sys.exit("The weights differ.")
print("The weights are identical.")
