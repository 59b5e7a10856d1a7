"""Variables on TensorFlow's parameter servers, and the steps that are scheduled against them."""

import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from reknit.errors import StorageError
from reknit.state.box import Box
from reknit.state.dtypes import Array
from reknit.state.tensor import ServedTensor, Tensor

_DECODABLE = (
    "bool", "uint8", "int8", "uint16", "int16", "int32", "int64",
    "bfloat16", "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
_DISK_ERRORS = tf.errors.ResourceExhaustedError, tf.errors.NotFoundError, tf.errors.PermissionDeniedError
_POLL_INTERVAL = 0.1


class ServerVariable(ServedTensor):
    """A variable on a parameter server. `read` and `write` serve jobs whose servers reknit does not run."""

    def __init__(self, variable: Any, server: int, direct: Tensor) -> None:
        super().__init__(direct.dtype, direct.shape)
        self.server = server
        self._variable = variable
        self._direct = direct

    @classmethod
    def of(cls, variable: Any, direct: Tensor) -> Tensor:
        place = tf.DeviceSpec.from_string(variable.device)
        if place.job == "ps" and isinstance(variable, tf.Variable) and direct.dtype in _DECODABLE:
            return cls(variable, place.task, direct)
        return direct

    def expect_reads(self, boxes: Sequence[Box]) -> None:
        self._direct.expect_reads(boxes)

    def read(self, box: Box, out: Array) -> None:
        self._direct.read(box, out)

    def write(self, box: Box, data: Array) -> None:
        self._direct.write(box, data)

    def export(self, tensors: Sequence[ServedTensor], stem: str) -> str:
        # This must run eagerly. In a `tf.function` with no output, it writes nothing and reports success.
        variables = [each._variable for each in tensors if isinstance(each, ServerVariable)]
        names = [f"{number:09}" for number in range(len(variables))]
        try:
            with tf.device(self._variable.device):
                values = [tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in variables]
                tf.raw_ops.SaveV2(
                    prefix=stem, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
                )
            context.async_wait()
        except _DISK_ERRORS as error:
            raise StorageError(
                f"ps {self.server} cannot write its scratch file: {error.message.splitlines()[0]} Set TMPDIR."
            ) from None
        return f"{stem}.data-00000-of-00001"

    def take_in(self, file: str) -> None:
        with tf.device(self._variable.device):
            value = tf.reshape(tf.io.decode_raw(tf.io.read_file(file), self._variable.dtype), self.shape)
            tf.raw_ops.AssignVariableOp(resource=self._variable.handle, value=value)
        context.async_wait()


class ClosureQueue:
    """The closures that a strategy's coordinator has yet to complete."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def drain(self) -> float:
        if not (coordinator := self._strategy._cluster_coordinator):
            return 0.0
        self._wait_until_queued(0)  # Until then every worker has work. From then on, at least one has.
        began = time.monotonic()
        coordinator.join()
        return float((time.monotonic() - began) * (1 - 1 / self._strategy._num_workers))

    def throttle(self) -> None:
        """Wait until few steps are queued. Otherwise a preemption would have to wait for thousands."""
        self._wait_until_queued(self._strategy._num_workers)

    def _wait_until_queued(self, most: int) -> None:
        if coordinator := self._strategy._cluster_coordinator:
            closures = coordinator._cluster.closure_queue
            with closures._queue_lock:
                while closures._queue.qsize() > most and not closures._error:
                    closures._queue_free_slot_condition.wait(_POLL_INTERVAL)
