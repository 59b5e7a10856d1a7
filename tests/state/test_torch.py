import pytest
import torch
from torch import nn

import reknit
from reknit import StateError
from reknit.state.torch_tensors import sum_of_words

from support.checkpoints import restore, round_trip, save

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=no_gpu)]


def build(seed, device="cpu", optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(device)
    optimizer = optimizer(model.parameters(), lr=0.1, **options)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4]),
        "scaler": torch.amp.GradScaler(device, growth_interval=2),
        "ema": torch.optim.swa_utils.AveragedModel(model),
        "noise": torch.Generator(device).manual_seed(seed),
    }


def train(state, steps):
    for _ in range(steps):
        inputs = torch.randn(5, 4, generator=state["noise"], device=state["noise"].device)
        state["optimizer"].zero_grad()
        state["scaler"].scale(state["model"](inputs).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["schedule"].step()
        state["ema"].update_parameters(state["model"])
    return state


def assert_same(first, second):
    for name in "model", "ema":
        torch.testing.assert_close(first[name].state_dict(), second[name].state_dict(), rtol=0, atol=0)
    slots = [state["optimizer"].state_dict()["state"] for state in (first, second)]
    assert slots[0]
    torch.testing.assert_close(*slots, rtol=0, atol=0)
    assert first["scaler"].state_dict() == second["scaler"].state_dict()
    assert first["schedule"].state_dict() == second["schedule"].state_dict()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fused": True},
        {"optimizer": torch.optim.SGD, "momentum": 0.9},
        {"optimizer": torch.optim.Adafactor},
    ],
    ids=["adamw", "fused", "sgd", "adafactor"],
)
def test_a_fresh_state_trains_on_identically(directory, device, options):
    original = train(build(0, device, **options), 3)
    resumed = round_trip(directory, original, build(1, device, **options))
    assert_same(train(original, 3), train(resumed, 3))


def test_an_optimizer_that_never_stepped_stays_so(directory):
    assert not round_trip(directory, build(0), train(build(1), 1))["optimizer"].state


@pytest.mark.parametrize("device", DEVICES)
def test_dtypes_and_layouts(directory, device):
    def state(fill):
        kinds = torch.bfloat16, torch.float16, torch.bool, torch.int8, torch.complex64, torch.float8_e4m3fn
        tensors = {str(kind): torch.full([3], fill).to(device, kind) for kind in kinds}
        grid = torch.arange(3e6, device=device).reshape(1000, -1) * fill
        return tensors | {"turned": grid.T, "scalar": grid[1, 1].clone(), "empty": grid[:0].clone()}

    torch.testing.assert_close(round_trip(directory, state(1.0), state(0.0)), state(1.0), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_run_restores_the_global_generator(directory, device):
    with reknit.Run({}, directory=directory) as run:
        for _ in run.steps(1):
            torch.rand(3, device=device)
    expected = torch.rand(3, device=device)
    with reknit.Run({}, directory=directory):
        assert torch.equal(torch.rand(3, device=device), expected)


def test_names_do_not_depend_on_wrappers(directory):
    plain, other = build(0)["model"], build(1)["model"]
    other[0] = torch.compile(other[0], backend="eager")
    round_trip(directory, {"model": torch.compile(nn.DataParallel(plain), backend="eager")}, {"model": other})
    assert torch.equal(other[0].weight, plain[0].weight.cpu())


def test_tied_weights_stay_tied(directory):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    original = tied()
    model = round_trip(directory, {"model": original}, {"model": tied()})["model"]
    assert model[0].weight is model[1].weight
    assert torch.equal(model[1].weight, original[0].weight)


def test_another_optimizer_is_a_mismatch(directory):
    save(directory, train(build(0), 1))
    with pytest.raises(StateError, match="SGD in the state, AdamW in the checkpoint"):
        restore(directory, build(1, optimizer=torch.optim.SGD))


def test_a_new_head_is_skipped_with_its_slots(directory):
    def state(classes):
        model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, classes)})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    old, new = state(3), state(4)
    old["model"].head(old["model"].body(torch.ones(2))).sum().backward()
    old["optimizer"].step()
    save(directory, old)
    restore(directory, new, skip="*/head")
    assert torch.equal(new["model"].body.weight, old["model"].body.weight)
    assert len(new["optimizer"].state) == 2


def test_a_bare_data_loader_is_refused_on_entry(directory):
    run = reknit.Run({"data": torch.utils.data.DataLoader([1])}, directory=directory)
    with pytest.raises(StateError, match=r"run\.batches"):
        run.__enter__()


def test_run_refuses_the_result_of_state_dict(directory):
    run = reknit.Run({"optimizer": build(0)["optimizer"].state_dict()}, directory=directory)
    with pytest.raises(StateError, match="the object itself"):
        run.__enter__()


def test_a_plain_value_may_become_tensors_during_a_run(directory):
    for total in 1, 2:
        state = {"best": float("inf"), "history": []}
        with reknit.Run(state, directory=directory) as run:
            for step in run.steps(total):
                state["best"] = min(state["best"], torch.tensor(step + 0.5))
                state["history"].append(torch.tensor(step))
    assert state == {"best": torch.tensor(0.5), "history": [0, 1]}


def test_slots_never_go_to_another_parameter(directory):
    def state(layer, key="model"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return {key: model, "optimizer": torch.optim.Adam(model[layer].parameters())}

    save(directory, state(0))
    assert restore(directory, state(0, "net"), rename={"model": "net"}) == 1
    with pytest.raises(StateError, match=r"trains model/1\.weight in the state, model/0\.weight"):
        restore(directory, state(1))


def test_untied_weights_do_not_load_into_tied_ones(directory):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save(directory, {"model": model})
    model[1].weight = model[0].weight
    with pytest.raises(StateError, match="tied"):
        restore(directory, {"model": model})


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_the_checksum_for_gpus_sees_one_changed_number(dtype):
    tensor = torch.ones(3, 5).to(dtype).T
    before = sum_of_words(tensor)
    assert sum_of_words(tensor.contiguous()) == before != sum_of_words(tensor[0, 0])
    tensor[4, 1] = 0
    assert sum_of_words(tensor) != before
