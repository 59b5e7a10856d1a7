"""Copies a commit, or some of its packs, from one store to another."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from reknit.checkpoint.format import keys, manifest, shards
from reknit.checkpoint.format.manifest import Damage, Manifest, Pack, Shard
from reknit.checkpoint.restore.reader import read_pack
from reknit.storage import Missing, Store
from reknit.threads import map_all
from reknit.units import MIB

_COPIERS = 8


class Copier:
    """Checks every byte against its hash, and only adds to the target, so a copy can be repeated."""

    def __init__(
        self, source: Store, target: Store, on_progress: Callable[[int], object] | None = None
    ) -> None:
        self.copied: dict[str, int] = {}
        """The size of each pack that the target is known to have whole."""
        self._source = source
        self._target = target
        self._on_progress = on_progress

    def copy_commit(self, root: Manifest) -> str | None:
        """Copy the packs, and then a manifest that stands alone. Return any damage that prevents it."""
        damages = [self.copy_packs(root.packs), *map(self.copy_shard, root.shards)]
        if damage := next(filter(None, damages), None):
            return damage
        with suppress(Missing):
            scores = root.commit.key + keys.SCORES
            self._target.put(scores, self._source.read(scores, 0, MIB))
        self._target.put(root.commit.key, manifest.encode(root.for_one_store()))
        return None

    def copy_shard(self, shard: Shard) -> str | None:
        """Copy one host's packs, and then its shard. Return any damage that prevents it."""
        try:
            if damage := self.copy_packs(shards.read_packs(self._source, shard)):
                return damage
            self._target.put(shard.key, shards.read_bytes(self._source, shard))
        except Damage as damage:
            return str(damage)
        return None

    def copy_packs(self, packs: Mapping[str, Pack]) -> str | None:
        """Copy all the packs that are whole at the source, and return the first damage among the others."""
        wanted = [key for key in packs if key not in self.copied]
        damages = map_all(lambda key: self._copy(key, packs[key]), wanted, threads=_COPIERS)
        return next(filter(None, damages), None)

    def _copy(self, key: str, pack: Pack) -> str | None:
        try:
            if not self._is_whole_there(key, pack):
                self._target.put(key, read_pack(self._source, key, pack))
        except Damage as damage:
            return str(damage)
        self.copied[key] = pack.size
        if self._on_progress:
            self._on_progress(pack.size)
        return None

    def _is_whole_there(self, key: str, pack: Pack) -> bool:
        with suppress(Damage):
            read_pack(self._target, key, pack)
            return True
        return False
