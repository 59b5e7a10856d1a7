"""Holds the hosts until the local tier has been drained, or the time for that is over."""

import math
import signal
from typing import NamedTuple

from reknit.agent import protocol
from reknit.agent.controller import reports
from reknit.agent.controller.effects import Input, Outbox, SetTimer, Timer
from reknit.config.job import Job
from reknit.errors import EXIT_UNAVAILABLE
from reknit.events import types
from reknit.ipc.context import is_job_directory
from reknit.ipc.messages import Durable

_TIME_TO_PART = 3.0
"""Of the grace period, for the hosts to hand over and exit."""


class Undrained(NamedTuple):
    """Why a job that has run to its end is not done."""

    ending: types.Ending
    why: str
    status: int | None


class Flushing:
    def __init__(self, out: Outbox, job: Job) -> None:
        self.is_over = False
        self.undrained: Undrained | None = None
        self._out = out
        self._job = job
        self._step: int | None = None
        self._drained: int | None = None
        self._signal: int | None = None
        self._deadline = math.inf

    def note_event(self, event: types.Event) -> None:
        """Take an event from a rank that trains, or from the drainer."""
        if isinstance(event, Durable) and is_job_directory(event.directory):
            self._step = event.step
        elif isinstance(event, types.Drained):
            self._drained = event.step

    def note_signal(self, number: int, *, is_repeat: bool, is_waiting: bool) -> None:
        """Start the grace period. The workers and the drain share it."""
        # A platform's own grace period begins only with SIGTERM.
        grace = self._job.real_grace if number == signal.SIGTERM else self._job.grace
        left = 0 if is_repeat and number == signal.SIGINT else grace - min(_TIME_TO_PART, grace / 10)
        self._signal, self._deadline = number, min(self._deadline, self._out.now + left)
        if is_waiting:
            self._out.emit(SetTimer(Timer.DEADLINE, self._deadline))

    def forget_signals(self) -> None:
        self._signal, self._deadline = None, math.inf

    def begin(self, *, is_last: bool) -> None:
        """With `is_last` the run is complete, and waits for the directory as long as for a host."""
        out, job = self._out, self._job
        self.is_over, self.undrained = False, None
        out.cancel_timers()
        if self._signal:
            out.emit(SetTimer(Timer.DEADLINE, self._deadline))
        if self._step is not None and self._step != self._drained:
            out.emit(reports.AwaitingDrain(self._step))
        out.send(protocol.Flush(self._step, job.join_timeout if is_last else job.grace, is_last), [out.own])

    def step(self, event: Input) -> None:
        match event:
            case protocol.Flushed(None):
                self.is_over = True
            case protocol.Flushed(str(problem), status):
                self._give_up(Undrained("failed", problem, status or EXIT_UNAVAILABLE), is_final=bool(status))
            case Timer.DEADLINE:
                ending: types.Ending = "interrupted" if self._signal == signal.SIGINT else "preempted"
                self._give_up(Undrained(ending, "The grace period is over.", None), is_final=False)

    def _give_up(self, undrained: Undrained, *, is_final: bool) -> None:
        self.is_over, self.undrained = True, undrained
        if not is_final:
            self._out.emit(reports.LeftUndrained(self._step, self._drained))
