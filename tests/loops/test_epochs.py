"""Epoch loops end as they do without reknit, when every step and every epoch's end is interrupted."""

import gc
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from tqdm import tqdm

import reknit
from reknit.checkpoint.repository.repository import Repository
from reknit.storage import open_store
from reknit.torch import Batches
from reknit.worker.session import Session

from support.interrupting import interrupted, new_process, undisturbed


class Augmented(torch.utils.data.Dataset):
    loads = 0

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        Augmented.loads += 1
        return torch.rand(2) + index + random.random() + np.random.random() + self.rng.random()


class OwnOrder(torch.utils.data.Sampler):
    def __init__(self):
        self.rng, self.passes = random.Random(0), 0

    def __iter__(self):
        self.passes += 1
        return iter([(each + self.passes) % 10 for each in self.rng.sample(range(10), 10)])

    def __len__(self):
        return 10


def stateful(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Augmented(), 3, shuffle=True, **options)


def stream(*, shuffle=False, **options):
    import datasets

    rows = datasets.Dataset.from_dict({"x": [[float(n), 1.0] for n in range(10)]}).to_iterable_dataset(2)
    rows = rows.shuffle(0, buffer_size=4) if shuffle else rows
    return DataLoader(rows, 3, collate_fn=lambda each: torch.tensor([row["x"] for row in each]), **options)


def prepared(*, ranks=2, is_stateful=False, **options):
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(Augmented(), 3, shuffle=True, **options)
    return prepare_data_loader(
        loader, num_processes=ranks, process_index=ranks - 1, use_stateful_dataloader=is_stateful
    )


def asked_for_its_state():
    (loader := stateful()).state_dict()
    return loader


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "own generator": lambda: DataLoader(
        Augmented(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "own sampler": lambda: DataLoader(Augmented(), 3, sampler=OwnOrder()),
    "weighted": lambda: DataLoader(Augmented(), 3, sampler=WeightedRandomSampler(range(1, 11), 10)),
    "distributed": lambda: DataLoader(data := Augmented(), 2, sampler=DistributedSampler(data, 2, 1)),
    "unbatched": lambda: DataLoader(Augmented(), None, sampler=[3, 1, 2]),
    "workers": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(
        Augmented(), 2, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "stateful": stateful,
    "stateful workers": lambda: stateful(num_workers=2),
    "stream": stream,
    "shuffled stream": lambda: stream(shuffle=True),
    "stream in workers": lambda: stream(shuffle=True, num_workers=2),
    "accelerate": prepared,
    "accelerate workers": lambda: prepared(num_workers=2),
    "accelerate stateful": lambda: prepared(is_stateful=True),
    "accelerate stateful alone": lambda: prepared(is_stateful=True, ranks=1),
    "accelerate stateful workers": lambda: prepared(is_stateful=True, num_workers=1),
    "accelerate stateful persistent": lambda: prepared(
        is_stateful=True, num_workers=1, persistent_workers=True
    ),
    "asked for its state": asked_for_its_state,
    "Batches": lambda: Batches(torch.randn(12, 2), global_batch_size=4, shuffle=True, epochs=1),
    "list": lambda: list(torch.randn(3, 4, 2)),
}


def script(make_loader, per_step=1):
    def train(enter, fault):
        loader, model = make_loader(), torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=2)
        state = {"model": model, "optimizer": optimizer, "warm_up": warm_up, "seen": [], "validated": []}
        with enter(state) as run:
            for epoch in run.epochs(3):
                model.train()
                noise = torch.rand(())
                state["seen"].append(f"epoch {epoch}")
                for index, x in enumerate(run.batches(loader, per_step=per_step)):
                    fault()
                    (loss := (model(x) - noise).square().mean()).backward()
                    state["seen"].append((index, x.sum().item()))
                    if index % 2:
                        optimizer.step()
                        optimizer.zero_grad()
                model.eval()
                state["validated"].append((epoch, torch.rand(()).item(), bool(loss > 0)))
                fault()
                warm_up.step()
        return state["seen"], state["validated"], model[1].weight.tolist()

    return train


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loader", LOADERS)
def test_any_loader_gives_the_batches_and_the_weights_that_it_gives_without_reknit(directory, loader):
    result, processes = interrupted(train := script(LOADERS[loader]), directory, "preempt")
    assert result == undisturbed(train)
    assert processes > 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("loader", "per_step"), [("shuffled", 1), ("shuffled", 3), ("Batches", 2), ("stream", 3)]
)
def test_kills_change_nothing_either(directory, loader, per_step):
    result, processes = interrupted(train := script(LOADERS[loader], per_step), directory, "kill")
    assert result == undisturbed(train)
    assert processes > 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loader", LOADERS)
def test_kills_change_nothing_with_any_loader(directory, loader):
    assert interrupted(train := script(LOADERS[loader]), directory, "kill")[0] == undisturbed(train)


def test_records_are_a_loader_too(directory, tmp_path):
    (path := tmp_path / "rows.txt").write_text("".join(f"{number}\n" for number in range(6)))

    def train(enter, fault):
        records = reknit.Records(path, global_batch_size=2, shuffle=True, epochs=1)
        with enter(state := {"seen": []}) as run:
            for _ in run.epochs(2):
                for batch in run.batches(records):
                    fault()
                    state["seen"] += map(int, batch)
        return state["seen"]

    seen, processes = interrupted(train, directory, "preempt")
    assert (seen, sorted(seen), processes) == (undisturbed(train), sorted([*range(6)] * 2), 7)


def test_a_pass_that_cannot_be_divided_anew_is_refused_at_another_size(directory, monkeypatch):
    def first_batch():
        new_process(directory)
        with reknit.Run({}, directory=directory) as run:
            next(run.batches(DataLoader(range(6), shuffle=True)))

    first_batch()
    monkeypatch.setattr(Session, "world_size", 2)
    with pytest.raises(reknit.StateError, match="cannot be divided anew"):
        first_batch()


def test_skipped_samples_are_not_loaded(directory):
    Augmented.loads = 0
    interrupted(script(LOADERS["shuffled"]), directory, "preempt")
    assert Augmented.loads == 30


def two_loaders_and_a_limit(enter, fault):
    loaders = [DataLoader(Augmented(), 2, shuffle=True) for _ in range(2)]
    with enter(state := {"w": np.zeros(1), "seen": []}) as run:
        for _ in run.epochs(2):
            for loader in loaders:
                state["w"] *= 0.5
                for index, x in enumerate(run.batches(loader)):
                    fault()
                    state["w"] += x.sum().item()
                    state["seen"].append(index)
                    if index == 2:
                        break
    return state["w"].tolist(), state["seen"]


def own_epoch_loop(enter, fault):
    loader = DataLoader(Augmented(), 4, shuffle=True)
    with enter(state := {"w": np.zeros(1)}) as run:
        for _ in range(3):
            for x in run.batches(loader):
                fault()
                state["w"] += x.sum().item()
            state["w"] *= torch.rand(()).item()
    return state["w"].tolist()


def loader_for_each_epoch(enter, fault):
    data = Augmented()
    with enter(state := {"seen": []}) as run:
        for _ in run.epochs(3):
            rows = np.random.permutation(10)[:6].tolist()
            for x in run.batches(DataLoader(range(10), 2, sampler=rows)):
                fault()
                state["seen"].append((x.tolist(), len(data)))
    return state["seen"]


def lasting_generator_and_rare_sampler(enter, fault):
    generator, rare = (
        torch.Generator().manual_seed(1),
        DataLoader(range(4), 2, sampler=DistributedSampler(range(4), 1, 0)),
    )
    with enter(state := {"seen": []}) as run:
        for epoch in run.epochs(5):
            for x in run.batches(DataLoader(range(4), 2, shuffle=True, generator=generator)):
                fault()
                state["seen"].append(x.tolist())
            if epoch % 2 == 0:
                for x in run.batches(rare):
                    state["seen"].append(x.tolist())
    return state["seen"]


def two_kinds_of_validation(enter, fault):
    direct, model = DataLoader(range(2), num_workers=1, persistent_workers=True), torch.nn.Linear(1, 1)
    with enter(state := {"model": model, "seen": []}) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(3)):
                fault()
                state["seen"].append(torch.rand(()).item())
            total = len(list(direct))
            with torch.no_grad():
                for each in run.batches(range(3)):
                    fault()
                    total += each
            state["seen"].append(total)
    return state["seen"]


def stateful_validation(enter, fault):
    from accelerate.data_loader import prepare_data_loader

    direct = prepare_data_loader(DataLoader(range(2)), num_processes=1, use_stateful_dataloader=True)
    with enter(state := {"seen": []}) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(2)):
                fault()
            state["seen"].append((len(list(direct)), torch.rand(()).item()))
    return state["seen"]


def augmented_validation(enter, fault):
    shared = torch.Generator().manual_seed(1)
    loader = DataLoader(Augmented(), 5, shuffle=True, generator=shared)
    direct = [
        DataLoader(Augmented(), 5, shuffle=True, generator=each) for each in (shared, torch.Generator())
    ]
    with enter(state := {"seen": []}) as run:
        for _ in run.epochs(3):
            for x in run.batches(loader):
                fault()
                state["seen"].append(x.tolist())
            state["seen"] += [x.tolist() for each in direct for x in each]
    return state["seen"]


def mixed_precision_with_an_average_and_a_plateau(enter, fault):
    loader = DataLoader(data := torch.randn(16, 2), 4, sampler=DistributedSampler(data, 1, 0))
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.1))
    optimizer, average = (
        torch.optim.AdamW(model.parameters(), 0.01),
        torch.optim.swa_utils.AveragedModel(model),
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=3)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    state = {"model": model, "optimizer": optimizer, "average": average, "scaler": scaler, "plateau": plateau}
    with enter(state) as run:
        for _ in run.epochs(3):
            for index, x in enumerate(run.batches(loader, per_step=2)):
                fault()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(x).square().mean()
                scaler.scale(loss).backward()
                if index % 2:
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                    average.update_parameters(model)
            with torch.no_grad():
                plateau.step(model.eval()(data).square().mean())
            model.train()
    tensors = [each.tolist() for part in (model, average) for each in part.state_dict().values()]
    return tensors, scaler.get_scale(), optimizer.param_groups[0]["lr"]


SHAPES = [
    mixed_precision_with_an_average_and_a_plateau,
    two_loaders_and_a_limit,
    own_epoch_loop,
    loader_for_each_epoch,
]
SHAPES += [lasting_generator_and_rare_sampler, two_kinds_of_validation, stateful_validation]


def with_progress(rows):
    seen = 0
    for row in rows:
        yield row
        if (seen := seen + 1) % 2 == 0:
            print(f"{seen} of {len(rows)}")


def counted_around_progress_bars(enter, fault):
    state = {"seen": []}
    with enter(state) as run:
        for epoch in run.epochs(2):
            for index, x in enumerate((with_progress, tqdm)[epoch](run.batches(range(4))), start=1):
                fault()
                state["seen"].append((index, x))
    return state


SHAPES += [augmented_validation, counted_around_progress_bars]


@pytest.mark.parametrize(
    ("train", "how"), [*itertools.product(SHAPES, ["preempt"]), *itertools.product(SHAPES[:3], ["kill"])]
)
def test_other_shapes_of_the_loop(directory, train, how):
    result, processes = interrupted(train, directory, how)
    assert result == undisturbed(train)
    assert processes > 3


def until_two(rows):
    for row in rows:
        if row == 2:
            break
        yield row


def after_a_header(rows):
    yield "header"
    for row in rows:  # noqa: UP028
        yield row


@pytest.mark.parametrize(
    "wrap",
    [
        lambda each: itertools.islice(each, 2),
        lambda each: enumerate(x for x in each if x),
        lambda each: enumerate(x for x in each for _ in range(2)),
        lambda each: enumerate(x for part in (each, each) for x in part),
        lambda each: enumerate(x for x in filter(None, each)),
        lambda each: enumerate(until_two(each)),
        lambda each: enumerate(after_a_header(each)),
        lambda each: zip("ab", each, strict=False),
    ],
)
def test_a_count_that_would_start_anew_is_refused(directory, wrap):
    with (
        pytest.raises(reknit.ConfigError, match="would start anew"),
        reknit.Run({}, directory=directory) as run,
    ):
        list(wrap(run.batches([1, 2, 3])))


def test_metrics_go_with_the_weights_that_were_measured(directory):
    def with_epochs(run, train):
        for _ in run.epochs(3):
            for _ in run.batches(range(4)):
                train()
            run.save(metrics={"loss": abs(run.step - 8)})

    def with_advance(run, train):
        for epoch in range(run.step // 4, 3):
            for _ in range(run.step, 4 * epoch + 4):
                train()
                run.advance()
            run.save(metrics={"loss": abs(run.step - 8)})

    for loop in with_epochs, with_advance:
        state, folder = {"n": 0}, directory / loop.__name__
        with reknit.Run(state, directory=folder, keep=reknit.Keep(1, best="loss")) as run:
            loop(run, lambda: state.update(n=state["n"] + 1))  # noqa: B023
        assert (reknit.Checkpoints(folder).restore(state, step="best"), state["n"]) == (8, 8)


def test_a_later_command_goes_on_after_early_stopping(directory):
    trained = []
    for last in 1, 3:
        new_process(directory)
        with reknit.Run({}, directory=directory) as run:
            epochs = run.epochs(10)  # As under a progress bar, a `break` does not close it.
            for epoch in epochs:
                for batch in run.batches("ab"):
                    trained.append((epoch, batch))
                if epoch == last:
                    break
    assert trained == list(itertools.product(range(4), "ab"))


def test_workers_that_began_before_the_run_are_refused_if_they_cannot_be_had_again(directory):
    def first_batch(seed):
        new_process(directory), torch.manual_seed(seed)
        loader = prepared(is_stateful=True, num_workers=1)
        with reknit.Run({}, directory=directory) as run:
            next(run.batches(loader))

    first_batch(0)
    with pytest.raises(reknit.StateError, match="now draws another"):
        first_batch(1)


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_prepared_loader_in_the_state_is_refused(directory, is_stateful):
    from accelerate.data_loader import prepare_data_loader

    loader = prepare_data_loader(DataLoader(range(6)), use_stateful_dataloader=is_stateful)
    with pytest.raises(reknit.StateError, match=r"Accelerate.*run.batches"):
        reknit.Run({"data": loader}, directory=directory).__enter__()


def test_the_last_step_keeps_the_metric_that_was_measured_on_it(directory):
    with reknit.Run(state := {"trained": 0}, directory=directory) as run:
        for _ in range(3):
            state["trained"] += 1
            run.advance()
            run.save(metrics={"loss": run.step})
    assert Repository(open_store(directory)).newest().notes.metrics == {"loss": 3}


@pytest.mark.parametrize("how", ["preempt", "kill"])
@pytest.mark.parametrize("seen", [[1, 2, 3, 1, 2], [1, 2, 3, 1, 2, 3]])
def test_the_rest_of_a_stopped_epoch_runs_once_though_the_stop_is_interrupted(directory, how, seen):
    def train(enter, fault):
        validated = []
        with enter(state := {"seen": [], "scores": []}) as run:
            for epoch in run.epochs(3):
                for batch in run.batches([1, 2, 3]):
                    state["seen"].append(batch)
                    fault()
                    if state["seen"] == seen:
                        run.stop()
                fault()
                state["scores"].append(sum(state["seen"]))
                validated.append(epoch)
        return state, validated

    expected = {"seen": seen, "scores": [6, sum(seen)]}, [0, 1]
    assert interrupted(train, directory, how)[0] == expected
    new_process(directory)
    assert train(lambda state: reknit.Run(state, directory=directory), lambda: None) == expected


def test_a_break_ends_the_pass_at_once_and_not_at_some_later_collection(directory):
    def batches():
        try:
            yield from range(3)
        finally:
            events.append("closed")

    class Loader:
        def __iter__(self):
            return batches()

    events = []
    gc.disable()
    try:
        with reknit.Run({}, directory=directory) as run:
            for _ in run.epochs(2):
                for _ in run.batches(Loader()):
                    break
                events.append("left")
    finally:
        gc.enable()
    assert events == ["closed", "left"] * 2


def test_a_variable_that_is_back_at_its_first_value_does_not_get_the_one_from_the_epochs_start(directory):
    def train(enter, fault):
        patience, begun = 0, 0
        with enter(state := {"seen": []}) as run:
            for _ in run.epochs(2):
                begun += 1
                for batch in run.batches(range(4)):
                    fault()
                    state["seen"].append((patience, begun))
                    patience, begun = (patience + 1, begun) if batch else (0, 0)
        return state["seen"]

    assert interrupted(train, directory, "preempt") == (undisturbed(train), 9)
