"""Finds what an optimizer has beside its `state_dict` if it wraps others, as SAM and Lookahead do."""

import dis
import functools
import inspect
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from reknit.state import values
from reknit.state.own_code import is_own_module

_SHARED = "state", "param_groups"
_MOST_WRAPPED = 100


def optimizers_in(optimizer: Any) -> dict[str, Any]:
    """Return it and those that it holds at any depth, each by a path that is empty or ends in a slash."""
    found = [("", optimizer)]
    for path, owner in found:
        for name, value in vars(owner).items():
            if type(value) in (list, tuple, dict) and len(value) <= _MOST_WRAPPED and name not in _SHARED:
                items = value.items() if type(value) is dict else enumerate(value)
                parts = {f"{name}/{key}": each for key, each in items}
            else:
                parts = {name: value}
            for key, each in parts.items():
                if isinstance(each, torch.optim.Optimizer) and all(each is not other for _, other in found):
                    found.append((f"{path}{key}/", each))
    return dict(found)


def is_wrapper(optimizer: Any) -> bool:
    """Return whether its `state_dict` may leave something out. Accelerate's wrapper only passes calls on."""
    members = optimizers_in(optimizer).values()
    if len(members) == 1:
        is_uninitialized = "state" in vars(optimizer) and not _is_initialized(optimizer)
        kind: type = type(optimizer)
        return is_uninitialized or _assigns_attributes(kind)
    states = {id(getattr(each, "state", None)) for each in members}
    return len(states) > 1 or any(is_own_module(type(each).__module__) for each in members)


def usual_state_of(optimizer: Any) -> dict[Any, Any] | None:
    """Return the slots in its `state_dict`, if that works and has PyTorch's form."""
    with suppress(AttributeError, NotImplementedError):
        described = optimizer.state_dict()
        if isinstance(described, dict) and described.keys() >= {*_SHARED}:
            return dict(described["state"])
    return None


class Bare(torch.optim.Optimizer):  # type: ignore[misc]
    """Shares an optimizer's slots and groups, and has PyTorch's own `state_dict` for them."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__([{"params": []}], dict(getattr(optimizer, "defaults", {})))
        self.state = getattr(optimizer, "state", {})
        self.param_groups = getattr(optimizer, "param_groups", [])

    def step(self, closure: Any = None) -> Any:
        """PyTorch patches the `step` of each class, and that of its base class should stay."""
        raise NotImplementedError


@contextmanager
def keeping_containers(optimizer: Any) -> Iterator[None]:
    """Have a load fill the present groups and slots, which a wrapper shares, and not replace them."""
    owners = [vars(each) for each in optimizers_in(optimizer).values()]
    before = [(each, name, each[name]) for each in owners for name in _SHARED if name in each]
    yield
    for owner, name, old in before:
        new = owner[name]
        if type(old) is type(new) and (name == "state" or len(old) == len(new)):
            for kept, loaded in [(old, new)] if name == "state" else zip(old, new, strict=True):
                if kept is not loaded:
                    kept.clear()
                    kept.update(loaded)
            owner[name] = old


def data_of(optimizer: Any) -> dict[str, Any]:
    """Return a wrapper's numbers and tensors, such as a count of steps or slow weights."""
    if not (
        is_wrapper(optimizer) and (is_own_module(type(optimizer).__module__) or "state" in vars(optimizer))
    ):
        return {}
    attributes = vars(optimizer).items()
    return {
        name: each
        for name, each in attributes
        if name not in (*_SHARED, "defaults") and not name.startswith("_optimizer_") and _is_data(each)
    }


def left_out_of(optimizer: Any) -> dict[str, Any]:
    """Return what else the script's own optimizer has, such as statistics by layer."""
    if not is_own_module(type(optimizer).__module__):
        return {}
    known = {*_SHARED, "defaults", "step", *data_of(optimizer)}
    return {
        name: each
        for name, each in vars(optimizer).items()
        if name not in known and name[0] != "_" and not isinstance(each, torch.optim.Optimizer)
    }


def describe(optimizer: Any, saved_elsewhere: Container[int]) -> dict[str, Any]:
    """Return all that a wrapper in a script's variable has, apart from what the state has too."""
    described = {}
    for path, member in optimizers_in(optimizer).items():
        if id(member) not in saved_elsewhere:
            described[f"{path}data"] = data_of(member)
            for name, each in (bare := Bare(member)).state_dict().items():
                if id(getattr(bare, name)) not in saved_elsewhere:
                    described[path + name] = each
    return described


def put(optimizer: Any, described: dict[str, Any]) -> None:
    """Invert `describe`."""
    for path, member in optimizers_in(optimizer).items():
        vars(member).update(described.get(f"{path}data", {}))
        if parts := {name: described[path + name] for name in _SHARED if path + name in described}:
            with keeping_containers(bare := Bare(member)):
                bare.load_state_dict(bare.state_dict() | parts)


@functools.cache
def _assigns_attributes(kind: type) -> bool:
    """Return whether the script's own `step` keeps something beside the slots, such as a count."""
    step = inspect.unwrap(getattr(kind, "step", _is_data))
    is_own = inspect.isfunction(step) and is_own_module(step.__module__)
    instructions = dis.get_instructions(step) if is_own else ()
    return any(each.opname == "STORE_ATTR" and each.argval not in ("data", "grad") for each in instructions)


def _is_initialized(optimizer: Any) -> bool:
    return "_optimizer_state_dict_pre_hooks" in vars(optimizer)


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    if type(value) is dict:
        return all(values.is_plain(key) and _is_data(each) for key, each in value.items())
    is_a_copy = isinstance(value, torch.Tensor) and not (
        value.requires_grad or isinstance(value, torch.nn.Parameter)
    )
    return is_a_copy or type(value) is np.ndarray or values.is_plain(value)
