"""Runs the leader's drainer on a thread, says how it fares, and waits for it when the job ends."""

import threading
import time
from collections.abc import Callable

from reknit import units
from reknit.agent import protocol
from reknit.agent.controller.effects import Input
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.tiers.disks import TierDisks
from reknit.checkpoint.tiers.drainer import Drainer
from reknit.checkpoint.tiers.lineage import TakenOver
from reknit.checkpoint.tiers.transfer import TransferCancelled
from reknit.errors import EXIT_FAILED, ReknitError, exit_status
from reknit.events import types
from reknit.storage import RetryingStore
from reknit.text import printable
from reknit.threads import spawn

_LOOK_EVERY = 0.25
_ASK_EVERY = 5.0
"""So soon it learns of a newer job."""
_RETRY_EVERY = 1.0
_QUIET_FOR = 3.0
_WARN_EVERY = 60.0


class DrainService:
    """For one set of disks. It begins at once."""

    def __init__(
        self, disks: TierDisks, directory: RetryingStore, job: str, report: Callable[[Input], object]
    ) -> None:
        self._disks, self._directory, self._location, self._job = disks, directory, directory.location, job
        self._report_any = report
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._flush: protocol.Flush | None = None
        self._flushed = threading.Event()
        self._progressed_at = time.monotonic()
        self._problem: str | None = None
        self._next_warning = 0.0
        self._told: protocol.DrainProgress | None = None
        self._told_damaged: set[Commit] = set()
        spawn("draining the local tier", self._run)

    def wake(self) -> None:
        self._wake.set()

    def flush(self, command: protocol.Flush) -> None:
        """Answer once all commits have arrived, or none of it has for the command's patience."""
        self._flush, self._progressed_at = command, time.monotonic()
        flushed = self._flushed = threading.Event()
        self._wake.set()

        def give_up() -> None:
            while not flushed.wait(_LOOK_EVERY) and not self._stopped.is_set():
                if time.monotonic() - self._progressed_at > command.patience:
                    silence = f"Nothing has arrived for {units.duration(command.patience)}."
                    self._answer(command, f"{silence} {self._problem or ''}".strip())

        spawn("waiting for the directory", give_up)

    def stop(self) -> protocol.Flush | None:
        """Return the command that will now get no answer."""
        self._stopped.set()
        self._wake.set()
        return self._flush

    def _run(self) -> None:
        directory = self._directory
        directory.warn = self._note_problem
        drainer = Drainer(
            self._disks, directory, self._job, on_progress=self._note_progress, on_wait=self._note_wait
        )
        failing_since: float | None = None
        is_idle = False
        with directory.observed(self._check_wanted):
            while not self._stopped.is_set():
                was_idle, is_idle = is_idle, False
                try:
                    is_idle = self._turn(drainer, is_idle=was_idle)
                    failing_since = None
                except TakenOver as error:
                    self._answer(self._flush, str(error), exit_status(error))
                    self._wake.wait(_RETRY_EVERY)  # A worker that has claimed since must be stopped too.
                except ReknitError as error:
                    failing_since = failing_since or time.monotonic()
                    self._problem = printable(str(error))
                    if time.monotonic() - failing_since > _QUIET_FOR:  # A lost host is the leader's to tell.
                        self._note_problem(str(error))
                    self._stopped.wait(_RETRY_EVERY)

    def _turn(self, drainer: Drainer, *, is_idle: bool) -> bool:
        """Return whether nothing was left to copy, and no commit has been announced since."""
        if not is_idle:
            self._wake.clear()
        flush = self._flush
        has_copied = drainer.idle_turn() if is_idle and not flush else drainer.turn()
        self._tell(drainer)
        if has_copied:
            return False
        if flush:
            self._conclude(drainer, flush)
        return not self._wake.wait(_ASK_EVERY)

    def _conclude(self, drainer: Drainer, flush: protocol.Flush) -> None:
        newest = max([*drainer.drained, *drainer.damaged], default=None)
        problem = drainer.damaged.get(newest) if newest else None
        if not problem and flush.step is not None and all(c.step != flush.step for c in drainer.drained):
            problem = f"Step {flush.step} has vanished from the local tier. Is something else deleting there?"
        drainer.close(frees_all=flush.is_last and not problem)
        self._answer(flush, problem, EXIT_FAILED if problem else None)

    def _answer(self, flush: protocol.Flush | None, problem: str | None, status: int | None = None) -> None:
        if flush and flush is self._flush:
            self._flush = None
            self._flushed.set()
            self._report(protocol.Flushed(problem and printable(problem), status))

    def _tell(self, drainer: Drainer) -> None:
        progress = protocol.DrainProgress(drainer.drained[-1].step if drainer.drained else None)
        if progress != self._told:
            self._told = progress
            self._report(progress)
        if self._next_warning:
            self._report(types.Noted(f"{self._location} takes checkpoints again."))
        self._next_warning, self._problem = 0.0, None
        for commit in drainer.damaged.keys() - self._told_damaged:
            self._told_damaged.add(commit)
            self._warn(f"Step {commit.step} cannot be copied to {self._location}. {drainer.damaged[commit]}")

    def _note_progress(self) -> None:
        self._progressed_at = time.monotonic()

    def _note_wait(self, problem: str | None) -> None:
        self._check_wanted()
        if problem:
            self._note_problem(problem)

    def _check_wanted(self) -> None:
        """Raise in a thread that a later drainer has replaced, before it makes another request."""
        if self._stopped.is_set():
            raise TransferCancelled("The drain was stopped.")

    def _note_problem(self, text: str) -> None:
        self._problem = printable(text.partition(" Retrying for up to")[0])
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARN_EVERY
            self._warn(
                f"Checkpoints wait on the local tier, and go on to {self._location} later. {self._problem}"
            )

    def _warn(self, text: str) -> None:
        self._report(types.Noted(printable(text), is_warning=True))

    def _report(self, event: Input) -> None:
        if not self._stopped.is_set():
            self._report_any(event)
