"""Classifies scikit-learn's handwritten digits with Lightning. Kill a worker, and it ends all the same.

reknit run --dir runs/digits -n 2 examples/lightning_digits.py

The digits are from the UCI data set of E. Alpaydin and C. Kaynak, under CC BY 4.0.
"""

import argparse
import os

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import reknit

GLOBAL_BATCH = 48

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--logs", default="runs/digits-logs", help="gets Lightning's metrics and best model")
args = parser.parse_args()


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 10)),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images + 0.1 * torch.randn_like(images)), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        logits = self.net(images)
        self.accuracy(logits, labels)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels), sync_dist=True)
        self.log("val_accuracy", self.accuracy)

    def on_train_epoch_end(self):
        self.print(f"Epoch {self.current_epoch}: {self.trainer.callback_metrics['val_accuracy']:.1%}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 2e-3)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


L.seed_everything(0)
digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
everything = TensorDataset(images, labels)

best = ModelCheckpoint(monitor="val_loss")
trainer = L.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=args.epochs,
    callbacks=[best, EarlyStopping("val_loss", patience=8)],
    logger=CSVLogger(args.logs),
    log_every_n_steps=5,
    enable_progress_bar=False,
)
reknit.lightning.attach(trainer)
trainer.fit(
    model := Classifier(),
    DataLoader(Subset(everything, range(1200)), GLOBAL_BATCH // trainer.world_size, shuffle=True),
    DataLoader(Subset(everything, range(1200, 1500)), 100),
)

if trainer.is_global_zero:
    model = Classifier.load_from_checkpoint(best.best_model_path, map_location="cpu").eval()
    accuracy = (model.net(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"Held-out accuracy of the best model: {accuracy:.1%}")
