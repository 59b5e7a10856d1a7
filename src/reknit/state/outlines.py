"""Hashes all of a Python value, so that any change in it shows. The hashes hold only within one process."""

import os
import pathlib
import pickle
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from reknit.state.own_code import is_own_module

CONTAINERS = dict, list, tuple, set, frozenset, deque
_LARGE_FILE = 2**28
_PIECE = 2**16  # Items of an array that are copied at once.


def is_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and type(value) in (pandas.DataFrame, pandas.Series))


def outline_of(value: Any, apart: Mapping[int, object] = MappingProxyType({})) -> int:
    """Return what changes when the value does. `apart` has stand-ins for objects, by their identity."""
    try:
        return _Hasher(apart, has_cycles=False).hash(value)
    except (ValueError, RecursionError):
        return _Hasher(apart, has_cycles=True).hash(value)


class _Hasher(pickle.Pickler):
    """Only `Pickler` walks a long list at the speed of C. It runs no object's code, and no byte is kept."""

    def __init__(self, apart: Mapping[int, object], *, has_cycles: bool) -> None:
        self._digest, self._apart = xxhash.xxh3_64(), apart
        super().__init__(SimpleNamespace(write=self._digest.update))
        self.fast = not has_cycles  # Otherwise equal values differ by which of their parts are shared.
        self._seen: set[int] = set()
        self._pending: list[Any] = []
        """The attributes of objects, which wait since a chain of those may be too long for recursion."""
        self._is_own: dict[type, bool] = {}

    def hash(self, value: Any) -> int:
        self._pending = [value]
        while self._pending:
            level, self._pending = self._pending, []
            self.dump(level)
        return self._digest.intdigest()

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is tuple else (tuple, (self._content_of(value),))

    def _content_of(self, value: Any) -> Any:
        kind = type(value)  # A proxy may lie to `isinstance`.
        if issubclass(kind, np.ndarray):
            return value.shape, value.dtype.str, _content_of_array(value)
        if issubclass(kind, np.generic):
            return value.tobytes()
        if issubclass(kind, pathlib.PurePath):
            return str(value)
        if issubclass(kind, CONTAINERS) and id(value) not in self._seen:
            self._seen.update(() if self.fast else [id(value)])
            return list(dict.items(value) if issubclass(kind, dict) else value)
        if is_table(value):
            columns = [value] if value.ndim == 1 else [each for _, each in value.items()]
            return id(value), [_as_array(each) for each in (value.index, *columns)]
        if kind not in self._is_own:
            is_own = kind is SimpleNamespace or is_own_module(kind.__module__)
            self._is_own[kind] = is_own and bool(kind.__dictoffset__) and not issubclass(kind, type)
        if self._is_own[kind] and not (id(value) in self._apart or id(value) in self._seen):
            self._seen.add(id(value))
            self._pending.append({name: each for name, each in vars(value).items() if name[0] != "_"})
        return self._apart.get(id(value), id(value))


def _as_array(column: Any) -> Any:
    is_numpy = isinstance(column.dtype, np.dtype)
    return np.asarray(
        column if is_numpy else sys.modules["pandas"].util.hash_pandas_object(column, index=False)
    )


def _content_of_array(array: Any) -> Any:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole, np.memmap):  # It may be larger than memory.
        if whole.mode == "r":
            return array.ctypes.data
        if whole.mode in ("r+", "w+") and whole.nbytes > _LARGE_FILE:
            with suppress(OSError):
                return array.ctypes.data, os.stat(whole.filename or "").st_mtime_ns
    if array.dtype.hasobject:
        return array.tolist()
    if array.size <= _PIECE:
        return xxhash.xxh3_64_intdigest(array.tobytes())
    digest, unrepeated = xxhash.xxh3_64(), array[tuple(slice(None if step else 1) for step in array.strides)]
    for piece in np.nditer(unrepeated, ["external_loop", "buffered"], order="C", buffersize=_PIECE):
        digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.intdigest()
