"""Saves the variables that a script's loops change and will read again, such as a total or a best loss."""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from reknit.errors import ConfigError
from reknit.state.heap import objects_held_by
from reknit.state.inventory import State
from reknit.worker.loops import contents
from reknit.worker.loops.baseline import Baseline
from reknit.worker.loops.derived import Derived
from reknit.worker.loops.derived_data import is_content, new_values_in, save_data
from reknit.worker.loops.leaves import Leaf
from reknit.worker.loops.objects import is_iterator_of_a_loader, is_part_of_a_loader
from reknit.worker.loops.operands import variable_in
from reknit.worker.loops.own_iterators import names_used_by
from reknit.worker.loops.randomness import count_as_global
from reknit.worker.loops.recording import Recording
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.unsaved import check_iterator, is_made_again
from reknit.worker.loops.variable_records import Record, Records, find
from reknit.worker.loops.variable_restorer import VariableRestorer
from reknit.worker.loops.walk import Walk, parts_of


class Variables:
    def __init__(
        self, state: State, objects: dict[str, Any], is_put_back: Callable[[Any, bool], bool] | None = None
    ) -> None:
        """`is_put_back` says if an iterator needs no record. It hears if that is as entered."""
        self._enters_iterators = is_put_back is not None
        self._is_put_back = is_put_back or (lambda iterator, is_as_entered: False)
        self.may_be_set_again: set[str] = set()
        """What a resumed epoch may change before it is back at its place. It is recorded even as entered."""
        self.changed_in_stages: set[str] = set()
        """What a resumed script gets back as an earlier loop has left it. The same holds for that."""
        self._state = state
        self._objects = objects
        self.before_run: dict[object, int] = {}
        self.entry: tuple[FrameType, int] | None = None
        """The frame that has entered the run, and the line that did."""
        self.loader_parts: dict[str, Any] = {}
        """The datasets and samplers from before the run, which the state has no part in."""
        self._from_before: set[int] = set()
        self._derived: set[str] = set()
        """The variables that the block has computed from the state."""
        self._derived_at: dict[object, tuple[set[str], bool]] = {}
        """The same for each place where a pass begins, which includes the top of the epoch."""
        self._analysed: set[object] = set()
        self._kept: set[object] = set()
        """The keys of the leaves that are saved only for that reason."""
        self._entered: set[str] = set()
        self._too_far: set[object] = set()
        self._baseline = Baseline(objects)
        self.restorer = VariableRestorer(state, objects, self._baseline, self._kept)

    def enter_run(self, scopes: list[Scope]) -> None:
        """Note which variables the script has when it enters the run."""
        leaves = list(self._leaves(scopes, is_first=True))
        self.before_run = {leaf.key: leaf.fingerprint for leaf in leaves}
        self.loader_parts = {each.name: each.value for each in leaves if is_part_of_a_loader(each.value)}
        self._from_before = set(map(id, self.loader_parts.values()))

    def share_entry(self, other: "Variables") -> None:
        """Take over what another has noted when the run was entered."""
        self.before_run, self._from_before = other.before_run, other._from_before
        self.entry, self.restorer.note = other.entry, other.restorer.note
        self._too_far |= other._too_far

    def forget_loop(self) -> None:
        self._entered = set()
        self._baseline.forget()

    def enter_loop(self, scopes: list[Scope]) -> None:
        """Note what the script has before its loop. What stays so is not saved, and an edit takes effect."""
        new = {scope.name for scope in scopes} - self._entered
        self._entered |= new
        derived, site = None, _site_of(scopes)
        if self.entry and (new or site not in self._analysed):
            derived = Derived(_frames_of(scopes), self.entry, list(parts_of(self._state)))
            self._derived |= derived.variables
            self._analysed.add(site)
        for leaf in self._walk().leaves(scopes, is_first=True) if new else ():
            # With `best = evaluate(model)`, a restart would compute another value from the restored state.
            is_history = type(leaf.value) is list and leaf.key in self.before_run
            is_trained = is_history or leaf.variable in leaf.scope.live.assigned
            if leaf.scope.name in new:
                is_from_block = leaf.kind != "alias" and self.before_run.get(leaf.key) != leaf.fingerprint
                is_derived = is_from_block and derived and derived.includes(leaf)
                if is_derived and not is_trained:
                    self._kept.add(leaf.key)
                may_depend_on_state = is_derived or (is_from_block and is_trained and leaf.kind == "data")
                self._baseline.note(leaf, None if may_depend_on_state else leaf.fingerprint)

    def open_pass(self, scopes: list[Scope]) -> set[tuple[object, int]]:
        """Return what is `unsavable`. Raise if the loop draws from a second loader, which is not saved."""
        leaves = list(self._walk().leaves(scopes))
        self.may_be_set_again.update(leaf.name for leaf in leaves if self._may_be_set_back(leaf))
        leaves = [each for each in leaves if each.kind != "alias"]
        count_as_global({leaf.label: leaf.value for leaf in leaves} | dict(self._state))
        leaves = [leaf for leaf in leaves if not leaf.can_be_saved]
        for leaf in leaves:
            is_read = leaf.variable in leaf.scope.live.after_next_item
            is_from_before = bool(self._baseline.older.name_of(leaf.value))
            if is_read and is_iterator_of_a_loader(leaf.value) and not leaf.is_in_code:
                if not is_from_before and self._is_put_back(leaf.value, False):
                    continue
                raise ConfigError(
                    f"`{leaf.label}` iterates over a DataLoader beside `run.batches`, and would start anew "
                    "after a restart. Loop over `run.batches` of that loader, or call `next` on a "
                    "`reknit.torch.Batches` in the state. To keep workers between epochs, use a plain "
                    "DataLoader with persistent_workers=True. If training does not depend on it, begin its "
                    "name with an underscore."
                )
            if is_read and leaf.kind == "iterator" and not self._is_put_back(leaf.value, is_from_before):
                check_iterator(leaf, is_from_before=is_from_before)
        self.restorer.check_awaited(scopes)
        return {(leaf.key, leaf.fingerprint) for leaf in leaves}

    def derived_data_of(self, loader: Any, scopes: list[Scope], call: tuple[Any, int]) -> list[Any]:
        """Return the data of a loader that the loop has made from the state, or none."""
        older = self._from_before | self.restorer.older()
        values = list(new_values_in(loader, older))
        if not (self.entry and any(is_content(each) for _, each in values)):
            return []
        frames = _frames_of(scopes)
        if (site := (_site_of(scopes), call)) not in self._derived_at:
            found = Derived(frames, self.entry, list(parts_of(self._state)))
            self._derived_at[site] = found.variables, found.is_loader_derived(*call)
        names, is_derived = self._derived_at[site]
        derived = {id(variable_in(frames, name)) for name in names}
        parts = (one for _, each in values for one in [each, *(each if type(each) is tuple else ())])
        return save_data(values, older) if is_derived or derived.intersection(map(id, parts)) else []

    def in_state(self) -> set[int]:
        """Return the identities of the state's objects."""
        return Walk(self._state).in_state

    def values(self, scopes: list[Scope]) -> dict[str, Any]:
        return {leaf.name: leaf.value for leaf in self._leaves(scopes)}

    def iterators(self, scopes: list[Scope]) -> list[Leaf]:
        """Return those that the loop reads again, and that are not put back."""
        found = (each for each in self._leaves(scopes) if each.kind == "iterator" and not is_made_again(each))
        read = (each for each in found if each.variable in each.scope.live.after_next_item)
        return [each for each in read if not self._is_put_back(each.value, True)]

    def fingerprints(self, scopes: list[Scope]) -> dict[str, int]:
        """Return numbers that stay the same while nothing changes."""
        return {leaf.name: _stable_fingerprint(leaf) for leaf in self._leaves(scopes)}

    def out_of_reach(self, records: Records, iterators: list[Record], scopes: list[Scope]) -> Records:
        """Return the records of what these iterators can neither read nor change."""
        by_name = {scope.name: scope for scope in scopes}
        found = [find(each["path"], by_name) for each in iterators]
        held = {id(one) for each in found for one in objects_held_by(each)}

        named = set().union(*(names_used_by(each, scopes[-1].frame) for each in found))

        def is_in_reach(record: Record) -> bool:
            scope, variable, _ = record["path"]
            values = find(record["path"], by_name), find((scope, variable, ()), by_name)
            is_held = any(
                id(each) in held for each in values if not isinstance(each, int | float | str | None)
            )
            return scope not in by_name or is_held or variable in by_name[scope].live.shared & named

        return {name: each for name, each in records.items() if not is_in_reach(each)}

    def unsavable(self, scopes: list[Scope]) -> set[tuple[object, int]]:
        """Return a set that gains a member when a variable is given an object that cannot be saved."""
        return {(leaf.key, leaf.fingerprint) for leaf in self._leaves(scopes) if not leaf.can_be_saved}

    def record(self, scopes: list[Scope], *, to_keep: bool = False, is_complete: bool = False) -> Records:
        """Return what has changed, or all. Records `to_keep` copy small values, and leave out the others."""
        recording = Recording(self._baseline, self._objects, self._walk(), scopes, to_keep=to_keep)
        return recording.records(lambda leaf: self._needs_a_record(leaf, is_complete=is_complete))

    def _needs_a_record(self, leaf: Leaf, *, is_complete: bool) -> bool:
        if leaf.kind == "iterator":
            return not self._is_put_back(leaf.value, self._baseline.is_as_entered(leaf))
        if is_complete or self._baseline.has_changed(leaf):
            return True
        name = leaf.name
        is_forced = name in self.may_be_set_again or name in self.changed_in_stages
        return is_forced and leaf.kind in ("data", "alias", "object")

    def _may_be_set_back(self, leaf: Leaf) -> bool:
        return leaf.kind in ("data", "alias", "object") and self._baseline.has_changed(leaf)

    def _leaves(self, scopes: list[Scope], *, is_first: bool = False) -> Iterator[Leaf]:
        return (each for each in self._walk().leaves(scopes, is_first=is_first) if each.kind != "alias")

    def _walk(self) -> Walk:
        return Walk(
            self._state,
            enters_iterators=self._enters_iterators,
            is_derived=self._is_derived,
            is_older=self._baseline.older.name_of,
            objects=self._objects.values(),
            too_far=self._too_far,
        )

    def _is_derived(self, variable: str, part: object) -> bool:
        return variable in self._derived and id(part) not in self._from_before


def _frames_of(scopes: list[Scope]) -> list[FrameType]:
    return list(dict.fromkeys(each.frame for each in scopes))


def _site_of(scopes: list[Scope]) -> object:
    return tuple((each.f_code, each.f_lasti) for each in _frames_of(scopes))


def _stable_fingerprint(leaf: Leaf) -> int:
    """A leaf's own has its tensors' identities, and a generator or a `state_dict` may make new ones."""
    if leaf.kind == "generator" and contents.is_tensor(leaf.content):
        return hash(leaf.content.numpy().tobytes())
    return 0 if leaf.kind == "state_dict" else leaf.fingerprint
