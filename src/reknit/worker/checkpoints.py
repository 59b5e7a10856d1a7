"""The public class for saving and restoring outside a `Run`."""

import atexit
import logging
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from types import TracebackType
from typing import Any, Self

from reknit.arguments import parse_duration, whole_step
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.repository.repository import Step
from reknit.checkpoint.repository.retention import DEFAULT_LAST, Keep
from reknit.checkpoint.restore.selection import Patterns, Report, Selection
from reknit.checkpoint.save.messages import Saved
from reknit.cluster.discovery import is_evaluator
from reknit.errors import EXIT_FAILED, ReknitError
from reknit.ipc.context import current_context
from reknit.state.inventory import Inventory, State
from reknit.state.scalars import finite_metrics
from reknit.storage import DEFAULT_TIMEOUT, Location
from reknit.worker import following, model_attributes
from reknit.worker.directory import disks_of_all_hosts, open_manager

log = logging.getLogger("reknit")


class Checkpoints:
    """The checkpoints in a directory or a bucket. In a job of several ranks, all call `save` and `restore`.

    `keep=None` keeps every checkpoint. `timeout` bounds each wait for storage or for another rank.
    With `solo`, this process works alone whatever job it is in.
    """

    def __init__(
        self,
        directory: Location,
        keep: int | Keep | None = DEFAULT_LAST,
        *,
        timeout: float | str = DEFAULT_TIMEOUT,
        solo: bool = False,
    ) -> None:
        self.report: Report | None = None
        """What the last `restore` loaded, and what it did not."""
        self._manager = open_manager(directory, keep, timeout, current_context(), solo=solo)
        self._manager.add_to_saves = model_attributes.add_for_saving
        self._pending: Future[Saved] | None = None
        self._followed: Commit | None = None
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
            return
        try:
            with self._manager.fail_fast():
                self.close()
        except ReknitError as failure:  # The script's own error is the one to raise.
            log.warning("The last save was not committed. %s", failure)

    def save(self, step: int, state: State, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Return once the state is copied. First waits for the previous save, and raises if it failed."""
        self.wait()
        self._pending = self._manager.save(step, state, finite_metrics(metrics))
        atexit.register(self._wait_at_exit)

    def wait(self) -> None:
        """Return once the last save is committed, or raise why it was not."""
        if pending := self._pending:
            wait([pending])
            self._pending = None
            atexit.unregister(self._wait_at_exit)
            pending.result()

    def restore(
        self,
        state: State,
        *,
        step: Step = "latest",
        only: Patterns | None = None,
        skip: Patterns = (),
        rename: Mapping[str, str] | None = None,
        broadcast: Patterns = (),
    ) -> int | None:
        """Restore in place. Returns the step, or None if there is no checkpoint yet."""
        self.wait()
        if is_evaluator():  # It only scores, so rank 0's tensors will do.
            broadcast = "*"
        manager = self._manager
        selection = Selection(only, skip, rename, broadcast, always=model_attributes.ATTRIBUTES)

        def inventory() -> Inventory:
            return model_attributes.for_restoring(manager.inventory_of(state), selection)

        with disks_of_all_hosts(manager.store, manager) as joined:
            restored = manager.restore(inventory, step, selection, other=joined)
        if not restored:
            model_attributes.note_untrained(state, is_whole=True)
        self.report = restored.report if restored else None
        return self.report.step if self.report else None

    def committed(self) -> list[int]:
        """Return the steps that can be restored, oldest commit first."""
        newest_first = (each.commit.step for each in reversed(self._manager.repository.restorable()))
        return list(dict.fromkeys(newest_first))[::-1]

    def follow(self, *, every: float | str = 2, timeout: float | str | None = None) -> Iterator[int]:
        """Yield the newest step, then each newer one, skipping those that a slow caller has missed.

        Ends when nothing has been committed for `timeout`, or after the commit of `Run.stop`. In a job's
        evaluator it goes by what has no score yet, and ends after the last checkpoint of training.
        """
        patience = float("inf") if timeout is None else parse_duration(timeout, "timeout")
        for commit in following.follow(self._manager.repository, parse_duration(every, "every"), patience):
            self._followed = commit
            yield commit.step

    def score(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add metrics to a committed checkpoint, for `Keep(best=...)` and `restore(step="best")`."""
        repository, commit = self._manager.repository, self._followed
        if not (commit and commit.step == step):
            commit = repository.candidates(whole_step(step))[0]
        following.score(repository, commit, finite_metrics(metrics))

    def close(self) -> None:
        """Wait for the last save, check the stored pieces that it reused, and free the snapshot."""
        try:
            self.wait()
            self._manager.check_reused()
        finally:
            if not self._pending:
                self._manager.release()

    def _wait_at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            self.close()
        except ReknitError as error:
            log.error("The last save was not committed. %s", error)
            logging.shutdown()
            os._exit(EXIT_FAILED)  # Python ignores an exception here, and would report success.
