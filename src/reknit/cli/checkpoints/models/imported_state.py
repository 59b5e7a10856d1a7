"""Turns the dicts that another program saved into a state that a `Run`'s own objects can resume from."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from reknit import units
from reknit.cli.checkpoints.formats.unpickling import as_numpy, foreign_name
from reknit.cli.checkpoints.models import optimizers
from reknit.cli.checkpoints.renaming import new_names
from reknit.errors import ConfigError
from reknit.state import values
from reknit.state.tensor import Tensor

_STEP_KEYS = ("step", "steps", "global_step", "global_steps", "iteration", "iter", "iter_num")
_OBJECT_KEYS = {"_last_lr", "_schedulers", "_growth_tracker", "base_lrs"}
"""Keys that mark the state of a scheduler or a gradient scaler."""
_LOADER_KEYS = {"_snapshot", "_index_sampler_state"}
"""Keys that mark the state of a `StatefulDataLoader`."""


class _Object:
    """Is saved as an object with this `state_dict` would be."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def state_dict(self) -> Any:
        return self.content

    def load_state_dict(self, content: Any) -> None:
        self.content = content


class _Loader(_Object):
    def __iter__(self) -> Iterator[Any]:
        return iter(())


class ImportedState:
    def __init__(self, source: dict[Any, Any], objects: list[str]) -> None:
        """`objects` names the further parts of `source` that are the `state_dict` of some object."""
        self.left_out: dict[str, str] = {}
        """The type of each value that is not data, by name."""
        self.optimizers: dict[str, str] = {}
        """The class of each optimizer, by name."""
        self._objects = objects
        self.state: dict[Any, Any] = self._with_objects("", self._data_in("", source))
        if not self.state:
            kinds = ", ".join(sorted(set(self.left_out.values()))) or "nothing"
            raise ConfigError(f"The source has no data to import: it holds {kinds}. Save a `state_dict()`.")
        parts = dict(_parts("", self.state))
        if absent := [name for name in objects if not isinstance(parts.get(name), _Object)]:
            tops = ", ".join(map(str, self.state))
            raise ConfigError(f"--object has {absent[0]!r}, which the source lacks. It has: {tops}.")

    def step(self) -> int | None:
        """Return the step that the source records, or None. One at the top wins over one in a nested dict."""
        nested = [(f"{key}/", value) for key, value in self.state.items() if isinstance(value, dict)]
        for level in [("", self.state)], nested:
            found = {
                prefix + key: int(step)
                for prefix, home in level
                for key in _STEP_KEYS
                if isinstance(step := home.get(key), int | np.integer) and step >= 0
            }
            if len(set(found.values())) > 1:
                listed = units.bullets([f"{name}: {step}" for name, step in found.items()])
                raise ConfigError(f"The source has several steps:{listed}\nChoose with --step.")
            if found:
                return next(iter(found.values()))
        return None

    def has_optimizer(self) -> bool:
        return bool(self._optimizers())

    def rename(self, rename: list[str] | None, skip: list[str] | None) -> None:
        if not (rename or skip):
            return
        parts = dict(_parts("", self.state))
        self.state = {}
        for old, new in new_names(parts, rename, skip).items():
            *parents, last = new.split("/")
            home = self.state
            for key in parents:
                home = home.setdefault(key, {}) if isinstance(home, dict) else home
            if not isinstance(home, dict) or last in home:
                raise ConfigError(f"--rename makes {old!r} {new!r}, whose place is taken. Choose another.")
            home[last] = parts[old]

    def convert_optimizers(self, classes: list[str]) -> None:
        """Give the optimizers their stored form. Each of `classes` is NAME=CLASS, or a CLASS for all."""
        given = {name: kind for name, _, kind in (each.rpartition("=") for each in classes)}
        found = self._optimizers()
        for name, kind in given.items():
            if name not in found and (name or not found):
                raise ConfigError(
                    f"--optimizer has {name or kind!r}, which matches no optimizer. "
                    f"The source has: {', '.join(found) or 'none'}."
                )
        tensors = {name for name, part in _parts("", self.state) if _is_tensor(part)}
        for name, each in found.items():
            kind = given.get(name) or given.get("") or optimizers.class_of(name, each.content)
            each.content, self.optimizers[name] = optimizers.stored_form(each.content, kind, tensors), kind

    def _optimizers(self) -> dict[str, _Object]:
        objects = {name: part for name, part in _parts("", self.state) if isinstance(part, _Object)}
        return {name: each for name, each in objects.items() if optimizers.is_optimizer(each.content)}

    def _data_in(self, name: str, value: Any, depth: int = 0) -> Any:
        """Return `value` without what is not data. In a sequence, None keeps the place of that."""
        if depth > values.DEEPEST:
            raise ConfigError(f"Cannot import {name.partition('/')[0]!r}: {values.TOO_DEEP}")
        value = as_numpy(value)
        if isinstance(value, dict):
            kept = copy.copy(value)
            kept.clear()
            kept = kept if values.is_plain(kept) else {}  # A defaultdict's factory may be code.
            for key, item in value.items():
                path = values.join(name, foreign_name(key) or key)
                if not values.is_plain(key):
                    self.left_out[path] = "its key"
                    continue
                data = self._data_in(path, item, depth + 1)
                if path not in self.left_out:
                    kept[key] = data
            return optimizers.unflattened(kept)
        if isinstance(value, list | tuple | deque):
            items = [self._data_in(values.join(name, at), item, depth + 1) for at, item in enumerate(value)]
            return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
        if _is_tensor(value) or values.is_plain(value):
            return value
        self.left_out[name] = foreign_name(value) or type(value).__name__
        return None

    def _with_objects(self, name: str, value: Any) -> Any:
        """Mark the dicts that came from objects, and give a model's tensors the names that reknit uses."""
        if name in self._objects or name.endswith("_extra_state"):
            return _Object(value)
        if isinstance(value, list | tuple):
            items = [self._with_objects(values.join(name, at), item) for at, item in enumerate(value)]
            return value if values.is_plain(items) else items
        if not isinstance(value, dict):
            return value
        if name and not _LOADER_KEYS.isdisjoint(value):
            return _Loader(value)
        # A disabled gradient scaler saves an empty dict.
        is_scaler = not value and "scaler" in name
        if name and (is_scaler or optimizers.is_optimizer(value) or not _OBJECT_KEYS.isdisjoint(value)):
            return _Object(value)
        inner = {key: self._with_objects(values.join(name, key), item) for key, item in value.items()}
        if values.is_plain(inner):
            return value
        if any(map(optimizers.is_optimizer, value.values())):
            # The last loss is often saved as a tensor, for which a script's state has no place.
            inner |= {key: item.item() for key, item in value.items() if _is_reading(item)}
        return _unwrapped(inner)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the items that a state will be stored as, with their names."""
    if (name and values.is_plain(value)) or not isinstance(value, dict | list):
        yield name, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _parts(values.join(name, key), item)


def _unwrapped(entries: dict[Any, Any]) -> dict[Any, Any]:
    """Remove what DDP and `torch.compile` add to a module's keys, which reknit's own names lack."""
    if not all(isinstance(key, str) for key in entries):
        return entries
    keys = [f".{key}".replace("._orig_mod.", ".")[1:] for key in entries]
    while keys and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    return dict(zip(keys, entries.values(), strict=True))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor) or hasattr(value, "requires_grad")


def _is_reading(value: Any) -> bool:
    """Return whether it is a single number in a tensor, and not a parameter."""
    return type(value).__name__ == "Tensor" and not value.shape
