"""Checks that the tensors which should be equal on all ranks are, before the ranks split them."""

from collections import Counter

import msgspec

from reknit import units
from reknit.checkpoint.format.manifest import digest
from reknit.checkpoint.save.items import WriteItem
from reknit.checkpoint.save.snapshot import CORES
from reknit.state.tensor import Tensor
from reknit.threads import map_all
from reknit.units import MIB

_MOST_NAMED = 3


def fingerprint(sources: dict[str, WriteItem]) -> str:
    """Return a hash of which tensors are replicated. Ranks split them only if theirs are equal."""
    found = [(name, t.dtype, t.shape, bool(t.device)) for name, t in _replicated(sources).items()]
    return digest(msgspec.json.encode(found))


def checksums(sources: dict[str, WriteItem]) -> dict[str, int]:
    """Return those of all replicated tensors. One that is left out could be saved as a mix of the ranks'."""
    return checksums_of(_replicated(sources))


def checksums_of(tensors: dict[str, Tensor]) -> dict[str, int]:
    devices = {tensor.device for tensor in tensors.values() if tensor.device}
    for device in devices:
        device.synchronize()  # Other streams may still be updating the state.
    is_small = sum(tensor.nbytes for tensor in tensors.values()) < MIB
    sums = map_all(
        lambda tensor: tensor.checksum(), tensors.values(), threads=1 if devices or is_small else CORES
    )
    return dict(zip(tensors, sums, strict=True))


def describe_drift(reports: list[dict[str, int]]) -> str:
    """Name the tensors whose `checksums` differ, and the ranks that are in the minority."""
    found = []
    for name in sorted(reports[0]):
        [(usual, _)] = Counter(report[name] for report in reports).most_common(1)
        if odd := [rank for rank, report in enumerate(reports) if report[name] != usual]:
            others = units.ranks(set(range(len(reports))).difference(odd))
            found.append(f"{name} on {units.ranks(odd)} differs from {others}")
    more = f"; and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
    return "; ".join(found[:_MOST_NAMED]) + more


def _replicated(sources: dict[str, WriteItem]) -> dict[str, Tensor]:
    return {n: sources[n].tensor for n in sorted(sources) if sources[n].tensor.placement == "replicated"}
