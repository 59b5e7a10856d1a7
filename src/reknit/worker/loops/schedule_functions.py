"""Describes the function of a `LambdaLR` as plain values, and makes it again from the script's own code.

A checkpoint can name only the script's functions, and the schedules of transformers.
"""

import functools
import inspect
import sys
import zlib
from collections.abc import Iterable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops.access import member
from reknit.worker.loops.script_functions import functions_in, functions_of

Description = dict[str, Any]

_OF_TRANSFORMERS = "transformers.optimization"


def describe_function(function: Any) -> Description | None:
    given = function if type(function) is functools.partial else functools.partial(function)
    inner = given.func
    if not (inspect.isfunction(inner) and (is_own_module(inner.__module__) or _is_a_schedule(inner))):
        return None
    return {
        "module": inner.__module__,
        "code": code_name(inner.__code__),
        "cells": [member(inner, "cell", name)[0] for name in inner.__code__.co_freevars],
        "defaults": (inner.__defaults__, inner.__kwdefaults__),
        "given": (given.args, given.keywords),
    }


def make_function(description: Description, frames: Iterable[FrameType]) -> Any:
    """Return None if the script no longer has that code."""
    if not (code := code_named(description["module"], description["code"], frames)):
        return None
    namespace = vars(sys.modules[description["module"]])
    function = FunctionType(code, namespace, closure=tuple(map(CellType, description["cells"])))
    function.__defaults__, function.__kwdefaults__ = description["defaults"]
    arguments, keywords = description["given"]
    return functools.partial(function, *arguments, **keywords) if arguments or keywords else function


def code_named(module: str, name: tuple[str, int], frames: Iterable[FrameType]) -> CodeType | None:
    """Invert `code_name`."""
    if module not in sys.modules:
        return None
    values = [*vars(sys.modules[module]).values()]
    schedules = (each.__code__ for each in values if inspect.isfunction(each) and _is_a_schedule(each))
    codes = [*schedules, *functions_in(values), *(code for frame in frames for code in functions_of(frame))]
    return next((each for each in codes if each.co_qualname == name[0] and code_name(each) == name), None)


def _is_a_schedule(function: FunctionType) -> bool:
    return function.__module__ == _OF_TRANSFORMERS and "lambda" in function.__name__


def code_name(code: CodeType) -> tuple[str, int]:
    """Return what tells a function's lambdas apart, and stays when lines are added around them."""
    constants = [each for each in code.co_consts if type(each) in (int, float, str)]
    return code.co_qualname, zlib.crc32(code.co_code + ascii((constants, code.co_names)).encode())
