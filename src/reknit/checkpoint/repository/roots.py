"""Reads a commit's manifest, and the names of the packs that it needs."""

from reknit import units
from reknit.checkpoint.format import manifest, shards
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import LARGEST_MANIFEST, Damage, Manifest
from reknit.errors import CheckpointError
from reknit.storage import Missing, Store
from reknit.threads import map_all

_READERS = 16


def read_root(store: Store, commit: Commit, size: int = LARGEST_MANIFEST) -> Manifest:
    where = f"{store.location}/{commit.key}"
    if size > LARGEST_MANIFEST:
        raise CheckpointError(
            f"{where} has {units.size(size)}, and no manifest has over "
            f"{LARGEST_MANIFEST // units.MIB} MiB. Move it out of the directory."
        )
    try:
        data = store.read(commit.key, 0, size)
    except Missing as error:
        raise Damage(str(error)) from None
    try:
        return manifest.decode(data, commit, where)
    except Damage:
        if (copy := store.recover(commit.key, 0, size, manifest.is_intact)) is None:
            raise
    return manifest.decode(copy, commit, where)


def pack_sizes(store: Store, root: Manifest) -> dict[str, int]:
    sizes = {key: pack.size for key, pack in root.packs.items()}
    for of_host in map_all(lambda shard: shards.read_pack_sizes(store, shard), root.shards, threads=_READERS):
        sizes |= of_host
    return sizes
