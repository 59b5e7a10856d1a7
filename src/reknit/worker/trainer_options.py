"""What the adapters for trainers share about their options."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from reknit import units
from reknit.errors import ConfigError
from reknit.ipc.context import current_context
from reknit.storage import resolve
from reknit.worker.session import Options

finished_stages: Counter[str] = Counter()
"""How many trainings this process has finished, by directory. Each has a stage of its own there."""


def options_of(given: Mapping[str, Any]) -> Options:
    """Return the options of `Run` that `attach` was given."""
    known = {field.name for field in dataclasses.fields(Options)}
    if name := min(given.keys() - known, default=None):
        raise ConfigError(f"`attach` has no argument {name!r}.{units.did_you_mean(name, known)}")
    return Options(**given)


def location_of(options: Options) -> str:
    """Return the directory or the bucket that a session with these options uses."""
    worker = current_context()
    directory = worker.directory if worker and options.directory is None else options.directory
    if directory is None:
        raise ConfigError(
            "The run has no directory. Start with `reknit run --dir DIR`, or pass directory=DIR to `attach`."
        )
    return resolve(directory)
