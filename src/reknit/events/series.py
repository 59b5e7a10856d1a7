"""Sorts logged values into a series for each metric. A long series waits on the local disk."""

import struct
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np

from reknit.events.tensorboard import SCORE_PREFIX
from reknit.units import KIB

_POINT = struct.Struct("<Qf")
_POINTS = np.dtype([("step", "<u8"), ("value", "<f4")])
_IN_MEMORY = 256 * KIB


class MetricSeries:
    """Keeps the values of the first `most` metrics: rank 0's by name, and then the other ranks'."""

    def __init__(self, scalars: Iterable[tuple[str, int, float]], most: int) -> None:
        self.names: set[str] = set()
        self._files: dict[str, IO[bytes]] = {}
        for name, step, value in scalars:
            if name not in self.names:
                self.names.add(name)
                self._files[name] = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115  See `close`.
                if len(self._files) > most:
                    self._files.pop(self.kept[-1]).close()
            if file := self._files.get(name):
                file.write(_POINT.pack(step, value))

    @property
    def kept(self) -> list[str]:
        return sorted(self._files, key=lambda name: ("/rank-" in name, name))

    def points(self, name: str) -> tuple[Sequence[int], Sequence[float]]:
        """Return a metric's rising steps, and its values. One that went back has dropped its later steps."""
        self._files[name].seek(0)
        points = np.frombuffer(self._files[name].read(), _POINTS)
        if name.startswith(SCORE_PREFIX):  # Scores come in any order.
            points = points[np.argsort(points["step"], kind="stable")]
        lowest_from_here = np.minimum.accumulate(points["step"][::-1])[::-1]
        points = points[np.append(points["step"][:-1] < lowest_from_here[1:], True)]
        return points["step"].astype(np.uint64).data, points["value"].astype(np.float32).data

    def close(self) -> None:
        for file in self._files.values():
            file.close()
