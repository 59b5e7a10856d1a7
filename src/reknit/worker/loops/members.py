"""Says which members of a script's objects may hold training state."""

import inspect
import sys
from collections.abc import Container
from typing import Any

from reknit.state.keras_kinds import is_a
from reknit.state.own_code import is_own_module
from reknit.worker.loops import contents, libraries
from reknit.worker.loops.code_members import CODE, members_of_code
from reknit.worker.loops.containers import items_of, plain_copy
from reknit.worker.loops.objects import (
    Step,
    attributes_of,
    is_a_generator,
    is_iterator_of_a_loader,
    is_own,
    is_part_of_a_loader,
)
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.process_objects import shared_contents
from reknit.worker.loops.tf_members import (
    is_tensorflows,
    is_tf_module,
    is_tracked,
    members_of_layer,
    without_wrapper,
)
from reknit.worker.loops.torch_members import members_of_module, members_of_tensor

_LINKS = "dataset", "sampler", "batch_sampler", "transform", "collate_fn"


def members_of(value: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return what to look at in a value. `assigned` has the attribute names that the script assigns."""
    kind = type(value)
    if issubclass(kind, CODE):
        return members_of_code(value, assigned)
    if is_tracked(value):
        return members_of(without_wrapper(value), assigned)
    if contents.is_tensor(value):
        return members_of_tensor(value)
    found = items_of(plain, assigned) if type(plain := plain_copy(value)) in contents.CONTAINERS else {}
    if issubclass(kind, tuple) and kind is not tuple:
        found = items_of(tuple(tuple.__iter__(value)), assigned)
    if kind in contents.CONTAINERS or kind is Placeholder:
        return found
    found |= shared_contents(value) or _attributes_to_keep(value, assigned)
    return found | {("class", "__class__"): kind} if is_own_module(kind.__module__) else found


def members_beside_state_dict(value: Any) -> dict[Step, Any]:
    """Return the numbers and containers that the script's own `state_dict` does not name."""
    if isinstance(value, getattr(sys.modules.get("torch.optim"), "Optimizer", ())):
        from reknit.state.torch_wrappers import left_out_of

        return {("attribute", name): each for name, each in left_out_of(value).items()}
    methods = [getattr(type(value), name, None) for name in ("state_dict", "load_state_dict")]
    own = [each for each in methods if inspect.isfunction(each) and is_own_module(each.__module__)]
    named = {name for each in own for name in (*each.__code__.co_names, *each.__code__.co_consts)}
    attributes = attributes_of(value) if len(own) == len(methods) else {}
    is_whole = named & {"__dict__", "vars", "super"} or "param_groups" in attributes
    if is_whole or hasattr(type(value), "__iter__") or libraries.holds_a_resource(attributes):
        return {}
    return {
        ("attribute", name): each
        for name, each in attributes.items()
        if name not in named
        and name[0] != "_"
        and (is_a_generator(each) or contents.survey(each, ()).is_data)
    }


def _attributes_to_keep(value: Any, assigned: Container[str]) -> dict[Step, Any]:
    torch: Any = sys.modules.get("torch")
    kind = type(value)
    attributes = attributes_of(value)
    if torch and issubclass(kind, torch.nn.Module):
        return members_of_module(value, assigned)
    if "base_dataloader" in attributes and "iteration" in attributes:
        names = attributes.keys() & {"iteration", "synchronized_generator"}  # Accelerate shuffles by these.
        return {("attribute", name): attributes[name] for name in sorted(names)}
    if is_tf_module(value):
        if is_a(value, "Layer"):
            return members_of_layer(value, assigned)
        attributes = {name: each for name, each in attributes.items() if not is_tensorflows(name, each)}
    elif is_part_of_a_loader(value):
        # The rest may be a cache, and the pass over the loader keeps a sampler's counters.
        is_sampler = issubclass(kind, torch.utils.data.Sampler)
        attributes = {
            name: each
            for name, each in attributes.items()
            if (
                name in assigned or name in _LINKS or type(each) is float or _keeps_a_place(value, name, each)
            )
            and not (is_sampler and type(each) is int)
        }
        if "batch_sampler" in attributes:  # The run may have put in one of its own, which is no change.
            batches = attributes["batch_sampler"]
            attributes["batch_sampler"] = getattr(batches, "stands_in_for", batches)
    elif not is_own(kind):
        attributes = libraries.attributes_to_keep(value, attributes, assigned, is_a_generator)
    return {("attribute", name): each for name, each in attributes.items()}


def _keeps_a_place(part: Any, name: str, value: Any) -> bool:
    """A loader of the script's own class may draw all its passes from one iterator."""
    return is_a_generator(value) or (
        is_own(type(part)) and name != "_iterator" and is_iterator_of_a_loader(value)
    )


def data_of(part: Any) -> dict[str, Any]:
    """Return the tensors and lists of a dataset or a sampler, such as its labels or its indices."""
    public = {name: each for name, each in attributes_of(part).items() if not name.startswith("_")}
    return {
        name: each for name, each in public.items() if type(each) in (list, tuple) or contents.is_tensor(each)
    }
