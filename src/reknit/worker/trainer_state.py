"""What the adapters for trainers share about the run's state."""

from collections import ChainMap

from reknit.errors import ConfigError
from reknit.state.inventory import State


def with_further(own: State, further: State | None) -> State:
    """Return a trainer's own objects together with those that `attach` was given as `state`."""
    if further is None:
        return own
    if taken := own.keys() & further.keys():
        raise ConfigError(f"`state` has the key {min(taken)!r}, which `attach` uses itself. Rename it.")
    # A restore replaces a plain value, and must do that in the script's own dict.
    return ChainMap(further, own)


def replaced_error(method: str) -> ConfigError:
    return ConfigError(
        "A hook has replaced an optimizer or a scheduler, which a resumed run would not have. End "
        f"`{method}` at this step, and go on with the new ones in a second call."
    )
