"""The adapter for the modules, tensors, optimizers and generators of PyTorch."""

import functools
import itertools
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from reknit.errors import StateError
from reknit.state.box import Shape
from reknit.state.generators import Generator
from reknit.state.holder import Holder, Replace
from reknit.state.inventory import Inventory, naming
from reknit.state.objects import Tree
from reknit.state.plain import Plain
from reknit.state.tensor import Tensor
from reknit.state.torch_buffers import mark_added_buffers
from reknit.state.torch_deepspeed import add_wrapper, follow_model
from reknit.state.torch_generators import wrap_generator
from reknit.state.torch_layout import has_fsdp_1, layout_of, names_in, submodules, tensors_of
from reknit.state.torch_optimizers import optimizer_holder
from reknit.state.torch_pruning import add_pruning
from reknit.state.torch_tensors import is_dtensor, wrap

_DDP = torch.nn.parallel.DistributedDataParallel
_FIXED_SHAPES = (
    torch.nn.Module._load_from_state_dict,
    torch.nn.BatchNorm1d._load_from_state_dict,
    torch.nn.InstanceNorm1d._load_from_state_dict,
)


def add(inventory: Inventory, name: str, value: Any, replace: Replace | None) -> bool:
    if isinstance(value, torch.Tensor):
        inventory.put(name, wrap(value))
        inventory.parameters.setdefault(inventory.names.setdefault(id(value), name), value)
    elif isinstance(value, torch.nn.Module):
        (_add_module if inventory.memo is None else _add_known_module)(inventory, name, value)
    elif "deepspeed" in sys.modules and add_wrapper(inventory, name, value):
        pass
    elif isinstance(value, torch.optim.Optimizer):
        inventory.put(name, optimizer_holder(value, inventory))
    elif isinstance(value, torch.Generator):
        inventory.put(name, wrap_generator(value))
    elif isinstance(value, torch.utils.data.DataLoader) and not hasattr(value, "state_dict"):
        raise StateError(
            "a DataLoader cannot say where it is. Take it out of the state, and loop over "
            "`run.batches(loader)`, which keeps its place."
        )
    elif hasattr(value, "next_iter_state") and isinstance(value, torch.utils.data.DataLoader):
        inventory.put(name, _stateful_loader(value))
    else:
        return False
    return True


def global_generators() -> dict[str, Generator]:
    return {"torch": wrap_generator(torch.default_generator)}


class _Walked(NamedTuple):
    """What the walk of a module has added to an inventory."""

    layout: list[object]
    entries: list[Any]
    """They are kept, so that no other tensor gets one's identity."""
    tensors: dict[str, Tensor]
    holders: dict[str, Holder]
    names: dict[int, str]
    parameters: dict[str, Any]


def _add_known_module(inventory: Inventory, name: str, module: Any) -> None:
    """Add a module as the last inventory did, if it still has the same tensors and nothing but those."""
    assert inventory.memo is not None
    modules = submodules(module)
    entries = tensors_of(modules)
    layout, known = layout_of(entries), inventory.memo.take(name)
    if layout is not None:
        layout += names_in(modules)
    parts: list[dict[Any, Any]] = [
        inventory.tensors,
        inventory.holders,
        inventory.names,
        inventory.parameters,
    ]
    if known and known.layout == layout:
        inventory.memo.put(name, known)
        inventory.tensors |= known.tensors
        inventory.holders |= known.holders
        inventory.names |= known.names | inventory.names
        inventory.parameters |= known.parameters
        return
    sizes = list(map(len, parts))
    described = _add_module(inventory, name, module)
    own = set(map(id, entries))
    is_plain = all(map(_only_lists_its_tensors, modules)) and own.issuperset(map(id, described.values()))
    if layout is not None and is_plain:
        added = (
            dict(itertools.islice(part.items(), size, None)) for part, size in zip(parts, sizes, strict=True)
        )
        inventory.memo.put(name, _Walked(layout, entries, *added))


def _add_module(inventory: Inventory, name: str, module: Any) -> dict[str, Any]:
    """Add a module, and return its `state_dict`."""
    if "deepspeed" in sys.modules and any(hasattr(each, "ds_id") for each in module.parameters()):
        raise StateError("reknit does not support DeepSpeed's ZeRO 3. Use stage 2, or `fully_shard`.")
    with _with_whole_weights(module):
        entries: dict[str, Any] = module.state_dict(keep_vars=True)
    wrappers = [each for each in module.modules() if _spans_all_ranks(each)]
    replicated, broadcast = _replicated_parameters(wrappers), _broadcast_buffers(wrappers)
    for key, value in entries.items():
        full_name = f"{name}/{_without_wrappers(module, key)}"
        with naming(full_name):
            if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
                get, put = functools.partial(entries.get, key), functools.partial(entries.__setitem__, key)
                inventory.put(full_name, Tree(get, put))
            elif torch.nn.parameter.is_lazy(value):
                inventory.names.setdefault(id(value), full_name)
            elif (first := inventory.names.setdefault(id(value), full_name)) in inventory.tensors:
                inventory.put(full_name, inventory.tensors[first])  # Tied weights are copied once.
            else:
                tensor = wrap(value, "replicated" if id(value) in replicated else "per-rank")
                tensor.is_statistic = id(value) in broadcast
                inventory.put(full_name, tensor)
            if isinstance(value, torch.nn.Parameter):
                inventory.parameters.setdefault(inventory.names[id(value)], value)
    _add_unshaped(inventory, name, module, entries)
    owners = {
        f"{name}/{_without_wrappers(module, f'{path}.' if path else '')}": each
        for path, each in module.named_modules()
        if isinstance(each._parameters, dict)  # TorchScript's cannot change.
    }
    for prefix, owner in owners.items():
        if owner._parameters:
            add_pruning(inventory, prefix, owner)
    if inventory.is_of_a_run:
        mark_added_buffers(inventory, owners)
    inner = module.module if isinstance(module, _DDP) else module
    if configs := getattr(inner, "peft_config", None):  # An export needs them to merge the adapter.
        texts = {key: json.dumps(each.to_dict(), default=_as_json) for key, each in configs.items()}
        inventory.put(f".peft/{name}", Plain(texts, lambda restored: None))
    inventory.after_restore.append(functools.partial(_load, module, entries))
    if "deepspeed" in sys.modules:
        inventory.after_restore.append(functools.partial(follow_model, inventory))
    return entries


def _load(module: Any, entries: dict[str, Any]) -> None:
    """The tensors are restored in place. This is for hooks, extra state and entries that were copies."""
    with _with_whole_weights(module):
        module.load_state_dict(entries)


@contextmanager
def _with_whole_weights(module: Any) -> Iterator[None]:
    """Have FSDP 1 gather its weights on every rank, whatever the script has chosen for its own files."""
    with ExitStack() as stack:
        if has_fsdp_1(module):
            fsdp: Any = sys.modules["torch.distributed.fsdp"]
            warnings.filterwarnings("ignore", r"FSDP\.state_dict_type", FutureWarning)
            whole = fsdp.StateDictType.FULL_STATE_DICT
            stack.enter_context(fsdp.FullyShardedDataParallel.state_dict_type(module, whole))
        yield


def _only_lists_its_tensors(module: Any) -> bool:
    """Return whether `state_dict` does no work of its own. FSDP2's hook only reshards."""
    kind, usual = type(module), torch.nn.Module
    is_inherited = (
        kind.state_dict is usual.state_dict and kind._save_to_state_dict is usual._save_to_state_dict
    )
    return is_inherited and (not module._state_dict_pre_hooks or any(map(is_dtensor, module.parameters())))


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _add_unshaped(inventory: Inventory, name: str, module: Any, entries: dict[str, Any]) -> None:
    """List the lazy parameters, and the buffers that are empty or that their module resizes on loading."""

    def make(owner: Any, key: str, own_key: str, dtype: str, shape: Shape) -> Tensor:
        live = getattr(owner, own_key)
        is_lazy = torch.nn.parameter.is_lazy(live)
        if live is not None and not is_lazy and tuple(live.shape) == shape:
            return wrap(live)
        device = live if live is not None else next(module.parameters(), torch.empty(0))
        entries[key] = new = torch.empty(shape, dtype=getattr(torch, dtype), device=device.device)
        if not is_lazy:  # A lazy module takes its shapes from `load_state_dict`.
            inventory.after_restore.insert(0, lambda: setattr(owner, own_key, new.clone()))
        return wrap(new)

    for path, owner in module.named_modules():
        resizes = type(owner)._load_from_state_dict not in _FIXED_SHAPES
        for own_key, value in itertools.chain(owner._parameters.items(), owner._buffers.items()):
            is_buffer = own_key in owner._buffers and own_key not in owner._non_persistent_buffers_set
            if torch.nn.parameter.is_lazy(value) or (
                is_buffer and (value is None or resizes or not value.numel())
            ):
                key = f"{path}.{own_key}" if path else own_key
                inventory.unshaped[f"{name}/{_without_wrappers(module, key)}"] = functools.partial(
                    make, owner, key, own_key
                )


def _stateful_loader(loader: Any) -> Tree:
    """Save torchdata's loader so that neither a save nor a restore draws from the global generator."""

    def put(saved: Any) -> None:
        loader.load_state_dict(saved or {})
        if saved:  # This makes the iterator that `iter` will return, before the generators are restored.
            loader.state_dict()

    return Tree(lambda: None if loader._iterator is None else loader.state_dict(), put, "iterator")


def _spans_all_ranks(module: Any) -> bool:
    """Return whether it is a DDP wrapper over all ranks. The script may have closed the process group."""
    if not (isinstance(module, _DDP) and torch.distributed.is_initialized()):
        return False
    return bool(module.process_group.size() == torch.distributed.get_world_size())


def _replicated_parameters(wrappers: list[Any]) -> set[int]:
    return {
        id(parameter)
        for ddp in wrappers
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore and not is_dtensor(parameter)
    }


def _broadcast_buffers(wrappers: list[Any]) -> set[int]:
    """Return the ids of the buffers that DDP replaces with rank 0's before each step."""
    return {id(buffer) for ddp in wrappers if ddp.broadcast_buffers for buffer in ddp.modules_buffers}


def _without_wrappers(module: Any, key: str) -> str:
    """Return `key` without what parallel wrappers and `torch.compile` add. A user's own `module` stays."""
    kept, engine = [], getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", _DDP)
    for part in key.split("."):
        is_parallel = part == "module" and isinstance(module, (_DDP, torch.nn.DataParallel, engine))
        if not is_parallel and part not in ("_orig_mod", "_fsdp_wrapped_module"):
            kept.append(part)
        module = getattr(module, part, None)
    return ".".join(kept)
