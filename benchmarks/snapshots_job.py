"""A job on default settings that prints when each step ends, and how long the loop took between two."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

import reknit
from benchmarks.common import gpt2_state

kind, seconds, folder = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
layers = [each for _ in range(4) for each in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.1))]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer}
state["schedule"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
if kind == "large":
    state["tensors"] = gpt2_state(torch.empty)
torch.manual_seed(rank := int(os.environ["RANK"]))

with reknit.Run(state, directory=folder / "run") as run:
    _ended = time.monotonic()
    for step in run.steps(int(os.environ.get("STEPS", 10**9))):
        began = time.monotonic()
        optimizer.zero_grad()
        loss = model(torch.randn(32, 64)).square().mean()
        time.sleep(seconds / 2)  # As while a GPU computes. Half comes after the gradients have been reduced.
        loss.backward()
        optimizer.step()
        state["schedule"].step()
        time.sleep(seconds / 2)
        between, _ended = began - _ended, time.monotonic()
        print(f"step {step} rank {rank} pid {os.getpid()} at {_ended} after {between}", flush=True)
        if run.is_chief and (folder / "enough").exists():
            run.stop()
weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
print(f"rank {rank} ended at {run.step} with {hashlib.sha256(weights).hexdigest()}")
