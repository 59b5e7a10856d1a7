"""Reads a torch.distributed.checkpoint directory whole. PyTorch's reader would run `.metadata`, a pickle."""

import functools
import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from reknit.cli.checkpoints.formats import torch_file, unpickling
from reknit.state.box import Box
from reknit.state.tensor import JoinedTensor
from reknit.state.torch_tensors import wrap


def load(directory: Path) -> dict[Any, Any]:
    """Return the nested state that was saved, whose tensors stay in their files until they are read."""
    with (directory / ".metadata").open("rb") as file:
        metadata = unpickling.load(file, torch_file.KNOWN).state
    places = {
        (index.state["fqn"], index.state.get("offset")): place.state
        for index, place in metadata["storage_data"].items()
    }
    read = functools.partial(_read, directory, functools.cache(_mapped))
    paths = metadata.get("planner_data") or {}
    state: dict[Any, Any] = {}
    # The paths have the state's own order, and the entries that of the ranks which wrote them.
    order = {name: position for position, name in enumerate(paths)}
    for name, entry in sorted(
        metadata["state_dict_metadata"].items(), key=lambda pair: order.get(pair[0], 0)
    ):
        *parents, last = paths.get(name, (name,))
        home = state
        for key in parents:
            home = home.setdefault(key, {})
        if entry.name.endswith(".BytesStorageMetadata"):
            home[last] = read(places[name, None])
        else:
            home[last] = _assemble(read, name, entry.state, places)
    return {key: _with_containers(key, value) for key, value in state.items()}


def _assemble(read: Callable[[Any], Any], name: str, entry: dict[str, Any], places: dict[Any, Any]) -> Any:
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    whole, shards = torch.empty(entry["size"], dtype=dtype, device="meta"), {}
    for start, shape in {each.state["offsets"]: each.state["sizes"] for each in entry["chunks"]}.items():
        if 0 in shape:  # With more ranks than rows, some shards are empty.
            continue
        part = whole[tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))]
        chunk = read(places[name, start])
        if not isinstance(chunk, torch.Tensor) or chunk.shape != part.shape:
            raise ValueError(f"the shard of {name} at {list(start)} is no tensor of shape {list(shape)}")
        shards[Box(tuple(start), tuple(shape))] = chunk.to(dtype)
    if (filled := sum(each.numel() for each in shards.values())) != whole.numel():
        raise ValueError(f"the shards of {name} hold {filled} of its {whole.numel()} elements")
    if len(shards) < 2:
        return next(iter(shards.values())) if shards else torch.empty(whole.shape, dtype=dtype)
    return JoinedTensor("torch", tuple(whole.shape), [(box, wrap(each)) for box, each in shards.items()])


def _read(directory: Path, mapped: Callable[[Path], memoryview], place: dict[str, Any]) -> Any:
    relative = Path(place["relative_path"])
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError(f"its .metadata names {relative}, which is outside the directory")
    if extensions := place.get("transform_descriptors"):
        raise ValueError(f"it was written through {', '.join(extensions)}; save it without extensions")
    with (directory / relative).open("rb") as file:
        file.seek(place["offset"])
        data = file.read(place["length"])
    if len(data) < place["length"]:
        raise ValueError(f"{relative} is truncated")
    return torch_file.load(io.BytesIO(data), mapped(directory / relative)[place["offset"] :][: len(data)])


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return torch_file.map_file(file)


def _with_containers(key: Any, value: Any) -> Any:
    """Undo the flattening, which numbers the items of lists and turns all keys of dicts into text."""
    if type(value) is not dict or not value:
        return value
    inner = {name: _with_containers(name, item) for name, item in value.items()}
    if all(isinstance(name, int) for name in inner):
        return [inner.get(index, {}) for index in range(max(inner) + 1)]  # Empty dicts are not stored.
    if key == "milestones" and all(name.isdecimal() for name in inner):
        # With keys of text, `MultiStepLR` would never lower the rate.
        return Counter({int(name): count for name, count in inner.items()})
    return inner
