"""Decides when these hosts may take the next lease on a shared directory, which only one side can get."""

from reknit.agent.controller.effects import Outbox
from reknit.agent.protocol import JobStatus, Lease

RENEW_EVERY = 3.0
LAPSES_AFTER = 5 * RENEW_EVERY
_MINORITY_WAITS = 3.0  # The larger side gets a head start, since it may have to find a leader first.


class LeasePolicy:
    def __init__(self, out: Outbox) -> None:
        self.seen: Lease | None = None
        self._out = out
        self._seen_at = 0.0
        self._began_at: float | None = None

    def begin(self) -> None:
        self.seen = self._began_at = None

    def note(self, lease: Lease | None) -> None:
        """Take the newest lease that storage has shown, or None if it could not be read."""
        if lease != self.seen:
            self.seen, self._seen_at = lease, self._out.now

    def next_number(self, status: JobStatus) -> int:
        """Return the number to try for, or 0 if another side may be training."""
        now, present, trainers = self._out.now, self._out.present, status.roster.trainers
        if self._began_at is None:
            self._began_at = now
        stopped = sum(node in present for node in trainers)
        if 2 * stopped < len(trainers) and now - self._began_at < _MINORITY_WAITS:
            return 0
        # A generation cannot go on without any one of its trainers.
        is_known = not self.seen or (self.seen.number, self.seen.job_id) == (status.epoch, status.job_id)
        if is_known and stopped and status.is_shared:
            return status.epoch + 1
        if not (lease := self.seen):
            return 0
        is_free = not lease.number or lease.holder in present or lease.exit_status is not None
        return lease.number + 1 if is_free or now - self._seen_at >= LAPSES_AFTER else 0
