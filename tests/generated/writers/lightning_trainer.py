"""Writes a script for Lightning's `Trainer`."""

from generated.source import block, lines, only_reknit
from generated.writers import data, parts

_CALLBACKS = {
    "early_stopping": 'L.pytorch.callbacks.EarlyStopping("score", min_delta=0.05, patience=1)',
    "checkpoint": 'L.pytorch.callbacks.ModelCheckpoint("out", monitor="score", save_last=True)',
    "swa": "L.pytorch.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)",
    "accumulation": "L.pytorch.callbacks.GradientAccumulationScheduler({0: 1, 1: 2})",
}
_BY_HAND = """
    self.manual_backward(loss)
    for each in self.optimizers():
        each.step()
        each.zero_grad()
    """


def write(script, choices):
    # On several ranks, Lightning puts its own sampler around the script's, which a stateful loader refuses.
    kinds = data.DATA_LOADERS | {"stateful": script.ranks == 1, "batches": 2, "buckets": script.ranks == 1}
    dataset = data.write(script, choices, kinds)
    is_manual = choices.chance("manual optimization", 0.2)
    ending = choices.pick("ending", max_epochs=4, max_steps=2, should_stop=1, early_stopping=2)
    callbacks = ["early_stopping"] * (ending == "early_stopping")
    callbacks += ["checkpoint"] * choices.chance("ModelCheckpoint", 0.4)
    averaging = None if dataset.kind == "batches" else "swa"  # Lightning's needs a loader with a length.
    if not is_manual and (other := choices.pick("callback", *[None] * 4, averaging, "accumulation")):
        callbacks.append(other)
    arguments = _arguments(script, choices, dataset, is_manual, callbacks)
    arguments |= {"max_steps": choices.pick("steps", 7, 10)} if ending == "max_steps" else {}
    script.text = lines(
        data.IMPORTS,
        "import lightning as L",
        parts.SCHEDULERS,
        dataset.definitions,
        parts.network(choices, may_be_lazy=script.ranks == 1 and "swa" not in callbacks),
        _module(choices, dataset, is_manual, ending),
        "L.seed_everything(0)",
        "model = Model()",
        f"callbacks = [{', '.join(_CALLBACKS[each] for each in callbacks)}]",
        f"trainer = L.Trainer(callbacks=callbacks, **{arguments})",
        only_reknit(f"reknit.lightning.attach(trainer, {parts.options(choices)})"),
        "trainer.fit(model)",
        "_probe.report(model=model, optimizer=trainer.optimizers, history=model.history,",
        "step=trainer.global_step, epoch=trainer.current_epoch, metrics=trainer.callback_metrics,",
        'best=os.path.basename(getattr(trainer.checkpoint_callback, "best_model_path", "")))',
    )


def _arguments(script, choices, dataset, is_manual, callbacks):
    arguments = {
        "accelerator": "cpu",
        "devices": script.ranks,
        "strategy": "ddp_find_unused_parameters_true" if script.ranks > 1 else "auto",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": "checkpoint" in callbacks,
        "max_epochs": choices.pick("epochs", 2, 3, 4),
        "num_sanity_val_steps": choices.pick("sanity steps", 0, 2),
        "precision": "bf16-mixed" if choices.chance("bf16", 0.1) else "32-true",
        "val_check_interval": choices.pick("val_check_interval", None, None, 2, 3),
    }
    if dataset.kind != "batches":
        arguments["reload_dataloaders_every_n_epochs"] = choices.pick("reload", 0, 0, 0, 1)
        arguments["limit_train_batches"] = choices.pick("limit_train_batches", None, None, None, 3)
    if not is_manual and "accumulation" not in callbacks:
        arguments["accumulate_grad_batches"] = choices.pick("accumulation", 1, 1, 2, 3)
    if not is_manual:
        arguments["gradient_clip_val"] = choices.pick("clipping", None, 0.5)
    return arguments


def _module(choices, dataset, is_manual, ending):
    return block(
        "class Model(L.LightningModule):",
        f"""
        def __init__(self):
            super().__init__()
            self.net, self.losses, self.history = Network(), [], []
            self.automatic_optimization = {not is_manual}
        """,
        block("def train_dataloader(self):", dataset.assigned("return ")),
        f"""
        def val_dataloader(self):
            return data.DataLoader(held_out, 3, shuffle={choices.chance("shuffled validation", 0.3)})
        def validation_step(self, batch):
            score = (self.net(batch["x"]) - batch["y"]).square().mean()
            self.log("score", score, batch_size=3, sync_dist=True)
        def on_train_epoch_start(self):
            self.losses = [{choices.pick("epoch draws", "0.0", "random.random()")}]
        def on_train_epoch_end(self):
            self.history.append((sum(self.losses), float(self.trainer.callback_metrics["loss_epoch"])))
        """,
        block(
            "def training_step(self, batch, index):",
            'loss = (self.net(batch["x"]) - batch["y"]).square().mean()',
            '_probe.trained(batch["ids"], loss)',
            'self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(batch["x"]))',
            "self.losses.append(loss.item())",
            ending == "should_stop" and "self.trainer.should_stop |= self.global_step >= 4",
            _BY_HAND if is_manual else "return loss",
        ),
        block("def configure_optimizers(self):", _optimizers(choices, is_manual)),
    )


def _optimizers(choices, is_manual):
    if is_manual:
        rest = "nn.ModuleList([self.net.middle, self.net.head]).parameters()"
        second = parts.optimizer(choices, rest, "second optimizer")
        return f"return {parts.optimizer(choices, 'self.net.body.parameters()')}, {second}"
    schedule = choices.pick("schedule", "step", "epoch", "plateau")
    if schedule == "plateau":
        scheduler = f'{{"scheduler": {parts.plateau("optimizer")}, "monitor": "score"}}'
    else:
        scheduler = f'{{"scheduler": {parts.scheduler(choices, "optimizer")}, "interval": "{schedule}"}}'
    return f"optimizer = {parts.optimizer(choices, 'self.parameters()')}\nreturn [optimizer], [{scheduler}]"
