"""Writes packs before the plan has asked for them, so that storage works while the state is being copied."""

import math
import threading
from collections import deque
from collections.abc import Callable, Container
from concurrent.futures import Future, wait

from reknit.checkpoint.save.snapshot import Slot
from reknit.threads import spawn
from reknit.units import MIB

WRITERS = 8
_WORTH_IT = 4 * MIB
_SHARE_DURING_COPY = 1 / 32

SlotLayout = tuple[int, tuple[int, ...]]
"""Where a slot begins, and the sizes of its chunks."""


def layout_of(slot: Slot) -> SlotLayout:
    return slot.start, tuple(chunk.nbytes for chunk in slot.chunks)


class ChangePredictor:
    """Expects a slot to be written whole again if the last save wrote it whole because it had changed."""

    def __init__(self) -> None:
        self.likely: set[SlotLayout] = set()
        self._hashes: dict[SlotLayout, str] = {}

    def learn(self, slots: list[Slot], written: Container[int]) -> None:
        """`written` has the ids of the chunks that a save wrote."""
        large = {layout_of(slot): slot for slot in slots if len(slot.memory) >= _WORTH_IT}
        earlier, self._hashes = self._hashes, {layout: slot.chunks[0].hash for layout, slot in large.items()}
        self.likely = {
            layout
            for layout, slot in large.items()
            if earlier.get(layout, slot.chunks[0].hash) != slot.chunks[0].hash
            and all(id(chunk) in written for chunk in slot.chunks)
        }


class EarlyWriter:
    def __init__(self, likely: Container[SlotLayout], write: Callable[[int, Slot], object]) -> None:
        self._likely = likely
        self._write = write
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, Slot]] = deque()
        self._begun: dict[int, Future[object]] = {}
        self._running = 0
        self._allowed = 1.0
        """How many writes may have begun. They slow the copy, which training waits for."""

    def offer(self, index: int, slot: Slot) -> None:
        """Take a slot that has been copied. Any thread may call this."""
        if layout_of(slot) in self._likely:
            with self._lock:
                self._waiting.append((index, slot))
                self._allowed += _SHARE_DURING_COPY
                self._add_threads()

    def speed_up(self) -> None:
        """Write all that was offered, since training no longer waits."""
        with self._lock:
            self._allowed = math.inf
            self._add_threads()

    def stop(self) -> dict[int, Future[object]]:
        """Begin no more writes, and return those that were begun, by the slot's index."""
        with self._lock:
            self._waiting.clear()
            return dict(self._begun)

    def close(self) -> None:
        """Wait until no write reads the snapshot any more, or can add to what a failed save has left."""
        wait(self.stop().values())

    def _ready(self) -> int:
        return int(min(len(self._waiting), self._allowed - len(self._begun)))

    def _add_threads(self) -> None:
        for _ in range(min(self._ready(), WRITERS - self._running)):
            self._running += 1
            spawn("writing packs early", self._drain)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._ready():
                    self._running -= 1
                    return
                index, slot = self._waiting.popleft()
                future = self._begun[index] = Future()
            try:
                future.set_result(self._write(index, slot))
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)
