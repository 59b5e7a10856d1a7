"""Reads and sets what this rank has added up in an epoch, for `self.log` and in `torchmetrics`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torchmetrics

from reknit.errors import ConfigError, StateError
from reknit.lightning.moments import is_moment, joined
from reknit.worker.loops.resizing import WITH_MIN_HOSTS
from reknit.worker.trainers.sums import AS_JSON, Reduction, Sums, array_for, is_plain_value, value_in

_REDUCTIONS: dict[str, Reduction] = {
    "dim_zero_sum": "sum",
    "dim_zero_mean": "mean",
    "dim_zero_max": "max",
    "dim_zero_min": "min",
}


class _State(NamedTuple):
    name: str
    how: Reduction
    """A tensor with another reduction counts as "cat": a list of the ranks' parts, merged on resuming."""
    owner: Any
    attribute: str

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.attribute)

    @property
    def tensors(self) -> list[Any]:
        if isinstance(value := self.value, list):
            return value
        return [value] if self.how != "cat" or self.owner.update_called else []

    @property
    def is_plain(self) -> bool:
        is_list = isinstance(self.value, list)
        return all(type(each) is torch.Tensor or (is_list and is_plain_value(each)) for each in self.tensors)

    @property
    def can_merge(self) -> bool:
        """Whether one rank can take over the parts of several. Without a reduction, only `compute` could."""
        if self.how != "cat" or isinstance(self.value, list):
            return True
        return bool(self.owner._reductions[self.attribute]) or is_moment(self.owner, self.attribute)


class EpochSums:
    def __init__(self, trainer: Any) -> None:
        self._results = trainer.fit_loop.epoch_loop._results
        modules = trainer.lightning_module.named_modules()
        self._metrics = {name: each for name, each in modules if isinstance(each, torchmetrics.Metric)}

    def read(self) -> Sums:
        sums: Sums = {}
        for each in self._states():
            if each.is_plain:
                arrays = _as_arrays(each.tensors)
                if each.attribute == "cumulated_batch_size":  # A rank's part must match that of the value.
                    arrays = [array.astype(float) for array in arrays]
                sums[each.name] = each.how, arrays if each.how == "cat" else arrays[0]
        return sums

    def put(self, sums: Sums, device: Any) -> None:
        for each in self._states():
            if each.name not in sums:
                continue
            live, saved = each.value, sums[each.name][1]
            parts, arrays = saved if each.how == "cat" else [saved], _as_arrays(each.tensors)
            if len(arrays) == len(parts) and all(map(_is_equal, arrays, parts)):
                continue
            if isinstance(live, list):
                live[:] = [_as_item(part, device) for part in parts]
                continue
            setattr(each.owner, each.attribute, _merged(each, sums))

    def check_can_resize(self) -> None:
        """Raise now, and not when the first host is lost."""
        for each in self._states():
            if each.tensors and not (each.is_plain and each.can_merge):
                raise ConfigError(
                    f"{WITH_MIN_HOSTS}, and {_has_no_reduction(each)}. Use that metric only in validation, "
                    "and reset it there. To keep one size, give --spares in place of --min-hosts."
                )

    def check_resized(self, sums: Sums, ranks_then: int) -> None:
        for each in self._states():
            if not each.is_plain or (not each.can_merge and len(sums.get(each.name, ("", []))[1]) > 1):
                raise StateError(
                    f"The checkpoint is in the middle of an epoch, and {_has_no_reduction(each)}. Finish "
                    f"the epoch on {ranks_then} ranks, as it began."
                )

    def _states(self) -> Iterator[_State]:
        for key, result in self._results.items():
            if result.is_tensor and result.meta.on_epoch and not result.has_reset:
                how = result.meta.reduce_fx.__name__
                yield _State(key, "sum" if how == "mean" else how, result, "value")
                if how == "mean":
                    yield _State(f"{key} samples", "sum", result, "cumulated_batch_size")
        for name, metric in self._metrics.items():
            for attribute, function in metric._reductions.items():
                is_list = isinstance(getattr(metric, attribute), list)
                how = "cat" if is_list else _REDUCTIONS.get(getattr(function, "__name__", ""), "cat")
                yield _State(f"{name} {attribute}", how, metric, attribute)


def _merged(state: _State, sums: Sums) -> Any:
    """Return the parts as one, in the way that the metric's `forward` adds a batch to its state."""
    dtype = torch.float32 if state.attribute == "cumulated_batch_size" else state.value.dtype

    def parts_of(attribute: str) -> list[Any]:
        saved = sums[state.name.removesuffix(state.attribute) + attribute][1]
        return [torch.tensor(part, dtype=dtype, device=state.value.device) for part in saved]

    if state.how != "cat":
        return torch.tensor(sums[state.name][1], dtype=dtype, device=state.value.device)
    parts = parts_of(state.attribute)
    if not parts:
        fresh = state.owner.clone()
        fresh.reset()
        return getattr(fresh, state.attribute)
    if len(parts) == 1 or not state.can_merge:
        return parts[0]
    if not (function := state.owner._reductions[state.attribute]):
        return joined(state.owner, state.attribute, parts_of)
    return function(parts if function is torchmetrics.utilities.dim_zero_cat else torch.stack(parts))


def _has_no_reduction(state: _State) -> str:
    return f"{type(state.owner).__name__} has no reduction that joins the ranks' {state.attribute!r}"


def _is_equal(one: Any, other: Any) -> bool:
    return np.array_equal(one, other, equal_nan=AS_JSON not in (one.dtype, other.dtype))


def _as_item(array: Any, device: Any) -> Any:
    if array.dtype != AS_JSON:
        return torch.tensor(array, device=device)
    return value_in(array)


def _as_arrays(tensors: list[Any]) -> list[Any]:
    """Wait for a GPU once, and not for each of a long list."""
    if any(type(each) is not torch.Tensor for each in tensors):
        return list(map(_as_array, tensors))
    if len({(each.dtype, each.device) for each in tensors}) != 1 or len(tensors) == 1:
        return list(map(_as_array, tensors))
    flat = _as_array(torch.cat([each.reshape(-1) for each in tensors]))
    pieces = np.split(flat, np.cumsum([each.numel() for each in tensors[:-1]]))
    return [piece.reshape(each.shape) for piece, each in zip(pieces, tensors, strict=True)]


def _as_array(tensor: Any) -> Any:
    if type(tensor) is not torch.Tensor:
        return array_for(tensor)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
