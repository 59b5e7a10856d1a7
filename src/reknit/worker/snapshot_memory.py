"""A run's hold on its agent's memory, and the snapshot there that it resumes from."""

import functools
import logging
import threading

from reknit.checkpoint.format.manifest import Origin
from reknit.checkpoint.manager import CheckpointManager
from reknit.checkpoint.memory.layout import Label
from reknit.checkpoint.memory.restoring import FoundSnapshot, SnapshotRestore
from reknit.checkpoint.memory.store import SnapshotStore
from reknit.checkpoint.ps.snapshots import ChiefSnapshotStore
from reknit.checkpoint.restore.selection import Selection
from reknit.cluster.group import ControlGroup
from reknit.errors import ReknitError
from reknit.ipc.context import WorkerContext
from reknit.state.inventory import State

_buffers_in_use = threading.Lock()
"""A rank has one set of buffers, so a run inside another does without."""
_have_raised: set[str] = set()
"""The directories of the runs that this process has left with an error. The script may try one again."""

log = logging.getLogger("reknit")


class SnapshotMemory:
    def __init__(
        self, manager: CheckpointManager, state: State, selection: Selection, worker: WorkerContext | None
    ) -> None:
        self._holds_buffers = _buffers_in_use.acquire(blocking=False)
        self.homes = worker.snapshots if worker and self._holds_buffers else None
        self.directory = "" if worker and worker.is_at(manager.store.location) else manager.store.location
        """The path of `--dir` may differ between hosts."""
        self.store: SnapshotStore | None = None
        self.restored: FoundSnapshot | None = None
        self.is_written = False
        self._unused: SnapshotStore | None = None
        self._manager = manager
        self._failure = worker and worker.history.last_failure
        self._origin = Origin("", 0)
        inventory = functools.partial(manager.inventory_of, state)
        self._restore = SnapshotRestore(
            manager.repository, manager.group, manager.store.timeout, inventory, selection
        )
        try:
            if self.homes and manager.servers:
                self.store = ChiefSnapshotStore(self.homes, manager.servers)
            elif self.homes:
                self.store = SnapshotStore(self.homes, manager.group.subchannel("snapshots"))
        except OSError as error:
            self.do_without(f"the agent's memory cannot be opened: {error.strerror}")
        self.must_free = bool(self.homes and worker and worker.history.has_run_out_of_memory)
        """Whether the first step may need the memory that the snapshots are in."""
        if self.store and self.must_free:
            self.do_without("the job has run out of memory")

    @property
    def why_no_later_step(self) -> str:
        return self._restore.why_not

    def resume(self, origin: Origin) -> FoundSnapshot | None:
        """Restore the state from a snapshot, if all ranks have one that is newer than the checkpoint."""
        self._origin = origin
        if self.homes:
            has_raised = bool(self._failure and self._failure.has_raised) or self.directory in _have_raised
            store, attempt = self.store or self._unused, self._manager.saver.attempt
            self.restored = self._restore.newest(store, self._is_of_this_run, attempt, refuses_nan=has_raised)
        if self.restored:
            self._manager.build_on_newest_commit()
        return self.restored

    def find_newest(self, group: ControlGroup) -> FoundSnapshot | None:
        """Return the newest snapshot that all ranks could commit."""
        return self._restore.find_newest(self.store, self._is_of_this_run, group) if self.homes else None

    def check_untouched(self) -> None:
        """Raise if a damaged snapshot has changed a state that no checkpoint has then replaced."""
        if self._restore.has_written:
            self.close(free=True)
            raise ReknitError(f"The run must start again, since {self.why_no_later_step}.")

    def restore_again(self, selection: Selection) -> bool:
        """Restore the snapshot that the run has resumed from, and return whether there is one."""
        if self.restored and (problem := self._restore.load(self.restored.source, selection=selection)):
            raise ReknitError(f"The snapshot could not be read a second time: {problem}.")
        return bool(self.restored)

    def do_without(self, reason: str) -> None:
        """Write no more. What is there still serves until the ranks have agreed to give it up."""
        self._unused, self.store = self.store, None
        if self.homes:  # One rank alone may lack the room. The agent shows equal warnings once.
            log.warning(
                "Change of plan: no snapshots, since %s. A failure goes back to the last checkpoint.",
                reason,
            )

    def close(self, *, free: bool) -> None:
        """With `free`, give the memory back, unless it holds the snapshots of a later run in the script."""
        (_have_raised.discard if free else _have_raised.add)(self.directory)
        if store := self.store or self._unused:
            store.close(free=free and (self.is_written or self._restore.has_written or store is self._unused))
        self.store = self._unused = self.restored = None
        if self._holds_buffers:
            self._holds_buffers = False
            _buffers_in_use.release()

    def _is_of_this_run(self, label: Label) -> bool:
        own = self.directory, self._origin, self._manager.stage or 0
        return (label.directory, label.notes.origin, label.notes.stage) == own
