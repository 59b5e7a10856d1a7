"""Reads and sets the random generators that a loader may draw from."""

import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from reknit.state.frameworks import device_generators, state_adapters
from reknit.state.generators import Generator, standard_generator
from reknit.worker.loops.class_cache import cached_by_class
from reknit.worker.loops.pass_data import copy_data, put_data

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
_LISTS = "datasets", "transforms"
_SETTINGS = frozenset([type(None), bool, float, str])
_STANDARD_GENERATORS = (
    ModuleType,
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
)
_DEEPEST = 5
_LONGEST = 1000  # A worker looks through these lists for each batch.


class _Accessor(NamedTuple):
    value: object
    get: Callable[[], Any]
    put: Callable[[Any], object]
    reseed: Callable[[int], object]


_of_script: dict[str, _Accessor] = {}


def count_as_global(values: Mapping[str, object]) -> None:
    """Count the generators among the script's values as global ones, in place of any before.

    A loader's code may draw from them by name, as the step does.
    """
    _of_script.clear()
    _of_script.update({f"`{name}`": found for name, each in values.items() if (found := _accessor_of(each))})


def count_as_own(loader: object) -> None:
    """Count no generator as global that this loader holds, since its pass keeps those."""
    held = {id(each.value) for _, each in _accessors(loader, "", _DEEPEST)}
    for name in [name for name, each in _of_script.items() if id(each.value) in held]:
        del _of_script[name]


def global_states() -> States:
    """Return the states of the global generators on the CPU, and of those that count as such."""
    states: States = {"python": random.getstate(), "numpy": _to_plain(np.random.get_state(legacy=False))}
    states |= {name: _to_plain(each.get()) for name, each in _of_script.items()}
    return states | ({"torch": _torchs_global().get()} if "torch" in sys.modules else {})


def script_states() -> States:
    """Return `global_states`, and the GPUs', TensorFlow's and Keras's, which no loader draws from."""
    states = {name: _to_plain(each.get()) for name, each in _other_generators().items()}
    return global_states() | ({"others": states} if states else {})


def _other_generators() -> dict[str, Generator]:
    adapters = state_adapters() if "tensorflow" in sys.modules else ()
    found = (each for adapter in adapters for each in adapter.global_generators().items())
    of_gpus = {
        name: each for name, each in device_generators(()).items() if name == "cuda-all" and each.get()
    }
    return {name: each for name, each in found if name.startswith(("tensorflow", "keras"))} | of_gpus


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
    for name, each in _other_generators().items() if "others" in states else ():
        if name in states["others"]:
            each.put(_from_plain(states["others"][name]))
    random.setstate(states["python"])
    np.random.set_state(_from_plain(states["numpy"]))
    if "torch" in states:
        _torchs_global().put(states["torch"])
    for name in _of_script.keys() & states.keys():
        _of_script[name].put(_from_plain(states[name]))


def own_states(loader: object) -> States:
    """Return the generators' states in a loader, its samplers and its dataset, and samplers' counters."""
    return {path: _to_plain(each.get()) for path, each in _accessors(loader, "", _DEEPEST)}


def states_for(loader: object) -> dict[str, States]:
    """Return the generators' states and the data that reading this loader may change."""
    return {"global": global_states(), "own": own_states(loader), "data": copy_data(loader)}


def set_states_for(loader: object, states: Mapping[str, States]) -> None:
    set_global_states(states["global"])
    set_own_states(loader, states["own"])
    put_data(loader, states.get("data", {}))


def set_own_states(loader: object, states: States) -> None:
    for path, each in _accessors(loader, "", _DEEPEST):
        if path in states:
            each.put(_from_plain(states[path]))


def own_generators(loader: object) -> list[_Accessor]:
    """Return each generator in a loader's parts once, other than the global ones."""
    found = (each for _, each in _accessors(loader, "", _DEEPEST))
    return list(
        {id(each.value): each for each in found if type(each.value) not in (int, ModuleType)}.values()
    )


def is_generator(value: object) -> bool:
    kind: type = type(value)
    return _role_of(kind) == "generator" and _accessor_of(value) is not None


def _accessors(owner: object, path: str, depth: int) -> Iterator[tuple[str, _Accessor]]:
    is_sampler = path.endswith("sampler")
    for name, value in getattr(owner, "__dict__", {}).items():
        kind: type = type(value)
        if kind in _SETTINGS:
            continue
        if kind is int:
            if is_sampler and name not in ("rank", "process_index"):
                get, put = functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
                yield f"{path}.{name}", _Accessor(value, get, put, put)
        elif (role := _role_of(kind)) == "generator":
            if generator := _accessor_of(value):
                yield f"{path}.{name}", generator
        elif depth and name in _LISTS and isinstance(value, list | tuple) and len(value) <= _LONGEST:
            for index, each in enumerate(value):
                yield from _accessors(each, f"{path}.{name}.{index}", depth - 1)
        elif depth and (name in _LINKS or (role == "part" and not is_sampler)):
            yield from _accessors(value, f"{path}.{name}", depth - 1)


@cached_by_class
def _role_of(kind: type) -> Literal["generator", "part", None]:
    """Say whether an instance may be a generator, or a dataset or a transform that may hold one."""
    torch: Any = sys.modules.get("torch")
    if issubclass(kind, _STANDARD_GENERATORS) or (torch and issubclass(kind, torch.Generator)):
        return "generator"
    is_dataset = issubclass(kind, getattr(sys.modules.get("torch.utils.data"), "Dataset", ()))
    is_callable = any("__call__" in vars(each) for each in kind.__mro__)
    return "part" if is_dataset or (is_callable and not issubclass(kind, type)) else None


def _accessor_of(value: object) -> _Accessor | None:
    generator = standard_generator(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        from reknit.state.torch_generators import wrap_generator

        generator = wrap_generator(value)
    return _Accessor(value, generator.get, generator.put, generator.reseed) if generator else None


@functools.cache
def _torchs_global() -> Any:
    return _accessor_of(sys.modules["torch"].default_generator)
