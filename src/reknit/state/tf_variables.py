"""Saves the TensorFlow variables of what is not in the state, such as a teacher, a metric or a generator."""

import inspect
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from reknit.errors import StateError
from reknit.state.dtypes import ITEMSIZES
from reknit.state.inventory import Inventory, State
from reknit.state.keras_kinds import is_a, is_optimizer
from reknit.state.keras_models import optimizers_of
from reknit.state.keras_optimizers import KerasOptimizerHolder, backing, variables_of
from reknit.state.tf_tensors import AssignedTensor, assign_all, local_copies, parts_of
from reknit.state.values import is_plain


def variables_in(value: Any) -> list[Any]:
    """Return the `tf.Variable`s of a Keras or TensorFlow object, or of a list or a dict of variables."""
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return (
            [part for each in items for part in variables_in(each)] if all(map(_is_variable, items)) else []
        )
    found = []
    if _is_variable(value):
        found = [value]
    elif isinstance(value, tf.random.Generator) or is_a(value, "SeedGenerator"):
        found = [value.state]
    elif is_optimizer(value):
        found = variables_of(value)
    elif isinstance(value, tf.Module) or is_a(value, "Layer", "Metric"):
        with suppress(ValueError):  # In tf_keras, a model that is not built has no list of them.
            found = list(value.variables)
        found += [each for optimizer in optimizers_of(value).values() for each in variables_of(optimizer)]
    parts = (part for each in found for part in parts_of(backing(each)))
    return [each for each in parts if isinstance(each, tf.Variable)]  # Keras may have another backend.


def saved_with(value: Any) -> list[Any]:
    """Return the variables of one of the state's objects, and what a `tf.train.Checkpoint` holds."""
    if not isinstance(value, tf.train.Checkpoint):
        return variables_in(value)
    children = tf.train.TrackableView.children(value).values()
    return [*children, *(each for child in children for each in saved_with(child))]


class OtherVariables:
    """The variables of one object, less those that the state has."""

    def __init__(self, owner: Any, in_state: Container[int]) -> None:
        self._owner, self._in_state = owner, in_state
        self._copies: list[tuple[Any, ...]] = []
        """The plain variables that hold each value."""
        for each in variables_in(owner):
            if id(each) not in in_state and each.dtype.name in ITEMSIZES:
                is_apart = each.synchronization == tf.VariableSynchronization.ON_READ
                self._copies += zip(local_copies(each)) if is_apart else [local_copies(each)]

    def __bool__(self) -> bool:
        """Whether it has any, or may get some when it is built."""
        return bool(self._copies) or is_a(self._owner, "Layer", "Metric")

    def read(self) -> list[Any]:
        return [copies[0].read_value() for copies in self._copies]

    def write(self, values: Sequence[Any]) -> bool:
        """Return whether they fit."""
        if [each.shape for each in values] != [each.shape for each in self.read()]:
            return False
        for copies, value in zip(self._copies, values, strict=True):
            assign_all(copies, value)
        return True

    def fingerprint(self) -> int:
        return hash(tuple(map(_checksum, self.read())))

    def dump(self, state: State) -> dict[str, Any]:
        """Return the values, and what a layer or an optimizer was built for, if the loop has built it."""
        owner = self._owner
        names = KerasOptimizerHolder(owner, Inventory(state)).built_for() if is_optimizer(owner) else []
        shapes = owner.get_build_config() if is_a(owner, "Layer") else None
        return {"values": self.read(), "built_for": names, "shapes": shapes if is_plain(shapes) else None}

    def load(self, saved: dict[str, Any], state: State) -> bool:
        owner, lacks_some = self._owner, len(saved["values"]) > len(self._copies)
        if lacks_some and is_a(owner, "Metric") and _is_unbuilt(owner):
            _build_metric(owner, max((each.shape for each in saved["values"]), key=len))
        if lacks_some and saved["built_for"]:
            with suppress(StateError):
                KerasOptimizerHolder(owner, Inventory(state)).build(saved["built_for"])
        if lacks_some and saved["shapes"] and _is_unbuilt(owner):
            owner.build_from_config(saved["shapes"])
        return OtherVariables(owner, self._in_state).write(saved["values"])


def _is_unbuilt(value: Any) -> bool:
    is_keras = is_a(value, "Layer", "Metric")
    return is_keras and not (getattr(value, "built", True) and getattr(value, "_built", True))


def _build_metric(metric: Any, shape: Any) -> None:
    """Build one that waits for its first batch. `AUC` takes one shape, and `F1Score` those of two batches."""
    build = getattr(metric, "_build", None) or metric.build
    shapes = [[None, *shape]] * 2 if len(inspect.signature(build).parameters) == 2 else [shape]
    build(*shapes)


def _is_variable(value: Any) -> bool:
    return isinstance(parts_of(value)[0], tf.Variable) or is_a(value, "Variable")


def _checksum(value: Any) -> int:
    return AssignedTensor(value, lambda array: None).checksum() if value.shape.num_elements() else 0
