"""Saves what each rank has added up for a metric, so that another number of ranks still counts all of it."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np

from reknit.cluster.discovery import rank_and_size
from reknit.state import values
from reknit.state.holder import Holder, Load, Wanted
from reknit.state.inventory import Inventory
from reknit.state.tensor import ArrayTensor, Tensor
from reknit.state.values import Json

Reduction = Literal["sum", "mean", "max", "min", "cat"]
Sums = dict[str, tuple[Reduction, Any]]
"""How the ranks' parts make the whole, and this rank's: an array, or for "cat" a list of them."""

AS_JSON = np.dtype("S1")
"""Marks the array for a list's item that is a plain value, such as an encoded mask or a sentence."""

_MOST_IN_A_VALUE = 65536


class RankSums(Holder):
    takes_all_ranks = True

    def __init__(self, read: Callable[[], Sums | None]) -> None:
        """`read` returns None until the trainer has taken up what is `saved`."""
        self.saved: Sums = {}
        self._read = read

    def holder(self, inventory: Inventory) -> Holder:
        return self

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        # Each rank's value and tensor are its own, so that another number of ranks finds them all.
        (rank, size), sums = rank_and_size(), self._read()
        packed = _pack(self.saved if sums is None else sums)
        if len(packed) <= _MOST_IN_A_VALUE:
            return values.encode([rank, size, packed]), {}
        return values.encode([rank, size, len(packed)]), {
            str(rank): ArrayTensor(np.frombuffer(packed, "uint8"))
        }

    def load(self, saved: Json, wanted: Wanted) -> Load:
        parts = sorted(map(values.decode, saved))
        large = {str(rank): np.empty(each, "uint8") for rank, _, each in parts if isinstance(each, int)}

        def apply() -> None:
            of_ranks = [_unpack(large.get(str(rank), each)) for rank, _, each in parts]
            rank, size = rank_and_size()
            self.saved = of_ranks[0] if parts[0][1] == size else share_out(of_ranks, rank, size)

        return Load({name: ArrayTensor(each) for name, each in large.items()}, apply)


def share_out(of_ranks: list[Sums], rank: int, size: int) -> Sums:
    """Return the part for one of `size` new ranks, which together have the same wholes."""
    reductions = {name: how for each in of_ranks for name, (how, _) in each.items()}
    return {
        name: (how, _part_of(how, [each[name][1] for each in of_ranks if name in each], rank, size))
        for name, how in reductions.items()
    }


def is_plain_value(item: Any) -> bool:
    return values.is_plain(item)


def array_for(value: Any) -> Any:
    return np.frombuffer(msgspec.json.encode(values.encode(value)), AS_JSON)


def value_in(array: Any) -> Any:
    return values.decode(msgspec.json.decode(array.tobytes()))


def _part_of(how: Reduction, parts: list[Any], rank: int, size: int) -> Any:
    if how == "cat":
        return [array for each in parts for array in each][rank::size]
    whole = getattr(np, how)(np.broadcast_arrays(*parts), axis=0)
    if how == "sum":
        whole = whole / size if whole.dtype.kind == "f" else whole // size + (rank < whole % size)
    return np.asarray(whole)


def _pack(sums: Sums) -> bytes:
    return msgspec.msgpack.encode(
        sums, enc_hook=lambda array: (array.dtype.str, array.shape, array.tobytes())
    )


def _unpack(packed: Any) -> Sums:
    def array(dtype: str, shape: list[int], data: bytes) -> Any:
        return np.frombuffer(data, dtype).reshape(shape)

    return {
        name: (how, [array(*each) for each in own] if how == "cat" else array(*own))
        for name, (how, own) in msgspec.msgpack.decode(packed).items()
    }
