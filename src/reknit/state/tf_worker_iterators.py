"""Saves the positions of the iterators that `create_per_worker_dataset` keeps on asynchronous workers.

All goes through each worker's own queue, so that the coordinator handles a worker that is lost meanwhile.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.coordinator.cluster_coordinator import ClosureAbortedError

from reknit.errors import StateError

_REMEDY = "Read the data on the chief instead, and pass each batch to `schedule`."


class WorkerPositions:
    def __init__(self, iterator: Any) -> None:
        self._iterators = iterator._values
        if not isinstance(self._iterators[0]._type_spec, tf.data.IteratorSpec):
            raise StateError(
                "a distributed dataset has no position that can be saved. Give `create_per_worker_dataset` "
                "a tf.data.Dataset, or a function that returns one. If it may start anew after a restart, "
                "leave it out of the state and begin its name with an underscore."
            )
        # The iterator leads to its coordinator only through the function that makes it.
        iterator = self._iterators[0]
        owner = iterator._closure
        owner = inspect.getclosurevars(owner._function).nonlocals["self"]
        self.coordinator = owner._coordinator
        self._positions: dict[int, bytes] = {}
        self._seeks = self._on_each_worker(self._seek)
        """TensorFlow runs these again on a replaced worker, which so goes on from its last saved position."""

    def get(self) -> list[bytes | None]:
        _wait_for(self._on_each_worker(self._note))
        return [self._positions.get(index) for index in range(len(self._iterators))]

    def put(self, positions: list[bytes | None]) -> None:
        self._positions = {index: each for index, each in enumerate(positions) if each}
        self._seeks = self._on_each_worker(self._seek)
        _wait_for(self._seeks)

    def _on_each_worker(self, function: Callable[[int, Any], None]) -> list[Any]:
        def call(index: int) -> None:
            if (iterator := self._iterators[index]._get_values()) is not None:
                function(index, iterator._iterator_resource)

        coordinator = self.coordinator
        workers = coordinator._cluster.workers
        for each in workers:
            with each._resource_tracking_lock:  # TensorFlow never drops those of the calls that are over.
                each._resource_remote_value_refs[:] = [
                    ref for ref in each._resource_remote_value_refs if ref()
                ]
        return [each.create_resource(functools.partial(call, each.worker_index)) for each in workers]

    def _note(self, index: int, handle: Any) -> None:
        # The state of random ops is left out, since asynchronous workers repeat no numbers anyway.
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
        state = tf.raw_ops.SerializeIterator(resource_handle=handle, external_state_policy=policy)
        self._positions[index] = tf.io.serialize_tensor(state).numpy()

    def _seek(self, index: int, handle: Any) -> None:
        if position := self._positions.get(index):
            state = tf.io.parse_tensor(position, tf.variant)
            tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=state)


_known: weakref.WeakKeyDictionary[Any, WorkerPositions] = weakref.WeakKeyDictionary()


def positions_of(iterators: Any) -> WorkerPositions:
    if iterators not in _known:
        _known[iterators] = WorkerPositions(iterators)
    return _known[iterators]


def _wait_for(calls: list[Any]) -> None:
    """Wait for all but the workers that are lost, which keep their last positions."""
    for call in calls:
        if (error := call._get_error()) and not isinstance(error, ClosureAbortedError):
            raise StateError(f"a worker cannot save or restore its position: {error} {_REMEDY}")
