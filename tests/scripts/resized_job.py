"""Trains each case on a series of world sizes, and compares the weights with one process that has no reknit.

Every process is forked from this one, so PyTorch is imported once. `resized_job.py FOLDER CASE...`
"""

import gc
import multiprocessing
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import reknit
from reknit.worker.loops.resizing import KeptBatches

SAMPLES, EPOCHS = 38, 3
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(SAMPLES, 4), torch.randn(SAMPLES, 1), torch.arange(SAMPLES))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.second, self.last = nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 1)

    def forward(self, x):
        # This kind of checkpointing starts a backward pass of its own, which must not be weighed again.
        return self.last(checkpoint(self.second, self.first(x).tanh(), use_reentrant=True))


def loader_of(case, rank, size):
    if "batches" in case:
        return reknit.torch.Batches(
            DATA, global_batch_size=7, shuffle=True, epochs=1, last_batch="short", solo=size == 1
        )
    sampler = DistributedSampler(DATA, size, rank, drop_last="drop" in case)
    batch_size = 13 // size if "divided" in case else 3
    return DataLoader(DATA, batch_size, sampler=sampler, num_workers=2 * ("workers" in case))


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def expected(case, size):
    """Return the weights, and each step's samples, of one process that gets all ranks' batches."""
    model, seen = Model(), []
    optimizer = optimizer_of(model)
    loaders = (
        [loader_of(case, 0, 1)] if "batches" in case else [loader_of(case, n, size) for n in range(size)]
    )
    for epoch in range(EPOCHS):
        for loader in loaders if "batches" not in case else ():
            loader.sampler.set_epoch(epoch)
        for number, parts in enumerate(zip(*loaders, strict=True), 1):
            x, y, indices = map(torch.cat, zip(*parts, strict=True))
            nn.functional.mse_loss(model(x), y).backward()
            seen.append(sorted(indices.tolist()))
            if "accumulated" not in case or number % 2 == 0 or number == len(loaders[0]):
                optimizer.step()
                optimizer.zero_grad()
    return [each.detach() for each in model.parameters()], seen


def train(case, folder, rank, size, number, steps):
    """Train `steps` more steps, or to the end, as a script for a job with `--min-hosts`."""
    dist.init_process_group("gloo", f"file://{folder}/store{number}", rank=rank, world_size=size)
    loader = loader_of(case, rank, size)
    model = fully_shard(Model()) if "fsdp" in case else DistributedDataParallel(Model())
    optimizer, per_step = optimizer_of(model), 1 + ("accumulated" in case)
    state = {"model": model, "optimizer": optimizer}
    run, _seen = reknit.Run(state, directory=folder / "run", save_every=None), []
    run._epochs._kept = KeptBatches(size, size)
    try:
        with run:
            first = run.step
            for _ in run.epochs(EPOCHS):
                for count, (x, y, indices) in enumerate(run.batches(loader, per_step=per_step), 1):
                    updates = count % per_step == 0 or count == len(loader)
                    with nullcontext() if updates else model.no_sync():
                        nn.functional.mse_loss(model(x), y).backward()
                    if updates:
                        optimizer.step()
                        optimizer.zero_grad()
                    _seen.append(indices.tolist())
                    if steps and run.step + 1 >= first + steps:
                        run._session.request_preemption()
    except SystemExit:
        pass
    weights = [each.full_tensor() if "fsdp" in case else each for each in model.parameters()]
    torch.save(([each.detach() for each in weights], _seen), folder / f"result{rank}")
    dist.barrier()
    os._exit(0)


def check(case, folder):
    sizes = [2, 3, 1, 3] if "growing" in case else [3, 2, 2, 3]
    weights, seen = expected(case, sizes[0])
    folder.mkdir()
    got = []
    for number, (size, steps) in enumerate(zip(sizes, [1, 2, 1, None], strict=True)):
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=train, args=(case, folder, n, size, number, steps)
            )
            for n in range(size)
        ]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        assert not any(each.exitcode for each in ranks)
        results = [torch.load(folder / f"result{rank}") for rank in range(size)]
        got += [
            sorted(each for part in parts for each in part)
            for parts in zip(*(each[1] for each in results), strict=True)
        ]
        assert steps is None or len(got) < len(seen), "the size has not changed in the middle of the run"
    # A rank whose share is empty repeats a sample, with no weight.
    assert [sorted(set(each)) for each in got] == [sorted(set(each)) for each in seen], (got, seen)
    assert "growing" in case or got == seen
    torch.testing.assert_close(results[0][0], weights, rtol=1e-10, atol=1e-12)
    print(case, "matches")


gc.freeze()
for name in sys.argv[2:]:
    check(name, Path(sys.argv[1], name))
