"""A metric as a chart for the report. Pure."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

_COLUMNS = 400

Point = tuple[float, float]


class Chart(NamedTuple):
    """`lines`, `gaps` and `faults` are in hundredths of the plot."""

    name: str
    lines: list[list[Point]]
    gaps: list[tuple[float, float]]
    """From where to where the metric is NaN or infinite."""
    faults: list[float]
    steps: tuple[int, int]
    values: tuple[float, float] | None
    last: float


def chart_of(name: str, points: dict[int, float], faults: list[int]) -> Chart:
    """Each column keeps its lowest and its highest value, so that no spike is thinned away."""
    steps, finite = sorted(points), list(filter(math.isfinite, points.values()))
    values = (min(finite), max(finite)) if finite else None
    across, up = scale(steps[0], steps[-1]), scale(*(values or (0, 0)))
    lines: list[list[Point]] = []
    gaps: list[tuple[float, float]] = []
    was_sound = None
    for _, in_column in itertools.groupby(steps, lambda step: int(across(step) * _COLUMNS / 100)):
        column = list(in_column)
        sound = [step for step in column if math.isfinite(points[step])]
        if sound:
            extremes = sorted({min(sound, key=points.__getitem__), max(sound, key=points.__getitem__)})
            if not was_sound:
                lines.append([])
            lines[-1] += [(across(step), round(100 - up(points[step]), 2)) for step in extremes]
        if len(sound) < len(column):
            start = gaps.pop()[0] if was_sound is False else across(column[0])
            gaps.append((start, across(column[-1])))
        was_sound = len(sound) == len(column)
    marks = sorted({across(step) for step in faults if steps[0] <= step <= steps[-1]})
    return Chart(name, lines, gaps, marks, (steps[0], steps[-1]), values, points[steps[-1]])


def scale(low: float, high: float) -> Callable[[float], float]:
    return lambda value: round(100 * (value - low) / (high - low), 2) if high > low else 50.0
