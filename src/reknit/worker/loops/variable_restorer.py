"""Puts the records of a script's variables back, in place wherever something else may hold the value."""

import copy
import functools
from collections.abc import Callable, Container
from typing import Any

from reknit.errors import StateError
from reknit.state.inventory import State
from reknit.state.state_dicts import load_state_dict
from reknit.worker.loops import contents, torch_recipes
from reknit.worker.loops.access import remove
from reknit.worker.loops.baseline import Baseline
from reknit.worker.loops.guards import guard
from reknit.worker.loops.inspector import generator_of, tf_variables_of
from reknit.worker.loops.item_assignments import is_only_added_to
from reknit.worker.loops.leaves import label_of
from reknit.worker.loops.objects import ABSENT, is_own
from reknit.worker.loops.parameter_keys import with_own_keys
from reknit.worker.loops.references import VariableRemaker
from reknit.worker.loops.saved_values import Models
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.shared_data import are_copies, with_live_tensors
from reknit.worker.loops.unsaved import refuse_stale, warn_of_lost
from reknit.worker.loops.variable_records import Record, Records, find, length_of, resolve
from reknit.worker.loops.walk import Walk, parts_of

_OF_SCHEDULES = {"T_max", "T_0", "eta_min", "gamma", "step_size", "total_iters", "total_steps", "patience"}
_AS_ENTERED = {"same_as": None, "older": None, "is_as_entered": True}


class VariableRestorer:
    def __init__(
        self,
        state: State,
        objects: dict[str, Any],
        baseline: Baseline,
        kept: Container[object],
    ) -> None:
        """The leaves that are `kept` come from the state."""
        self.note: Callable[[str], object] = lambda text: None
        self._state = state
        self._objects, self._on_entry, self._kept = objects, baseline.leaves, kept
        self._older = baseline.older
        self._scopes: dict[str, Scope] = {}
        self._refilled: set[int] = set()
        self._awaited: list[Record] = []
        """The optimizers and loaders that the loop had made, which it must have again by its next pass."""

    def put(self, records: Records, scopes: list[Scope], *, is_resized: bool) -> Records:
        """Put records back. Return those that training needs, and that the script lacks."""
        by_name = {scope.name: scope for scope in scopes}
        models, lost, self._scopes = Models(self._objects), {}, by_name
        self._refilled.clear()
        _moved = self._older.alive()  # One may have no other reference while it is on its way to a new place.
        if kept := self._overridden(records, by_name):
            self.note(
                "These keep the checkpoint's values, since the block makes them from the state: "
                f"{', '.join(kept)}. To edit one, set it before the `with` block."
            )
        # A scheduler that has to be made needs its optimizer.
        for name, record in sorted(records.items(), key=lambda each: _needs_others(each[1])):
            is_of_one_rank = is_resized and record["kind"] == "generator"  # Each rank keeps its own.
            if is_of_one_rank or record["path"][0] not in by_name:
                continue
            if not self._put(record, by_name, models, is_resized) and record["is_needed"]:
                live = find(record["path"], by_name)
                # An object of the script's own class gets its attributes back one by one.
                is_refilled = is_own(type(live)) and type(live).__qualname__ == record["type"]
                is_stale = not (live is ABSENT or is_refilled or _is_a_history(record, by_name))
                lost[name.partition(":")[2]] = record | {"is_stale": is_stale, "is_refilled": is_refilled}
        return lost

    def report(self, lost: Records) -> None:
        """Refuse the run now or at the first use of what the latest `put` has lost."""
        by_name, self._scopes, unguarded = self._scopes, {}, []
        self._awaited = [each for each in lost.values() if each["is_vital"]]
        for name, record in lost.items():
            if record["is_vital"] or any(name.startswith((f"{each}.", f"{each}[")) for each in lost):
                continue
            if name.isidentifier() and record["is_stale"]:
                refuse_stale(name, record["type"])
            if not (record["is_refilled"] and record["kind"] == "object") and not guard(
                name, record, by_name
            ):
                unguarded.append(name)
        if unguarded:
            warn_of_lost(unguarded)

    def _overridden(self, records: Records, by_name: dict[str, Scope]) -> list[str]:
        """Return the settings that the script may have edited, and that these records will replace."""
        found = []
        for name, record in records.items():
            if record["path"][0] not in by_name or "content" not in record or record["homes"]:
                continue
            key, live, _ = resolve(by_name[record["path"][0]], *record["path"][1:])
            label, content = name.partition(":")[2], record["content"]
            if key in self._kept and type(live) in (bool, int, float, dict) and repr(live) != repr(content):
                found.append(f"`{label}`")
            elif record["kind"] == "state_dict" and hasattr(live, "optimizer"):
                now = {each: vars(live).get(each) for each in _OF_SCHEDULES.intersection(content)}
                found += [f"`{label}.{each}`" for each, value in now.items() if value != content[each]]
        return found

    def check_awaited(self, scopes: list[Scope], *, only_stale: bool = False, may_skip: bool = False) -> None:
        """With `only_stale`, raise only if a variable has an older object. A script that `may_skip`
        makes its loaders itself.
        """
        by_name, awaited, self._awaited = {scope.name: scope for scope in scopes}, self._awaited, []
        for record in awaited:
            if only_stale and not (record["is_stale"] and (record["kind"] == "state_dict" or not may_skip)):
                continue
            scope_name, variable, _ = record["path"]
            bare = {key: each for key, each in record.items() if key != "content"}
            if scope_name in by_name and not self._put(bare, by_name, Models({}), False):
                raise StateError(
                    f"The loop had given `{variable}` a new {record['type']}, which a resumed run does not "
                    "make again. End the loop at that epoch or step, make it there, and go on in a second "
                    "loop. The checkpoint will then resume."
                )

    def older(self) -> set[int]:
        """Return the identities of the objects that were made before the loops."""
        return {identity for identity, _ in self._on_entry.values()}

    def _put(self, record: Record, by_name: dict[str, Scope], models: Models, is_resized: bool) -> bool:
        scope = by_name[record["path"][0]]
        key, live, assign = resolve(scope, *record["path"][1:])
        if key is None:
            return False
        if record["kind"] == "sharing":
            if live is not (home := find(record["same_as"], by_name)) and are_copies(live, home):
                assign(home)
            return True
        if record["kind"] == "removal":
            name, variable, steps = record["path"]
            remove(find((name, variable, steps[:-1]), by_name), *steps[-1])
            return True
        same = self._older.find(record["older"]) if record.get("older") else ABSENT
        same = find(record["same_as"], by_name) if record["same_as"] else same
        if same is not ABSENT:
            if same is not live:
                assign(same)
            if "content" in record:
                return self._put(record | _AS_ENTERED, by_name, models, is_resized)
            return bool(record["kind"] != "iterator")
        is_of_state = any(live is each for each in self._objects.values())
        is_as_entered = is_of_state or self._on_entry.get(key, (None,))[0] == id(live)
        kind, is_of_type = record["kind"], type(live).__qualname__ == record["type"]
        if kind == "alias":
            return False
        if "recipe" in record and ("content" in record or kind == "object"):
            made = self._make(record, ABSENT if is_as_entered else live, by_name, models)
            if made is not None:
                assign(live := made)
                if kind == "object":
                    return True
                is_of_type, is_as_entered = True, False
        if (
            kind == "state_dict"
            and is_as_entered
            and not record["is_as_entered"]
            and hasattr(live, "last_epoch")
        ):
            return False  # This scheduler has other settings, and may step another optimizer.
        if "content" not in record:  # The top of the epoch may have made it again.
            is_whole = is_of_type and (is_resized or length_of(live) == record["length"])
            return is_whole and not is_as_entered and kind != "iterator"
        content = models.attach(record["content"], record["homes"], is_resized)
        if kind == "object":
            try:
                frames, label = [each.frame for each in by_name.values()], f"`{label_of(record['path'])}`"
                is_replaced = is_as_entered and not record["is_as_entered"] and content[0] == "collection"
                remaker = VariableRemaker(self._older, self.older(), self._refilled, frames, label)
                made = remaker.remake(content, ABSENT if is_replaced else live)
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
            content = with_own_keys(content, parts_of(self._state))
            content = (
                with_live_tensors(content, live, record["in_place"]) if record.get("in_place") else content
            )
            if record["is_as_entered"] and is_as_entered and contents.refill_tuple(live, content):
                return True
            # A parameter that the loop has replaced must remain the one that the optimizer trains.
            if is_of_type and record["type"] == "Parameter" and contents.refill(live, content):
                return True
            if not (
                (record["is_as_entered"] or self._may_overwrite(live)) and contents.refill(live, content)
            ):
                assign(content)
            return True
        if kind == "tensorflow":
            variables = tf_variables_of(live, Walk(self._state).in_state)
            return bool(variables and variables.load(content, self._state))
        if kind == "module" and not is_of_type and (model := models.of_type(record["type"])):
            assign(live := copy.deepcopy(model))
        elif not is_of_type:
            return False
        if kind in ("module", "generator") and self._is_taken(live, record, is_as_entered=is_as_entered):
            assign(live := copy.deepcopy(live, {id(each): each for each in parts_of(self._state)}))
        self._refilled.add(id(live))
        if kind == "module":
            tensors = dict(live.named_parameters()) | dict(live.named_buffers())
            return all([contents.refill(tensors.get(name), each) for name, each in content.items()])  # noqa: C419
        generator = generator_of(live)
        try:
            (generator[1] if generator else functools.partial(load_state_dict, live))(content)
        except ValueError:  # This is the optimizer of an earlier stage, which has other parameters.
            return False
        return True

    def _make(self, record: Record, live: Any, by_name: dict[str, Scope], models: Models) -> Any:
        """Return the object of a record's recipe, which is `live` if that fits."""
        recipe = record["recipe"]
        place = recipe.get("optimizer", "")
        optimizer = self._objects.get(place) if isinstance(place, str) else find(place, by_name)
        optimizer = None if optimizer is ABSENT else optimizer
        if "buffers" not in recipe and torch_recipes.fits(live, recipe, models, optimizer):
            return live
        buffers = (
            models.attach(record["content"], record["homes"], False) if record["kind"] == "module" else {}
        )
        return torch_recipes.make(
            recipe, buffers, models, optimizer, [each.frame for each in by_name.values()]
        )

    def _is_taken(self, live: Any, record: Record, *, is_as_entered: bool) -> bool:
        """Return whether the object in a record's place is one that the script still has elsewhere."""
        if record["is_as_entered"]:
            return False
        is_older = bool(self._older.name_of(live))
        return id(live) in self._refilled or (is_older and not (is_as_entered and record["replaces"]))

    def _may_overwrite(self, live: Any) -> bool:
        """Return whether the loop has made this object, so that nothing else depends on its contents."""
        if id(live) in self.older() or id(live) in self._refilled:
            return False
        if not contents.is_tensor(live):
            return True
        self._refilled.add(id(live))  # Two variables may share it only until one of them is assigned.
        return contents.owns_its_memory(live)


def _needs_others(record: Record) -> bool:
    return "optimizer" in record.get("recipe", ()) or bool(
        record["same_as"] and record["kind"] in ("state_dict", "alias", "sharing")
    )


def _is_a_history(record: Record, scopes: dict[str, Scope]) -> bool:
    scope, variable = scopes[record["path"][0]], record["path"][1]
    is_private = record["is_as_entered"] and variable not in scope.live.shared
    return bool(is_private and is_only_added_to(scope.frame.f_code, variable))
