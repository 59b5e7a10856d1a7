"""Deletes from the directory what `keep` has dropped on the local tier, and what broken copies left."""

from collections.abc import Callable
from contextlib import suppress

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Damage
from reknit.checkpoint.repository import fencing, pruning
from reknit.checkpoint.repository.references import References
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.tiers import policy
from reknit.checkpoint.tiers.catalog import Catalog
from reknit.storage import Store
from reknit.threads import for_each

_SWEEP_EVERY = 16
_AT_ONCE = 16


class Collector:
    def __init__(self, local: Store, directory: Repository, on_progress: Callable[[int], object]) -> None:
        self.may_have_leftovers = True
        """Only then does it list the packs: when nothing is pending, or else now and then."""
        self._local = local
        self._directory = directory
        self._on_progress = on_progress
        self._prunings = 0

    def collect(self, catalog: Catalog, attempt: int) -> None:
        directory, pending = self._directory, catalog.pending
        dropped = [commit for commit in catalog.drained if commit in catalog.dropped]
        summaries = directory.summaries(dropped)
        stand_ins = {each.commit for each in summaries}.difference(policy.to_delete(summaries, len(pending)))
        going = [commit for commit in dropped if commit not in stand_ins]
        staying = sorted(set(catalog.drained).difference(going))
        self._prunings += bool(going)
        sweeps = self.may_have_leftovers and (not pending or self._prunings >= _SWEEP_EVERY)
        if going or sweeps:
            had_leftovers, self.may_have_leftovers = self.may_have_leftovers, True
            objects = self._objects_of(going) | (self._listed(staying, attempt) if sweeps else {})
            garbage = References(directory.store).unreferenced(objects, staying)
            # A pending commit counts on the packs that it finds there.
            garbage = References(self._local).unreferenced(garbage, pending) if garbage else {}
            fencing.check_current(directory.store, attempt)
            pruning.drop(directory, going)
            pruning.delete(directory.store, garbage, self._on_progress)
            self.may_have_leftovers = bool(pending) or (had_leftovers and not sweeps)
            self._prunings *= not sweeps
        marks = (commit.key + keys.DROPPED for commit in catalog.dropped - stand_ins)
        for_each(self._local.delete, marks, threads=_AT_ONCE)

    def _objects_of(self, commits: list[Commit]) -> dict[str, int]:
        directory, references = self._directory, References(self._directory.store)
        objects = {
            key: size for key, size in directory.beside_manifests.items() if keys.noted_on(key) in commits
        }
        for commit in commits:
            with suppress(Damage):
                root = directory.root(commit)
                objects |= {key: pack.size for key, pack in root.packs.items()}
                for shard in root.shards:
                    objects |= references.objects_of(shard)
        return objects

    def _listed(self, staying: list[Commit], attempt: int) -> dict[str, int]:
        """Return what this and earlier attempts have written for commits that the directory lacks."""
        directory, orders = self._directory, {commit.order for commit in staying}
        listed = directory.store.list(keys.PACKS) | directory.store.list(keys.SHARDS)
        return {
            key: size
            for key, size in (listed | directory.beside_manifests).items()
            if (order := keys.written_by(key))
            and order[0] <= attempt
            and not (order in orders and (keys.is_pack(key) or keys.is_shard(key)))
        }
