"""Wraps a method of a trainer, or of one of its parts, for a while."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

Method = Callable[..., Any]


def wrap_method(patches: ExitStack, owner: Any, name: str, wrapper: Method) -> None:
    """Have calls of a method go to `wrapper`, which gets the method first, until `patches` closes."""
    patches.enter_context(mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))
