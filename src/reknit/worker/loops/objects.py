"""Reads the attributes of any object without running its code, and tells its kind."""

import argparse
import inspect
import sys
import types
from contextlib import suppress
from typing import Any, Literal

from reknit.state.generators import standard_generator
from reknit.state.own_code import is_own_module
from reknit.worker.loops.class_cache import cached_by_class
from reknit.worker.loops.process_objects import is_a_proxy

Step = tuple[
    Literal[
        "attribute",
        "item",
        "submodule",
        "layer",
        "buffer",
        "hooks",
        "hook_owner",
        "cell",
        "entry",
        "shared",
        "gradient",
        "parameter",
        "link",
        "class",
        "base",
        "global",
    ],
    Any,
]
ABSENT = object()


def is_part_of_a_loader(value: Any) -> bool:
    data: Any = sys.modules.get("torch.utils.data")
    return bool(data and issubclass(type(value), data.Dataset | data.Sampler | data.DataLoader))


def is_iterator_of_a_loader(value: object) -> bool:
    kind = getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", ())
    return issubclass(type(value), kind)


def is_a_generator(value: Any) -> bool:
    return bool(standard_generator(value)) or isinstance(
        value, getattr(sys.modules.get("torch"), "Generator", ())
    )


def attributes_of(value: Any) -> dict[str, Any]:
    own = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    attributes = {name: each for name, each in own.items() if not is_a_proxy(each)}
    if types.MethodType in map(type, attributes.values()):  # A step record looks at hundreds of attributes.
        attributes = {name: each for name, each in attributes.items() if not is_its_method(value, name, each)}
    for name in slots_of(type(value)):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return attributes


def is_its_method(owner: Any, name: str, value: Any) -> bool:
    """Return whether an attribute only repeats the class's, as `forward` does once a wrapper is undone."""
    if type(value) is not types.MethodType or value.__self__ is not owner:
        return False
    return value.__func__ is getattr(type(owner), name, None)


def is_own(kind: type) -> bool:
    """Return whether a class is the script's, so that all its attributes are the script's to keep."""
    return kind in (argparse.Namespace, types.SimpleNamespace) or is_own_module(kind.__module__)


@cached_by_class
def has_own_base(kind: type) -> bool:
    return any(map(is_own, kind.__mro__))


@cached_by_class
def slots_of(kind: type) -> list[str]:
    own = [each for each in kind.__mro__ if "__slots__" in vars(each) and is_own(each)]
    return [name for each in own for name, slot in vars(each).items() if inspect.ismemberdescriptor(slot)]


def is_a_module(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch.nn"), "Module", ()))
