"""Saves the attributes that training has changed in models, by names that any reader of a checkpoint knows.

What stays as it was made is not saved, so that edits count. A run that resumes takes them from its loop's
variables, which come back only once the script is at its place.
"""

import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from reknit.checkpoint.format.manifest import digest
from reknit.checkpoint.restore.selection import Selection
from reknit.state import values
from reknit.state.holder import Holder
from reknit.state.inventory import RUN_PARTS, Inventory
from reknit.state.objects import Tree, as_tensor
from reknit.worker.loops import contents
from reknit.worker.loops.access import member
from reknit.worker.loops.members import members_of
from reknit.worker.loops.objects import Step
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.loops.saved_values import Models, content_of
from reknit.worker.loops.tf_members import is_tf_module, untracked

PART = "attributes"
ATTRIBUTES = f"{RUN_PARTS}/{PART}"
_FIXED = int | float | str | None
_WRAPPED = "module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"

_Saved = dict[str, Any]
"""An attribute's `content_of`, its `step`, and whether it has changed `in_place`."""

log = logging.getLogger("reknit")


@dataclass
class _FirstSight:
    attributes: dict[Step, Any]
    fingerprints: dict[tuple[Step, bool], int]
    copies: dict[Step, _Saved]
    hashes: dict[Step, str]
    """Of a module that was first seen in a save, when training may have changed any attribute."""
    identities: list[int] | None
    """Of all its attributes, if none can change in place. A run then need not look closer at each step."""
    inherited: dict[Step, _Saved] = field(default_factory=dict)
    """What a run has begun with, from a checkpoint that its restarts do not read."""

    def changes(self, module: Any, *, is_whole: bool) -> dict[Step, Any]:
        if self.identities and self.identities == _identities_in(module):
            return {}
        return {
            step: each
            for step, each in _attributes_of(module).items()
            if contents.survey(untracked(each), (), is_whole=is_whole).fingerprint
            != self.fingerprints.get((step, is_whole))
        }


_first_sights: WeakKeyDictionary[Any, _FirstSight] = WeakKeyDictionary()


class InheritedAttributes:
    """The part of a run that brings back what `init_from` or `Checkpoints` has given its models."""

    def holder(self, inventory: Inventory) -> Holder:
        def put(saved: dict[str, Any]) -> None:
            _put(inventory.objects, saved.get("inherited", saved["changed"]), is_for_a_run=True)

        return Tree(dict, put)


def note_untrained(state: object, *, is_whole: bool) -> None:
    """Look at the models before training. An inventory would do more, such as build an optimizer."""
    pending, seen = [state], set()
    for each in pending:
        if isinstance(each, Mapping | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            pending += each.values() if isinstance(each, Mapping) else each
    for _, module in _modules({str(id(each)): each for each in pending}):
        _first_sight(module, is_whole=is_whole)


def add_for_saving(inventory: Inventory) -> None:
    """A run looks after each step, and so only at a sample of a large value."""
    is_of_a_run, has_any = inventory.is_of_a_run, False
    changed, unsure, inherited = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    for path, module in _modules(inventory.objects):
        first = _first_sight(module, is_whole=not is_of_a_run, may_be_trained=not is_of_a_run)
        has_any |= bool(first.attributes) and not is_of_a_run
        unsure |= {path + step[1]: each for step, each in first.hashes.items()}
        inherited |= {path + step[1]: each for step, each in first.inherited.items()}
        for step, each in first.changes(module, is_whole=not is_of_a_run).items():
            if saved := _saved(step, each, first.attributes.get(step), to_keep=False):
                changed[path + step[1]] = saved
            else:  # It is too large, and a restore will say so.
                unsure[path + step[1]] = ""
    parts = {"changed": changed, "unsure": unsure} | ({"inherited": inherited} if is_of_a_run else {})
    inventory.holders.pop(ATTRIBUTES, None)
    if has_any or any(parts.values()):
        inventory.put(ATTRIBUTES, SavedPlace(lambda: parts, lambda saved: None))


def for_restoring(inventory: Inventory, selection: Selection, *, is_for_a_run: bool = False) -> Inventory:
    """Add the attributes to it. The `selection` must `always` want them."""
    note_untrained(inventory.objects, is_whole=not is_for_a_run)

    def put(saved: dict[str, dict[str, Any]]) -> None:
        changed, unsure = (
            {new: each for old, each in saved[part].items() if selection.wants(new := selection.renamed(old))}
            for part in ("changed", "unsure")
        )
        _put(inventory.objects, changed, is_for_a_run=is_for_a_run)
        differing = []
        for path, module in _modules(inventory.objects):
            first = _first_sight(module, is_whole=not is_for_a_run)
            to_reset = {} if is_for_a_run else first.changes(module, is_whole=True)
            for step, each in _attributes_of(module).items():
                if (name := path + step[1]) in changed or not selection.wants(name):
                    continue
                if step in to_reset and (copy := first.copies.get(step)):
                    _assign(module, copy | {"in_place": each is first.attributes[step]})
                elif name in unsure and unsure[name] != _hash_of(each):
                    differing.append(name)
        if differing:
            log.warning(
                "These differ from the checkpoint, and keep their values: %s. If training changes them, "
                "call `restore` before training even in a new run, so that it can be told from an edit.",
                ", ".join(differing[:10]),
            )

    inventory.put(ATTRIBUTES, Tree(dict, put))
    return inventory


def _put(objects: dict[str, Any], changed: dict[str, _Saved], *, is_for_a_run: bool) -> None:
    for path, module in _modules(objects):
        first = _first_sight(module, is_whole=not is_for_a_run)
        for name, saved in changed.items():
            if name == path + saved["step"][1] and not (is_for_a_run and saved["step"] in first.inherited):
                _assign(module, saved)
                first.inherited |= {saved["step"]: saved} if is_for_a_run else {}


def _saved(step: Step, value: Any, before: Any, *, to_keep: bool) -> _Saved:
    content = content_of(untracked(value), Models({}), to_keep)
    return content and content | {"step": step, "in_place": value is before}


def _assign(module: Any, saved: _Saved) -> None:
    homes = saved["homes"]
    if set(homes) - {"", "cpu"}:  # The reader may have another GPU, or none.
        device = next((str(each.device) for each in module.parameters()), "")
        device = device or ("cuda" if sys.modules["torch"].cuda.is_available() else "cpu")
        homes = [each if each in ("", "cpu") else device for each in homes]
    (live, assign), value = member(module, *saved["step"]), Models({}).attach(saved["content"], homes, False)
    if not (saved["in_place"] and contents.refill(live, value)):
        assign(value)


def _first_sight(module: Any, *, is_whole: bool, may_be_trained: bool = False) -> _FirstSight:
    if module not in _first_sights:
        found = _attributes_of(module)
        is_fixed = all(step[0] != "layer" and isinstance(each, _FIXED) for step, each in found.items())
        _first_sights[module] = _FirstSight(
            found,
            {
                (step, whole): contents.survey(untracked(each), (), is_whole=whole).fingerprint
                for step, each in found.items()
                for whole in {False, is_whole or not contents.survey(untracked(each), ()).is_sampled}
            },
            {step: _saved(step, each, each, to_keep=True) for step, each in found.items() if is_whole},
            {step: _hash_of(each) for step, each in found.items() if may_be_trained and step[0] != "layer"},
            _identities_in(module) if is_fixed else None,
        )
    return _first_sights[module]


def _identities_in(module: Any) -> list[int]:
    own = vars(module) | {"training": None}
    return [*map(id, [*own.values(), *own.get("_modules", {}).values(), *own.get("_buffers", {}).values()])]


def _modules(objects: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each module of each model, with the start of its attributes' names."""
    kind = getattr(sys.modules.get("torch.nn"), "Module", ())
    roots = ((f"{name}/", each) for name, each in objects.items())
    pending, seen = [each for each in roots if isinstance(each[1], kind) or is_tf_module(each[1])], set()
    for path, module in pending:
        # A metric's totals belong to the training that has added them up.
        if module is None or id(module) in seen or "_reductions" in vars(module):
            continue
        seen.add(id(module))
        yield path, module
        if isinstance(module, kind):
            children = module._modules.items()
        else:
            children = [
                (key, each) for (_, key), each in members_of(module, ()).items() if is_tf_module(each)
            ]
        pending += [(path if key in _WRAPPED else f"{path}{key}.", each) for key, each in children]


def _attributes_of(module: Any) -> dict[Step, Any]:
    return {
        step: each
        for step, each in members_of(module, ()).items()
        if step[0] not in ("submodule", "hooks", "parameter") and contents.survey(untracked(each), ()).is_data
    }


def _hash_of(value: Any) -> str:
    def describe(path: str, each: Any) -> object:
        tensor = as_tensor(each)[1]
        return tensor and (tensor.shape, tensor.nbytes and tensor.checksum())

    return digest(msgspec.json.encode(values.encode(untracked(value), describe)))
