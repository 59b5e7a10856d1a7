"""Runs several steps in one call of TensorFlow, for `steps_per_execution`."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from reknit.state.tf_random_kernels import has_seeded_ops
from reknit.tensorflow.feeds.tensors import map_tensors
from reknit.tensorflow.peers import Peers

_SECONDS, _MOST_BYTES = 0.25, 2**26  # Of one call, since a preemption waits for it, and it holds its batches.


class StepLoops:
    """A lone step goes through the loop too, so that no result depends on where a call ends.

    All workers make calls of the same lengths, since TensorFlow pairs collectives by their turn in a loop.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.most_steps = 1
        """For the next call, going by the last."""
        self._loops: dict[Any, Any] = {}

    def can_run(self, step: Any) -> bool:
        if step not in self._loops:
            self._loops[step] = _loop_of(step)
        return self._loops[step] is not None

    def stackable(self, batches: Sequence[Any]) -> list[Sequence[Any]]:
        """Cut the batches wherever their shapes change, on any worker."""
        shapes = ([each.shape.as_list() for each in _leaves(batch)] for batch in batches)
        changes = [one != other for one, other in itertools.pairwise(shapes)]
        if self._peers.size > 1:
            changes = self._peers.gather(changes).any(0)
        cuts = 0, *itertools.compress(itertools.count(1), changes), len(batches)
        return [batches[start:stop] for start, stop in itertools.pairwise(cuts)]

    def run(self, step: Any, batches: Sequence[Any]) -> Any:
        """Run the traced step on batches of one shape, and return the last result."""
        began = time.monotonic()
        with tf.device("CPU"):
            stacked = map_tensors(lambda *leaves: tf.stack(leaves), *batches)
        logs = self._loops[step](stacked)
        # A GPU works on after the call has returned, and the time must include that.
        for each in itertools.islice(filter(tf.is_tensor, tf.nest.flatten(logs)), 1):
            each.numpy()
        size = sum(each.shape.num_elements() * each.dtype.size for each in _leaves(stacked))
        factor = min(2, _SECONDS / (time.monotonic() - began), _MOST_BYTES / max(size, 1))
        if self._peers.size > 1:
            factor = self._peers.gather([factor], tf.float64).min()
        fitting = max(1, int(factor * len(batches)))
        self.most_steps = fitting if factor < 1 else max(fitting, self.most_steps)
        return logs


def _leaves(batch: Any) -> list[Any]:
    return [each for each in tf.nest.flatten(batch) if each is not None]


def _loop_of(step: Any) -> Any:
    """Return None if the batches cannot be stacked, or if a copy of the step would count its draws anew."""
    (spec,), _ = step.structured_input_signature
    if has_seeded_ops(step.graph) or not all(isinstance(each, tf.TensorSpec) for each in _leaves(spec)):
        return None

    def loop(stacked: Any) -> Any:
        def body(index: Any, _: Any) -> Any:
            logs = step(map_tensors(lambda leaf: tf.gather(leaf, index), stacked))
            return index + 1, tf.experimental.Optional.from_value(logs)

        count = tf.shape(_leaves(stacked)[0])[0]
        no_logs = tf.experimental.Optional.empty(
            map_tensors(tf.type_spec_from_value, step.structured_outputs)
        )
        _, last = tf.while_loop(lambda index, _: index < count, body, (0, no_logs), parallel_iterations=1)
        return last.get_value()

    stacked_spec = map_tensors(lambda each: tf.TensorSpec([None, *each.shape], each.dtype), spec)
    return tf.function(loop, autograph=False).get_concrete_function(stacked_spec)
