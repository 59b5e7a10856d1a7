"""Converts plain Python values to JSON and back, exactly and without pickle.

What JSON lacks becomes an object with one key, which names the type.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from reknit.errors import StateError
from reknit.state.dtypes import ITEMSIZES, dtype_named

Json = Any
Encoded = msgspec.Raw
"""JSON text that `encode` leaves as it is."""
Fallback = Callable[[str, Any], Json]

DEEPEST = 100
"""Levels of nesting. A restore takes five Python frames for each, of the 1,000 that Python allows."""
TOO_DEEP = f"it contains itself, or is nested more than {DEEPEST} levels deep. Flatten it."

_EXACT_BELOW = 2**53
_FEW = 16
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray, range)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set, Counter)}


def is_plain(value: Any) -> bool:
    kind = type(value)  # `isinstance` would ask a proxy for its target.
    if kind in _SCALARS:
        return True
    if issubclass(kind, dict) and _is_known_mapping(value):
        return all(is_plain(key) and is_plain(item) for key, item in value.items())
    is_standard = kind.__module__ in ("builtins", "collections")
    if is_standard and issubclass(kind, list | deque | tuple | set | frozenset):
        return all(map(is_plain, value))
    return issubclass(kind, np.generic) and value.dtype.name in ITEMSIZES


def encode(value: Any, fallback: Fallback | None = None, path: str = "", depth: int = 0) -> Json:
    """Convert `value` to JSON. `fallback` gets the path and the value of whatever is not plain."""
    if depth > DEEPEST:
        raise StateError(TOO_DEEP)
    kind = type(value)
    if value is None or kind is bool or kind is Encoded:
        return value
    if kind is int:
        return value if abs(value) < _EXACT_BELOW else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is str:
        is_safe = value.isascii() or value.isprintable()
        return value if is_safe else {"str": _base64(value.encode(errors="surrogatepass"))}
    if kind in (bytes, bytearray):
        return {kind.__name__: _base64(value)}
    if kind is complex:
        return {"complex": encode([value.real, value.imag])}
    if kind is range:
        return {"range": encode([value.start, value.stop, value.step])}
    if kind is list:
        return _items(value, fallback, path, depth + 1)
    if kind in _SEQUENCES.values():
        return {kind.__name__: _items(value, fallback, path, depth + 1)}
    if kind is deque:
        return {"deque": [value.maxlen, _items(value, fallback, path, depth + 1)]}
    if isinstance(value, dict) and _is_known_mapping(value):
        pairs = _pairs(value, fallback, path, depth + 1)
        if isinstance(value, defaultdict):
            return {"defaultdict": [getattr(value.default_factory, "__name__", None), pairs]}
        return {kind.__name__: pairs}
    if isinstance(value, np.generic) and value.dtype.name in ITEMSIZES:
        return {"numpy": [value.dtype.name, _base64(np.asarray(value).tobytes())]}
    if fallback and (encoded := fallback(path, value)) is not None:
        return encoded
    raise StateError(
        f"it holds a {kind.__qualname__}{path and f' at {path!r}'}, which only pickle could save. "
        "Replace it with plain values, arrays or tensors."
    )


def decode(encoded: Json, fallback: Callable[[str, Json], Any] | None = None) -> Any:
    """Invert `encode`. `fallback` gets the tag and the content of whatever `encode`'s fallback wrote."""
    if isinstance(encoded, list):
        return [decode(item, fallback) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    [(tag, content)] = encoded.items()
    match tag:
        case "int":
            return int(content, 16)
        case "float":
            return float(content)
        case "str":
            return base64.b64decode(content).decode(errors="surrogatepass")
        case "bytes":
            return base64.b64decode(content)
        case "bytearray":
            return bytearray(base64.b64decode(content))
        case "complex":
            return complex(*decode(content))
        case "range":
            return range(*decode(content))
        case "deque":
            return deque(decode(content[1], fallback), content[0])
        case "defaultdict":
            return defaultdict(_FACTORIES.get(content[0]), decode(content[1], fallback))
        case "numpy":
            return np.frombuffer(base64.b64decode(content[1]), dtype_named(content[0]))[0]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, fallback))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(content, fallback)))
    if fallback:
        return fallback(tag, content)
    raise StateError(f"the checkpoint holds a {tag} there, where the state has a plain value.")


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def _items(items: Any, fallback: Fallback | None, path: str, depth: int) -> list[Json]:
    # A generator's state is hundreds of small integers, and a snapshot may encode several at every step.
    are_integers = len(items) > _FEW and set(map(type, items)) == {int}
    if are_integers and max(-min(items), max(items)) < _EXACT_BELOW:
        return list(items)
    return [encode(item, fallback, join(path, index), depth) for index, item in enumerate(items)]


def _pairs(mapping: dict[Any, Any], fallback: Fallback | None, path: str, depth: int) -> list[Json]:
    return [
        [
            key if type(key) is str and key.isascii() else encode(key, depth=depth),
            item if item is None or type(item) is bool else encode(item, fallback, join(path, key), depth),
        ]
        for key, item in mapping.items()
    ]


def _is_known_mapping(value: dict[Any, Any]) -> bool:
    if type(value) is defaultdict:
        return value.default_factory is None or value.default_factory in _FACTORIES.values()
    return type(value) in _MAPPINGS.values()


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()
