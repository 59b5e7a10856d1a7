"""Gives plain keys to a dict that the script keys by a model's parameters or layers, and takes them away."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from reknit.worker.loops import contents

_MARK = "a part of the state"


def has_object_keys(value: Any) -> bool:
    return type(value) in contents.MAPPINGS and type(next(iter(value), "")) not in (str, int)


def with_plain_keys(mapping: Any, of_state: Iterable[Any]) -> Any:
    return _with_keys(mapping, {id(each): (_MARK, at) for at, each in enumerate(_keys_among(of_state))}, id)


def with_own_keys(content: Any, of_state: Iterable[Any]) -> Any:
    if not has_object_keys(content):
        return content
    keys = {(_MARK, at): each for at, each in enumerate(_keys_among(of_state))}
    return _with_keys(content, keys, lambda key: key)


def _keys_among(of_state: Iterable[Any]) -> list[Any]:
    nn = sys.modules.get("torch.nn")
    return [each for each in of_state if isinstance(each, (nn.Module, nn.Parameter))] if nn else []


def _with_keys(mapping: Any, new: Mapping[Any, Any], look_up: Callable[[Any], object]) -> Any:
    if look_up(next(iter(mapping))) not in new:
        return mapping
    changed = copy.copy(mapping)
    changed.clear()
    for key, each in mapping.items():
        changed[new.get(look_up(key), key)] = each
    return changed
