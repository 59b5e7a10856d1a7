"""`Journal`: takes events without ever blocking, and stores them when storage allows."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import TypeVar

from reknit.errors import StorageError
from reknit.events.segments import SegmentWriter
from reknit.events.tensorboard import write_metrics
from reknit.events.types import Alive, Entered, Event, Measured, Pace, Phase, Resumed, Scored
from reknit.storage import Store, open_store
from reknit.storage.mirror import MirroredStore
from reknit.threads import in_background

T = TypeVar("T")

HEARTBEAT = 10.0
_FLUSH_EVERY = 1.0
_SLOWEST_METRICS_FLUSH = 120.0
_BACKLOG = 20_000  # In an outage, older events are dropped beyond this.
_FLUSH_WITHIN = 3.0
_CLOSE_WITHIN = 10.0


class Journal:
    def __init__(self, directory: str) -> None:
        retrying = open_store(directory, timeout=_CLOSE_WITHIN)
        retrying.warn = lambda text: None  # The checkpoints' own warning says it better.
        self._store = MirroredStore(retrying)
        self._segments = SegmentWriter(self._store)
        self._events: deque[Event] = deque(maxlen=_BACKLOG)
        self._metrics: deque[Measured | Resumed | Scored] = deque(maxlen=_BACKLOG)
        self._closing = threading.Event()
        self._turn = threading.Lock()
        self._writer = in_background(self._write)

    def record(self, event: Event) -> None:
        if isinstance(event, Measured | Scored) or (isinstance(event, Resumed) and not event.rank):
            self._metrics.append(event)
        is_same_on_all_ranks = isinstance(event, Entered | Resumed | Pace | Phase)
        if not isinstance(event, Measured) and not (is_same_on_all_ranks and event.rank):
            self._events.append(event)

    def mirror_to(self, stores: list[Store]) -> None:
        self._store.mirrors = stores

    def flush(self) -> None:
        wait([in_background(self._store_events)], _FLUSH_WITHIN)

    def close(self) -> None:
        self._closing.set()
        if wait([self._writer], _CLOSE_WITHIN).done:
            self._writer.result()

    def _store_events(self) -> bool:
        with self._turn:
            if has_stored := _flush(self._events, self._segments.append):
                with suppress(StorageError):
                    self._segments.tidy()
            return has_stored

    def _write(self) -> None:
        started = last_event = last_metrics = time.monotonic()
        is_last = False
        while not is_last:
            is_last, now = self._closing.wait(_FLUSH_EVERY), time.monotonic()
            if not self._events and not is_last and now - last_event >= HEARTBEAT:
                self._events.append(Alive())
            if self._store_events():
                last_event = now
            # Soon at first and seldom later, so that a run of weeks leaves few files.
            pause = min(max(HEARTBEAT, (now - started) / 10), _SLOWEST_METRICS_FLUSH)
            if is_last or now - last_metrics >= pause:
                last_metrics = now
                if any(not isinstance(event, Resumed) for event in self._metrics.copy()):
                    _flush(self._metrics, lambda events: write_metrics(self._store, events))


def _flush(queue: deque[T], write: Callable[[list[T]], object]) -> bool:
    batch = [queue.popleft() for _ in range(len(queue))]
    try:
        if batch:
            write(batch)
    except StorageError:
        queue.extendleft(reversed(batch[max(0, len(batch) + len(queue) - _BACKLOG) :]))
        return False
    return bool(batch)
