"""Calls the epoch hooks of a `PyDataset`, so that every worker and a restart can make the same calls.

Such a dataset shuffles itself in them, in attributes that may be too large to save.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from reknit.records.fingerprint import fingerprint_of
from reknit.state.generators import Generator
from reknit.state.keras_kinds import is_keras3
from reknit.state.tf_random_kernels import python_generators
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.python_state import PythonState, differences
from reknit.tensorflow.savepoints import keeping

Call = tuple[str, bytes]
"""A hook's name, and the states from which it drew."""


class EpochHooks:
    """What all calls of `fit` have done to one dataset."""

    def __init__(self, source: Any, outlines: Mapping[str, object]) -> None:
        """The `outlines` are those of the dataset's values before any call."""
        self.calls: list[Call] = []
        self.seeded_calls = 0 if is_keras3(source) else 1
        """Even ones end a pass and odd ones begin one. Keras 3 also ends one before the first."""
        self._first_seeded_call = self.seeded_calls
        self._outlines = dict(outlines)
        """Of each value as the hooks alone have made it. It is "mixed" once other code has had a part."""
        self.changed: set[str] = set()
        """The paths of the values that they have changed."""
        self.filled: set[str] = set()
        """Those of them that a hook has left with rows, and so has not merely emptied."""
        self.have_drawn = False
        self._fingerprints: dict[str, str] = {}

    @property
    def have_run(self) -> bool:
        return bool(self.calls) or self.seeded_calls > self._first_seeded_call

    def have_made(self, path: str, value: Any, code: PythonState) -> bool:
        """Return whether no other code has changed the value, so that the same calls may make it again."""
        return path in self.changed and self._outlines[path] == code.outline(value)

    def fingerprint(self, path: str, value: Any) -> str:
        """Return that of a value that they have made. It is kept until they change the value again."""
        if path not in self._fingerprints:
            self._fingerprints[path] = fingerprint_of_value(value)
        return self._fingerprints[path]

    def call(self, source: Any, name: str, code: PythonState, peers: Peers) -> None:
        """Let the hook draw from the chief's generators as they are, and note their states."""
        generators = _generators(code)
        own = {path: each.dump()[0] for path, each in generators.items()}
        before = _load(generators, peers.from_chief(msgspec.json.encode(own)))
        self._call(source, name, code)
        used = {
            path: before.get(path) for path, each in generators.items() if each.dump()[0] != before.get(path)
        }
        self.calls.append((name, msgspec.json.encode(used)))

    def replay(self, source: Any, calls: list[Call], code: PythonState) -> None:
        generators = _generators(code)
        for name, states in calls[len(self.calls) :]:
            with keeping(list(generators.values())):
                _load(generators, states)
                self._call(source, name, code)
            self.calls.append((name, states))

    def call_with_seeds(self, source: Any, total: int, code: PythonState, seed: int) -> None:
        """Make up that many calls, each of which draws from generators with a seed of its own."""
        while self.seeded_calls < total:
            with keeping(generators := list(_generators(code).values())):
                seeds = np.random.RandomState([seed, self.seeded_calls])
                for generator in generators:
                    generator.reseed(int(seeds.randint(2**31)))
                self._call(source, "on_epoch_begin" if self.seeded_calls % 2 else "on_epoch_end", code)
            self.seeded_calls += 1

    def _call(self, source: Any, name: str, code: PythonState) -> None:
        hook = getattr(source, name, None)
        if not hook or getattr(hook, "__qualname__", "").startswith(("PyDataset.", "Sequence.")):
            return
        before, generators = code.outlines(), _generators(code).values()
        draws = [each.dump()[0] for each in generators]
        hook()
        self.have_drawn |= draws != [each.dump()[0] for each in generators]
        bindings, after = code.bindings(), code.outlines()
        for path in differences(before, after):
            is_own = self._outlines.get(path) == before.get(path)
            self._outlines[path] = after.get(path) if is_own else "mixed"
            self.changed.add(path)
            self._fingerprints.pop(path, None)
            if path in bindings and _has_rows(bindings[path].value):
                self.filled.add(path)


def fingerprint_of_value(value: Any) -> str:
    return fingerprint_of({"value": value}, is_whole=True)


def _has_rows(value: Any) -> bool:
    if not (isinstance(value, list) or getattr(value, "shape", None)) or len(value) < 2:
        return False
    return hasattr(value, "iloc") or not isinstance(value[0], bool | np.bool_ | None)


def _generators(code: PythonState) -> dict[str, Generator]:
    shared = zip(("random", "numpy.random", "tensorflow"), python_generators(), strict=False)
    return dict(shared) | code.generators


def _load(generators: dict[str, Generator], encoded: bytes) -> dict[str, Any]:
    states: dict[str, Any] = msgspec.json.decode(encoded)
    for path, generator in generators.items():
        if states.get(path):
            generator.load(states[path], bool).apply()
    return states
