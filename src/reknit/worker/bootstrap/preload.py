"""Watches the frameworks' imports, which read the environment once and for all.

A cold worker records the setting of each. A standby repeats them, and hides the modules again. Its
forks then get them at once, provided that the script has arrived at the same setting.
"""

import importlib
import os
import random
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec

WATCHED = (
    "numpy",
    "ml_dtypes",
    "torch",
    "torch._dynamo",
    "tensorflow",
    "keras",
    "tf_keras",
    "lightning",
    "pytorch_lightning",
    # Transformers is lazy, and its time goes into its Trainer. The others come with that, and are watched so
    # that a script which imports one first still gets what that import does to the environment.
    *("transformers", "transformers.trainer", "accelerate", "datasets", "peft", "sklearn"),
)

_OF_HUGGING_FACE = "HF_", "HUGGING", "TRANSFORMERS", "ACCELERATE", "PEFT", "USE_", "XDG_", "CUDA", "TORCH"

# These load late, when trackers have set variables of their own. They read only those with such names.
_LATE = {
    "ml_dtypes": (),
    "torch._dynamo": ("TORCH", "PYTORCH", "TRITON", "INDUCTOR", "DYNAMO", "CUDA", "AOT"),
    "sklearn": ("SKLEARN", "OMP_"),
    **dict.fromkeys(("transformers.trainer", "accelerate", "datasets", "peft"), _OF_HUGGING_FACE),
}

Changes = dict[str, str | None]


def changes_since(before: dict[str, str]) -> Changes:
    now = dict(os.environ)
    return {name: now.get(name) for name in before.keys() | now.keys() if before.get(name) != now.get(name)}


def apply_changes(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class Recorder:
    """A finder that finds nothing."""

    def __init__(self, record: Callable[..., object]) -> None:
        self._record = record
        self._at_launch = dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in WATCHED and _is_outermost_import():
            self._record(
                module=name,
                changes=changes_since(self._at_launch),
                path=list(map(str, sys.path)),
                cwd=os.getcwd(),
            )


class Preloaded:
    """One recorded import, done ahead of time."""

    def __init__(self, module: str, changes: Changes, path: list[str], cwd: str) -> None:
        self.module = module
        self.setting = changes, path, cwd
        self.effects: Changes = {}
        """What the import itself did to the environment."""
        self.brought: list[str] = []
        """The watched modules that it loaded."""
        self.has_drawn = False
        """Whether it drew from Python's generator."""

    def load(self, at_launch: dict[str, str]) -> None:
        changes, sys.path[:], cwd = self.setting
        os.environ.clear()
        os.environ.update(at_launch)
        apply_changes(changes)
        os.chdir(cwd)
        before, absent = dict(os.environ), [name for name in WATCHED if name not in sys.modules]
        generator = random.getstate()
        importlib.import_module(self.module)
        self.has_drawn = random.getstate() != generator
        self.effects = changes_since(before)
        self.brought = [name for name in absent if name in sys.modules]

    def fits(self, changes: Changes) -> bool:
        recorded, path, _ = self.setting
        differing = {name for name, _ in changes.items() ^ recorded.items()}
        if self.module in _LATE:
            return not any(name.startswith(_LATE[self.module]) for name in differing)
        return not differing and list(map(str, sys.path)) == path


class PreloadedImporter:
    """A finder and loader that hands out the hidden modules, or calls `start_cold`."""

    def __init__(
        self, preloaded: list[Preloaded], start_cold: Callable[[], object], has_own_seed: Callable[[], bool]
    ) -> None:
        self._has_own_seed = has_own_seed
        self._start_cold = start_cold
        self._at_launch = dict(os.environ)
        self._waiting = {name: each for each in preloaded for name in each.brought}
        self._specs = {name: sys.modules[name].__spec__ for name in self._waiting}
        self._hidden: dict[str, dict[str, types.ModuleType]] = {name: {} for name in self._waiting}
        for name in list(sys.modules):
            # Submodules go with their package, which may use them without an import.
            if (owner := name if name in self._hidden else name.partition(".")[0]) in self._hidden:
                self._hidden[owner][name] = sys.modules.pop(name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        if not is_import():  # Someone only asks whether it is installed.
            return self._specs[name]
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: types.ModuleType) -> None:
        step = self._waiting[placeholder.__name__]
        # Whatever came earlier is part of it too, as NumPy is of PyTorch. Its setting has their effects.
        while (first := next(iter(self._waiting.values()))) is not step:
            self._hand_out(first)
        if not step.fits(changes_since(self._at_launch)):
            self._start_cold()
        self._hand_out(step)

    def _hand_out(self, step: Preloaded) -> None:
        if step.has_drawn and self._has_own_seed():
            self._start_cold()
        for name in step.brought:
            sys.modules.update(self._hidden[name])
            del self._waiting[name]
        apply_changes(step.effects)


def _frames() -> list[types.FrameType]:
    frames, frame = [], sys._getframe().f_back
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_import() -> bool:
    callers = (frame.f_code.co_name for frame in _frames())
    return "_find_spec" in callers and next(callers, None) == "_find_and_load_unlocked"


def _is_outermost_import() -> bool:
    loading = (frame.f_globals.get("__name__") for frame in _frames() if frame.f_code.co_name == "<module>")
    return is_import() and not any(name in WATCHED for name in loading)
