"""Works on batches, which are nests of tensors with a row for each example."""

import sys
from typing import Any

import numpy as np
import tensorflow as tf

from reknit.errors import ConfigError


def map_tensors(function: Any, *batches: Any) -> Any:
    return tf.nest.map_structure(lambda *leaves: None if leaves[0] is None else function(*leaves), *batches)


def is_arrays(data: Any) -> bool:
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    return bool(leaves) and all(hasattr(leaf, "__array__") for leaf in leaves)


def rows_in(arrays: Any) -> int:
    rows = {len(array) for array in tf.nest.flatten(arrays) if array is not None}
    if len(rows) != 1:
        raise ConfigError(f"The arrays given to `fit` differ in their number of rows: {sorted(rows)}.")
    return rows.pop()


def as_tensors(batch: Any) -> Any:
    def convert(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value if tf.is_tensor(value) else tf.convert_to_tensor(value)
        if value.dtype == np.float64:  # As Keras does.
            value = value.astype((sys.modules.get("keras") or sys.modules["tf_keras"]).backend.floatx())
        return tf.constant(value)

    with tf.device("CPU"):
        return map_tensors(convert, tuple(batch) if isinstance(batch, list) else batch)


def has_known_ranks(spec: Any) -> bool:
    """Return whether each tensor's rank is known. It is not after `py_function` or `decode_image`."""
    return all(
        leaf.shape.rank is not None for leaf in tf.nest.flatten(spec) if isinstance(leaf, tf.TensorSpec)
    )


def with_rows(spec: Any, rows: int | None) -> Any:
    def resize(leaf: Any) -> Any:
        if isinstance(leaf, tf.NoneTensorSpec):
            return None
        if leaf.shape.rank == 0:
            raise ConfigError("`fit` takes batches, and this data gives single values. Add `.batch(SIZE)`.")
        return leaf._unbatch()._batch(rows)

    return map_tensors(resize, spec)


def without_rows(spec: Any) -> Any:
    """Return a batch of no rows that fits `spec`."""

    def empty(leaf: Any) -> Any:
        dense = tf.zeros([0, *(size or 1 for size in leaf.shape[1:])], leaf.dtype)
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(
                dense, ragged_rank=leaf.ragged_rank, row_splits_dtype=leaf.row_splits_dtype
            )
        return tf.sparse.from_dense(dense) if isinstance(leaf, tf.SparseTensorSpec) else dense

    return map_tensors(empty, spec)
