"""What `self.log` has gathered: saves the sums of an unfinished epoch, and passes the values to the run."""

import dataclasses
from typing import Any

import torch

from reknit.lightning.library import Library
from reknit.worker.loops.passes import Place

_TABLES = "_callback_metrics", "_logged_metrics", "_progress_bar_metrics"
_FLAGS = "_current_fx", "_first_loop_iter"
_SUMS = "value", "cumulated_batch_size", "_forward_cache"


class LoggedMetrics:
    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self._connector = trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        self._classes = library.module("trainer.connectors.logger_connector.result")

    def of_step(self) -> dict[str, Any]:
        """Return what was logged for each step, without computing anything or waiting for a GPU."""
        return {
            each.meta.name: value
            for each in self._results.values()
            if each.meta.on_step and not each.has_reset and _is_number(value := each._forward_cache)
        }

    def known(self) -> dict[str, Any]:
        return dict(self._connector._callback_metrics)

    def since(self, known: dict[str, Any]) -> dict[str, Any]:
        """Return what has been computed anew, as at the end of a validation or of an epoch."""
        of_step = {each.meta.name for each in self._results.values() if each.meta.on_step}
        return {
            name: value
            for name, value in self._connector._callback_metrics.items()
            if value is not known.get(name) and name not in of_step and _is_number(value)
        }

    def record(self) -> Place:
        tables = {name: getattr(self._connector, name) for name in _TABLES}
        return {
            "tables": {name: {key: _pack(each) for key, each in tables[name].items()} for name in tables},
            "flags": {name: getattr(self._connector, name) for name in _FLAGS},
            "results": {key: _describe(each) for key, each in self._results.items() if not each.has_reset},
        }

    def put(self, record: Place) -> None:
        for name, table in record["tables"].items():
            setattr(self._connector, name, {key: self._unpack(each) for key, each in table.items()})
        vars(self._connector).update(record["flags"])
        self._results.clear()
        self._results.update({key: self._remake(each) for key, each in record["results"].items()})

    def _remake(self, saved: Place) -> Any:
        classes = self._classes

        def differs(own: Any, logged: Any) -> bool:
            # A process group cannot be saved, and `sync_dist` depends on the number of ranks.
            if own.reduce_fx is not logged.reduce_fx:
                return True
            result.meta = logged
            return False

        meta = type("Restored", (classes._Metadata,), {"__ne__": differs})(**saved["meta"])
        meta.sync = classes._Sync(fn=self._trainer.strategy.reduce, **saved["sync"])
        result = classes._ResultMetric(meta, saved["is_tensor"])
        vars(result).update({name: self._unpack(each) for name, each in saved["sums"].items()})
        result._update_count = 1
        if not result.is_tensor:
            result.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
        return result

    def _unpack(self, packed: Any) -> Any:
        if not isinstance(packed, tuple):
            return packed
        content, dtype, is_on_cpu = packed
        device = "cpu" if is_on_cpu else self._trainer.strategy.root_device
        return torch.tensor(content, dtype=getattr(torch, dtype), device=device)


def _describe(result: Any) -> Place:
    meta = result.meta
    fields = {
        each.name: getattr(meta, each.name) for each in dataclasses.fields(meta) if each.name != "_sync"
    }
    sums = {name: value for name in _SUMS if isinstance(value := getattr(result, name, None), torch.Tensor)}
    return {
        "meta": fields | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "sums": {name: _pack(each) for name, each in sums.items()},
    }


def _pack(value: Any) -> Any:
    """Return a tensor as plain values. A metric that is NaN must not mark the checkpoint as diverged."""
    if not isinstance(value, torch.Tensor):
        return value
    local = value.to_local() if hasattr(value, "to_local") else value
    return local.tolist(), str(local.dtype).removeprefix("torch."), local.is_cpu


def _is_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
