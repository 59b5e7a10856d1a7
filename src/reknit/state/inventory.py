"""Walks the user's state, and lists everything in it by name."""

import functools
import random
from collections.abc import Callable, Collection, Container, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from reknit.errors import StateError
from reknit.state import values
from reknit.state.box import Shape
from reknit.state.frameworks import device_generators, state_adapters
from reknit.state.generators import standard_generator
from reknit.state.holder import Holder, Replace
from reknit.state.inputs import ResumableInput, input_of
from reknit.state.memo import Memo
from reknit.state.objects import from_state_dict
from reknit.state.plain import Plain
from reknit.state.tensor import ArrayTensor, Tensor

State = MutableMapping[Any, Any]

GLOBAL_GENERATORS = ".random"
RUN_PARTS = ".run"
"""Holds what a run saves by itself, such as its place in a loader and pending gradients."""


class RunPart(Protocol):
    """Something outside the user's state that training depends on."""

    def holder(self, inventory: "Inventory") -> Holder | None:
        """Return what to save and restore for this state, or None if it does not apply."""


def is_runs_own(name: str) -> bool:
    """Return whether a run saves this item by itself, so that a state or a checkpoint may lack it."""
    return name.startswith((f"{GLOBAL_GENERATORS}/", f"{RUN_PARTS}/", ".peft/"))


class PendingSteps(Protocol):
    """Steps that were scheduled elsewhere, and will still change the state."""

    def drain(self) -> float:
        """Wait for them all. Return the seconds of training that this has cost, as workers fell idle."""

    def throttle(self) -> None: ...


class _NamedMessage(str):
    """The message of a `StateError` that already names its object. The error keeps its documented class."""


class naming:
    """Prefix a `StateError` with the name of the innermost object that it is about.

    It is no generator, since that takes several times as long, and each step may enter it for each item.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RecursionError):
            outermost = self._name.partition("/")[0]
            raise StateError(_NamedMessage(f"Cannot save {outermost!r}: {values.TOO_DEEP}")) from None
        if isinstance(error, StateError) and not (error.args and isinstance(error.args[0], _NamedMessage)):
            raise StateError(_NamedMessage(f"Cannot save {self._name!r}: {error}")) from None


class Inventory:
    """The parts of a state as it is now. It copies no data."""

    def __init__(
        self,
        state: State,
        *,
        run_parts: Mapping[str, RunPart] | None = None,
        replaced: Container[str] = (),
        memo: Memo | None = None,
    ) -> None:
        """With `run_parts`, which only a run has, the global generators are added too.

        Adapters may keep in `memo` what the next inventory can reuse. Nothing may be restored into it then.
        """
        if not isinstance(state, MutableMapping):
            raise StateError(
                f'The state must be a dict, such as {{"model": model}}, not a {type(state).__qualname__}.'
            )
        self.memo = memo
        self.is_of_a_run = run_parts is not None
        self.tensors: dict[str, Tensor] = {}
        self.holders: dict[str, Holder] = {}
        self.dicts: dict[str, State] = {}
        self.homes: dict[str, tuple[str, Any]] = {}
        """The dict and the key of each entry in `dicts`, so that an absent one can be put back."""
        self.names: dict[int, str] = {}
        """The first name of each model parameter, by `id`, so that optimizers can refer to it."""
        self.objects: dict[str, Any] = {}
        """Each framework object and each object with a `state_dict`, by name."""
        self.parameters: dict[str, Any] = {}
        """Each PyTorch parameter, by its first name."""
        self.unshaped: dict[str, Callable[[str, Shape], Tensor]] = {}
        """Makes a tensor that gets its shape in training, for a dtype and a shape from the checkpoint."""
        self.reshapers: list[Callable[[Collection[str], Container[str], ExitStack], bool]] = []
        """Each gives a part the form that training had given it, and returns whether it changed anything.

        It takes the checkpoint's names, those among them that are wanted, and a stack for its undoing.
        """
        self.variables: dict[str, Any] = {}
        """Each TensorFlow or Keras variable, by name, so that an optimizer can be built for it."""
        self.pending_steps: dict[int, PendingSteps] = {}
        self.inputs: dict[str, ResumableInput] = {}
        self.after_walk: list[Callable[[], object]] = []
        self.after_restore: list[Callable[[], object]] = []
        self.copies: list[str] = []
        """What looks like the result of `state_dict()`, and so will not follow its object."""
        self.rename: Callable[[str], str] = str
        """Maps a name in the checkpoint to the name in this state."""

        self._replaced = replaced
        self._depth = 0
        self._adapters = list(state_adapters())
        self._add_dict("", state)
        if run_parts is not None:
            for name, part in run_parts.items():
                if holder := part.holder(self):
                    self.put(f"{RUN_PARTS}/{name}", holder)
            self._add_global_generators()
        for step in self.after_walk:
            step()

    def add(self, name: str, value: Any, replace: Replace | None = None) -> None:
        """Add `value` and its parts. `replace` puts back a value that cannot be restored in place."""
        with naming(name):
            if self._depth > values.DEEPEST:
                raise RecursionError
            self._depth += 1
            self._add(name, value, replace)
            self._depth -= 1

    def put(self, name: str, part: Tensor | Holder) -> None:
        if name in self.tensors or name in self.holders:
            raise StateError("two parts of the state have that name. Rename one.")
        if isinstance(part, Tensor):
            self.tensors[name] = part
        else:
            self.holders[name] = part

    def _add(self, name: str, value: Any, replace: Replace | None) -> None:
        if isinstance(value, dict) and ({"state", "param_groups"} <= value.keys() or "_last_lr" in value):
            self.copies.append(name)
        if source := input_of(value):
            self.inputs[name] = source
        if replace and name in self._replaced and _is_data(value):
            self.put(name, Plain(value, replace))
        elif isinstance(value, Holder | Tensor):
            self.put(name, value)
        elif isinstance(value, np.ndarray):
            if isinstance(value, np.ma.MaskedArray):
                raise StateError("a masked array would lose its mask. Save its data and its mask apart.")
            self.put(name, ArrayTensor(np.asarray(value)))
        elif values.is_plain(value):
            if replace is None:
                raise StateError("a plain value in this tuple cannot be replaced. Use a list or a dict.")
            self.put(name, Plain(value, replace))
        elif any(adapter.add(self, name, value, replace) for adapter in self._adapters):
            self.objects[name] = value
        elif generator := standard_generator(value):
            self.put(name, generator)
        elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            self.put(name, from_state_dict(value))
            self.objects[name] = value
        elif isinstance(value, Mapping):
            self._add_dict(name, value)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                self.add(f"{name}/{index}", item, _setter(value, index))
        else:
            raise StateError(
                f"reknit does not know the state of a {type(value).__qualname__}. Give it `state_dict` and "
                "`load_state_dict` methods, or save plain values instead."
            )

    def _add_dict(self, name: str, mapping: Mapping[Any, Any]) -> None:
        if isinstance(mapping, MutableMapping):
            self.dicts[name] = mapping
        for key, value in mapping.items():
            if not values.is_plain(key) or not str(key) or not str(key).isprintable():
                raise StateError(f"The state has the key {key!r}, which cannot name a checkpoint's item.")
            self.homes[values.join(name, key)] = name, key
            self.add(values.join(name, key), value, _setter(mapping, key))

    def _add_global_generators(self) -> None:
        for adapter in self._adapters:
            for name, generator in adapter.global_generators().items():
                self.put(f"{GLOBAL_GENERATORS}/{name}", generator)
        for name, generator in device_generators(self.tensors.values()).items():
            self.put(f"{GLOBAL_GENERATORS}/{name}", generator)
        # These come last, because creating a framework's generator on restore may draw from these.
        self.add(f"{GLOBAL_GENERATORS}/numpy", np.random)
        self.add(f"{GLOBAL_GENERATORS}/python", random)


def _is_data(value: Any) -> bool:
    """Return whether `value` holds only plain values, arrays and tensors."""
    try:
        Plain(value, lambda restored: None).dump()
    except StateError:
        return False
    return True


def _setter(container: Any, key: Any) -> Replace | None:
    return functools.partial(container.__setitem__, key) if hasattr(container, "__setitem__") else None
