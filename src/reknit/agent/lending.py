"""With no job running, hosts lend their disks, for reading, to the one that gathers."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import Empty, SimpleQueue

import msgspec

from reknit import units
from reknit.checkpoint.spread.disks import DiskService, PeerStore
from reknit.checkpoint.spread.store import SpreadStore
from reknit.cluster import reach
from reknit.cluster.link import LOST_AFTER, Link
from reknit.cluster.roster import Roster
from reknit.cluster.vigil import Vigil
from reknit.cluster.wire import Channel, Invitation, Server, derive, dial
from reknit.errors import PeerError
from reknit.storage import Store
from reknit.threads import in_background, map_all

_ASK_EVERY = 0.3


class _Loan(msgspec.Struct):
    port: int
    name: str
    """The secret of that port follows from this and the job's."""


def lend(store: Store, roster: Roster, timeout: float) -> None:
    """Returns when a gatherer has come, and is done."""
    name, ip = secrets.token_hex(8), roster.listening_ip
    news: SimpleQueue[str | None] = SimpleQueue()

    def serve(channel: Channel) -> None:
        channel.hear(bool)
        channel.tell(_Loan(disk.port, name))
        news.put(None)
        link = Link(channel, 0)

        def end(is_done: bool) -> None:
            link.close()
            news.put("")

        news.put(link.listen(bool, end))

    service = DiskService(store, is_read_only=True)
    with (
        closing(Server(ip, 0, derive(roster.secret, name), service.serve)) as disk,
        closing(Server(ip, roster.me.port, roster.secret, serve)),
    ):
        try:
            news.get(timeout=timeout)
        except Empty:
            raise PeerError(
                f"No host came to gather within {units.duration(timeout)} (--join-timeout). "
                "On one of them, add the directory to gather into."
            ) from None
        while (problem := news.get()) is None:  # The link's own deadline bounds this.
            pass
        if problem:
            raise PeerError(f"Lost contact with the host that gathers: {problem}. See its output.")


@contextmanager
def borrow(own: Store, roster: Roster, timeout: float, say: Callable[[str], object]) -> Iterator[SpreadStore]:
    """All the hosts' disks as one."""
    disks, vigil = {roster.index: own}, Vigil(timeout, say)
    with ExitStack() as loans:

        def ask(host: int) -> str | None:
            try:
                channel = dial(roster.invitation(host), LOST_AFTER)
            except (OSError, UnicodeError) as error:
                return reach.reason(error)
            try:
                channel.tell(True)
                loan: _Loan = channel.hear(_Loan)
            except OSError:
                channel.close()
                return "it answers but does not lend its disk, so the job may still be running there"
            loans.callback(channel.close)
            loans.enter_context(_holding(Link(channel, host)))
            task, secret = roster.hosts[host], derive(roster.secret, loan.name)
            disks[host] = PeerStore(task.address, Invitation(task.host, loan.port, secret))
            return None

        while absent := [host for host in range(roster.size) if host not in disks]:
            reasons = zip(absent, map_all(ask, absent, threads=64), strict=True)
            if still := {roster.hosts[host]: why for host, why in reasons if why}:
                vigil.note(still)
                time.sleep(_ASK_EVERY)
        addresses = [task.address for task in roster.hosts]
        yield SpreadStore([disks[host] for host in range(roster.size)], addresses, roster.index, replicas=1)


@contextmanager
def _holding(link: Link) -> Iterator[None]:
    listener = in_background(lambda: link.listen(bool, lambda message: None))
    yield
    link.send(True)
    with suppress(TimeoutError):
        listener.result(LOST_AFTER)
