"""Copies a function of `tf.data` so that it draws the numbers that it would, from counts that are passed on.

That takes one element after another, so it serves a `scan`, whose state an iterator's checkpoint holds.
A `repeat` would reset that state, so before one the counts are in a variable.
"""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from reknit.state.tf_kernel_draws import COUNTS_PER_VALUE, SAME_NUMBERS, draw_from, unit_of, values_drawn
from reknit.state.tf_random_ops import (
    CALLS,
    GraphCopier,
    draws,
    draws_without_a_seed,
    graph_named,
    ops_under,
    options_of,
    seed_variables_of,
)

_IFS = "If", "StatelessIf"


def taking_counts(function: Any) -> tuple[Any, Callable[[Any, Any], Any]] | None:
    """Return the first counts, and a copy from counts and an element to the next counts and the result.

    Return None if the function draws nothing, or draws in a way that counts do not describe.
    """
    traced = function.function
    drawing = [op for op in ops_under(traced.graph) if draws(op)]
    if not drawing or seed_variables_of(function) or any(map(draws_without_a_seed, drawing)):
        return None
    if any(op.type not in (*SAME_NUMBERS, *CALLS, *_IFS) for op in drawing):
        return None

    def with_counts(counts: Any, element: Any) -> Any:
        inputs, copier = structure.to_tensor_list(function._input_structure, element), _Counting(counts)
        outputs = copier.copy(traced.graph, [*inputs, *traced.captured_inputs], None)
        return copier.counts, structure.from_compatible_tensor_list(function.output_structure, outputs)

    return tf.zeros(len(drawing), tf.int64), tf.autograph.experimental.do_not_convert(with_counts)


def keeping_counts(function: Any) -> tuple[Any, Callable[..., Any]]:
    """Return a variable, and a copy that keeps its counts there, for a function that can take counts."""
    counting = taking_counts(function)
    assert counting
    first, with_counts = counting
    variable = ResourceVariable(first, trainable=False)  # A `tf.Variable` would follow the strategy in scope.

    def with_variable(*arguments: Any) -> Any:
        element = arguments if type(function._input_structure) is tuple else arguments[0]
        counts, result = with_counts(variable.read_value(), element)
        variable.assign(counts)
        return result

    return variable, tf.autograph.experimental.do_not_convert(with_variable)


class _Counting(GraphCopier):
    def __init__(self, counts: Any) -> None:
        super().__init__(0)
        self.counts, self._indexes = counts, itertools.count()

    def _outputs_of(self, op: Any, inputs: list[Any], key: Any) -> list[Any]:
        if op.type in _IFS and draws(op):
            return self._either_branch(op, inputs)
        if op.type not in SAME_NUMBERS:
            return super()._outputs_of(op, inputs, key)
        index = next(self._indexes)
        seed, seed2 = (tf.constant(op.get_attr(name), tf.int64) for name in ("seed", "seed2"))
        state = tf.bitcast(tf.stack([seed, self.counts[index] // unit_of(op.type), seed2]), tf.uint64)
        used = COUNTS_PER_VALUE * values_drawn(op.type, *inputs)
        self.counts = tf.tensor_scatter_nd_add(self.counts, [[index]], [used])
        return [draw_from(op.type, state[:1], state[1:], *inputs, **options_of(op))]

    def _either_branch(self, op: Any, inputs: list[Any]) -> list[Any]:
        before = self.counts

        def branch(name: str) -> list[Any]:
            self.counts = before
            return [*self.copy(graph_named(op.get_attr(name), op), inputs[1:], None), self.counts]

        *outputs, self.counts = tf.nest.flatten(
            tf.cond(inputs[0], lambda: branch("then_branch"), lambda: branch("else_branch"))
        )
        return list(outputs)
