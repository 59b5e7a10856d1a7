"""Presents records as a `tf.data.Dataset`. Importing this imports TensorFlow.

The prefetching is done here. What `tf.data` prefetches would count as consumed, and its threads, if blocked
on a pipe, would hang whoever drops the iterator.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from numpy.typing import NDArray
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.multi_device_iterator_ops import OwnedMultiDeviceIterator

from reknit.records import columnar
from reknit.records.exiting import holding_up_exit
from reknit.records.ordering.batching import BatchPlan, Step
from reknit.records.ordering.shared_cursor import SharedCursor
from reknit.records.resumable import Resumable, cursor_of
from reknit.records.tf_iterators import watch_iterators
from reknit.state.inputs import input_of
from reknit.state.tf_data_code import DataCode, python_functions_in
from reknit.state.tf_random_kernels import python_generators
from reknit.state.tf_random_ops import taking_a_key
from reknit.threads import in_background

_Fields = dict[str, columnar.Field] | None


def dataset_of(records: Resumable, cursor: SharedCursor, parse: Callable[[Any], Any] | None) -> Any:
    fields, plan = columnar.fields_of(cursor_of(records)), cursor_of(records).plan
    if parse is None and fields is None:
        dataset = _raw(cursor)
    else:
        dataset = _Parser(cursor, plan, parse or (lambda batch: batch), fields).dataset()
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return RecordsDataset(dataset.with_options(options), records, cursor, drops=False, counts=False)


class RecordsDataset(tf.data.Dataset):  # type: ignore[misc]
    """A dataset that does not read ahead of training, even after `prefetch` or a parallel `map`."""

    def __init__(
        self, inner: Any, records: Resumable, cursor: SharedCursor, *, drops: bool, counts: bool
    ) -> None:
        self._inner = inner
        self.records = records
        """What a checkpoint saves for this dataset."""
        self.cursor = cursor
        self.drops = drops
        """Whether it may leave a batch out, perhaps on one rank alone."""
        self.counts = counts
        """Whether it ends after a count that the position of the records does not hold."""
        super().__init__(tf.data.experimental.to_variant(inner))

    @property
    def element_spec(self) -> Any:
        return self._inner.element_spec

    def _inputs(self) -> list[Any]:
        return [self._inner]

    def prefetch(self, buffer_size: Any, name: str | None = None) -> "RecordsDataset":
        return self

    def map(self, map_func: Callable[..., Any], *parallelism: Any, **options: Any) -> "RecordsDataset":
        mapped, cursor = self._inner.map(map_func), cursor_of(self.records)
        if not (keyed := taking_a_key(mapped._map_func, _depth_of(self))):
            return self._with(mapped)

        def key() -> np.int64:
            assert cursor.taken  # Nothing reads ahead, so that is the step of the batch at hand.
            return _key_of(cursor.plan, cursor.taken)

        def call(*batch: Any) -> Any:
            own = tf.ensure_shape(tf.numpy_function(key, [], tf.int64), [])
            return keyed(own, batch if type(self.element_spec) is tuple else batch[0])

        return self._with(self._inner.map(tf.autograph.experimental.do_not_convert(call)))

    def filter(self, predicate: Callable[..., Any], name: str | None = None) -> "RecordsDataset":
        return self._with(self._inner.filter(predicate, name), drops=True)

    def ignore_errors(self, log_warning: bool = False, name: str | None = None) -> "RecordsDataset":
        return self._with(self._inner.ignore_errors(log_warning, name), drops=True)

    def repeat(self, count: Any = None, name: str | None = None) -> "RecordsDataset":
        return self._with(self._inner.repeat(count, name), counts=count is not None and count >= 0)

    def take(self, count: Any, name: str | None = None) -> "RecordsDataset":
        return self._with(self._inner.take(count, name), counts=True)

    def with_options(self, options: Any, name: str | None = None) -> "RecordsDataset":
        return self._with(self._inner.with_options(options, name))

    def _with(self, inner: Any, *, drops: bool = False, counts: bool = False) -> "RecordsDataset":
        return RecordsDataset(
            inner, self.records, self.cursor, drops=self.drops or drops, counts=self.counts or counts
        )


input_of.register(RecordsDataset, lambda dataset: input_of(dataset.records))
watch_iterators(
    OwnedIterator,
    OwnedMultiDeviceIterator,
    lambda dataset: cursor_of(dataset.records) if isinstance(dataset, RecordsDataset) else None,
)


def _key_of(plan: BatchPlan, step: Step) -> np.int64:
    """Return the key from which a batch's random augmentation is drawn, so that a restart draws the same."""
    source = plan.seed, plan.rank, step.end.epoch, step.end.offset
    return np.int64(xxhash.xxh3_64_intdigest(repr(source).encode()) >> 1)


def _depth_of(dataset: Any) -> int:
    return 1 + max(map(_depth_of, dataset._inputs()), default=0)


def _dataset_of_calls(cursor: SharedCursor, take: Callable[[], tuple[bool, Any]], dtype: Any) -> Any:
    """Return a dataset of what `take` gives, until it reports the end.

    `from_generator` would make glibc give freed memory back at once, which slows the whole process.
    """

    def begin() -> bool:
        cursor.begin()
        return True

    def call(_: Any) -> Any:
        is_step, value = tf.numpy_function(take, [], (tf.bool, dtype))
        return tf.ensure_shape(is_step, []), value

    begun = tf.data.Dataset.from_tensors(0).map(lambda _: tf.numpy_function(begin, [], tf.bool))
    return begun.flat_map(lambda _: tf.data.Dataset.from_tensors(0).repeat()).map(call).take_while(_is_step)


def _is_step(is_step: Any, _: Any) -> Any:
    return is_step


def _raw(cursor: SharedCursor) -> Any:
    def take() -> tuple[bool, NDArray[Any]]:
        step = cursor.take()
        return step is not None, _array(step.items if step else [])

    return _dataset_of_calls(cursor, take, tf.string).map(lambda _, batch: tf.ensure_shape(batch, [None]))


class _Parser:
    """Parses the next batch in the background, without counting it as consumed."""

    def __init__(
        self, cursor: SharedCursor, plan: BatchPlan, parse: Callable[[Any], Any], fields: _Fields
    ) -> None:
        self._cursor = cursor
        self._plan = plan
        self._fields = fields
        spec, empty = _spec_of(fields), tf.data.experimental.to_variant(tf.data.Dataset.range(0))
        # It goes through `Dataset.map`, so that lists and constants in the result mean what they do there.
        mapped = tf.data.experimental.from_variant(empty, spec).map(parse)
        self._signature = mapped.element_spec
        self._parse = tf.function(
            taking_a_key(mapped._map_func, 0)
            or (lambda key, batch: tf.data.Dataset.from_tensors(batch).map(parse).get_single_element()),
            input_signature=[tf.TensorSpec([], tf.int64), spec],
        )
        self._parse_code = python_functions_in([self._parse.get_concrete_function().graph])
        self._code = DataCode(*self._parse_code)
        self._has_state = True if self._code.generators else None
        """Whether Python code in `parse` has generators or counters, which must be those of the step."""
        self._ahead: tuple[Step, Future[Any]] | None = None
        self._tickets = itertools.count()
        self._taken: dict[int, Step] = {}

    def dataset(self) -> Any:
        return _dataset_of_calls(self._cursor, self._take, tf.int64).map(self._fetch)

    def _take(self) -> tuple[bool, np.int64]:
        """Take a step and return a ticket for it. At the end there would be no tensors to return."""
        ticket = next(self._tickets)
        if step := self._cursor.take():
            self._taken[ticket] = step
        return step is not None, np.int64(ticket)

    def _fetch(self, _: Any, ticket: Any) -> Any:
        specs = tf.nest.flatten(self._signature)
        values = tf.py_function(self._parsed, [ticket], specs)
        shaped = [
            tf.ensure_shape(value, spec.shape) if isinstance(spec, tf.TensorSpec) else value
            for value, spec in zip(values, specs, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._signature, shaped)

    def _parsed(self, ticket: Any) -> Any:
        step, ahead = self._taken.pop(int(ticket)), self._ahead
        before = (_global_draws(), self._code.outlines()) if self._has_state is None else None
        result = ahead[1].result() if ahead and ahead[0] is step else self._parse_step(step)
        if before:
            self._has_state = (_global_draws(), self._code.outlines()) != before
        if not self._has_state and (following := self._cursor.following()):
            # Its error is raised above when the step is due, and does not matter if it never is.
            self._ahead = following, in_background(holding_up_exit()(lambda: self._parse_step(following)))
        return result

    def _parse_step(self, step: Step) -> Any:
        with tf.device("CPU"):
            batch = _tensors_of(step.items, self._fields)
            return tf.nest.flatten(self._parse(_key_of(self._plan, step), batch))


def _global_draws() -> object:
    return [each.dump() for each in python_generators()]


def _dtype_of(field: columnar.Field) -> Any:
    return tf.string if field.dtype == object else tf.as_dtype(field.dtype)


def _spec_of(fields: _Fields) -> Any:
    if fields is None:
        return tf.TensorSpec([None], tf.string)
    return {
        name: tf.RaggedTensorSpec([None] * (field.depth + 1), _dtype_of(field))
        if field.depth
        else tf.TensorSpec([None], _dtype_of(field))
        for name, field in fields.items()
    }


def _tensors_of(records: list[Any], fields: _Fields) -> Any:
    if fields is None:
        return tf.constant(_array(records), tf.string)
    return {
        name: tf.RaggedTensor.from_nested_row_lengths(
            tf.constant(values, _dtype_of(fields[name])), lengths, validate=False
        )
        for name, (values, lengths) in columnar.arrays_of(records, fields).items()
    }


def _array(records: list[bytes]) -> NDArray[Any]:
    """Return an array of objects, since NumPy's own strings lose their trailing zeros."""
    return np.fromiter(records, object, len(records))
