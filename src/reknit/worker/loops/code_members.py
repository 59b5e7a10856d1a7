"""Finds what the script's functions and classes keep, such as a closure's list or another module's global."""

import functools
import sys
import types
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.script_functions import nested_in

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
LINKS = "__self__", "__func__", "__wrapped__", "__defaults__", "__kwdefaults__", "func", "args", "keywords"
_FIXED = int, float, bool, str, bytes, type(None)
_DESCRIPTORS = types.MemberDescriptorType, types.GetSetDescriptorType, property, functools.cached_property
_DEEPEST_PACKAGE = 4


def members_of_code(code: Any, assigned: Container[str]) -> dict[Any, Any]:
    """Return them by their steps."""
    kind = type(code)
    if kind in (types.MethodType, types.BuiltinFunctionType, staticmethod, classmethod):
        return _links(code, "__self__", "__func__")
    if issubclass(kind, functools.partial):
        return _links(code, "func", "args", "keywords")
    if issubclass(kind, types.ModuleType) or not _is_own(code):
        return {}
    found: dict[Any, Any] = {
        ("attribute", name): each
        for name, each in vars(code).items()
        if _keeps_values(each)
        or (not _is_of_a_process(name, each) and (name in assigned or _is_a_value(each)))
    }
    if kind is types.FunctionType:
        found |= {("cell", name): each for name, each in cells_of(code).items() if name[0] != "_"}
        found |= _links(code, "__wrapped__", *_defaults_with_objects(code))
        return found | globals_named_by(code.__code__, code.__globals__)
    for each in _methods_of(code):
        found |= globals_named_by(each.__code__, each.__globals__)
    return found | {("base", at): each for at, each in enumerate(code.__bases__) if _is_own(each)}


def globals_named_by(code: types.CodeType, namespace: dict[str, Any]) -> dict[Any, Any]:
    """Return the globals that code names, also in the script's other modules. All would be too many."""
    names, attributes = _names_in(code)
    found, level = {}, [namespace]
    for _ in range(_DEEPEST_PACKAGE):
        named = [(each, name) for each in level for name in names if name in each]
        for each, name in named:
            if (names[name] or _may_change(each[name])) and not _is_of_a_process(name, each[name]):
                found["global", (each.get("__name__"), name)] = each[name]
        names = attributes
        modules = (each[name] for each, name in named if type(each[name]) is types.ModuleType)
        if not (level := [vars(each) for each in modules if is_own_module(each.__name__)]):
            break
    return {step: each for step, each in found.items() if step[1][0] in sys.modules}


def cells_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            found[name] = cell.cell_contents
    return found


@functools.cache
def _names_in(code: types.CodeType) -> tuple[dict[str, bool], dict[str, bool]]:
    """Return the globals and the attributes that code and its functions name, and if they assign each."""
    names, attributes = dict[str, bool](), dict[str, bool]()
    for each in (one for inner in [code, *nested_in(code)] for one in instructions_of(inner)):
        if each.opname.endswith(("_GLOBAL", "_NAME", "_ATTR", "_METHOD")) and "IMPORT" not in each.opname:
            found = names if each.opname.endswith(("_GLOBAL", "_NAME")) else attributes
            found[each.argval] = found.get(each.argval, False) or each.opname.startswith("STORE")
    return names, attributes


def _methods_of(kind: type) -> Iterable[types.FunctionType]:
    """What only a constructor names has no part in training."""
    members = (each for name, each in vars(kind).items() if name != "__init__")
    functions = (_function_in(each) for each in members)
    return (each for each in functions if type(each) is types.FunctionType and _is_own(each))


def _function_in(member: Any) -> Any:
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.fget if type(member) is property else member


def _links(owner: object, *names: str) -> dict[Any, Any]:
    found = ((name, getattr(owner, name, None)) for name in names)
    return {("link", name): each for name, each in found if each is not None}


def _is_own(code: Any) -> bool:
    return is_own_module(code.__module__)


def _may_change(value: Any) -> bool:
    """Return whether it may while its name stays bound to it."""
    kind = type(value)
    if issubclass(kind, type | types.FunctionType):
        return _is_own(value)
    return kind not in (*_FIXED, types.ModuleType, types.BuiltinFunctionType)


def _is_of_a_process(name: str, value: Any) -> bool:
    """A private flag or text may say what this process has set up."""
    return name[:1] == "_" and (type(value) in (bool, str) or name.endswith("_") or name == "_abc_impl")


def _is_a_value(member: Any) -> bool:
    return type(member) not in (*_DESCRIPTORS, types.FunctionType, staticmethod, classmethod)


def _keeps_values(member: Any) -> bool:
    """Return whether it is a method with a closure, attributes or default arguments that may change."""
    if type(member) is property or type(function := _function_in(member)) is not types.FunctionType:
        return False
    has_cells = function.__code__.co_freevars not in ((), ("__class__",))
    return bool(has_cells or vars(function) or _defaults_with_objects(function))


def _defaults_with_objects(function: types.FunctionType) -> list[str]:
    defaults = {
        "__defaults__": function.__defaults__,
        "__kwdefaults__": (function.__kwdefaults__ or {}).values(),
    }
    return [name for name, each in defaults.items() if any(type(one) not in _FIXED for one in each or ())]
