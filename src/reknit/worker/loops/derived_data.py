"""Saves the data of a loader that the top of an epoch has made from the model, such as pseudo-labels.

A restart in the middle of the epoch would make it from the weights of that moment.
"""

import sys
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from reknit.errors import ConfigError, StateError
from reknit.state.outlines import is_table
from reknit.units import MIB
from reknit.worker.loops import contents, tables
from reknit.worker.loops.access import member
from reknit.worker.loops.members import data_of
from reknit.worker.loops.mutations import Chain
from reknit.worker.loops.objects import attributes_of, is_part_of_a_loader
from reknit.worker.loops.saved_values import Models, content_of

_DEEPEST = 8
_USE_A_SUBSET = "Keep what comes from the model in lists or tensors, such as the indices of a `Subset`."
_MOST_ROWS = 1024 * MIB
_OF_FORMAT = "_format_", "_output_all_columns"


def new_values_in(value: Any, older: Container[int], path: Chain = ()) -> Iterator[tuple[Chain, Any]]:
    """Yield the parts of a loader, and their data, that are not among the `older` objects."""
    if id(value) in older or len(path) > _DEEPEST:
        return
    yield path, value
    if is_part_of_a_loader(value):
        attributes = attributes_of(value).items()
        parts = {name: each for name, each in attributes if is_part_of_a_loader(each) or _is_a_table(each)}
        for name, each in (parts | data_of(value)).items():
            yield from new_values_in(each, older, (*path, ("attribute", name)))
    elif type(value) is list and value and is_part_of_a_loader(value[0]):
        for index, each in enumerate(value):
            yield from new_values_in(each, older, (*path, ("item", index)))


def is_content(value: Any) -> bool:
    is_sequence = type(value) in (list, tuple) or contents.is_tensor(value)
    return (is_sequence and contents.survey(value, ()).is_data) or _is_a_table(value)


def save_data(values: list[tuple[Chain, Any]], older: Container[int]) -> list[tuple[Chain, dict[str, Any]]]:
    saved: list[tuple[Chain, dict[str, Any]]] = []
    for path, value in values:
        if fingerprint := _fingerprint_of(value):
            saved.append((path, {"fingerprint": fingerprint, "rows": _rows_of(value)}))
        elif is_content(value):
            try:
                record = content_of(_own_part_of(value, older), Models({}), False)
            except StateError:
                record = {}
            if not record:
                raise ConfigError(
                    f"The epoch has made a {type(value).__name__} of its loader from the model, and that "
                    f"cannot be saved. {_USE_A_SUBSET}"
                )
            saved.append((path, record | {"type": type(value).__name__}))
    return saved


def put_data(loader: Any, saved: list[tuple[Chain, dict[str, Any]]]) -> Any:
    """Return the loader with the saved data. It is another object if it is just a list of batches."""
    holder = [loader]
    for path, record in saved:
        live: Any = holder
        for step in ("item", 0), *path:
            live, assign = member(live, *step)
        if record.get("rows") is not None and _fingerprint_of(live):
            assign(_with_rows(live, record["rows"]))
            continue
        is_of_type = record.get("type") in (None, type(live).__name__)
        if not is_of_type or record.get("fingerprint") != _fingerprint_of(live):
            raise StateError(
                "The epoch makes its loader from the model, and has now made another, which cannot be put "
                f"back. {_USE_A_SUBSET} Then roll back to a checkpoint from the end of an epoch."
            )
        if "content" in record:
            content = Models({}).attach(record["content"], record["homes"], False)
            if type(live) is tuple and len(live) == len(content):
                content = tuple(old if new is None else new for old, new in zip(live, content, strict=True))
            assign(tables.remake_table(content) if is_table(live) else content)
    return holder[0]


def _rows_of(dataset: Any) -> Any:
    """Return a Hugging Face dataset in Arrow's stream format, unless each save would take too long."""
    if dataset.data.nbytes * len(dataset) > _MOST_ROWS * len(dataset.data):
        return None
    arrow, table = sys.modules["pyarrow"], dataset.with_format("arrow")[:]
    with arrow.ipc.new_stream(sink := arrow.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _with_rows(dataset: Any, rows: Any) -> Any:
    made = type(dataset)(sys.modules["pyarrow"].ipc.open_stream(rows.tobytes()).read_all(), dataset.info)
    vars(made).update({name: each for name, each in vars(dataset).items() if name.startswith(_OF_FORMAT)})
    return made


def _own_part_of(value: Any, older: Container[int]) -> Any:
    """A `TensorDataset` may pair new labels with images that the script has anyway."""
    if is_table(value):
        return tables.describe_table(value)
    return tuple(None if id(each) in older else each for each in value) if type(value) is tuple else value


def _is_a_table(value: Any) -> bool:
    return is_table(value) or bool(_fingerprint_of(value))


def _fingerprint_of(value: Any) -> str | None:
    """Return what names the rows of a Hugging Face dataset, which lie in files of its own."""
    return vars(value).get("_fingerprint") if type(value).__module__.startswith("datasets.") else None
