"""Tells quickly whether a module or a tensor is built as before, so that its last walk can be reused."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

_PLAIN = torch.Tensor, torch.nn.Parameter


def submodules(root: Any) -> list[Any]:
    """Return a module and all below it. PyTorch's own walk also makes names, and takes ten times as long."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def tensors_of(modules: Iterable[Any]) -> list[Any]:
    """Return the modules' own parameters and persistent buffers."""
    return [
        tensor
        for module in modules
        for tensors in (module._parameters, module._buffers)
        for name, tensor in tensors.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]


def has_fsdp_1(value: object) -> bool:
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return isinstance(value, torch.nn.Module) and any(isinstance(each, wrapper) for each in submodules(value))


def names_in(modules: Iterable[Any]) -> list[object]:
    """Return what changes when a module is replaced, or a tensor or a module gets another name."""
    return [
        (
            module,
            *module._modules,
            *module._parameters,
            *[name for name, buffer in module._buffers.items() if buffer is not None],
            *module._non_persistent_buffers_set,
        )
        for module in modules
    ]


def layout_of(tensors: Iterable[Any]) -> list[object] | None:
    """Return what changes when a tensor is replaced, moved, reshaped or frozen, if that can be told."""
    layout: list[object] = []
    for each in tensors:
        local: Any = each if type(each) in _PLAIN else getattr(each, "_local_tensor", None)
        if type(local) not in _PLAIN or local.layout is not torch.strided or local.is_nested:
            return None
        layout.append(
            (id(each), local.data_ptr(), local.dtype, local.shape, local.stride(), each.requires_grad)
        )
    return layout
