"""The save protocol, as each rank goes through it: snapshot, plan, write, commit."""

import functools
import logging
import traceback
from collections.abc import Callable, Container
from concurrent.futures import Future, wait

import msgspec

from reknit import units
from reknit.checkpoint.deadlines import peer_timeout
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import CommitMetadata, digest
from reknit.checkpoint.placement import Placement
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.repository.retention import Keep
from reknit.checkpoint.save import drift
from reknit.checkpoint.save.arena import Arena
from reknit.checkpoint.save.committer import Committer
from reknit.checkpoint.save.early_writer import ChangePredictor, SlotLayout
from reknit.checkpoint.save.host_committer import HostCommitter
from reknit.checkpoint.save.items import WriteItem
from reknit.checkpoint.save.messages import (
    Assignment,
    CommitResult,
    HostPart,
    HostWritten,
    Saved,
    WritePlan,
    Written,
)
from reknit.checkpoint.save.planner import Part
from reknit.checkpoint.save.scrubber import Scrubber
from reknit.checkpoint.save.snapshot import Snapshot
from reknit.checkpoint.save.writer import PackWriter
from reknit.cluster.group import ControlGroup, RoundType
from reknit.cluster.host_tree import HostPlace, HostTree, places_of
from reknit.errors import ConfigError, ReknitError, SupersededError
from reknit.storage import Full, Unavailable
from reknit.threads import gc_paused, in_background, spawn

_CLOSE_WITHIN = 3.0

log = logging.getLogger("reknit")

Gather = Callable[[], dict[str, WriteItem]]

_CLAIM: RoundType[str, tuple[int, HostPlace]] = RoundType(str, tuple[int, HostPlace])
_SEE_CLAIM: RoundType[bool, None] = RoundType(bool, None)
_BEGIN: RoundType[tuple[str, str], tuple[bool, bool]] = RoundType(tuple[str, str], tuple[bool, bool])
_NAME_DRIFT: RoundType[dict[str, int], None] = RoundType(dict[str, int], None)
_DESCRIBE: RoundType[Part, Assignment] = RoundType(Part, Assignment)
_SHARE_OUT: RoundType[HostPart, Assignment] = RoundType(HostPart, Assignment)
_PLAN: RoundType[None, WritePlan] = RoundType(None, WritePlan)
_WRITE: RoundType[Written, CommitResult] = RoundType(Written, CommitResult)
_COMMIT: RoundType[HostWritten, CommitResult] = RoundType(HostWritten, CommitResult)
_MAKE_ROOM: RoundType[None, bool] = RoundType(None, bool)


class Saver:
    """One rank's side of an attempt. The caller keeps one save in flight at most."""

    def __init__(
        self,
        placement: Placement,
        repository: Repository,
        group: ControlGroup,
        keep: Keep | None,
        *,
        world_size: int,
        on_commit: Callable[[int], object] = lambda step: None,
        ranks_on_host: int = 1,
    ) -> None:
        """`group` has all writers. Rank 0 calls `on_commit` with each step that it commits."""
        self.on_progress: Callable[[int], object] = lambda nbytes: None
        self.committer = Committer(placement, repository, keep, world_size)
        self._placement = placement
        self._store = store = placement.store
        self._group = group
        self._world_size = world_size
        self._on_commit = on_commit
        self._arena = Arena(ranks_on_host)
        self._scrubber = Scrubber(store, self._arena, group.size)
        self._predictor = ChangePredictor()
        self.attempt = 0
        self.sequence = 0
        """How many saves the attempt has begun."""
        self._has_drifted = False
        self._is_closed = False

    @property
    def has_claimed(self) -> bool:
        return bool(self.attempt)

    def claim(self, job: JobId, *, wait_for_ranks: float = 0) -> None:
        """Begin an attempt, which fences off older ones, and check that all ranks see the same directory."""
        timeout = max(self._store.timeout, wait_for_ranks)

        def begin(hosts: list[str]) -> list[tuple[int, HostPlace]]:
            attempt = self._claim(job)
            return [(attempt, place) for place in places_of(hosts)]

        attempt, place = self._group.gather_scatter(
            _CLAIM, "start saving", lambda: self._group.host.name, begin, timeout
        )
        if self._group.size > 1:
            sees_it = functools.partial(fencing.exists, self._store, attempt)
            self._group.gather_broadcast(
                _SEE_CLAIM, "look at the directory", sees_it, self._check_shared, timeout
            )
        ranks = [rank for rank in place.ranks if rank < self._world_size]
        self._tree, self._host = (
            HostTree(self._group, place),
            HostCommitter(self._placement, place.number, ranks),
        )
        self.attempt = attempt

    def start(
        self,
        step: int,
        gather: Gather,
        notes: CommitMetadata,
        *,
        only_if_changed: bool = False,
    ) -> Future[Saved]:
        """Take the snapshot, and do the rest of the save in the background. `claim` must have been called."""
        with gc_paused():  # With many tensors, full collections would take much of the time.
            sources, sharers = self._compare_replicas(step, gather)
            writer = self._next_writer(step, () if only_if_changed else self._predictor.likely)
            try:
                snapshot = Snapshot(sources, self._arena, self._group.rank, sharers, writer.early.offer)
            except BaseException:
                self._arena.abandon()
                writer.early.stop()
                self.committer.sweep_next_time()
                raise
        return in_background(lambda: self._finish(writer, snapshot, notes, only_if_changed))

    def snapshot(
        self,
        step: int,
        gather: Gather,
        notes: CommitMetadata,
        *,
        only_if_changed: bool = False,
    ) -> Callable[[], Future[Saved]]:
        """Take a snapshot. Return a function that saves it in the background, until the next is taken."""
        with gc_paused():
            sources, sharers = self._compare_replicas(step, gather)
            snapshot = Snapshot(sources, self._arena, self._group.rank, sharers)

        def save() -> Future[Saved]:
            writer = self._next_writer(step)
            return in_background(lambda: self._finish(writer, snapshot, notes, only_if_changed))

        return save

    def check_reused(self) -> None:
        """Read back the packs that the last save reused, while its snapshot can still repair them."""
        try:
            with self._store.fail_fast(), self._store.observed(self._note_progress):
                self._scrubber.check_all()
        except ReknitError as error:
            log.warning("The unchanged parts of the last checkpoint could not be read back. %s", error)

    def release(self) -> None:
        self._scrubber.stop()
        self._arena.release()
        self._set_closed(True)

    def _set_closed(self, is_closed: bool) -> None:
        if self.attempt and self._group.is_chief and is_closed != self._is_closed:
            self._is_closed = is_closed
            wait(
                [spawn("closing the directory", lambda: self.committer.set_closed(self.attempt, is_closed))],
                _CLOSE_WITHIN,
            )

    def _claim(self, job: JobId) -> int:
        def claim_again() -> int:
            """Treat a full disk as passing, since training would have gone on with one."""
            try:
                return fencing.claim(self._store, job)
            except Full as error:
                raise Unavailable(str(error)) from None

        if job.is_restart:
            return self._store.retry("claim", claim_again)
        return fencing.claim(self._store, job)

    def _next_writer(self, step: int, likely: Container[SlotLayout] = ()) -> PackWriter:
        self.sequence += 1
        name = self._placement.writer_name(self._group.rank, self._tree.place.number)
        return PackWriter(self._store, name, Commit(self.attempt, self.sequence, step), likely)

    def _compare_replicas(self, step: int, gather: Gather) -> tuple[dict[str, WriteItem], int]:
        """Return the state, and among how many ranks what is replicated may be split."""
        if self._group.size == 1:
            return gather(), 1
        sources: dict[str, WriteItem] = {}
        sums: dict[str, int] = {}

        def look() -> tuple[str, str]:
            sources.update(gather())
            sums.update(drift.checksums(sources))
            return drift.fingerprint(sources), digest(msgspec.json.encode(sums))

        def compare(reports: list[tuple[str, str]]) -> tuple[bool, bool]:
            return len({layout for layout, _ in reports}) == 1, len(set(reports)) == 1

        def warn(reports: list[dict[str, int]]) -> None:
            log.warning(
                "At step %d, replicas that should be equal have drifted apart: %s. Look for faulty hardware, "
                "or for an update that depends on the rank. Meanwhile each rank's own copy is saved.",
                *(step, drift.describe_drift(reports)),
            )

        timeout = self._store.timeout
        have_same, are_equal = self._group.gather_broadcast(
            _BEGIN, f"save step {step}", look, compare, timeout
        )
        had_drifted, self._has_drifted = self._has_drifted, have_same and not are_equal
        if self._has_drifted and not had_drifted:
            self._group.gather_broadcast(_NAME_DRIFT, f"compare step {step}", lambda: sums, warn, timeout)
        return sources, self._group.size if are_equal else 1

    def _finish(
        self, writer: PackWriter, snapshot: Snapshot, notes: CommitMetadata, only_if_changed: bool
    ) -> Saved:
        commit = writer.commit
        writer.early.speed_up()
        self._set_closed(False)  # `Checkpoints` may save again after `close`.
        try:
            with self._store.observed(self._note_progress):
                assignment = self._tree.round(
                    _DESCRIBE,
                    _SHARE_OUT,
                    f"describe step {commit.step}",
                    peer_timeout(self._store.timeout),
                    report=lambda: Part(snapshot.describe(), notes),
                    summarize=self._host.describe,
                    decide=lambda parts: self.committer.plan(
                        commit.step, parts, only_if_changed=only_if_changed
                    ),
                )
                if assignment.unchanged_since:
                    return Saved(assignment.unchanged_since, 0, is_new=False)
                plan, outcome = self._write_and_commit(writer, snapshot, assignment)
        except ReknitError as error:
            # A write that was given up may still be reading the snapshot, and must not see the next one.
            self._arena.abandon()
            with self._store.fail_fast():
                writer.early.close()
            snapshot.slots = []
            _let_go_of_frames(error)
            if self._group.is_chief and not isinstance(error, SupersededError):
                self.committer.abandon(commit)
            raise
        if self._group.is_chief:
            self._on_commit(commit.step)
        reused = {piece_hash for pack in plan.to_check.values() for piece_hash in pack.pieces}
        self._scrubber.start(commit, plan.to_check, snapshot.offsets(reused))
        if self._tree.host.is_chief:
            with self._store.observed(self._note_progress):
                self._host.finish(outcome)
        return outcome.saved

    def _write_and_commit(
        self, writer: PackWriter, snapshot: Snapshot, assignment: Assignment
    ) -> tuple[WritePlan, CommitResult]:
        group, tree, timeout = self._group, self._tree, peer_timeout(self._store.timeout)
        commit = writer.commit

        @functools.cache
        def prepare() -> tuple[WritePlan, set[int]]:
            """Plan inside the round that commits, so that all hosts learn if one of them cannot."""
            plan = tree.host.gather_scatter(
                _PLAN,
                f"plan step {commit.step}",
                lambda: None,
                lambda _: self._host.plan(assignment),
                timeout,
            )
            self._predictor.learn(snapshot.slots, chunks := snapshot.first_chunks(plan.to_write))
            return plan, chunks

        while True:
            try:
                outcome = tree.round(
                    _WRITE,
                    _COMMIT,
                    f"write its part of step {commit.step}",
                    timeout,
                    report=lambda: writer.write(snapshot, prepare()[1], self.on_progress),
                    summarize=lambda written: self._host.write_shard(commit, written),
                    decide=lambda written: self.committer.commit(commit, written),
                )
                return prepare()[0], outcome
            except Full:
                if not group.gather_broadcast(
                    _MAKE_ROOM, "make room", lambda: None, lambda _: self.committer.make_room(commit), timeout
                ):
                    raise

    def _note_progress(self) -> None:
        self._group.note_progress(self._store.timeout)

    def _check_shared(self, sees_claim: list[bool]) -> None:
        if others := [rank for rank, sees in enumerate(sees_claim) if not sees]:
            raise not_shared(self._store.location, others)


def _let_go_of_frames(error: BaseException | None) -> None:
    """Clear the variables in an error's frames, which would keep a snapshot until a full collection."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def not_shared(location: str, ranks: list[int]) -> ConfigError:
    return ConfigError(
        f"The directory is not shared: {units.ranks(ranks)} and rank 0 see different files in {location}. "
        "Give all ranks the same bucket or shared directory, or make it the --dir of `reknit run`, which "
        "copies between hosts."
    )
