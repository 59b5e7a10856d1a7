"""Whether the job that last claimed a directory can still write to it. No clock decides that."""

from typing import Literal, NamedTuple

from reknit.checkpoint.repository import commit_index, fencing
from reknit.storage import Store


class Writer(NamedTuple):
    attempt: int
    claim: fencing.AttemptRecord
    state: Literal["running", "ended", "unknown"]
    """It is unknown if the process ran on another machine, and did not close the directory."""

    @classmethod
    def of(cls, store: Store) -> "Writer":
        attempt = fencing.latest(store)
        claim = fencing.newest_claim(store, attempt)[1]
        if not attempt or _is_closed(store, attempt):
            return cls(attempt, claim, "ended")
        is_alive = claim.process.is_alive() if claim.process else None
        return cls(attempt, claim, "unknown" if is_alive is None else "running" if is_alive else "ended")

    def may_drain_more(self, store: Store) -> bool:
        """Return whether a local tier may hold commits that have yet to arrive, even if its job has died."""
        return self.claim.has_tier and not _is_closed(store, self.attempt)

    def __str__(self) -> str:
        return f"process {self.claim.pid} on {self.claim.host}"


def _is_closed(store: Store, attempt: int) -> bool:
    return bool((found := commit_index.read(store, attempt)) and found.is_closed)
