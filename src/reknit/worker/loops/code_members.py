"""Finds what the script's functions, classes and modules keep, such as a closure's list."""

import functools
import sys
import types
from collections.abc import Container
from contextlib import suppress
from typing import Any

from reknit.state.own_code import is_own_module

CODE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    functools.partial,
    staticmethod,
    classmethod,
)
_FIXED = int, float, bool, str, bytes, type(None)
_DESCRIPTORS = types.MemberDescriptorType, types.GetSetDescriptorType, property, functools.cached_property


def members_of_code(code: Any, assigned: Container[str]) -> dict[Any, Any]:
    """Return them by their steps. A name that begins with an underscore is this process's own."""
    kind = type(code)
    if kind in (types.MethodType, types.BuiltinFunctionType, staticmethod, classmethod):
        return _links(code, "__self__", "__func__")
    if issubclass(kind, functools.partial):
        return _links(code, "func", "args", "keywords")
    if not _is_own(code):
        return {}
    found: dict[Any, Any] = {
        ("attribute", name): each
        for name, each in vars(code).items()
        if type(name) is str and name[:1] != "_" and (name in assigned or _may_change(each, code))
    }
    if kind is types.FunctionType:
        found |= {("cell", name): each for name, each in cells_of(code).items() if name[0] != "_"}
        found |= _links(
            code, *(name for name in ("__defaults__", "__kwdefaults__") if _holds_objects(code, name))
        )
        found |= _links(code, "__wrapped__")
    elif issubclass(kind, type):
        special = ((name, each) for name, each in vars(code).items() if name[0] == "_")
        found |= {
            ("attribute", name): each
            for name, each in special
            if type(each) is types.FunctionType and _may_change(each, code)
        }
        found |= {("base", at): each for at, each in enumerate(code.__bases__) if _is_own(each)}
    if not issubclass(kind, types.ModuleType) and code.__module__ in sys.modules:
        found["module", code.__module__] = sys.modules[code.__module__]
    return found


def cells_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            found[name] = cell.cell_contents
    return found


def _links(owner: object, *names: str) -> dict[Any, Any]:
    found = ((name, getattr(owner, name, None)) for name in names)
    return {("link", name): each for name, each in found if each is not None}


def _is_own(code: Any) -> bool:
    return is_own_module(_module_of(code))


def _module_of(code: Any) -> object:
    return vars(code).get("__name__") if issubclass(type(code), types.ModuleType) else code.__module__


def _may_change(value: Any, owner: Any) -> bool:
    """Leave out the imports and the bare functions, which are most of a module and of a class."""
    kind = type(value)
    if kind in (staticmethod, classmethod):
        return _may_change(value.__func__, owner)
    if kind is types.FunctionType and _module_of(value) == _module_of(owner):
        has_cells = value.__code__.co_freevars not in ((), ("__class__",))
        defaults = _holds_objects(value, "__defaults__") or _holds_objects(value, "__kwdefaults__")
        return has_cells or defaults or bool(vars(value))
    if issubclass(kind, type | types.ModuleType | types.FunctionType):
        return _is_own(value)
    return kind not in _DESCRIPTORS


def _holds_objects(function: types.FunctionType, name: str) -> bool:
    defaults = getattr(function, name) or ()
    return any(
        type(each) not in _FIXED for each in (defaults.values() if type(defaults) is dict else defaults)
    )
