"""Lightning scripts as people write them, and a way to interrupt one at every point."""

import csv
import os
import random
import signal
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import reknit
from reknit.worker.trainers.run import finished_stages

from support.interrupting import Killed, new_process

_interruptions = {}  # The underscore keeps reknit from restoring it.


def fault(*point):
    if action := _interruptions.get("action"):
        action(point)


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=8, noise=0.1):
        self.rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.noise * (torch.rand(()) + random.random())


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.head = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        self.accuracy = torchmetrics.classification.BinaryAccuracy()
        self.losses, self.history = [], []

    def loss(self, rows):
        logits, labels = self.head(self.backbone(rows))[:, 0], (rows[:, 0] > 0).to(rows.dtype)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels), logits, labels

    def on_train_epoch_start(self):
        self.history.append(("epoch", self.current_epoch, torch.rand(()).item()))

    def training_step(self, rows, index):
        fault("batch", self.trainer.fit_loop.total_batch_idx)
        loss, logits, labels = self.loss(rows)
        self.accuracy(logits.sigmoid(), labels)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.losses.append(loss)
        self.history.append((index, rows.sum().item()))
        return loss

    def validation_step(self, rows, index):
        if not self.trainer.sanity_checking:
            fault("validation", self.global_step)
        self.log("val_loss", self.loss(rows)[0], on_step=True, on_epoch=True)

    def on_train_epoch_end(self):
        self.log("spread", torch.stack(self.losses).std(correction=0))
        self.losses.clear()

    def on_train_end(self):
        fault("end")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.05)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 10)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def make_trainer(folder, callbacks=(), kind=pl.Trainer, **options):
    best = ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
    has_own = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    defaults = {"max_epochs": 3, "logger": CSVLogger(folder), "log_every_n_steps": 1}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [*callbacks, *[best] * (not has_own)]
    return kind(accelerator="cpu", default_root_dir=folder, callbacks=callbacks, **defaults | quiet | options)


def script(model=Classifier, loader=None, held_out=None, callbacks=list, fit=dict, **options):
    """Return a script. Its arguments are functions, since each launch makes its own objects."""

    def train(folder, attach):
        module = model()
        made = {
            name: each(folder) if name in ("logger", "plugins") else each for name, each in options.items()
        }
        trainer = make_trainer(folder, callbacks(), **made)
        attach(trainer)
        arguments = fit()
        if "datamodule" not in arguments:
            arguments["train_dataloaders"] = loader() if loader else DataLoader(Rows(), 2, shuffle=True)
            arguments["val_dataloaders"] = held_out() if held_out else DataLoader(Rows(3), 3)
        trainer.fit(module, **arguments)
        return outcome(trainer, folder)

    return train


def outcome(trainer, folder):
    def listed(tensors):
        return {name: each.tolist() for name, each in tensors.items()}

    path, module = trainer.checkpoint_callback.best_model_path, trainer.lightning_module
    tables = {str(each.relative_to(folder)): each.read_text() for each in Path(folder).rglob("metrics.csv")}
    return {
        "history": module.history,
        "weights": listed(torch.nn.Module.state_dict(module)),
        "progress": (trainer.global_step, trainer.current_epoch),
        "metrics": listed(trainer.callback_metrics),
        "logs": {name: list(csv.DictReader(text.splitlines())) for name, text in tables.items()},
        "files": sorted(str(each.relative_to(folder)) for each in Path(folder).rglob("*.ckpt")),
        "best": path and os.path.relpath(path, folder),
        "best weights": path and listed(torch.load(path, weights_only=False)["state_dict"]),
    }


def launch(train, folder, action=None, **options):
    """Run a script as a new process would. With `options`, it has the line that attaches reknit."""
    new_process(options.get("directory"))
    finished_stages.clear()
    _interruptions["action"] = action
    try:
        return train(folder, lambda trainer: options and reknit.lightning.attach(trainer, **options))
    finally:
        _interruptions.clear()


def preempting(every=1):
    """Return an action that sends SIGTERM, once in every so many batches."""
    done = set()

    def preempt(point):
        if point[0] == "batch" and point[1] % every == every - 1 and point not in done:
            done.add(point)
            os.kill(os.getpid(), signal.SIGTERM)

    return preempt


def killing(after):
    """Return an action that fails once in every other batch from this one on, and in each other hook."""
    done = set()

    def kill(point):
        is_due = point[1] >= after and point[1] % 2 == after % 2 if point[0] == "batch" else bool(done)
        if is_due and point not in done:
            done.add(point)
            raise Killed

    return kill


def interrupted(train, folder, action, **options):
    """Launch a script until it ends. Return its outcome, and the number of launches."""
    for count in range(1, 50):
        try:
            return launch(train, folder, action, **options), count
        except Killed:
            continue
        except SystemExit as exit:
            if exit.code != 75:
                raise
    raise AssertionError("The run makes no progress.")
