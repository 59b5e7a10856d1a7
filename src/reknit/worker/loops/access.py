"""Follows a step from an object to one of its members, to read, assign or delete that."""

import functools
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops import layers
from reknit.worker.loops.code_members import LINKS
from reknit.worker.loops.objects import ABSENT, attributes_of, slots_of
from reknit.worker.loops.tf_members import sublayers
from reknit.worker.loops.torch_members import owners_of_hooks


def member(owner: Any, how: str, name: Any) -> tuple[Any, Callable[[Any], object]]:
    """Return the member that a step leads to, or `ABSENT`, and a function that assigns it."""
    found: Any = ABSENT
    assign: Callable[[Any], object] = _ignore
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if how == "attribute" and issubclass(type(owner), type):
            return vars(owner).get(name, ABSENT), functools.partial(setattr, owner, name)
        if how == "attribute" and name in slots_of(type(owner)):
            return attributes_of(owner).get(name, ABSENT), functools.partial(object.__setattr__, owner, name)
        if how == "attribute":
            return vars(owner).get(name, ABSENT), functools.partial(vars(owner).__setitem__, name)
        if how == "submodule":
            return sublayers(owner)[name] if type(name) is int else owner.get_submodule(name), _ignore
        if how in ("layer", "buffer", "hooks"):
            return layers.part_of(owner, how, name)
        if how == "global":
            return member(sys.modules[name[0]] if is_own_module(name[0]) else None, "attribute", name[1])
        if how == "hook_owner":
            return owners_of_hooks(owner)[name], _ignore
        if how == "class":
            return type(owner), _ignore
        if how == "link":
            return getattr(owner, name) if name in LINKS else ABSENT, _ignore
        if how == "shared":
            return owner.value, functools.partial(setattr, owner, "value")
        if how == "gradient":
            return owner.grad, functools.partial(setattr, owner, "grad")
        if how == "base":
            return owner.__bases__[name], _ignore
        if how == "parameter":
            return owner._parameters[name], _ignore
        if how == "entry":
            name = list(owner)[name]
        if how == "cell":
            cell = owner.__closure__[owner.__code__.co_freevars.index(name)]
            return cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
        if isinstance(owner, dict):  # A `defaultdict` must not gain the key.
            return dict.get(owner, name, ABSENT), functools.partial(owner.__setitem__, name)
        if isinstance(owner, list | deque) and name < len(owner):
            assign = functools.partial(owner.__setitem__, name)
        found = owner[name]
    return found, assign


def remove(owner: Any, how: str, name: Any) -> None:
    """Take away a member that the loop had deleted."""
    with suppress(AttributeError, LookupError, TypeError):
        if how == "hooks":
            member(owner, how, name)[1](())
        elif how == "layer":
            del owner._modules[name]
        elif how == "item" and isinstance(owner, dict):
            del owner[name]
        elif how == "attribute":
            delattr(owner, name)


def is_removed(owner: Any, how: str, name: Any) -> bool:
    if how == "layer":
        return name not in owner._modules
    if how == "hooks":
        return not member(owner, how, name)[0]
    is_named = how == "attribute" or (how == "item" and isinstance(owner, dict))
    return is_named and member(owner, how, name)[0] is ABSENT


def _ignore(value: Any) -> object:
    return None
