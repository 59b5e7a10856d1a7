"""The save protocol: snapshot, share out the writing, write packs, commit, prune."""

import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import msgspec

from reknit import units
from reknit.checkpoint import attempts, manifest, merging, names, pruning
from reknit.checkpoint.catalog import Catalog
from reknit.checkpoint.manifest import Item, Manifest, Notes, Pack, Spread
from reknit.checkpoint.merging import Part
from reknit.checkpoint.names import Commit
from reknit.checkpoint.patience import patience
from reknit.checkpoint.retention import Keep, Summary
from reknit.checkpoint.shelf import Shelf
from reknit.checkpoint.snapshot import Arena, Slot, Snapshot
from reknit.checkpoint.sources import Source, replicated_fingerprint
from reknit.checkpoint.spread.store import SpreadStore
from reknit.cluster.assignment import current_assignment
from reknit.cluster.group import Group, Topic
from reknit.errors import ConfigError, ReknitError, StorageError, SupersededError
from reknit.storage import Full, RetryingStore, Store, Unavailable
from reknit.threads import for_each, gc_paused, in_background

_WRITERS = 8

log = logging.getLogger("reknit")

Gather = Callable[[], dict[str, Source]]


class Saved(msgspec.Struct):
    step: int
    nbytes: int
    """What this save wrote, on all ranks."""
    has_nan: bool


class _Orders(msgspec.Struct):
    hashes: set[str]
    largest_share: int


class _Written(msgspec.Struct):
    packs: dict[str, Pack]
    has_nan: bool


class _Draft(NamedTuple):
    items: dict[str, list[Item]]
    notes: Notes
    reused: dict[str, Pack]


_CLAIM: Topic[None, int] = Topic(None, int)
_SEE_CLAIM: Topic[bool, None] = Topic(bool, None)
_BEGIN: Topic[str, bool] = Topic(str, bool)
_PLAN: Topic[Part, _Orders] = Topic(Part, _Orders)
_COMMIT: Topic[_Written, Saved] = Topic(_Written, Saved)


class Saver:
    """One rank's side of an attempt. The caller keeps one save in flight at most."""

    def __init__(
        self,
        store: RetryingStore,
        catalog: Catalog,
        group: Group,
        keep: Keep | None,
        spread: SpreadStore | None,
        *,
        world_size: int,
    ) -> None:
        """`spread` is what lies under `store`, if the hosts have private disks. `group` has all writers."""
        self.on_progress: Callable[[int], object] = lambda nbytes: None
        self._store = store
        self._catalog = catalog
        self._group = group
        self._keep = keep
        self._world_size = world_size
        self._spread = spread
        self._was_ever_spread = False
        self._arena = Arena()
        self._attempt = 0
        self._sequence = 0
        self._previous: dict[str, Pack] = {}
        self._draft: _Draft | None = None
        self._may_have_committed = False
        self._has_checked_metric = False

    @property
    def has_claimed(self) -> bool:
        return bool(self._attempt)

    def claim(self, *, wait_for_ranks: float = 0) -> None:
        assignment = current_assignment()

        def take_number(_: list[None]) -> int:
            self._was_ever_spread = bool(self._spread or self._store.list(names.SEATS))
            if assignment and assignment.restarts:
                return self._store.retry("claim", lambda: _claim_again(self._store, assignment.job_id))
            return attempts.claim(self._store, assignment.job_id if assignment else "")

        timeout = max(self._store.timeout, wait_for_ranks)
        attempt = self._group.agree(_CLAIM, "start saving", lambda: None, take_number, timeout)
        if self._group.size > 1:
            sees_it = functools.partial(attempts.exists, self._store, attempt)
            self._group.agree(_SEE_CLAIM, "look at the directory", sees_it, self._check_shared, timeout)
        self._attempt = attempt

    def start(self, step: int, gather: Gather, notes: Notes) -> Future[Saved]:
        """After `claim`. Returns once the snapshot is taken."""
        with gc_paused():  # With many tensors, full collections would take much of the time.
            commit, snapshot = self._take_snapshot(step, gather)
        return in_background(lambda: self._finish(commit, snapshot, notes))

    def release(self) -> None:
        self._arena.release()

    def _take_snapshot(self, step: int, gather: Gather) -> tuple[Commit, Snapshot]:
        sources: dict[str, Source] = {}

        def look() -> str:
            sources.update(gather())
            return replicated_fingerprint(sources) if self._group.size > 1 else ""

        can_split = self._group.agree(
            _BEGIN, f"save step {step}", look, lambda prints: len(set(prints)) == 1, self._store.timeout
        )
        self._sequence += 1
        commit = Commit(self._attempt, self._sequence, step)
        return commit, Snapshot(sources, self._arena, self._group.rank, self._group.size if can_split else 1)

    def _finish(self, commit: Commit, snapshot: Snapshot, notes: Notes) -> Saved:
        self._may_have_committed = False
        timeout = self._store.timeout
        try:
            orders = self._group.share_out(
                _PLAN,
                f"describe step {commit.step}",
                lambda: Part(*snapshot.describe(), notes),
                self._plan,
                patience(timeout),
            )
            return self._group.agree(
                _COMMIT,
                f"write its part of step {commit.step}",
                lambda: self._write(commit, snapshot, orders.hashes),
                lambda written: self._commit(commit, written),
                patience(timeout, orders.largest_share),
            )
        except ReknitError as error:
            # A write that was given up may still be reading the snapshot, and must not see the next one.
            self._arena.release()
            if (
                self._group.is_chief
                and not self._may_have_committed
                and not isinstance(error, SupersededError)
            ):
                with suppress(ReknitError), self._store.hurried():
                    self._prune(commit, keep=None)
            raise
        finally:
            self._draft = None

    def _plan(self, parts: list[Part]) -> list[_Orders]:
        items = merging.merge_items(parts, self._world_size)
        needed = merging.hashes_in(items)
        reused = merging.reusable(self._previous, needed)
        if reused:
            shelf, scarce = Shelf(self._store), self._short_of_copies(reused)
            reused = {
                key: pack
                for key, pack in reused.items()
                if key not in scarce and not shelf.lost({key: pack.size})
            }
        self._draft = _Draft(items, merging.merge_notes(parts), reused)
        shares = merging.assign_writers(parts, needed.difference(*(pack.pieces for pack in reused.values())))
        largest = (
            max(sum(item.nbytes for item in part.items.values()) for part in parts) if len(parts) > 1 else 0
        )
        return [_Orders(share, largest) for share in shares]

    def _write(self, commit: Commit, snapshot: Snapshot, hashes: set[str]) -> _Written:
        written = _Written({}, has_nan=False)
        mine = snapshot.first_chunks(hashes)
        writer = names.writer(self._group.rank, self._spread.own if self._spread else None)

        def write(numbered: tuple[int, Slot]) -> None:
            index, slot = numbered
            if not written.has_nan and slot.has_nan():
                written.has_nan = True
            pack, data = slot.pack(mine)
            if pack.size:
                key = commit.pack_key(writer, index)
                self._store.put(key, data)
                written.packs[key] = pack
            self.on_progress(len(slot.memory))

        for_each(write, enumerate(snapshot.slots), threads=_WRITERS)
        return written

    def _commit(self, commit: Commit, written: list[_Written]) -> Saved:
        assert self._draft
        items, notes, reused = self._draft
        new = {key: pack for part in written for key, pack in part.packs.items()}
        packs = dict(sorted((reused | new).items()))
        has_nan = any(part.has_nan for part in written)
        record = Manifest(
            manifest.VERSION, *commit, time.time(), self._world_size, has_nan, notes, items, packs
        )
        shelf = Shelf(self._store)
        lost = shelf.lost({key: pack.size for key, pack in packs.items()})
        lost = lost or min(self._short_of_copies(packs), default=None)
        if self._spread:
            record.spread = Spread(self._spread.hosts, self._spread.replicas)
        if self._was_ever_spread:
            record.retained = self._retained_after(record, shelf)
        data = manifest.encode(record)
        attempts.check_current(self._store, commit.attempt)
        if lost:
            raise StorageError(
                f"{self._store.location}/{lost} has vanished. Is something else deleting there?"
            )
        self._may_have_committed = True
        self._store.put(commit.key, data)
        attempts.check_current(self._store, commit.attempt)
        self._previous = packs
        self._catalog.remember(record)
        try:
            self._prune(commit, self._keep)
        except ReknitError as error:
            log.warning("Step %d is committed, but older checkpoints were not pruned. %s", commit.step, error)
        return Saved(commit.step, sum(pack.size for pack in new.values()), has_nan)

    def _short_of_copies(self, packs: dict[str, Pack]) -> set[str]:
        sizes = {key: pack.size for key, pack in packs.items()}
        return self._spread.short_of_copies(sizes) if self._spread else set()

    def _retained_after(self, record: Manifest, shelf: Shelf) -> set[names.Order]:
        earlier = [commit for commit in self._catalog.commits() if commit < record.commit]
        summaries = [*self._catalog.summaries(earlier), self._catalog.with_scores(Summary.of(record))]
        kept = pruning.survivors(self._catalog, self._keep, earlier, summaries, shelf)
        return {each.order for each in kept}

    def _prune(self, commit: Commit, keep: Keep | None) -> None:
        garbage = pruning.find_garbage(self._catalog, keep, commit.order)
        if keep and keep.best and garbage.commits:
            self._check_metric(keep.best)
        if garbage.commits or garbage.objects:
            attempts.check_current(self._store, commit.attempt)
            pruning.remove(self._store, garbage)

    def _check_metric(self, metric: str) -> None:
        if self._has_checked_metric:
            return
        self._has_checked_metric = True
        summaries = self._catalog.summaries(self._catalog.commits())
        seen = {name for each in summaries for name in each.notes.metrics}
        if metric not in seen and not any(each.evaluation for each in summaries):
            hint = units.did_you_mean(metric, seen) or " Pass it to `save` in `metrics`."
            log.warning("No checkpoint has the metric %r yet, so none is kept as the best.%s", metric, hint)

    def _check_shared(self, sees_claim: list[bool]) -> None:
        if blind := [rank for rank, sees in enumerate(sees_claim) if not sees]:
            raise not_shared(self._store.location, blind)


def _claim_again(store: Store, job_id: str) -> int:
    """Training would have gone on with a full disk, so a restart waits for room and does not end the job."""
    try:
        return attempts.claim(store, job_id, is_restart=True)
    except Full as error:
        raise Unavailable(str(error)) from None


def not_shared(location: str, ranks: list[int]) -> ConfigError:
    return ConfigError(
        f"The directory is not shared: {units.ranks(ranks)} and rank 0 see different files in {location}. "
        "Give all ranks the same bucket or shared directory, or make it the --dir of `reknit run`, which "
        "copies between hosts."
    )
