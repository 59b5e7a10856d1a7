"""Looks into a `tf.data` pipeline, and builds it again with an order and draws that every process repeats.

TensorFlow has no public way to do either. Its serialized graph would do, but holds at most 2 GB of arrays and
freezes variables. So this calls each step's constructor again, with the arguments that the step has kept.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import tensorflow as tf
from tensorflow.python.data.ops import structured_function
from tensorflow.python.data.util import random_seed

from reknit.records.tf_data import RecordsDataset
from reknit.state.tf_counted_draws import keeping_counts, taking_counts
from reknit.state.tf_data_code import python_functions_in
from reknit.state.tf_random_ops import (
    draws_without_a_seed,
    is_unseeded_shuffle,
    ops_under,
    philox_words,
    seed_variables_of,
    taking_a_key,
)
from reknit.tensorflow.feeds.shuffle_counts import inputs_of, shuffles_in
from reknit.tensorflow.patching import replaced
from reknit.tensorflow.python_state import PythonState

_Function = structured_function.StructuredFunctionWrapper
_as_it_is = tf.autograph.experimental.do_not_convert
_RANDOM_STEPS = "_ShuffleDataset", "_RandomDataset"
_FUNCTIONS = {"_FilterDataset": "predicate", "_ScanDataset": "scan_func"} | dict.fromkeys(
    ("_MapDataset", "_ParallelMapDataset", "_MapAndBatchDataset", "_FlatMapDataset", "_InterleaveDataset",
     "_ParallelInterleaveDataset"),
    "map_func",
)  # fmt: skip
"""The steps whose function may draw random numbers, and the argument that takes it."""
_IN_ORDER = "_MapDataset", "_ScanDataset", "_FilterDataset", "_FlatMapDataset", "_InterleaveDataset"
_CHOOSING = "FilterDataset", "FlatMapDataset", "InterleaveDataset"
_KEPT_AS = {"dataset": "_input_dataset", "rerandomize_each_iteration": "_rerandomize"}
_FIXED = {"deterministic": True, "sloppy": False, "log_warning": True, "row_splits_dtype": tf.int64}
"""Arguments that make the order fixed, or that a step does not keep."""


def steps_of(dataset: Any, *, into_records: bool = False) -> Iterator[Any]:
    """Yield the dataset and all that it is made from, down to a source or to `Records`."""
    yield dataset
    if into_records or not isinstance(dataset, RecordsDataset):
        for each in inputs_of(dataset):
            yield from steps_of(each, into_records=into_records)


def code_of(dataset: Any) -> PythonState:
    functions = (each for step in steps_of(dataset, into_records=True) for each in step._functions())
    return PythonState(*python_functions_in(each.function.graph for each in functions))


def records_under(dataset: Any) -> list[RecordsDataset]:
    found = {id(step.records): step for step in steps_of(dataset) if isinstance(step, RecordsDataset)}
    return list(found.values())


def arrays_under(dataset: Any) -> list[Any]:
    slices = (step for step in steps_of(dataset) if type(step).__name__ == "_TensorSliceDataset")
    return [each for step in slices for each in vars(step)["_tensors"] if each.dtype != tf.variant]


def shuffled_caches(dataset: Any) -> list[Any]:
    """Return the caches that a whole pass fills, and whose order depends on which iterator does that."""
    if type(dataset).__name__ in ("_TakeDataset", "_TakeWhileDataset"):
        return []
    if type(dataset).__name__ == "CacheDataset":
        is_finite = dataset.cardinality() != tf.data.INFINITE_CARDINALITY
        return [dataset] if is_finite and any(map(_is_random, steps_of(dataset))) else []
    return [cache for each in inputs_of(dataset) for cache in shuffled_caches(each)]


def splits_without_a_seed(dataset: Any) -> bool:
    """Return whether it is a part of data that is shuffled once, in an order that only this process has."""

    def has_own_order(step: Any, is_cached: bool) -> bool:
        if (kind := type(step).__name__) == "_RepeatDataset" or isinstance(step, RecordsDataset):
            return False
        if (
            kind == "_ShuffleDataset"
            and _is_unseeded(step)
            and (is_cached or not step._reshuffle_each_iteration)
        ):
            return True
        return any(has_own_order(each, is_cached or kind == "CacheDataset") for each in inputs_of(step))

    cuts = "_TakeDataset", "_SkipDataset", "_ShardDataset"
    return any(has_own_order(step, False) for step in steps_of(dataset) if type(step).__name__ in cuts)


def mixes_sources(dataset: Any) -> bool:
    """Return whether it takes some batches from `Records` and some from other data."""
    joins = "_ConcatenateDataset", "_DirectedInterleaveDataset"
    return any(
        len({bool(records_under(each)) for each in getattr(step, "_data_inputs", inputs_of(step))}) > 1
        for step in steps_of(dataset)
        if type(step).__name__ in joins
    )


def has_unseeded_order(dataset: Any) -> bool:
    """Return whether another process would get another order, also by a shuffle inside a function."""
    return any(map(_is_unseeded, steps_of(dataset))) or any(map(is_unseeded_shuffle, _ops_in(dataset)))


def problem_with_reading_again(dataset: Any) -> str | None:
    """Say why a restart that reads the pipeline as it is would get other batches, and what helps.

    A seeded op is no reason, since each iterator has a kernel of its own.
    """
    for step in steps_of(dataset):
        kind, functions = type(step).__name__, step._functions()
        ops = (op for each in functions for op in ops_under(each.function.graph))
        if kind in _FUNCTIONS and any(map(seed_variables_of, functions)):
            return "draws from a generator or a Keras layer. Move that into the model, or use stateless ops"
        if kind.endswith(_CHOOSING) and any(map(draws_without_a_seed, ops)):
            return "chooses elements with a random op that has no seed. Call `tf.random.set_seed` first"
        if _may_reorder(step, dataset) and not _is_ordered_interleave(step, dataset):
            return "has a parallel step that may change the order. Give it `deterministic=True`"
    return None


def _is_ordered_interleave(step: Any, dataset: Any) -> bool:
    """Read the setting from the serialized graph, which alone has it. That fails for over 2 GB of arrays."""
    if type(step).__name__ != "_ParallelInterleaveDataset":
        return False
    try:
        graph = step._as_serialized_graph(
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
        )
        nodes = tf.compat.v1.GraphDef.FromString(graph.numpy()).node
    except tf.errors.OpError:
        return dataset.options().deterministic is not False
    settings = {node.attr["deterministic"].s for node in nodes if node.op.startswith("ParallelInterleave")}
    return settings <= ({b"true"} if dataset.options().deterministic is False else {b"true", b"default"})


def batch_size_of(dataset: Any) -> int | None:
    sizes = (vars(step).get("_batch_size") for step in steps_of(dataset))
    return next((int(each) for each in sizes if each is not None), None)


def reads_a_generator(dataset: Any) -> bool:
    return any(op.type == "GeneratorDataset" for op in _ops_in(dataset))


def with_repeatable_order(
    dataset: Any,
    seed: int | None,
    number: int = 0,
    *,
    rank: int = 0,
    uses: Sequence[int] = (),
    counts: list[Any] | None = None,
    shares_caches: bool = True,
) -> Any:
    """Return a copy whose shuffles have a seed and whose parallel steps keep order, or else `dataset`.

    A function that draws random numbers takes a key for each element from a random dataset, which can be
    saved. Without a `seed`, it keeps its own numbers where those are repeatable and can be saved.

    With a `number` from 1, `dataset` must be such a copy. The result has the order of its iterator
    of that number, and shares its caches. Workers with different shares of the data give their `rank`.
    `counts` then gets the variables in which the result counts the draws before a `repeat`.
    `uses` says for each shuffle how many iterators have advanced it, if not all the earlier ones have.
    """
    maps = [step for step in steps_of(dataset) if type(step).__name__ in _FUNCTIONS]
    # Each pass needs variables of its own, so the first copy leaves these functions as they are.
    repeated = {
        id(step)
        for step in maps
        if (number or seed is None)
        and _passes_of(step, dataset) == "many"
        and taking_counts(step._functions()[0])
    }
    maps = [] if number else maps
    keyed = {id(step): taking_a_key(step._functions()[0], place) for place, step in enumerate(maps)}
    in_order = (step for step in maps if seed is None and _passes_of(step, dataset) == "one")
    counted = {id(step): taking_counts(step._functions()[0]) for step in in_order}
    numbers, used = itertools.count(1), dict(zip(map(id, shuffles_in(dataset)), uses, strict=False))
    copies: dict[int, Any] = {}  # Branches that share a shuffle must go on sharing it.

    def differs(step: Any) -> bool:
        draws = id(step) in repeated or bool(keyed.get(id(step)))
        return _is_random(step) or draws or (not number and _may_reorder(step, dataset))

    def keeps_cache(step: Any) -> bool:
        """Return whether the script's own cache will do, which it may have filled and split already."""
        varies = (
            _is_unseeded(each) or keyed.get(id(each)) or _may_reorder(each, dataset)
            for each in steps_of(step)
        )
        is_cache = shares_caches and type(step).__name__ == "CacheDataset"
        return is_cache and (number > 0 or not any(varies))

    def copy(step: Any) -> Any:
        if not isinstance(step, tf.data.Dataset):
            return _Traced(step) if isinstance(step, _Function) else step
        if not any(map(differs, steps_of(step))) or keeps_cache(step):
            return step
        if id(step) in copies:
            return copies[id(step)]
        arguments = {name: tf.nest.map_structure(copy, value) for name, value in _arguments(step).items()}
        if _is_random(step):
            first, second = (seed or 0, next(numbers)) if _is_unseeded(step) else (step._seed, step._seed2)
            is_anew = arguments.get("reshuffle_each_iteration", arguments.get("rerandomize_each_iteration"))
            seeds, earlier = (int(first), int(second)), used.get(id(step), number - 1) if is_anew else 0
            arguments["seed"] = seeds[0], seeds[1] + (max(earlier, 0) << 32)
            if earlier > 0 and _is_shuffled_once(
                step, dataset
            ):  # The seeds that its next iterator would draw.
                arguments["seed"] = tuple(philox_words(*seeds, start=2 * earlier, count=2))
                arguments["reshuffle_each_iteration"] = False
        if id(step) in repeated:
            if counts is not None:
                variable, arguments[_FUNCTIONS[type(step).__name__]] = keeping_counts(step._functions()[0])
                counts.append(variable)
            made = type(step)(**arguments)
        elif counting := counted.get(id(step)):
            made = _with_counts(type(step), arguments, *counting)
        elif function := keyed.get(id(step)):  # All get the same keys, so branches with one seed stay alike.
            keys = tf.data.Dataset.random((seed or 0, -1 - rank), rerandomize_each_iteration=True)
            made = _with_keys(type(step), arguments, keys, function)
        else:
            made = type(step)(**arguments)
        return copies.setdefault(id(step), made)

    def wrap(function: Any, *args: Any, **options: Any) -> Any:
        return function.wrapper if isinstance(function, _Traced) else _Function(function, *args, **options)

    def get_seed(given: Any) -> Any:
        return given if isinstance(given, tuple) else derive_seed(given)

    derive_seed = random_seed.get_seed
    try:
        with (
            replaced(structured_function, StructuredFunctionWrapper=wrap),
            replaced(random_seed, get_seed=get_seed),
            tf.device("CPU"),
        ):
            copied = copy(dataset)
    except (TypeError, ValueError, AttributeError):  # A step has not kept all of its arguments.
        return dataset
    return copied if copied.element_spec == dataset.element_spec else dataset


def _with_counts(kind: type, arguments: dict[str, Any], first: Any, function: Callable[..., Any]) -> Any:
    """Return the step that has these arguments, with a `scan` that calls its function for it."""

    def with_state(both: Any, element: Any) -> Any:
        counts, (state, result) = function(both[0], (both[1], element))
        return (counts, state), result

    def with_element(counts: Any, element: Any) -> Any:
        counts, is_kept = function(counts, element)
        return counts, (is_kept, element)

    source = arguments["input_dataset"]
    if "scan_func" in arguments:
        return source.scan((first, arguments["initial_state"]), _as_it_is(with_state))
    if "predicate" in arguments:
        pairs = source.scan(first, _as_it_is(with_element))
        return pairs.filter(_as_it_is(lambda is_kept, _: is_kept)).map(_as_it_is(lambda _, element: element))
    results = source.scan(first, function)
    if kind.__name__ == "_MapDataset":
        return results
    return kind(**arguments | {"input_dataset": results, "map_func": _as_it_is(lambda dataset: dataset)})


def _with_keys(kind: type, arguments: dict[str, Any], keys: Any, function: Callable[[Any, Any], Any]) -> Any:
    name, pairs = _FUNCTIONS[kind.__name__], tf.data.Dataset.zip(keys, arguments["input_dataset"])
    with_state = _as_it_is(lambda state, pair: function(pair[0], (state, pair[1])))
    made = kind(**arguments | {"input_dataset": pairs, name: with_state if name == "scan_func" else function})
    return made.map(_as_it_is(lambda key, element: element)) if name == "predicate" else made


class _Traced:
    """A step's function, which is not traced again, since the names that it refers to may have changed."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __call__(self, *args: Any) -> Any:
        return self.wrapper._func(*args)


def _arguments(step: Any) -> dict[str, Any]:
    found = {}
    for name in inspect.signature(type(step)).parameters:
        if name in _FIXED:
            found[name] = _FIXED[name]
        elif name == "options":
            found[name] = step.options()
        elif name == "buffer_size" and tf.is_tensor(step._buffer_size):
            found[name] = int(step._buffer_size)
        elif (kept := _KEPT_AS.get(name, f"_{name}")) in vars(step):
            found[name] = vars(step)[kept]
        elif f"{kept}_t" in vars(step):
            found[name] = vars(step)[f"{kept}_t"]
    return found


def _ops_in(dataset: Any) -> Iterator[Any]:
    functions = (each for step in steps_of(dataset) for each in step._functions())
    return (op for each in functions for op in each.function.graph.get_operations())


def _passes_of(step: Any, dataset: Any) -> Literal["one", "many"] | None:
    """Return how often a pass over `dataset` reads the step, if counts can follow its calls in order."""
    if type(step).__name__ not in _IN_ORDER:
        return None
    above = [type(each).__name__ for each in steps_of(dataset) if any(one is step for one in steps_of(each))]
    if "_RepeatDataset" not in above:
        return "one"
    if sum(each is step for each in steps_of(dataset)) > 1:  # Its branches may take turns in any way.
        return None
    if "CacheDataset" not in above:
        return "many"
    return "one" if "CacheDataset" in itertools.takewhile("_RepeatDataset".__ne__, above[::-1]) else None


def _is_shuffled_once(step: Any, dataset: Any) -> bool:
    """Return whether it is a shuffle of which one pass over `dataset` makes one iterator."""
    repeats = (each for each in steps_of(dataset) if type(each).__name__ == "_RepeatDataset")
    uses = [each for whole in (dataset, *repeats) for each in steps_of(whole) if each is step]
    return type(step).__name__ == "_ShuffleDataset" and len(uses) == 1


def _is_random(step: Any) -> bool:
    return type(step).__name__ in _RANDOM_STEPS


def _may_reorder(step: Any, dataset: Any) -> bool:
    """Return whether a parallel step may give whatever is ready first. `interleave` does not keep that."""
    if type(step).__name__ == "_ParallelInterleaveDataset":
        return True
    setting = vars(step).get("_deterministic")
    return setting == "false" or (setting == "default" and dataset.options().deterministic is False)


def _is_unseeded(step: Any) -> bool:
    return _is_random(step) and not (int(step._seed) or int(step._seed2))
