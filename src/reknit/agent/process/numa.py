"""Asks PyTorch which cores `--numa-binding` gives to the worker of each GPU."""

import json
import os
import subprocess
import sys
from functools import cache

from reknit.config.job import Job
from reknit.errors import ConfigError

_ANSWER_WITHIN = 600.0
# It runs in a process of its own, since it starts CUDA.
_QUERY = """
import json, sys
from torch.numa import binding
options = binding.NumaOptions(binding.AffinityMode(sys.argv[1]))
find = binding._get_logical_cpus_to_bind_to
print(json.dumps([sorted(find(gpu_index=gpu, numa_options=options)) for gpu in range(int(sys.argv[2]))]))
"""


def bound_cores(job: Job) -> list[list[int]]:
    """Return the cores of each local rank, or an empty list if the job does not ask for a binding."""
    mode = job.torchrun.numa_binding
    return _ask(mode, job.workers_per_host, tuple(job.env.items())) if mode else []


@cache
def _ask(mode: str, workers: int, variables: tuple[tuple[str, str], ...]) -> list[list[int]]:
    command, environment = (
        [sys.executable, "-P", "-c", _QUERY, mode, str(workers)],
        os.environ | dict(variables),
    )
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_ANSWER_WITHIN
        )
    except subprocess.TimeoutExpired:
        cause = "It gave no answer"
    else:
        if not done.returncode and all(cores := json.loads(done.stdout.splitlines()[-1])):
            return list(cores)
        cause = done.stderr.strip().rpartition("\n")[2] if done.returncode else "This process may use none"
    raise ConfigError(
        f"--numa-binding is {mode}, but PyTorch cannot find the cores near each worker's GPU. "
        f"{cause.rstrip('.')}. Remove the flag, or give each worker a GPU."
    )
