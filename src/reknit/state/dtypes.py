"""The element types that a checkpoint can hold, under their NumPy names."""

import functools
import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_NATIVE = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]
_ONE_BYTE = (
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn"),
    *("float4_e2m1fn", "int2", "int4", "uint2", "uint4"),
)
_NARROW = dict.fromkeys(_ONE_BYTE, 1) | {"bfloat16": 2}

ITEMSIZES = {dtype.name: dtype.itemsize for dtype in _NATIVE} | _NARROW

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    # ml_dtypes is imported on demand, since that takes longer than all the rest of a warm restart.
    kind: DTypeLike = getattr(importlib.import_module("ml_dtypes"), name) if name in _NARROW else name
    return np.dtype(kind)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works this out anew each time, hence the cache.


def has_nan(data: Array, dtype: str) -> bool:
    """Return whether the non-empty bytes `data` hold a NaN, at memory speed and with no temporary."""
    if infinity := _INFINITY_BITS.get(dtype):
        return _largest_magnitude(data) > infinity
    if dtype.startswith("float8"):
        return bool(np.isnan(data.view(dtype_named(dtype))).any())
    if dtype.startswith(("float", "complex")) and dtype not in _NARROW:
        largest = data.view(dtype_named(dtype)).max()
        return bool(largest != largest)
    return False


def is_finite(data: Array, dtype: str) -> bool:
    """Return whether the non-empty bytes `data` hold neither a NaN nor an infinity."""
    if infinity := _INFINITY_BITS.get(dtype):
        return _largest_magnitude(data) < infinity
    if dtype.startswith(("float8", "complex")):
        return bool(np.isfinite(data.view(dtype_named(dtype))).all())
    if dtype.startswith("float") and dtype not in _NARROW:
        numbers = data.view(dtype_named(dtype))
        # A finite sum settles it in one pass. Only a sum that is not needs a second look, for an overflow.
        is_sum_finite = math.isfinite(np.einsum("i->", numbers))
        return is_sum_finite or bool(np.isfinite(numbers.max()) and np.isfinite(numbers.min()))
    return True


def _largest_magnitude(data: Array) -> int:
    """Return it as a bit pattern: NumPy's maximum of 16-bit floats is slow, and their bits sort alike."""
    return max(int(data.view(np.int16).max()), int(data.view(np.uint16).max()) - 0x8000)
