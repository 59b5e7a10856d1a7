"""Reads a directory's commits from the newest back, at a cost that does not grow with the older ones."""

import itertools
from collections.abc import Iterator
from functools import cached_property

from reknit.checkpoint.repository.pack_index import PackIndex, is_stored
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.repository.retention import Summary
from reknit.threads import for_each

_LIST_UP_TO = 32
"""With more commits, asking for the packs of the newest costs less than listing those of all."""
_AT_ONCE = 32


class NewestCommits:
    """For a reader that expects to need the last `wanted` commits. Damage is noted in the repository."""

    def __init__(self, repository: Repository, wanted: int = 1) -> None:
        self.repository = repository
        self._wanted = wanted
        self._commits = repository.commits()
        self._is_listed = len(self._commits) <= max(_LIST_UP_TO, wanted)

    @cached_property
    def pack_index(self) -> PackIndex:
        """It knows at least the packs of the commits that have been returned."""
        return PackIndex(self.repository.store, None if self._is_listed else {})

    def whole(self) -> Summary | None:
        """Return the newest commit with no known damage."""
        return next(filter(self._is_whole, self._newest_first()), None)

    def readable(self) -> list[Summary]:
        """Return the last commits whose manifests can be read, whole or not, in commit order."""
        summaries = list(itertools.islice(self._newest_first(), self._wanted))[::-1]
        for each in summaries:
            self._is_whole(each)
        return summaries

    def _newest_first(self) -> Iterator[Summary]:
        for end in range(len(self._commits), 0, -self._wanted):
            yield from reversed(self.repository.summaries(self._commits[max(0, end - self._wanted) : end]))

    def _is_whole(self, summary: Summary) -> bool:
        index = self.pack_index
        if not self._is_listed:
            needed = index.packs_of(summary)

            def look_up(key: str) -> None:
                if is_stored(self.repository.store, key, needed[key]):
                    index.sizes[key] = needed[key]

            for_each(look_up, [key for key in needed if key not in index.sizes], threads=_AT_ONCE)
        return bool(self.repository.whole([summary], index))
