"""Decides whether one rank's variant of an item may stand for all ranks."""

import re
from collections.abc import Callable

from reknit.checkpoint.format.manifest import Item, Manifest

_STATISTIC = re.compile(r"(^|[/.])((running|moving)_\w+|num_batches_tracked)(@\d+)?$")

VariantsOf = Callable[[str], list[Item]]
"""Returns a name's variants on all ranks, which may take reading every host's shard."""


def needs_all_ranks(name: str, first: Item, variants_of: VariantsOf) -> bool:
    """Return whether a tensor differs between ranks, and is more than a running statistic."""
    if first.kind != "tensor" or first.is_statistic or _STATISTIC.search(name):
        return False
    lowest, *others = variants_of(name)
    if all(_content(each) == _content(lowest) for each in others):
        return False
    # `min(best, loss)` puts a tensor where the script had a number.
    return not (first.owner and not first.shape and any(e.kind == "plain" for e in variants_of(first.owner)))


def is_on_all_ranks(manifest: Manifest, name: str) -> bool:
    if manifest.shards:
        return name not in manifest.partial
    holders = sum(len(each.ranks or ()) or manifest.world_size for each in manifest.items[name])
    return holders >= manifest.world_size


def _content(item: Item) -> object:
    return item.dtype, item.shape, set(item.pieces)
