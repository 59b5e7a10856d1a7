"""Saves and restores Keras optimizers, which have no slots until they are built for their variables."""

import sys
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from reknit.errors import StateError
from reknit.state.holder import Holder, Load, Wanted
from reknit.state.inventory import Inventory
from reknit.state.keras_kinds import is_keras3, unwrapped
from reknit.state.tensor import Placement, Tensor
from reknit.state.tf_tensors import parts_of, wrap, wrap_parts
from reknit.state.values import Json


def backing(variable: Any) -> Any:
    """Return the `tf.Variable` behind a Keras 3 variable. tf_keras uses them directly."""
    return variable if isinstance(parts_of(variable)[0], tf.Variable) else variable._value


def variables_of(optimizer: Any) -> list[Any]:
    """Return all of an optimizer's variables, with its learning rate and its loss scale."""
    return [*_listed(optimizer), *_unlisted(optimizer).values()]


def _listed(optimizer: Any) -> list[Any]:
    listed = optimizer.variables
    return [backing(variable) for variable in (listed() if callable(listed) else listed)]


def _unlisted(optimizer: Any) -> dict[str, Any]:
    """Return the variables that tf_keras leaves out of `variables`."""
    inner, scale = unwrapped(optimizer), getattr(optimizer, "_loss_scale", None)
    found = {
        "learning_rate": inner.lr if _is_legacy(inner) else getattr(inner, "_learning_rate", None),
        "loss_scale": getattr(scale, "_current_loss_scale", None),
        "good_steps": getattr(scale, "_num_good_steps", None),
    }
    return {key: each for key, each in found.items() if isinstance(each, tf.Variable)}


def _is_one_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) and parts_of(value)[0] is value


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "_create_all_weights")


class KerasOptimizerHolder(Holder):
    """Saves slots by position, with a list of the variables that they were built for."""

    def __init__(self, optimizer: Any, inventory: Inventory) -> None:
        self._optimizer = optimizer
        self._inner = unwrapped(optimizer)
        self._inventory = inventory

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        described: Json = {"class": type(self._inner).__name__, "built_for": self.built_for()}
        joins = {"joins_parts": True} if _is_legacy(self._inner) else {}
        return described | joins, self._tensors(joins_parts=bool(joins))

    def load(self, saved: Json, wanted: Wanted) -> Load:
        kind = type(self._inner).__name__
        if saved.get("class") != kind:
            saved_kind = saved.get("class", "no optimizer")
            raise StateError(f"it is {kind} in the state, {saved_kind} in the checkpoint.")
        theirs = [name and self._inventory.rename(name) for name in saved["built_for"]]
        joins_parts = saved.get("joins_parts", False)  # An older checkpoint has each partition's slots apart.
        ours = self.built_for(joins_parts=joins_parts)
        if theirs and not ours:
            self.build(theirs)
        elif ours and not theirs:
            raise StateError(
                "it is built in the state, and was not yet in the checkpoint. Leave it out with `skip`."
            )
        for own, other in zip(ours, theirs, strict=False):
            if own and other and own != other:
                raise StateError(f"it trains {own} in the state, {other} in the checkpoint.")
        return Load(self._tensors(joins_parts=joins_parts), lambda: None)

    def _tensors(self, *, joins_parts: bool) -> dict[str, Tensor]:
        owners = [self._inventory.tensors.get(name or "") for name in self.built_for()]
        replicated = bool(owners) and all(owner and owner.placement == "replicated" for owner in owners)
        variables = self._joined_slots() if joins_parts else list(map(parts_of, _listed(self._optimizer)))
        placement: Placement = "replicated" if replicated else "per-rank"
        tensors = {str(index): wrap_parts(each, placement) for index, each in enumerate(variables)}
        return tensors | {key: wrap(each) for key, each in _unlisted(self._optimizer).items()}

    def _joined_slots(self) -> list[list[Any]]:
        """Return the parts of each of a legacy optimizer's variables, which has a slot for each partition."""
        joined = {id(each): [each] for each in _listed(self._optimizer)}
        for variable in self._inventory.variables.values():
            slots = [self._inner._slots.get(self._key(part), {}) for part in parts_of(variable)]
            for name, first in slots[0].items():
                joined[id(first)] += [joined.pop(id(each[name]))[0] for each in slots[1:]]
        return list(joined.values())

    def built_for(self, *, joins_parts: bool = True) -> list[str | None]:
        """Return the names of its variables, with None for those that are not in the state."""
        if hasattr(self._inner, "_trainable_variables_indices"):
            variables = self._inner._trainable_variables
            return [self._inventory.names.get(id(backing(variable))) for variable in variables]
        keys = self._inner._slots if _is_legacy(self._inner) else getattr(self._inner, "_index_dict", {})
        if joins_parts and _is_legacy(self._inner):  # It lists a partitioned variable beside its parts.
            keys = [key for key, slots in keys.items() if all(map(_is_one_variable, slots.values()))]
        names = {
            self._key(part): None if index else name
            for name, variable in self._inventory.variables.items()
            for index, part in enumerate(parts_of(variable))
        }
        return [names.get(key) for key in keys if names.get(key, True)]  # A partitioned one counts once.

    def build(self, names: list[str | None]) -> None:
        if absent := [name for name in names if name not in self._inventory.variables]:
            raise StateError(
                f"it was built for {absent[0] or 'variables'}, which the state lacks. "
                "Add the model to the state, or call `optimizer.build(variables)` first."
            )
        variables = [part for name in names for part in parts_of(self._inventory.variables[name or ""])]
        strategy = getattr(backing(variables[0]), "_distribute_strategy", None)
        with strategy.scope() if strategy else nullcontext():
            if _is_legacy(self._inner):
                self._inner._create_all_weights(variables)
            else:
                (self._optimizer if is_keras3(self._inner) else self._inner).build(variables)

    def _key(self, variable: Any) -> Any:
        if _is_legacy(self._inner):
            return sys.modules["tf_keras.src.optimizers.legacy.optimizer_v2"]._var_key(variable)
        return self._inner._var_key(variable)
