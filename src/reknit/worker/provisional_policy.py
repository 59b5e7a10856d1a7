"""Decides when to copy the state in case a preemption comes in a long step, and to compare the replicas."""

import math

LONG_SHARE_OF_GRACE = 0.25
"""Work that takes longer may leave too little of the grace period for a save."""
_SHARE_OF_TIME = 0.0025
_FIRST_SHARE = 0.1
"""The first copy also touches and pins its memory, so it says little about the others."""
_LEAST_INTERVAL = 1.0


class ProvisionalPolicy:
    """All times are seconds on one monotonic clock."""

    def __init__(self, grace: float, step: int, *, is_async: bool = False) -> None:
        """Asynchronous steps run long after their boundaries, which so do not tell which one is long."""
        self._is_async = is_async
        self._long = grace * LONG_SHARE_OF_GRACE
        self._due = 0.0
        self._share = _FIRST_SHARE
        self._last_boundary: float | None = None
        self._last_long_step, self._next_long_step = step, -1
        self._pause_began: float | None = None
        self._longest_pause: float | None = None

    def is_due(self, step: int, now: float) -> bool:
        """Return whether to copy at this step's end: it is time, or the next step is likely to be long."""
        before, self._last_boundary = self._last_boundary, now
        if before is not None and now - before > self._long and not self._is_async:
            last, self._last_long_step = self._last_long_step, step
            self._next_long_step = 2 * step - last
        if is_time := now >= self._due:
            self._due = math.inf  # The ranks may agree on a later step.
        return is_time or step + 1 == self._next_long_step

    def note_copy(self, began: float, now: float) -> None:
        self._due = now + max(_LEAST_INTERVAL, (now - began) / self._share)
        self._share = _SHARE_OF_TIME
        if self._last_boundary is not None:  # A slow copy does not make the next step a long one.
            self._last_boundary += now - began

    def begin_pause(self, now: float) -> bool:
        """Return whether to copy before work between steps, such as the validation after an epoch."""
        self._pause_began = now
        return self._longest_pause is None or self._longest_pause > self._long

    def end_pause(self, now: float) -> None:
        """Note the end of that work. It may be long only now and then, so the longest so far counts."""
        if self._pause_began is not None:
            self._longest_pause = max(self._longest_pause or 0, now - self._pause_began)
            self._pause_began, self._last_boundary = None, now
