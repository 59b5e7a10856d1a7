"""Says which members of a PyTorch module or tensor may hold state beside its `state_dict`."""

import sys
import types
from collections.abc import Container
from typing import Any

from reknit.worker.loops import contents, layers
from reknit.worker.loops.hooks import hooks_of
from reknit.worker.loops.objects import Step, has_own_base, is_its_method

_OF_LIBRARIES = "spent_at_version", "grad_sample", "summed_grad"
_WITH_TRAINING_STATE = "peft.tuners.adalora."
"""Its layers keep the importance of each rank, which no `state_dict` has."""


def members_of_tensor(tensor: Any, *, is_in_state: bool = False) -> dict[Step, Any]:
    """Return the attributes that the script has given it, such as a mask, and a gradient that is pending."""
    own = getattr(tensor, "__dict__", {}).items()
    found: dict[Step, Any] = {
        ("attribute", name): each for name, each in own if name[0] != "_" and name not in _OF_LIBRARIES
    }
    gradient: Any = tensor.grad if getattr(tensor, "is_leaf", False) and not is_in_state else None
    if contents.is_tensor(gradient) and getattr(gradient, "spent_at_version", None) != gradient._version:
        found["gradient", "grad"] = gradient
    return found


def members_of_module(module: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return what a PyTorch module has beside its tensors, such as a temperature or a metric's totals."""
    kind: Any = type(module)
    own, is_the_scripts = vars(module), has_own_base(kind)
    found: dict[Step, Any] = layers.parts_of(module, is_the_scripts=is_the_scripts)
    found |= {("submodule", name): each for name, each in module._modules.items()}
    is_bare = not (module._modules or module._parameters or kind.__module__.startswith("torch."))
    is_metric = is_bare or "_reductions" in own
    is_open = is_metric or is_the_scripts or kind.__module__.startswith(_WITH_TRAINING_STATE)
    # A number may say how much of a buffer is filled that is in no checkpoint, as with rotary embeddings.
    has_cache = bool(module._non_persistent_buffers_set) and not is_the_scripts
    carried = layers.carried_attributes(kind)
    # What it carries from call to call may be part of a cache, which must come back whole.
    has_private_state = any(name[0] == "_" and _is_numeric(own.get(name)) for name in carried)
    for name in sorted(own.keys() - layers.built_in_attributes()):
        if is_its_method(module, name, each := own[name]):
            continue
        is_kept = (
            _is_of_floats(each) or name in assigned or (is_open and not (has_cache and type(each) is int))
        )
        is_trained = contents.is_tensor(each) and getattr(each, "requires_grad", None) is True
        is_named = has_private_state or name in layers.names_in_methods(kind)
        is_visible = is_metric or name[0] != "_" or (is_named and type(each) is not bool)
        if (is_trained or (is_kept and is_visible)) and (name in carried or not _is_from_a_batch(each)):
            found["attribute", name] = each
    found |= {
        ("parameter", name): each for name, each in module._parameters.items() if members_of_tensor(each)
    }
    if any(step[0] == "hooks" for step in found):
        found |= {("hook_owner", index): each for index, each in enumerate(owners_of_hooks(module))}
    return found


def _is_numeric(value: Any) -> bool:
    return type(value) in (int, float, tuple) or contents.is_tensor(value)


def _is_of_floats(value: Any) -> bool:
    """Return whether it is a float or a dict of them, such as the scale of each LoRA adapter."""
    return type(value) is float or (type(value) is dict and set(map(type, value.values())) == {float})


def owners_of_hooks(module: Any) -> list[Any]:
    """Return the script's objects and closures that a module calls, which the loop need not name."""
    hooks = [each for table in hooks_of(module).values() for each in table]
    return [each.__self__ if type(each) is types.MethodType else each for each in hooks]


def _is_from_a_batch(value: Any) -> bool:
    """Return whether it is what `forward` notes of its input, and will note again."""
    torch = sys.modules["torch"]
    if type(value) in (torch.Size, torch.device, torch.dtype):
        return True
    try:
        return contents.is_tensor(value) and getattr(value, "grad_fn", None) is not None
    except RuntimeError:  # It is a view of a parameter that has changed since, as under FSDP 1.
        return True
