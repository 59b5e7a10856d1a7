"""Gives a module the form that `torch.nn.utils.prune` had given it when a checkpoint was made.

Pruning renames `weight` to `weight_orig`, and adds `weight_mask`. The parameter stays the same object, so
optimizers and DDP need no change.
"""

import functools
import sys
import weakref
from collections.abc import Container
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch

from reknit.state.inventory import RUN_PARTS, Inventory
from reknit.state.objects import Tree
from reknit.state.tensor import Tensor
from reknit.state.values import Json

_first_names: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
"""The names of each module's parameters, in order, when it was first part of a state."""
_with_history: weakref.WeakSet[Any] = weakref.WeakSet()
_restored: weakref.WeakSet[Any] = weakref.WeakSet()


def add_pruning(inventory: Inventory, prefix: str, module: Any) -> None:
    """Add what pruning does to a module's own parameters, whose names in the state begin with `prefix`."""
    first, names = _first_names.setdefault(module, list(module._parameters)), list(module._parameters)
    history = f"{RUN_PARTS}/pruning/{prefix.rstrip('./')}"
    is_moved = names != first and set(map(_plain, names)) == set(map(_plain, first))
    if is_moved or _hooks_of(module) or module in _with_history:
        _with_history.add(module)
        inventory.put(history, _History(module))
    inventory.reshapers.append(functools.partial(_reshape, module, prefix, history, inventory.is_of_a_run))


class _History(Tree):
    """Saves the parameters' order, in which a norm is summed, and the pruned weights of the last `forward`.

    The next pruning ranks those weights, though the optimizer has stepped since.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(self._read, self._write)
        self._module = module

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        encoded, tensors = super().dump()
        for each in tensors.values():
            each.is_statistic = True  # One rank may have validated alone.
        return encoded, tensors

    def _read(self) -> dict[str, Any]:
        weights = {name: getattr(self._module, name) for name in sorted(_hooks_of(self._module))}
        return {
            "order": list(self._module._parameters),
            "weights": {name: each.detach() for name, each in weights.items()},
            "in_graph": [name for name, each in weights.items() if each.requires_grad],
        }

    def _write(self, saved: dict[str, Any]) -> None:
        module = self._module
        _put_in_order(module, saved["order"])
        for name, key in _hooks_of(module).items():
            with torch.set_grad_enabled(name in saved["in_graph"]):
                module._forward_pre_hooks[key](module, ())
            if name in saved["weights"]:
                getattr(module, name).data.copy_(saved["weights"][name])


def _reshape(
    module: Any,
    prefix: str,
    history: str,
    is_of_a_run: bool,
    saved: Container[str],
    wanted: Container[str],
    undo: ExitStack,
) -> bool:
    if is_of_a_run and "torch.nn.utils.prune" in sys.modules:
        _restored.add(module)
        _allow_removing_again()
    hooks, first = _hooks_of(module), _first_names[module]
    to_prune = [
        name
        for name, each in module._parameters.items()
        if each is not None and f"{prefix}{name}_orig" in wanted and f"{prefix}{name}_mask" in wanted
        if f"{name}_orig" not in module._parameters
    ]

    def may_remove(name: str) -> bool:
        """Return False for the pruning with which a script begins to train, since that is its intent."""
        is_from_training = is_of_a_run and (name in first or history in saved)
        return is_from_training or hasattr(module._forward_pre_hooks[hooks[name]], "is_from_a_restore")

    to_remove = [name for name in hooks if f"{prefix}{name}" in wanted and may_remove(name)]
    if not (to_prune or to_remove or (history in saved) != (module in _with_history)):
        return False
    for part in vars(module), module._parameters, module._buffers, module._forward_pre_hooks:
        undo.callback(_refill, part, dict(part))
    for name in to_prune:
        from torch.nn.utils import prune

        prune.Identity.apply(module, name).is_from_a_restore = True
    for name in to_remove:  # `prune.remove` would change the values, before the restore is sure to succeed.
        del module._forward_pre_hooks[hooks[name]], module._buffers[f"{name}_mask"], vars(module)[name]
        module._parameters[name] = module._parameters.pop(f"{name}_orig")
    if history in saved:
        _with_history.add(module)
    elif is_of_a_run and not _hooks_of(module):
        _put_in_order(module, first)
    return True


@functools.cache
def _allow_removing_again() -> None:
    """A restart runs the top of an epoch again, whose `prune.remove` would find nothing and raise."""
    remove = sys.modules["torch.nn.utils.prune"].remove
    original = FunctionType(remove.__code__, remove.__globals__)

    def remove_once(module: Any, name: str, *, original: Any = None, restored: Any = None) -> Any:
        return module if module in restored and name in module._parameters else original(module, name)

    # The function itself is changed, since the script may have imported it by name.
    remove.__code__, remove.__kwdefaults__ = (
        remove_once.__code__,
        {"original": original, "restored": _restored},
    )


def _hooks_of(module: Any) -> dict[str, int]:
    """Return the key of the hook for each pruned parameter."""
    kind = getattr(sys.modules.get("torch.nn.utils.prune"), "BasePruningMethod", ())
    hooks = module._forward_pre_hooks.items()
    return {hook._tensor_name: key for key, hook in hooks if issubclass(type(hook), kind)}


def _put_in_order(module: Any, names: list[str]) -> None:
    for name in names:
        if name in module._parameters:
            module._parameters[name] = module._parameters.pop(name)


def _plain(name: str) -> str:
    return name.removesuffix("_orig")


def _refill(part: dict[Any, Any], content: dict[Any, Any]) -> None:
    part.clear()
    part.update(content)
