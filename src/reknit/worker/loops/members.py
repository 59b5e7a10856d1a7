"""Says which members of a script's objects may hold training state, and reads and assigns them."""

import argparse
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from reknit.state.generators import standard_generator
from reknit.state.keras_kinds import is_a
from reknit.state.own_code import is_own_module
from reknit.worker.loops import contents, layers
from reknit.worker.loops.liveness import assigned_attributes
from reknit.worker.loops.process_objects import is_of_a_process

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
        "default",
        "module",
    ],
    Any,
]

ABSENT = object()
CODE = type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType

_LINKS = "dataset", "sampler", "batch_sampler", "transform", "collate_fn"
_TF_WRAPPERS = "ListWrapper", "_DictWrapper", "_TupleWrapper"
_SETTINGS = int, float, bool, str
_WITH_TRAINING_STATE = "peft.tuners.adalora."
"""Its objects keep the importance of each rank, which no `state_dict` has."""
_MOST_KEYS, _MOST_ELEMENTS, _MOST_OBJECTS = 1000, 100, 10_000


def members_of(value: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return what to look at in a value. `assigned` has the attribute names that the script assigns."""
    torch: Any = sys.modules.get("torch")
    kind = type(value)
    if issubclass(kind, CODE):
        return _counters_of(value, assigned)
    if is_tracked(value):
        return members_of(_without_wrapper(value), assigned)
    if has_items(value) or _has_changing_objects(value, assigned):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return {("item", key): each for key, each in items if type(key) in (str, int)}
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
    elif not (is_own(kind) or kind.__module__.startswith(_WITH_TRAINING_STATE)):
        attributes = {} if is_of_a_process(value) else _data_of_a_librarys(attributes, assigned)
    return {("attribute", name): each for name, each in attributes.items()}


def _data_of_a_librarys(attributes: dict[str, Any], assigned: Container[str]) -> dict[str, Any]:
    """Return all data of an object that has only data, or that draws, as a sampler of SciPy's does."""
    data = {name: each for name, each in attributes.items() if contents.survey(each, ()).is_data}
    generators = {name: each for name, each in attributes.items() if _is_generator(each)}
    if generators or len(data) == len(attributes):
        return data | generators
    settings = (name for name, each in attributes.items() if type(each) in _SETTINGS)
    return {name: attributes[name] for name in settings if name in assigned and name[0] != "_"}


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
        return len(value) <= _MOST_KEYS
    return kind in (list, tuple) and len(value) <= _MOST_ELEMENTS


def _has_changing_objects(value: Any, assigned: Container[str]) -> bool:
    """Return whether it holds objects of the script's whose attributes get assigned, unlike a dataset's."""
    if type(value) not in (list, tuple, *contents.MAPPINGS) or len(value) > _MOST_OBJECTS:
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    if not is_own(kind := type(first)):
        return False
    methods = [each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)]
    changed = (assigned_attributes(each.__code__) for each in methods if "init" not in each.__name__)
    return any(changed) or any(name in assigned for name in attributes_of(first))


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
    attributes = dict(own)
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
        if how == "module":
            return sys.modules[owner.__module__], _ignore
        if how == "hook_owner":
            return _owners_of_hooks(owner)[name], _ignore
        if how == "default":
            return owner.__defaults__[name], _ignore
        if how == "cell":
            cell = owner.__closure__[owner.__code__.co_freevars.index(name)]
            return cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
        if isinstance(owner, dict) or (isinstance(owner, list) and name < len(owner)):
            assign = functools.partial(owner.__setitem__, name)
        found = owner[name]
    return found, assign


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
        is_visible = is_metric or name[0] != "_" or (has_private_state and type(each) is not bool)
        if (is_trained or (is_kept and is_visible)) and (name in carried or not _is_from_a_batch(each)):
            found["attribute", name] = each
    if module._forward_hooks or module._forward_pre_hooks:
        found |= {("hook_owner", index): each for index, each in enumerate(_owners_of_hooks(module))}
    return found


def _is_numeric(value: Any) -> bool:
    return type(value) in (int, float, tuple) or contents.is_tensor(value)


def _is_of_floats(value: Any) -> bool:
    """Return whether it is a float or a dict of them, such as the scale of each LoRA adapter."""
    return type(value) is float or (type(value) is dict and set(map(type, value.values())) == {float})


def _owners_of_hooks(module: Any) -> list[Any]:
    """Return the script's objects that a module calls in `forward`, which the loop need not name."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [owner for each in hooks if is_own(type(owner := getattr(each, "__self__", each)))]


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


def _counters_of(code: Any, assigned: Container[str]) -> dict[Step, Any]:
    """Return the numbers that one of the script's classes, modules or closures keeps."""
    is_module = issubclass(type(code), types.ModuleType)
    if not is_own_module(code.__name__ if is_module else getattr(code, "__module__", None)):
        return {}
    found: dict[Step, Any] = {}
    if is_module or issubclass(type(code), type):
        found = {("attribute", name): each for name, each in vars(code).items()}
    elif inspect.isfunction(code):
        found = {("cell", name): member(code, "cell", name)[0] for name in code.__code__.co_freevars}
        found |= {("attribute", name): each for name, each in vars(code).items()}
    kept = {
        (how, name): each
        for (how, name), each in found.items()
        if not name.startswith("_") and (type(each) in (int, float) or (how != "cell" and name in assigned))
    }
    if inspect.isfunction(code) and code.__module__ in sys.modules:
        kept["module", code.__module__] = sys.modules[code.__module__]
        defaults = enumerate(code.__defaults__ or ())
        kept |= {
            ("default", at): each for at, each in defaults if is_own(type(each)) or type(each) in (list, dict)
        }
    return kept


def _slots_of(kind: type) -> list[str]:
    own = [each for each in kind.__mro__ if "__slots__" in vars(each) and is_own(each)]
    return [name for each in own for name, slot in vars(each).items() if inspect.ismemberdescriptor(slot)]


def _ignore(value: Any) -> object:
    return None
