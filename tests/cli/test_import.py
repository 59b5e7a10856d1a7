import argparse
import collections
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map_only

import reknit
from reknit.cli.checkpoints.formats import torch_distributed
from reknit.errors import CheckpointError, ConfigError

from support.checkpoints import restore

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def new_run(kind="AdamW", **options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    groups = [{"params": model[2].parameters(), "lr": 0.03}, {"params": model[:2].parameters()}]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01, **options)
    return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.MultiStepLR(optimizer, [2, 4])}


def train(state, steps):
    for step in steps:
        state["optimizer"].zero_grad()
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        (loss := state["model"](batch).square().mean()).backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return loss


def saved(state):
    return {name: each.state_dict() for name, each in state.items()}


def assert_goes_on_alike(old, new, directory):
    with reknit.Run(new, directory=directory) as run:
        assert run.step == 3
        train(new, (run.step for _ in run.steps(6)))
    train(old, range(3, 6))
    torch.testing.assert_close(new["model"].state_dict(), old["model"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind",
    [
        "Adam",
        "AdamW",
        "SGD",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "Adamax",
        "NAdam",
        "RAdam",
        "Rprop",
        "ASGD",
        "Adafactor",
    ],
)
def test_a_run_moves_in_from_a_torch_file(command, directory, tmp_path, kind):
    train(old := new_run(kind), range(3))
    torch.save(saved(old) | {"step": 3}, tmp_path / "old.pt")
    assert command("import", directory, tmp_path / "old.pt", "--json")["optimizers"] == {"optimizer": kind}
    assert_goes_on_alike(old, new_run(kind), directory)


def test_an_epoch_loop_goes_on_in_the_middle_of_the_imported_epoch(command, directory, tmp_path):
    train(old := new_run(), range(3))
    torch.save(saved(old) | {"step": 3}, tmp_path / "old.pt")
    command("import", directory, tmp_path / "old.pt")
    with reknit.Run(new := new_run(), directory=directory) as run:
        for epoch in run.epochs(3, start=1):
            for index in run.batches(torch.utils.data.DataLoader(range(2), None)):
                train(new, [2 * epoch + index])
    train(old, range(3, 6))
    assert run.step == 6
    torch.testing.assert_close(new["model"].state_dict(), old["model"].state_dict(), rtol=0, atol=0)


def test_a_file_with_its_own_names_and_extras(command, directory, tmp_path):
    loss = train(old := new_run(), range(3))
    content = {
        "state_dict": {f"module._orig_mod.net.{k}": v for k, v in old["model"].state_dict().items()},
        "optim": old["optimizer"].state_dict(),
        "loss": loss,
        "scheduler": old["scheduler"].state_dict(),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4).state_dict(),
        "rng": torch.get_rng_state(),
        "args": argparse.Namespace(lr=1),
        "config": {"out": Path("out"), "best": np.float64(0.5), "seen": collections.defaultdict(list, a=[1])},
        "global_step": 3,
    }
    torch.save(content, tmp_path / "old.pt")
    options = "--rename state_dict/net=model --rename optim=optimizer --skip rng --json"
    result = command("import", directory, tmp_path / "old.pt", *options.split())
    assert result["left_out"].keys() == {"args", "config/out"}
    assert result["left_out"]["args"] == "argparse.Namespace"
    assert_goes_on_alike(old, new := new_run() | {"scaler": torch.amp.GradScaler("cpu")}, directory)
    assert (new["loss"], new["config"]) == (loss.item(), {"best": 0.5, "seen": {"a": [1]}})
    assert new["scaler"].get_scale() == 4


@pytest.mark.parametrize(("by_name", "is_flat"), [(False, False), (True, False), (True, True)])
def test_a_run_moves_in_from_a_distributed_checkpoint(command, directory, tmp_path, by_name, is_flat):
    train(old := new_run(), range(3))
    content = saved(old)
    if by_name:
        options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
        content["model"], content["optimizer"] = get_state_dict(
            old["model"], old["optimizer"], options=options
        )
    dcp.save({"app": content | {"step": 3}}, checkpoint_id=tmp_path / "dcp")
    command("import", directory, tmp_path / "dcp", "--rename", "app=")
    names = {item["name"] for item in command("show", directory, "--json")["items"]}
    assert f"optimizer/state/{'model/2.weight' if by_name else '#0'}/exp_avg" in names
    assert_goes_on_alike(old, new_run(), directory)


class Rows(torch.Tensor):
    """Is saved in uneven shards, one of them empty, through the protocol that DTensors use."""

    CUTS = (0, 3), (3, 5), (5, 5)

    def __create_write_items__(self, name, _):
        planner, metadata = dcp.planner, dcp.metadata
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, (first, 0)),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    metadata.ChunkStorageMetadata(torch.Size((first, 0)), torch.Size((end - first, 2))),
                    metadata.TensorProperties(self.dtype),
                    self.shape,
                ),
            )
            for first, end in self.CUTS
        ]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)[index.offset[0] : dict(self.CUTS)[index.offset[0]]].clone()


def test_shards_are_put_together_and_a_short_file_is_named(command, directory, tmp_path):
    whole = torch.arange(10.0).reshape(5, 2).bfloat16()
    dcp.save({"w": whole.as_subclass(Rows)}, checkpoint_id=tmp_path / "dcp")
    command("import", directory, tmp_path / "dcp")
    restore(directory, state := {"w": torch.zeros_like(whole)})
    assert torch.equal(state["w"], whole)
    (tmp_path / "dcp/__0_0.distcp").write_bytes(b"PK")
    with pytest.raises(CheckpointError, match=r"__0_0\.distcp is truncated"):
        command("import", tmp_path / "other", tmp_path / "dcp")


def test_a_sharded_run_is_read_from_its_files_and_goes_on(command, directory, tmp_path):
    def new():
        model = torch.nn.Linear(2, 5, bias=False)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def weights_after_a_step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(2)).square().sum().backward()
        state["optimizer"].step()
        return state["model"].weight.tolist()

    weights_after_a_step(old := new())
    content = {name: each.state_dict() for name, each in old.items()}
    content = tree_map_only(torch.Tensor, lambda each: each.as_subclass(Rows) if each.ndim else each, content)
    dcp.save(content, checkpoint_id=tmp_path / "dcp")
    command("import", directory, tmp_path / "dcp", "--step", 1)
    restore(directory, resumed := new())
    assert weights_after_a_step(resumed) == weights_after_a_step(old)

    weight = torch_distributed.load(tmp_path / "dcp")["model"]["weight"]
    with (tmp_path / "dcp/__0_0.distcp").open("r+b") as file:  # A copy in memory would not see this.
        file.write(bytes(len(file.read()) + file.seek(0)))
    assert not weight.contiguous(weight.box).any()


def test_every_kind_of_tensor_keeps_its_values(command, directory, tmp_path):
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "view": grid.T[1:],
        "parameter": torch.nn.Parameter(grid),
        "eight": grid.to(torch.float8_e4m3fn),
        "conjugate": (grid * 1j).conj(),
        "empty": torch.zeros(0, 2),
        "mask": grid > 3,
    }
    torch.save(tensors | {"array": np.asfortranarray(grid.numpy())}, tmp_path / "a.pt")
    command("import", directory, tmp_path / "a.pt")
    state = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in tensors.items()}
    restore(directory, state | {"array": (array := np.zeros((3, 4), np.float32))})
    assert {k: v.tolist() for k, v in state.items()} == {k: v.tolist() for k, v in tensors.items()}
    assert array.tolist() == grid.tolist()


def test_no_pickle_runs_its_code(command, directory, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    content = {"w": torch.ones(2), "extra": Touch()}
    torch.save(content, tmp_path / "a.pt")
    torch.save(content, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    dcp.save(content, checkpoint_id=tmp_path / "dcp")
    metadata = pickle.loads((path := tmp_path / "dcp/.metadata").read_bytes())
    metadata.storage_meta = Touch()
    path.write_bytes(pickle.dumps(metadata))
    for source in "a.pt", "dcp":
        assert list(command("import", directory / source, tmp_path / source, "--json")["left_out"]) == [
            "extra"
        ]
    with pytest.raises(CheckpointError, match="Cannot read"):
        command("import", directory / "old", tmp_path / "old.pt")
    assert not (tmp_path / "ran").exists()


def test_what_the_source_does_not_tell_is_asked_for(command, directory, tmp_path):
    class Counter:
        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    train(old := new_run(), range(3))
    content = saved(old) | {"counter": {"seen": 24}}
    for group in content["optimizer"]["param_groups"]:
        del group["decoupled_weight_decay"]
    torch.save(content, file := tmp_path / "old.pt")
    for options, problem in [
        ("", "an optimizer but no step"),
        ("--step 3", "--optimizer optimizer=AdamW"),
        ("--step 3 --optimizer opt=AdamW", "'opt', which matches no optimizer"),
        ("--step 3 --rename modle=net", "'modle', which matches nothing"),
        ("--step 3 --rename scheduler=model", "place is taken"),
        ("--step 3 --object count", "'count', which the source lacks"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            command("import", directory, file, *options.split())
    command("import", directory, file, "--step", 3, "--optimizer", "AdamW", "--object", "counter")
    assert_goes_on_alike(old, new := new_run() | {"counter": Counter()}, directory)
    assert new["counter"].seen == 24


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_torch_file_is_mapped_unless_another_tool_has_packed_it_anew(tmp_path, compression):
    from reknit.cli.checkpoints.formats import torch_file

    state = {"weight": torch.arange(1000.0), "count": torch.arange(3), "empty": torch.zeros(0)}
    torch.save(state, path := tmp_path / "model.pt")
    if compression is not None:
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name), compression)
    with path.open("rb") as file:
        loaded = torch_file.load(file)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    if compression is None:
        [line] = [each for each in Path("/proc/self/maps").read_text().splitlines() if str(path) in each]
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        assert start < loaded["weight"].data_ptr() < end
