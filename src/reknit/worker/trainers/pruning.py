"""Finds a parameter that `torch.nn.utils.prune` may have renamed."""

from typing import Any


def parameter_of(module: Any, name: str) -> Any:
    """Return the parameter that had this name before any pruning."""
    return getattr(module, f"{name}_orig", getattr(module, name))
