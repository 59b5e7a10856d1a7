"""Decides whether the hosts that are here may go on, when no shared storage can settle it.

This is dynamic voting (Yeger Lotem, Keidar and Dolev, 1997). Any two quorums of one electorate have a host
in common, and that host remembers which side it has voted with.
"""

from collections.abc import Collection, Iterable

import msgspec

from reknit.cluster.nodes import NodeId


class Electorate(msgspec.Struct, frozen=True):
    """The hosts of one generation that have a say in the next."""

    number: int
    trainers: dict[str, NodeId]
    """By voter."""
    tiebreaker: str
    """A voter that waits, or else the first that trains."""

    def has_quorum(self, voters: Collection[str]) -> bool:
        votes = 2 * sum(voter in voters for voter in self.trainers)
        return votes > len(self.trainers) or (votes == len(self.trainers) and self.tiebreaker in voters)


class Ballot(msgspec.Struct, frozen=True):
    """What one host has agreed to. Its disk keeps it."""

    voter: str = ""
    """A host with an emptied disk is a new voter, since it has forgotten its votes."""
    formed: Electorate | None = None
    proposed: list[Electorate] = []
    """Later ones, which may have been formed without this host's hearing of it."""
    others_on_disk: list[str] = []
    """The voters that this host was under earlier addresses, or that share its disk."""

    @property
    def electorates(self) -> list[Electorate]:
        return [self.formed, *self.proposed] if self.formed else self.proposed


def merged(ballots: Iterable[Ballot]) -> Ballot:
    """Return what these hosts know together."""
    ballots = list(ballots)
    formed = max(filter(None, (each.formed for each in ballots)), key=lambda each: each.number, default=None)
    later = (new for each in ballots for new in each.proposed if not formed or new.number > formed.number)
    # Of proposals with the same voters the last will do, or retries would make the list grow.
    distinct = {(*each.trainers, each.tiebreaker): each for each in sorted(later, key=lambda e: e.number)}
    return Ballot("", formed, list(distinct.values()))
