"""Keeps this host's votes on its own disk, so that they count after its agent has been started again."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from reknit.agent import protocol
from reknit.agent.controller.effects import Input
from reknit.agent.controller.quorum import Ballot
from reknit.agent.spec import WorkerSpec
from reknit.checkpoint.format import keys
from reknit.checkpoint.format.manifest import LARGEST_MANIFEST, digest
from reknit.errors import StorageError
from reknit.storage import is_bucket, open_store
from reknit.text import printable
from reknit.threads import spawn

_PATIENCE = 10.0


class BallotService:
    def __init__(self, spec: WorkerSpec, report: Callable[[Input], object]) -> None:
        job, nodes = spec.job, spec.nodes
        has_disk = job.is_elastic(nodes.size) and job.dir and not is_bucket(job.dir)
        self.ballot = Ballot(secrets.token_hex(8))
        self._store = open_store(job.dir, timeout=_PATIENCE) if job.dir and has_disk else None
        # Some hosts may share a disk. At a meeting, a host may get another id with each launch.
        owner = nodes.me.host if nodes.meeting else nodes.own_id
        self._key = keys.BALLOT + digest(owner.encode())[:12]
        self._report = report
        self._writing = threading.Lock()
        if self._store:
            with suppress(StorageError, msgspec.DecodeError, UnicodeDecodeError):  # Then it is a new voter.
                data = self._store.read(self._key, 0, LARGEST_MANIFEST)
                self.ballot = msgspec.json.decode(data, type=Ballot)

    def vote(self, vote: protocol.Vote) -> None:
        self.ballot = Ballot(self.ballot.voter, vote.formed, vote.proposed)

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
