"""Workers with 50 MB of state, under reknit on its defaults, with DCP's asynchronous saves, or torchft."""

import os
import shutil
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
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def whole():
        return sorted(int(each.parent.name) for each in directory.glob("*/.metadata"))

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A group of its own, or the background's collectives would mix with training's.
    background, pending, first = torch.distributed.new_group(), None, max(whole(), default=0)
    if first:
        dcp.load(saved := state(), checkpoint_id=directory / str(first))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for step in range(first, 10**9):
        yield step
        if (step + 1) % interval == 0:
            if pending:
                pending.result()
            for old in whole()[:-2] if os.environ["RANK"] == "0" else ():
                shutil.rmtree(directory / str(old))
            pending = dcp.async_save(
                state(), checkpoint_id=directory / str(step + 1), process_group=background
            )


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
