"""Calls the epoch hooks of a `PyDataset`, so that every worker and a restart can make the same calls.

Such a dataset shuffles itself in them, in attributes that may be too large to save.
"""

import random
from typing import Any

import msgspec
import numpy as np

from reknit.state.generators import Generator, standard_generator
from reknit.state.keras_kinds import is_keras3
from reknit.state.tf_data_code import DataCode
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.savepoints import keeping

Call = tuple[str, bytes]
"""A hook's name, and the states from which it drew."""


class EpochHooks:
    """What all calls of `fit` have done to one dataset."""

    def __init__(self, source: Any) -> None:
        self.calls: list[Call] = []
        self.seeded_calls = 0 if is_keras3(source) else 1
        """Even ones end a pass and odd ones begin one. Keras 3 also ends one before the first."""
        self._first_seeded_call = self.seeded_calls

    @property
    def have_run(self) -> bool:
        return bool(self.calls) or self.seeded_calls > self._first_seeded_call

    def call(self, source: Any, name: str, code: DataCode, peers: Peers) -> None:
        """Let the hook draw from the chief's generators as they are, and note their states."""
        generators = _generators(code)
        own = {path: each.dump()[0] for path, each in generators.items()}
        before = _load(generators, peers.from_chief(msgspec.json.encode(own)))
        _call(source, name)
        used = {
            path: before.get(path) for path, each in generators.items() if each.dump()[0] != before.get(path)
        }
        self.calls.append((name, msgspec.json.encode(used)))

    def replay(self, source: Any, calls: list[Call], code: DataCode) -> None:
        generators = _generators(code)
        for name, states in calls[len(self.calls) :]:
            with keeping(list(generators.values())):
                _load(generators, states)
                _call(source, name)
            self.calls.append((name, states))

    def call_with_seeds(self, source: Any, total: int, code: DataCode, seed: int) -> None:
        """Make up that many calls, each of which draws from generators with a seed of its own."""
        while self.seeded_calls < total:
            with keeping(generators := list(_generators(code).values())):
                seeds = np.random.RandomState([seed, self.seeded_calls])
                for generator in generators:
                    generator.reseed(int(seeds.randint(2**31)))
                _call(source, "on_epoch_begin" if self.seeded_calls % 2 else "on_epoch_end")
            self.seeded_calls += 1


def _generators(code: DataCode) -> dict[str, Generator]:
    shared = {each.__name__: standard_generator(each) for each in (random, np.random)}
    return {name: each for name, each in shared.items() if each} | code.generators


def _load(generators: dict[str, Generator], encoded: bytes) -> dict[str, Any]:
    states: dict[str, Any] = msgspec.json.decode(encoded)
    for path, generator in generators.items():
        if states.get(path):
            generator.load(states[path], bool).apply()
    return states


def _call(source: Any, name: str) -> None:
    if hook := getattr(source, name, None):
        hook()
