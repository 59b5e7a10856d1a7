"""Copies a spread directory into one that stands alone."""

from collections.abc import Callable
from contextlib import suppress

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Damage
from reknit.checkpoint.replication.copying import Copier
from reknit.checkpoint.replication.reconcile import still_retained
from reknit.checkpoint.replication.store import largest
from reknit.checkpoint.repository.pack_index import PackIndex
from reknit.checkpoint.repository.repository import Repository
from reknit.storage import Missing, Store
from reknit.threads import for_each

_COPIERS = 8


class Gathering:
    """Only adds to `target`, and a commit only once it is whole, so it can be repeated from any host."""

    def __init__(self, source: Store, target: Store) -> None:
        self.on_progress: Callable[[int], object] = lambda nbytes: None
        self._source = source
        self._target = target
        self._repository = Repository(source)
        self.commits = still_retained(self._repository, self._repository.commits())
        self._copier = Copier(source, target, lambda nbytes: self.on_progress(nbytes))

    @property
    def nbytes(self) -> int:
        packs_of = PackIndex(self._source, {}).packs_of
        return sum(largest(list(map(packs_of, self._repository.summaries(self.commits)))).values())

    def run(self) -> dict[Commit, str | None]:
        """Copy all commits, and return what each still lacks, if anything."""
        # Until the newest is whole, a job in the target would start afresh, or from an older step.
        marker = self.commits[-1].key + keys.GATHERING
        self._target.put(marker, b"")
        for folder in keys.ATTEMPTS, *keys.LOGS:
            self._copy_folder(folder)
        lacks = {commit: self._copy_commit(commit) for commit in reversed(self.commits)}
        if not lacks[self.commits[-1]]:
            self._target.delete(marker)
        return dict(sorted(lacks.items()))

    def _copy_folder(self, folder: str) -> None:
        sizes, present = self._source.list(folder), self._target.list(folder)

        def copy(key: str) -> None:
            with suppress(Missing):
                self._target.put(key, self._source.read(key, 0, sizes[key]))

        for_each(copy, filter(keys.is_lasting, sizes.keys() - present.keys()), threads=_COPIERS)

    def _copy_commit(self, commit: Commit) -> str | None:
        try:
            found = self._repository.root(commit)
        except Damage as damage:
            return str(damage)
        if not (problem := self._copier.copy_commit(found)):
            return None
        needs = PackIndex(self._source, self._copier.copied).required_disks(self._repository.remember(found))
        return f"It needs {needs}." if needs else problem
