"""Joins the ranks' parts of the `torchmetrics` that keep moments, and declare no reduction for them."""

from collections.abc import Callable
from typing import Any

import torch

_COUNTS = {"PearsonCorrCoef": "n_total", "NormalizedRootMeanSquaredError": "total"}
_MEANS = "mean_x", "mean_y", "mean_val"
_PRODUCTS = {
    "var_x": ("mean_x", "mean_x"),
    "var_y": ("mean_y", "mean_y"),
    "corr_xy": ("mean_x", "mean_y"),
    "var_val": ("mean_val", "mean_val"),
}
"""The sums of products of deviations, with the means that those are from."""
_OTHERS = {
    "n_total": "sum",
    "total": "sum",
    "target_squared": "sum",
    "min_val": "amin",
    "max_val": "amax",
    "max_abs_dev_x": "amax",
    "max_abs_dev_y": "amax",
}


def is_moment(metric: Any, attribute: str) -> bool:
    return bool(_count_of(metric)) and attribute in (*_MEANS, *_PRODUCTS, *_OTHERS)


def joined(metric: Any, attribute: str, parts_of: Callable[[str], list[Any]]) -> Any:
    """Return the state that one rank would have after all of the parts' updates, by Chan's formula."""

    def stacked(name: str) -> Any:
        return torch.stack(parts_of(name))

    counts = stacked(_count_of(metric))

    def mean(name: str) -> Any:
        return (counts * stacked(name)).sum(0) / counts.sum(0).clamp(min=1)

    if attribute in _MEANS:
        return mean(attribute)
    if attribute in _PRODUCTS:
        one, other = (stacked(name) - mean(name) for name in _PRODUCTS[attribute])
        return (stacked(attribute) + counts * one * other).sum(0)
    return getattr(stacked(attribute), _OTHERS[attribute])(0)


def _count_of(metric: Any) -> str:
    names = (each.__name__ for each in type(metric).__mro__ if each.__module__.startswith("torchmetrics."))
    return next((_COUNTS[name] for name in names if name in _COUNTS), "")
