"""Workers with 50 MB of state, under reknit on its defaults, with DCP's asynchronous saves, or torchft."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

tool, directory, interval, kind = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]

torch.distributed.init_process_group("gloo")
layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
if tool == "torchft":
    import torchft

    def load(saved):
        layers.load_state_dict(saved["model"])
        inner.load_state_dict(saved["optimizer"])

    # Both replicas must take part in a step, so that it trains on the same batches as the others do.
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load,
        lambda: {"model": layers.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=2,
        replica_id=os.environ["REPLICA_GROUP_ID"],
    )
    model = torchft.DistributedDataParallel(manager, layers)
    optimizer = torchft.Optimizer(manager, inner := torch.optim.Adam(model.parameters(), 1e-5))
else:
    model = fully_shard(layers) if kind == "FSDP2" else torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)


def steps_with_reknit():
    import reknit

    with reknit.Run({"model": model, "optimizer": optimizer}, directory=directory) as run:
        yield from run.steps(10**9)


def steps_with_dcp():
    import dcp_steps

    return dcp_steps.steps_with_dcp(model, optimizer, directory, interval)


def steps_with_torchft():
    while True:
        yield manager.current_step()


for step in {"reknit": steps_with_reknit, "torchrun": steps_with_dcp, "torchft": steps_with_torchft}[tool]():
    began = time.monotonic()
    optimizer.zero_grad()
    inputs = torch.randn(256, 1024)
    (model(inputs) - inputs).square().mean().backward()
    optimizer.step()
    if (
        os.environ.get("REPLICA_GROUP_ID") != "0"
        and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    ):
        print(f"step {step} pid {os.getpid()} from {began} to {time.monotonic()}", flush=True)
