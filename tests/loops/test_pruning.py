"""A model that training prunes comes back in that form."""

import pytest
import torch
from torch.nn.utils import prune
from torch.nn.utils.prune import remove
from torch.utils.data import DataLoader

import reknit

from support.interrupting import interrupted, new_process, undisturbed


def new_state():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8, bias=False))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.2)}


def cut(model):
    prune.global_unstructured([(each, "weight") for each in model], prune.L1Unstructured, amount=0.3)


def make_permanent(model):
    for each in model:
        remove(each, "weight")


def cut_for_good(model):
    cut(model), make_permanent(model)


def script(*, before=None, top=(), bottom=(), after=None):
    def train(enter, fault):
        state = new_state()
        model, optimizer = state.values()
        loader = DataLoader(torch.randn(8, 8), 4, shuffle=True)
        if before:
            before(model)
        with enter(state) as run:
            for epoch in run.epochs(4):
                if epoch in top:
                    top[epoch](model)
                for rows in run.batches(loader):
                    fault()
                    optimizer.zero_grad()
                    (model(rows) - rows).square().mean().backward()
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                if epoch in bottom:
                    bottom[epoch](model)
            if after:
                after(model)
        return [(name, each.tolist()) for name, each in model.state_dict().items()]

    return train


@pytest.mark.slow
@pytest.mark.parametrize("how", ["preempt", "kill"])
@pytest.mark.parametrize(
    "train",
    [
        script(top={1: cut, 2: cut, 3: make_permanent}),
        script(bottom={0: cut, 1: cut, 2: make_permanent}),
        script(bottom=dict.fromkeys(range(4), cut), after=make_permanent),
        script(before=cut, top={1: cut, 2: make_permanent}),
        script(top=dict.fromkeys(range(1, 4), cut_for_good)),
    ],
)
def test_it_ends_as_without_reknit(directory, train, how):
    result, launches = interrupted(train, directory, how)
    assert launches > 3
    assert result == undisturbed(train)


def trained(directory, state, change=lambda model: None):
    with reknit.Run(state, directory=directory) as run:
        for _ in run.steps(1):
            change(state["model"])


@pytest.mark.parametrize("way", ["restart", "later run", "init_from"])
def test_a_restore_never_takes_away_the_pruning_that_a_script_begins_with(directory, tmp_path, way):
    trained(directory, state := new_state())
    if way == "restart":
        new_process(directory)
        state = new_state()
    cut(state["model"])
    options = {"directory": tmp_path / "new", "init_from": directory} if way == "init_from" else {}
    refusal = pytest.raises(reknit.StateError, match="weight_orig")
    with refusal, reknit.Run(state, **{"directory": directory} | options):
        pass
    assert prune.is_pruned(state["model"])


def test_a_restore_that_fails_leaves_the_model_unpruned(directory):
    trained(directory, new_state(), cut)
    new_process(directory)
    state = new_state() | {"further": torch.nn.Linear(1, 1)}
    with pytest.raises(reknit.StateError, match="further"):
        trained(directory, state)
    assert list(state["model"].state_dict()) == ["0.weight", "0.bias", "1.weight"]
    assert not prune.is_pruned(state["model"])
