"""Limits the wait for the evaluator's last score, once training is done."""

from reknit.agent import protocol
from reknit.agent.controller import reports
from reknit.agent.controller.effects import Outbox

_BUSY_EVALUATION = 10  # The last evaluation may take so many stall timeouts, if it keeps computing.


class LastEvaluation:
    def __init__(self, out: Outbox, stall_timeout: float) -> None:
        self._out = out
        self._limit = stall_timeout
        self._scored_at = self._busy_at = out.now

    def begin(self) -> None:
        self._scored_at = self._busy_at = self._out.now
        self._out.emit(reports.Notice.AWAITING_EVALUATOR)
        self._out.send(protocol.WatchComputing(True))

    def note_score(self) -> None:
        self._scored_at = self._out.now

    def is_overdue(self, statuses: dict[int, protocol.WorkerStatus]) -> bool:
        now, limit = self._out.now, self._limit
        if any(status.is_computing for status in statuses.values()):
            self._busy_at = now
        if is_late := now > min(self._busy_at + limit, self._scored_at + _BUSY_EVALUATION * limit):
            self._out.emit(reports.EvaluatorSilent(now - self._scored_at))
        return is_late
