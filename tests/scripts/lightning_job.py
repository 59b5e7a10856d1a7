"""Trains on several ranks, first without reknit and then with it. It uses Lightning's other import name."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import sys
import threading
import time

import pytorch_lightning as pl
import torch
import torchmetrics
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader

import reknit

kind, faults = sys.argv[1], sys.argv[2:]
ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
loses_best = kind == "accumulating" or any(each.startswith("lose") for each in faults)
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


class OwnSum(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0), None if kind == "unreduced" else lambda parts: parts.sum(0))

    def update(self, values):
        self.total += values.sum()

    def compute(self):
        return self.total.sum()


class Masks(torchmetrics.Metric):
    """Keeps tuples beside tensors, and gathers them itself, as `MeanAveragePrecision` does."""

    def __init__(self):
        super().__init__(sync_on_compute=False)
        self.add_state("masks", [], None), self.add_state("labels", [], None)

    def update(self, values):
        self.masks += [(((1, each), b"\0" * each),) for each in values.tolist()]
        self.labels += list(values)

    def compute(self):
        pairs = zip(self.masks, self.labels, strict=True)
        total = sum(len(counts) * size[1] * label for ((size, counts),), label in pairs)
        torch.distributed.all_reduce(total)
        return total


class FSDPOnCPUs(pl.strategies.FSDPStrategy):
    """Lightning offers FSDP 1 only on GPUs."""

    def _setup_model(self, model):
        # On a CPU, this would free the very memory that a `state_dict` then reads.
        torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu = contextlib.nullcontext
        layers = torch.distributed.fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear])
        options = {"auto_wrap_policy": layers, "device_id": self.root_device, "use_orig_params": True}
        return torch.distributed.fsdp.FullyShardedDataParallel(model, **options)


class Model(pl.LightningModule):
    def __init__(self, faults):
        super().__init__()
        self.faults, self.rows = faults, torch.randn(24, 8)
        self.total, self.all = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.own, self.large = OwnSum(), torchmetrics.CatMetric()
        self.correlation = torchmetrics.PearsonCorrCoef()
        self.masks = Masks()
        self.epochs = []
        between = [torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1)] if kind in ("ddp", "fsdp1") else []
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), *between, torch.nn.Linear(8, 8))

    def configure_model(self):
        if kind == "fsdp" and self.trainer.state.fn == "fit":
            torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        if kind == "tensor" and self.trainer.state.fn == "fit":
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def fail(self, hook):
        if self.faults[restarts : restarts + 1] == [f"{hook} {self.global_step}"] and rank == ranks - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.faults[restarts : restarts + 1] == [f"hang {hook} {self.global_step}"] and rank == ranks - 1:
            threading.Event().wait()
        if self.faults[restarts : restarts + 1] == [f"lose {hook} {self.global_step}"] and rank == 0:
            shutil.rmtree(self.trainer.checkpoint_callback.dirpath)
            os.kill(os.getpid(), signal.SIGKILL)
        if f"linger {hook} {self.global_step}" in self.faults:
            time.sleep(18)
        if f"preempt {hook} {self.global_step}" in self.faults and rank == 0:
            os.kill(os.getppid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

    def loss(self, indices):
        return (self.net(self.rows[indices]) - self.rows[indices]).square().mean()

    def training_step(self, indices, index):
        self.fail("step")
        if self.faults:
            print(f"trained {self.current_epoch} {indices.tolist()}", flush=True)
        self.log("loss", loss := self.loss(indices), on_epoch=True, sync_dist=True, batch_size=len(indices))
        for how in "mean", "sum", "max":
            value, size = getattr(indices.float(), how)(), len(indices)
            self.log(how, value, on_step=False, on_epoch=True, reduce_fx=how, sync_dist=True, batch_size=size)
        self.total.update(indices), self.all.update(indices)
        self.own.update(indices), self.large.update(indices.repeat(8000))
        if kind == "correlation":
            self.correlation.update(indices.float(), indices.float() % 5)
            self.masks.update(indices)
        return loss

    def on_train_epoch_end(self):
        logged = [self.trainer.callback_metrics[how] for how in ("mean", "sum", "max")]
        sums = self.total.compute(), self.all.compute().sum(), self.own.compute()
        self.epochs.append([float(each) for each in (*logged, *sums, self.large.compute().sum() / 8000)])
        if kind == "correlation":
            self.epochs[-1].extend([float(self.correlation.compute()), float(self.masks.compute())])
        for each in self.total, self.all, self.own, self.large, self.correlation, self.masks:
            each.reset()

    def validation_step(self, indices, index):
        self.fail("validation")
        self.log("val_loss", self.loss(indices), sync_dist=True, batch_size=len(indices))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        if kind != "kept":
            return optimizer
        total = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(name, faults):
    pl.seed_everything(0)
    sharded = pl.strategies.ModelParallelStrategy(*(1, ranks) if kind == "tensor" else (ranks, 1))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy={"fsdp": sharded, "tensor": sharded, "fsdp1": FSDPOnCPUs()}.get(kind, "ddp"),
        max_epochs=3,
        default_root_dir=name,
        logger=pl.loggers.CSVLogger(name),
        callbacks=[
            pl.callbacks.ModelCheckpoint(monitor="val_loss", mode="max" if loses_best else "min"),
            *[pl.callbacks.ModelPruning("l1_unstructured", amount=0.2)] * (kind == "pruning"),
        ],
        **{"accumulate_grad_batches": 2, "val_check_interval": 3} if loses_best else {},
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if name == "attached":
        reknit.lightning.attach(trainer, save_every=int(os.environ.get("SAVE_EVERY", 2)))
    loader = DataLoader(range(24), {"kept": 3, "tensor": 6}.get(kind, 6 // ranks), shuffle=True)
    if kind == "batches":
        loader = reknit.torch.Batches(range(24), global_batch_size=6, shuffle=True, epochs=1)
    trainer.fit(model := Model(faults), loader, DataLoader(range(6), 6))
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    weights = torch.nn.utils.parameters_to_vector(whole).detach()
    result = {
        "digest": hashlib.md5(weights.numpy()).hexdigest(),
        "norm": weights.norm().item(),
        "weights": weights[::16].tolist(),
        "epochs": model.epochs,
        "step": trainer.global_step,
        "metrics": {key: each.item() for key, each in trainer.callback_metrics.items()},
        "best": os.path.basename(trainer.checkpoint_callback.best_model_path),
    }
    if loses_best:
        model = Model([]) if kind == "fsdp1" else model  # FSDP 1 wraps a model only once.
        result["best loss"] = trainer.validate(model, DataLoader(range(6), 6), "best", verbose=False)
    if rank == 0:
        print(name, json.dumps(result), flush=True)


if not restarts:
    train("plain", [])
train("attached", faults)
