"""Decides when a wait for other hosts is worth telling the user about, and when it is over."""

from collections.abc import Mapping
from typing import NamedTuple

from reknit import units

LAST_CALL = 10.0
"""How long a job that has enough hosts to start waits for the rest."""
_QUIET_FOR = 1.0  # Hosts that were started together are seldom further apart.
_REPEAT_AFTER = 60.0


class Wait(NamedTuple):
    reasons: Mapping[str, str]
    """Why each host is absent, by its name."""
    timeout: float
    seconds_left: float

    @property
    def has_expired(self) -> bool:
        return self.seconds_left <= 0

    def __str__(self) -> str:
        reasons = units.bullets([f"{host}: {reason}" for host, reason in self.reasons.items()])
        if self.has_expired:
            return f"Gave up after {units.duration(self.timeout)} (--join-timeout) on:{reasons}"
        return f"Waiting up to {units.duration(round(self.seconds_left) or self.seconds_left)} for:{reasons}"


class JoinDeadline:
    def __init__(self, timeout: float, now: float) -> None:
        self._timeout = timeout
        self._started = now
        self._told_at: dict[tuple[str, str], float] = {}

    def has_expired(self, now: float) -> bool:
        return now >= self._started + self._timeout

    def check(self, reasons: Mapping[str, str], now: float) -> Wait | None:
        """Return the wait if it has expired, or if the user has not lately been told these reasons."""
        told = (self._told_at.get(each) for each in reasons.items())
        is_news = any(then is None or now - then >= _REPEAT_AFTER for then in told)
        if not (self.has_expired(now) or (is_news and now - self._started >= _QUIET_FOR)):
            return None
        self._told_at |= dict.fromkeys(reasons.items(), now)
        return Wait(reasons, self._timeout, self._started + self._timeout - now)
