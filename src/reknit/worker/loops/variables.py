"""Saves the variables that a script's loops change and will read again, such as a total or a best loss."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from reknit.errors import ConfigError, StateError
from reknit.state.heap import held_by
from reknit.state.inventory import State
from reknit.state.outlines import is_table
from reknit.worker.loops import contents
from reknit.worker.loops.derived import Derived
from reknit.worker.loops.derived_data import is_content, new_values_in, save_data
from reknit.worker.loops.hooks import Hooks
from reknit.worker.loops.leaves import Leaf, Path, Walk, label_of, parts_of
from reknit.worker.loops.members import (
    is_iterator_of_a_loader,
    is_part_of_a_loader,
    is_removed,
    is_tracked,
    plain_copy,
)
from reknit.worker.loops.older import Older
from reknit.worker.loops.operands import variable_in
from reknit.worker.loops.own_iterators import names_used_by
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.process_objects import is_of_a_process
from reknit.worker.loops.randomness import count_as_global
from reknit.worker.loops.references import VariableDescriber
from reknit.worker.loops.saved_values import Models, content_of
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.shared_data import shared_places, tensors_in
from reknit.worker.loops.torch_recipes import recipe_of
from reknit.worker.loops.unsaved import check_iterator, has_a_place, is_made_again
from reknit.worker.loops.variable_records import REMOVAL, SHARING, Record, Records, find, length_of
from reknit.worker.loops.variable_restorer import VariableRestorer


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
        self._on_entry: dict[object, tuple[int, int | None]] = {}
        """The identity and the fingerprint that each leaf had before the loops."""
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
        self._older = Older(objects)
        self._too_far: set[object] = set()
        self._tensors: dict[object, dict[Any, weakref.ref[Any]]] = {}
        """Those that each container had before the loops."""
        self._paths: dict[int, Path] = {}
        """Where each object from before the loops was found, since the loop may give it a second name."""
        self._loaders: set[object] = set()
        self.restorer = VariableRestorer(state, objects, self._on_entry, self._kept, self._older)

    def enter_run(self, scopes: list[Scope]) -> None:
        """Note which variables the script has when it enters the run."""
        leaves = list(self._leaves(scopes, is_first=True))
        self.before_run = {leaf.key: leaf.fingerprint for leaf in leaves}
        self.loader_parts = {_name_of(each): each.value for each in leaves if is_part_of_a_loader(each.value)}
        self._from_before = set(map(id, self.loader_parts.values()))

    def share_entry(self, other: "Variables") -> None:
        """Take over what another has noted when the run was entered."""
        self.before_run, self._from_before = other.before_run, other._from_before
        self.entry, self.restorer.note = other.entry, other.restorer.note
        self._too_far |= other._too_far

    def forget_loop(self) -> None:
        self._entered, self._paths = set(), {}
        self._on_entry.clear()
        self._tensors.clear()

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
                fingerprint = None if may_depend_on_state else leaf.fingerprint
                self._on_entry.setdefault(leaf.key, (id(leaf.value), fingerprint))
                self._note_object(leaf)

    def open_pass(self, scopes: list[Scope]) -> set[tuple[object, int]]:
        """Return what is `unsavable`. Raise if the loop draws from a second loader, which is not saved."""
        leaves = list(self._walk().leaves(scopes))
        self.may_be_set_again.update(_name_of(leaf) for leaf in leaves if self._may_be_set_back(leaf))
        leaves = [each for each in leaves if each.kind != "alias"]
        count_as_global({leaf.label: leaf.value for leaf in leaves} | dict(self._state))
        leaves = [leaf for leaf in leaves if not leaf.can_be_saved]
        for leaf in leaves:
            is_read = leaf.variable in leaf.scope.live.after_next_item
            if is_read and is_iterator_of_a_loader(leaf.value) and not leaf.is_in_code:
                raise ConfigError(
                    f"`{leaf.label}` iterates over a DataLoader beside `run.batches`, and would start anew "
                    "after a restart. Loop over `run.batches` of that loader, or call `next` on a "
                    "`reknit.torch.Batches` in the state. If training does not depend on it, begin its name "
                    "with an underscore."
                )
            if is_read and leaf.kind == "iterator":
                is_from_before = id(leaf.value) in self.restorer.older()
                if not self._is_put_back(leaf.value, is_from_before):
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
        return {_name_of(leaf): leaf.value for leaf in self._leaves(scopes)}

    def iterators(self, scopes: list[Scope]) -> list[Leaf]:
        """Return those that the loop reads again, and that are not put back."""
        found = (each for each in self._leaves(scopes) if each.kind == "iterator" and not is_made_again(each))
        read = (each for each in found if each.variable in each.scope.live.after_next_item)
        return [each for each in read if not self._is_put_back(each.value, True)]

    def fingerprints(self, scopes: list[Scope]) -> dict[str, int]:
        """Return numbers that stay the same while nothing changes."""
        return {_name_of(leaf): _stable_fingerprint(leaf) for leaf in self._leaves(scopes)}

    def out_of_reach(self, records: Records, iterators: list[Record], scopes: list[Scope]) -> Records:
        """Return the records of what these iterators can neither read nor change."""
        by_name = {scope.name: scope for scope in scopes}
        found = [find(each["path"], by_name) for each in iterators]
        held = set().union(*map(held_by, found))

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
        records, models, walk = {}, Models(self._objects), self._walk()
        describer, keys = VariableDescriber(self._older, walk.in_state), set()
        data: list[Leaf] = []
        saved: list[Leaf] = []
        replacing: list[tuple[Record, int]] = []
        of_torch: list[tuple[Any, Record]] = []
        for leaf in walk.leaves(scopes):
            keys.add(leaf.key)
            is_described = id(leaf.owner) in describer.described and id(leaf.value) not in describer.left_out
            is_recorded = not is_described and self._needs_a_record(leaf, is_complete=is_complete)
            if leaf.kind == "data":
                data.append(leaf)
                saved += [leaf] if is_recorded or is_described else ()
            if not is_recorded:
                continue
            record = self._record_of(leaf, scopes, walk)
            is_referred_to = record["same_as"] or record["older"]
            if leaf.kind == "alias" and not is_referred_to:
                continue
            records[_name_of(leaf)] = record
            if leaf.can_be_saved and leaf.kind != "alias":
                record |= content_of(leaf.content, models, to_keep)
                if first := self._tensors.get(leaf.key):
                    now = tensors_in(leaf.value)
                    record["in_place"] = [at for at, each in now if at in first and first[at]() is each]
            elif leaf.kind == "object" and (_has_own_items(leaf.value) or not is_referred_to):
                with suppress(StateError):
                    is_of_this_process = is_of_a_process(leaf.value)
                    record |= {} if is_of_this_process else describer.content_of(leaf.value, models, to_keep)
            if leaf.kind in ("module", "generator") and not record["is_as_entered"]:
                replacing.append((record, self._on_entry.get(leaf.key, (0,))[0]))
            if leaf.kind in ("state_dict", "module", "object") and not is_referred_to:
                of_torch.append((leaf.value, record))
        self._add_recipes(of_torch, models)
        for record, identity in replacing:  # An optimizer that is not made again may hold the older one.
            record["replaces"] = not self._older.name_of(walk.owners.get(identity, (None, None))[1])
        for path, home in shared_places(data, saved):
            records[f"{path[0]}:{label_of(path)} shared"] = SHARING | {"path": path, "same_as": home}
        return records | self._removals(keys, walk)

    def _needs_a_record(self, leaf: Leaf, *, is_complete: bool) -> bool:
        is_same = self._is_as_entered(leaf)
        if leaf.kind == "iterator":
            return not self._is_put_back(leaf.value, is_same)
        if is_complete or self._has_changed(leaf):
            return True
        name = _name_of(leaf)
        is_forced = name in self.may_be_set_again or name in self.changed_in_stages
        return is_forced and leaf.kind in ("data", "alias", "object")

    def _has_changed(self, leaf: Leaf) -> bool:
        if leaf.kind == "alias":
            return not self._is_as_entered(leaf)
        is_replaced = _has_an_identity(leaf) and leaf.kind == "object" and not self._is_as_entered(leaf)
        return is_replaced or self._on_entry.get(leaf.key, (None, None))[1] != leaf.fingerprint

    def _is_as_entered(self, leaf: Leaf) -> bool:
        """A new object may get the identity of one that the loop has dropped."""
        is_same = self._on_entry.get(leaf.key, (None,))[0] == id(leaf.value)
        return is_same and (not _has_an_identity(leaf) or bool(self._older.name_of(leaf.value)))

    def _record_of(self, leaf: Leaf, scopes: list[Scope], walk: Walk) -> Record:
        value, is_same = leaf.value, self._is_as_entered(leaf)
        is_read = not leaf.variable or leaf.variable in leaf.scope.live.after_next_item
        older = None
        if (_has_an_identity(leaf) and not is_same) or leaf.kind in ("alias", "object"):
            older = self._older.name_of(value, is_in_state=id(value) in walk.in_state)
        same_as = None if is_same or older else self._same_as(leaf, scopes)
        if leaf.kind == "alias" and not (older or same_as):
            first = walk.seen.get(id(value), (leaf.path,))[0]
            same_as = None if first == leaf.path else first
        return {
            "path": leaf.path,
            "same_as": same_as,
            "older": older,
            "kind": leaf.kind,
            "type": value.type_name if type(value) is Placeholder else type(value).__qualname__,
            "is_as_entered": is_same,
            "is_needed": is_read and leaf.kind != "alias" and not is_made_again(leaf),
            "is_vital": leaf.kind == "state_dict" or self._is_of_a_loader(leaf),
            "has_a_place": has_a_place(value),
            "length": length_of(value),
        }

    def _removals(self, keys: set[object], walk: Walk) -> Records:
        """Return the records of the attributes, keys, layers and hooks that the loop has deleted."""
        records = {}
        gone: set[Any] = self._on_entry.keys() - keys
        for identity, step in gone:
            if (found := walk.owners.get(identity)) and is_removed(found[1], *step):
                scope, variable, steps = found[0]
                path = scope, variable, (*steps, step)
                records[f"{scope}:{label_of(path)}"] = REMOVAL | {"path": path}
        return dict(sorted(records.items()))

    def _add_recipes(self, recorded: list[tuple[Any, Record]], models: Models) -> None:
        paths = {id(value): record["path"] for value, record in reversed(recorded)}
        places = {id(each): name for name, each in self._objects.items()} | paths
        for value, record in recorded:
            if not record["is_as_entered"] and (
                recipe := recipe_of(value, models, lambda each: places.get(id(each)))
            ):
                first = paths[id(value)]
                record |= {"recipe": recipe} if first == record["path"] else {"same_as": first}

    def _may_be_set_back(self, leaf: Leaf) -> bool:
        return leaf.kind in ("data", "alias", "object") and self._has_changed(leaf)

    def _note_object(self, leaf: Leaf) -> None:
        if _has_an_identity(leaf):
            self._older.note(leaf.value, leaf.path)
        elif type(leaf.value) in (list, dict, set, deque) or contents.is_tensor(leaf.value):
            self._paths.setdefault(id(leaf.value), leaf.path)
        if leaf.kind == "data" and (
            tensors := {at: weakref.ref(each) for at, each in tensors_in(leaf.value)}
        ):
            self._tensors.setdefault(leaf.key, tensors)
        if is_part_of_a_loader(leaf.value):
            self._loaders |= {leaf.key, id(leaf.value)}

    def _is_of_a_loader(self, leaf: Leaf) -> bool:
        """Return whether it is a loader's part, or an object that one holds, such as a transform."""
        owner = leaf.key[0] if isinstance(leaf.key, tuple) and leaf.kind == "object" else None
        return leaf.key in self._loaders or owner in self._loaders

    def _same_as(self, leaf: Leaf, scopes: list[Scope]) -> Path | None:
        """Return where the script has had this very object since before the loops, if anywhere else."""
        path = self._paths.get(id(leaf.value), leaf.path)
        is_same = path != leaf.path and find(path, {each.name: each for each in scopes}) is leaf.value
        return path if is_same else None

    def _leaves(self, scopes: list[Scope], *, is_first: bool = False) -> Iterator[Leaf]:
        return (each for each in self._walk().leaves(scopes, is_first=is_first) if each.kind != "alias")

    def _walk(self) -> Walk:
        return Walk(
            self._state,
            enters_iterators=self._enters_iterators,
            is_derived=self._is_derived,
            objects=self._objects.values(),
            too_far=self._too_far,
        )

    def _is_derived(self, variable: str, part: object) -> bool:
        return variable in self._derived and id(part) not in self._from_before


def _has_an_identity(leaf: Leaf) -> bool:
    """Return whether a restore must find this very object again. Data and containers are filled instead."""
    value = leaf.value
    is_filled = type(value) in contents.CONTAINERS or type(value) is Hooks or is_tracked(value)
    is_data = (
        leaf.kind == "data" or contents.is_tensor(value) or is_table(value) or type(value) is Placeholder
    )
    return not (is_filled or is_data)


def _has_own_items(value: Any) -> bool:
    return plain_copy(value) is not value


def _frames_of(scopes: list[Scope]) -> list[FrameType]:
    return list(dict.fromkeys(each.frame for each in scopes))


def _site_of(scopes: list[Scope]) -> object:
    return tuple((each.f_code, each.f_lasti) for each in _frames_of(scopes))


def _stable_fingerprint(leaf: Leaf) -> int:
    """A leaf's own has its tensors' identities, and a generator or a `state_dict` may make new ones."""
    if leaf.kind == "generator" and contents.is_tensor(leaf.content):
        return hash(leaf.content.numpy().tobytes())
    return 0 if leaf.kind == "state_dict" else leaf.fingerprint


def _name_of(leaf: Leaf) -> str:
    return f"{leaf.scope.name}:{leaf.label}"
