"""Starts the generators of a script that sets no seed as they were at the run's first start.

Otherwise each restart would draw another split of the data, and train on what was held out.
"""

import functools
import importlib.util
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from reknit.worker.bootstrap.preload import is_import

_Seeders = dict[str, Callable[[Any, str], None]]

_marks: list[float] = []
_signs_of_use: list[Callable[[], bool]] = []


def seed_generators(seed: str) -> None:
    """Seed Python's, NumPy's and PyTorch's, each as soon as it is loaded. The script's own seeds win."""
    random.seed(seed)
    random.gauss()  # It leaves a spare value in the state, which stays through draws and goes with a seed.
    _marks.append((first := random.getstate())[-1])
    _signs_of_use.append(lambda: not has_own_seed() and random.getstate() != first)
    seeders: _Seeders = {"numpy.random": _seed_numpy, "torch": _seed_torch}
    for name in seeders.keys() & sys.modules.keys():
        seeders.pop(name)(sys.modules[name], seed)
    sys.meta_path.insert(0, _AroundImports(seeders, seed))


def has_own_seed() -> bool:
    """Return whether the script has seeded Python's generator, so that what imports draw from it counts."""
    return bool(_marks) and random.getstate()[-1] not in _marks


def has_used_seed() -> bool:
    """Return whether the script has drawn numbers that come from the run's seed."""
    return any(each() for each in _signs_of_use)


def seed_anew() -> None:
    """Give a forked worker numbers of its own, as a new process would have. Python does so itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def end_seeding() -> None:
    """Give later generators the system's entropy, since a resumed loop would get its first seeds again."""
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _AroundImports)]
    bit_generator: Any = sys.modules.get("numpy.random.bit_generator")
    if isinstance(entropy := getattr(bit_generator, "randbits", None), _RepeatedEntropy):
        bit_generator.randbits = entropy.original


def _seed_numpy(numpy_random: Any, seed: str) -> None:
    numpy_random.set_bit_generator(bits := numpy_random.MT19937(_bits(f"{seed} numpy", 64)))
    first = repr(bits.state)
    # A seed of the script's drops the sequence.
    _signs_of_use.append(lambda: bits.seed_seq is not None and repr(bits.state) != first)
    numpy_random.bit_generator.randbits = _RepeatedEntropy(numpy_random.bit_generator.randbits, seed)
    os.register_at_fork(after_in_child=end_seeding)


def _seed_torch(torch: Any, seed: str) -> None:
    torch.manual_seed(own := _bits(f"{seed} torch", 32))  # Scripts pass `initial_seed()` on to NumPy.
    _signs_of_use.append(lambda: bool(torch.initial_seed() == own))


def _bits(key: str, count: int) -> int:
    return random.Random(key).getrandbits(count)


class _RepeatedEntropy:
    """What NumPy seeds a new generator with, as in `default_rng()`."""

    def __init__(self, original: Callable[[int], int], seed: str) -> None:
        self.original = original
        self._seed = seed
        self._calls = Counter[str]()

    def __call__(self, count: int) -> int:
        # Calls are counted for each module, since a warm worker skips those that imports make.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        self._calls[caller] += 1
        if "-packages/" not in sys._getframe(1).f_code.co_filename:
            _signs_of_use.append(lambda: True)
        return _bits(f"{self._seed} {caller} {self._calls[caller]}", count)


class _AroundImports:
    """A finder that seeds modules once they have loaded, and undoes what libraries draw as they load.

    A warm worker has those libraries already, and so would draw other numbers than a cold one.
    """

    def __init__(self, seeders: _Seeders, seed: str) -> None:
        self._seeders = seeders
        self._seed = seed
        self._libraries_loading = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (self._libraries_loading and name not in self._seeders) or not is_import():
            return None
        spec = importlib.util.find_spec(name)
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        if name in self._seeders or "-packages/" in spec.loader.path:
            vars(spec.loader)["exec_module"] = functools.partial(self._load, spec.loader)
        return spec

    def _load(self, loader: SourceFileLoader, module: ModuleType) -> None:
        del vars(loader)["exec_module"]
        before = random.getstate()
        self._libraries_loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._libraries_loading -= 1
        if not has_own_seed() and threading.current_thread() is threading.main_thread():
            random.setstate(before)
        if seeder := self._seeders.pop(loader.name, None):
            seeder(module, self._seed)
