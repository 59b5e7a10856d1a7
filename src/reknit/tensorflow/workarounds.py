"""Works around Keras 3's faults under `tf.distribute`. Each has a test that fails once it is mended.

The largest is not here: `Model.fit` fails under both multi-worker strategies, so `fit` has its own loop.
"""

import functools
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from reknit.errors import ConfigError
from reknit.state.keras_kinds import unwrapped
from reknit.state.keras_models import optimizers_of
from reknit.state.keras_optimizers import backing
from reknit.tensorflow.patching import replaced

_ACCUMULATING = "_backend_increment_gradient_accumulators", "_backend_reset_gradient_accumulators"


def clipping_after_the_sum(optimizer: Any) -> AbstractContextManager[None]:
    """Clip the summed gradients. Keras clips before it sums, so its result depends on the replicas."""
    inner = unwrapped(optimizer)
    clip, all_reduce = inner._clip_gradients, inner._all_reduce_sum_gradients

    def sum_and_clip(gradients: list[Any]) -> Any:
        return clip([total for total, _ in all_reduce([(each, each) for each in gradients])])

    patches = {"_clip_gradients": sum_and_clip, "_all_reduce_sum_gradients": list}
    clips = inner.clipnorm or inner.global_clipnorm or inner.clipvalue
    return replaced(inner, **patches) if clips and not inner.gradient_accumulation_steps else nullcontext()


def overflowing_together(optimizer: Any) -> AbstractContextManager[None]:
    """Make all replicas skip a step if one overflows. Otherwise the others wait for its sum for ever."""

    def is_finite_everywhere(gradients: list[Any]) -> Any:
        overflowed = tf.cast(~check(gradients), tf.float32)
        return tf.distribute.get_replica_context().all_reduce("SUM", overflowed) == 0

    check: Any = getattr(optimizer, "check_finite", None)
    return replaced(optimizer, check_finite=is_finite_everywhere)


def accumulating_the_sum(optimizer: Any) -> AbstractContextManager[None]:
    """Sum the gradients, and accumulate them once for all replicas. Keras would sum inside a `tf.cond`."""
    inner = unwrapped(optimizer)
    apply, all_reduce = inner._backend_apply_gradients, inner._all_reduce_sum_gradients

    def across_replicas(strategy: Any, gradients: list[Any], variables: list[Any]) -> None:
        def call_directly(function: Any, strategy: Any, *args: Any) -> Any:
            return function(strategy, *args)

        with replaced(tf.__internal__.distribute.interim, maybe_merge_call=call_directly):
            apply([strategy.experimental_local_results(each)[0] for each in gradients], variables)

    def sum_and_apply(gradients: list[Any], variables: list[Any]) -> None:
        dense = map(tf.convert_to_tensor, gradients)
        totals = [total for total, _ in all_reduce(zip(dense, variables, strict=True))]
        merge = functools.partial(across_replicas, variables=variables)
        tf.distribute.get_replica_context().merge_call(merge, args=(totals,))

    accumulates = inner.gradient_accumulation_steps
    return replaced(inner, _backend_apply_gradients=sum_and_apply) if accumulates else nullcontext()


def accumulating_atomically(optimizer: Any) -> AbstractContextManager[None]:
    """Apply each asynchronous worker's gradient once.

    Keras reads and then writes the sums, clears them after an update, and lets two workers take the same
    step for theirs. Here a step draws its number, and an update subtracts from the sums what it took.
    """
    inner = unwrapped(optimizer)
    apply, every = inner._backend_apply_gradients, inner.gradient_accumulation_steps

    def take(total: Any) -> Any:
        total.assign_sub(held := total.read_value(), read_value=False)
        return held

    def accumulate(gradients: list[Any], variables: list[Any]) -> None:
        indexes = list(map(inner._get_variable_index, variables))
        totals = [backing(inner._accumulated_gradients[index]) for index in indexes]

        def add() -> list[Any]:
            for total, gradient in zip(totals, gradients, strict=True):
                total.assign_add(gradient, read_value=False)
            return gradients

        steps = backing(inner._iterations)
        with tf.control_dependencies(gradients):
            number = tf.raw_ops.ResourceCountUpTo(resource=steps.handle, limit=2**62, T=steps.dtype)
        taken = tf.cond((number + 1) % every == 0, lambda: list(map(take, totals)), add)
        done = dict.fromkeys(_ACCUMULATING, lambda *args: None)
        with (
            replaced(inner._iterations, _value=number),
            replaced(inner, _accumulated_gradients=dict(zip(indexes, taken, strict=True)), **done),
        ):
            apply(gradients, variables)

    return replaced(inner, _backend_apply_gradients=accumulate) if every else nullcontext()


@contextmanager
def atomic_counters(model: Any) -> Iterator[None]:
    """Update shared counters atomically. Keras reads and then writes, which loses other workers' updates."""

    def add_difference(shared: Any, read: Any, new: Any) -> None:
        shared.assign_add(new - read, read_value=False)

    with ExitStack() as patches:
        for variable in (each for metric in model.metrics for each in metric.variables):
            shared, read = variable._value, variable._value.read_value()
            add = functools.partial(add_difference, shared, read)
            patches.enter_context(replaced(variable, _value=read, _direct_assign=add))
        for optimizer in optimizers_of(model).values():
            steps = unwrapped(optimizer)._iterations
            has_counted = unwrapped(optimizer).gradient_accumulation_steps  # In `accumulating_atomically`.
            count = (lambda one: None) if has_counted else steps._value.assign_add
            patches.enter_context(replaced(steps, assign_add=count))
        yield


def refuse_keras3(partitioner: Callable[..., list[int]]) -> Callable[..., list[int]]:
    """Wrap `partitioner` to refuse a Keras 3 variable. Keras would fail later, and not say why."""

    def partition(shape: Any, dtype: Any, axis: int = 0) -> list[int]:
        parts = partitioner(shape, dtype, axis)
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if min(math.prod(parts), shape[0]) > 1 and any(name.startswith("keras.") for name in callers):
            raise ConfigError(
                f"Keras 3 cannot use a partitioned variable, and the partitioner would split one of shape "
                f"{list(shape)}. Leave `partitioner` out, or build the model with tf_keras."
            )
        return parts

    return partition
