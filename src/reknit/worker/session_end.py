"""Whether a session is over, and how it ends: with a last commit, a preemption or an error."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from reknit.checkpoint.manager import CheckpointManager
from reknit.errors import ConfigError, ReknitError
from reknit.events import types
from reknit.ipc.context import WorkerContext
from reknit.worker.leaving import Leaving, agree_on_leaving, commit_final_state
from reknit.worker.resume import ResumePoint, note_run_left
from reknit.worker.save_scheduler import SaveScheduler
from reknit.worker.session_parts import Parts
from reknit.worker.telemetry.sink import EventSink

_MOST_OVERRUN = 100  # Each step of a loop that should have ended costs a restore.


class SessionEnd:
    def __init__(self, manager: CheckpointManager, worker: WorkerContext | None) -> None:
        self.step = 0
        """The step at which the session would end now."""
        self.is_stopped = False
        self.is_preempted = False
        self.final_step: int | None = None
        """The step at which an earlier process has ended the run."""
        self._manager = manager
        self._worker = worker
        self._overruns = 0
        self._loop_ended_at = 0

    @property
    def is_over(self) -> bool:
        return self.is_stopped or self.is_preempted or self.final_step is not None

    def resume(self, resumed: ResumePoint) -> None:
        self.step = resumed.step
        if resumed.summary:
            self.end_loop()
            self.is_stopped = resumed.summary.notes.stopped
            self.final_step = self.step if resumed.is_over else None

    def end_loop(self) -> None:
        self._loop_ended_at = self.step

    def undo_step(self, parts: Parts) -> None:
        """Put the final state back, after a loop has trained on a run that had ended before this process."""
        if self.final_step is None:
            return
        if self._overruns:  # The loop has ignored the first answer, and may be waiting for a step.
            self.step += 1
        self._overruns += 1
        if self._overruns > _MOST_OVERRUN:
            raise ConfigError(
                f"This run had already ended at step {self.final_step}, which is committed, but its "
                "loop goes on. Leave the loop when `advance` returns False."
            )
        parts.undo.restore()

    def commit(self, parts: Parts, has_stepped: Callable[[], bool]) -> None:
        """Commit the state as it is now, unless an earlier process has committed the run's end."""
        parts.boundaries.drain()
        self.step = self.step if self.final_step is None else self.final_step
        own = Leaving(self._loop_ended_at == self.step, has_stepped(), parts.boundaries.unserved)
        agreed = agree_on_leaving(parts.saves, self.step, own, self._manager.store.timeout)
        if self._overruns or parts.resumed.is_repeat:
            parts.undo.restore()
        else:
            if agreed.has_stepped:
                self.step += 1
                parts.timer.finish_step()
            self.is_stopped |= agreed.requests.stop
            commit_final_state(
                parts.saves,
                self.step,
                parts.resumed.origin,
                agreed,
                is_stopped=self.is_stopped,
                has_agent=bool(self._worker),
            )
        note_run_left(self._manager, self._worker)

    def abort(self, parts: Parts, cleanup: ExitStack, error: BaseException | None) -> None:
        """End without a further commit, after an error or a preemption."""
        try:
            if isinstance(error, Exception):
                parts.snapshots.rescue(error)
            with suppress(ReknitError):  # The script's own error is the one to raise.
                parts.saves.settle(fail_fast=True)
        finally:
            if error and not self.is_preempted:
                self._manager.group.announce_failure(error)
            cleanup.__exit__(type(error) if error else None, error, None)

    def report(self, sink: EventSink, saves: SaveScheduler, error: BaseException | None) -> None:
        durable = saves.durable.commit.step if saves.durable else 0
        # The commit may be ahead, since the session's start may have failed.
        step = max(durable, self.step if self.final_step is None else self.final_step)
        lost = step - durable
        if self.is_preempted:
            if not self._worker:  # An agent says it, since the signal may be its own, for a change of size.
                sink.note(f"Preempted. Step {step} is committed.")
            sink.end(step, "preempted", "", lost)
        elif error is None:
            sink.end(step, "stopped" if self.is_stopped else "done", "", lost)
        else:
            ending: types.Ending = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            sink.end(step, ending, f"{type(error).__name__}: {error}", lost)
