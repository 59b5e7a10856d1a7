"""`Gauge`: how a worker shows its progress to its agent."""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple


class Reading(NamedTuple):
    step: int = 0
    beats: int = 0
    """Steps and other signs of life, since the launch."""
    slowest_step: float = 0.0


class Gauge:
    """A worker's progress in shared memory: free to update, and readable after a `kill -9`."""

    _LAYOUT = struct.Struct("qqd")

    def __init__(self, desk: str | Path | None) -> None:
        if desk is None:
            self._memory = mmap.mmap(-1, self._LAYOUT.size)
            return
        with open(Path(desk, "gauge"), "a+b") as file:
            file.truncate(self._LAYOUT.size)
            self._memory = mmap.mmap(file.fileno(), self._LAYOUT.size)

    def set(self, step: int, beats: int, slowest_step: float) -> None:
        self._memory[:] = self._LAYOUT.pack(step, beats, slowest_step)

    def read(self) -> Reading:
        return Reading(*self._LAYOUT.unpack(self._memory))
