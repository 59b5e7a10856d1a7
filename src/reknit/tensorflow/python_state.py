"""Saves the values that the Python code of data or of a callback has changed, such as counters and orders."""

from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import tensorflow as tf
import xxhash

from reknit.errors import ConfigError, StateError
from reknit.state import values
from reknit.state.function_variables import assign_variable, cells_of
from reknit.state.plain import refilled
from reknit.state.tf_data_code import (
    MOST_BYTES,
    Binding,
    DataCode,
    generator_of,
    is_private,
    size_of,
)
from reknit.worker.loops import contents
from reknit.worker.loops.descriptions import describe, remake

_RESTORED = "restored"  # In place of an outline, so that each later checkpoint has the value too.


class _Initial(NamedTuple):
    outline: object = None
    value: Any = None
    items: list[Any] | None = None
    """Of a list, so that a new order can be saved whatever they are."""
    outline_of_items: object = None


class PythonState(DataCode):
    first_orders: ClassVar[dict[int, Any] | None] = None
    """The identities of each list's items, in the order that the stage's first call of `fit` found."""

    def __init__(
        self,
        *roots: object,
        closed: Collection[object] = (),
        since: Mapping[str, object] | None = None,
        is_checked: bool = True,
    ) -> None:
        """Changes count from now, or `since` those outlines. `is_checked` says if `check_changes` follows."""
        super().__init__(*roots, closed=closed)
        self._is_checked = is_checked
        self._initial: dict[str, _Initial] = {}
        for path, (_, _, value) in self.bindings().items():
            outline = self.outline(value) if since is None else since.get(path)
            items = value.copy() if type(value) is list and since is None else None
            self._initial[path] = _Initial(
                outline, value if size_of(value) <= MOST_BYTES else None, items, outline
            )
        self.unsaved: dict[str, str] = {}
        """Why each of these changed values is in no checkpoint, by its path."""

    def changed(self) -> dict[str, Binding]:
        """Return the values that have changed, without their parts."""
        found: dict[str, Binding] = {}
        for path, binding in self.bindings().items():
            if not is_under(path, found) and self._first(path).outline != self.outline(binding.value):
                found[path] = binding
        return found

    def can_save(self, changed: Mapping[str, Binding], most_bytes: int = MOST_BYTES) -> bool:
        return not self._encode(changed, most_bytes)[1]

    def changes(self, *without: DataCode, changed: Mapping[str, Binding] | None = None) -> bytes:
        """Return the values that have changed, and the paths of those that cannot be saved."""
        theirs = {_identity_of(binding) for code in without for binding in code.bindings().values()}
        changed = self.changed() if changed is None else changed
        changed = {path: binding for path, binding in changed.items() if _identity_of(binding) not in theirs}
        encoded, unsaved = self._encode(changed, MOST_BYTES)
        # A flag may say that a value has been loaded, which after a restart it has not.
        owners = set(map(_parent_of, unsaved))
        for path in [path for path in encoded if _parent_of(path) in owners]:
            if _is_flags(changed[path].value) and (is_private(path) or not self._is_checked):
                del encoded[path]
        lazy = {path for path in unsaved if self._is_loaded_lazily(path, changed[path].value, encoded)}
        # Those that a checkpoint lacked stay lost, unless the script has renamed them since.
        kept = self.unsaved.keys() & self.bindings().keys() if self.unsaved and self._is_checked else ()
        self.unsaved = {path: self.unsaved[path] for path in kept} | {
            path: reason for path, reason in unsaved.items() if not (is_private(path) or path in lazy)
        }
        return msgspec.json.encode([encoded, self.unsaved]) if encoded or self.unsaved else b""

    def check_changes(self) -> None:
        """Raise if the last `changes` have left out a value."""
        if path := min(self.unsaved, default=None):
            raise ConfigError(
                f"The data's Python code has changed `{path.rpartition('/')[2]}`, which a restart would not "
                f"get back, since {self.unsaved[path]}. Shuffle indexes in place of the data, and keep "
                "plain values or arrays. If the batches do not depend on it, as with a cache or an open "
                "file, begin its name with an underscore, and that of any flag that says it is loaded."
            )

    def apply(self, changes: bytes) -> None:
        if not changes:
            return
        bindings, (encoded, self.unsaved, *_) = self.bindings(), msgspec.json.decode(changes)
        for path, text in encoded.items():
            is_in_place, is_order, value = values.decode(text, _decode_other)
            (parent, _, name), initial = path.rpartition("/"), self._first(path)
            self._initial[path] = initial._replace(outline=_RESTORED)
            if not is_order:  # A restart has other items, to which no later order could refer.
                self._initial[path] = self._initial[path]._replace(items=None)
            if is_order and len(initial.items or ()) != len(value):  # The script has been given other data.
                continue
            if is_order and initial.items:
                value = list(map(self._as_at_first(initial.items).__getitem__, value))
            if parent in self.owners and not (is_in_place and _fill(initial.value, value)):
                _assign(self.owners[parent], bindings[path].name if path in bindings else name, value)
        self.bindings()

    def assign(self, paths: Iterable[str], value: Any) -> None:
        bindings = self.bindings()
        for path in paths:
            parent, _, name = path.rpartition("/")
            if parent in self.owners:
                _assign(self.owners[parent], bindings[path].name if path in bindings else name, value)

    def undo_point(self) -> Callable[[Iterable[str]], None]:
        """Return a function that gives paths their present values again. The largest are not copied."""
        bindings, copies, room = self.bindings(), {}, MOST_BYTES
        for path in sorted(bindings, key=lambda path: size_of(bindings[path].value)):
            if (room := room - size_of(bindings[path].value)) >= 0:
                copies[path] = _copy_of(bindings[path].value)

        def undo(paths: Iterable[str]) -> None:
            now = self.bindings()
            for path in paths:
                if path in copies:
                    _fill(bindings[path].value, _copy_of(copies[path]))
                if path in bindings:
                    _assign(*bindings[path])
                elif path in now:
                    _remove(now[path])
            self.bindings()

        return undo

    def _first(self, path: str) -> _Initial:
        return self._initial.get(path, _Initial())

    def _as_at_first(self, items: list[Any]) -> list[Any]:
        """Calls of one stage read each other's checkpoints, so all count places from the same order."""
        if self.first_orders is None:
            return items
        ids = np.fromiter(map(id, items), np.int64)
        first = self.first_orders.setdefault(xxhash.xxh3_64_intdigest(np.sort(ids).data), ids)
        return items if first is ids else list(map({id(each): each for each in items}.get, first.tolist()))

    def _encode(self, changed: Mapping[str, Binding], room: int) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the values as JSON, the smallest first, and why each other one is left out."""
        entries, encoded, unsaved = {}, {}, {}
        for path, (_, _, value) in changed.items():
            _, first, items, outline = self._first(path)
            order = _order_of(value, self._as_at_first(items)) if items else None
            if order is not None and self.outline(items) != outline:
                order = None  # An item has changed too.
            entries[path] = value is first, order is not None, value if order is None else order
        older = {id(each.value) for each in self._initial.values()}
        for path in sorted(entries, key=lambda path: size_of(entries[path][-1])):
            if (room := room - size_of(entries[path][-1])) < 0:
                unsaved[path] = f"a checkpoint holds at most {MOST_BYTES >> 20} MiB of such values"
                continue
            try:
                encoded[path] = values.encode(entries[path], lambda _, each: _encode_other(each, older))
            except StateError:
                unsaved[path] = "only pickle could save it"
        return encoded, unsaved

    def _is_loaded_lazily(self, path: str, value: Any, saved: Iterable[str]) -> bool:
        """Return whether the code fills it when it finds it empty, as far as that can be told."""
        was_empty = self._first(path).outline in (None, *map(self.outline, (None, {}, set(), [])))
        has_position = isinstance(value, Iterator | list | deque) or generator_of(value)
        return was_empty and not has_position and _parent_of(path) not in map(_parent_of, saved)


def is_under(path: str, paths: Container[str]) -> bool:
    """Return whether it is one of the paths, or leads through one."""
    return bool(path) and (path in paths or is_under(_parent_of(path), paths))


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    """Return the paths whose outlines differ."""
    return {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}


def _parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def _identity_of(binding: Binding) -> object:
    """Return what is equal for all paths to one container or one variable."""
    owner, name, value = binding
    if isinstance(value, dict | list | set | deque | np.ndarray):
        return id(value)
    if isinstance(owner, FunctionType):
        owner = cells_of(owner).get(name, owner.__globals__)
    return id(owner), name


def _is_flags(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], bool)
    return value.dtype == bool if isinstance(value, np.ndarray) else isinstance(value, bool | set)


def _order_of(value: Any, items: list[Any]) -> Any:
    """Return where each item of a list was at first, or None if it has others now."""
    if not (type(value) is list and len(value) == len(items)):
        return None
    indexes = {id(each): index for index, each in enumerate(items)}
    order = np.array([indexes.get(id(each), -1) for each in value])
    return order if order.min() >= 0 else None


def _copy_of(value: Any) -> Any:
    return contents.map_tensors(value, lambda each: each.copy() if type(each) is np.ndarray else each)


def _fill(live: Any, value: Any) -> bool:
    """Put the value into the same object, which other code may hold too. Return whether it fits."""
    if isinstance(live, np.ndarray) and live.shape == np.shape(value) and live.flags.writeable:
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


def _remove(binding: Binding) -> None:
    owner, name, _ = binding
    if isinstance(owner, type):
        delattr(owner, name)
    elif isinstance(owner, FunctionType):
        owner.__globals__.pop(name, None)
    else:
        (owner if isinstance(owner, dict) else vars(owner)).pop(name, None)


def _encode_other(value: Any, older: Container[int]) -> Any:
    """Encode an array, a tensor, a table, or an object that the script has made of its own class."""
    if isinstance(value, tf.__internal__.EagerTensor):
        return {"tensor": _encode_other(np.asarray(value), older) or values.encode(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufSUO":
        data = value.ravel().tolist() if value.dtype == object else value.tobytes()
        return {"array": values.encode([value.dtype.str, value.shape, data])}
    if (description := describe(value, older))[0] == "data":
        return None
    return {"object": values.encode(description, lambda _, each: _encode_other(each, older))}


def _decode_other(tag: str, content: Any) -> Any:
    decoded = values.decode(content, _decode_other)
    if tag != "array":
        return tf.constant(decoded) if tag == "tensor" else remake(decoded, None, ())
    dtype, shape, data = decoded
    flat = np.fromiter(data, object) if isinstance(data, list) else np.frombuffer(data, dtype)
    return flat.reshape(shape).copy()
