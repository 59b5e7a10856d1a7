"""Saves the variables that a script's loops change and will read again, such as a total or a best loss."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from reknit.errors import ConfigError, StateError
from reknit.state.heap import held_by
from reknit.state.inventory import State
from reknit.worker.loops import contents
from reknit.worker.loops.derived import Derived
from reknit.worker.loops.descriptions import describe, is_simple, remake
from reknit.worker.loops.item_assignments import is_only_added_to
from reknit.worker.loops.leaves import Leaf, Path, Walk, generator_of, tf_variables_of
from reknit.worker.loops.members import (
    ABSENT,
    Step,
    is_iterator_of_a_loader,
    is_own,
    is_part_of_a_loader,
    member,
)
from reknit.worker.loops.randomness import count_as_global
from reknit.worker.loops.saved_values import Models, content_of
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.unsaved import check_iterator, check_lost, is_made_again

Record = dict[str, Any]
Records = dict[str, Record]
"""The variables and the parts of them that have changed, by scope and name."""

_OF_SCHEDULES = {"T_max", "T_0", "eta_min", "gamma", "step_size", "total_iters", "total_steps", "patience"}
_AS_ENTERED = {"same_as": None, "is_as_entered": True}


class Variables:
    def __init__(
        self, state: State, objects: dict[str, Any], is_put_back: Callable[[Any, bool], bool] | None = None
    ) -> None:
        """`is_put_back` says if an iterator needs no record. It hears if that is as entered."""
        self._enters_iterators = is_put_back is not None
        self._is_put_back = is_put_back or (lambda iterator, is_as_entered: False)
        self.may_be_set_again: set[str] = set()
        """What a resumed epoch may change before it is back at its place. It is recorded even as entered."""
        self._state = state
        self._objects = objects
        self._on_entry: dict[object, tuple[int, int | None]] = {}
        """The identity and the fingerprint that each leaf had before the loops."""
        self.before_run: dict[object, int] = {}
        self.entry: tuple[FrameType, int] | None = None
        """The frame that has entered the run, and the line that did."""
        self._from_before: dict[int, object] = {}
        """The datasets and samplers from before the run, which the state has no part in."""
        self.note: Callable[[str], object] = lambda text: None
        self._derived: set[str] = set()
        """The variables that the block has computed from the state."""
        self._analysed: set[object] = set()
        self._kept: set[object] = set()
        """The keys of the leaves that are saved only for that reason."""
        self._entered: set[str] = set()
        self._refilled: set[int] = set()
        self._instances: dict[int, object] = {}
        """The script's own objects from before the loops, kept so that no new one gets such an identity."""
        self._paths: dict[int, Path] = {}
        """Where each object from before the loops was found, since the loop may give it a second name."""
        self._loaders: set[object] = set()
        self._awaited: list[Record] = []
        """The optimizers and loaders that the loop had made, which it must have again by its next pass."""

    def enter_run(self, scopes: list[Scope]) -> None:
        """Note which variables the script has when it enters the run."""
        leaves = list(self._leaves(scopes))
        self.before_run = {leaf.key: leaf.fingerprint for leaf in leaves}
        self._from_before = {id(leaf.value): leaf.value for leaf in leaves if is_part_of_a_loader(leaf.value)}

    def share_entry(self, other: "Variables") -> None:
        """Take over what another has noted when the run was entered."""
        self.before_run, self._from_before = other.before_run, other._from_before
        self.entry, self.note = other.entry, other.note

    def forget_loop(self) -> None:
        self._entered, self._on_entry, self._paths = set(), {}, {}

    def enter_loop(self, scopes: list[Scope]) -> None:
        """Note what the script has before its loop. What stays so is not saved, and an edit takes effect."""
        new = {scope.name for scope in scopes} - self._entered
        self._entered |= new
        derived, site = None, tuple((each.f_code, each.f_lasti) for each in _frames_of(scopes))
        if self.entry and (new or site not in self._analysed):
            derived = Derived(_frames_of(scopes), self.entry, self.in_state())
            self._derived |= derived.variables
            self._analysed.add(site)
        for leaf in self._leaves(scopes) if new else ():
            # With `best = evaluate(model)`, a restart would compute another value from the restored state.
            is_history = type(leaf.value) is list and leaf.key in self.before_run
            is_trained = is_history or leaf.variable in leaf.scope.live.assigned
            if leaf.scope.name in new:
                is_from_block = self.before_run.get(leaf.key) != leaf.fingerprint
                is_derived = is_from_block and derived and derived.includes(leaf)
                if is_derived and not is_trained:
                    self._kept.add(leaf.key)
                may_depend_on_state = is_derived or (is_from_block and is_trained and leaf.kind == "data")
                fingerprint = None if may_depend_on_state else leaf.fingerprint
                self._on_entry.setdefault(leaf.key, (id(leaf.value), fingerprint))
                self._note_object(leaf)

    def open_pass(self, scopes: list[Scope]) -> set[tuple[object, int]]:
        """Return what is `unsavable`. Raise if the loop draws from a second loader, which is not saved."""
        leaves = list(self._leaves(scopes))
        self.may_be_set_again.update(_name_of(leaf) for leaf in leaves if self._has_changed_data(leaf))
        count_as_global({leaf.label: leaf.value for leaf in leaves} | dict(self._state))
        leaves = [leaf for leaf in leaves if not leaf.can_be_saved]
        for leaf in leaves:
            is_read = leaf.variable in leaf.scope.live.after_next_item
            if is_read and is_iterator_of_a_loader(leaf.value):
                raise ConfigError(
                    f"`{leaf.label}` iterates over a DataLoader beside `run.batches`, and would start anew "
                    "after a restart. Put a `reknit.torch.Batches` in the state, and call `next` on that. "
                    "If training does not depend on it, begin its name with an underscore."
                )
            if is_read and leaf.kind == "iterator":
                check_iterator(leaf, is_from_before=id(leaf.value) in self._older())
        self._check_awaited(scopes)
        return {(leaf.key, leaf.fingerprint) for leaf in leaves}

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
        held = set().union(*(held_by(_find(each["path"], by_name)) for each in iterators))

        def is_in_reach(record: Record) -> bool:
            scope, variable, _ = record["path"]
            values = _find(record["path"], by_name), _find((scope, variable, ()), by_name)
            is_held = any(
                id(each) in held for each in values if not isinstance(each, int | float | str | None)
            )
            return scope not in by_name or is_held or variable in by_name[scope].live.shared

        return {name: each for name, each in records.items() if not is_in_reach(each)}

    def unsavable(self, scopes: list[Scope]) -> set[tuple[object, int]]:
        """Return a set that gains a member when a variable is given an object that cannot be saved."""
        return {(leaf.key, leaf.fingerprint) for leaf in self._leaves(scopes) if not leaf.can_be_saved}

    def record(self, scopes: list[Scope], *, to_keep: bool = False, is_complete: bool = False) -> Records:
        """Return what has changed, or all. Records `to_keep` copy small values, and leave out the others."""
        records, models = {}, Models(self._objects)
        described: tuple[Any, ...] = (None,)
        for leaf in self._leaves(scopes):
            identity, fingerprint = self._on_entry.get(leaf.key, (None, None))
            place = leaf.scope.name, leaf.variable, *leaf.steps
            is_as_entered = fingerprint == leaf.fingerprint and leaf.kind != "iterator" and not is_complete
            if is_as_entered and leaf.kind == "data" and _name_of(leaf) in self.may_be_set_again:
                is_as_entered = False
            if is_as_entered or place[: len(described)] == described:
                continue
            if leaf.kind == "iterator" and self._is_put_back(leaf.value, identity == id(leaf.value)):
                continue
            is_read = leaf.variable in leaf.scope.live.after_next_item
            record = records[_name_of(leaf)] = {
                "path": leaf.path,
                "same_as": None if identity == id(leaf.value) else self._same_as(leaf, scopes),
                "kind": leaf.kind,
                "type": type(leaf.value).__qualname__,
                "is_as_entered": identity == id(leaf.value),
                "is_needed": is_read and not is_made_again(leaf),
                "is_vital": leaf.kind == "state_dict" or self._is_of_a_loader(leaf),
                "length": _length_of(leaf.value),
            }
            if leaf.can_be_saved:
                record |= content_of(leaf.content, models, to_keep)
            elif leaf.kind == "object" and not record["same_as"]:
                with suppress(StateError):
                    record |= content_of(describe(leaf.value, self._instances), models, to_keep)
                described = place if "content" in record else described
        return records

    def put(self, records: Records, scopes: list[Scope], *, is_resized: bool) -> Records:
        """Put records back. Return those that training needs, and that the script lacks."""
        by_name = {scope.name: scope for scope in scopes}
        models, lost = Models(self._objects), {}
        self._refilled.clear()
        if kept := self._overridden(records, by_name):
            self.note(
                "These keep the checkpoint's values, since the block makes them from the state: "
                f"{', '.join(kept)}. To edit one, set it before the `with` block."
            )
        for name, record in records.items():
            is_of_one_rank = is_resized and record["kind"] == "generator"  # Each rank keeps its own.
            if is_of_one_rank or record["path"][0] not in by_name:
                continue
            if not self._put(record, by_name, models, is_resized) and record["is_needed"]:
                live = _find(record["path"], by_name)
                # An object of the script's own class gets its attributes back one by one.
                is_refilled = is_own(type(live)) and type(live).__qualname__ == record["type"]
                is_stale = not (live is ABSENT or is_refilled or _is_a_history(record, by_name))
                lost[name.partition(":")[2]] = record | {"is_stale": is_stale}
        return lost

    def report(self, lost: Records) -> None:
        self._awaited = [each for each in lost.values() if each["is_vital"]]
        check_lost(lost)

    def _overridden(self, records: Records, by_name: dict[str, Scope]) -> list[str]:
        """Return the settings that the script may have edited, and that these records will replace."""
        found = []
        for name, record in records.items():
            if record["path"][0] not in by_name or "content" not in record or record["homes"]:
                continue
            key, live, _ = _resolve(by_name[record["path"][0]], *record["path"][1:])
            label, content = name.partition(":")[2], record["content"]
            if key in self._kept and type(live) in (float, dict) and repr(live) != repr(content):
                found.append(f"`{label}`")
            elif record["kind"] == "state_dict" and hasattr(live, "optimizer"):
                now = {each: vars(live).get(each) for each in _OF_SCHEDULES.intersection(content)}
                found += [f"`{label}.{each}`" for each, value in now.items() if value != content[each]]
        return found

    def _has_changed_data(self, leaf: Leaf) -> bool:
        return leaf.kind == "data" and self._on_entry.get(leaf.key, (None, None))[1] != leaf.fingerprint

    def _note_object(self, leaf: Leaf) -> None:
        if leaf.kind != "data" or type(leaf.value) in (list, dict, set) or contents.is_tensor(leaf.value):
            self._paths.setdefault(id(leaf.value), leaf.path)
        if leaf.kind == "object" and is_simple(type(leaf.value)):
            self._instances[id(leaf.value)] = leaf.value
        if is_part_of_a_loader(leaf.value):
            self._loaders |= {leaf.key, id(leaf.value)}

    def _is_of_a_loader(self, leaf: Leaf) -> bool:
        """Return whether it is a loader's part, or an object that one holds, such as a transform."""
        owner = leaf.key[0] if isinstance(leaf.key, tuple) and leaf.kind == "object" else None
        return leaf.key in self._loaders or owner in self._loaders

    def _same_as(self, leaf: Leaf, scopes: list[Scope]) -> Path | None:
        """Return where the script has had this very object since before the loops, if anywhere else."""
        path = self._paths.get(id(leaf.value), leaf.path)
        is_same = path != leaf.path and _find(path, {each.name: each for each in scopes}) is leaf.value
        return path if is_same else None

    def _check_awaited(self, scopes: list[Scope]) -> None:
        by_name, awaited, self._awaited = {scope.name: scope for scope in scopes}, self._awaited, []
        for record in awaited:
            scope_name, variable, _ = record["path"]
            bare = {key: each for key, each in record.items() if key != "content"}
            if scope_name in by_name and not self._put(bare, by_name, Models({}), False):
                raise StateError(
                    f"An earlier epoch gave `{variable}` a new {record['type']}, which a resumed run does "
                    "not make again. End the loop on `run.epochs` at that epoch, make it there, and go on "
                    "in a second loop. The checkpoint will then resume."
                )

    def _older(self) -> set[int]:
        """Return the identities of the objects that were made before the loops."""
        return {identity for identity, _ in self._on_entry.values()}

    def _leaves(self, scopes: list[Scope]) -> Iterator[Leaf]:
        walk = Walk(self._state, enters_iterators=self._enters_iterators, is_derived=self._is_derived)
        return walk.leaves(scopes)

    def _is_derived(self, variable: str, part: object) -> bool:
        return variable in self._derived and id(part) not in self._from_before

    def _put(self, record: Record, by_name: dict[str, Scope], models: Models, is_resized: bool) -> bool:
        scope = by_name[record["path"][0]]
        key, live, assign = _resolve(scope, *record["path"][1:])
        if key is None:
            return False
        if record["same_as"] and (same := _find(record["same_as"], by_name)) is not ABSENT:
            assign(same)
            if "content" in record:
                return self._put(record | _AS_ENTERED, by_name, models, is_resized)
            return bool(record["kind"] != "iterator")
        is_of_state = any(live is each for each in self._objects.values())
        is_as_entered = is_of_state or self._on_entry.get(key, (None,))[0] == id(live)
        kind, is_of_type = record["kind"], type(live).__qualname__ == record["type"]
        if "content" not in record:  # The top of the epoch may have made it again.
            is_whole = is_of_type and (is_resized or _length_of(live) == record["length"])
            return is_whole and not is_as_entered and kind != "iterator"
        content = models.attach(record["content"], record["homes"], is_resized)
        if kind == "object":
            try:
                made = remake(content, live, self._older())
            except (
                StateError,
                AttributeError,
                LookupError,
                TypeError,
            ):  # The script's class has been edited.
                return False
            if not ((record["is_as_entered"] or not is_as_entered) and contents.refill(live, made)):
                assign(made)
            return True
        if kind == "data":
            if not (
                (record["is_as_entered"] or self._may_overwrite(live)) and contents.refill(live, content)
            ):
                assign(content)
            return True
        if kind == "tensorflow":
            variables = tf_variables_of(live, self.in_state())
            return bool(variables and variables.load(content, self._state))
        if kind == "module" and not is_of_type and (model := models.of_type(record["type"])):
            assign(live := copy.deepcopy(model))
        elif not is_of_type:
            return False
        if kind == "module":
            tensors = dict(live.named_parameters()) | dict(live.named_buffers())
            return all([contents.refill(tensors.get(name), each) for name, each in content.items()])  # noqa: C419
        generator = generator_of(live)
        try:
            (generator[1] if generator else live.load_state_dict)(content)
        except ValueError:  # This is the optimizer of an earlier stage, which has other parameters.
            return False
        return True

    def _may_overwrite(self, live: Any) -> bool:
        """Return whether the loop has made this object, so that nothing else depends on its contents."""
        if id(live) in self._older() or id(live) in self._refilled:
            return False
        if not contents.is_tensor(live):
            return True
        self._refilled.add(id(live))  # Two variables may share it only until one of them is assigned.
        return contents.owns_its_memory(live)


def _is_a_history(record: Record, scopes: dict[str, Scope]) -> bool:
    scope, variable = scopes[record["path"][0]], record["path"][1]
    is_private = record["is_as_entered"] and variable not in scope.live.shared
    return bool(is_private and is_only_added_to(scope.frame.f_code, variable))


def _frames_of(scopes: list[Scope]) -> list[FrameType]:
    return list(dict.fromkeys(each.frame for each in scopes))


def _stable_fingerprint(leaf: Leaf) -> int:
    """A leaf's own has its tensors' identities, and a generator or a `state_dict` may make new ones."""
    if leaf.kind == "generator" and contents.is_tensor(leaf.content):
        return hash(leaf.content.numpy().tobytes())
    return 0 if leaf.kind == "state_dict" else leaf.fingerprint


def _name_of(leaf: Leaf) -> str:
    return f"{leaf.scope.name}:{leaf.label}"


def _resolve(
    scope: Scope, variable: str, steps: tuple[Step, ...]
) -> tuple[object, Any, Callable[[Any], object]]:
    """Return a leaf's key, its value, and a function that assigns it. The key is None if it has no owner."""
    key: object = scope.name, variable
    live = scope.read().get(variable, ABSENT)
    assign: Callable[[Any], object] = functools.partial(scope.assign, variable)
    for step in steps:
        if live is ABSENT or live is None:
            return None, ABSENT, assign
        key, (live, assign) = (id(live), step), member(live, *step)
    return key, live, assign


def _find(path: Path, scopes: dict[str, Scope]) -> Any:
    return _resolve(scopes[path[0]], *path[1:])[1] if path[0] in scopes else ABSENT


def _length_of(value: Any) -> int | None:
    return len(value) if type(value) in contents.CONTAINERS and not isinstance(value, dict) else None
