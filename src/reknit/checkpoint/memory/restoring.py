"""The protocol by which all ranks restore one snapshot, or all go on to the checkpoint."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from reknit.checkpoint.deadlines import peer_timeout
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import Damage
from reknit.checkpoint.memory.candidates import Offer, Route, choose
from reknit.checkpoint.memory.layout import Label, SnapshotId
from reknit.checkpoint.memory.source import SnapshotSource
from reknit.checkpoint.memory.store import SnapshotStore
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.restore.planner import LoadPlan, reshaped
from reknit.checkpoint.restore.selection import Selection
from reknit.cluster.group import ControlGroup, RoundType
from reknit.errors import StateError
from reknit.state.inventory import Inventory
from reknit.threads import gc_paused


class _Report(msgspec.Struct):
    node: str
    offers: list[Offer]
    """Each host's first rank makes them."""
    went_on: SnapshotId


class _Choice(msgspec.Struct):
    routes: list[Route]
    why_not: str
    slots: dict[SnapshotId, int] = {}
    durable: tuple[Commit, float] | None = None


class FoundSnapshot(NamedTuple):
    name: SnapshotId
    source: SnapshotSource
    is_rescue: bool
    """Whether it is made of step records and a survivor's tensors."""
    durable: tuple[Commit, float] | None
    """The newest commit, and its time."""

    @property
    def label(self) -> Label:
        return self.source.label


_CHOOSE: RoundType[_Report | None, _Choice] = RoundType(_Report | None, _Choice)
_PROBLEM: RoundType[str, str] = RoundType(str, str)


class SnapshotRestore:
    def __init__(
        self,
        repository: Repository,
        group: ControlGroup,
        timeout: float,
        inventory: Callable[[], Inventory],
        selection: Selection,
    ) -> None:
        self.why_not = ""
        """Why no later step was restored."""
        self.has_written = False
        """Whether one has changed the state, even if it then turned out to be damaged."""
        self._repository = repository
        self._group = group
        self._timeout = timeout
        self._inventory = inventory
        self._selection = selection

    def find_newest(
        self, store: SnapshotStore | None, is_of_this_run: Callable[[Label], bool], group: ControlGroup
    ) -> FoundSnapshot | None:
        """Return the newest snapshot that can be committed, if it is newer than every commit."""
        offers = [each for each in _offers(store, is_of_this_run) if each.label.world_size == group.size]
        return next(self._open(store, self._choose(store, offers, group, is_to_commit=True), group), None)

    def newest(
        self,
        store: SnapshotStore | None,
        is_of_this_run: Callable[[Label], bool],
        attempt: int,
        *,
        refuses_nan: bool,
    ) -> FoundSnapshot | None:
        """Restore the newest whole snapshot. Discard newer ones, or a later restart might take one."""
        offers = _offers(store, is_of_this_run)
        # Attempts count from 1 again in a directory that the script has emptied, in order to start afresh.
        earlier = [each for each in offers if each.name.attempt < attempt]
        choice = self._choose(store, earlier, self._group, is_to_commit=False)
        self.why_not, restored = choice.why_not, None
        for found in self._open(store, choice, self._group):
            if not (problem := self.load(found.source, refuses_nan=refuses_nan)):
                restored = found
                break
            self.why_not = f"the snapshot was not usable: {problem}"
        if store:
            for each in offers:
                if not restored or each.name > restored.name:
                    store.buffers.discard(each.address)
            if store.went_on.attempt >= attempt:
                store.note_went_on(SnapshotId(0, 0))
            if older := [name for name in choice.slots if restored and name <= restored.name]:
                store.keep(choice.slots[max(older)])
        return restored

    @gc_paused()
    def load(
        self, source: SnapshotSource, *, refuses_nan: bool = False, selection: Selection | None = None
    ) -> str:
        """Restore the state on all ranks. Return what went wrong on any, or nothing."""
        reader, group, plans = source.reader(), self._group, list[LoadPlan]()

        def prepare() -> None:
            manifest, chosen = source.manifest, selection or self._selection
            with reshaped(self._inventory(), self._inventory, manifest, chosen, run=None) as inventory:
                plan = LoadPlan(manifest, reader, inventory, chosen, group.rank, group.size)
                if refuses_nan:  # Not before the plan, which calls a `state_dict` that may need all ranks.
                    source.check_for_nan()
                plan.check(source.location)
                if plan.left_to_others or plan.generator_states():  # A checkpoint's restore decides on those.
                    raise StateError("it cannot be divided among these ranks")
            plans.append(plan)

        if problem := self._together(group, "compare its state with a snapshot", prepare):
            return problem
        self.has_written = True
        if problem := self._together(
            group, "read a snapshot", lambda: source.fill(plans[0].targets.values())
        ):
            return problem
        plans[0].apply(set())
        return ""

    def _choose(
        self, store: SnapshotStore | None, offers: list[Offer], group: ControlGroup, *, is_to_commit: bool
    ) -> _Choice:
        @gc_paused()
        def decide(all_reports: list[_Report | None]) -> list[_Choice]:
            if len(reports := list(filter(None, all_reports))) < group.size:
                return [_Choice([], "a host takes no snapshots")] * group.size
            offered = [each for report in reports for each in report.offers]
            commits = self._repository.candidates("latest") if offered else []
            # A rank that has not looped yet may be validating after `advance`, which a resume would skip.
            went_on = (min if is_to_commit else max)(report.went_on for report in reports)
            chosen, why_not = choose(offered, went_on, commits[0] if commits else None, group.size)
            newest = self._repository.newest() if chosen and commits else None
            slots = {each.name: each.slot for each in chosen if each.slot is not None}
            return [
                _Choice(
                    [each.route(rank, group.size, report.node) for each in chosen],
                    why_not,
                    slots,
                    newest and (newest.commit, newest.time),
                )
                for rank, report in enumerate(reports)
            ]

        own = _Report(store.reader_node, offers, store.went_on) if store else None
        return group.gather_scatter(_CHOOSE, "find a snapshot", lambda: own, decide, self._timeout)

    def _open(
        self, store: SnapshotStore | None, choice: _Choice, group: ControlGroup
    ) -> Iterator[FoundSnapshot]:
        """Yield the snapshots of which every rank finds its parts, newest first."""
        sources: list[SnapshotSource] = []

        def open_one(route: Route) -> None:
            assert store
            sources.append(store.source(route))

        for route in choice.routes:
            if problem := self._together(group, "open a snapshot", functools.partial(open_one, route)):
                self.why_not = f"the snapshot was not usable: {problem}"
            else:
                yield FoundSnapshot(route.name, sources[-1], route.name not in choice.slots, choice.durable)

    def _together(self, group: ControlGroup, activity: str, work: Callable[[], object]) -> str:
        def report() -> str:
            try:
                work()
            except (Damage, StateError) as error:
                return " ".join(str(error).splitlines()[:2]).rstrip(".")
            return ""

        def first(problems: list[str]) -> str:
            return next(filter(None, problems), "")

        return group.gather_broadcast(_PROBLEM, activity, report, first, peer_timeout(self._timeout))


def _offers(store: SnapshotStore | None, is_of_this_run: Callable[[Label], bool]) -> list[Offer]:
    return [each for each in store.offers() if is_of_this_run(each.label)] if store else []
