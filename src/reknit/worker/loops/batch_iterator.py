"""The iterator that `run.batches` returns."""

import sys
from collections.abc import Iterator
from typing import Any

from reknit.worker.loops.wrappers import advance_count, check_collector, enumerates_around


class BatchIterator:
    """Moves an `enumerate` around it on to the resumed batch.

    `batches` first yields the number of batches that it skips. `checked` has the loops that were looked at.
    """

    def __init__(self, batches: Iterator[Any], loader: Any, checked: set[Any], site: object) -> None:
        self._batches = batches
        self._loader = loader
        self._checked = checked
        self._site = site
        self._has_begun = False

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        """Stand in for the loader in a function that trains for one epoch."""
        if name not in ("dataset", "sampler", "batch_size"):
            raise AttributeError(f"`run.batches` has no attribute {name!r}. Read it from the loader.")
        return getattr(self._loader, name)

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Any:
        if not self._has_begun:
            self._has_begun, skipped = True, next(self._batches)
            if skipped or self._site not in self._checked:
                for counter in enumerates_around(self):
                    advance_count(counter, skipped)  # It reads its count only once this call has returned.
            if self._site not in self._checked:
                check_collector(sys._getframe(1))
            self._checked.add(self._site)
        return next(self._batches)
