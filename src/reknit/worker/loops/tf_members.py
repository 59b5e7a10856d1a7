"""Says which members of a TensorFlow module or a Keras layer may hold state beside its variables."""

import copy
import sys
from collections.abc import Container
from typing import Any

import numpy as np

from reknit.state.keras_kinds import is_a
from reknit.worker.loops import contents
from reknit.worker.loops.objects import Step, has_own_base

_TF_WRAPPERS = "ListWrapper", "_DictWrapper", "_TupleWrapper"


def is_tf_module(value: Any) -> bool:
    """Return whether it is a `tf.Module` or a Keras layer, of which the state has only the variables."""
    kind = getattr(sys.modules.get("tensorflow"), "Module", None)
    return kind is not None and (issubclass(type(value), kind) or is_a(value, "Layer"))


def is_tracked(value: Any) -> bool:
    """Return whether it is the wrapper that a `tf.Module` puts around a list, a dict or a tuple."""
    return type(value).__name__ in _TF_WRAPPERS and hasattr(type(value), "_trackable_children")


def untracked(value: Any) -> Any:
    """Return a copy of TensorFlow's wrappers, as plain containers."""
    if not is_tracked(value):
        return value
    if isinstance(plain := without_wrapper(value), dict):
        plain.update({key: untracked(each) for key, each in plain.items()})
        return plain
    return type(plain)(map(untracked, plain)) if type(plain) in (list, tuple) else plain


def without_wrapper(value: Any) -> Any:
    return list(value) if isinstance(value, list) else copy.copy(value.__wrapped__)


def is_tensorflows(name: str, value: Any) -> bool:
    if name.startswith(("_self_", "_tf_")):
        return True
    is_foreign = type(value).__module__.partition(".")[0] in ("tensorflow", "keras", "tf_keras")
    return is_foreign and not (is_tf_module(value) or is_tracked(value) or contents.is_tensor(value))


def members_of_layer(layer: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return a Keras layer's sublayers, and the numbers and arrays that it has beside its variables."""
    found: dict[Step, Any] = {("submodule", index): each for index, each in enumerate(sublayers(layer))}
    kind: Any = type(layer)
    is_open = has_own_base(kind)
    for name, each in vars(layer).items():
        is_number = type(each) in (int, float) or isinstance(each, np.ndarray | np.number)
        is_kept = (is_open and is_number) or (name in assigned and (is_number or type(each) in (bool, str)))
        if is_kept and not name.startswith("_"):
            found["attribute", name] = each
    return found


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))
