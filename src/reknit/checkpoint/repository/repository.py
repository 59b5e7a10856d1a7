"""Reads the commits in a directory. That takes no lock and claims nothing."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec

from reknit import units
from reknit.checkpoint.format import keys
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import LARGEST_MANIFEST, Damage, Manifest, Mode, ScoredStep
from reknit.checkpoint.repository import commit_index
from reknit.checkpoint.repository.assembly import Assembly
from reknit.checkpoint.repository.pack_index import PackIndex, seats_in
from reknit.checkpoint.repository.retention import Summary, ranked, with_score
from reknit.checkpoint.repository.roots import read_root
from reknit.errors import CheckpointError
from reknit.storage import Missing, Store
from reknit.threads import for_each

_READERS = 8

Step = int | Literal["latest", "best"]


class Repository:
    def __init__(self, store: Store, *, expects_scores: bool = False) -> None:
        self.store = store
        self.damaged: dict[Commit, str] = {}
        """What this process has found to be damaged, and how."""
        self.beside_manifests: dict[str, int] = {}
        """The other objects in the last listing of the manifests."""
        self._expects_scores = expects_scores
        self._notes: set[str] = set()
        self._scores: dict[Commit, dict[str, float]] = {}
        self._awaited: Commit | None = None
        self._sizes: dict[Commit, int] = {}
        self._summaries: dict[Commit, Summary] = {}

    def commits(self) -> list[Commit]:
        """Return the commits that are listed, and the known ones that still exist, as a listing may lag."""
        known = self._sizes.copy()  # Before the listing, as another thread may be committing.
        listing = self.store.list(keys.MANIFESTS)
        sizes = {commit: size for key, size in listing.items() if (commit := Commit.parse(key))}
        for commit in known.keys() - sizes.keys():
            try:
                sizes[commit] = len(self.store.read(commit.key, 0, LARGEST_MANIFEST))
            except Missing:
                self.forget(commit)
        self._sizes.update(sizes)
        self.beside_manifests = others = {
            key: size for key, size in listing.items() if not key.endswith(".json")
        }
        self._notes = {key for key in others if keys.noted_on(key) and not key.endswith(keys.FOLLOWED)}
        newest = max(sizes, default=None)
        begun = max(
            filter(None, (Commit.parse(key.removesuffix(keys.GATHERING)) for key in others)), default=None
        )
        self._awaited = begun if begun and not (newest and newest >= begun) else None
        return sorted(sizes)

    def read_index(self) -> None:
        self.expect(commit_index.newest(self.store).commits)

    def expect(self, commits: Iterable[Commit]) -> None:
        """Ask for these commits by name from now on, if a listing lacks them."""
        for commit in commits:
            self._sizes.setdefault(commit, 0)

    def forget(self, commit: Commit) -> None:
        for known in self._sizes, self._summaries, self._scores:
            known.pop(commit, None)

    def exists(self, commit: Commit) -> bool:
        return self.store.exists(commit.key)

    def root(self, commit: Commit, size: int | None = None) -> Manifest:
        """Return a commit's manifest as it is stored, without what its shards hold."""
        return read_root(
            self.store, commit, (self.size_of(commit) if size is None else size) or LARGEST_MANIFEST
        )

    def load(self, commit: Commit) -> Manifest:
        """Return a commit's manifest with the items and packs of all ranks."""
        return Assembly(self.store, self.root(commit)).read_all()

    def size_of(self, commit: Commit) -> int:
        return self._sizes.get(commit, 0)

    def remember(self, found: Manifest) -> Summary:
        summary = self._summaries[found.commit] = Summary.of(found)
        return summary

    def summaries(self, commits: list[Commit]) -> list[Summary]:
        """Return the summaries of those commits whose manifest can be read."""
        known = {commit: summary for commit in commits if (summary := self._summaries.get(commit))}

        def read(commit: Commit) -> None:
            try:
                known[commit] = self.remember(self.root(commit))
            except Damage as damage:
                self.damaged[commit] = str(damage)

        for_each(read, [commit for commit in commits if commit not in known], threads=_READERS)
        return [self.with_scores(known[commit]) for commit in commits if commit in known]

    def with_scores(self, summary: Summary) -> Summary:
        """Add the scores of the last listing to a summary. They take the place of the save's own metrics."""
        commit, notes = summary.commit, self._notes
        if commit not in self._scores and (key := commit.key + keys.SCORES) in notes:
            with suppress(Missing, msgspec.DecodeError, UnicodeDecodeError):  # Then it is scored again.
                data = self.store.read(key, 0, units.MIB)
                self._scores[commit] = msgspec.json.decode(data, type=dict[str, float])
        if (scores := self._scores.get(commit)) is not None:
            merged = msgspec.structs.replace(summary.notes, metrics=summary.notes.metrics | scores)
            return summary._replace(notes=merged, evaluation="done")
        if commit.key + keys.SCORING in notes:
            return summary._replace(evaluation="begun")
        return summary._replace(evaluation="awaited") if notes or self._expects_scores else summary

    def has_unlisted_notes(self, commit: Commit) -> bool:
        """Return whether a commit has a score, or a claim to score, that the last listing lacked."""
        return any(
            map(self.store.exists, {commit.key + keys.SCORING, commit.key + keys.SCORES} - self._notes)
        )

    def whole(self, summaries: list[Summary], pack_index: PackIndex) -> list[Summary]:
        """Return the commits with no known damage, and with every pack here or on an absent disk."""
        for each in summaries:
            if each.commit not in self.damaged and (damage := pack_index.damage(each)):
                self.damaged[each.commit] = damage
        return [each for each in summaries if each.commit not in self.damaged]

    def restorable(self) -> list[Summary]:
        summaries, pack_index = self.summaries(self.commits()), PackIndex(self.store)
        return [each for each in self.whole(summaries, pack_index) if not pack_index.on_offline_disks(each)]

    def check_is_here(self, summary: Summary) -> None:
        """Raise if a commit needs an absent disk. That is no damage, so there is no falling back."""
        was_spread = summary.spread or seats_in(self.store)
        if was_spread and (needs := PackIndex(self.store).required_disks(summary)):
            whole = [each.commit.step for each in self.restorable() if each.commit < summary.commit]
            older = f"Step {whole[-1]} is whole here." if whole else "No older step is whole here."
            raise CheckpointError(
                f"Step {summary.commit.step} in {self.store.location} was spread over several hosts, "
                f"and is not whole without {needs}. Launch with that disk among the hosts, "
                "or collect the step with `reknit checkpoints gather`. If the disk is gone for good, "
                f"give the step up by deleting {summary.commit.key} on every host. {older}"
            )

    def candidates(self, step: Step | ScoredStep, best: tuple[str, Mode] | None = None) -> list[Commit]:
        """Return the commits that could serve as `step`, in the order in which to try them."""
        self.read_index()
        commits = self.commits()
        if self._awaited and step in ("latest", self._awaited.step):
            raise CheckpointError(
                f"Step {self._awaited.step} is only partly gathered into {self.store.location}. "
                "Run `reknit checkpoints gather` on the other disks too, "
                f"or give the step up by deleting {self._awaited.key}{keys.GATHERING}."
            )
        if step == "latest" or (step == "best" and not commits):
            return commits[::-1]
        if isinstance(step, ScoredStep):
            of_step = self.summaries([each for each in commits if each.step == step.step])
            return with_score(of_step, step)[::-1]
        if step == "best":
            return self._best_first(self.summaries(commits), best)
        if found := [commit for commit in reversed(commits) if commit.step == step]:
            return found
        steps = ", ".join(str(commit.step) for commit in commits[-10:]) or "none"
        raise CheckpointError(
            f"{self.store.location} has no checkpoint of step {step}. Its newest steps: {steps}."
        )

    def newest(self) -> Summary | None:
        """Return the summary of the newest commit whose manifest can be read."""
        return next((each for commit in self.commits()[::-1] for each in self.summaries([commit])), None)

    def of_stage(self, commits: list[Commit], stage: int) -> list[Commit]:
        """Return those commits that a stage may resume from. It has none until the run has reached it."""
        newest = self.newest()
        if newest is None or newest.notes.stage == stage == 0:
            return commits
        if newest.notes.stage < stage:
            return [commit for commit in commits if commit > newest.commit]  # They are damaged.
        others = {each.commit for each in self.summaries(commits) if each.notes.stage != stage}
        return [commit for commit in commits if commit not in others]

    def _best_first(self, summaries: list[Summary], best: tuple[str, Mode] | None) -> list[Commit]:
        best = best or next((each.notes.best for each in reversed(summaries) if each.notes.best), None)
        if best is None:
            raise CheckpointError(
                f"Nothing says which checkpoint in {self.store.location} is best. "
                'Pass keep=Keep(best="METRIC").'
            )
        if found := ranked(summaries, *best):
            return [each.commit for each in found]
        raise CheckpointError(
            f"No checkpoint in {self.store.location} has the metric {best[0]!r}. "
            "Pass it to `save` in `metrics`."
        )
