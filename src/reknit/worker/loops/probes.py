"""Tells whether the script had begun the step in which it left its loop.

A `break` may come before a step's work or after it. Hashing the state at every step would tell, but is too
slow. So this watches a few cheap signs, of those that have changed in every step so far.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from reknit.state.inputs import ResumableInput
from reknit.state.inventory import State

Probe = Callable[[], object]

_MOST = 8
_SAMPLES = 16
_DEEPEST = 3
_WIDEST = 1000
_AWAITED_STEPS = 16


class Probes:
    def __init__(self, state: State, inputs: Iterable[ResumableInput]) -> None:
        self._of_inputs = [each.position for each in inputs]
        self._readings = _read([*self._of_inputs, *_find(state, _DEEPEST)])
        self._last: dict[Probe, object] | None = None
        self._steps = 0

    def finish_step(self) -> None:
        if not (before := self._readings):
            return
        self._steps += 1
        changed = [
            (probe, reading)
            for probe, reading in _read(before).items()
            # To compare these waits for the device, so they are trusted after the first steps.
            if (self._steps > _AWAITED_STEPS and getattr(reading, "is_on_accelerator", False))
            or reading != before[probe]
        ]
        self._readings = dict(changed[:: 1 + len(changed) // _MOST])

    def is_unchanged(self, *, with_inputs: bool = True) -> bool:
        # Until a step has shown which values belong to it, one that changes may be a validation's best score.
        of_tensors = {each: one for each, one in self._readings.items() if not _is_of_an_entry(each)}
        readings = self._readings if self._steps or not of_tensors else of_tensors
        wanted = {each: one for each, one in readings.items() if with_inputs or each not in self._of_inputs}
        return bool(readings) and _read(wanted) == wanted

    def freeze(self) -> None:
        """Take the last readings, before the code that follows the loop changes the state."""
        if self._last is None:
            self._last = _read(self._readings)

    def has_changed(self) -> bool | None:
        """Return whether the state changed between the last step and `freeze`, or None if no probe tells."""
        self.freeze()
        return self._last != self._readings if self._readings else None


def _read(probes: Iterable[Probe]) -> dict[Probe, object]:
    readings = {}
    for probe in probes:
        with suppress(LookupError, RuntimeError):  # A key has gone, or a tensor keeps no version.
            readings[probe] = probe()
    return readings


def _find(value: Any, depth: int) -> Iterator[Probe]:
    """Yield probes for `value` and its parts. None of them waits for a device."""
    torch: Any = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        yield lambda: value.flat[:: 1 + value.size // _SAMPLES].tobytes()
    elif torch and isinstance(value, torch.nn.Module):
        for tensor in itertools.chain(value.parameters(), value.buffers()):
            yield functools.partial(getattr, tensor, "_version")
    elif torch and isinstance(value, torch.optim.Optimizer):  # Fused kernels leave the versions alone.
        yield lambda: [_fingerprint(slot) for slot in next(iter(value.state.values()), {}).values()]
    elif depth and isinstance(value, Mapping | list | tuple):
        for key in itertools.islice(value if isinstance(value, Mapping) else range(len(value)), _WIDEST):
            yield functools.partial(_fingerprint_of_entry, value, key)
            yield from _find(value[key], depth - 1)
    elif "tensorflow" in sys.modules:
        from reknit.state.tf_probes import probes_of

        yield from probes_of(value)


def _is_of_an_entry(probe: Probe) -> bool:
    return getattr(probe, "func", None) is _fingerprint_of_entry


def _fingerprint_of_entry(container: Any, key: Any) -> object:
    return _fingerprint(container[key])


def _fingerprint(value: Any) -> object:
    if isinstance(value, int | float | str):
        return repr(value)  # As text, a NaN equals itself.
    return id(value), len(value) if isinstance(value, list | dict | set) else getattr(value, "_version", None)
