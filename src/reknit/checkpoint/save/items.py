"""What a save writes: everything in the state, as named tensors."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from reknit.checkpoint.format.manifest import Item
from reknit.errors import StateError
from reknit.state import values
from reknit.state.holder import Kind
from reknit.state.inventory import Inventory, naming
from reknit.state.tensor import ArrayTensor, Tensor


class WriteItem(NamedTuple):
    tensor: Tensor
    kind: Kind = "tensor"
    owner: str | None = None
    home: tuple[str, Any] | None = None

    def as_item(self) -> Item:
        """Describe it, without its pieces."""
        tensor, kind, owner, home = self
        item = Item(tensor.dtype, tensor.shape, [], kind, tensor.placement, None, owner, home)
        item.is_statistic, item.mesh = (
            tensor.is_statistic,
            tensor.mesh if tensor.placement == "sharded" else 0,
        )
        return item


def collect(inventory: Inventory) -> dict[str, WriteItem]:
    """Return everything in the state as a tensor. A plain value becomes its JSON."""
    sources = {name: WriteItem(tensor) for name, tensor in inventory.tensors.items()}
    for name, holder in inventory.holders.items():
        with naming(name):
            value, tensors = holder.dump()
            home = inventory.homes.get(name) if holder.kind == "plain" else None
            encoded = ArrayTensor(np.frombuffer(msgspec.json.encode(value), np.uint8))
            parts = {f"{name}/{path}": WriteItem(tensor, owner=name) for path, tensor in tensors.items()}
            parts[name] = WriteItem(encoded, holder.kind, home=home and (home[0], values.encode(home[1])))
            if clash := parts.keys() & sources.keys():
                raise StateError(f"two parts of the state are named {min(clash)!r}. Rename one.")
            sources |= parts
    return sources
