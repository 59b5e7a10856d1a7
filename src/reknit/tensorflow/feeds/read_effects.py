"""Finds out what reading a batch changes in a `PyDataset`, and whether its batches depend on that."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from reknit.state import tf_random_kernels
from reknit.state.tf_data_code import is_private
from reknit.tensorflow.feeds.agreement import encode_batch
from reknit.tensorflow.feeds.tensors import as_tensors
from reknit.tensorflow.python_state import PythonState, differences
from reknit.tensorflow.savepoints import keeping
from reknit.units import MIB

SMALL = MIB
"""Values of up to this size are saved even if a restart could make them again."""


@dataclass
class ReadEffects:
    filled: set[str] = field(default_factory=set)
    """The paths of the values that reads have changed."""
    counters: set[str] = field(default_factory=set)
    """Those that change even when the same batch is read again."""
    has_only_caches: bool = True
    """Whether the others leave a batch, and the random numbers that it takes, as they are."""
    iterators: set[str] = field(default_factory=set)
    """The paths of those from which reads may draw, since no read can be repeated."""


def try_reads(source: Any, count: int | None, code: PythonState) -> tuple[Any, ReadEffects]:
    """Return the first batch, and what some reads have shown. They are undone."""
    effects, undo, kernels = ReadEffects(), code.undo_point(), tf_random_kernels.generator()
    outlines = code.outlines()

    def read(index: int) -> tuple[Any, object, set[str]]:
        nonlocal outlines
        counts = kernels.get()
        with keeping(generators := [*tf_random_kernels.python_generators(), *code.generators.values()]):
            batch = source[index]
            result = encode_batch(as_tensors(batch)), [each.dump()[0] for each in generators]
        if kernels.get() != counts:  # It has called an op with a seed of its own.
            kernels.put(counts)
        changed = differences(outlines, outlines := code.outlines())
        effects.filled |= changed
        return batch, result, changed

    def add_counters(index: int) -> None:
        before, changed, now = code.bindings(), read(index)[2], code.bindings()
        for path in changed & before.keys() & now.keys():
            if now[path].value is before[path].value or code.can_save({path: now[path]}, SMALL):
                effects.counters.add(path)

    batch, first, _ = read(0)
    if effects.filled or _iterators_in(code):
        add_counters(0)
        with suppress(Exception):  # With `steps_per_epoch`, training may never read that far.
            read(last := (count or 2) - 1)
            add_counters(last)
        undo(effects.counters)
        if read(0)[1] != first:
            undo(effects.filled)
            if read(0)[1] == first:
                effects.has_only_caches = False
            else:
                effects.iterators = _iterators_in(code)
        undo(effects.filled)
    return batch, effects


def _iterators_in(code: PythonState) -> set[str]:
    return {
        path
        for path, (_, _, value) in code.bindings().items()
        if isinstance(value, Iterator)
        and not (is_private(path) or hasattr(type(value), "__getitem__"))
        and not (inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED)
    }
