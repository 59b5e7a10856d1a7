"""Wraps a method of a trainer, or of one of its parts, for a while."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from reknit.worker.session import Session

Method = Callable[..., Any]


def wrap_method(patches: ExitStack, owner: Any, name: str, wrapper: Method) -> None:
    """Have calls of a method go to `wrapper`, which gets the method first, until `patches` closes."""
    patches.enter_context(mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))


def in_phase(session: Session, name: str) -> Method:
    """Return a wrapper for a method whose work may be long, and is then no stall."""

    def wrapper(method: Method, /, *arguments: Any, **named: Any) -> Any:
        with session.phase(name):
            return method(*arguments, **named)

    return wrapper
