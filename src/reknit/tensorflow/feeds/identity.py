"""Tells whether a restart, or another worker, has the same training data."""

import os
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from reknit.errors import ConfigError
from reknit.records.fingerprint import first_difference

_MOST_ROWS, _MOST_BYTES = 2**20, 2**32  # Each checkpoint has a number for each row, and each start reads all.


class DataIdentity(NamedTuple):
    call: int
    """Which call of `fit` in the stage has this data. A script may give the next one other data."""
    fingerprint: str
    rows_digest: int | None = None
    """A hash of all rows that is the same for any order of them."""
    ranks: bytes = b""
    """Each row's place among the rows if they are sorted by their hashes."""

    def check(self, fingerprint: str) -> None:
        if column := first_difference(self.fingerprint, fingerprint):
            raise ConfigError(
                f"The training data has changed. `{column}` has other values, or another order, than when "
                "the checkpoint was saved, so training could reach rows that were held out. A random split "
                "needs `keras.utils.set_random_seed` before it, and a listing of files needs `sorted`. "
                "Put the data back, or go on with this data in a new directory, with `init_from` the old one."
            )


class RowHashes:
    """Finds the rows of arrays again after a script has shuffled them without a seed."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        hashes = [0] * len(arrays[0])
        for array in arrays:
            rows = map(_as_text if array.dtype == object else np.ndarray.tobytes, array[:, None])
            hashes = list(map(xxhash.xxh3_64_intdigest, rows, hashes))
        numbers = np.array(hashes, np.uint64)
        self._sorted = np.argsort(numbers, kind="stable")
        self.digest = xxhash.xxh3_64_intdigest(numbers[self._sorted].tobytes())

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> "RowHashes | None":
        is_small = len(arrays[0]) <= _MOST_ROWS and sum(each.nbytes for each in arrays) <= _MOST_BYTES
        return cls(arrays) if is_small else None

    @classmethod
    def of_columns(cls, columns: Sequence[Any]) -> "RowHashes | None":
        """Return None unless all are arrays in memory, or lists of names and numbers."""
        arrays = [np.fromiter(each, object) if _is_plain_list(each) else each for each in columns]
        return cls.of(arrays) if arrays and all(type(each) is np.ndarray for each in arrays) else None

    def ranks(self) -> bytes:
        return np.argsort(self._sorted).astype("<u4").tobytes()

    def order_for(self, ranks: bytes) -> Any:
        """Return where the rows are here, in the order that they had where the ranks come from."""
        return self._sorted[np.frombuffer(ranks, "<u4")]


def columns_of(dataset: Any, without: Container[str]) -> dict[str, Any]:
    """Return the dataset's longest lists, arrays and tables."""
    found = {
        name: each
        for name, each in vars(dataset).items()
        if name not in without and (isinstance(each, list | tuple) or getattr(each, "ndim", 0) > 0)
    }
    lengths = {
        name: len(each) if isinstance(each, list | tuple) else each.shape[0] for name, each in found.items()
    }
    return {name: found[name] for name in found if 0 < lengths[name] == max(lengths.values())}


def _is_plain_list(value: Any) -> bool:
    first = value[0] if type(value) is list else None
    items = first if isinstance(first, list | tuple) else [first]
    return all(isinstance(each, str | int | float | os.PathLike | np.generic) for each in items)


def _as_text(row: Any) -> bytes:
    return ascii(row.tolist()).encode()
