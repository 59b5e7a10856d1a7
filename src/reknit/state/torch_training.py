"""The parts of PyTorch training that no `state_dict` has: gradients, flags, and its libraries' counts."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from reknit.state.heap import instances_of
from reknit.state.holder import Holder, Load, Wanted
from reknit.state.inventory import Inventory, RunPart
from reknit.state.objects import Tree
from reknit.state.tensor import Tensor
from reknit.state.torch_tensors import empty, wrap
from reknit.state.values import Json


def run_parts() -> dict[str, RunPart]:
    _watch_optimizers()
    return {
        "gradients": _Gradients(),
        "flags": _Flags(),
        "accelerate": _Accelerators(),
        "fabric": _FabricScale(),
    }


_have_stepped: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_mark_spent)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mark_spent(optimizer: Any, *arguments: object) -> None:
    """Mark the gradients that a step has used, if the script has shown that it drops those."""
    has_stepped = optimizer in _have_stepped
    _have_stepped.add(optimizer)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                is_new = has_stepped and not hasattr(gradient, "spent_at_version")
                gradient.spent_at_version = gradient._version if is_new else None


class _Gradients(Holder):
    """Saves the gradients that training will still read, as in the middle of an accumulation."""

    def holder(self, inventory: Inventory) -> Holder | None:
        self._optimizers = optimizers = [
            (name, each)
            for name, each in inventory.objects.items()
            if isinstance(each, torch.optim.Optimizer)
        ]
        # An optimizer may train a tensor that belongs to no model, such as a temperature.
        loose = {
            f"{name}[{number}][{place}]": each
            for name, optimizer in optimizers
            for number, group in enumerate(optimizer.param_groups)
            for place, each in enumerate(group["params"])
            if id(each) not in inventory.names
        }
        self._parameters = inventory.parameters | loose
        return self if self._parameters else None

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            gradient = parameter.grad if parameter.is_leaf else None
            if gradient is None or getattr(gradient, "spent_at_version", None) == gradient._version:
                continue
            if gradient.is_sparse:
                tensors[f"{name}/indices"], tensors[f"{name}/values"] = (
                    wrap(gradient._indices()),
                    wrap(gradient._values()),
                )
            else:
                tensors[f"{name}/dense"] = wrap(gradient)
        return [[path, each.dtype, each.shape] for path, each in tensors.items()], tensors

    def load(self, saved: Json, wanted: Wanted) -> Load:
        parameters, made = self._parameters, {}
        for path, dtype, shape in saved:
            like = parameters.get(path.rpartition("/")[0])
            made[path] = empty(dtype, tuple(shape), None if torch.nn.parameter.is_lazy(like) else like)

        def apply() -> None:
            for _, optimizer in self._optimizers:  # Or a scheduler would warn that it steps first.
                optimizer._opt_called = True
            for name, parameter in parameters.items():
                gradient = made.get(f"{name}/dense")
                if (indices := made.get(f"{name}/indices")) is not None:
                    gradient = torch.sparse_coo_tensor(indices, made[f"{name}/values"], parameter.shape)
                parameter.grad = gradient if gradient is None else gradient.to(parameter.device)

        return Load({path: wrap(each) for path, each in made.items()}, apply)


class _Flags:
    """Saves which parameters were frozen or unfrozen in training, and which modules changed their mode.

    Only changes are saved, so that a script that is edited to freeze other layers has its way.
    """

    def __init__(self) -> None:
        self._on_entry: dict[str, bool] = {}

    def holder(self, inventory: Inventory) -> Holder | None:
        # A parameter keeps its flag's history when pruning renames it.
        known = inventory.parameters
        leaves = {
            name if (plain := name.removesuffix("_orig")) in known else plain: each
            for name, each in known.items()
        }
        flags = {name: (each, "requires_grad") for name, each in leaves.items() if each.is_leaf}
        for name, root in inventory.objects.items():
            if isinstance(root, torch.nn.Module):
                flags |= {f"{name}:{path}": (each, "training") for path, each in root.named_modules()}
        self._on_entry |= {name: getattr(*flags[name]) for name in flags.keys() - self._on_entry.keys()}

        def get() -> dict[str, bool]:
            now = {name: getattr(*flag) for name, flag in flags.items()}
            return {name: value for name, value in now.items() if value != self._on_entry[name]}

        def put(changed: dict[str, bool]) -> None:
            for name, flag in flags.items():
                if getattr(*flag) != (value := changed.get(name, self._on_entry[name])):
                    setattr(*flag, value)

        return Tree(get, put) if flags else None


class _Accelerators:
    """Saves where Accelerate is in an accumulation, and its loss scale."""

    def __init__(self) -> None:
        self._found = instances_of("accelerate.accelerator", "Accelerator")

    def holder(self, inventory: Inventory) -> Holder | None:
        own = {id(each) for each in inventory.objects.values()}
        if not (found := [each for each in self._found if own.intersection(map(id, each._optimizers))]):
            return None
        accelerator, scaler = found[0], found[0].scaler

        def get() -> list[Any]:
            return [accelerator.step, scaler and scaler.state_dict(), accelerator.gradient_accumulation_steps]

        def put(saved: list[Any]) -> None:
            accelerator.step = saved[0]
            if saved[2] != accelerator.gradient_accumulation_steps:
                accelerator.step %= saved[2]  # Or its updates would no longer come at the ends of steps.
            if scaler and saved[1]:
                scaler.load_state_dict(saved[1])

        return Tree(get, put)


class _FabricScale:
    """Saves the loss scale of Lightning Fabric, which its optimizers lead to."""

    def holder(self, inventory: Inventory) -> Holder | None:
        optimizers = (each for each in inventory.objects.values() if isinstance(each, torch.optim.Optimizer))
        strategies = (vars(each).get("_strategy") for each in optimizers)
        scalers = (getattr(getattr(each, "precision", None), "scaler", None) for each in strategies)
        scaler = next(filter(None, scalers), None)
        return Tree(scaler.state_dict, scaler.load_state_dict) if scaler and scaler.is_enabled() else None
