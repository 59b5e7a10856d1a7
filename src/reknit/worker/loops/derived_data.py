"""Saves the data of a loader that the top of an epoch has made from the model, such as pseudo-labels.

A restart in the middle of the epoch would make it from the weights of that moment.
"""

from collections.abc import Container, Iterator
from typing import Any

from reknit.errors import ConfigError, StateError
from reknit.worker.loops import contents
from reknit.worker.loops.members import Step, attributes_of, data_of, is_part_of_a_loader, member
from reknit.worker.loops.saved_values import Models, content_of

Path = tuple[Step, ...]

_DEEPEST = 8


def new_values_in(value: Any, older: Container[int], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the parts of a loader, and their lists and tensors, that are not among the `older` objects."""
    if id(value) in older or len(path) > _DEEPEST:
        return
    yield path, value
    if is_part_of_a_loader(value):
        parts = {name: each for name, each in attributes_of(value).items() if is_part_of_a_loader(each)}
        for name, each in (parts | data_of(value)).items():
            yield from new_values_in(each, older, (*path, ("attribute", name)))
    elif type(value) is list and value and is_part_of_a_loader(value[0]):
        for index, each in enumerate(value):
            yield from new_values_in(each, older, (*path, ("item", index)))


def save_data(values: list[tuple[Path, Any]], older: Container[int]) -> list[tuple[Path, dict[str, Any]]]:
    saved = []
    for path, value in values:
        if path and not is_part_of_a_loader(value) and contents.survey(value, ()).is_data:
            # A `TensorDataset` may pair new labels with images that the script has anyway.
            own = (
                tuple(None if id(each) in older else each for each in value)
                if type(value) is tuple
                else value
            )
            if not (content := content_of(own, Models({}), False)):
                raise ConfigError(
                    f"The epoch has made `{path[-1][1]}` of its dataset from the model, which is too large "
                    "to save. Keep only the labels and the indices there, as in a `Subset`."
                )
            saved.append((path, content))
    return saved


def put_data(loader: Any, saved: list[tuple[Path, dict[str, Any]]]) -> None:
    for path, record in saved:
        live = loader
        for step in path:
            live, assign = member(live, *step)
        content = Models({}).attach(record["content"], record["homes"], False)
        if type(live) is not type(content):
            raise StateError(
                "The epoch makes its loader from the model, and has now made it of other parts. Give it the "
                "same datasets in every case, also if one is empty."
            )
        if type(content) is tuple and len(live) == len(content):
            content = tuple(old if new is None else new for old, new in zip(live, content, strict=True))
        assign(content)
