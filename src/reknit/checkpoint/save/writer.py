"""Writes one rank's packs of a save."""

from collections.abc import Callable

from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Pack
from reknit.checkpoint.save.messages import Written
from reknit.checkpoint.save.snapshot import Slot, Snapshot
from reknit.storage import Store
from reknit.threads import for_each

_WRITERS = 8


class PackWriter:
    def __init__(self, store: Store, name: str, commit: Commit, snapshot: Snapshot, hashes: set[str]) -> None:
        self._store = store
        self._name = name
        self._commit = commit
        self._snapshot = snapshot
        self._chunks = snapshot.first_chunks(hashes)
        self._packs: dict[str, Pack] = {}

    def write(self, on_progress: Callable[[int], object]) -> Written:
        """Write the packs. After a failure, a second call writes only those that are left."""

        def write_one(numbered: tuple[int, Slot]) -> None:
            key, slot = self._commit.pack_key(self._name, numbered[0]), numbered[1]
            if key in self._packs:
                return
            slot.scan()
            pack, data = slot.pack(self._chunks)
            if pack.size:
                self._store.put(key, data)
                self._packs[key] = pack
            on_progress(len(slot.memory))

        for_each(write_one, enumerate(self._snapshot.slots), threads=_WRITERS)
        return Written(self._packs, *self._snapshot.non_finite())
