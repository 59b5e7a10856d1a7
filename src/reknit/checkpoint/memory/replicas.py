"""Finds out which tensors are the same on all ranks, and so need not be copied by each."""

from typing import NamedTuple

import msgspec

from reknit.checkpoint.format.manifest import digest
from reknit.checkpoint.memory.copier import rescuable
from reknit.checkpoint.save import drift
from reknit.checkpoint.save.items import WriteItem
from reknit.cluster.group import ControlGroup, RoundType


class Likeness(NamedTuple):
    can_split: bool = False
    """The replicated tensors are equal."""
    can_rescue: bool = False
    """All large tensors are, so that any survivor has those of a rank that is gone."""


_COMPARE: RoundType[tuple[str, str], Likeness] = RoundType(tuple[str, str], Likeness)


def compare_ranks(sources: dict[str, WriteItem], group: ControlGroup, timeout: float) -> Likeness:
    """All ranks must call it."""

    def look() -> tuple[str, str]:
        replicated = {
            name: each.tensor for name, each in sources.items() if each.tensor.placement == "replicated"
        }
        large = {name: each.tensor for name, each in rescuable(sources).items()}
        if any(each.placement == "sharded" for each in large.values()):
            large = {}
        sums = drift.checksums_of(replicated | large)
        first, second = (
            digest(msgspec.json.encode([(n, some[n].dtype, some[n].shape, sums[n]) for n in sorted(some)]))
            for some in (replicated, large)
        )
        return first, second if large else ""

    def decide(reports: list[tuple[str, str]]) -> Likeness:
        replicated, large = map(set, zip(*reports, strict=True))
        return Likeness(len(replicated) == 1, len(large) == 1 and "" not in large)

    return group.gather_broadcast(_COMPARE, "compare its replicas", look, decide, timeout)
