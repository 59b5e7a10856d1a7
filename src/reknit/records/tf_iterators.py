"""Watches the iterators that TensorFlow makes over records, since what they hold back counts as trained on.

TensorFlow has no hook for this, so two of its constructors are wrapped. Other datasets pass unchanged.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from reknit.records.ordering.cursor import Cursor

CursorOf = Callable[[Any], Cursor | None]

_HOLD_NOTHING = {
    "Batch", "Filter", "IgnoreErrors", "Map", "Name", "Options", "PaddedBatch", "Repeat", "Restructured",
    "Take", "TakeWhile", "Zip",
}  # fmt: skip


def watch_iterators(iterator: Any, multi_device_iterator: Any, cursor_of: CursorOf) -> None:
    """Wrap those two classes. `cursor_of` gives the cursor of a dataset that reads records itself."""
    create, distribute = iterator._create_iterator, multi_device_iterator.__init__

    def note_buffers(dataset: Any) -> bool:
        found = list(_cursors_under(dataset, cursor_of))
        for cursor, buffer in found:
            cursor.buffered_by = buffer
        return bool(found)

    @functools.wraps(create)
    def create_noting(self: Any, dataset: Any) -> None:
        note_buffers(dataset)
        create(self, dataset)

    @functools.wraps(distribute)
    def distribute_unbuffered(
        self: Any, dataset: Any = None, devices: Any = None, *rest: Any, **options: Any
    ) -> None:
        if dataset is not None and note_buffers(dataset) and not rest:
            options |= {"max_buffer_size": 0, "prefetch_buffer_size": 0}
        distribute(self, dataset, devices, *rest, **options)

    iterator._create_iterator, multi_device_iterator.__init__ = create_noting, distribute_unbuffered


def _cursors_under(dataset: Any, cursor_of: CursorOf) -> Iterator[tuple[Cursor, str | None]]:
    """Yield each cursor that the dataset reads, with the first step after it that may hold records back."""
    if cursor := cursor_of(dataset):
        yield cursor, None
        return
    step = type(dataset).__name__.strip("_").removesuffix("Dataset")
    for source in dataset._inputs():
        for cursor, buffer in _cursors_under(source, cursor_of):
            yield cursor, buffer or (None if step in _HOLD_NOTHING else step)
