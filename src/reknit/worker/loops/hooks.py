"""Reads and sets the script's own hooks on a PyTorch module and on its parameters."""

import sys
from collections import OrderedDict
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops.placeholder import Placeholder

_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


class Hooks(tuple[Any, ...]):
    """Those of one table, whose keys are numbers that differ between processes."""


def hooks_of(module: Any) -> dict[str, Hooks]:
    """Return them by the name of the module's table, or of the parameter."""
    own = vars(module)
    tables = [(name, own[name]) for name in _TABLES if own.get(name)]
    tables += [(name, each._backward_hooks) for name, each in module._parameters.items() if each is not None]
    found = ((name, Hooks(filter(_is_own, table.values()))) for name, table in tables if table)
    return {name: each for name, each in found if each}


def put_hooks(module: Any, name: str, hooks: tuple[Any, ...]) -> None:
    """Keep the newest keys, since the script may have handles of those."""
    owner = module if name in _TABLES else module._parameters[name]
    if name not in _TABLES and owner._backward_hooks is None:
        owner._backward_hooks = OrderedDict()
    elif name == "_backward_hooks" and hooks and module._is_full_backward_hook is None:
        module._is_full_backward_hook = True
    table = getattr(owner, name if name in _TABLES else "_backward_hooks")
    keys = [key for key, each in table.items() if _is_own(each)]
    while len(keys) > len(hooks):
        del table[keys.pop(0)]
    keys += [sys.modules["torch"].utils.hooks.RemovableHandle(table).id for _ in hooks[len(keys) :]]
    table.update(zip(keys, hooks, strict=True))


def _is_own(hook: Any) -> bool:
    return type(hook) is Placeholder or is_own_module(
        getattr(getattr(hook, "func", hook), "__module__", None)
    )
