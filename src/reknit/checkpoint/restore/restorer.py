"""The restore protocol: all ranks load one commit, or all fall back to the next."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from reknit import units
from reknit.checkpoint.deadlines import peer_timeout
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Damage, Manifest, Mode, ScoredStep
from reknit.checkpoint.ps.client import ParameterServerClient
from reknit.checkpoint.repository.assembly import Assembly
from reknit.checkpoint.repository.repository import Repository, Step
from reknit.checkpoint.repository.retention import Summary
from reknit.checkpoint.restore.planner import LoadPlan, cannot_resize, reshaped
from reknit.checkpoint.restore.reader import Reader
from reknit.checkpoint.restore.selection import Report, Selection
from reknit.checkpoint.save.saver import not_shared
from reknit.cluster.group import ControlGroup, RoundType
from reknit.errors import CheckpointError
from reknit.state.inventory import Inventory
from reknit.threads import gc_paused

log = logging.getLogger("reknit")


class Restored(NamedTuple):
    summary: Summary
    report: Report


class _Outcome(msgspec.Struct):
    damage: str | None = None
    generators: dict[str, str] = {}
    sees_manifest: bool = True
    left_to_others: set[str] = set()


_CHOOSE: RoundType[bool, tuple[Commit, int] | None] = RoundType(bool, tuple[Commit, int] | None)
_OUTCOME: RoundType[_Outcome, _Outcome] = RoundType(_Outcome, _Outcome)


class Restore:
    def __init__(
        self,
        repository: Repository,
        group: ControlGroup,
        timeout: float,
        step: Step | ScoredStep,
        best: tuple[str, Mode] | None,
        *,
        is_spread: bool,
        servers: ParameterServerClient | None,
        run: int | None,
        stage: int | None,
    ) -> None:
        """`run` is the number of the `Run` that is resuming, as in `Origin`."""
        self._run = run
        self._stage = stage
        self._is_spread = is_spread  # Then all ranks see the same disks, and need not each list them all.
        self._servers = servers
        self._repository = repository
        self._group = group
        self._timeout = timeout
        self._step = step
        self._best = best
        self._rejected: dict[Commit, str] = {}
        self._has_written = False

    def into(self, inventory: Callable[[], Inventory], selection: Selection) -> Restored | None:
        def has_commits() -> bool:
            return not (self._group.is_chief or self._is_spread) and bool(self._repository.commits())

        while choice := self._group.gather_broadcast(
            _CHOOSE, f"restore {self._step!r}", has_commits, self._choose, self._timeout
        ):
            if restored := self._try(*choice, inventory, selection):
                return restored
        return None

    def _choose(self, others_have_commits: list[bool]) -> tuple[Commit, int] | None:
        commits = self._repository.candidates(self._step, self._best)
        own = commits if self._stage is None else self._repository.of_stage(commits, self._stage)
        candidates = self._resume_point_first(own)
        location = self._repository.store.location
        # A commit that has gone since it failed was pruned, not damaged.
        damaged = [
            f"step {commit.step}: {why}" for commit, why in self._rejected.items() if commit in candidates
        ]
        if chosen := next((commit for commit in candidates if commit not in self._rejected), None):
            if damaged:
                log.warning("Falling back to step %d, because of damage in %s", chosen.step, damaged[-1])
            return chosen, self._repository.size_of(chosen)
        if self._rejected:
            effect = (
                "The state is now undefined: do not train on it."
                if self._has_written
                else "Nothing was changed."
            )
            raise CheckpointError(
                f"No checkpoint in {location} that could serve as {self._step!r} is whole:"
                f"{units.bullets(damaged)}\n"
                f"{effect} Put the files back from a backup, or start afresh in another directory."
            )
        if any(others_have_commits) and not commits:
            raise not_shared(location, [rank for rank, has in enumerate(others_have_commits) if has])
        return None

    def _resume_point_first(self, commits: list[Commit]) -> list[Commit]:
        """Put first the state from before the code after a run's loop, since that code will run again."""
        if self._run is None or len(commits) < 2 or commits[0].step != commits[1].step:
            return commits
        origin = next((each.notes.origin for each in self._repository.summaries(commits[:1])), None)
        if origin is None or origin.run < self._run:  # A later `Run` builds on what the earlier one left.
            return commits
        return sorted(commits, key=lambda commit: commit.order != origin.resume_from)

    @gc_paused()  # With many tensors, full collections would make the time grow faster than their number.
    def _try(
        self, commit: Commit, size: int, inventory: Callable[[], Inventory], selection: Selection
    ) -> Restored | None:
        repository = self._repository
        prepared: list[tuple[Manifest, Summary, Reader, LoadPlan]] = []

        def prepare() -> _Outcome:
            try:
                root = repository.root(commit, size)
            except Damage as damage:
                return _Outcome(str(damage), sees_manifest=commit in repository.commits())
            summary, assembly = repository.remember(root), Assembly(repository.store, root)
            if self._group.is_chief:
                repository.check_is_here(summary)
            rank, ranks, state = self._group.rank, self._group.size, inventory()
            manifest = assembly.read_for(rank, ranks)
            reader = Reader(repository.store, manifest)
            with reshaped(state, inventory, manifest, selection, self._run) as state:
                plan = LoadPlan(manifest, reader, state, selection, rank, ranks, assembly.variants_of)
                plan.check(repository.store.location)
            assembly.cover(plan.targets.values())
            prepared.append((manifest, summary, reader, plan))
            return _Outcome(generators=plan.generator_states(), left_to_others=plan.left_to_others)

        first_rank = self._together(commit, "compare its state with", prepare)
        if first_rank is None:
            return None
        [(manifest, summary, reader, plan)] = prepared
        if lost := sorted(first_rank.left_to_others):
            problem = "were on some of them, and no rank has them now"
            raise cannot_resize(manifest, repository.store.location, self._group.size, lost, problem)
        generators = plan.generator_states()
        self._has_written = True

        def read() -> None:
            targets = list(plan.targets.values())
            reader.fill(
                self._servers.fill(repository.store.location, manifest, targets) if self._servers else targets
            )

        if not self._together(commit, "read", read):
            return None
        for warning in plan.warnings:
            log.warning("%s", warning)
        return Restored(
            summary,
            plan.apply({n for n, state in generators.items() if first_rank.generators.get(n) != state}),
        )

    def _together(self, commit: Commit, verb: str, work: Callable[[], _Outcome | None]) -> _Outcome | None:
        """Do the work on all ranks. Return rank 0's outcome, or None if any rank found damage."""

        def report() -> _Outcome:
            try:
                return work() or _Outcome()
            except Damage as damage:
                return _Outcome(str(damage))

        def decide(outcomes: list[_Outcome]) -> _Outcome:
            others = [rank for rank, outcome in enumerate(outcomes) if not outcome.sees_manifest]
            if others and commit in self._repository.commits():
                raise not_shared(self._repository.store.location, others)
            outcomes[0].left_to_others = set.intersection(*(each.left_to_others for each in outcomes))
            return next((outcome for outcome in outcomes if outcome.damage), outcomes[0])

        activity = f"{verb} step {commit.step}"
        outcome = self._group.gather_broadcast(
            _OUTCOME, activity, report, decide, peer_timeout(self._timeout)
        )
        if outcome.damage is None:
            return outcome
        self._rejected[commit] = self._repository.damaged[commit] = outcome.damage
        return None
