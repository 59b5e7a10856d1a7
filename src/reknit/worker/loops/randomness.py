"""Reads and sets the random generators that a loader may draw from."""

import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from reknit.state.generators import standard_generator

States = dict[str, Any]

_LINKS = (
    "base_dataloader",
    "batch_sampler",
    "sampler",
    "dataset",
    "transform",
    "collate_fn",
    "data_collator",
)
_DEEPEST = 5


def global_states() -> States:
    """Return the states of the global generators on the CPU."""
    torch: Any = sys.modules.get("torch")
    states: States = {"python": random.getstate(), "numpy": _to_plain(np.random.get_state(legacy=False))}
    return states | ({"torch": _bytes_of(torch.default_generator)} if torch else {})


def _to_plain(states: Any) -> Any:
    """Return states with bytes in place of arrays, so that they can be compared and saved as JSON."""
    if isinstance(states, np.ndarray):
        return {"array": states.tobytes(), "dtype": states.dtype.name}
    return {key: _to_plain(each) for key, each in states.items()} if isinstance(states, dict) else states


def _from_plain(states: Any) -> Any:
    if isinstance(states, dict) and states.keys() == {"array", "dtype"}:
        return np.frombuffer(states["array"], states["dtype"])
    return {key: _from_plain(each) for key, each in states.items()} if isinstance(states, dict) else states


def set_global_states(states: States) -> None:
    random.setstate(states["python"])
    np.random.set_state(_from_plain(states["numpy"]))
    if "torch" in states:
        _set_bytes(sys.modules["torch"].default_generator, states["torch"])


def own_states(loader: object) -> States:
    """Return the generators' states in a loader, its samplers and its dataset, and samplers' counters."""
    return {path: _to_plain(get()) for path, get, _ in _accessors(loader, "", _DEEPEST)}


def set_own_states(loader: object, states: States) -> None:
    for path, _, put in _accessors(loader, "", _DEEPEST):
        if path in states:
            put(_from_plain(states[path]))


def _accessors(
    owner: object, path: str, depth: int
) -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], object]]]:
    torch: Any = sys.modules.get("torch")
    for name, value in getattr(owner, "__dict__", {}).items():
        if value is None or type(value) in (bool, float, str):
            continue
        where = f"{path}.{name}"
        if torch and isinstance(value, torch.Generator):
            yield where, functools.partial(_bytes_of, value), functools.partial(_set_bytes, value)
        elif generator := standard_generator(value):
            yield where, generator.get, generator.put
        elif type(value) is int and path.endswith("sampler") and name not in ("rank", "process_index"):
            yield where, functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
        elif name in _LINKS and depth:
            yield from _accessors(value, where, depth - 1)


def _bytes_of(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())


def _set_bytes(generator: Any, state: bytes) -> None:
    torch = sys.modules["torch"]
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
