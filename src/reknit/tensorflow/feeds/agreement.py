"""Makes sure that the workers cut their rows from the same batch."""

import logging
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf
import xxhash

from reknit.errors import ConfigError
from reknit.state.inputs import input_of, live_inputs
from reknit.tensorflow.peers import Peers

_COMPARE_FIRST, _COMPARE_EVERY = 3, 100  # Batches of a pass.

log = logging.getLogger("reknit")


class BatchAgreement:
    """Compares some batches between the workers. If they differ, all take the chief's for the pass.

    A script may order its data in ways that no seed of `fit` reaches, as an unseeded split of arrays does.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._seen = 0
        self._follows_chief = False
        self._has_warned = False
        self._example: Any = None
        inputs = [each for each in map(input_of, live_inputs) if each and each.settings()]
        self._shared_out = [(each, each.position()) for each in inputs]

    def begin_pass(self) -> None:
        self._seen, self._follows_chief = 0, False

    def choose(self, batch: Any) -> Any:
        """Return the batch that all workers use in place of their own. None ends the pass."""
        if self._peers.size == 1:
            return batch
        is_due = self._seen < _COMPARE_FIRST or self._seen % _COMPARE_EVERY == 0
        self._seen += 1
        self._example = self._example if batch is None else batch
        if is_due and not self._follows_chief:
            digests = self._peers.gather([digest_of(batch)])
            if digests.min() != digests.max():
                self._follow_chief()
            self._shared_out = []  # From here on, other code may have read them.
        return self._chiefs(batch) if self._follows_chief else batch

    def _follow_chief(self) -> None:
        if any(each.position() != position for each, position in self._shared_out):
            raise ConfigError(
                "This data reads `Records`, which gives each worker its share, in a place that `fit` cannot "
                "see. Pass `records.to_tf_dataset(parse)` with any transformations, or make the Records with "
                "solo=True."
            )
        if self._peers.is_chief and not self._has_warned:
            log.warning(
                "The workers' batches differ, so the chief sends its own to all, which is slower. "
                "To avoid that, call keras.utils.set_random_seed before you load and split the data."
            )
        self._follows_chief = self._has_warned = True

    def _chiefs(self, batch: Any) -> Any:
        data = self._peers.from_chief(encode_batch(batch) if self._peers.is_chief else b"")
        if self._peers.is_chief or not data:
            return batch if data else None
        with tf.device("CPU"):
            parts = msgspec.msgpack.decode(data)
            leaves = [part and tf.io.parse_tensor(part[1], tf.as_dtype(part[0])) for part in parts]
            return tf.nest.pack_sequence_as(self._example, leaves, expand_composites=True)


def encode_batch(batch: Any) -> bytes:
    if batch is None:
        return b""
    with tf.device("CPU"):
        return msgspec.msgpack.encode(
            [
                None if leaf is None else (leaf.dtype.name, tf.io.serialize_tensor(leaf).numpy())
                for leaf in tf.nest.flatten(batch, expand_composites=True)
            ]
        )


def digest_of(batch: Any) -> int:
    """Hash the targets if they tell the rows apart, since augmentation may alter the inputs of equal rows."""
    if isinstance(batch, tuple) and len(batch) > 1:
        targets = [leaf.numpy() for leaf in tf.nest.flatten(batch[1]) if isinstance(leaf, tf.Tensor)]
        if any(np.any(each != each[:1]) for each in targets):
            batch = batch[1]
    return xxhash.xxh3_64_intdigest(encode_batch(batch)) >> 1
