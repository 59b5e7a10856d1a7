"""Saves the state behind `tf.random.uniform` and its like, in a script that has set a seed.

Such an op counts its draws inside its kernel, where nothing can read the count. So from `strategy()` on, or
else during a run, a stateless op draws in its place, from a count that is kept here. A `tf.function` is left
as it was traced, so that it can still be exported, and a copy of it is called.
"""

import functools
import itertools
import random
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from tensorflow.python.eager.context import context, global_seed
from tensorflow.python.framework import op_def_registry, random_seed
from tensorflow.python.ops import gen_candidate_sampling_ops, gen_image_ops, gen_random_ops

from reknit.errors import ConfigError
from reknit.state.generators import Generator, standard_generator
from reknit.state.tf_candidates import SAMPLERS
from reknit.state.tf_kernel_draws import COUNTS_PER_VALUE, SAME_NUMBERS, draw_from, unit_of, values_drawn
from reknit.state.tf_random_ops import (
    CONTROL_FLOW,
    NOT_PASSED_ON,
    PHILOX,
    STATELESS,
    ops_under,
    python_name_of,
)

_REFUSED = {
    "FixedUnigramCandidateSampler": gen_candidate_sampling_ops,
    "LearnedUnigramCandidateSampler": gen_candidate_sampling_ops,
    "SampleDistortedBoundingBoxV2": gen_image_ops,
}
_MODULES = (
    dict.fromkeys(STATELESS, gen_random_ops) | dict.fromkeys(SAMPLERS, gen_candidate_sampling_ops) | _REFUSED
)
"""The ops that keep a count, and where their Python functions are."""
_MOST_EAGER_SEEDS = 256  # A script may give each call a new one.


class _OwnSeed(int):
    """The seed that a script has given to an eager op. Later calls with it go on in the same kernel."""


class _Kernels:
    """A kernel's state is that of Philox: the count, the op's seed and the global seed."""

    def __init__(self) -> None:
        self._eager: dict[str, int] = {}
        self._handles: dict[str, Any] = {}
        """The variable with the state of each op in a function, by a name that every process gives it."""
        self._restored: set[str] = set()
        """Those that keep their seeds, since the next trace may be given others than the first was."""
        self._copies: dict[tuple[bytes, bool], bytes] = {}
        self._draws: list[Any] = []
        self._seed_source: Any = None
        self._lock, self._runs, self._patches = threading.Lock(), 0, ExitStack()
        self._is_for_good = False

    def get(self) -> dict[str, Any] | None:
        self._follow_set_seed()
        seed = global_seed()
        if seed is None and not (self._eager or self._handles):
            return None
        return {
            "global": None if seed is None else [int(seed), self._seed_source.getstate()],
            "eager": list(self._eager.items()),
            "traced": {name: self._read(name) for name in list(self._handles)},
        }

    def put(self, state: dict[str, Any] | None) -> None:
        if state is None:
            return
        self._rewind()
        if state["global"]:
            context()._seed, context()._rng = state["global"][0], random.Random()
            context()._rng.setstate(state["global"][1])
        self._seed_source = getattr(context(), "_rng", None)
        self._eager, self._restored = dict(state["eager"]), set(state["traced"])
        for name, values in state["traced"].items():
            self._write(name, values)

    def reseed(self, seed: int) -> None:
        if global_seed() is not None:
            tf.random.set_seed(seed)
        for name in self._handles:
            self._write(name, [*self._read(name)[:2], seed])

    def count_from_now_on(self) -> None:
        with self.counting():
            self._is_for_good = True

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Runs may overlap, as when one is inside another, and the last to end puts TensorFlow back."""
        with self._lock:
            if not (self._runs or self._is_for_good):
                self._patches.enter_context(self._patched())
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    self._restored = set()
                if not (self._runs or self._is_for_good):
                    self._patches.close()

    @contextmanager
    def _patched(self) -> Iterator[None]:
        call, get_seed = context().call_function, random_seed.get_seed
        ops = {op: getattr(module, python_name_of(op)) for op, module in _MODULES.items()}

        def mark_own_seed(op_seed: Any) -> Any:
            first, second = get_seed(op_seed)
            is_own = op_seed is not None and isinstance(second, int) and tf.executing_eagerly()
            return first, _OwnSeed(second) if is_own else second

        context().call_function = lambda name, *args: call(self._copy_of(name), *args)
        random_seed.get_seed = mark_own_seed
        for op, module in _MODULES.items():
            setattr(module, python_name_of(op), self._eager_op(op, ops[op]))
        try:
            yield
        finally:
            del context().call_function
            random_seed.get_seed = get_seed
            for op, module in _MODULES.items():
                setattr(module, python_name_of(op), ops[op])

    def _eager_op(self, op: str, stateful: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, seed: int | None = 0, seed2: int | None = 0, **options: Any) -> Any:
            is_counted = isinstance(seed2, _OwnSeed) and self._replaces(op)
            count = advance(args, options, seed, seed2 or 0) if is_counted else 0
            # A kernel of this process may have drawn already, if the seeds have been put back since.
            if not (count or (op in SAME_NUMBERS and (seed or seed2) and tf.executing_eagerly())):
                return stateful(*args, seed=seed, seed2=seed2, **options)
            _check_can_go_on(op)
            key, counter = (
                np.array(each, np.int64).view(np.uint64) for each in ([seed], [count // unit_of(op), seed2])
            )
            return draw_from(op, key, counter, *args, **options)

        def advance(args: tuple[Any, ...], options: dict[str, Any], seed: int | None, seed2: int) -> int:
            self._follow_set_seed()
            types = (getattr(each, "dtype", each) for each in (*args, *options.values()))
            name = f"{op} {seed} {seed2} {[each.name for each in types if isinstance(each, tf.DType)]}"
            name += str(args[1:]) if op in SAMPLERS else ""  # Other options make another kernel.
            count = self._eager.pop(name, 0)
            self._eager[name] = count + COUNTS_PER_VALUE * int(values_drawn(op, *args))
            if len(self._eager) > _MOST_EAGER_SEEDS:
                del self._eager[next(iter(self._eager))]
            return count

        return draw

    def _replaces(self, op: str) -> bool:
        """Outside a run, an op is replaced only if its numbers stay the same."""
        return op in (_MODULES if self._runs else SAME_NUMBERS)

    def _copy_of(self, name: bytes) -> bytes:
        """Return the function to call in place of that one. A remote worker's steps are not repeatable."""
        own = context()
        if own.device_name.startswith("/job:") and not own.device_name.startswith(own.host_address_space()):
            return name
        self._follow_set_seed()
        if (key := (name, bool(self._runs))) not in self._copies:
            function = own.get_function_def(name.decode())
            names = map(f"{_identity(function)}.{{}}".format, itertools.count())
            self._copies[key] = self._rewritten(function, names).encode()
        return self._copies[key]

    def _rewritten(self, function: Any, names: Iterator[str]) -> str:
        """Register a copy if the function has seeded ops, and return the name to call."""
        is_changed = False
        # XLA ignores the seeds, so it repeats nothing without reknit either.
        is_compiled = "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b
        for node in () if is_compiled else function.node_def:
            if node.op in _MODULES and _is_seeded(node):
                name = next(names)
                if self._replaces(node.op):
                    _check_can_go_on(node.op)
                    _rename_outputs(function, node)
                    self._replace_op(node, name)
                    is_changed = True
            for value in (node.attr[key] for key in (sorted(node.attr) if node.op in CONTROL_FLOW else ())):
                for inner in (each for each in (value.func, *value.list.func) if each.name):
                    before = inner.name
                    inner.name = self._rewritten(context().get_function_def(before), names)
                    is_changed |= inner.name != before
        if is_changed:
            function.signature.name += f"_counted_{len(self._draws)}"
            function.signature.is_stateful = True
            context().add_function_def(function)
        return str(function.signature.name)

    def _replace_op(self, node: Any, name: str) -> None:
        """Turn the node into a call of a function that advances the op's variable and draws."""
        if name not in self._restored and not (name in self._handles and self._read(name)[0]):
            self._write(name, [0, node.attr["seed2"].i, node.attr["seed"].i])
        self._restored.discard(name)
        op, definition = node.op, op_def_registry.get(node.op)
        types = [each.type or node.attr[each.type_attr].type for each in definition.input_arg]
        kept = (each.name for each in definition.attr if each.name not in NOT_PASSED_ON)
        defaults = {each.name: each.default_value for each in definition.attr}
        options = {key: _value_of(node.attr.get(key, defaults[key])) for key in kept}

        def draw(*inputs: Any) -> Any:
            values = tf.cast(values_drawn(op, *inputs, *options.values()), tf.uint64)
            with _on_this_cpu():
                state = tf.raw_ops.RngReadAndSkip(resource=_handle_of(name), alg=PHILOX, delta=values)
                words = tf.bitcast(state // [unit_of(op), 1, 1], tf.uint64)
                key, counter = words[2:], words[:2]
            return draw_from(op, key, counter, *inputs, **options)

        specs = [tf.TensorSpec(None, each) for each in types]
        self._draws.append(traced := tf.function(draw, autograph=False).get_concrete_function(*specs))
        for each in definition.attr:
            node.attr.pop(each.name, None)
        node.op = "StatefulPartitionedCall"
        node.attr["f"].func.name = traced.name
        node.attr["Tin"].list.type.extend(types)
        node.attr["Tout"].list.type.extend(each.dtype.as_datatype_enum for each in traced.outputs)

    def _follow_set_seed(self) -> None:
        """Start all counts again if the script has called `tf.random.set_seed`, which drops the kernels."""
        if (source := getattr(context(), "_rng", None)) is not self._seed_source:
            self._seed_source = source
            self._rewind()

    def _rewind(self) -> None:
        self._eager = {}
        for name in list(self._handles):
            self._write(name, [0, *self._read(name)[1:]])

    def _read(self, name: str) -> list[int]:
        return list(tf.raw_ops.ReadVariableOp(resource=self._handles[name], dtype=tf.int64).numpy().tolist())

    def _write(self, name: str, state: list[int]) -> None:
        with _on_this_cpu():
            handle = self._handles[name] = _handle_of(name)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(state, tf.int64))


_kernels = _Kernels()
counting_draws, count_draws_from_now_on = _kernels.counting, _kernels.count_from_now_on
generator = functools.partial(Generator, "kernels", _kernels.get, _kernels.put, _kernels.reseed)


def python_generators() -> list[Generator]:
    """Return those from which a pipeline's Python code draws. The last gives eager ops their seeds."""
    owners = random, np.random, None if global_seed() is None else context()._rng
    return list(filter(None, map(standard_generator, owners)))


def has_seeded_ops(graph: Any) -> bool:
    """Return whether the graph has an op whose count is kept here, apart for each function that calls it."""
    return any(op.type in _MODULES and _is_seeded(op.node_def) for op in ops_under(graph))


def _check_can_go_on(op: str) -> None:
    if op in _REFUSED:
        raise ConfigError(
            f"A seeded {op} would repeat its numbers after a restart. Use a stateless op, or call it "
            "outside any tf.function and with no `seed` of its own, and pass its result in."
        )


def _is_seeded(node: Any) -> bool:
    return any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))


def _value_of(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    return tf.as_dtype(attribute.type) if kind == "type" else getattr(attribute, kind)


def _rename_outputs(function: Any, node: Any) -> None:
    """Have the function refer to the node's outputs as to those of a call."""
    outputs = enumerate(op_def_registry.get(node.op).output_arg)
    names = {f"{node.name}:{each.name}:0": f"{node.name}:output:{index}" for index, each in outputs}
    if len(names) > 1:
        for other in function.node_def:
            other.input[:] = [names.get(each, each) for each in other.input]
        function.ret.update({key: names.get(each, each) for key, each in function.ret.items()})


def _identity(function: Any) -> str:
    """Return a name for a trace that leaves out the numbers by which this process tells traces apart."""
    shapes = [str(function.arg_attr[key].attr.get("_output_shapes")) for key in sorted(function.arg_attr)]
    parts = re.sub(r"_\d+", "", function.signature.name), shapes, sorted(n.op for n in function.node_def)
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _handle_of(name: str) -> Any:
    """Return a variable that is found by its name, so that a function needs no further argument for it."""
    return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=f"reknit.{name}")


def _on_this_cpu() -> Any:
    return tf.device(context().host_address_space() + "/device:CPU:0")
