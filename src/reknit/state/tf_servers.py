"""What lives on TensorFlow's parameter servers, and the steps that are scheduled against it."""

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
_LOOK_EVERY = 0.1


class ServerVariable(ServedTensor):
    """`read` and `write` go through this process, for a job whose servers reknit does not run."""

    def __init__(self, variable: Any, server: int, through_here: Tensor) -> None:
        super().__init__(through_here.dtype, through_here.shape)
        self.server = server
        self._variable = variable
        self._through_here = through_here

    @classmethod
    def of(cls, variable: Any, through_here: Tensor) -> Tensor:
        place = tf.DeviceSpec.from_string(variable.device)
        is_served = (
            place.job == "ps" and isinstance(variable, tf.Variable) and through_here.dtype in _DECODABLE
        )
        return cls(variable, place.task, through_here) if is_served else through_here

    def read(self, box: Box, out: Array) -> None:
        self._through_here.read(box, out)

    def write(self, box: Box, data: Array) -> None:
        self._through_here.write(box, data)

    def export(self, tensors: Sequence[ServedTensor], stem: str) -> str:
        # Eagerly: in a `tf.function` with no output, this writes nothing and reports success.
        variables = [each._variable for each in tensors if isinstance(each, ServerVariable)]
        names = [f"{number:09}" for number in range(len(variables))]
        try:
            with tf.device(self._variable.device):
                values = [tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in variables]
                tf.raw_ops.SaveV2(
                    prefix=stem, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
                )
            context.async_wait()
        except (
            tf.errors.ResourceExhaustedError,
            tf.errors.NotFoundError,
            tf.errors.PermissionDeniedError,
        ) as error:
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

    def drain(self) -> None:
        if coordinator := self._strategy._cluster_coordinator:
            coordinator.join()

    def throttle(self) -> None:
        """Left alone, a loop schedules thousands of steps ahead, and a preemption must wait for them."""
        if coordinator := self._strategy._cluster_coordinator:
            closures, most = coordinator._cluster.closure_queue, self._strategy._num_workers
            with closures._queue_lock:
                while closures._queue.qsize() > most and not closures._error:
                    closures._queue_free_slot_condition.wait(_LOOK_EVERY)
