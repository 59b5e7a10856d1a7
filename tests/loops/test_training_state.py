"""What PyTorch training reads, and no `state_dict` has, comes back too."""

import re

import pytest
import torch
from torch.optim import lr_scheduler

import reknit

from support.interrupting import interrupted, new_process, undisturbed


def loop(make, step, total=7):
    def train(enter, fault):
        model = make()
        optimizer = torch.optim.SGD(model[-1].parameters(), 0.01, momentum=0.9)
        with enter({"model": model, "optimizer": optimizer}) as run:
            for number in run.steps(total):
                fault()
                step(model, optimizer, number)
        return {name: each.tolist() for name, each in model.state_dict().items()}

    return train


def two_layers():
    return torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1))


def backward(model):
    model(torch.randn(4, 2)).square().mean().backward()


def accumulate(model, optimizer, number):
    backward(model)
    if number % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()


def never_zero(model, optimizer, number):
    backward(model)
    optimizer.step()


def plain(model, optimizer, number):
    optimizer.zero_grad()
    never_zero(model, optimizer, number)


def thaw(model, optimizer, number):
    if number == 3:
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
    plain(model, optimizer, number)


def sparse(model, optimizer, number):
    model(torch.randint(5, (3,))).square().sum().backward()
    if number % 3 == 2:
        optimizer.param_groups[0]["momentum"] = 0
        optimizer.step()
        optimizer.zero_grad()


class Remembers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.empty(0, 2))
        self.register_buffer("first", None)

    def forward(self, x):
        self.queue, self.first = torch.cat([self.queue, x[:1]]), x if self.first is None else self.first
        return x + self.queue.mean() + self.first


def growing():
    observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    return torch.nn.Sequential(Remembers(), observer, torch.nn.LazyBatchNorm1d(), torch.nn.LazyLinear(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "step"),
    [
        (two_layers, accumulate),
        (two_layers, never_zero),
        (two_layers, thaw),
        (growing, plain),
        (lambda: torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=True)), sparse),
    ],
)
def test_it_ends_as_without_reknit(directory, make, step):
    assert interrupted(train := loop(make, step), directory, "preempt") == (undisturbed(train), 8)


def test_gradients_that_a_step_has_used_are_not_saved(directory):
    loop(two_layers, plain)(lambda state: reknit.Run(state, directory=directory), lambda: None)
    [shard] = directory.glob("shards/*")
    assert b"gradients/model" not in shard.read_bytes()


SCHEDULES = {
    "none": lambda optimizer, total: None,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total),
    "function": lambda optimizer, total: lr_scheduler.LambdaLR(
        optimizer, lambda step: max(0, 1 - step / total)
    ),
    "plateau": lambda optimizer, total: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5),
    "chained": lambda optimizer, total: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, total)]
    ),
    "warm-up": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, total)],
        [2],
    ),
}


def rates(directory, schedule, rate, total, *, by_hand=False, **options):
    new_process(directory)
    optimizer = torch.optim.AdamW(torch.nn.Linear(1, 1).parameters(), rate, weight_decay=rate)
    scheduler, _seen = SCHEDULES[schedule](optimizer, total), {}
    group = optimizer.param_groups[0]
    with reknit.Run({"optimizer": optimizer, "scheduler": scheduler}, directory=directory, **options) as run:
        for step in run.steps(total):
            group = optimizer.param_groups[0]
            _seen[step] = pytest.approx((group["lr"], group["weight_decay"], group["betas"][0]), rel=1e-12)
            optimizer.step()
            if scheduler:
                scheduler.step(*[1.0][: schedule == "plateau"])
            if by_hand:
                group["lr"] = 0.5
    return _seen


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rate", [1e-2, 1e-4])
def test_an_edit_gives_the_rates_of_a_run_that_had_it_from_the_start(tmp_path, capsys, schedule, rate):
    rates(tmp_path / "edited", schedule, 1e-2, 6)
    edited, fresh = (
        rates(tmp_path / "edited", schedule, rate, 12),
        rates(tmp_path / "fresh", schedule, rate, 12),
    )
    assert {step: each.expected for step, each in edited.items()} == {
        step: fresh[step] for step in range(6, 12)
    }
    assert bool(re.search("weight_decay was 0.01, and is now 0.0001", capsys.readouterr().err)) == (
        rate == 1e-4
    )


def side_by_side(step, warm_up, decay):
    warm_up.step(), decay.step()


def decay_first(step, warm_up, decay):
    decay.step(), warm_up.step()


def one_after_the_other(step, warm_up, decay):
    (warm_up if step < warm_up.total_iters else decay).step()


def decay_by_epoch(step, warm_up, decay):
    warm_up.step()
    if step % 3 == 2:
        decay.step()


def with_a_plateau(step, warm_up, decay):
    warm_up.step(), decay.step(1.0)


def rates_of_two(enter, advance, rate, total, warm_steps=4):
    optimizer, seen = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), rate), []
    warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=warm_steps)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, total, rate / 10)
    if advance is with_a_plateau:
        decay = SCHEDULES["plateau"](optimizer, total)
    with enter({"optimizer": optimizer, "decay": decay, "warm_up": warm_up}) as run:
        for step in run.steps(total):
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            advance(step, warm_up, decay)
    return seen


def launch_with_two(directory, *arguments):
    new_process(directory)
    return rates_of_two(lambda state: reknit.Run(state, directory=directory), *arguments)


@pytest.mark.parametrize(
    "advance", [side_by_side, decay_first, one_after_the_other, decay_by_epoch, with_a_plateau]
)
def test_an_edit_with_several_schedulers_gives_the_rates_of_the_edited_script(directory, advance):
    launch_with_two(directory, advance, 1e-2, 6)
    expected = undisturbed(lambda enter, fault: rates_of_two(enter, advance, 1e-4, 12))
    assert launch_with_two(directory, advance, 1e-4, 12)[-6:] == pytest.approx(expected[6:], rel=1e-12, abs=0)


def test_another_length_of_a_warm_up_that_the_script_has_left_needs_a_choice(directory):
    launch_with_two(directory, one_after_the_other, 1e-2, 6)
    with pytest.raises(reknit.StateError, match="would now have left 'warm_up'"):
        launch_with_two(directory, one_after_the_other, 1e-2, 12, 5)


@pytest.mark.parametrize(("choice", "rate"), [("saved", 0.5), ("script", 1e-4)])
def test_an_edit_that_cannot_be_worked_out_needs_a_choice(directory, choice, rate):
    rates(directory, "none", 1e-2, 3, by_hand=True)
    with pytest.raises(reknit.StateError, match=r'also changed lr in training.*hyperparameters="saved"'):
        rates(directory, "none", 1e-4, 4)
    assert rates(directory, "none", 1e-4, 4, hyperparameters=choice)[3].expected[0] == rate


def test_a_rate_that_a_scheduler_and_the_script_both_set_needs_a_choice(directory):
    rates(directory, "cosine", 1e-2, 3, by_hand=True)
    with pytest.raises(reknit.StateError, match="its schedule alone would give"):
        rates(directory, "cosine", 1e-4, 4)


def test_a_model_that_holds_its_optimizer_is_no_scheduler(directory):
    for rate in 0.1, 0.2:
        new_process(directory)
        model = torch.nn.Linear(1, 1)
        model.optimizer = torch.optim.SGD(model.parameters(), rate)
        with reknit.Run({"model": model, "optimizer": model.optimizer}, directory=directory) as run:
            for _ in run.steps(1):
                torch.nn.init.ones_(model.weight)
    assert (model.weight.item(), model.optimizer.param_groups[0]["lr"]) == (1, 0.2)
