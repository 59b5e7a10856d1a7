"""Follows the generators of a loader's worker processes, which report them with each batch."""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from reknit.worker.loops.randomness import (
    States,
    global_states,
    own_states,
    set_global_states,
    set_own_states,
)


class InWorker:
    """Runs in each worker process, whose generators move on with every batch that it makes."""

    def __init__(self, loader: Any, least: int = 0) -> None:
        """A batch of fewer than `least` samples is only reported."""
        self.states: dict[int, States] = {}
        self._least = least
        self._collate, self._initialize = loader.collate_fn, loader.worker_init_fn
        self._sent: States = {}

    def initialize(self, number: int) -> None:
        if self._initialize:
            self._initialize(number)
        self._sent = self._states()
        if saved := self.states.get(number):
            set_global_states({name: saved.get(name, each) for name, each in global_states().items()})
            set_own_states(get_worker_info().dataset, saved)
            set_own_states(SimpleNamespace(collate_fn=self._collate), saved)

    def collate(self, samples: Any) -> tuple[Any, "_Report"]:
        is_dropped = bool(self._least) and len(samples) < self._least
        batch = None if is_dropped else self._collate(samples)
        before, self._sent = self._sent, self._states()
        changed = {name: each for name, each in self._sent.items() if each != before.get(name)}
        return batch, _Report(get_worker_info().id, changed, is_dropped)

    def receive(self, report: "_Report") -> None:
        """Note in the main process what a worker has drawn from."""
        if report.states:
            self.states[report.worker] = self.states.get(report.worker, {}) | report.states

    def _states(self) -> States:
        collator = SimpleNamespace(collate_fn=self._collate)
        return global_states() | own_states(get_worker_info().dataset) | own_states(collator)


class _Report:
    """Says which generators a worker has drawn from. As no container, it is left alone by `pin_memory`."""

    def __init__(self, worker: int, states: States, is_dropped: bool) -> None:
        self.worker, self.states, self.is_dropped = worker, states, is_dropped


def is_reporting(loader: Any) -> bool:
    """Return whether reknit stands in for the loader's `collate_fn`, as `run.batches` does too."""
    return isinstance(getattr(loader.collate_fn, "__self__", None), InWorker)


def spawn_reporting(iterator: Any, loader: Any, spawn: Callable[[], None]) -> None:
    """Have `spawn` start workers whose reports the script does not see."""
    in_worker = iterator.reknit_workers = InWorker(loader)
    own = {name: vars(loader)[name] for name in ("collate_fn", "worker_init_fn")}
    vars(loader).update(collate_fn=in_worker.collate, worker_init_fn=in_worker.initialize)
    try:
        spawn()
    finally:
        vars(loader).update(own)
    reference = weakref.ref(iterator)

    def get_data() -> tuple[Any, Any]:
        iterator: Any = reference()
        index, data = type(iterator)._get_data(iterator)
        if type(data) in (tuple, list):
            data, report = data
            in_worker.receive(report)
        return index, data

    iterator._get_data = get_data


def as_made(loader: Any) -> dict[str, Any]:
    """Return the script's own functions of a loader, even while `spawn_reporting` has replaced them."""
    owner = loader.collate_fn.__self__ if is_reporting(loader) else None
    return {"collate_fn": owner._collate, "worker_init_fn": owner._initialize} if owner else {}


def worker_states(iterator: Any) -> dict[int, States] | None:
    """Return the generators that persistent workers have drawn from, or None if they do not report."""
    in_worker = getattr(iterator, "reknit_workers", None)
    return in_worker and dict(in_worker.states)


def drain(iterator: Any) -> None:
    """Receive the batches that were prefetched for a pass that the script has left."""
    while iterator._tasks_outstanding:
        iterator._get_data()
        iterator._tasks_outstanding -= 1
