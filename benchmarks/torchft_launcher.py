"""Runs a script as two torchft replicas of one worker each, and starts one again as soon as it dies."""

import itertools
import os
import signal
import subprocess
import sys

from torchft.coordination import LighthouseServer

lighthouse = LighthouseServer(
    "127.0.0.1:0", min_replicas=2, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=1000
)
ports = itertools.count(29500)
workers = {}


def start(replica):
    settings = {
        "RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": next(ports),
        "OMP_NUM_THREADS": 1,
    }
    settings |= {"TORCHFT_LIGHTHOUSE": lighthouse.address(), "REPLICA_GROUP_ID": replica}
    worker = subprocess.Popen(
        [sys.executable, *sys.argv[1:]], env=os.environ | {k: str(v) for k, v in settings.items()}
    )
    workers[worker.pid] = replica, worker


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    start(0)
    start(1)
    while True:
        start(workers.pop(os.wait()[0])[0])
finally:
    for _, worker in workers.values():
        worker.kill()
