"""Rectangular parts of a tensor."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from types import EllipsisType
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self._stop(), other._stop())
        shape = tuple(end - begin for begin, end in zip(start, stop, strict=True))
        return Box(start, shape) if all(length > 0 for length in shape) else None

    def within(self, outer: "Box") -> tuple[slice | EllipsisType, ...]:
        """Return the index that views this box in an array that holds `outer`, also with no dimensions."""
        if self == outer:
            return (...,)
        spans = zip(self.start, self.shape, outer.start, strict=True)
        return tuple(slice(start - origin, start - origin + length) for start, length, origin in spans)

    def split(self, most: int, axis: int = 0) -> Iterator["Box"]:
        """Yield non-empty boxes of at most `most` elements, each a contiguous run of this one."""
        if self.volume <= most:
            if self.volume:
                yield self
            return
        length = self.shape[axis]
        rows = max(1, most // (self.volume // length))
        for first in range(0, length, rows):
            start = (*self.start[:axis], self.start[axis] + first, *self.start[axis + 1 :])
            shape = (*self.shape[:axis], min(rows, length - first), *self.shape[axis + 1 :])
            yield from Box(start, shape).split(most, axis + 1)

    def _stop(self) -> Iterator[int]:
        return map(int.__add__, self.start, self.shape)


def coalesce(boxes: Iterable[tuple[Shape, Shape]]) -> tuple[Box, ...]:
    """Join neighbours that make up a box. None of `boxes` may overlap another."""
    joined: list[Box] = []
    for box in itertools.starmap(Box, sorted(boxes)):
        while joined and (both := _around([joined[-1], box])).volume == joined[-1].volume + box.volume:
            joined.pop()
            box = both
        joined.append(box)
    if len(joined) > 1 and (whole := _around(joined)).volume == sum(box.volume for box in joined):
        return (whole,)
    return tuple(joined)


def is_covered(shape: Shape, boxes: Collection[Box]) -> bool:
    """Return whether every element of a tensor lies in one of the boxes. They may overlap."""
    edges = [
        sorted({0, length}.union(*((box.start[axis], box.start[axis] + box.shape[axis]) for box in boxes)))
        for axis, length in enumerate(shape)
    ]
    positions = [{edge: position for position, edge in enumerate(each)} for each in edges]
    cells = np.zeros([len(each) - 1 for each in edges], bool)
    for box in boxes:
        spans = zip(positions, box.start, box.shape, strict=True)
        cells[tuple(slice(at[start], at[start + length]) for at, start, length in spans)] = True
    return bool(cells.all())


def _around(boxes: list[Box]) -> Box:
    start = tuple(map(min, *(box.start for box in boxes)))
    stop = map(max, *(box._stop() for box in boxes))
    return Box(start, tuple(map(int.__sub__, stop, start)))
