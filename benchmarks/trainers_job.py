"""A Lightning or Hugging Face trainer with 50 MB of state, under reknit or with its own checkpoints.

`trainers_job.py LIBRARY TOOL DIRECTORY INTERVAL`. With the tool "bare" nothing is saved.
"""

import os
import sys
import time
from pathlib import Path

import torch

library, tool, directory, interval = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
WIDTH, BATCH, ENDLESS = int(os.environ.get("BENCH_WIDTH", 1024)), 256, 10**8
_began = [0.0]  # The underscore keeps reknit from saving it.


class Rows(torch.utils.data.Dataset):
    rows = torch.randn(BATCH, WIDTH)

    def __len__(self):
        return 2000 * BATCH

    def __getitem__(self, index):
        return {"rows": self.rows[index % BATCH]}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def forward(self, rows):
        _began[0] = time.monotonic()
        return {"loss": (self.layers(rows) - rows).square().mean()}


def report(step):
    if os.environ["RANK"] == "1":
        print(f"step {step} pid {os.getpid()} from {_began[0]} to {time.monotonic()}", flush=True)


def timed(save):
    """Time it on rank 0, which writes. The other rank may wait for that only in its next step."""

    def timed_save(*arguments, **named):
        began = time.monotonic()
        save(*arguments, **named)
        if os.environ["RANK"] == "0":
            print(f"saved in {time.monotonic() - began} s", flush=True)

    return timed_save


def with_lightning():
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            self.log("loss", loss := self.net(**batch)["loss"])
            return loss

        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            report(self.global_step)  # It is counted only after this hook.

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5)

    class Saving(L.pytorch.callbacks.ModelCheckpoint):
        _save_topk_checkpoint = timed(L.pytorch.callbacks.ModelCheckpoint._save_topk_checkpoint)

    saves = tool == "torchrun"
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_steps=ENDLESS,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=saves,
        callbacks=[Saving(directory, every_n_train_steps=interval)] * saves,
    )
    if tool == "reknit":
        import reknit

        reknit.lightning.attach(trainer, directory=directory)
    last = max(directory.glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer.fit(Model(), torch.utils.data.DataLoader(Rows(), BATCH, shuffle=True), ckpt_path=last)


def with_transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Reporting(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **others):
            report(state.global_step)

    args = TrainingArguments(
        str(directory / "out"),
        use_cpu=True,
        max_steps=ENDLESS,
        learning_rate=1e-5,
        per_device_train_batch_size=BATCH,
        ddp_find_unused_parameters=False,
        save_strategy="steps" if tool == "torchrun" else "no",
        save_steps=interval,
        save_total_limit=2,
        disable_tqdm=True,
    )
    trainer = Trainer(Net(), args, train_dataset=Rows(), callbacks=[Reporting()])
    if tool == "torchrun":
        trainer._save_checkpoint = timed(trainer._save_checkpoint)
    if tool == "reknit":
        import reknit

        reknit.transformers.attach(trainer, directory=directory / "run")
    # The trainer's own search would also take a folder that a kill has left half-written.
    whole = [each.parent for each in directory.glob("out/checkpoint-*/trainer_state.json")]
    last = max(whole, key=os.path.getmtime, default=None)
    trainer.train(resume_from_checkpoint=last and str(last))


with_lightning() if library == "lightning" else with_transformers()
