"""reknit keeps distributed training alive.

The names in `__all__`, and the packages named after a framework or a trainer, are public.
Every other module is private.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from reknit.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    PeerError,
    ReknitError,
    StateError,
    StorageError,
    SupersededError,
)

if TYPE_CHECKING:
    from reknit import lightning as lightning
    from reknit import tensorflow as tensorflow
    from reknit import torch as torch
    from reknit import transformers as transformers
    from reknit.checkpoint.repository.retention import Keep
    from reknit.records import Records
    from reknit.worker.checkpoints import Checkpoints
    from reknit.worker.run import Run

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "ConfigError",
    "DataError",
    "Keep",
    "PeerError",
    "Records",
    "ReknitError",
    "Run",
    "StateError",
    "StorageError",
    "SupersededError",
]

_HOMES = {
    "Checkpoints": "reknit.worker.checkpoints",
    "Keep": "reknit.checkpoint.repository.retention",
    "Records": "reknit.records",
    "Run": "reknit.worker.run",
}
_FRAMEWORKS = ("lightning", "tensorflow", "torch", "transformers")


def __getattr__(name: str) -> Any:
    # On demand, because even NumPy reads variables at import that a script may be about to set.
    if name in _FRAMEWORKS:
        return importlib.import_module(f"reknit.{name}")
    if name in _HOMES:
        # A warm worker has these modules loaded already, so they would not import NumPy as in a cold one.
        # It must meet that import at the same line, where it compares its environment with the standby's.
        importlib.import_module("numpy")
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'reknit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_FRAMEWORKS]


# Under `--no-python` another program has started this Python, so it connects to the agent only now.
if os.environ.get("REKNIT_WORKER_PID") == "any":
    importlib.import_module("reknit.worker.bootstrap.program").become_worker()
