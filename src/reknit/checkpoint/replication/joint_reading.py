"""Lets the ranks of a job read a directory of which each host's disk holds only a part."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import msgspec

from reknit.arguments import refuse
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.replication import histories
from reknit.checkpoint.replication.peer import DiskService
from reknit.checkpoint.replication.store import SpreadStore
from reknit.checkpoint.repository.pack_index import seats_in
from reknit.checkpoint.repository.repository import Repository
from reknit.cluster.group import ControlGroup, RoundType
from reknit.net.channel import derive
from reknit.net.disks import Disk, Disks
from reknit.net.server import Server, blocking
from reknit.storage import RetryingStore


class _View(msgspec.Struct):
    """What a rank finds on its own disk."""

    disk: str
    newest: Commit | None
    is_spread: bool
    """Other disks may then have packs that this one lacks, or good copies of damaged ones."""


_COMPARE: RoundType[_View, list[int] | None] = RoundType(_View, list[int] | None)
_SERVE: RoundType[Disk | None, list[Disk]] = RoundType(Disk | None, list[Disk])


@contextmanager
def read_jointly(
    own: RetryingStore, group: ControlGroup, ip: str, secret: str
) -> Iterator[RetryingStore | None]:
    """Yield the disks of all hosts as one store, or None if every rank can read `own` alone.

    One rank serves each disk during the block, which must therefore end with a round of all ranks.
    """
    repository, name = Repository(own), f"{group.host.name or ip}:{own.location}"

    def look() -> _View:
        return _View(name, max(repository.commits(), default=None), bool(seats_in(own)))

    def choose_servers(views: list[_View]) -> list[int] | None:
        """Return for each rank the rank that serves its disk."""
        first = {view.disk: rank for rank, view in reversed(list(enumerate(views)))}
        if len(first) == 1 or all(view.newest == views[0].newest and not view.is_spread for view in views):
            return None
        return [first[view.disk] for view in views]

    if not (
        server_of := group.gather_broadcast(
            _COMPARE, "look for checkpoints", look, choose_servers, own.timeout
        )
    ):
        yield None
        return
    secret = derive(secret, "joint reading")
    with ExitStack() as serving:

        def serve() -> Disk | None:
            if server_of[group.rank] != group.rank:
                return None
            service = blocking(DiskService(own, is_read_only=True).serve)
            return Disk(name, ip, serving.enter_context(closing(Server(ip, 0, secret, service))).port)

        def open_disks(disks: list[Disk]) -> SpreadStore:
            place = sorted(set(server_of)).index(server_of[group.rank])
            spread = SpreadStore.open(own.location, Disks(disks, place, 1, secret))
            spread.repairs = False
            return spread

        def check(reports: list[Disk | None]) -> list[Disk]:
            spread = open_disks(disks := [each for each in reports if each]).with_retries(own.timeout)
            refuse(histories.problems_of_reading(spread.disks, spread.hosts))
            return disks

        yield own.over(
            open_disks(group.gather_broadcast(_SERVE, "serve its disk", serve, check, own.timeout))
        )
