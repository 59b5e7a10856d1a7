"""A pass over a map-style loader that Lightning Fabric has set up."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from reknit.worker.loops.passes import Place
from reknit.worker.loops.randomness import States
from reknit.worker.loops.torch_passes import SamplerPass


class FabricPass(SamplerPass):
    """Does the work of Fabric's wrapper, whose count of passes is the epoch that its sampler gets."""

    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        super().__init__(loader._dataloader, heartbeat)
        self._wrapper = loader
        self._fabric = sys.modules[type(loader).__module__]
        self._number: int = loader._num_iter_calls

    def place(self) -> Place:
        return super().place() | {"number": self._number}

    def carried(self) -> Place:
        return super().carried() | {"passes": self._wrapper._num_iter_calls}

    def carry_on(self, carried: Place, as_made: States | None) -> None:
        super().carry_on(carried, as_made)
        self._number = carried.get("passes", self._number)

    def begin(self) -> Iterator[Any]:
        self._count(self._number)
        return self._on_device(super().begin())

    def resume(self, place: Place) -> Iterator[Any]:
        self._count(place["number"])
        return self._on_device(super().resume(place))

    def resize(self, place: Place, ranks: int) -> Iterator[Any]:
        self._count(place["number"])
        return super().resize(place, ranks)

    def _count(self, number: int) -> None:
        self._fabric._set_sampler_epoch(self.loader, number)
        self._number, self._wrapper._num_iter_calls = number, number + 1

    def _on_device(self, batches: Iterator[Any]) -> Iterator[Any]:
        device = self._wrapper.device
        return (
            batches
            if device is None
            else (self._fabric.move_data_to_device(each, device) for each in batches)
        )
