"""Says which lists and dicts are looked at item by item, and reads and fills those of a subclass."""

import array
import enum
import inspect
import itertools
from collections import OrderedDict, deque
from collections.abc import Container
from typing import Any

from reknit.state.values import is_plain
from reknit.worker.loops import contents, libraries
from reknit.worker.loops.class_cache import cached_by_class
from reknit.worker.loops.code_members import CODE
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.objects import Step, attributes_of, is_a_generator, is_own
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.process_objects import is_a_proxy
from reknit.worker.loops.tf_members import is_tracked

_MOST_WALKED, _MOST_OBJECTS, _LEVELS = 1000, 10_000, 3
_BASES = OrderedDict, dict, list, deque, set


def plain_copy(value: Any) -> Any:
    """Return the items of a list or a dict of another class in a plain one, or else the value itself."""
    kind = type(value)
    if kind is array.array:
        return value.typecode, value.tobytes()
    if kind in contents.CONTAINERS or not issubclass(kind, _BASES) or is_tracked(value):
        return value
    base: Any = next(each for each in _BASES if issubclass(kind, each))
    if base is deque:
        return deque(deque.__iter__(value), value.maxlen)
    return base(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def put_items(value: Any, items: Any) -> None:
    """Invert `plain_copy` in place, without the methods of a subclass."""
    if type(value) is array.array:
        value[:] = array.array(*items)
        return
    base: Any = next(each for each in _BASES if isinstance(value, each))
    base.clear(value)
    if issubclass(base, dict):
        for key, each in items.items():
            base.__setitem__(value, key, each)
    else:
        (base.update if base is set else base.extend)(value, items)


def items_of(value: Any, assigned: Container[str]) -> dict[Step, Any]:
    if not is_walked(value, assigned):
        return {}
    if not isinstance(value, dict):
        return {("item", at): each for at, each in enumerate(value)}
    return {
        ("item", key) if is_plain(key) else ("entry", at): each
        for at, (key, each) in enumerate(value.items())
    }


def has_items(value: Any) -> bool:
    """Return whether it is a container that is small enough to be looked at item by item."""
    kind = type(value)
    if kind in contents.MAPPINGS or (issubclass(kind, dict) and is_own(kind)):
        return len(value) <= contents.MOST_KEYS
    return kind in (list, tuple, deque) and len(value) <= contents.MOST_ELEMENTS


def is_walked(value: Any, assigned: Container[str]) -> bool:
    """Return whether each item of a container is a leaf. In a large one that would cost too much."""
    if has_items(value) or type(value) in (set, frozenset) or len(value) > _MOST_WALKED:
        return has_items(value)
    return holds_changing_objects(value, assigned)


def holds_changing_objects(
    container: Any, assigned: Container[str], depth: int = _LEVELS, is_in_an_object: bool = False
) -> bool:
    """Return whether it has objects that code may change, unlike a dataset's. One of each class tells."""
    items = itertools.islice(container.values() if isinstance(container, dict) else container, _MOST_OBJECTS)
    return any(
        _may_change(each, assigned, depth, is_in_an_object)
        for each in {type(each): each for each in items}.values()
    )


def _may_change(value: Any, assigned: Container[str], depth: int, is_in_an_object: bool) -> bool:
    kind: Any = type(value)
    if is_a_proxy(value):
        return False
    if kind is Placeholder or is_a_generator(value) or hasattr(kind, "state_dict") or issubclass(kind, CODE):
        return True
    if issubclass(kind, (*_BASES, tuple)):
        return bool(depth) and holds_changing_objects(value, assigned, depth - 1, is_in_an_object)
    attributes = attributes_of(value) if is_own(kind) or libraries.is_open(kind) else {}
    # The fingerprint of the whole could not say which object in an item has changed.
    is_nested = is_in_an_object and not issubclass(kind, enum.Enum)
    is_assigned = any(name in assigned for name in attributes)
    if is_own(kind) and (is_nested or is_assigned or _assigns_attributes(kind)):
        return True
    return bool(depth) and holds_changing_objects(attributes, assigned, depth - 1, True)


@cached_by_class
def _assigns_attributes(kind: type) -> bool:
    methods = [each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)]
    return any(assigned_attributes(each.__code__) for each in methods if "init" not in each.__name__)
