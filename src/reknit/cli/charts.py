"""Lays out a metric as a chart for the report."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

_COLUMNS = 400

Point = tuple[float, float]


class Chart(NamedTuple):
    """A metric's chart. `lines`, `gaps` and `faults` are in hundredths of the plot."""

    name: str
    lines: list[list[Point]]
    gaps: list[tuple[float, float]]
    """The spans in which the metric is NaN or infinite."""
    faults: list[float]
    steps: tuple[int, int]
    values: tuple[float, float] | None
    last: float


def chart_of(name: str, steps: Sequence[int], points: Sequence[float], faults: list[int]) -> Chart:
    """Return a chart that keeps each column's lowest and highest value, so that no spike is lost."""
    lowest = min(filter(math.isfinite, points), default=None)
    values = None if lowest is None else (lowest, max(filter(math.isfinite, points)))
    across, up = scale(steps[0], steps[-1]), scale(*(values or (0, 0)))
    lines: list[list[Point]] = []
    gaps: list[tuple[float, float]] = []
    was_finite = None
    for _, indexes in itertools.groupby(
        range(len(steps)), lambda at: int(across(steps[at]) * _COLUMNS / 100)
    ):
        column = list(indexes)
        drawn = [at for at in column if math.isfinite(points[at])]
        if drawn:
            extremes = sorted({min(drawn, key=points.__getitem__), max(drawn, key=points.__getitem__)})
            if not was_finite:
                lines.append([])
            lines[-1] += [(across(steps[at]), round(100 - up(points[at]), 2)) for at in extremes]
        if len(drawn) < len(column):
            start = gaps.pop()[0] if was_finite is False else across(steps[column[0]])
            gaps.append((start, across(steps[column[-1]])))
        was_finite = len(drawn) == len(column)
    marks = sorted({across(step) for step in faults if steps[0] <= step <= steps[-1]})
    return Chart(name, lines, gaps, faults=marks, steps=(steps[0], steps[-1]), values=values, last=points[-1])


def scale(low: float, high: float) -> Callable[[float], float]:
    """Return a function that maps `low` to 0 and `high` to 100."""
    return lambda value: round(100 * (value - low) / (high - low), 2) if high > low else 50.0
