"""Describes a pandas `DataFrame` or `Series` as arrays and plain values."""

import sys
from typing import Any

import numpy as np

from reknit.errors import StateError
from reknit.worker.loops import contents

_SURVEYED_ROWS = 100


def fingerprint_of(table: Any, *, is_whole: bool) -> int:
    """Return a number that changes with the cells. Unless it `is_whole`, it samples the rows of a dataset."""
    cells = (table if is_whole else table.iloc[:: 1 + len(table) // _SURVEYED_ROWS]).to_numpy()
    as_bytes = repr(cells.tolist()) if cells.dtype == object else cells.tobytes()
    return hash((table.shape, as_bytes))


def describe_table(table: Any) -> dict[str, Any]:
    """Raise if it has values that are not plain, such as categories or time zones."""
    if table.ndim == 1:
        return {"index": _describe(table.index), "values": _describe(table)}
    columns = [_describe(each) for _, each in table.items()]
    return {"index": _describe(table.index), "labels": _describe(table.columns), "columns": columns}


def remake_table(description: dict[str, Any]) -> Any:
    pandas = sys.modules["pandas"]
    if "values" in description:
        return _remake(pandas.Series, description["values"]).set_axis(
            _remake(pandas.Index, description["index"])
        )
    columns = {place: _remake(pandas.Series, each) for place, each in enumerate(description["columns"])}
    index = _remake(pandas.Index, description["index"])
    table = pandas.DataFrame(columns, index=range(len(index))).set_axis(index)
    return table.set_axis(_remake(pandas.Index, description["labels"]), axis=1)


def _describe(column: Any) -> tuple[Any, str, Any]:
    dtype = column.dtype
    if getattr(column, "nlevels", 1) > 1 or not (isinstance(dtype, np.dtype) or str(dtype).startswith("str")):
        raise StateError(f"A column of {dtype} cannot be described.")
    if dtype.kind in "mM":
        return column.name, str(dtype), column.to_numpy().view(np.int64).copy()
    values = column.tolist() if dtype.kind in "OU" else column.to_numpy().copy()
    if not contents.survey((column.name, values), ()).is_data:
        raise StateError("A column of objects cannot be described.")
    return column.name, str(dtype), values


def _remake(kind: Any, description: tuple[Any, str, Any]) -> Any:
    name, dtype, values = description
    is_time = dtype.startswith(("datetime64", "timedelta64"))
    return kind(values.view(dtype) if is_time else values, dtype=dtype, name=name)
