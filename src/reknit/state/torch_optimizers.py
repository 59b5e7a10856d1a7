"""Saves and restores PyTorch optimizers, with each slot named after its parameter."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from reknit.errors import StateError
from reknit.state import values
from reknit.state.heap import instances_of
from reknit.state.holder import Holder, Load, Wanted
from reknit.state.inventory import Inventory
from reknit.state.objects import Tree
from reknit.state.tensor import Tensor
from reknit.state.torch_layout import layout_of
from reknit.state.torch_tensors import empty, wrap
from reknit.state.torch_wrappers import (
    Bare,
    data_of,
    is_wrapper,
    keeping_containers,
    optimizers_in,
    usual_state_of,
)
from reknit.state.values import Json

_first_shapes: weakref.WeakKeyDictionary[Any, dict[str, list[int] | None]] = weakref.WeakKeyDictionary()
"""Of each optimizer's parameters that belong to no model, when it was first part of a state."""


class _Slots(NamedTuple):
    layout: list[object]
    slots: list[Any]
    """They are kept, so that no other tensor gets one's identity."""
    state: values.Encoded
    params: list[values.Encoded]
    tensors: dict[str, Tensor]


class TorchOptimizerHolder(Holder):
    """Builds absent slots from the checkpoint's description, never by taking a dummy step."""

    def __init__(self, optimizer: Any, inventory: Inventory, prefix: str = "") -> None:
        """The paths of its tensors begin with `prefix`."""
        self._optimizer = optimizer
        self._inventory = inventory
        self._prefix = prefix
        if optimizer not in _first_shapes:
            _first_shapes[optimizer] = {
                name: _shape(each) for name, each in self._parameters().items() if name[0] == "#"
            }
        self._first_shapes = _first_shapes[optimizer]

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        described = self._describe_quickly(tensors) or self._describe()
        if resized := self._resized():
            described["resized"] = resized
        return values.encode(described, functools.partial(self._refer, tensors)), tensors

    def _resized(self) -> dict[str, list[Any]]:
        """Return the first shape and the value of each parameter of no model that training has resized."""
        if not (first := self._first_shapes):
            return {}
        loose = ((name, each) for name, each in self._parameters().items() if first.get(name) is not None)
        return {name: [first[name], each.detach()] for name, each in loose if _shape(each) != first[name]}

    def _describe(self) -> dict[str, Any]:
        parameters = self._parameters()
        names = list(parameters)
        described: dict[str, Any] = self._optimizer.state_dict()
        return described | {
            "class": type(self._optimizer).__name__,
            "state": {names[index]: slots for index, slots in described["state"].items()},
            "param_groups": [
                group | {"params": [[names[i], _shape(parameters[names[i]])] for i in group["params"]]}
                for group in described["param_groups"]
            ],
        }

    def _describe_quickly(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Describe it with the slots and parameters as they were last encoded, if they are the same."""
        inventory, optimizer = self._inventory, self._optimizer
        if inventory.memo is None or not _has_the_usual_state_dict(optimizer):
            return None
        slots = [slot for own in optimizer.state.values() for slot in own.values()]
        if (layout := layout_of(slots)) is None:
            return None
        layout += [(id(parameter), *own) for parameter, own in optimizer.state.items()]
        layout += [[*map(id, group["params"])] for group in optimizer.param_groups]
        layout += inventory.tensors.values()  # The slots have their names and placements from these.
        known = inventory.memo.take(key := f"optimizer {id(optimizer)}")
        if not (known and known.layout == layout):
            described, found = self._describe(), dict[str, Tensor]()
            state = values.encode(described["state"], functools.partial(self._refer, found), "state")
            params = [_as_text(values.encode(group["params"])) for group in described["param_groups"]]
            known = _Slots(layout, slots, _as_text(state), params, found)
        inventory.memo.put(key, known)
        tensors |= known.tensors
        groups = zip(optimizer.param_groups, known.params, strict=True)
        return {
            "state": known.state,
            "param_groups": [group | {"params": params} for group, params in groups],
            "class": type(optimizer).__name__,
        }

    def _refer(self, tensors: dict[str, Tensor], path: str, value: Any) -> Json:
        if not isinstance(value, torch.Tensor):
            return None
        owner = self._inventory.tensors.get(_owner(path))
        is_replicated = owner is not None and owner.placement == "replicated"
        tensor = tensors[self._prefix + path] = wrap(value, "replicated" if is_replicated else "per-rank")
        return {"torch": [self._prefix + path, tensor.dtype, tensor.shape]}

    def load(self, saved: Json, wanted: Wanted) -> Load:
        described, live = values.decode(saved, lambda *_: None), self._optimizer.state_dict()
        added, prefix = self._groups_added(described), self._prefix
        parameters = self._parameters(added)
        own_names = self._match(described, parameters, wanted, added)
        index = {name: position for position, name in enumerate(parameters)}
        targets: dict[str, Tensor] = {}
        incomplete = set()

        def allocate(_: str, reference: Json) -> Any:
            path, dtype, shape = reference[0].removeprefix(prefix), reference[1], tuple(reference[2])
            owner = own_names.get(_owner(path))
            if not wanted(prefix + path):
                incomplete.add(_owner(path))
                return None
            slot = live["state"].get(index[owner], {}).get(path.rpartition("/")[2]) if owner else None
            if not (isinstance(slot, torch.Tensor) and wrap(slot).dtype == dtype and slot.shape == shape):
                # Scalars start on the CPU. `load_state_dict` knows where this optimizer wants them.
                slot = empty(dtype, shape, _like(parameters[owner]) if owner and shape else None)
            targets[prefix + path] = wrap(slot)
            return slot

        restored = values.decode(saved, allocate)
        del restored["class"]
        resized = restored.pop("resized", {}).items()
        new_values = [(parameters[own_names[name]], each) for name, (_, each) in resized if each is not None]
        kept = {index[own_names[n]] for n in incomplete & own_names.keys()} & live["state"].keys()
        restored["state"] = {position: live["state"][position] for position in kept} | {
            index[own_names[name]]: slots
            for name, slots in restored["state"].items()
            if name not in incomplete
        }
        positions = itertools.count(len(parameters) - sum(map(len, added)))
        live_groups = live["param_groups"] + [{"params": [next(positions) for _ in each]} for each in added]
        for group, live_group in zip(restored["param_groups"], live_groups, strict=True):
            group.update({key: live_group[key] for key in ("params", "param_names") if key in live_group})

        def apply() -> None:
            for parameter, value in new_values:  # It stays the same object, since the script refers to it.
                parameter.grad, parameter.data = None, value.to(parameter.device)
            self._apply(restored, list(parameters.values()), added)

        return Load(targets, apply)

    def _apply(self, restored: dict[str, Any], parameters: list[Any], added: list[list[Any]]) -> None:
        names = [group.get("param_names") for group in restored["param_groups"]][
            len(self._optimizer.param_groups) :
        ]
        # A wrapper that shares its groups may have added them already.
        for group, own_names in zip(added[len(added) - len(names) :], names, strict=True):
            self._optimizer.add_param_group(
                {"params": list(zip(own_names, group, strict=True)) if own_names else group}
            )
        with keeping_containers(self._optimizer):
            self._optimizer.load_state_dict(restored)
        # It casts slots to their parameter's dtype, which would round a float32 master copy.
        for position, slots in restored["state"].items():
            loaded = getattr(self._optimizer, "state", {}).get(parameters[position], {})
            for key, slot in slots.items():
                if isinstance(slot, torch.Tensor) and loaded.get(key, slot).dtype != slot.dtype:
                    loaded[key] = slot.to(loaded[key].device)

    def _groups_added(self, saved: Json) -> list[list[Any]]:
        """Return the parameters of the groups that training had added, if the state has them all."""
        groups = saved.get("param_groups", []) if isinstance(saved, dict) else []
        known, rename = self._inventory.parameters, self._inventory.rename
        names = [
            [rename(name) for name, _ in each["params"]]
            for each in groups[len(self._optimizer.param_groups) :]
        ]
        is_known = all(name in known for group in names for name in group)
        return [[known[name] for name in group] for group in names] if is_known else []

    def _parameters(self, added: Sequence[list[Any]] = ()) -> dict[str, Any]:
        """Return the parameters by their names in the state, or by position if their model is not in it."""
        ordered = itertools.chain(*(group["params"] for group in self._optimizer.param_groups), *added)
        return {self._inventory.names.get(id(p), f"#{position}"): p for position, p in enumerate(ordered)}

    def _match(
        self, saved: dict[str, Any], parameters: dict[str, Any], wanted: Wanted, added: list[list[Any]]
    ) -> dict[str, str]:
        """Return this state's name for each parameter of the saved optimizer."""
        kind = type(self._optimizer).__name__
        if not isinstance(saved, dict) or saved.get("class") != kind:
            theirs = saved.get("class") if isinstance(saved, dict) else None
            raise StateError(f"it is {kind} in the state, {theirs or 'no optimizer'} in the checkpoint.")
        sizes = [len(group["params"]) for group in self._optimizer.param_groups] + list(map(len, added))
        saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
        if sizes != saved_sizes:
            raise StateError(
                f"its groups have {sizes} parameters in the state, {saved_sizes} in the checkpoint."
            )
        shapes = dict(entry for group in saved["param_groups"] for entry in group["params"])
        own_names = {name: self._inventory.rename(name) for name in shapes}
        if set(own_names.values()) != parameters.keys():
            # Without its model on one side, only the position is known.
            by_position = dict(zip(shapes, parameters, strict=True))
            for name, own in by_position.items():
                if own_names[name] != own and "#" not in (name[0], own[0]):
                    raise StateError(f"it trains {own} in the state, {name} in the checkpoint.")
            own_names = by_position
        for name, own in own_names.items():
            has_slots = any(
                wanted(f"{self._prefix}state/{name}/{key}") for key in saved["state"].get(name, ())
            )
            first = saved.get("resized", {}).get(name)
            is_resized = first and first[0] == self._first_shapes.get(own)
            if (
                (has_slots or first)
                and not is_resized
                and _shape(parameters[own]) not in (shapes[name], None)
            ):
                raise StateError(
                    f"{own} has shape {list(parameters[own].shape)} in the state, "
                    f"{shapes[name]} in the checkpoint."
                )
        return own_names


class _WrapperHolder(Holder):
    """Saves an optimizer that holds others, and under the key "wrapped" what its `state_dict` leaves out."""

    def __init__(self, optimizer: Any, inventory: Inventory) -> None:
        self._members = members = optimizers_in(optimizer)
        self._shown = optimizer if usual_state_of(optimizer) is not None else Bare(optimizer)
        self._outer = TorchOptimizerHolder(self._shown, inventory)
        self._data = Tree(
            lambda: {"data": {path: data_of(each) for path, each in members.items()}}, self._put_data
        )
        self._inner = {
            path: TorchOptimizerHolder(Bare(each), inventory, f"wrapped/{path}")
            for path, each in members.items()
        }

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        (outer, tensors), (data, more) = self._outer.dump(), self._data.dump()
        for each in more.values():
            each.is_statistic = True  # Such copies of the weights are the same on all ranks.
        inner, seen = {}, set(map(id, (usual_state_of(self._shown) or {}).values()))
        for path, member in self._members.items():
            slots = set(map(id, getattr(member, "state", {}).values()))
            if not (slots and slots <= seen):
                inner[path], own = self._inner[path].dump()
                more, seen = more | own, seen | slots
        return {"dict": [*outer["dict"], ["wrapped", [data, _encoded(inner)]]]}, tensors | more

    def load(self, saved: Json, wanted: Wanted) -> Load:
        entries = dict(saved.get("dict", ())) if isinstance(saved, dict) else {}
        wrapped = entries.pop("wrapped", None)
        loads = [self._outer.load(_encoded(entries), wanted)]
        if wrapped:
            data, inner = wrapped[0], dict(wrapped[1]["dict"])
            if absent := inner.keys() - self._inner.keys():
                raise StateError(f"it has no optimizer at {min(absent)[:-1]!r}, as it has in the checkpoint.")
            loads += [self._inner[path].load(each, wanted) for path, each in inner.items()]
            loads.append(self._data.load(data, wanted))
        tensors = {path: each for load in loads for path, each in load.tensors.items()}
        return Load(tensors, lambda: [each.apply() for each in loads])

    def _put_data(self, saved: dict[str, Any]) -> None:
        for path, each in self._members.items():
            vars(each).update(saved["data"].get(path, {}))


class _ZeroHolder(TorchOptimizerHolder):
    """Saves each rank's share of a `ZeroRedundancyOptimizer`, whose shares depend on the world size."""

    takes_all_ranks = True

    def __init__(self, zero: Any, inventory: Inventory) -> None:
        super().__init__(zero.optim, inventory)
        self._zero = zero

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        # A scheduler changes the outer groups, which reach the inner ones only at the next step.
        self._zero._sync_param_groups(self._zero.param_groups, self._optimizer.param_groups)
        encoded, tensors = super().dump()
        for tensor in tensors.values():
            tensor.placement = "per-rank"
        return encoded, tensors

    def load(self, saved: Json, wanted: Wanted) -> Load:
        shares = [dict(each["dict"]) for each in saved]
        groups = [[dict(group["dict"]) for group in share["param_groups"]] for share in shares]
        if len(groups[0]) != len(self._optimizer.param_groups):
            raise StateError(
                "it has another number of groups than in the checkpoint. Add them before the run."
            )
        shapes = {name: shape for share in groups for group in share for name, shape in group["params"]}
        names = {id(parameter): name for name, parameter in self._parameters().items()}
        own = [[names[id(each)] for each in group["params"]] for group in self._optimizer.param_groups]
        if absent := set(names.values()) - shapes.keys():
            raise StateError(
                f"it trains {min(absent)}, which the checkpoint's does not. Put its model in the state."
            )
        mine = set(names.values())
        merged = shares[0] | {
            "state": {
                "dict": [slots for share in shares for slots in share["state"]["dict"] if slots[0] in mine]
            },
            "param_groups": [
                _encoded(group | {"params": [[name, shapes[name]] for name in its]})
                for group, its in zip(groups[0], own, strict=True)
            ],
        }
        load = super().load(_encoded(merged), wanted)

        def apply() -> None:
            load.apply()
            self._zero._sync_param_groups(self._optimizer.param_groups, self._zero.param_groups)

        return Load(load.tensors, apply)


_zeros: weakref.WeakKeyDictionary[Any, weakref.ref[Any] | None] = weakref.WeakKeyDictionary()


def outermost(optimizer: Any) -> Any:
    """Return the `ZeroRedundancyOptimizer` that this is the share of, or else the optimizer itself."""
    if optimizer not in _zeros:
        found = instances_of("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
        _zeros[optimizer] = next(
            (weakref.ref(z) for z in found if getattr(z, "optim", None) is optimizer), None
        )
    reference = _zeros[optimizer]
    return (reference and reference()) or optimizer


def optimizer_holder(optimizer: Any, inventory: Inventory) -> Holder:
    if not hasattr(zero := outermost(optimizer), "consolidate_state_dict"):
        return (_WrapperHolder if is_wrapper(optimizer) else TorchOptimizerHolder)(optimizer, inventory)
    if getattr(zero, "_overlap_with_ddp", True):
        raise StateError(
            "its share is not known until training has begun. Use it without `overlap_with_ddp`."
        )
    return _ZeroHolder(zero, inventory)


def _has_the_usual_state_dict(optimizer: Any) -> bool:
    if getattr(optimizer.state_dict, "__func__", None) is not torch.optim.Optimizer.state_dict:
        return False
    return not (optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks)


def _as_text(encoded: Json) -> values.Encoded:
    return values.Encoded(msgspec.json.encode(encoded))


def _encoded(entries: dict[str, Json]) -> Json:
    return {"dict": [list(each) for each in entries.items()]}


def _shape(parameter: Any) -> list[int] | None:
    return None if torch.nn.parameter.is_lazy(parameter) else list(parameter.shape)


def _like(parameter: Any) -> Any:
    return torch.empty(0, device=parameter.device) if torch.nn.parameter.is_lazy(parameter) else parameter


def _owner(path: str) -> str:
    """Return the parameter's name in the path of a slot, "state/NAME/SLOT"."""
    return path.removeprefix("state/").rpartition("/")[0]
