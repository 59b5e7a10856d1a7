"""Writes one rank's packs of a save."""

from collections.abc import Callable, Container
from concurrent.futures import Future
from contextlib import suppress

from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Pack
from reknit.checkpoint.save.early_writer import WRITERS, EarlyWriter, SlotLayout
from reknit.checkpoint.save.messages import Written
from reknit.checkpoint.save.snapshot import Slot, Snapshot
from reknit.storage import Full, Store
from reknit.threads import for_each


class PackWriter:
    def __init__(self, store: Store, name: str, commit: Commit, likely: Container[SlotLayout] = ()) -> None:
        """The slots that are `likely` to be needed whole are written as soon as `early` is offered them."""
        self.commit = commit
        self.early = EarlyWriter(likely, self._write_whole)
        self._store = store
        self._name = name
        self._begun: dict[int, Future[object]] | None = None
        self._renamed: set[int] = set()
        self._packs: dict[int, dict[str, Pack]] = {}

    def write(self, snapshot: Snapshot, wanted: set[int], on_progress: Callable[[int], object]) -> Written:
        """Write the chunks with these ids. After a failure, a second call writes only what is left."""
        if self._begun is None:
            self._begun = self.early.stop()
        begun = self._begun

        def write_one(numbered: tuple[int, Slot]) -> None:
            index, slot = numbered
            if index in self._packs:
                return
            pack, data = slot.pack(wanted)
            early = begun.pop(index, None)
            if early and len(pack.pieces) < len(slot.chunks):
                self._discard(index, early)
                early = None
            # A request that was given up may still arrive, so a key never stands for two contents.
            key = self._key(index + len(snapshot.slots) * (index in self._renamed))
            if early:
                early.result()
            elif pack.size:
                self._store.put(key, data)
            self._packs[index] = {key: pack} if pack.size else {}
            on_progress(len(slot.memory))

        for_each(write_one, enumerate(snapshot.slots), threads=WRITERS)
        packs = {key: pack for each in self._packs.values() for key, pack in each.items()}
        return Written(packs, *snapshot.non_finite())

    def _write_whole(self, index: int, slot: Slot) -> None:
        self._store.put(self._key(index), slot.pack(set(map(id, slot.chunks)))[1])

    def _discard(self, index: int, early: Future[object]) -> None:
        self._renamed.add(index)
        with suppress(Full):
            early.result()
        self._store.delete(self._key(index))

    def _key(self, index: int) -> str:
        return self.commit.pack_key(self._name, index)
