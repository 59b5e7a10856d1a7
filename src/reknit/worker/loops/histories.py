"""Packs a long list, such as each step's loss or a replay buffer, into an array for each of its columns."""

import copy
import sys
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from reknit.worker.loops.contents import MAPPINGS

_LONG = 1000
MANY_ROWS = 100
_PACKED = "\0packed"


def pack(value: Any, depth: int = 3) -> Any:
    if type(value) in MAPPINGS and depth and len(value) <= _LONG:
        packed = copy.copy(value)
        for key, each in value.items():
            packed[key] = pack(each, depth - 1)
        return packed
    if type(value) not in (list, deque) or len(value) <= MANY_ROWS:
        return value
    is_table = set(map(type, value)) == {tuple} and len(set(map(len, value))) == 1 and bool(value[0])
    if not (is_table or len(value) > _LONG):
        return value
    columns = [list(each) for each in zip(*value, strict=True)] if is_table else [list(value)]
    form = {"is_table": is_table, "is_list": type(value) is list, "maxlen": getattr(value, "maxlen", None)}
    return {_PACKED: [*map(_pack_column, columns)], **form}


def unpack(value: Any) -> Any:
    """Invert `pack`, in place."""
    if type(value) not in MAPPINGS:
        return value
    if _PACKED in value:
        columns = [_unpack_column(*each) for each in value[_PACKED]]
        items = list(zip(*columns, strict=True)) if value["is_table"] else columns[0]
        return items if value["is_list"] else deque(items, value["maxlen"])
    for key, each in value.items():
        value[key] = unpack(each)
    return value


def _pack_column(items: list[Any]) -> tuple[Any, bool, list[int]]:
    """Return one array if there can be one, whether it has Python's numbers, and where None stood."""
    present = [each for each in items if each is not None]
    gaps = [at for at, each in enumerate(items) if each is None]
    if len(set(map(type, present))) != 1:
        return items, False, []
    first, torch = present[0], sys.modules.get("torch")
    if type(first) in (int, float, bool) or isinstance(first, np.number):
        with suppress(OverflowError):
            return np.array(present, type(first)), not isinstance(first, np.number), gaps
    if type(first) is np.ndarray and first.ndim and len({(each.shape, each.dtype) for each in present}) == 1:
        return np.stack(present), False, gaps
    if (
        torch
        and type(first) is torch.Tensor
        and len({(each.shape, each.dtype, each.device) for each in present}) == 1
    ):
        with torch.no_grad():
            return torch.stack(present), False, gaps
    return items, False, []


def _unpack_column(packed: Any, is_plain: bool, gaps: list[int]) -> list[Any]:
    present, absent = iter(packed.tolist() if is_plain else packed), set(gaps)
    return [None if at in absent else next(present) for at in range(len(packed) + len(gaps))]
