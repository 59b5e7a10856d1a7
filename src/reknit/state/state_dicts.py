"""Reads and loads an object's `state_dict`, also one that holds further objects or leaves some out."""

import sys
from collections.abc import Container
from typing import Any

from reknit.errors import StateError

_NESTED = "\0state_dict"
_DEEPEST, _WIDEST = 3, 100


def state_dict_of(owner: Any, saved_elsewhere: Container[int] = ()) -> Any:
    """Return its `state_dict`, with that of each object in it, such as the scheduler after a warm-up."""
    if not _is_an_optimizer(owner):
        return _described(owner.state_dict(), saved_elsewhere, _DEEPEST)
    from reknit.state import torch_wrappers

    if torch_wrappers.is_wrapper(owner):
        return torch_wrappers.describe(owner, saved_elsewhere)
    return owner.state_dict()


def load_state_dict(owner: Any, saved: Any) -> None:
    """Invert `state_dict_of`. The objects in it stay the same ones."""
    if not _is_an_optimizer(owner):
        owner.load_state_dict(_loaded(saved, owner.state_dict()) if _has_nested(saved, _DEEPEST) else saved)
        return
    from reknit.state import torch_wrappers

    if "data" in saved and torch_wrappers.is_wrapper(owner):
        torch_wrappers.put(owner, saved)
    else:
        with torch_wrappers.keeping_containers(owner):
            owner.load_state_dict(saved)


def _described(value: Any, saved_elsewhere: Container[int], depth: int) -> Any:
    if hasattr(type(value), "load_state_dict") and id(value) not in saved_elsewhere:
        return {_NESTED: state_dict_of(value, saved_elsewhere)}
    items = _items_of(value) if depth else {}
    return _replaced(
        value, {key: _described(each, saved_elsewhere, depth - 1) for key, each in items.items()}
    )


def _loaded(saved: Any, live: Any) -> Any:
    if type(saved) is dict and _NESTED in saved:
        if not hasattr(live, "load_state_dict"):
            raise StateError(
                "A `state_dict` held an object that the script has not made. Make it before the run."
            )
        load_state_dict(live, saved[_NESTED])
        return live
    lives = _items_of(live)
    return _replaced(saved, {key: _loaded(each, lives.get(key)) for key, each in _items_of(saved).items()})


def _has_nested(saved: Any, depth: int) -> bool:
    items = _items_of(saved)
    return _NESTED in items or (depth > 0 and any(_has_nested(each, depth - 1) for each in items.values()))


def _items_of(value: Any) -> dict[Any, Any]:
    if type(value) not in (dict, list, tuple) or len(value) > _WIDEST:
        return {}
    return value if type(value) is dict else dict(enumerate(value))


def _replaced(container: Any, items: dict[Any, Any]) -> Any:
    if all(each is container[key] for key, each in items.items()):
        return container
    return items if type(container) is dict else type(container)(items.values())


def _is_an_optimizer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))
