"""Reads back the packs that saves keep referring to, and repairs them from the snapshot.

A frozen tensor is written once, so one flipped bit in its pack would ruin every checkpoint.
"""

import logging
import threading
import time
from contextlib import suppress

from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Damage, Pack, digest
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.restore.reader import read_pack
from reknit.checkpoint.save.arena import Arena
from reknit.errors import ReknitError
from reknit.storage import Missing, RetryingStore, Store
from reknit.threads import for_each, spawn

BYTES_PER_SECOND = 32e6
"""In the background, for all ranks together."""
_READERS = 8

log = logging.getLogger("reknit")


class Scrubber:
    """For one rank's pieces of the newest commit. It reads each at most once for each save."""

    def __init__(self, store: RetryingStore, arena: Arena, ranks: int) -> None:
        self._store = store
        self._arena = arena
        self._rate = BYTES_PER_SECOND / ranks
        self._commit = Commit(0, 0, 0)
        self._packs: dict[str, Pack] = {}
        self._offsets: dict[str, int] = {}
        self._checked_at: dict[str, float] = {}
        self._not_before = 0.0
        self._stop = threading.Event()
        self._reading = threading.Lock()

    def start(self, commit: Commit, packs: dict[str, Pack], offsets: dict[str, int]) -> None:
        """Check `packs` slowly in the background. `offsets` says where in the arena their pieces lie."""
        self.stop()
        self._commit, self._packs, self._offsets = commit, packs, offsets
        self._checked_at = {key: self._checked_at.get(key, 0.0) for key in packs}
        if packs:
            self._stop = stop = threading.Event()
            oldest_first = sorted(packs, key=self._checked_at.__getitem__)
            in_turn = {key: packs[key] for key in oldest_first}
            spawn("checking stored packs", lambda: self._check_slowly(commit, in_turn, stop))

    def stop(self) -> None:
        self._stop.set()

    def check_all(self) -> None:
        """Check all packs at full speed. No save may be in flight."""
        self.stop()
        packs, self._packs = self._packs, {}
        for_each(lambda key: self._check(self._store, self._commit, key, packs[key]), packs, threads=_READERS)

    def _check_slowly(self, commit: Commit, packs: dict[str, Pack], stop: threading.Event) -> None:
        store = self._store.for_background()
        with self._reading:  # On storage that hangs, each save would otherwise add a request.
            for key, pack in packs.items():
                if stop.wait(max(0, self._not_before - time.monotonic())):
                    return
                self._checked_at[key] = now = time.monotonic()
                self._not_before = now + pack.size / self._rate
                with suppress(ReknitError):  # The saves tell of storage that is down.
                    self._check(store, commit, key, pack)

    def _check(self, store: Store, commit: Commit, key: str, pack: Pack) -> None:
        try:
            read_pack(store, key, pack)
        except Damage as damage:
            try:
                stored = bytes(store.read(key, 0, pack.size))
            except Missing:
                if not Repository(store).exists(commit):  # Both were pruned.
                    return
                stored = b""
            if repaired := self._patch(stored, pack):
                fencing.check_current(store, commit.attempt)
                store.put(key, repaired)
                log.warning("%s It has been written again from memory. Check that storage.", damage)

    def _patch(self, stored: bytes, pack: Pack) -> memoryview | None:
        """Return the repaired pack, or None if the state has changed and no longer needs these pieces."""
        data = bytearray(stored.ljust(pack.size, b"\0"))
        for piece_hash, (offset, length) in pack.pieces.items():
            if digest(data[offset : offset + length]) != piece_hash:
                piece = self._arena.copy(self._offsets.get(piece_hash, 0), length)
                if digest(piece) != piece_hash:
                    return None
                data[offset : offset + length] = piece
        return memoryview(data)
