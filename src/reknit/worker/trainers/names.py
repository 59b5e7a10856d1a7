"""Refuses a release of a trainer's library that lacks a name which its adapter uses."""

import functools
import inspect
import operator
import re
from collections.abc import Iterable

from reknit.errors import ConfigError
from reknit.worker.loops.liveness import assigned_attributes


def require_names(needed: Iterable[tuple[object, str]], release: str, supported: str) -> None:
    """Raise unless each module, class or instance has its names, such as "loop.run _save(model, trial)".

    A method must have exactly the parameters that are given. A class has what its methods assign.
    """
    missing = [
        f"{getattr(owner, '__name__', type(owner).__name__)}.{path}"
        for owner, names in needed
        for path, parameters in re.findall(r"([\w.]+)(\(.*?\))?", names, re.DOTALL)
        if not _has(owner, path, parameters)
    ]
    if missing:
        raise release_error(missing, release, supported)


def release_error(names: list[str], release: str, supported: str) -> ConfigError:
    listed = ", ".join(f"`{name}`" for name in names)
    return ConfigError(
        f"reknit needs {listed}, which {release} lacks or has changed. It supports {supported}."
    )


@functools.cache
def attributes_set_by(kind: type) -> frozenset[str]:
    """Return the names of the attributes that a class's own methods assign."""
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    return frozenset().union(*(assigned_attributes(each.__code__) for each in methods))


def _has(owner: object, path: str, parameters: str) -> bool:
    """Look without running a property at the path's end."""
    parents, _, name = path.rpartition(".")
    try:
        found = inspect.getattr_static(operator.attrgetter(parents)(owner) if parents else owner, name)
    except AttributeError:
        return isinstance(owner, type) and path in attributes_set_by(owner)
    return not parameters or list(inspect.signature(found).parameters)[1:] == re.findall(r"\w+", parameters)
