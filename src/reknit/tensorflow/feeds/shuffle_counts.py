"""Counts the iterators over each `tf.data` shuffle, since each gets the next order and TensorFlow hides it.

Importing this wraps the constructor of iterators.
"""

import functools
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def iterators_over(dataset: Any) -> list[int]:
    """Return how many have been made over each of its shuffles."""
    return [_counts.get(each, 0) for each in shuffles_in(dataset)]


def late_shuffles_in(dataset: Any) -> set[Any]:
    """Return those before another shuffle. An iterator advances them only when it is first read."""
    return {each for later in shuffles_in(dataset) for each in shuffles_in(later) if each is not later}


def advance(dataset: Any, iterators: int, read: int) -> None:
    """Leave the shuffles as that many iterators would, of which some are `read`."""
    before = {each: _counts.get(each, 0) for each in late_shuffles_in(dataset)}
    for each in [*[dataset] * iterators, *[*before] * read]:
        iter(each)
    _counts.update({each: count + read for each, count in before.items()})


def inputs_of(step: Any) -> list[Any]:
    """Return the step's inputs. A reader of files does not list the dataset of their names among them."""
    names = getattr(step, "_filenames", None)
    return [names] if isinstance(names, tf.data.Dataset) else list(step._inputs())


def shuffles_in(dataset: Any) -> list[Any]:
    pending, found = [dataset], {}  # A long chain of `concatenate`s is too deep for recursion.
    while pending:
        if id(step := pending.pop()) not in found:
            found[id(step)] = step
            pending += inputs_of(step)
    return [each for each in found.values() if type(each).__name__ == "_ShuffleDataset"]


@functools.wraps(_create := OwnedIterator._create_iterator)
def _create_counted(self: Any, dataset: Any) -> None:
    _create(self, dataset)
    for each in shuffles_in(dataset):
        _counts[each] = _counts.get(each, 0) + 1


OwnedIterator._create_iterator = _create_counted
