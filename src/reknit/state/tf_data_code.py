"""Finds what Python code keeps between calls, as that of data or of a callback, such as generators."""

import functools
import itertools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

from reknit.state import values
from reknit.state.function_variables import variables_of
from reknit.state.generators import Generator, standard_generator
from reknit.state.keras_kinds import is_a
from reknit.state.keras_optimizers import backing
from reknit.state.outlines import CONTAINERS, is_table, outline_of
from reknit.state.own_code import is_own_module
from reknit.state.tf_modules import generator_in
from reknit.state.tf_random_ops import ops_under
from reknit.state.tf_variables import variables_in

MOST_BYTES = 2**28
"""Of the values that are saved, since each save and each snapshot makes several copies of them."""

_CLOSED = "tensorflow.", "keras.", "tf_keras.", "reknit.", "logging", "pathlib"
_LINKS = "_func", "_generator", "_parse_code"
"""The only attributes by which those packages' objects lead to the script's code."""
_HEAD = 64  # The items of a longer container are not followed one by one.
_MOST_PLACES = 10_000


class Binding(NamedTuple):
    """An attribute, an item or a variable that the script may assign."""

    owner: Any
    name: Any
    value: Any


class DataCode:
    """Follows closures, the globals that functions name, and attributes. Each value is known by its path."""

    def __init__(self, *roots: object, closed: Collection[object] = ()) -> None:
        """It does not look into the `closed` objects."""
        self._roots, self._closed = roots, closed
        self.generators: dict[str, Generator] = {}
        self.variables: dict[str, Any] = {}
        """TensorFlow's variables that it can reach, also those of layers."""
        self.owners: dict[str, Any] = {}
        """The objects that have bindings."""
        self._followed: dict[int, object] = {}
        self._stand_ins: dict[int, object] = {}
        self.bindings()

    def draws(self) -> dict[str, Any]:
        return {path: each.dump()[0] for path, each in self.generators.items()}

    def set_draws(self, draws: Mapping[str, Any]) -> None:
        for path in draws.keys() & self.generators.keys():
            self.generators[path].load(draws[path], bool).apply()

    def reaches(self, value: object) -> bool:
        return id(value) in self._followed

    def outlines(self) -> dict[str, object]:
        return {path: self.outline(binding.value) for path, binding in self.bindings().items()}

    def outline(self, value: Any) -> object:
        """Return what changes when the value does, except in the parts that have bindings of their own."""
        is_short = issubclass(type(value), dict) and len(value) <= _HEAD and not _is_data(value)
        if is_short and all(type(key) in (str, int) for key in value):
            return list(value)
        return outline_of(value, self._stand_ins)

    def bindings(self) -> dict[str, Binding]:
        """Return them by their paths, and find the generators and the variables anew."""
        self.generators, self.owners = {}, {}
        bindings: dict[str, Binding] = {}
        variables: dict[int, tuple[str, Any]] = {}
        drawing: dict[int, object] = {}  # A new generator in an old one's place is no change.
        pending = deque((str(index), each, False) for index, each in enumerate(self._roots))
        seen = {id(each): each for each in self._closed}
        while pending and len(seen) < _MOST_PLACES:
            path, owner, is_own = pending.popleft()
            if id(owner) in seen:
                continue
            seen[id(owner)] = owner
            if generator := generator_of(owner):
                self.generators[path], drawing[id(owner)] = generator, "generator"
                continue
            for number, each in enumerate(variables_in(owner)):
                variables.setdefault(id(each), (f"{path}/{number}", each))
            parts, is_own = _parts_of(owner, is_own)
            if is_own and not isinstance(owner, list | tuple):
                self.owners[path] = owner
                bindings |= {f"{path}/{name}": Binding(owner, name, value) for name, value in parts.items()}
            pending += [(f"{path}/{key}", each, is_own) for key, each in parts.items() if not _is_data(each)]
        self.variables, self._followed = dict(variables.values()), seen  # This keeps their identities taken.
        self._stand_ins = {key: key for key in seen} | drawing
        return bindings


def python_functions_in(graphs: Iterable[Any]) -> list[Any]:
    """Return the functions that `py_function`, `numpy_function` and `from_generator` call in these graphs."""
    ops = (op for graph in graphs for op in ops_under(graph) if "PyFunc" in op.type)
    return [script_ops._py_funcs.get(op.get_attr("token").decode()) for op in ops]


def is_private(path: str) -> bool:
    """Return whether the script has marked the value, or what holds it, with an underscore."""
    return any(
        name.startswith("_") and not (name.endswith("__") or name in _LINKS) for name in path.split("/")
    )


def generator_of(value: Any) -> Generator | None:
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        from reknit.state.torch_generators import wrap_generator

        return wrap_generator(value)
    if isinstance(value, tf.random.Generator):
        return generator_in(value.state)
    if is_a(value, "SeedGenerator"):
        return generator_in(backing(value.state))
    return None if isinstance(value, ModuleType) else standard_generator(value)


def size_of(value: Any, count: int = _HEAD) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if is_table(value):
        return int(np.sum(value.memory_usage()))
    if head := _head_of(value, count):
        return len(value) * sum(size_of(each, count // 4) for each in head) // len(head)
    if isinstance(value, tf.__internal__.EagerTensor):
        return int(value.shape.num_elements() * value.dtype.size)
    if is_own_module(type(value).__module__) and count > 1 and type(value).__dictoffset__:
        return size_of(vars(value), count // 2)
    return len(value) if isinstance(value, str | bytes) else 8


def _parts_of(value: Any, is_own: bool) -> tuple[Mapping[Any, Any], bool]:
    """Return what a value leads to, and whether the script's code assigns that. Containers inherit it."""
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        if len(value) > _HEAD:
            return {}, is_own
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return {key: each for key, each in items if type(key) in (str, int)}, is_own
    if kind is FunctionType:
        is_own = is_own_module(value.__globals__.get("__name__"))
        return variables_of(value, with_globals=is_own), is_own
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, functools.partial):
        links = "__self__", "__func__", "func", "args", "keywords"
        return {name: getattr(value, name, None) for name in links}, False
    if issubclass(kind, type):
        bases = [each for each in value.__mro__[::-1] if is_own_module(each.__module__)]
        return {name: each for base in bases for name, each in vars(base).items()}, True
    if issubclass(kind, ModuleType):
        names = vars(value) if is_own_module(vars(value).get("__name__")) else {}
        return {name: each for name, each in names.items() if not name.startswith("__")}, True
    if is_a(value, "Layer"):
        layers = value._flatten_layers()
        found = (
            getattr(each, "_seed_generators", None) or [getattr(each, "_random_generator", None)]
            for each in layers
        )
        return dict(enumerate(itertools.chain.from_iterable(found))), False
    attributes = vars(value) if kind.__dictoffset__ else {}
    is_closed = any(each.__module__.startswith(_CLOSED) for each in kind.__mro__)
    if is_closed and not is_a(value, "PyDataset", "Sequence", "Callback", "Loss"):
        return {name: attributes[name] for name in _LINKS if name in attributes}, False
    is_own = kind in (SimpleNamespace, Namespace) or is_own_module(kind.__module__)
    return {**attributes, "__class__": kind}, is_own or is_a(value, "PyDataset", "Sequence")


def _head_of(value: Any, count: int) -> list[Any] | None:
    if not issubclass(type(value), CONTAINERS):  # A proxy may pass for a dict.
        return None
    return list(itertools.islice(dict.items(value) if isinstance(value, dict) else value, count))


def _is_data(value: Any, count: int = _HEAD) -> bool:
    if (head := _head_of(value, count)) is None:
        return isinstance(value, np.ndarray) or values.is_plain(value)
    return all(_is_data(each, count // 4) for each in head)
