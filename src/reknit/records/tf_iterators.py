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
        for cursor, buffer in sorted(found, key=lambda each: bool(each[1])):  # A buffer on any path counts.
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
    # Any dataset comes here, also a chain of a thousand `concatenate`s, which is too deep for recursion.
    pending: list[tuple[Any, str | None]] = [(dataset, None)]
    seen = set()
    while pending:
        dataset, buffer = pending.pop()
        if cursor := cursor_of(dataset):
            yield cursor, buffer
        elif (key := (id(dataset), buffer)) not in seen:
            seen.add(key)
            step = type(dataset).__name__.strip("_").removesuffix("Dataset")
            pending += [(each, buffer if step in _HOLD_NOTHING else step) for each in dataset._inputs()]
