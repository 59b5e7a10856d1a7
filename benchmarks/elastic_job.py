"""A DDP worker with 12 MB of state, whose share of a fixed global batch takes a fixed time for each sample.

That time is spent asleep, as while waiting for an accelerator. So three hosts on one machine do half as much
again as two, however few cores it has.
"""

import os
import sys
import time
from pathlib import Path

import torch

GLOBAL_BATCH, SECONDS_PER_SAMPLE, PEER_SAVES_EVERY = 96, 0.004, 16
tool, directory = sys.argv[1], Path(sys.argv[2])

torch.distributed.init_process_group("gloo")
size = torch.distributed.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
optimizer = torch.optim.Adam(model.parameters(), 1e-5)


def steps_with_reknit():
    import reknit

    with reknit.Run({"model": model, "optimizer": optimizer}, directory=directory) as run:
        yield from run.steps(10**9)


def steps_with_dcp():
    import dcp_steps

    return dcp_steps.steps_with_dcp(model, optimizer, directory, PEER_SAVES_EVERY)


for step in steps_with_reknit() if tool == "reknit" else steps_with_dcp():
    began = time.monotonic()
    inputs = torch.randn(GLOBAL_BATCH // size, 1024)
    time.sleep(len(inputs) * SECONDS_PER_SAMPLE)
    optimizer.zero_grad()
    (model(inputs) - inputs).square().mean().backward()
    optimizer.step()
    print(f"step {step} pid {os.getpid()} of {size} from {began} to {time.monotonic()}", flush=True)
