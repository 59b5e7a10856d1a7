"""Rounds in two levels, so that rank 0 hears from each host and not from each rank."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from reknit.cluster.group import ControlGroup, RoundType

Report = TypeVar("Report")
Summary = TypeVar("Summary")
Decision = TypeVar("Decision")


class HostPlace(msgspec.Struct, array_like=True):
    """What a rank must know of the hosts. They are numbered in the order of their lowest ranks."""

    number: int
    hosts: int
    ranks: list[int]
    """Those of this host."""
    leaders: list[int]
    """The lowest rank of each host. Only those ranks get it."""


def places_of(hosts: list[str]) -> list[HostPlace]:
    """Return each rank's place, given the name of its host."""
    by_name: dict[str, list[int]] = {}
    for rank, name in enumerate(hosts):
        by_name.setdefault(name, []).append(rank)
    leaders = [ranks[0] for ranks in by_name.values()]
    places = {
        rank: HostPlace(number, len(leaders), ranks, leaders if rank == ranks[0] else [])
        for number, ranks in enumerate(by_name.values())
        for rank in ranks
    }
    return [places[rank] for rank in range(len(hosts))]


class HostTree:
    def __init__(self, everyone: ControlGroup, place: HostPlace) -> None:
        self.place = place
        self._everyone = everyone
        self._is_nested = 1 < place.hosts < everyone.size
        self.host = self._leaders = ControlGroup.solo()
        if place.hosts == 1:
            self.host = everyone
        elif not self._is_nested:
            self._leaders = everyone
        else:
            self.host = everyone.subgroup(f"host {place.number}", place.ranks, is_on_one_host=True)
            if self.host.is_chief:
                self._leaders = everyone.subgroup("hosts", place.leaders)

    def round(
        self,
        on_host: RoundType[Report, Decision],
        among_hosts: RoundType[Summary, Decision],
        activity: str,
        timeout: float,
        *,
        report: Callable[[], Report],
        summarize: Callable[[list[Report]], Summary],
        decide: Callable[[list[Summary]], list[Decision]],
    ) -> Decision:
        """Run `report` on every rank, `summarize` on each host's first, and `decide` on rank 0.

        Return the decision for this host. An error on any rank is raised on all.
        """
        # A host's leader must have time to name a rank of its own, before rank 0 gives up on it.
        for_hosts = timeout * (2 if self._is_nested else 1)
        patience = timeout + 2 * for_hosts if self._is_nested else 2 * timeout

        def lead(collect: Callable[[], list[Report]]) -> list[Decision]:
            decision = self._leaders.gather_scatter(
                among_hosts, activity, lambda: summarize(collect()), decide, for_hosts
            )
            return [decision] * self.host.size

        try:
            return self.host.relay(on_host, activity, report, lead, timeout, patience)
        finally:
            if self._is_nested:
                self._everyone.outlast_the_others()
