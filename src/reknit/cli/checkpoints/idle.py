"""Keeps the commands that commit away from a directory that a job is using."""

import sys
import time

from reknit import units
from reknit.checkpoint.repository.liveness import Writer
from reknit.errors import ConfigError
from reknit.events.rollups import read_status
from reknit.events.segments import EVENTS
from reknit.events.types import HEARTBEAT
from reknit.storage import Store


def check_idle(store: Store, force: bool, remedy: str) -> int:
    """Return the last attempt, or raise if its job may be running, since a commit would end that job."""
    writer = Writer.of(store)
    if writer.state == "running" or _is_logging(store):
        raise ConfigError(f"A job is running in {store.location}. Wait for it to end, or {remedy}.")
    if writer.state == "unknown" and not force:
        raise ConfigError(
            f"A job may be running in {store.location}: {writer} wrote there, and has not closed it. "
            f"Pass --force if you know that the job has ended, or {remedy}."
        )
    return writer.attempt


def _is_logging(store: Store) -> bool:
    """Return whether a job still writes events, as a running one does even between attempts."""
    before = store.list(EVENTS)
    # At time 0 no job counts as silent, so the two machines' clocks play no part.
    if not read_status(store, 0).is_running:
        return False
    print(f"Watching for up to {units.duration(2 * HEARTBEAT)} whether the last job runs.", file=sys.stderr)
    deadline = time.monotonic() + 2 * HEARTBEAT
    while time.monotonic() < deadline:
        if store.list(EVENTS) != before:
            return True
        time.sleep(1)
    return False
