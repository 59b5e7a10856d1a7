"""Presents what training does to a PyTorch module's layers and hooks as plain values, and puts that back."""

import ast
import functools
import inspect
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

from reknit.errors import StateError
from reknit.state.own_code import is_own_module
from reknit.worker.loops.control_flow import instructions_of

log = logging.getLogger("reknit")


def parts_of(module: Any, *, is_the_scripts: bool) -> dict[Any, Any]:
    """Return, by their steps, its layers, its hooks, and the buffers that no `state_dict` has."""
    found: dict[Any, Any] = {
        ("layer", name): layer for name, each in module._modules.items() if (layer := _describe_layer(each))
    }
    if hooks := _own_hooks(module):
        found["hooks", "hooks"] = hooks
    if is_the_scripts:  # A library's are caches.
        unlisted = sorted(module._non_persistent_buffers_set & module._buffers.keys())
        found |= {("buffer", name): module._buffers[name] for name in unlisted}
    return found


def part_of(module: Any, how: str, name: str) -> tuple[Any, Callable[[Any], object]]:
    """Return one of `parts_of`, and a function that assigns it."""
    if how == "layer":
        return _describe_layer(module._modules.get(name)), functools.partial(_put_layer, module, name)
    if how == "hooks":
        return _own_hooks(module), functools.partial(_check_hooks, module)
    return module._buffers.get(name), functools.partial(module._buffers.__setitem__, name)


def _describe_layer(module: Any) -> str | None:
    """Describe one without parameters, which a script may swap. Text is quick to compare at each step."""
    kind = type(module)
    if module is None or module._modules or module._parameters:
        return None
    own = {name: vars(module)[name] for name in sorted(vars(module).keys() - built_in_attributes())}
    is_whole = all(each is None for each in module._buffers.values()) and all(map(_is_setting, own.values()))
    return repr((kind.__module__, kind.__qualname__, own if is_whole else None, list(module._buffers)))


def _put_layer(parent: Any, name: str, layer: str) -> None:
    module, (home, qualname, attributes, buffers) = parent._modules.get(name), ast.literal_eval(layer)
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


def _own_hooks(module: Any) -> tuple[str, ...]:
    """Return the names of the script's functions that are hooks of a module or of its parameters."""
    tables = [module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]
    tables += [each._backward_hooks for each in module._parameters.values() if each is not None]
    if not any(tables):
        return ()
    hooks = (getattr(hook, "func", hook) for table in tables if table for hook in table.values())
    own = (each for each in hooks if is_own_module(getattr(each, "__module__", None)))
    return tuple(sorted({getattr(each, "__qualname__", type(each).__qualname__) for each in own}))


def _check_hooks(module: Any, saved: tuple[str, ...]) -> None:
    for name in set(saved).symmetric_difference(_own_hooks(module)):
        _warn_of_hook(name)


@functools.lru_cache(1024)
def carried_attributes(kind: type) -> frozenset[str]:
    """Return those that a method reads and then assigns, as with a recurrent state or a counter."""
    bases = (each for each in kind.__mro__ if is_own_module(each.__module__))
    methods = (each for base in bases for name, each in vars(base).items() if name != "__init__")
    found = set()
    for method in filter(inspect.isfunction, methods):
        read, assigned = set(), set()
        for each in instructions_of(inspect.unwrap(method).__code__):
            if each.opname == "STORE_ATTR":
                assigned.add(each.argval)
            elif each.opname == "LOAD_ATTR" and each.argval not in assigned:
                read.add(each.argval)
        found |= read & assigned
    return frozenset(found)


@functools.cache
def built_in_attributes() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_setting, value))
    return type(value) in (int, bool, str, type(None)) or (type(value) is float and math.isfinite(value))


@functools.cache
def _warn_of_hook(name: str) -> None:
    log.warning(
        "Training had added or removed the hook %s, and a restart has not. If training depends on it, "
        "register it beforehand, and have it look at the step.",
        name,
    )
