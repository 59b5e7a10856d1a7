"""Tells two datasets of one length apart by the lists, arrays and tables that they hold.

It never calls the dataset's `__getitem__`, which may be random, or open a file that workers must not inherit.
"""

import cmath
import functools
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np

_ROWS = 64
_VALUES_PER_ROW = 256
_MOST_BLOCKS = 256  # Each has sums of its own, in which one changed row stands out against rounding.
_PIECE = 2**16
_LARGEST_FILE = 2**32
_MOST_PARTS = 16
_DEEPEST = 5
_ROUNDING = 1e-4
_HALF_PRECISION = 1e-2
"""Of the values' spread. Features that a GPU computes at the start differ by less on another model of GPU."""


class _Column(NamedTuple):
    checksum: int
    """Of its text and its integers."""
    floats: tuple[float, float]
    """Two weighted sums, since another processor or number of threads may round them differently."""
    tolerance: float

    def is_like(self, other: "_Column") -> bool:
        is_close = np.allclose(self.floats, other.floats, rtol=0, atol=self.tolerance)
        return self.checksum == other.checksum and bool(is_close)


def fingerprint_of(dataset: Any, *, is_whole: bool = False) -> str:
    """Return a summary of a sample of each column, and with `is_whole` also of all its rows."""
    columns = {}
    with suppress(Exception):  # What a dataset holds may be of any kind, and training need never touch it.
        for name, column in _columns(dataset, "dataset", len(dataset), _DEEPEST):
            columns[name] = _summary(_sample(column))
            if is_whole and not _is_large_and_on_disk(column):
                columns.update(_blocks(name, column))
    return msgspec.json.encode(columns).decode()


def fingerprint_of_arrays(arrays: Sequence[Any]) -> str:
    """Return the whole fingerprint of arrays, or of tensors that NumPy can view."""
    columns = {}
    for number, array in enumerate(map(np.asarray, arrays)):
        rows = [os.fsdecode(row) if isinstance(row, bytes) else row for row in _sample(array)]
        columns[name := f"dataset.array_{number}"] = _summary(rows)
        if not _is_large_and_on_disk(array):
            columns.update(_blocks(name, array))
    return msgspec.json.encode(columns).decode()


def first_difference(saved: str, now: str) -> str | None:
    """Return the name of a column that both datasets have, and in which they differ."""
    one, other = (msgspec.json.decode(each or "{}", type=dict[str, _Column]) for each in (saved, now))
    differing = (name for name in one if name in other and not one[name].is_like(other[name]))
    return next((name.partition("\n")[0] for name in differing), None)


def _columns(value: Any, name: str, length: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each sequence that has at least an item for each of a dataset's `length` samples."""
    is_sequence = type(value) in (list, tuple) or (_is_array(value) and value.ndim > 0)
    if (is_sequence and len(value) >= length) or _is_pandas(value) or _is_arrow(value):
        yield name, value
    elif depth and type(value) in (list, tuple):
        for number, each in enumerate(value[:_MOST_PARTS]):
            yield from _columns(each, f"{name}[{number}]", length, depth - 1)
    elif depth and (type(value) is dict or _is_dataset(value, is_outermost=depth == _DEEPEST)):
        is_dict = type(value) is dict
        parts = list(value.items())[:_MOST_PARTS] if is_dict else vars(value).items()
        for key, each in parts:
            # A cache may be memory that was never written.
            if isinstance(key, str) and "cache" not in key.lower():
                yield from _columns(each, f"{name}.{key}", length if is_dict else len(value), depth - 1)


def _sample(column: Any) -> Any:
    if _is_pandas(column):
        return column.iloc[_places(column)].to_numpy().tolist()
    if _is_arrow(column):  # As Arrow, a row is not decoded or transformed.
        return column.with_format("arrow")[_places(column)].to_pylist() if len(column) else []
    return [column[at] for at in _places(column)]


def _blocks(name: str, column: Any) -> Iterator[tuple[str, _Column]]:
    """Yield summaries of all rows. A new one begins after floats, and so a column without has just one."""
    size, sums = max(_ROWS, -(-len(column) // _MOST_BLOCKS)), _Sums(len(column))
    for number, start in enumerate(range(0, len(column), size)):
        sums.add(getattr(column, "iloc", column)[start : start + size], _DEEPEST + 1)
        if sums.count or start + size >= len(column):
            yield f"{name}\n{number}", sums.summary()
            sums = _Sums(len(column))


class _Sums:
    """Summarizes values of any number, a piece at a time."""

    def __init__(self, checksum: int) -> None:
        self.count, self._checksum = 0, checksum % 2**32
        self._weighted, self._total, self._squares = 0j, 0.0, 0.0

    def add(self, value: Any, depth: int) -> None:
        if _is_pandas(value):
            table = value.to_frame() if value.ndim == 1 else value
            parts = table.select_dtypes("floating"), table.select_dtypes(exclude="floating")
            value, depth = [each.to_numpy() for each in parts], depth + 2
        if _is_array(value) and not isinstance(value, np.ndarray):
            value = (value.detach().double() if value.is_floating_point() else value).cpu().numpy()
        if isinstance(value, np.ndarray):
            self._add_array(np.asarray(value), depth)
        elif isinstance(value, list | tuple | Mapping):
            self._add_items(list(value.values()) if isinstance(value, Mapping) else value, depth)
        else:
            self._add_items(list(_values_in(value, 0)), 0)

    def summary(self) -> _Column:
        spread = max(0, self._squares - self._total**2 / max(1, self.count)) ** 0.5
        tolerance = max(_ROUNDING * self._squares**0.5, _HALF_PRECISION * spread)
        return _Column(self._checksum, (self._weighted.real, self._weighted.imag), tolerance)

    def _add_items(self, items: Any, depth: int) -> None:
        kinds = set(map(type, items))
        if kinds == {float}:
            self._add_floats(np.array(items))
        elif kinds <= {int, bool, bytes} or (not depth and kinds == {str}):
            self._checksum = zlib.crc32(ascii(items).encode(), self._checksum)
        elif depth:
            for each in items:
                self.add(each, depth - 1)

    def _add_array(self, array: Any, depth: int) -> None:
        pieces = [array.ravel()] if array.size <= _PIECE else _pieces_of(array)
        for piece in pieces:
            if array.dtype.kind in "biumM":
                self._checksum = zlib.crc32(piece.tobytes(), self._checksum)
            elif array.dtype.kind == "f" or array.dtype.name == "bfloat16":
                self._add_floats(piece)
            else:  # TensorFlow keeps the names of files as bytes.
                items = (os.fsdecode(each) if isinstance(each, bytes) else each for each in piece.tolist())
                self._add_items(list(items), depth)

    def _add_floats(self, floats: Any) -> None:
        for start in range(0, len(floats), _PIECE):
            numbers = floats[start : start + _PIECE].astype(np.float64)
            if not (squares := np.einsum("i,i", numbers, numbers)) < 1e200:
                numbers = np.nan_to_num(numbers, posinf=0, neginf=0).clip(-1e100, 1e100)
                squares = np.einsum("i,i", numbers, numbers)
            weighted = complex(*np.einsum("ji,i", _weights()[:, : len(numbers)], numbers))
            self._weighted += weighted * cmath.exp(1j * self.count**2)
            self._total, self._squares = self._total + float(numbers.sum()), self._squares + float(squares)
            self.count += len(numbers)


@functools.cache
def _weights() -> Any:
    angles = np.arange(_PIECE) ** 2
    return np.array([np.cos(angles), np.sin(angles)])


def _pieces_of(array: Any) -> Iterator[Any]:
    """Yield the items in the order of the rows, in pieces that do not depend on the layout in memory."""
    rows = max(1, _PIECE * len(array) // array.size)
    return (array[start : start + rows].ravel() for start in range(0, len(array), rows))


def _is_large_and_on_disk(column: Any) -> bool:
    """To read such a column would hold up each restart for as long as an epoch reads."""
    whole = column
    while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):
        whole = whole.base
    return _is_arrow(column) or (isinstance(whole, np.memmap) and column.nbytes > _LARGEST_FILE)


def _is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "iloc")


def _is_arrow(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "datasets" and hasattr(value, "select")


def _is_array(value: Any) -> bool:
    is_tensor = type(value).__name__ == "Tensor" and str(getattr(value, "layout", "")) == "torch.strided"
    return isinstance(value, np.ndarray) or (is_tensor and not value.is_nested)


def _is_dataset(value: Any, *, is_outermost: bool) -> bool:
    """An inner one goes by the name of its class, since `len` of any other object might open its file."""
    kind = type(value)
    is_map_style = hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and hasattr(value, "__dict__")
    return is_map_style and (is_outermost or any("dataset" in each.__name__.lower() for each in kind.__mro__))


def _places(column: Any) -> list[int]:
    return [row * len(column) // _ROWS for row in range(_ROWS)] if len(column) else []


def _summary(rows: list[Any]) -> _Column:
    checksum, floats = 0, []
    for value in (value for row in rows for value in _values_in(row, _DEEPEST)):
        if isinstance(value, float):
            floats.append(value)
        else:
            checksum = zlib.crc32(ascii(value).encode(), checksum)
    numbers = np.nan_to_num(np.array(floats, np.float64), posinf=0, neginf=0).clip(-1e100, 1e100)
    angles = np.arange(len(numbers)) ** 2
    sums = float(numbers @ np.cos(angles)), float(numbers @ np.sin(angles))
    spread = np.linalg.norm(numbers - np.mean(numbers)) if floats else 0
    return _Column(checksum, sums, float(max(_ROUNDING * np.linalg.norm(numbers), _HALF_PRECISION * spread)))


def _values_in(row: Any, depth: int) -> Iterator[object]:
    if isinstance(row, str | os.PathLike):
        text = os.fsdecode(row)
        is_path = "\n" not in text and (text.startswith("/") or " " not in text)
        yield text.rpartition("/")[2] if is_path else text  # The files may be moved.
    elif isinstance(row, np.generic):
        yield from _values_in(row.item(), 0)
    elif isinstance(row, int | float | bytes):
        yield row
    elif depth and (_is_array(row) or isinstance(row, list | tuple | Mapping)):
        if _is_array(row):
            row = row.reshape(-1)
        items = list(row.values()) if isinstance(row, Mapping) else row
        sample: Any = items[:: 1 + len(items) // _VALUES_PER_ROW]
        for each in sample.tolist() if _is_array(sample) else sample:
            yield from _values_in(each, depth - 1)
