"""`Run` and `run.batches` on what Fabric or Accelerate has prepared, against the same loop without reknit."""

import gc
import itertools
import random
import re
import signal
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

import reknit
from reknit.worker.loops.accelerate_batches import PreparedBatchSampler
from reknit.worker.loops.global_batch import Layout

from support.interrupting import interrupted, new_process, undisturbed


@pytest.fixture(autouse=True)
def _small_heap():
    gc.freeze()
    yield
    gc.unfreeze()


def parts():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2), torch.randn(16, 4)


def with_fabric(enter, fault):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    scaler = torch.amp.GradScaler("cpu", 64, growth_interval=2)
    fabric = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler))
    model, optimizer, schedule, rows = parts()
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, 0)))
    next(iter(loader))  # Fabric counts this as an epoch.
    with enter({"model": model, "optimizer": optimizer, "schedule": schedule}) as run:
        for _ in run.epochs(3):
            for index, batch in enumerate(run.batches(loader, per_step=2)):
                fault()
                fabric.backward(model(batch).square().mean())
                if index % 2:
                    optimizer.step(), optimizer.zero_grad(), schedule.step()
    return [each.tolist() for each in model.parameters()], scaler.get_scale()


def with_accelerate(enter, fault):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, schedule, rows = parts()
    model, optimizer, schedule, loader = accelerator.prepare(
        model, optimizer, schedule, DataLoader(rows, 6, shuffle=True)
    )
    with enter({"model": model, "optimizer": optimizer, "schedule": schedule}) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader, per_step=2):
                fault()
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step(), schedule.step(), optimizer.zero_grad()
    return [each.tolist() for each in model.parameters()], schedule.get_last_lr()


@pytest.mark.parametrize("setting", ["use_stateful_dataloader", "use_seedable_sampler"])
def test_a_second_prepared_loader_goes_on_with_its_next_pass(directory, setting):
    from accelerate import Accelerator, DataLoaderConfiguration

    def train(enter, fault):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**{setting: True}))
        loader, held_out = accelerator.prepare(*(DataLoader(range(5), size, shuffle=True) for size in (2, 5)))
        with enter(state := {"seen": []}) as run:
            for _ in run.epochs(2):
                for rows in run.batches(loader):
                    fault()
                    others = torch.cat(list(held_out)).tolist() if len(state["seen"]) % 2 else None
                    state["seen"].append((rows.tolist(), others, torch.rand(()).item()))
        return state["seen"]

    result, launches = interrupted(train, directory, "preempt")
    assert launches > 3
    assert result == undisturbed(train)


class Shuffling(torch.utils.data.IterableDataset):
    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return iter(self.random.sample(range(12), 12))


def with_a_prepared_stream(enter, fault):
    """Accelerate makes each batch one step early, and this one's noise is from the step's generator."""
    from accelerate import Accelerator

    loader = DataLoader(Shuffling(), 3, collate_fn=lambda rows: torch.tensor(rows) + torch.rand(()))
    loader = Accelerator(cpu=True).prepare(loader)
    with enter(state := {"seen": []}) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                fault()
                state["seen"].append((batch + torch.rand(())).tolist())
    return state["seen"]


@pytest.mark.parametrize("how", ["preempt", "kill"])
@pytest.mark.parametrize("train", [with_fabric, with_accelerate, with_a_prepared_stream])
def test_it_ends_as_without_reknit(directory, train, how):
    result, launches = interrupted(train, directory, how)
    assert launches > 4
    assert result == undisturbed(train)


@pytest.mark.parametrize(
    ("data", "is_seedable", "options"),
    [
        (Shuffling, True, dict),
        (lambda: range(12), True, dict),
        (lambda: range(12), False, dict),
        (lambda: range(12), False, lambda: {"generator": torch.Generator().manual_seed(1)}),
        pytest.param(
            *(lambda: range(12), False, lambda: {"num_workers": 1, "persistent_workers": True}),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_prepared_loader_goes_on_with_other_batches_in_mid_epoch(directory, data, is_seedable, options):
    from accelerate import Accelerator, DataLoaderConfiguration

    seen = []
    for size, last_step in (3, 5), (2, 6), (2, 7), (1, 8), (4, None):
        new_process(directory)
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=is_seedable)
        )
        loader = accelerator.prepare(DataLoader(data(), size, shuffle=data is not Shuffling, **options()))
        with suppress(SystemExit), reknit.Run({}, directory=directory) as run:
            for epoch in run.epochs(3):
                for rows in run.batches(loader):
                    seen += [(epoch, row) for row in rows.tolist()]
                    if run.step + 1 == last_step:
                        signal.raise_signal(signal.SIGTERM)
    assert sorted(seen) == [(epoch, row) for epoch in range(3) for row in range(12)]


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: torch.utils.data.WeightedRandomSampler(range(1, 13), 12),
        lambda: torch.utils.data.SubsetRandomSampler(range(2, 12)),
    ],
)
def test_other_batches_go_on_with_the_samples_that_a_random_sampler_had_drawn(directory, sampler):
    from accelerate import Accelerator

    def prepared(size):
        new_process(directory)
        return Accelerator(cpu=True).prepare(DataLoader(range(12), size, sampler=sampler()))

    seen = []
    for size in 3, 2:
        loader = prepared(size)
        with suppress(SystemExit), reknit.Run({}, directory=directory) as run:
            for rows in run.batches(loader):
                seen += rows.tolist()
                if run.step == 0:
                    signal.raise_signal(signal.SIGTERM)
    assert seen == torch.cat(list(prepared(3))).tolist()


def test_a_stateful_loader_goes_on_with_other_batches_in_its_first_epoch(directory):
    from accelerate import Accelerator, DataLoaderConfiguration

    seen = []
    for size in 3, 2:
        new_process(directory)
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)
        )
        loader = accelerator.prepare(DataLoader(range(12), size, shuffle=True))
        with suppress(SystemExit), reknit.Run({}, directory=directory) as run:
            for rows in run.batches(loader):
                seen += rows.tolist()
                if run.step == 0:
                    signal.raise_signal(signal.SIGTERM)
    assert sorted(seen) == list(range(12))


def test_other_batches_go_on_after_a_short_last_one(directory):
    from accelerate import Accelerator

    seen = []
    for size in 8, 4:
        new_process(directory)
        loader = Accelerator(cpu=True).prepare(DataLoader(range(10), size))
        with suppress(SystemExit), reknit.Run({}, directory=directory) as run:
            for _ in range(2):
                for rows in run.batches(loader):
                    seen += rows.tolist()
                    if run.step == 1:
                        signal.raise_signal(signal.SIGTERM)
    assert seen == [*range(10)] * 2


def test_a_longer_accumulation_still_ends_with_the_runs_step(directory):
    from accelerate import Accelerator

    updates = []
    for size, per_step in (2, 2), (1, 4):
        new_process(directory)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=per_step)
        model, optimizer, _, rows = parts()
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows, size))
        state = {"model": model, "optimizer": optimizer}
        with suppress(SystemExit), reknit.Run(state, directory=directory) as run:
            for _ in run.epochs(1):
                for batch in run.batches(loader, per_step=per_step):
                    with accelerator.accumulate(model):
                        accelerator.backward(model(batch).square().mean())
                        optimizer.step(), optimizer.zero_grad()
                    updates.append(accelerator.sync_gradients)
                    if len(updates) == 2:
                        signal.raise_signal(signal.SIGTERM)
    assert updates == [False, True] + [False, False, False, True] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "steps"), [((), 8), (("--min-hosts", 1), 6)])
def test_fabric_goes_on_with_another_number_of_ranks(launch, directory, flags, steps):
    script = launch.script("""
        import os, sys, lightning, torch, reknit
        fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=int(os.environ["WORLD_SIZE"]))
        fabric.launch()
        fabric.seed_everything(0)
        model = torch.nn.Linear(1, 1)
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(range(12), 2, shuffle=True))
        with reknit.Run({"model": model, "optimizer": optimizer}) as run:
            for epoch in run.epochs(2):
                for rows in run.batches(loader):
                    print("".join(f"row {epoch}:{row}. " for row in rows.tolist()), flush=True)
                    fabric.backward(model(rows[:, None].float()).sum())
                    optimizer.step(), optimizer.zero_grad()
                    if fabric.world_size == 2 and run.step == 3:
                        sys.exit(0)
        print("ended", run.step)
    """)
    flags += "--dir", directory, "--cold"
    output = "".join(launch.run(*flags, "-n", size, script).finish() for size in (2, 1))
    assert f"ended {steps}" in output  # With --min-hosts, the global batch is kept.
    assert sorted(re.findall(r"row (\d:\d+)", output)) == sorted(
        f"{e}:{n}" for e in (0, 1) for n in range(12)
    )


ACCELERATE = """
    import sys, accelerate, torch, reknit
    torch.manual_seed(0)
    accelerator = accelerate.Accelerator(cpu=True)
    ranks, leaves_at = accelerator.num_processes, int(sys.argv[1])
    model = torch.nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader(range(12), 4 // ranks, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with reknit.Run({"model": model, "optimizer": optimizer, "schedule": schedule}) as run:
        for epoch in run.epochs(3):
            if run.step == leaves_at:
                sys.exit(0)
            for rows in run.batches(loader):
                if run.step == leaves_at:
                    sys.exit(0)
                print("".join(f"row {epoch}:{row}. " for row in rows.tolist()), flush=True)
                accelerator.backward(model(rows[:, None].float()).square().mean())
                optimizer.step(), optimizer.zero_grad(), schedule.step()
    print("ended", run.step, [round(each.item(), 4) for each in model.parameters()])
"""


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
def test_accelerate_goes_on_with_another_number_of_ranks(launch, directory, sizes):
    def run(size, leaves_at):
        return launch.run("--dir", directory, "--cold", "-n", size, script, leaves_at).finish()

    script, (first, second) = launch.script(ACCELERATE), sizes
    output = run(first, 1) + run(second, 3) + run(first, 4) + run(second, -1)
    assert "ended 9" in output
    assert sorted(re.findall(r"row (\d:\d+)", output)) == sorted(
        f"{e}:{n}" for e in range(3) for n in range(12)
    )


KEPT = """
    import os, sys, accelerate, torch, reknit
    kind, leaves_at = sys.argv[1], int(sys.argv[2])
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    settings = accelerate.DataLoaderConfiguration(
        use_seedable_sampler=kind == "seedable", split_batches="split" in kind,
        use_stateful_dataloader=kind == "stateful", even_batches=kind not in ("dropping", "uneven"),
        dispatch_batches=True if "dispatched" in kind else None,
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings, gradient_accumulation_steps=2)
    options = {
        "dropping": {"drop_last": True, "num_workers": 1},
        "own generator": {"generator": torch.Generator().manual_seed(1)},
        "dispatched by a generator": {"generator": torch.Generator().manual_seed(1)},
    }
    model, rows = torch.nn.Linear(2, 1), torch.randn(35, 2)
    size = 6 if kind == "split" else 4
    loader = torch.utils.data.DataLoader(rows, size, shuffle=kind != "split", **options.get(kind, {}))

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return iter(rows[worker.id :: 2] if worker else rows)

    if kind == "stream":
        loader = torch.utils.data.DataLoader(Stream(), 3, drop_last=True)
    if kind == "split stream":
        loader = torch.utils.data.DataLoader(Stream(), 6)
    if kind == "stream in workers":
        loader = torch.utils.data.DataLoader(Stream(), 4, num_workers=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.5)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    def train(batch):
        with accelerator.accumulate(model):
            accelerator.backward((model(batch) - batch.square()[:, :1]).square().mean())
            optimizer.step(), schedule.step(), optimizer.zero_grad()

    if leaves_at == 0:
        for epoch in range(4):
            for batch in loader:
                train(batch)
    else:
        with reknit.Run({"model": model, "optimizer": optimizer, "schedule": schedule}) as run:
            for epoch in run.epochs(4):
                for batch in run.batches(loader, per_step=2):
                    train(batch)
                    if run.step + 1 == leaves_at:
                        os.kill(os.getppid(), 15), os.kill(os.getpid(), 15)
    print("weights", *(each for one in model.parameters() for each in one.flatten().tolist()), ".")
    accelerator.end_training()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        *("shuffled", "seedable", "split", "dropping", "own generator", "stateful"),
        *("stream", "stream in workers", "dispatched", "dispatched by a generator", "split stream"),
    ],
)
def test_min_hosts_keeps_accelerates_batches_and_schedule(launch, directory, kind):
    def run(size, leaves_at):
        flags = ("--min-hosts", 1) * bool(leaves_at)
        return launch.run("--dir", directory, "--cold", *flags, "-n", size, script, kind, leaves_at)

    def weights(job):
        return list(map(float, re.search(r"weights (.*?) \.", job.finish())[1].split()))

    script = launch.script(KEPT)
    expected = weights(run(2, 0))
    for size, leaves_at in (2, 1), (3, 3), (1, 7):
        run(size, leaves_at).finish(75)
    assert weights(run(3, -1)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_min_hosts_refuses_ranks_that_end_an_epoch_unevenly(launch, directory):
    flags = "--dir", directory, "--cold", "--min-hosts", 1, "-n", 2
    assert "Pass drop_last=True" in launch.run(*flags, launch.script(KEPT), "uneven", -1).finish(2)


@given(st.integers(1, 30), st.integers(2, 4), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_any_ranks_share_the_batches_that_accelerate_gives(samples, first, ranks, size, drops):
    from accelerate.data_loader import BatchSamplerShard

    batches = torch.utils.data.BatchSampler(range(samples), size, drops)
    expected = [list(BatchSamplerShard(batches, first, rank)) for rank in range(first)]
    samplers = [PreparedBatchSampler(batches, Layout(ranks, size), rank) for rank in range(ranks)]
    for each in samplers:
        each.layout = Layout(first, size)
        assert len(each) == len(list(each)) == len(expected[0])
        assert all(each)
    for number, parts in enumerate(zip(*samplers, strict=True)):
        counted = [part[: each.share_of(number).own] for part, each in zip(parts, samplers, strict=True)]
        assert list(itertools.chain(*counted)) == [index for each in expected for index in each[number]]


def test_a_shuffled_validation_loader_of_several_ranks_goes_on_with_its_generator(directory):
    from accelerate.data_loader import prepare_data_loader

    def train(enter, fault):
        held_out = torch.utils.data.DataLoader(range(8), 2, shuffle=True)
        validation, seen = prepare_data_loader(held_out, num_processes=2, process_index=0), []
        with enter({}) as run:
            for _ in run.epochs(3):
                for _ in run.batches("a"):
                    fault()
                seen += [each.tolist() for each in validation]
        return seen

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)
