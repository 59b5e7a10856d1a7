"""Replaces TensorFlow's random ops, whose counts no checkpoint can hold, with stateless ones.

A function of `tf.data` is copied op by op. Calling its Python again would not do: the names that it refers to
may have changed, and a `tf.function` inside it would keep its old trace.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import tensorflow as tf
import xxhash
from tensorflow.python.data.util import structure
from tensorflow.python.ops.handle_data_util import copy_handle_data


def _plain(op: Any, seed: Any, shape: Any, dtype: Any, name: str | None = None) -> Any:
    return op(shape=shape, seed=seed, dtype=dtype, name=name)


def _integers(seed: Any, shape: Any, minval: Any, maxval: Any, name: str | None = None) -> Any:
    return tf.raw_ops.StatelessRandomUniformInt(
        shape=shape, seed=seed, minval=minval, maxval=maxval, name=name
    )


def _shuffled(seed: Any, value: Any, name: str | None = None) -> Any:
    return tf.random.experimental.stateless_shuffle(value, seed, name=name)


def _categories(seed: Any, logits: Any, num_samples: Any, output_dtype: Any = None) -> Any:
    return tf.random.stateless_categorical(logits, num_samples, seed, output_dtype or tf.int64)


def _gamma(seed: Any, shape: Any, alpha: Any) -> Any:
    return tf.random.stateless_gamma(_with_axes_of(alpha, shape), seed, alpha, dtype=alpha.dtype)


def _poisson(seed: Any, shape: Any, rate: Any, dtype: Any) -> Any:
    return tf.random.stateless_poisson(_with_axes_of(rate, shape), seed, rate, dtype)


def _crop(seed: Any, image_size: Any, boxes: Any, least_covered: Any, **options: Any) -> Any:
    return tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=image_size, bounding_boxes=boxes, min_object_covered=least_covered, seed=seed, **options
    )


def _with_axes_of(parameter: Any, shape: Any) -> Any:
    """Return the shape of the result. A stateful op takes the shape of the samples for one parameter."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": functools.partial(_plain, tf.raw_ops.StatelessRandomUniform),
    "RandomStandardNormal": functools.partial(_plain, tf.raw_ops.StatelessRandomNormal),
    "TruncatedNormal": functools.partial(_plain, tf.raw_ops.StatelessTruncatedNormal),
    "RandomUniformInt": _integers,
    "RandomShuffle": _shuffled,
    "Multinomial": _categories,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
}
"""For each stateful op, a function that takes a seed and then the op's own arguments."""

_IN_DATA = STATELESS | {"SampleDistortedBoundingBoxV2": _crop}
_NOT_PASSED_ON = "seed", "seed2", "T", "Tout", "S", "R"
_SEED_VARIABLES = "seed_generator_state", "StateVar"  # Of Keras 3, and of `tf.random.Generator`.
_CALLS = "PartitionedCall", "StatefulPartitionedCall"
_CONTROL_FLOW = *_CALLS, "If", "Case", "While", "StatelessIf", "StatelessCase", "StatelessWhile"
"""TensorFlow calls some of these stateless although they draw random numbers."""


class _Seeds(NamedTuple):
    """Stands for a generator's variable, which the copy neither reads nor advances."""

    state: bytes


def taking_a_key(function: Any, place: int) -> Callable[[Any, Any], Any] | None:
    """Return a copy of a `map`'s function whose draws depend only on a key, or None if it draws nothing.

    The copy takes an int64 and an element. `place` tells the unseeded ops of a pipeline's steps apart.
    """
    traced = function.function
    seeds = {
        id(each.handle): _Seeds(each.numpy().tobytes())
        for each in traced.variables
        if any(name in each.name for name in _SEED_VARIABLES)
    }
    if not (seeds or any(map(_draws, traced.graph.get_operations()))):
        return None

    def with_key(key: Any, element: Any) -> Any:
        inputs = structure.to_tensor_list(function._input_structure, element)
        inputs += [seeds.get(id(each), each) for each in traced.captured_inputs]
        outputs = _Copier(place).copy(traced.graph, inputs, key)
        return structure.from_compatible_tensor_list(function.output_structure, outputs)

    return tf.autograph.experimental.do_not_convert(with_key)  # type: ignore[no-any-return]


class _Copier:
    def __init__(self, place: int) -> None:
        self._place = place
        self._uses: Counter[Hashable] = Counter()

    def copy(self, graph: Any, inputs: list[Any], key: Any) -> list[Any]:
        values = {each.name: value for each, value in zip(graph.inputs, inputs, strict=True)}
        for op in graph.get_operations():
            if op.type == "Placeholder":
                continue
            # Control inputs are left out, since a function runs its stateful ops in order by itself.
            outputs = self._outputs_of(op, [values[each.name] for each in op.inputs], key)
            for old, new in zip(op.outputs, outputs, strict=True):
                if isinstance(new, tf.Tensor) and tf.is_symbolic_tensor(new):
                    new.set_shape(old.shape)
                    copy_handle_data(old, new)
                values[old.name] = new
        return [values[each.name] for each in graph.outputs]

    def _outputs_of(self, op: Any, inputs: list[Any], key: Any) -> list[Any]:
        generator = next((each for each in inputs if isinstance(each, _Seeds)), None)
        if op.type in _IN_DATA:
            seeds = op.get_attr("seed"), op.get_attr("seed2")
            # Two ops with one seed draw the same, which scripts use to flip an image and its mask alike.
            use = op if any(seeds) else None
            seed = self._seed(key, seeds if any(seeds) else self._place, use)
            options = {each.name: op.get_attr(each.name) for each in op.op_def.attr}
            options = {name: value for name, value in options.items() if name not in _NOT_PASSED_ON}
            return list(tf.nest.flatten(_IN_DATA[op.type](seed, *inputs, **options)))
        if op.type in _CONTROL_FLOW and (generator or _draws(op)):
            return self._control_flow(op, inputs, key)
        if generator is None:
            return _same_op(op, inputs)
        if op.type in ("ReadVariableOp", "RngReadAndSkip"):
            (state,) = op.outputs
            seed = self._seed(key, generator.state, id(generator))
            return [tf.cast(tf.random.stateless_uniform(state.shape, seed, 0, 2**30, tf.int64), state.dtype)]
        return [generator] * len(op.outputs)  # It is assigned to, or passed on.

    def _seed(self, key: Any, source: object, use: Hashable) -> Any:
        self._uses[use] += 1
        number = xxhash.xxh3_64_intdigest(f"{source!r} {self._uses[use]}".encode()) >> 1
        return tf.stack([tf.constant(number, tf.int64), key])

    def _control_flow(self, op: Any, inputs: list[Any], key: Any) -> list[Any]:
        def graph_of(function: Any) -> Any:
            return _function_named(function.name, op.graph).graph

        def calling(function: Any) -> Callable[[], list[Any]]:
            arguments = inputs if op.type in _CALLS else inputs[1:]
            return lambda: self.copy(graph_of(function), arguments, key)

        if op.type in _CALLS:
            return calling(op.get_attr("f"))()
        if op.type.endswith("While"):
            return self._loop(op, graph_of(op.get_attr("cond")), graph_of(op.get_attr("body")), inputs, key)
        if op.type.endswith("If"):
            branches = (calling(op.get_attr(name)) for name in ("then_branch", "else_branch"))
            return list(tf.cond(inputs[0], *branches))
        return list(tf.nest.flatten(tf.switch_case(inputs[0], list(map(calling, op.get_attr("branches"))))))

    def _loop(self, op: Any, condition: Any, body: Any, inputs: list[Any], key: Any) -> list[Any]:
        changing = [index for index, each in enumerate(op.inputs) if each.dtype != tf.resource]

        def with_constants(values: list[Any]) -> list[Any]:
            return list((dict(enumerate(inputs)) | dict(zip(changing, values, strict=True))).values())

        def step(own_key: Any, values: list[Any]) -> Any:
            outputs = self.copy(body, with_constants(values), own_key)
            return _following(own_key), [outputs[index] for index in changing]

        _, last = tf.while_loop(
            lambda own_key, values: self.copy(condition, with_constants(values), own_key)[0],
            step,
            (key, [inputs[index] for index in changing]),
            (tf.TensorShape([]), [op.outputs[index].shape for index in changing]),
        )
        return with_constants(last)


def _following(key: Any) -> Any:
    return tf.random.stateless_uniform([], tf.stack([key, 0]), None, None, tf.int64)


def _same_op(op: Any, inputs: list[Any]) -> list[Any]:
    graph = tf.compat.v1.get_default_graph()
    for function in _functions_in(op):
        graph._add_function_recursive(function)
    types = [each.dtype for each in op.outputs]
    # `_class` names an op to be placed with, and the copies have other names.
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    return list(graph._create_op_internal(op.type, inputs, types, attrs=attributes).outputs)


def _draws(op: Any) -> bool:
    functions = _functions_in(op) if op.type in _CONTROL_FLOW else []
    return op.type in _IN_DATA or any(
        _draws(inner) for each in functions for inner in each.graph.get_operations()
    )


def _functions_in(op: Any) -> list[Any]:
    names = (each.name for value in op.node_def.attr.values() for each in (value.func, *value.list.func))
    return [_function_named(name, op.graph) for name in names if name]


def _function_named(name: str, graph: Any) -> Any:
    return graph._get_function(name) or _function_named(name, graph.outer_graph)
