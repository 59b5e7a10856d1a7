"""Reads and writes TensorFlow variables and tensors."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.python.distribute.sharded_variable import ShardedVariable

from reknit.errors import StateError
from reknit.state.box import Box, Shape
from reknit.state.dtypes import ITEMSIZES, Array, dtype_named
from reknit.state.tensor import ArrayTensor, Partitioned, Placement, Tensor
from reknit.state.tf_servers import ServerVariable
from reknit.units import MIB

_HASHED_AT_ONCE = 8 * MIB


class AssignedTensor(Tensor):
    """A value that can only be set whole, once its last box has arrived.

    Assigning to a slice instead would switch the variable to copying on every later read.
    """

    def __init__(
        self, source: Any, assign: Callable[[Array], object], placement: Placement = "per-rank"
    ) -> None:
        if not source.shape.is_fully_defined():
            raise StateError("its shape is not fixed. Give the variable a full shape.")
        super().__init__(source.dtype.name, tuple(source.shape), placement)
        self._source = source
        self._assign = assign
        self._lock = threading.Lock()
        self._value: Any = None
        self._unread = 0
        self._array: Array | None = None
        self._unwritten = self.box.volume

    def expect_reads(self, boxes: Sequence[Box]) -> None:
        self._unread = len(boxes)

    def read(self, box: Box, out: Array) -> None:
        out[...] = self._part(box)

    def contiguous(self, box: Box) -> Array:
        return np.require(self._part(box), requirements="C")

    def _part(self, box: Box) -> Array:
        # The reads share one value, since a variable with sparse updates is copied whole each time. It goes
        # with the last read: while it lives, the variable's next update needs new memory.
        with self._lock:
            value = tf.convert_to_tensor(self._source) if self._value is None else self._value
            self._unread -= 1
            self._value = value if self._unread > 0 else None
        return _on_host(value, box)

    def write(self, box: Box, data: Array) -> None:
        with self._lock:
            if self._array is None:
                self._array = np.empty(self.shape, dtype_named(self.dtype))
            self._array[box.within(self.box)] = data
            self._unwritten -= box.volume
            if not self._unwritten:
                self._assign(self._array)
                self._array = None

    def checksum(self) -> int:
        value, hasher = tf.convert_to_tensor(self._source), xxhash.xxh3_64()
        for box in self.box.split(_HASHED_AT_ONCE // ITEMSIZES[self.dtype]):
            hasher.update(np.ascontiguousarray(_on_host(value, box)).reshape(-1).view(np.uint8).data)
        return hasher.intdigest()


def _on_host(value: Any, box: Box) -> Array:
    """Return a part of a tensor. That is a view on a CPU, and from elsewhere only that part is copied."""
    whole = Box.whole(tuple(value.shape))
    if box == whole or _is_in_host_memory(value):
        return np.asarray(value)[box.within(whole)]
    with tf.device(value.device):
        return np.asarray(tf.slice(value, box.start, box.shape))


def _is_in_host_memory(value: Any) -> bool:
    place = tf.DeviceSpec.from_string(value.device)
    return bool(place.device_type == "CPU" and place.job != "ps")


def local_copies(variable: Any) -> tuple[Any, ...]:
    """Return the plain variables behind a distributed one. Using them never starts a collective."""
    return tuple(variable.values) if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def assign_all(copies: tuple[Any, ...], array: Array) -> None:
    for copy in copies:
        copy.assign(array, read_value=False)


def wrap(variable: Any, placement: Placement = "per-rank") -> Tensor:
    copies = local_copies(variable)
    direct = AssignedTensor(copies[0], functools.partial(assign_all, copies), placement)
    return ServerVariable.of(copies[0], direct)


def wrap_parts(variables: Sequence[Any], placement: Placement = "per-rank") -> Tensor:
    """Wrap the parts of a partitioned variable, which is cut along its first axis, as one tensor."""
    if len(variables) == 1:
        return wrap(variables[0], placement)
    parts, rows = [], 0
    for part in map(wrap, variables):
        parts.append((Box((rows, *(0 for _ in part.shape[1:])), part.shape), part))
        rows += part.shape[0]
    return Partitioned((rows, *parts[0][1].shape[1:]), parts)


def whole_of(variable: Any) -> Any:
    """Return the partitioned variable that this is a part of, or else itself."""
    container = getattr(variable, "_sharded_container", None)
    return variable if container is None else container()


def parts_of(variable: Any) -> list[Any]:
    return list(variable.variables) if isinstance(variable, ShardedVariable) else [variable]


def is_mirrored_on_all_workers(variable: Any) -> bool:
    strategy = getattr(variable, "distribute_strategy", None)
    is_mirrored = variable.synchronization != tf.VariableSynchronization.ON_READ
    return is_mirrored and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def as_tensor(value: Any) -> Tensor | None:
    return wrap(value) if isinstance(value, tf.Variable | tf.Tensor) else None


def allocate(dtype: str, shape: Shape, like: Any) -> tuple[Tensor, Callable[[], Any]]:
    tensor = ArrayTensor.empty(dtype, shape)
    return tensor, lambda: tf.constant(tensor.array)
