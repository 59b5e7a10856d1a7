"""An interrupted `fit` ends as the same script does without reknit, undisturbed."""

import atexit
import functools
import gc
import itertools
import random
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import reknit.lightning
from reknit.checkpoint.repository.repository import Repository
from reknit.cli import app
from reknit.lightning.moments import joined
from reknit.storage import open_store
from reknit.torch import Batches

from support.interrupting import Killed
from support.lightning_scripts import (
    Classifier,
    Rows,
    interrupted,
    killing,
    launch,
    make_trainer,
    outcome,
    preempting,
    script,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _small_heap(quick_loader_exit):
    gc.freeze()
    yield
    gc.unfreeze()


class Plateau(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.3)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


class OneCycle(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows, index):
        self.manual_backward(super().training_step(rows, index))
        for each in self.optimizers()[: 1 + index % 3]:
            each.step()
            each.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters()), torch.optim.SGD(self.backbone.parameters(), 0.1, 0.9)


class Curriculum(Classifier):
    """Its hooks change the data, the optimizer and its own attributes."""

    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)
        self.is_first, self._scale, self.hparams.pull = False, 1.0, 1.0

    def on_train_start(self):
        self.first_weights = self.head[1].weight.detach().clone()

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        dataset, self.is_first = self.trainer.train_dataloader.dataset, True
        dataset.rows = torch.randn(8, 4)
        self.hparams.pull *= 2
        if self.current_epoch == 1:
            dataset.noise, self.trainer.gradient_clip_val, self.trainer.val_check_batch = 0.5, 0.01, 2
            self.trainer.optimizers[0].add_param_group(
                {"params": self.backbone.requires_grad_().parameters()}
            )

    def training_step(self, rows, index):
        self._scale, self.is_first = self._scale * (2 if self.is_first else 0.9), False
        drift = (self.head[1].weight - self.first_weights).square().sum()
        return super().training_step(rows, index) * self._scale + drift * self.hparams.pull

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self._scale

    def on_load_checkpoint(self, checkpoint):
        self._scale = checkpoint["scale"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), 0.05)


class FrozenBase(Classifier):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)
        self.strict_loading = False

    def state_dict(self):
        return {name: each for name, each in super().state_dict().items() if "backbone" not in name}


class Switching(Classifier):
    """It keeps state where no `state_dict` looks."""

    def __init__(self):
        super().__init__()
        self.penalty, self.recent = (
            torch.nn.MSELoss(),
            torchmetrics.wrappers.Running(torchmetrics.SumMetric(), 3),
        )
        self.register_buffer("center", torch.zeros(4), persistent=False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.penalty, self.head[0] = torch.nn.L1Loss(reduction="sum"), torch.nn.Tanh()

    def training_step(self, rows, index):
        self.center += rows.mean(0)
        self.recent.update(rows.sum())
        self.history.append(self.recent.compute().item())
        return super().training_step(rows, index) + self.penalty(self.backbone(rows)[0], self.center)


class Pairs(Classifier):
    def training_step(self, batch, index):
        return super().training_step(batch["long"] + batch["short"], index)


class Counting(pl.Callback):
    """It has state, and no `state_dict`."""

    def __init__(self):
        self._batches, self.random = 0, random.Random(0)

    def on_train_batch_end(self, trainer, module, *arguments):
        self._batches += 1
        module.log("count", self._batches + self.random.random())


def with_closures():
    """The variables belong to a function that has returned."""
    best, seen = None, []

    def end_batch(trainer, module, *arguments):
        nonlocal best
        weight = module.head[1].weight.data
        best = weight.clone() if best is None else best.maximum(weight)
        seen.append(trainer.global_step)
        weight.lerp_(best, 1 / len(seen))

    return [callbacks.LambdaCallback(on_train_batch_end=end_batch)]


class OwnTrainer(pl.Trainer):
    def fit(self, model, **arguments):
        model.history.append("subclass")
        super().fit(model, **arguments)


class Growing(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.size = 4

    def train_dataloader(self):
        self.size += 2
        rows = torch.randn(self.size, 4)
        return DataLoader(rows, 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(3 + self.trainer.current_epoch), 8)

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows = list(Rows().rows)
        random.shuffle(rows)
        return (each + random.random() for each in rows)


class LazyStream(torch.utils.data.IterableDataset):
    """It shuffles at its first batch, which is after `on_train_epoch_start` has drawn."""

    def __iter__(self):
        yield from Rows().rows[torch.randperm(8)] + random.random()


def sampled_by_the_scripts_generator(folder, attach):
    rng = random.Random(0)

    class Sampler(list):
        def __iter__(self):
            yield from rng.sample(range(8), 8)

    trainer = make_trainer(folder)
    attach(trainer)
    trainer.fit(Classifier(), DataLoader(Rows(), 2, sampler=Sampler(range(8))), DataLoader(Rows(3), 3))
    return outcome(trainer, folder)


def streamed_by_the_scripts_generator(folder, attach):
    rng = random.Random(0)

    class Shuffled(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from Rows().rows[rng.sample(range(8), 8)]

    trainer = make_trainer(folder)
    attach(trainer)
    trainer.fit(Classifier(), DataLoader(Shuffled(), 2), DataLoader(Rows(3), 3))
    return outcome(trainer, folder)


class OwnPosition:
    def __init__(self):
        self.position = 0

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4 - self.position % 4):
            self.position += 1
            yield torch.randn(2, 4, generator=torch.Generator().manual_seed(self.position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def streamed():
    import datasets

    rows = datasets.Dataset.from_dict({"row": Rows().rows.tolist()}).to_iterable_dataset(2)
    return DataLoader(rows, 2, collate_fn=lambda batch: torch.tensor([each["row"] for each in batch]))


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Rows(), 2, shuffle=True)


def batches(epochs=1):
    return Batches(Rows(), global_batch_size=2, shuffle=True, epochs=epochs)


def shuffled(count=8, **options):
    return lambda: DataLoader(Rows(count), 2, shuffle=True, **options)


def averaging():
    if not hasattr(callbacks, "EMAWeightAveraging"):
        pytest.skip("this version has no such callback")
    return [callbacks.EMAWeightAveraging(decay=0.5)]


def every_other_step():
    return [callbacks.ModelCheckpoint(every_n_train_steps=2, save_last=True)]


def pruning(**options):
    return script(
        callbacks=lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.2, **options)],
        gradient_clip_val=0.1,
    )


SCRIPTS = {
    "pruning": pruning(),
    "pruning with new weights": pruning(resample_parameters=True, make_pruning_permanent=False),
    "pruning after validation": pruning(use_lottery_ticket_hypothesis=False, prune_on_train_epoch_end=False),
    "stock": script(callbacks=lambda: [callbacks.LearningRateMonitor(), Counting()], kind=OwnTrainer),
    "accumulation and a loss scale": script(
        OneCycle,
        shuffled(10),
        accumulate_grad_batches=2,
        val_check_interval=3,
        plugins=lambda _: MixedPrecision(
            "16-mixed", "cpu", torch.amp.GradScaler("cpu", 64, growth_interval=2)
        ),
    ),
    "plateau and early stopping": script(
        Plateau, callbacks=lambda: [callbacks.EarlyStopping("val_loss", 9, patience=2)], max_epochs=9
    ),
    "Batches": script(loader=batches),
    "hooks that change things": script(Curriculum),
    "swapped layers and a buffer that is not persistent": script(Switching),
    "closures": script(callbacks=with_closures),
    "bfloat16": script(precision="bf16-mixed"),
    "manual optimization": script(Manual),
    "max_steps": script(max_steps=10, val_check_interval=2),
    "limits": script(limit_train_batches=3, check_val_every_n_epoch=2, max_epochs=4, num_sanity_val_steps=0),
    "progress bar": script(enable_progress_bar=True),
    "tqdm": script(enable_progress_bar=True, callbacks=lambda: [callbacks.TQDMProgressBar()]),
    "fixed log folder": script(logger=lambda folder: CSVLogger(folder, version="fixed")),
    "TensorBoard": script(logger=TensorBoardLogger),
    "frozen base": script(FrozenBase),
    "finetuning": script(
        lambda: type("Head", (Classifier,), {"configure_optimizers": Curriculum.configure_optimizers})(),
        callbacks=lambda: [callbacks.BackboneFinetuning(1, train_bn=False)],
    ),
    "accumulation schedule": script(callbacks=lambda: [callbacks.GradientAccumulationScheduler({1: 2})]),
    "moving average": script(callbacks=averaging),
    "weight averaging": script(callbacks=lambda: [callbacks.StochasticWeightAveraging(0.01, 2)]),
    "reloading": script(fit=lambda: {"datamodule": Growing()}, reload_dataloaders_every_n_epochs=1),
    "workers": script(loader=shuffled(num_workers=2)),
    "persistent workers": script(
        loader=shuffled(num_workers=2, persistent_workers=True),
        held_out=lambda: DataLoader(Rows(3, noise=0), 3, num_workers=1, persistent_workers=True),
        num_sanity_val_steps=0,
    ),
    "persistent workers in passes that are cut short": script(
        loader=shuffled(16, num_workers=1, persistent_workers=True),
        held_out=lambda: DataLoader(Rows(12), 2, num_workers=1, persistent_workers=True),
        limit_train_batches=3,
        limit_val_batches=3,
    ),
    "persistent workers that are made again": script(
        loader=shuffled(16, num_workers=1, persistent_workers=True),
        limit_train_batches=3,
        reload_dataloaders_every_n_epochs=1,
    ),
    "persistent streams that are cut short": script(
        loader=lambda: DataLoader(Stream(), 2, num_workers=1, persistent_workers=True),
        held_out=lambda: DataLoader(Stream(), 2, num_workers=1, persistent_workers=True),
        limit_train_batches=3,
    ),
    "own generator": script(
        loader=lambda: DataLoader(Rows(), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
        held_out=lambda: DataLoader(Rows(4), 2, shuffle=True, generator=torch.Generator().manual_seed(2)),
    ),
    "two loaders": script(Pairs, lambda: {"long": shuffled(10)(), "short": shuffled(4)()}),
    "endless Batches": script(loader=lambda: batches(None), max_steps=10, val_check_interval=4),
    "stream": script(loader=lambda: DataLoader(Stream(), 2)),
    "stream in workers": script(loader=lambda: DataLoader(Stream(), 4, num_workers=2)),
    "stream that shuffles late": script(loader=lambda: DataLoader(LazyStream(), 2)),
    "stream in persistent workers": script(
        loader=lambda: DataLoader(LazyStream(), 2, num_workers=1, persistent_workers=True)
    ),
    "a stream with the script's generator": streamed_by_the_scripts_generator,
    "the script's generator": sampled_by_the_scripts_generator,
    "datasets stream": script(loader=streamed),
    "generator": script(loader=lambda: (Rows(2 + n).rows for n in itertools.count()), limit_train_batches=4),
    "StatefulDataLoader": script(loader=stateful),
    "own position": script(loader=OwnPosition),
}
IN_CI = {
    ("stock", "kill"),
    ("accumulation and a loss scale", "kill"),
    ("plateau and early stopping", "kill"),
    ("Batches", "preempt"),
    ("persistent workers in passes that are cut short", "preempt"),
    ("stream that shuffles late", "preempt"),
    ("hooks that change things", "preempt"),
}
CASES = [
    pytest.param(train, how, id=f"{name}-{how}", marks=[pytest.mark.slow] * ((name, how) not in IN_CI))
    for name, train in SCRIPTS.items()
    for how in ("preempt", "kill")
]


def assert_same(result, expected):
    for name, each in expected.items():
        assert result[name] == each, name


@pytest.mark.parametrize(("train", "how"), CASES)
def test_it_ends_as_without_reknit(tmp_path, directory, caplog, train, how):
    expected = launch(train, tmp_path / "plain")
    action, save_every = (preempting(), None) if how == "preempt" else (killing(after=5), 3)
    result, launches = interrupted(
        train, tmp_path / "own", action, directory=directory, save_every=save_every
    )
    assert launches > 4
    assert_same(result, expected)
    warnings = [each.message for each in caplog.records if each.name == "reknit" and each.levelname != "INFO"]
    assert [each for each in warnings if "both draw from" not in each] == []


def kill_at(*fatal):
    def kill(point):
        if point == fatal:
            raise Killed

    return kill


def steps_in(directory):
    return [each.step for each in Repository(open_store(directory)).commits()]


@pytest.mark.parametrize("limit", [{"max_steps": 6}, pytest.param({"max_epochs": 2}, marks=pytest.mark.slow)])
def test_a_finished_run_trains_no_further_until_it_is_given_more(tmp_path, directory, limit):
    expected = launch(script(**limit), tmp_path / "plain")
    for _ in range(2):
        assert_same(launch(script(**limit), tmp_path / "own", directory=directory), expected)
    longer, expected = (
        launch(script(), tmp_path / "own", directory=directory),
        launch(script(), tmp_path / "b"),
    )
    assert_same(longer, {name: expected[name] for name in ("history", "weights", "logs", "best weights")})


def test_it_goes_on_from_lightnings_checkpoint_and_then_from_its_own(tmp_path, directory):
    def train(folder, attach):
        trainer = make_trainer(
            folder, [callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)]
        )
        attach(trainer)
        trainer.fit(Classifier(), stateful(), DataLoader(Rows(3), 3), ckpt_path="last")
        return outcome(trainer, folder)

    for folder in "plain", "own":
        with pytest.raises(Killed):
            launch(train, tmp_path / folder, kill_at("batch", 2))
    expected = launch(train, tmp_path / "plain")
    result, launches = interrupted(
        train, tmp_path / "own", killing(after=3), directory=directory, save_every=3
    )
    assert launches > 4
    assert_same(result, {name: expected[name] for name in ("history", "weights", "progress", "metrics")})
    assert steps_in(directory)[-1] == 12


def test_lightnings_checkpoint_has_the_position_of_the_last_batch_trained(tmp_path, directory):
    train = script(loader=batches, callbacks=every_other_step)
    with pytest.raises(Killed):
        launch(train, tmp_path, kill_at("batch", 2), directory=directory)
    saved = torch.load(next(tmp_path.rglob("last.ckpt")), weights_only=False)
    assert saved["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["offset"] == 4


@pytest.mark.parametrize("ckpt_path", [None, pytest.param("last", marks=pytest.mark.slow)])
def test_a_rollback_trains_the_same_steps_again(tmp_path, directory, ckpt_path):

    train = script(
        logger=lambda folder: CSVLogger(folder, version=0),
        callbacks=every_other_step,
        fit=lambda: {"ckpt_path": ckpt_path},
    )
    expected = launch(train, tmp_path / "own", directory=directory, save_every=5, keep=None)
    rollback = CliRunner().invoke(app, ["checkpoints", "rollback", str(directory), "--step", "5"])
    assert rollback.exit_code == 0, rollback.output
    points = []
    assert_same(launch(train, tmp_path / "own", points.append, directory=directory), expected)
    assert points[0] == ("batch", 5)


@pytest.mark.slow
def test_two_calls_of_fit_share_a_directory(tmp_path, directory):
    def train(folder, attach):
        module = Classifier()
        for name in "first", "second":
            trainer = make_trainer(folder / name, max_epochs=1 + (name == "second"))
            attach(trainer)
            trainer.fit(module, shuffled()(), DataLoader(Rows(3), 3))
        return outcome(trainer, folder)

    result, launches = interrupted(train, tmp_path / "own", preempting(every=3), directory=directory)
    assert launches == 3
    assert_same(result, launch(train, tmp_path / "plain"))
    assert steps_in(directory)[-1] == 12


def test_a_second_fit_goes_on_with_the_loader_of_a_finished_one(tmp_path, directory):
    def train(folder, attach):
        module, loader, trainer = Classifier(), batches(), make_trainer(folder, max_epochs=1)
        attach(trainer)
        for trainer.fit_loop.max_epochs in 1, 2:
            trainer.fit(module, loader, DataLoader(Rows(3), 3))
        return outcome(trainer, folder)

    with pytest.raises(Killed):
        launch(train, tmp_path / "own", kill_at("batch", 4), directory=directory)
    result = launch(train, tmp_path / "own", directory=directory)
    assert_same(result, launch(train, tmp_path / "whole", directory=tmp_path / "undisturbed"))
    assert result["progress"] == (8, 2)  # Lightning alone drops the batch that it has read ahead.


@pytest.mark.slow
def test_a_tuner_does_not_count_as_training(tmp_path, directory):
    class Tunable(Classifier):
        lr = 0.1

        def on_train_epoch_end(self):
            """After a search, Lightning 2.4 ends an epoch that has had no batch."""

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    train = script(Tunable, callbacks=lambda: [callbacks.LearningRateFinder(num_training_steps=20)])
    expected, result = launch(train, tmp_path / "plain"), launch(train, tmp_path / "own", directory=directory)
    assert_same(result, expected)
    assert steps_in(directory)[-1] == expected["progress"][0]


@pytest.mark.slow
def test_it_resumes_from_a_bucket_and_keeps_the_best(tmp_path, bucket):
    keep = reknit.Keep(last=1, best="val_loss")
    result, _ = interrupted(script(), tmp_path / "own", preempting(every=6), directory=bucket, keep=keep)
    assert_same(result, launch(script(), tmp_path / "plain"))
    repository = Repository(open_store(bucket))
    best = min(
        repository.summaries(repository.commits()), key=lambda each: each.notes.metrics.get("val_loss", 9)
    )
    assert f"step={best.commit.step}." in result["best"]


def scoring(*losses, kind=callbacks.ModelCheckpoint, monitor="val_loss", **saving):
    """Return a script whose epochs have these validation losses, and which keeps only the best file."""

    class Scored(Classifier):
        def validation_step(self, rows, index):
            self.log("val_loss", float(losses[self.current_epoch]))

    return script(Scored, callbacks=lambda: [kind(monitor=monitor, **saving)], max_epochs=len(losses))


class Aging(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("age", float(trainer.global_step))


def with_the_first_as_best(*arguments, others=list, **options):
    best = lambda: [*others(), Aging(), callbacks.ModelCheckpoint(monitor="age")]  # noqa: E731
    return script(*arguments, callbacks=best, **options)


def in_file(path):
    saved = torch.load(path, weights_only=False)
    slots = [each["state"] for each in saved["optimizer_states"]]
    loaders = saved["loops"]["fit_loop"]["state_dict"].get("combined_loader", ())
    counts = saved["epoch"], saved["global_step"], saved.get("scale", 0)
    return counts, saved["state_dict"], slots, [each["position"] for each in loaders]


FIRST_IS_BEST = {
    "stock": with_the_first_as_best(),
    "in mid-accumulation": with_the_first_as_best(accumulate_grad_batches=2, val_check_interval=3),
    "a loader with a position": with_the_first_as_best(loader=OwnPosition),
    "in mid-epoch": with_the_first_as_best(val_check_interval=2),
    "at the last batch": with_the_first_as_best(check_val_every_n_epoch=2),
    "hooks that add a group": with_the_first_as_best(Curriculum),
    "moving average": with_the_first_as_best(others=averaging),
    "weight averaging": with_the_first_as_best(others=lambda: [callbacks.StochasticWeightAveraging(0.01, 2)]),
    "asynchronous": with_the_first_as_best(plugins=lambda _: AsyncCheckpointIO()),
}


@pytest.mark.parametrize(
    "train",
    [
        pytest.param(each, id=name, marks=[pytest.mark.slow] * (name != "stock"))
        for name, each in FIRST_IS_BEST.items()
    ],
)
def test_a_best_file_that_went_with_a_host_is_written_again(tmp_path, directory, caplog, train):
    expected, own = launch(train, tmp_path / "plain"), tmp_path / "own"
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=10), directory=directory, keep=1)
    shutil.rmtree(next(own.rglob("checkpoints")))
    assert_same(launch(train, own, directory=directory, keep=1), expected)
    files = (each / expected["best"] for each in (own, tmp_path / "plain"))
    torch.testing.assert_close(*map(in_file, files), rtol=0, atol=0)
    assert [
        each.message for each in caplog.records if each.name == "reknit" and each.levelname != "INFO"
    ] == []


@pytest.mark.parametrize("filename", [None, pytest.param("best", marks=pytest.mark.slow)])
def test_all_lost_files_of_the_top_k_are_written_again(tmp_path, directory, caplog, filename):
    train, own = scoring(4, 2, 3, 1, 5, save_top_k=3, filename=filename), tmp_path / "own"
    expected = launch(train, tmp_path / "plain")
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=18), directory=directory, keep=1)
    shutil.rmtree(next(own.rglob("checkpoints")))
    assert_same(launch(train, own, directory=directory, keep=1), expected)
    assert len(expected["files"]) == 3
    for name in expected["files"]:
        torch.testing.assert_close(in_file(own / name), in_file(tmp_path / "plain" / name), rtol=0, atol=0)
    assert "lost" not in caplog.text
    assert sorted(set(steps_in(directory))) == [8, 12, 16, 20]


def two_rankings():
    return [callbacks.ModelCheckpoint(monitor="age", mode="max", filename="oldest-{step}", every_n_epochs=2)]


def test_the_best_files_of_all_callbacks_outlive_a_keep_with_another_best(tmp_path, directory):
    train, own = with_the_first_as_best(others=two_rankings, max_epochs=4), tmp_path / "own"
    expected, keep = launch(train, tmp_path / "plain"), reknit.Keep(1, best="spread", mode="max")
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=14), directory=directory, keep=keep)
    shutil.rmtree(next(own.rglob("checkpoints")))
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=15), directory=directory, keep=keep)
    assert sorted(in_file(each)[0][1] for each in own.rglob("*.ckpt")) == [4, 8]
    assert_same(launch(train, own, directory=directory, keep=keep), expected)
    assert 8 not in steps_in(directory)


@pytest.mark.parametrize("plugin", [list, pytest.param(AsyncCheckpointIO, marks=pytest.mark.slow)])
def test_a_best_file_that_the_user_has_edited_is_kept(tmp_path, directory, plugin):
    train, own = with_the_first_as_best(plugins=lambda _: plugin()), tmp_path / "own"
    expected = launch(train, tmp_path / "plain")
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=10), directory=directory)
    (own / expected["best"]).write_text("an edit")
    assert_same(launch(train, own, directory=directory), expected)
    assert [each.read_text() for each in own.rglob("*.ckpt.replaced-*")] == ["an edit"]


@pytest.mark.slow
def test_a_rollback_finds_the_best_model_of_its_step(tmp_path, directory):
    own, options = tmp_path / "own", {"keep": reknit.Keep(1, every=6)}
    with pytest.raises(SystemExit):
        launch(scoring(2, 3, 1), own, preempting(every=6), directory=directory, **options)
    launch(scoring(2, 3, 1), own, directory=directory, **options)
    rollback = CliRunner().invoke(app, ["checkpoints", "rollback", str(directory), "--step", "6"])
    assert rollback.exit_code == 0, rollback.output
    expected = launch(train := scoring(2, 3, 3), tmp_path / "plain")
    del expected["files"]  # What the abandoned steps wrote may stay.
    assert_same(launch(train, own, directory=directory, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("a lost step's model")])
def test_a_best_file_that_a_second_fit_has_carried_over_is_written_again(tmp_path, directory, lose):
    def train(folder, attach):
        module = Classifier()
        attach(trainer := make_trainer(folder, [Aging(), callbacks.ModelCheckpoint(monitor="age")]))
        for trainer.fit_loop.max_epochs in 2, 4:
            trainer.fit(module, shuffled()(), DataLoader(Rows(3), 3))
        return outcome(trainer, folder)

    expected, own = launch(train, tmp_path / "plain"), tmp_path / "own"
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=14), directory=directory, keep=1)
    lose(own / expected["best"])
    assert_same(launch(train, own, directory=directory, keep=1), expected)
    files = (each / expected["best"] for each in (own, tmp_path / "plain"))
    torch.testing.assert_close(*map(in_file, files), rtol=0, atol=0)


def test_restarts_leave_no_log_folders_behind(tmp_path, directory, monkeypatch):
    at_exit = []
    monkeypatch.setattr(atexit, "register", lambda *call: at_exit.append(functools.partial(*call)))
    interrupted(script(max_epochs=2), tmp_path, preempting(every=3), directory=directory)
    at_exit[-1]()  # The earlier processes were killed.
    assert [each.name for each in (tmp_path / "lightning_logs").iterdir()] == ["version_0"]


def lose_the_checkpoint_of(step, directory):
    [commit] = [each for each in Repository(open_store(directory)).commits() if each.step == step]
    (directory / commit.key).unlink()


class Dying(callbacks.ModelCheckpoint):
    """Fails once it has written the second epoch's file, before the run has saved."""

    state_key = callbacks.ModelCheckpoint(monitor="val_loss").state_key

    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        if trainer.current_epoch == 1:
            raise Killed


def test_a_best_file_that_a_lost_launch_has_overwritten_is_written_again(tmp_path, directory):
    with pytest.raises(Killed):
        launch(scoring(2, 1, kind=Dying, filename="best"), tmp_path / "own", directory=directory)
    train = scoring(2, 3, filename="best")  # The lost epoch turns out worse the second time.
    assert_same(launch(train, tmp_path / "own", directory=directory), launch(train, tmp_path / "plain"))


@pytest.mark.slow
@pytest.mark.parametrize(("losses", "best_step"), [((3, 2, 1), 12), ((3, 4, 5), 4)])
def test_a_copy_of_a_run_with_a_folder_of_its_own_leaves_the_originals_best_file(
    tmp_path, directory, losses, best_step
):
    def train(name, run, *faults, losses=(3, 2, 1)):
        scored = scoring(*losses, filename="best", dirpath=tmp_path / name, enable_version_counter=False)
        return launch(scored, tmp_path, *faults, directory=run)

    with pytest.raises(SystemExit):
        train("first", directory, preempting(every=6))
    copied = shutil.copytree(directory, tmp_path / "copied")
    train("first", directory)
    best = (tmp_path / "first/best.ckpt").read_bytes()
    assert train("second", copied, losses=losses)["best"] == "second/best.ckpt"
    assert (tmp_path / "first/best.ckpt").read_bytes() == best
    assert in_file(tmp_path / "second/best.ckpt")[0][1] == best_step


@pytest.mark.slow
def test_a_best_file_that_cannot_be_written_again_leaves_training_as_it_was(tmp_path, directory):
    train, own = with_the_first_as_best(Curriculum), tmp_path / "own"
    expected, keep = launch(train, tmp_path / "plain"), reknit.Keep(1, best="age", mode="max")
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=10), directory=directory, keep=keep)
    away = (own / expected["best"]).rename(tmp_path / "away")
    lose_the_checkpoint_of(4, directory)
    with pytest.raises(reknit.CheckpointError, match="is gone"):
        launch(train, own, directory=directory, keep=keep)
    away.rename(own / expected["best"])
    assert launch(train, own, directory=directory, keep=keep)["weights"] == expected["weights"]


@pytest.mark.slow
def test_the_best_file_of_a_finished_fit_is_there_for_the_next(tmp_path, directory):
    def train(folder, attach):
        first, module = FIRST_IS_BEST["stock"](folder / "first", attach), Classifier()
        module.load_state_dict(torch.load(folder / "first" / first["best"], weights_only=False)["state_dict"])
        attach(trainer := make_trainer(folder / "second", max_epochs=5))
        trainer.fit(module, shuffled()(), DataLoader(Rows(3), 3))
        return first | {"second": outcome(trainer, folder / "second")}

    options = {"directory": directory, "keep": 1}
    with pytest.raises(SystemExit):
        launch(train, tmp_path / "own", preempting(every=14), **options)
    shutil.rmtree(next((tmp_path / "own/first").rglob("checkpoints")))
    assert_same(launch(train, tmp_path / "own", **options), launch(train, tmp_path / "plain"))


@pytest.mark.slow
def test_saves_before_the_first_validation_give_no_warning(tmp_path, directory, caplog):
    launch(script(max_epochs=1), tmp_path, directory=directory, save_every=1, keep=1)
    assert "kept as the best" not in caplog.text


@pytest.mark.slow
def test_a_best_model_that_went_with_a_host_is_not_missed_once_it_is_beaten(tmp_path, directory):
    train = scoring(2, 3, 1)
    with pytest.raises(SystemExit):
        launch(train, tmp_path / "own", preempting(every=6), directory=directory)
    shutil.rmtree(next(tmp_path.rglob("checkpoints")))
    assert_same(launch(train, tmp_path / "own", directory=directory), launch(train, tmp_path / "plain"))


@pytest.mark.slow
@pytest.mark.parametrize("losses", [(2, 1, 3), (2, 3, 3)])
def test_after_a_rollback_the_best_model_is_that_of_the_lasting_steps(tmp_path, directory, losses):
    launch(scoring(2, 1, 3), tmp_path / "own", directory=directory, keep=None)
    rollback = CliRunner().invoke(app, ["checkpoints", "rollback", str(directory), "--step", "4"])
    assert rollback.exit_code == 0, rollback.output
    expected = launch(train := scoring(*losses), tmp_path / "plain")
    result = launch(train, tmp_path / "own", directory=directory)
    assert set(result["files"]) >= set(expected.pop("files"))  # What the abandoned steps wrote may stay.
    assert_same(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["put back", "no monitor"])
def test_a_best_model_that_is_gone_for_good_is_an_error_with_remedies_that_work(tmp_path, directory, remedy):
    train, own = scoring(1, 2, 3, filename="best"), tmp_path / "own"
    expected, keep = launch(train, tmp_path / "plain"), reknit.Keep(1, best="val_loss", mode="max")
    with pytest.raises(SystemExit):
        launch(train, own, preempting(every=10), directory=directory, keep=keep)
    away = (own / expected["best"]).rename(tmp_path / "away")
    lose_the_checkpoint_of(4, directory)
    for fate in "is gone", "has been overwritten":
        with pytest.raises(reknit.CheckpointError, match=rf"best.ckpt {fate}.* val_loss 1\..*of step 4"):
            launch(train, own, directory=directory, keep=keep)
        assert steps_in(directory)[-1] == 12
        (own / expected["best"]).write_text("another model")
    if remedy == "put back":
        away.rename(own / expected["best"])
        assert_same(launch(train, own, directory=directory), expected)
    else:
        result = launch(scoring(1, 2, 3, monitor=None), own, directory=directory)
        assert result["weights"] == expected["weights"]


@pytest.mark.parametrize("name", ["PearsonCorrCoef", "ConcordanceCorrCoef", "NormalizedRootMeanSquaredError"])
def test_the_ranks_moments_are_joined_to_those_of_one_process(name):
    whole, *ranks = (getattr(torchmetrics.regression, name)(num_outputs=2) for _ in range(5))
    rows = torch.randn(2, 12, 2, generator=torch.Generator().manual_seed(0)) + 3
    for metric, part in zip(ranks, rows.split([2, 3, 7], dim=1), strict=False):  # The last has had no batch.
        metric.update(*part), whole.update(*part)
    for attribute, reduction in whole._reductions.items():
        if not (reduction or "abs_dev" in attribute):  # That one only decides on a warning.
            value = joined(whole, attribute, lambda name: [getattr(each, name) for each in ranks])
            torch.testing.assert_close(value, getattr(whole, attribute))


def test_a_frozen_base_is_written_once(tmp_path, directory):
    class Large(FrozenBase):
        def __init__(self):
            super().__init__()
            self.base = torch.nn.Linear(1000, 1000).requires_grad_(False)

    interrupted(script(Large), tmp_path / "own", preempting(every=4), directory=directory, keep=None)
    assert len(steps_in(directory)) >= 3
    assert 4e6 < sum(each.stat().st_size for each in directory.rglob("*.pack")) < 5e6


@pytest.mark.slow
def test_further_state_comes_back(tmp_path, directory):
    for expected in 1, 2:
        state = {"epochs": 0}
        counting = callbacks.LambdaCallback(
            on_train_epoch_end=lambda *_, state=state: state.update(epochs=state["epochs"] + 1)
        )
        train = script(callbacks=lambda each=counting: [each], max_epochs=expected)
        launch(train, tmp_path, directory=directory, state=state)
        assert state == {"epochs": expected}


@pytest.mark.slow
def test_a_run_that_ran_out_of_time_goes_on_when_it_is_given_more(tmp_path, directory):
    assert (
        launch(script(max_time={"seconds": 0.001}, min_steps=2), tmp_path, directory=directory)["progress"][0]
        < 12
    )
    assert launch(script(max_time={"days": 1}), tmp_path, directory=directory)["progress"][0] == 12


class Replacing(Classifier):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class Iterating(Classifier):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0], 0)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (script(strategy="ddp_spawn"), "ddp_spawn"),
        (script(Iterating), "dataloader_iter"),
        (script(Replacing), "replaced an optimizer"),
    ],
)
def test_what_would_not_resume_is_refused_by_name(tmp_path, directory, train, message):
    with pytest.raises(reknit.ConfigError, match=message):
        launch(train, tmp_path, directory=directory)


def test_an_unsupported_strategy_is_refused_by_name(tmp_path):
    trainer, name = make_trainer(tmp_path), "XLAStrategy"
    trainer._accelerator_connector.strategy = object.__new__(getattr(pl.strategies, name))
    with pytest.raises(reknit.ConfigError, match=f"does not support {name}"):
        reknit.lightning.attach(trainer)


def test_a_lightning_that_reknit_does_not_know_is_an_error(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(CSVLogger, "__init__", lambda self, folder: None)
        with pytest.raises(reknit.ConfigError, match=r"needs `CSVLogger._version`"):
            reknit.lightning.attach(trainer)
    del trainer.fit_loop.epoch_loop._batches_that_stepped
    with pytest.raises(reknit.ConfigError, match=r"needs `\w+EpochLoop._batches_that_stepped`"):
        reknit.lightning.attach(trainer)
    monkeypatch.setattr(pl, "__version__", "2.3.3")
    with pytest.raises(reknit.ConfigError, match=r"2.3.3 is too old. reknit supports Lightning 2.4 to"):
        reknit.lightning.attach(trainer)
    with pytest.raises(reknit.ConfigError, match="not a Classifier"):
        reknit.lightning.attach(Classifier())
