"""Keeps this host's votes on its own disk, so that they count after its agent has been started again."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from reknit.agent import protocol
from reknit.agent.controller.effects import Input
from reknit.agent.controller.quorum import Ballot, merged
from reknit.agent.spec import WorkerSpec
from reknit.checkpoint.format import keys
from reknit.checkpoint.format.manifest import LARGEST_MANIFEST, digest
from reknit.errors import StorageError
from reknit.storage import PARTIAL, Store, is_bucket, open_store
from reknit.text import printable
from reknit.threads import spawn

_PATIENCE = 10.0


class BallotService:
    def __init__(self, spec: WorkerSpec, report: Callable[[Input], object]) -> None:
        job, nodes = spec.job, spec.nodes
        has_disk, is_elastic = job.dir and not is_bucket(job.dir), job.is_elastic(nodes.size)
        self.ballot = Ballot(secrets.token_hex(8))
        self._store = open_store(job.dir, timeout=_PATIENCE) if job.dir and has_disk else None
        # Some hosts may share a disk. At a meeting, a host may get another id with each launch.
        owner = nodes.me.host if nodes.meeting else nodes.own_id
        self._key = keys.BALLOT + digest(owner.encode())[:12]
        self._report = report
        self._writing = threading.Lock()
        self._outdates_ballots = not (is_elastic or nodes.is_lone_evaluator)
        if self._store and is_elastic:
            # The disk knows who trained last, also if this host has another address now.
            stored = dict(_ballots_on(self._store))
            known, own = merged(stored.values()), stored.pop(self._key, self.ballot)
            others = [each.voter for each in stored.values()]
            self.ballot = Ballot(own.voter, known.formed, known.proposed, others)

    def note_start(self) -> None:
        """Delete the ballots if the job needs every host. It takes no vote, so they are out of date now."""

        def delete(store: Store) -> None:
            with suppress(StorageError):  # A ballot that stays can only make a later job wait.
                for key in _keys_on(store):
                    store.delete(key)

        if (store := self._store) and self._outdates_ballots:
            self._outdates_ballots = False
            spawn("deleting old votes", lambda: delete(store))

    def vote(self, vote: protocol.Vote) -> None:
        self.ballot = msgspec.structs.replace(self.ballot, formed=vote.formed, proposed=vote.proposed)

        def store() -> None:
            problem = None
            try:
                with self._writing:  # Each write is of the newest ballot, so their order does not matter.
                    if self._store:
                        self._store.put(self._key, msgspec.json.encode(self.ballot))
            except StorageError as error:
                problem = printable(str(error))
            if vote.proposed:
                self._report(protocol.Voted(vote.proposed[-1].number, problem))

        spawn("storing a vote", store)


def _keys_on(store: Store) -> list[str]:
    return [key for key in store.list(keys.JOBS) if key.startswith(keys.BALLOT) and PARTIAL not in key]


def _ballots_on(store: Store) -> Iterator[tuple[str, Ballot]]:
    """Yield those that can be read. A host without its own is a new voter."""
    with suppress(StorageError):
        for key in _keys_on(store):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield key, msgspec.json.decode(store.read(key, 0, LARGEST_MANIFEST), type=Ballot)
