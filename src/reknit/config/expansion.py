"""Puts the values of environment variables into a job file's paths, its `env` and the platforms' own keys."""

import os
import re
from collections.abc import Callable
from typing import Any

from reknit.config.job import PATHS
from reknit.config.platform_specs import SPECS

_IN_PATHS = re.compile(r"\$(\$?)(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)", re.ASCII)
_IN_ENV = re.compile(r"\$(\$?)(\{[A-Za-z_]\w*\})", re.ASCII)  # A password may have a bare `$`.
# Bash expands `setup` later, and hyperparameters are arguments, in which Hydra has its own `${name}`.
_OF_PLATFORMS = {key for spec in SPECS.values() for key in spec.model_fields} - {"setup", "hyperparameters"}
_PATTERNS = dict.fromkeys((*PATHS, "inputs", *_OF_PLATFORMS), _IN_PATHS) | {"env": _IN_ENV}


def expand(setting: str, value: Any) -> tuple[Any, list[str]]:
    """Return the value with its variables replaced, and those that are not set and stay as typed."""
    unset = []

    def replace(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        if (text := os.environ.get(found[2].strip("{}"))) is None:
            unset.append(found[0])
            return found[0]
        return text

    return _substitute(setting, value, replace), unset


def escape(setting: str, value: Any) -> Any:
    """Return what `expand` turns into this value."""
    return _substitute(setting, value, lambda found: f"${found[0]}")


def _substitute(setting: str, value: Any, replace: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, list):
        return [_substitute(setting, each, replace) for each in value]
    if isinstance(value, dict) and setting == "volumes":  # Its keys name the claims.
        value = {_substitute(setting, name, replace): each for name, each in value.items()}
    if isinstance(value, dict):
        return {name: _substitute(setting, each, replace) for name, each in value.items()}
    pattern = _PATTERNS.get(setting)
    return pattern.sub(replace, value) if pattern and type(value) is str else value
