"""What the top of the block does to the state, or computes from it, has its effect once."""

import copy

import pytest
import torch
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import reknit
from reknit.worker.undo import Undo

from support.interrupting import interrupted, new_process, undisturbed

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS, TOTAL = torch.arange(8.0).reshape(8, 1), 4


def new_state():
    model = torch.nn.Linear(1, 1)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)}


def update(state, fault, target, rows=ROWS):
    fault()
    state["optimizer"].zero_grad()
    (state["model"](rows) - torch.as_tensor(target).detach()).square().mean().backward()
    state["optimizer"].step()


def weights(state):
    return [each.tolist() for each in state["model"].parameters()]


def on_steps(run, step):
    for _ in run.steps(TOTAL):
        step()


def on_advance(run, step):
    for _epoch in range(2):
        for _ in range(TOTAL // 2):
            step()
            run.advance()


def on_epochs(run, step):
    for _ in run.epochs(2):
        for _ in run.batches(range(TOTAL // 2)):
            step()


def changes_the_state(enter, fault, loop):
    state = new_state() | {"average": torch.nn.Linear(1, 1), "losses": []}
    with enter(state) as run:
        losses = state["losses"]
        state["average"].load_state_dict(state["model"].state_dict())
        state["optimizer"].param_groups[0]["lr"] *= 0.5
        loop(run, lambda: losses.append(update(state, fault, state["average"](ROWS) + len(state["losses"]))))
    return weights(state), state["losses"]


def fetches_ahead(enter, fault, loop):
    def step():
        update(state, fault, 1.0, ahead.pop())
        ahead.append(next(state["data"]))

    with enter(state := new_state() | {"data": reknit.torch.Batches(ROWS, global_batch_size=2)}) as run:
        ahead = [next(state["data"])]
        loop(run, step)
    return weights(state)


def computes_from_the_state(enter, fault, loop):
    state = new_state()
    model = state["model"]
    with enter(state) as run:
        teacher, first_loss, start = copy.deepcopy(model), model(ROWS).sum().item(), {}
        for name, each in model.named_parameters():
            start[name] = each.detach().clone()
        labels = torch.cat([model(row) for row in ROWS]).detach()
        dataset = TensorDataset(labels)
        loop(run, lambda: update(state, fault, teacher(ROWS) + first_loss + start["bias"] + dataset[3][0]))
    return weights(state)


def count_right(net):
    return int((net(ROWS).mul(100).sin() > 0).sum())


def counts_with_the_model(enter, fault, loop):
    state = new_state()
    model = state["model"]
    with enter(state) as run:
        right = count_right(model)
        wrong = len(ROWS) - right
        scores = model(ROWS).mul(50).cos()
        kept = len(scores[scores > 0])
        is_good = scores[1].item() > 0
        loop(run, lambda: update(state, fault, right + 2.0 * wrong + 3 * kept + is_good))
    return weights(state)


@pytest.mark.parametrize("loop", [on_steps, on_advance, on_epochs])
@pytest.mark.parametrize(
    "script", [changes_the_state, fetches_ahead, computes_from_the_state, counts_with_the_model]
)
def test_any_loop_resumes_exactly(directory, script, loop):
    def train(enter, fault):
        return script(enter, fault, loop)

    result, processes = interrupted(train, directory, "preempt")
    assert result == undisturbed(train)
    assert processes >= TOTAL


class Anchor:
    def __init__(self, net, weight):
        self.weight = weight
        self.start = [each.detach().clone() for each in net.parameters()]


def distils(run, state, fault, *, teacher, rate, anchor):
    for step in run.steps(TOTAL):
        state["optimizer"].param_groups[0]["lr"] = rate / (step + 1)
        update(state, fault, teacher(ROWS) + anchor.weight * anchor.start[1])


def passes_what_it_computes(enter, fault):
    with enter(state := new_state()) as run:
        model, optimizer = state["model"], state["optimizer"]
        anchor = Anchor(model, 0.5)
        rate = optimizer.param_groups[0]["lr"]
        distils(run, state, fault, teacher=copy.deepcopy(model), rate=rate, anchor=anchor)
    return weights(state)


def skips_a_finished_stage(enter, fault):
    with enter(state := new_state()) as run:
        state["model"].bias.data += 1
        if run.step < 2:
            for _ in run.steps(2):
                update(state, fault, 1.0)
        if run.step == 2:
            state["optimizer"].param_groups[0]["lr"] *= 0.5
        for _ in run.steps(TOTAL):
            update(state, fault, 1.0)
    return weights(state)


def zips_its_input_first(enter, fault):
    data = reknit.torch.Batches(ROWS, global_batch_size=3)
    with enter(state := new_state() | {"data": data}) as run:
        state["model"].bias.data += 1
        steps = run.steps(TOTAL)
        for rows, _ in zip(data, steps, strict=False):
            update(state, fault, 1.0, rows)
    return weights(state)


def trains_a_private_tensor(enter, fault):
    state = new_state()
    model = state["model"]
    model._alphas = torch.zeros(1, requires_grad=True)
    state["search"] = torch.optim.Adam([model._alphas])
    with enter(state) as run:
        for _ in run.steps(TOTAL):
            update(state, fault, 1.0, ROWS + model._alphas)
            state["search"].step()
    return weights(state)


def mines_its_data(enter, fault):
    state, hard = new_state(), []
    model = state["model"]
    with enter(state) as run:
        order = model(ROWS).cos().squeeze().argsort().tolist()
        worst = int(model(ROWS).sin().argmax())
        first = DataLoader(Subset(TensorDataset(ROWS, model(ROWS).detach() + 1), order[:4]), 2)
        for _ in run.epochs(1):
            for rows, labels in run.batches(first):
                update(state, fault, labels + worst, rows)
                hard.append(abs(model.bias.item()))
        second = DataLoader(ROWS, 2, sampler=WeightedRandomSampler(hard * 4, 6))
        third = DataLoader(TensorDataset(model(ROWS).detach()), 4)
        for _ in run.epochs(2 if isinstance(run, reknit.Run) else 1):  # Only `Run` counts from its start.
            for rows in run.batches(second):
                update(state, fault, 1.0, rows)
            for (rows,) in run.batches(third):
                update(state, fault, 1.0, rows)
    return weights(state)


def places_itself_by_its_optimizer(enter, fault):
    state = new_state()
    model = state["model"]
    optimizer = state["optimizer"] = torch.optim.Adam(model.parameters())
    with enter(state) as run:
        first = next(model.parameters())
        done = int(optimizer.state.get(first, {}).get("step", 0))
        for number, row in enumerate(ROWS[done:]):
            update(state, fault, done + number, row)
            run.advance()
    return weights(state)


def holds_an_iterator(enter, fault):
    loader = StatefulDataLoader(ROWS, 3)
    with enter(state := new_state() | {"loader": loader}) as run:
        batches = iter(loader)
        state["model"].bias.data += 1
        for _ in run.steps(7):
            if (rows := next(batches, None)) is None:
                rows = next(batches := iter(loader))
            update(state, fault, 1.0, rows)
    return weights(state)


@pytest.mark.parametrize("how", ["preempt", "kill"])
@pytest.mark.parametrize(
    "train",
    [
        passes_what_it_computes,
        skips_a_finished_stage,
        zips_its_input_first,
        trains_a_private_tensor,
        holds_an_iterator,
        places_itself_by_its_optimizer,
    ],
)
def test_other_shapes_resume_exactly(directory, train, how):
    assert interrupted(train, directory, how)[0] == undisturbed(train)


def test_data_that_the_model_has_chosen_comes_back(directory):
    assert interrupted(mines_its_data, directory, "preempt")[0] == undisturbed(mines_its_data)


@pytest.mark.parametrize("loop", [on_steps, on_advance, on_epochs])
@pytest.mark.parametrize(
    "change",
    [
        lambda state: prune.l1_unstructured(state["model"], "weight", 0.5),
        lambda state: state["optimizer"].add_param_group({"params": torch.ones(1, requires_grad=True)}),
    ],
)
def test_a_change_that_no_restore_would_find_is_refused_at_once(directory, change, loop):
    steps = []
    refusal = pytest.raises(reknit.ConfigError, match="Move that code above the block")
    with refusal, reknit.Run(state := new_state(), directory=directory) as run:
        change(state)
        loop(run, lambda: steps.append(1))
    assert not steps


def test_the_user_hears_of_an_edit_that_cannot_take_effect(directory, capsys):
    def train(total):
        new_process(directory)
        with reknit.Run(state := new_state(), directory=directory) as run:
            optimizer = state["optimizer"]
            lowest = optimizer.param_groups[0]["lr"] / total
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
            for _ in run.steps(total):
                update(state, schedule.step, lowest)

    train(1), train(2)
    assert "from the state: `lowest`, `schedule.T_max`." in capsys.readouterr().err


def test_a_setting_in_the_block_can_be_edited(directory):
    def train(total, setting):
        new_process(directory)
        with reknit.Run(state := new_state(), directory=directory) as run:
            model = state["model"]
            width = model.in_features
            weight = setting * 2
            scaled = setting / width
            anchor = Anchor(model, setting * 3)
            print(weight, model(ROWS))
            for _ in run.steps(total):
                update(state, lambda: None, weight + scaled + anchor.weight)
        return weight, scaled, anchor.weight

    train(1, 0.5)
    assert train(2, 4.0) == (8.0, 4.0, 12.0)


def test_the_top_of_a_second_run_in_the_directory_has_its_effect(directory):
    state = {"rate": 1.0}
    for total in 1, 2:
        with reknit.Run(state, directory=directory) as run:
            state["rate"] *= 0.5
            for _ in run.steps(total):
                pass
    assert state == {"rate": 0.25}


def test_the_user_hears_what_was_undone(directory, capsys):
    for total in 1, 2:
        new_process(directory)
        with reknit.Run(state := {"rate": 1.0, "other": 1.0}, directory=directory) as run:
            state["rate"] *= 0.5
            for _ in run.steps(total):
                pass
    assert state["rate"] == 0.5
    assert "has changed 'rate' again, which is undone" in capsys.readouterr().err


def test_a_block_that_begins_with_its_loop_does_not_read_the_state_again(directory, monkeypatch):
    points = []
    monkeypatch.setattr(Undo, "point", points.append)
    for total in 1, 2:
        new_process(directory)
        with reknit.Run({}, directory=directory) as run:
            for _ in run.steps(total):
                pass
    assert not points


class Stream:
    place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, saved):
        self.place = saved["place"]


@pytest.mark.parametrize("loop", [on_steps, on_advance])
@pytest.mark.parametrize("make", [Stream, lambda: StatefulDataLoader(ROWS)])
def test_reading_a_loader_of_the_state_before_the_loop_is_refused(directory, make, loop):
    steps = []
    refusal = pytest.raises(reknit.ConfigError, match="reads from 'data' before its loop")
    with refusal, reknit.Run(state := {"data": make()}, directory=directory) as run:
        next(batches := iter(state["data"]))
        loop(run, lambda: steps.append(next(batches)))
    assert not steps


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_an_iterator_beside_the_batches_is_refused_at_once(directory, kind):
    loader = kind(ROWS)
    state = {"loader": loader} if kind is StatefulDataLoader else {}
    refusal = pytest.raises(reknit.ConfigError, match="beside")
    with refusal, reknit.Run(state, directory=directory) as run:
        others = iter(loader)
        for _ in run.batches(ROWS):
            next(others)
