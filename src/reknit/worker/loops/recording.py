"""Makes the records of the leaves that have changed, in one walk of a script's variables."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from reknit.errors import StateError
from reknit.worker.loops.access import is_removed
from reknit.worker.loops.baseline import Baseline, has_an_identity
from reknit.worker.loops.containers import plain_copy
from reknit.worker.loops.leaves import Leaf, label_of
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.process_objects import is_of_a_process
from reknit.worker.loops.references import VariableDescriber
from reknit.worker.loops.saved_values import Models, content_of
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.shared_data import shared_places
from reknit.worker.loops.torch_recipes import recipe_of
from reknit.worker.loops.unsaved import has_a_place, is_made_again
from reknit.worker.loops.variable_records import REMOVAL, SHARING, Record, Records, length_of
from reknit.worker.loops.walk import Walk


class Recording:
    def __init__(
        self, baseline: Baseline, objects: dict[str, Any], walk: Walk, scopes: list[Scope], *, to_keep: bool
    ) -> None:
        """Records `to_keep` copy small values, and leave out the others."""
        self._baseline, self._objects, self._walk, self._scopes = baseline, objects, walk, scopes
        self._to_keep = to_keep
        self._models = Models(objects)
        self._describer = VariableDescriber(baseline.older, walk.in_state)

    def records(self, is_wanted: Callable[[Leaf], bool]) -> Records:
        leaves: list[Leaf] = []
        saved: list[Leaf] = []
        recorded: list[tuple[Leaf, Record]] = []
        for leaf in self._walk.leaves(self._scopes):
            leaves.append(leaf)
            if self._describer.includes(leaf):
                saved.append(leaf)
            elif is_wanted(leaf) and (record := self._with_content(leaf)):
                saved.append(leaf)
                recorded.append((leaf, record))
        made = [(leaf.value, each) for leaf, each in recorded if not (each["same_as"] or each["older"])]
        self._add_recipes([each for each in made if each[1]["kind"] in ("state_dict", "module", "object")])
        for leaf, record in recorded:
            if leaf.kind in ("module", "generator") and not record["is_as_entered"]:
                record["replaces"] = self._has_dropped_the_older(leaf)
        records = {leaf.name: record for leaf, record in recorded}
        for path, home in shared_places(leaves, saved):
            records[f"{path[0]}:{label_of(path)} shared"] = SHARING | {"path": path, "same_as": home}
        return records | self._removals({each.key for each in leaves})

    def _with_content(self, leaf: Leaf) -> Record | None:
        record, value = self._record_of(leaf), leaf.value
        is_referred_to = record["same_as"] or record["older"]
        if leaf.kind == "alias":
            return record if is_referred_to else None
        if leaf.can_be_saved:
            in_place = self._baseline.tensors_in_place(leaf)
            return (
                record
                | content_of(leaf.content, self._models, self._to_keep)
                | ({"in_place": in_place} if in_place else {})
            )
        has_items = plain_copy(value) is not value
        if leaf.kind == "object" and (has_items or not is_referred_to) and not is_of_a_process(value):
            with suppress(StateError):
                record |= self._describer.content_of(value, self._models, self._to_keep)
        return record

    def _has_dropped_the_older(self, leaf: Leaf) -> bool:
        """A restore may then fill that one, which an optimizer that is not made again still holds."""
        identity = self._baseline.leaves.get(leaf.key, (0,))[0]
        return not self._baseline.older.name_of(self._walk.owners.get(identity, (None, None))[1])

    def _record_of(self, leaf: Leaf) -> Record:
        value, is_same = leaf.value, self._baseline.is_as_entered(leaf)
        is_read = not leaf.variable or leaf.variable in leaf.scope.live.after_next_item
        older = None
        if (has_an_identity(leaf) and not is_same) or leaf.kind in ("alias", "object"):
            older = self._baseline.older.name_of(value, is_in_state=id(value) in self._walk.in_state)
        same_as = None if is_same or older else self._baseline.same_as(leaf, self._scopes)
        if leaf.kind == "alias" and not (older or same_as):
            first = self._walk.seen.get(id(value), (leaf.path,))[0]
            same_as = None if first == leaf.path else first
        return {
            "path": leaf.path,
            "same_as": same_as,
            "older": older,
            "kind": leaf.kind,
            "type": value.type_name if type(value) is Placeholder else type(value).__qualname__,
            "is_as_entered": is_same,
            "is_needed": is_read and leaf.kind != "alias" and not is_made_again(leaf),
            "is_vital": leaf.kind == "state_dict" or self._baseline.is_of_a_loader(leaf),
            "has_a_place": has_a_place(value),
            "length": length_of(value),
        }

    def _removals(self, keys: set[object]) -> Records:
        """Return the records of the attributes, keys, layers and hooks that the loop has deleted."""
        records = {}
        gone: set[Any] = self._baseline.leaves.keys() - keys
        for identity, step in gone:
            if (found := self._walk.owners.get(identity)) and is_removed(found[1], *step):
                scope, variable, steps = found[0]
                path = scope, variable, (*steps, step)
                records[f"{scope}:{label_of(path)}"] = REMOVAL | {"path": path}
        return dict(sorted(records.items()))

    def _add_recipes(self, recorded: list[tuple[Any, Record]]) -> None:
        paths = {id(value): record["path"] for value, record in reversed(recorded)}
        places = {id(each): name for name, each in self._objects.items()} | paths
        for value, record in recorded:
            if not record["is_as_entered"] and (
                recipe := recipe_of(value, self._models, lambda each: places.get(id(each)))
            ):
                first = paths[id(value)]
                record |= {"recipe": recipe} if first == record["path"] else {"same_as": first}
