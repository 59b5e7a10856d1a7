"""Saves to and restores from one directory, for one rank of a job."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple, Protocol

from reknit import units
from reknit.arguments import whole_step
from reknit.checkpoint.format.manifest import CommitMetadata, Origin, ScoredStep
from reknit.checkpoint.placement import Placement
from reknit.checkpoint.ps.client import ParameterServerClient
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.repository import Repository, Step
from reknit.checkpoint.repository.retention import Keep
from reknit.checkpoint.restore.restorer import Restore, Restored
from reknit.checkpoint.restore.selection import Selection
from reknit.checkpoint.save.items import WriteItem, collect
from reknit.checkpoint.save.messages import Saved
from reknit.checkpoint.save.saver import Saver
from reknit.cluster.group import ControlGroup
from reknit.errors import CheckpointError, ConfigError, PeerError, StorageError
from reknit.state.inventory import Inventory, RunPart, State
from reknit.state.memo import Memo
from reknit.storage import RetryingStore

_WAIT_FOR_MOUNT = 30.0
_LOOK_EVERY = 0.5

log = logging.getLogger("reknit")


class _NotExported(Exception):
    """A parameter server could not write its scratch file."""


class CommitRecord(Protocol):
    """Knows of a directory's last commit, for one on disks that the job may lose or leave."""

    def note_commit(self, step: int) -> None: ...

    def check(self, repository: Repository) -> None:
        """Raise if the run has gone further than this directory shows."""


class NamesBestModels:
    """A part of a run that may load older commits. Each commit names them in its notes, which keeps them."""

    commits: dict[str, ScoredStep]


class JobContext(NamedTuple):
    """All that checkpoints need to know of the job. The defaults describe a process that works alone."""

    job: JobId = JobId()
    join_group: Callable[[], ControlGroup] = ControlGroup.solo
    open_servers: Callable[[], ParameterServerClient | None] = lambda: None
    expects_scores: bool = False
    """A checkpoint is then kept until it has its score."""
    known_step: int | None = None
    """A step that this job has seen committed here, so that it must not start afresh."""
    record: CommitRecord | None = None
    on_durable: Callable[[int], object] = lambda step: None
    """Rank 0 calls it with each step that it has committed or restored."""
    ranks_on_host: int = 1


class CheckpointManager:
    """Touches neither storage nor peers until it must."""

    def __init__(
        self,
        placement: Placement,
        keep: int | Keep | None,
        context: JobContext,
        *,
        run_parts: Mapping[str, RunPart] | None = None,
    ) -> None:
        self.store = placement.store
        self.context = context
        self.stage: int | None = None
        """With a stage, it restores only that stage's commits from this directory."""
        self.add_to_saves: Callable[[Inventory], object] = lambda inventory: None
        self.repository = placement.repository_type(self.store, expects_scores=context.expects_scores)
        self._placement = placement
        self._keep = keep if isinstance(keep, Keep | None) else Keep(keep)
        self._best = (self._keep.best, self._keep.mode) if self._keep and self._keep.best else None
        self._run_parts = run_parts
        self._plain_names: set[str] = set()

    @functools.cached_property
    def group(self) -> ControlGroup:
        return self.context.join_group()

    @functools.cached_property
    def saver(self) -> Saver:
        writers = self.servers.writers if self.servers else self.group
        return Saver(
            self._placement,
            self.repository,
            writers,
            self._keep,
            world_size=self.group.size,
            on_commit=self._on_commit,
            ranks_on_host=self.context.ranks_on_host,
        )

    def _on_commit(self, step: int) -> None:
        self.context.on_durable(step)
        if self.context.record:
            self.context.record.note_commit(step)

    @functools.cached_property
    def servers(self) -> ParameterServerClient | None:
        return self.context.open_servers()

    def claim(self, *, wait_for_ranks: float = 0) -> None:
        if not self.saver.has_claimed:
            if self.servers:
                self.servers.claim()
            self.saver.claim(self.context.job, wait_for_ranks=wait_for_ranks)

    @contextmanager
    def fail_fast(self) -> Iterator[None]:
        """Have all writers give up early on storage that is down."""
        servers = vars(self).get("servers")
        with self.store.fail_fast(), servers.fail_fast() if servers else nullcontext():
            yield

    def inventory_of(self, state: State, memo: Memo | None = None) -> Inventory:
        return Inventory(state, run_parts=self._run_parts, replaced=self._plain_names, memo=memo)

    def remember_plain_values(self, inventory: Inventory) -> None:
        """Save these names as plain values from now on, since a restarted script will have them as such."""
        self._plain_names = {name for name, holder in inventory.holders.items() if holder.kind == "plain"}

    def save(
        self,
        step: int,
        state: State,
        metrics: dict[str, float],
        *,
        stopped: bool = False,
        origin: Origin | None = None,
        only_if_changed: bool = False,
    ) -> Future[Saved]:
        """Copy the state, and return the save, which goes on in the background."""
        metadata = self.notes(origin)
        metadata.metrics, metadata.stopped = metrics, stopped
        step = whole_step(step)
        self.claim()
        if not self.servers:
            return self.saver.start(
                step, lambda: self.collect(state), metadata, only_if_changed=only_if_changed
            )
        try:
            return self._copy(step, state, metadata, only_if_changed=only_if_changed)()
        except _NotExported as error:  # Like any fault of storage, it fails the save and not the step.
            failed: Future[Saved] = Future()
            failed.set_exception(StorageError(str(error)))
            return failed

    def save_provisionally(
        self, step: int, state: State, origin: Origin
    ) -> Callable[[], Future[Saved]] | None:
        """Copy the state. Return a function that saves the copy, until the next is made."""
        with suppress(_NotExported):  # A save that is needed will say so.
            return self._copy(step, state, self.notes(origin))
        return None

    def _copy(
        self, step: int, state: State, notes: CommitMetadata, *, only_if_changed: bool = False
    ) -> Callable[[], Future[Saved]]:
        if not (servers := self.servers):
            return self.saver.snapshot(
                step, lambda: self.collect(state), notes, only_if_changed=only_if_changed
            )
        try:
            rest = servers.hand_over(step, self.collect(state))
        except StorageError as error:
            servers.tidy()
            raise _NotExported(str(error)) from None
        save_own = self.saver.snapshot(step, lambda: rest, notes, only_if_changed=only_if_changed)

        def save() -> Future[Saved]:
            servers.save_copy()
            return save_own()

        return save

    def notes(self, origin: Origin | None) -> CommitMetadata:
        notes = CommitMetadata(best=self._best, origin=origin, stage=self.stage or 0)
        for part in (self._run_parts or {}).values():
            if isinstance(part, NamesBestModels):
                notes.best_models = dict(part.commits)
        return notes

    def build_on_newest_commit(self) -> None:
        """Have the first save reuse the pieces of a commit that this job has made or restored."""
        self.saver.committer.has_restored = True

    def restore(
        self,
        inventory: Callable[[], Inventory],
        step: Step | ScoredStep,
        selection: Selection,
        *,
        other: RetryingStore | None = None,
        run: int | None = None,
    ) -> Restored | None:
        """Restore from this directory, or from an `other`. `run` is the number of the run that resumes."""
        if isinstance(step, str) and step not in ("latest", "best"):
            raise ConfigError(f'The step to restore is a number, "latest" or "best", not {step!r}.')
        restore = Restore(
            Repository(other) if other else self._placement.for_restoring(self.repository),
            self.group,
            self.store.timeout,
            step if isinstance(step, str | ScoredStep) else whole_step(step),
            None if other else self._best,
            is_spread=bool(self._placement.spread and not other),
            servers=self.servers,
            run=run,
            stage=None if other else self.stage,
        )
        if not other:
            self.await_known_commit()
        with (other or self.store).observed(lambda: self.group.note_progress(self.store.timeout)):
            restored = restore.into(inventory, selection)
        if restored and not other and self.group.is_chief:
            self.build_on_newest_commit()
            self.context.on_durable(restored.summary.commit.step)
            if self.context.record and step == "latest":
                self.context.record.note_commit(restored.summary.commit.step)
        return restored

    def await_known_commit(self) -> None:
        """Raise if this job has seen a commit here, and none is left or comes back soon."""
        repository, step = self.repository, self.context.known_step
        if step is None and self.context.record:
            self.context.record.check(repository)
        if step is None or repository.commits() or repository.candidates("latest"):
            return
        problem = f"{self.store.location} had a checkpoint of step {step}, and now has none."
        seconds = min(self.store.timeout, _WAIT_FOR_MOUNT)
        log.warning("%s Waiting up to %s for it to come back.", problem, units.duration(seconds))
        deadline = time.monotonic() + seconds
        while not repository.candidates("latest"):
            if time.monotonic() >= deadline:
                raise CheckpointError(
                    f"{problem} It was emptied or unmounted under the job, which will not start from step 0 "
                    "by itself. Mount it or put its files back before you run the command again."
                )
            time.sleep(_LOOK_EVERY)

    def check_reused(self) -> None:
        """Read back the packs that the last save did not write, and repair them."""
        if "saver" in vars(self):
            self.saver.check_reused()
        if servers := vars(self).get("servers"):
            servers.check_reused()

    def release(self) -> None:
        if "saver" in vars(self):
            self.saver.release()
        if servers := vars(self).get("servers"):
            with suppress(PeerError):
                servers.release()

    def collect(self, state: State, memo: Memo | None = None) -> dict[str, WriteItem]:
        """Return all that is in the state, once the steps that are scheduled have run."""
        inventory = self.inventory_of(state, memo)
        for pending in inventory.pending_steps.values():
            pending.drain()
        self.add_to_saves(inventory)
        return collect(inventory)
