"""Presents what training does to a PyTorch module's layers and hooks as plain values, and puts that back."""

import ast
import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from reknit.errors import StateError
from reknit.state.own_code import is_own_module
from reknit.worker.loops.class_cache import cached_by_class
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.hooks import Hooks, hooks_of, put_hooks

_LISTS = "Sequential", "ModuleList"


def parts_of(module: Any, *, is_the_scripts: bool) -> dict[Any, Any]:
    """Return, by their steps, its layers, its hooks, and the buffers that no `state_dict` has."""
    found: dict[Any, Any] = {
        ("layer", name): layer for name, each in module._modules.items() if (layer := _describe_layer(each))
    }
    found |= {("hooks", name): each for name, each in hooks_of(module).items()}
    if is_the_scripts:  # A library's are caches.
        unlisted = sorted(module._non_persistent_buffers_set & module._buffers.keys())
        found |= {("buffer", name): module._buffers[name] for name in unlisted}
    return found


def part_of(module: Any, how: str, name: str) -> tuple[Any, Callable[[Any], object]]:
    """Return one of `parts_of`, and a function that assigns it."""
    if how == "layer":
        return _describe_layer(module._modules.get(name)), functools.partial(_put_layer, module, name)
    if how == "hooks":
        return hooks_of(module).get(name, Hooks()), functools.partial(put_hooks, module, name)
    return module._buffers.get(name), functools.partial(module._buffers.__setitem__, name)


def _describe_layer(module: Any) -> str | None:
    """Describe one without parameters, which a script may swap. Text is quick to compare at each step."""
    kind = type(module)
    if module is None or module._parameters:
        return None
    if module._modules:
        is_a_list = kind.__name__ in _LISTS and kind.__module__.startswith("torch.nn.")
        return repr((kind.__module__, kind.__qualname__, {}, [], [*module._modules])) if is_a_list else None
    own = {name: vars(module)[name] for name in sorted(vars(module).keys() - built_in_attributes())}
    is_whole = all(each is None for each in module._buffers.values()) and all(map(_is_setting, own.values()))
    return repr((kind.__module__, kind.__qualname__, own if is_whole else None, list(module._buffers), []))


def _put_layer(parent: Any, name: str, layer: str) -> None:
    module, (home, qualname, attributes, buffers, children) = (
        parent._modules.get(name),
        ast.literal_eval(layer),
    )
    if (type(module).__module__, type(module).__qualname__) != (home, qualname):
        base, kind = sys.modules["torch"].nn.Module, getattr(sys.modules.get(home), qualname, None)
        if attributes is None or not (isinstance(kind, type) and issubclass(kind, base)):
            raise StateError(
                f"Training had made `{name}` of a {type(parent).__qualname__} a {qualname}, which a restart "
                "cannot make again. Give the model both layers, and choose between them by a number."
            )
        parent._modules[name] = module = object.__new__(kind)
        base.__init__(module)
        module.training = parent.training
        module._buffers.update(dict.fromkeys(buffers))
    elif not home.startswith("torch.nn."):  # Its attributes are saved one by one, so that an edit counts.
        return
    vars(module).update(attributes or {})
    if children:  # Each has a record of its own.
        vars(module)["_modules"] = {each: module._modules.get(each) for each in children}


@cached_by_class
def carried_attributes(kind: type) -> frozenset[str]:
    """Return those that a method reads and then assigns, as with a recurrent state or a counter."""
    found = set()
    for method in _methods_of(kind):
        read, assigned = set(), set()
        for each in instructions_of(method):
            if each.opname == "STORE_ATTR":
                assigned.add(each.argval)
            elif each.opname == "LOAD_ATTR" and each.argval not in assigned:
                read.add(each.argval)
        found |= read & assigned
    return frozenset(found)


@cached_by_class
def names_in_methods(kind: type) -> frozenset[str]:
    """Return the attributes that the script's methods of a class name, other than its constructor."""
    return frozenset(name for each in _methods_of(kind) for name in each.co_names)


def _methods_of(kind: type) -> list[CodeType]:
    bases = (each for each in kind.__mro__ if is_own_module(each.__module__))
    methods = (each for base in bases for name, each in vars(base).items() if name != "__init__")
    return [inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each)]


@functools.cache
def built_in_attributes() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_setting, value))
    return type(value) in (int, bool, str, type(None)) or (type(value) is float and math.isfinite(value))
