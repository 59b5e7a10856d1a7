"""A PyTorch loop with all that makes a step's state hard to recover. It dies at each place in turn.

With `--records` it has step records and few snapshots, as a larger state would.
Without `--reknit` it is the plain script, whose result the other must have.
"""

import contextlib
import hashlib
import os
import random
import sys
import time

import torch
from step_records import use_records
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import reknit

kind, has_reknit = sys.argv[1], "--reknit" in sys.argv
PLACES = [
    "forward",
    "backward",
    "optimizer",
    "between optimizers",
    "after the update",
    "a write",
    "validation",
]
if "--records" in sys.argv:
    use_records()
torch.distributed.init_process_group("gloo")
rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
torch.manual_seed(0)
data = TensorDataset(torch.randn(28 * size, 160), torch.randn(28 * size, 1))
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
net = nn.Sequential(nn.Linear(160, 160), nn.BatchNorm1d(160), nn.Dropout(0.2), nn.Linear(160, 1))
average = torch.optim.swa_utils.AveragedModel(net) if kind != "fsdp" else nn.Identity()
model = fully_shard(net) if kind == "fsdp" else nn.parallel.DistributedDataParallel(net)
body, head = list(net[:3].parameters()), list(net[3].parameters())
if kind == "zero":
    first = ZeroRedundancyOptimizer(body, torch.optim.AdamW, lr=0.01)
else:
    first = torch.optim.AdamW(body, lr=0.01, fused=kind == "ddp")
second = torch.optim.SGD(head, lr=0.01, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", enabled=kind == "ddp", growth_interval=3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(second, 20)
torch.manual_seed(rank + 1)
random.seed(rank)


def reach(place, *, is_due):
    """Kill one rank, once for each place, and give the others a moment to run ahead."""
    if has_reknit and is_due and PLACES[restarts:][:1] == [place] and rank == restarts % size:
        time.sleep(0.1)
        os.kill(os.getpid(), 9)


def is_due():
    return updates >= 3 + 3 * restarts


first.register_step_post_hook(lambda *_: reach("optimizer", is_due=is_due()))
state = {
    "model": model,
    "first": first,
    "second": second,
    "scaler": scaler,
    "schedule": schedule,
    "average": average,
}
updates, total, drawn = 0, 0.0, []
with reknit.Run(state) if has_reknit else contextlib.nullcontext() as run:
    for epoch in run.epochs(3) if run else range(3):
        loader.sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(run.batches(loader, per_step=2) if run else loader):
            if updates % 3 == 1:
                getattr(net[0].weight, "_local_tensor", net[0].weight).data[0, :3] *= 0.5
                reach("a write", is_due=is_due())
            loss = nn.functional.mse_loss(model(x), y) * (
                float("inf") if (kind, updates) == ("ddp", 5) else 1
            )
            reach("forward", is_due=is_due())
            if index % 2:
                loss.register_hook(lambda _: reach("backward", is_due=is_due()))
            scaler.scale(loss).backward()
            if index % 2:
                scaler.step(first)
                reach("between optimizers", is_due=is_due())
                scaler.step(second)
                scaler.update()
                schedule.step()
                model.zero_grad()
                if kind != "fsdp":
                    average.update_parameters(net)
                reach("after the update", is_due=is_due())
                total += min(loss.item(), 100)
                if rank == 0 or random.random() < 0.5:
                    drawn.append(torch.rand(1).item())
                updates += 1
        torch.distributed.barrier()  # As a validation's own collectives would.
        reach("validation", is_due=True)
tensors = [*model.state_dict().values(), *average.state_dict().values()]
local = b"".join(getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in tensors)
print(f"result of {rank}: {hashlib.sha256(local + repr((total, drawn)).encode()).hexdigest()}")
