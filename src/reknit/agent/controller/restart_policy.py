"""Decides whether to start the worker group, or one auxiliary process, again after a failure."""

import enum
from collections import Counter

from reknit.agent.controller.failures import Failure
from reknit.ipc.messages import Raised


class RestartDecision(enum.Enum):
    RESTART = enum.auto()
    UNRECOVERABLE = enum.auto()
    SAME_EXCEPTION = enum.auto()
    NO_RESTART_LEFT = enum.auto()
    WOULD_BEGIN_ANEW = enum.auto()
    """The script has not imported reknit, and the user has not asked for restarts."""


class RestartPolicy:
    def __init__(self, max_restarts: int) -> None:
        self.used = 0
        self._most = max_restarts
        self._failures: Counter[tuple[str, int]] = Counter()
        self._exceptions: set[tuple[str, int | None, str, str]] = set()

    def note_progress(self) -> None:
        """Refill the budget, since the job has got further than ever before."""
        self.used = 0
        self._exceptions = {each for each in self._exceptions if each[1] is not None}

    def decide(
        self, failure: Failure, *, counts_steps: bool = False, directory: str = "", begins_anew: bool = False
    ) -> RestartDecision:
        """Book a restart, or say why there is none. `directory` tells a script's runs apart."""
        if failure.final_status is not None:
            return RestartDecision.UNRECOVERABLE
        if begins_anew:
            return RestartDecision.WOULD_BEGIN_ANEW
        if isinstance(raised := failure.reason, Raised) and not failure.is_follow_on and counts_steps:
            if (seen := (directory, failure.step, raised.kind, raised.place)) in self._exceptions:
                return RestartDecision.SAME_EXCEPTION
            self._exceptions.add(seen)
        if failure.step is not None:  # Commits on the way to a step that always fails are no progress.
            self.used = max(self.used, self._failures[directory, failure.step])
            self._failures[directory, failure.step] += 1
        if self.used >= self._most:
            return RestartDecision.NO_RESTART_LEFT
        self.used += 1
        return RestartDecision.RESTART
