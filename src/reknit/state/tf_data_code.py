"""Saves what the Python code of TensorFlow's data keeps between calls, such as generators and counters."""

import functools
import itertools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.python.ops import script_ops

from reknit.errors import ConfigError, StateError
from reknit.state import values
from reknit.state.function_variables import assign_variable, cells_of, variables_of
from reknit.state.generators import Generator, standard_generator
from reknit.state.keras_kinds import is_a
from reknit.state.keras_optimizers import backing
from reknit.state.own_code import is_own_module
from reknit.state.plain import refilled
from reknit.state.tf_modules import generator_in
from reknit.state.tf_random_ops import ops_under

_CLOSED = "tensorflow.", "keras.", "tf_keras.", "reknit.", "logging", "pathlib"
_LINKS = "_func", "_generator", "_parse_code"
"""The only attributes by which those packages' objects lead to the script's code."""
_HEAD = 64  # This many items show a change, such as a shuffle.
_MOST_PLACES = 10_000
_MOST_BYTES = 2**28  # Each save and each snapshot makes several copies of them.


class _Initial(NamedTuple):
    outline: object
    value: Any = None
    items: list[Any] | None = None
    """Of a list, so that a new order can be saved whatever they are."""


class DataCode:
    """Follows closures, the globals that functions name, and attributes. Each value is known by its path."""

    def __init__(self, *roots: object, most_bytes: int = _MOST_BYTES) -> None:
        self._roots, self._most_bytes = roots, most_bytes
        self.generators: dict[str, Generator] = {}
        self.variables: dict[str, Any] = {}
        """TensorFlow's variables that it can reach, also those of layers."""
        self._initial = {
            path: _Initial(
                self._outline_of(each),
                each if _size_of(each) <= most_bytes else None,
                each.copy() if type(each) is list else None,
            )
            for path, (_, _, each) in self._walk().items()
        }
        self._unsaved: dict[str, str] = {}
        """Why each of these changed values is in no checkpoint, by its path."""

    def draws(self) -> dict[str, Any]:
        return {path: each.dump()[0] for path, each in self.generators.items()}

    def set_draws(self, draws: Mapping[str, Any]) -> None:
        for path in draws.keys() & self.generators.keys():
            self.generators[path].load(draws[path], bool).apply()

    def outlines(self) -> dict[str, object]:
        """Return, by its path, something that changes when a value does."""
        return {path: self._outline_of(value) for path, (_, _, value) in self._walk().items()}

    def changes(self, without: "DataCode | None" = None) -> bytes:
        """Return the values that have changed, and the paths of those that cannot be saved."""
        places, changed, encoded, room = self._walk(), {}, {}, self._most_bytes
        theirs = {_identity_of(*each) for each in without._walk().values()} if without else ()
        for path, (owner, name, value) in places.items():
            initial = self._initial.get(path, _Initial(None))
            if _identity_of(owner, name, value) not in theirs and initial.outline != self._outline_of(value):
                order = _order_of(value, initial.items)
                changed[path] = value is initial.value, order is not None, value if order is None else order
        unsaved = {}
        for path in sorted(changed, key=lambda path: _size_of(changed[path][-1])):
            if (room := room - _size_of(changed[path][-1])) < 0:
                unsaved[path] = f"a checkpoint holds at most {self._most_bytes >> 20} MiB of such values"
                continue
            try:
                encoded[path] = values.encode(changed[path], _encode_array)
            except StateError:
                unsaved[path] = "only pickle could save it"
        # A flag may say that a value has been loaded, which after a restart it has not.
        owners = set(map(_parent_of, unsaved))
        for path in [path for path in encoded if _parent_of(path) in owners and _may_start_anew(path)]:
            if _is_flags(places[path][2]):
                del encoded[path]
        lazy = {path for path in unsaved if self._is_loaded_lazily(path, places[path][2], encoded)}
        # Those that a checkpoint lacked stay lost, unless the script has renamed them since.
        self._unsaved = {path: reason for path, reason in self._unsaved.items() if path in places} | {
            path: reason
            for path, reason in unsaved.items()
            if not (_may_start_anew(path) or any(f"{path}/".startswith(f"{each}/") for each in lazy))
        }
        is_needed = encoded or unsaved or self._unsaved
        return msgspec.json.encode([encoded, self._unsaved, sorted(unsaved)]) if is_needed else b""

    def check_changes(self) -> None:
        """Raise if the last `changes` have left out a value."""
        if path := min(self._unsaved, default=None):
            raise ConfigError(
                f"The data's Python code has changed `{path.rpartition('/')[2]}`, which a restart would not "
                f"get back, since {self._unsaved[path]}. Shuffle indexes in place of the data, and keep "
                "plain values or arrays. If the batches do not depend on it, as with a cache or an open "
                "file, begin its name with an underscore, and that of any flag that says it is loaded."
            )

    def apply(self, changes: bytes, only: Container[str] | None = None) -> None:
        if not changes:
            return
        places, (encoded, self._unsaved, *_) = self._walk(), msgspec.json.decode(changes)
        wanted = (path for path in encoded if only is None or path in only)
        saved = {path: values.decode(encoded[path], _decode_array) for path in wanted}
        owners = {path.rpartition("/")[0]: owner for path, (owner, _, _) in places.items()}
        for path, (is_in_place, is_order, value) in saved.items():
            (parent, _, name), initial = path.rpartition("/"), self._initial.get(path, _Initial(None))
            if is_order and len(initial.items or ()) != len(value):  # The script has been given other data.
                continue
            if is_order and initial.items:
                value = [initial.items[index] for index in value]
            if parent in owners and not (is_in_place and _fill(initial.value, value)):
                _assign(owners[parent], places[path][1] if path in places else name, value)
        self._walk()

    def numbers(self) -> set[str]:
        return {path for path, (_, _, value) in self._walk().items() if type(value) in (int, float)}

    def undo_counting(self, paths: Container[str]) -> None:
        """Give the numbers among these their first values."""
        for path, (owner, name, value) in self._walk().items():
            if path in paths and type(value) in (int, float):
                initial = self._initial.get(path)
                _assign(owner, name, initial.value if initial else getattr(type(owner), str(name), value))

    def _is_loaded_lazily(self, path: str, value: Any, saved: Iterable[str]) -> bool:
        """Return whether the code fills it when it finds it empty, as far as that can be told."""
        was_empty = self._initial.get(path, _Initial("None")).outline in ("None", (0, []))
        has_position = isinstance(value, Iterator | list | deque) or _generator_of(value)
        return was_empty and not has_position and _parent_of(path) not in map(_parent_of, saved)

    def _outline_of(self, value: Any) -> object:
        if isinstance(value, np.ndarray) and value.nbytes <= self._most_bytes:
            return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
        return _outline(value)

    def _walk(self) -> dict[str, tuple[Any, Any, Any]]:
        """Find the generators, and return the owner, name and value of all that the script may assign."""
        places, self.generators, self.variables = {}, {}, {}
        pending = deque((str(index), each, False) for index, each in enumerate(self._roots))
        seen: dict[int, Any] = {}
        while pending and len(seen) < _MOST_PLACES:
            path, owner, is_own = pending.popleft()
            if id(owner) in seen:
                continue
            seen[id(owner)] = owner
            if generator := _generator_of(owner):
                self.generators[path] = generator
                continue
            self.variables |= {f"{path}/{number}": each for number, each in enumerate(_variables_in(owner))}
            parts, is_own = _parts_of(owner, is_own)
            for name, value in parts.items():
                if is_own and not isinstance(owner, list | tuple):
                    places[f"{path}/{name}"] = owner, name, value
                if not _is_data(value):
                    pending.append((f"{path}/{name}", value, is_own))
        return places


def python_functions_in(graphs: Iterable[Any]) -> list[Any]:
    """Return the functions that `py_function`, `numpy_function` and `from_generator` call in these graphs."""
    ops = (op for graph in graphs for op in ops_under(graph) if "PyFunc" in op.type)
    return [script_ops._py_funcs.get(op.get_attr("token").decode()) for op in ops]


def is_partial(changes: bytes) -> bool:
    """Return whether these changes have left out a value."""
    return bool(changes) and any(msgspec.json.decode(changes)[1:])


def _parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def _identity_of(owner: Any, name: Any, value: Any) -> object:
    """Return what is equal for all paths to one container or one variable."""
    if isinstance(value, dict | list | set | deque | np.ndarray):
        return id(value)
    if isinstance(owner, FunctionType):
        owner = cells_of(owner).get(name, owner.__globals__)
    return id(owner), name


def _is_flags(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], bool)
    return value.dtype == bool if isinstance(value, np.ndarray) else isinstance(value, bool | set)


def _may_start_anew(path: str) -> bool:
    """Return whether the script has marked the value, or what holds it, with an underscore."""
    return any(
        name.startswith("_") and not (name.endswith("__") or name in _LINKS) for name in path.split("/")
    )


def _generator_of(value: Any) -> Generator | None:
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        from reknit.state.torch_generators import wrap_generator

        return wrap_generator(value)
    if isinstance(value, tf.random.Generator):
        return generator_in(value.state)
    if is_a(value, "SeedGenerator"):
        return generator_in(backing(value.state))
    return None if isinstance(value, ModuleType) else standard_generator(value)


def _variables_in(value: Any) -> list[Any]:
    if is_a(value, "Layer") and not is_a(value, "Metric"):
        with suppress(ValueError):  # In tf_keras, a model that is not built has no list of them.
            return [backing(each) for each in value.weights]
    return [backing(value)] if isinstance(value, tf.Variable) or is_a(value, "Variable") else []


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
    if is_closed and not is_a(value, "PyDataset", "Sequence"):
        return {name: attributes[name] for name in _LINKS if name in attributes}, False
    is_own = kind in (SimpleNamespace, Namespace) or is_own_module(kind.__module__)
    return {**attributes, "__class__": kind}, is_own


def _head_of(value: Any, count: int) -> list[Any] | None:
    if not isinstance(value, dict | list | tuple | set | deque):
        return None
    return list(itertools.islice(dict.items(value) if isinstance(value, dict) else value, count))


def _is_data(value: Any, count: int = _HEAD) -> bool:
    if (head := _head_of(value, count)) is None:
        return isinstance(value, np.ndarray) or values.is_plain(value)
    return all(_is_data(each, count // 4) for each in head)


def _outline(value: Any, count: int = _HEAD) -> object:
    """Return what changes when the value does, and takes no time for a value of any size."""
    if isinstance(value, np.ndarray):
        return value.shape, np.asarray(value).flat[: count**2].tobytes()
    if (head := _head_of(value, count)) is not None:
        return len(value), [_outline(each, count // 4) for each in head]
    return repr(value) if values.is_plain(value) else "generator" if _generator_of(value) else id(value)


def _size_of(value: Any, count: int = _HEAD) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if head := _head_of(value, count):
        return len(value) * sum(_size_of(each, count // 4) for each in head) // len(head)
    return len(value) if isinstance(value, str | bytes) else 8


def _order_of(value: Any, items: list[Any] | None) -> Any:
    """Return where each item of a list was at first, or None if it has others now."""
    if not (items and type(value) is list and len(value) == len(items)):
        return None
    indexes = {id(each): index for index, each in enumerate(items)}
    order = np.array([indexes.get(id(each), -1) for each in value])
    return order if order.min() >= 0 else None


def _fill(live: Any, value: Any) -> bool:
    """Put the value into the same object, which other code may hold too. Return whether it fits."""
    if isinstance(live, np.ndarray) and live.shape == value.shape:
        live[...] = value
        return True
    return refilled(live, value) is live


def _assign(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, FunctionType):
        assign_variable(owner, name, value)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    else:
        (owner if isinstance(owner, dict) else vars(owner))[name] = value


def _encode_array(path: str, value: Any) -> Any:
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "biufSUO"):
        return None
    data = value.ravel().tolist() if value.dtype == object else value.tobytes()
    return {"array": values.encode([value.dtype.str, value.shape, data])}


def _decode_array(tag: str, content: Any) -> Any:
    dtype, shape, data = values.decode(content)
    flat = np.fromiter(data, object) if isinstance(data, list) else np.frombuffer(data, dtype)
    return flat.reshape(shape).copy()
