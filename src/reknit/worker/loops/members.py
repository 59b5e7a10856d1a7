"""Says which members of a script's objects may hold training state, and reads and assigns them."""

import argparse
import array
import copy
import enum
import functools
import inspect
import itertools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from reknit.state.generators import standard_generator
from reknit.state.keras_kinds import is_a
from reknit.state.own_code import is_own_module
from reknit.state.values import is_plain
from reknit.worker.loops import contents, layers, libraries
from reknit.worker.loops.code_members import CODE, LINKS, members_of_code
from reknit.worker.loops.hooks import hooks_of
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.process_objects import is_a_proxy, shared_contents

Step = tuple[
    Literal[
        "attribute",
        "item",
        "submodule",
        "layer",
        "buffer",
        "hooks",
        "hook_owner",
        "cell",
        "entry",
        "shared",
        "gradient",
        "parameter",
        "link",
        "class",
        "base",
        "global",
    ],
    Any,
]

ABSENT = object()

_LINKS = "dataset", "sampler", "batch_sampler", "transform", "collate_fn"
_OF_LIBRARIES = "spent_at_version", "grad_sample", "summed_grad"
_TF_WRAPPERS = "ListWrapper", "_DictWrapper", "_TupleWrapper"
_WITH_TRAINING_STATE = "peft.tuners.adalora."
"""Its layers keep the importance of each rank, which no `state_dict` has."""
_MOST_WALKED, _MOST_OBJECTS, _LEVELS = 1000, 10_000, 3
_BASES = OrderedDict, dict, list, deque, set


def members_of(value: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return what to look at in a value. `assigned` has the attribute names that the script assigns."""
    kind = type(value)
    if issubclass(kind, CODE):
        return members_of_code(value, assigned)
    if is_tracked(value):
        return members_of(_without_wrapper(value), assigned)
    if contents.is_tensor(value):
        return members_of_tensor(value)
    found = _items_of(plain, assigned) if type(plain := plain_copy(value)) in contents.CONTAINERS else {}
    if issubclass(kind, tuple) and kind is not tuple:
        found = _items_of(tuple(tuple.__iter__(value)), assigned)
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
        if name not in named and name[0] != "_" and (_is_generator(each) or contents.survey(each, ()).is_data)
    }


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


def plain_copy(value: Any) -> Any:
    """Return the items of a list or a dict of another class in a plain one, or else the value itself."""
    kind = type(value)
    if kind is array.array:
        return value.typecode, value.tobytes()
    if kind in contents.CONTAINERS or not issubclass(kind, _BASES) or is_tracked(value):
        return value
    base: Any = next(each for each in _BASES if issubclass(kind, each))
    if base is deque:
        return deque(deque.__iter__(value), value.maxlen)
    return base(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def put_items(value: Any, items: Any) -> None:
    """Invert `plain_copy` in place, without the methods of a subclass."""
    if type(value) is array.array:
        value[:] = array.array(*items)
        return
    base: Any = next(each for each in _BASES if isinstance(value, each))
    base.clear(value)
    if issubclass(base, dict):
        for key, each in items.items():
            base.__setitem__(value, key, each)
    else:
        (base.update if base is set else base.extend)(value, items)


def _items_of(value: Any, assigned: Container[str]) -> dict[Step, Any]:
    if not is_walked(value, assigned):
        return {}
    if not isinstance(value, dict):
        return {("item", at): each for at, each in enumerate(value)}
    return {
        ("item", key) if is_plain(key) else ("entry", at): each
        for at, (key, each) in enumerate(value.items())
    }


def _attributes_to_keep(value: Any, assigned: Container[str]) -> dict[Step, Any]:
    torch: Any = sys.modules.get("torch")
    kind = type(value)
    attributes = attributes_of(value)
    if torch and issubclass(kind, torch.nn.Module):
        return _members_of_module(value, assigned)
    if "base_dataloader" in attributes and "iteration" in attributes:
        names = attributes.keys() & {"iteration", "synchronized_generator"}  # Accelerate shuffles by these.
        return {("attribute", name): attributes[name] for name in sorted(names)}
    if is_tf_module(value):
        if is_a(value, "Layer"):
            return _members_of_layer(value, assigned)
        attributes = {name: each for name, each in attributes.items() if not _is_tensorflows(name, each)}
    elif is_part_of_a_loader(value):
        # The rest may be a cache, and the pass over the loader keeps a sampler's counters.
        is_sampler = issubclass(kind, torch.utils.data.Sampler)
        attributes = {
            name: each
            for name, each in attributes.items()
            if (name in assigned or name in _LINKS or type(each) is float or _is_generator(each))
            and not (is_sampler and type(each) is int)
        }
        if "batch_sampler" in attributes:  # The run may have put in one of its own, which is no change.
            batches = attributes["batch_sampler"]
            attributes["batch_sampler"] = getattr(batches, "stands_in_for", batches)
    elif not is_own(kind):
        attributes = libraries.attributes_to_keep(value, attributes, assigned, _is_generator)
    return {("attribute", name): each for name, each in attributes.items()}


def data_of(part: Any) -> dict[str, Any]:
    """Return the tensors and lists of a dataset or a sampler, such as its labels or its indices."""
    public = {name: each for name, each in attributes_of(part).items() if not name.startswith("_")}
    return {
        name: each for name, each in public.items() if type(each) in (list, tuple) or contents.is_tensor(each)
    }


def has_items(value: Any) -> bool:
    """Return whether it is a container that is small enough to be looked at item by item."""
    kind = type(value)
    if kind in contents.MAPPINGS or (issubclass(kind, dict) and is_own(kind)):
        return len(value) <= contents.MOST_KEYS
    return kind in (list, tuple, deque) and len(value) <= contents.MOST_ELEMENTS


def is_walked(value: Any, assigned: Container[str]) -> bool:
    """Return whether each item of a container is a leaf. In a large one that would cost too much."""
    if has_items(value) or type(value) in (set, frozenset) or len(value) > _MOST_WALKED:
        return has_items(value)
    return holds_changing_objects(value, assigned)


def holds_changing_objects(
    container: Any, assigned: Container[str], depth: int = _LEVELS, is_in_an_object: bool = False
) -> bool:
    """Return whether it has objects that code may change, unlike a dataset's. One of each class tells."""
    items = itertools.islice(container.values() if isinstance(container, dict) else container, _MOST_OBJECTS)
    return any(
        _may_change(each, assigned, depth, is_in_an_object)
        for each in {type(each): each for each in items}.values()
    )


def _may_change(value: Any, assigned: Container[str], depth: int, is_in_an_object: bool) -> bool:
    kind: Any = type(value)
    if is_a_proxy(value):
        return False
    if kind is Placeholder or _is_generator(value) or hasattr(kind, "state_dict") or issubclass(kind, CODE):
        return True
    if issubclass(kind, (*_BASES, tuple)):
        return bool(depth) and holds_changing_objects(value, assigned, depth - 1, is_in_an_object)
    attributes = attributes_of(value) if is_own(kind) or libraries.is_open(kind) else {}
    is_nested = is_in_an_object and not issubclass(kind, enum.Enum)
    is_assigned = any(name in assigned for name in attributes)
    if is_own(kind) and (is_nested or is_assigned or _assigns_attributes(kind)):
        return True
    return bool(depth) and holds_changing_objects(attributes, assigned, depth - 1, True)


@functools.lru_cache(1024)
def _assigns_attributes(kind: type) -> bool:
    methods = [each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)]
    return any(assigned_attributes(each.__code__) for each in methods if "init" not in each.__name__)


def is_tf_module(value: Any) -> bool:
    """Return whether it is a `tf.Module` or a Keras layer, of which the state has only the variables."""
    kind = getattr(sys.modules.get("tensorflow"), "Module", None)
    return kind is not None and (issubclass(type(value), kind) or is_a(value, "Layer"))


def is_tracked(value: Any) -> bool:
    """Return whether it is the wrapper that a `tf.Module` puts around a list, a dict or a tuple."""
    return type(value).__name__ in _TF_WRAPPERS and hasattr(type(value), "_trackable_children")


def untracked(value: Any) -> Any:
    """Return a copy of TensorFlow's wrappers, as plain containers."""
    if not is_tracked(value):
        return value
    if isinstance(plain := _without_wrapper(value), dict):
        plain.update({key: untracked(each) for key, each in plain.items()})
        return plain
    return type(plain)(map(untracked, plain)) if type(plain) in (list, tuple) else plain


def _without_wrapper(value: Any) -> Any:
    return list(value) if isinstance(value, list) else copy.copy(value.__wrapped__)


def _is_tensorflows(name: str, value: Any) -> bool:
    if name.startswith(("_self_", "_tf_")):
        return True
    is_foreign = type(value).__module__.partition(".")[0] in ("tensorflow", "keras", "tf_keras")
    return is_foreign and not (is_tf_module(value) or is_tracked(value) or contents.is_tensor(value))


def is_part_of_a_loader(value: Any) -> bool:
    data: Any = sys.modules.get("torch.utils.data")
    return bool(data and issubclass(type(value), data.Dataset | data.Sampler | data.DataLoader))


def is_iterator_of_a_loader(value: object) -> bool:
    kind = getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", ())
    return issubclass(type(value), kind)


def _is_generator(value: Any) -> bool:
    return bool(standard_generator(value)) or isinstance(
        value, getattr(sys.modules.get("torch"), "Generator", ())
    )


def attributes_of(value: Any) -> dict[str, Any]:
    own = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    attributes = {name: each for name, each in own.items() if not is_a_proxy(each)}
    if types.MethodType in map(type, attributes.values()):  # A step record looks at hundreds of attributes.
        attributes = {
            name: each for name, each in attributes.items() if not _is_its_method(value, name, each)
        }
    for name in _slots_of(type(value)):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return attributes


def _is_its_method(owner: Any, name: str, value: Any) -> bool:
    """Return whether an attribute only repeats the class's, as `forward` does once a wrapper is undone."""
    if type(value) is not types.MethodType or value.__self__ is not owner:
        return False
    return value.__func__ is getattr(type(owner), name, None)


def member(owner: Any, how: str, name: Any) -> tuple[Any, Callable[[Any], object]]:
    """Return the member that a step leads to, or `ABSENT`, and a function that assigns it."""
    found: Any = ABSENT
    assign: Callable[[Any], object] = _ignore
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if how == "attribute" and issubclass(type(owner), type):
            return vars(owner).get(name, ABSENT), functools.partial(setattr, owner, name)
        if how == "attribute" and name in _slots_of(type(owner)):
            return attributes_of(owner).get(name, ABSENT), functools.partial(object.__setattr__, owner, name)
        if how == "attribute":
            return vars(owner).get(name, ABSENT), functools.partial(vars(owner).__setitem__, name)
        if how == "submodule":
            return _sublayers(owner)[name] if type(name) is int else owner.get_submodule(name), _ignore
        if how in ("layer", "buffer", "hooks"):
            return layers.part_of(owner, how, name)
        if how == "global":
            return member(sys.modules[name[0]] if is_own_module(name[0]) else None, "attribute", name[1])
        if how == "hook_owner":
            return _owners_of_hooks(owner)[name], _ignore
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


def is_own(kind: type) -> bool:
    """Return whether a class is the script's, so that all its attributes are the script's to keep."""
    return kind in (argparse.Namespace, types.SimpleNamespace) or is_own_module(kind.__module__)


def _members_of_module(module: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return what a PyTorch module has beside its tensors, such as a temperature or a metric's totals."""
    kind: Any = type(module)
    own, is_the_scripts = vars(module), _has_own_base(kind)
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
        if _is_its_method(module, name, each := own[name]):
            continue
        is_kept = (
            _is_of_floats(each) or name in assigned or (is_open and not (has_cache and type(each) is int))
        )
        is_trained = getattr(each, "requires_grad", None) is True and contents.is_tensor(each)
        is_named = has_private_state or name in layers.names_in_methods(kind)
        is_visible = is_metric or name[0] != "_" or (is_named and type(each) is not bool)
        if (is_trained or (is_kept and is_visible)) and (name in carried or not _is_from_a_batch(each)):
            found["attribute", name] = each
    found |= {
        ("parameter", name): each for name, each in module._parameters.items() if members_of_tensor(each)
    }
    if any(step[0] == "hooks" for step in found):
        found |= {("hook_owner", index): each for index, each in enumerate(_owners_of_hooks(module))}
    return found


def _is_numeric(value: Any) -> bool:
    return type(value) in (int, float, tuple) or contents.is_tensor(value)


def _is_of_floats(value: Any) -> bool:
    """Return whether it is a float or a dict of them, such as the scale of each LoRA adapter."""
    return type(value) is float or (type(value) is dict and set(map(type, value.values())) == {float})


def _owners_of_hooks(module: Any) -> list[Any]:
    """Return the script's objects and closures that a module calls, which the loop need not name."""
    hooks = [each for table in hooks_of(module).values() for each in table]
    return [each.__self__ if type(each) is types.MethodType else each for each in hooks]


def _members_of_layer(layer: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return a Keras layer's sublayers, and the numbers and arrays that it has beside its variables."""
    found: dict[Step, Any] = {("submodule", index): each for index, each in enumerate(_sublayers(layer))}
    kind: Any = type(layer)
    is_open = _has_own_base(kind)
    for name, each in vars(layer).items():
        is_number = type(each) in (int, float) or isinstance(each, np.ndarray | np.number)
        is_kept = (is_open and is_number) or (name in assigned and (is_number or type(each) in (bool, str)))
        if is_kept and not name.startswith("_"):
            found["attribute", name] = each
    return found


def _sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _is_from_a_batch(value: Any) -> bool:
    """Return whether it is what `forward` notes of its input, and will note again."""
    torch = sys.modules["torch"]
    if type(value) in (torch.Size, torch.device, torch.dtype):
        return True
    try:
        return contents.is_tensor(value) and getattr(value, "grad_fn", None) is not None
    except RuntimeError:  # It is a view of a parameter that has changed since, as under FSDP 1.
        return True


@functools.lru_cache(1024)
def _has_own_base(kind: type) -> bool:
    return any(map(is_own, kind.__mro__))


def _slots_of(kind: type) -> list[str]:
    own = [each for each in kind.__mro__ if "__slots__" in vars(each) and is_own(each)]
    return [name for each in own for name, slot in vars(each).items() if inspect.ismemberdescriptor(slot)]


def _ignore(value: Any) -> object:
    return None
