"""Feeds `fit` from arrays."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import global_seed

from reknit.records.fingerprint import fingerprint_of_arrays
from reknit.tensorflow.feeds.base import Feed, order_of_pass
from reknit.tensorflow.feeds.identity import DataIdentity, RowHashes
from reknit.tensorflow.feeds.keras_order import KerasOrder
from reknit.tensorflow.feeds.tensors import map_tensors, rows_in
from reknit.tensorflow.peers import Peers


class ArrayFeed(Feed):
    def __init__(self, arrays: Any, peers: Peers, batch_size: int, seed: int | None) -> None:
        super().__init__(peers)
        self._arrays = map_tensors(np.asarray, arrays)
        self._size, self._seed = batch_size, seed
        self._keras_order: KerasOrder | None = None
        self._rows = rows_in(self._arrays)
        self.length = math.ceil(self._rows / batch_size)
        self._hashes: RowHashes | None = None
        self._places: Any = None
        """Where each row is in this process, if the run began with another order of them."""

    def follow_keras(self, model: Any, steps_per_epoch: int | None) -> None:
        self.full_rows = min(self._size, self._rows)
        self.may_end_short = bool(self._rows % self.full_rows)
        if self._seed is not None:
            chiefs = self._peers.from_chief(msgspec.json.encode(KerasOrder.of(model)))
            self._keras_order, self._batches = msgspec.json.decode(chiefs, type=KerasOrder | None), None

    def state_dict(self) -> dict[str, Any]:
        order = self._keras_order and tuple(self._keras_order)
        return super().state_dict() | {"batch_size": self._size, "keras_order": order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state | {"taken": state["taken"] * state.get("batch_size", 0) // self._size})
        order = state.get("keras_order")
        self._keras_order, self._batches = (
            KerasOrder(*order) if order and self._seed is not None else None,
            None,
        )

    def _identify(self, call: int) -> DataIdentity:
        arrays = [each for each in tf.nest.flatten(self._arrays) if each is not None]
        self._hashes = RowHashes.of(arrays) if global_seed() is None else None
        rows = (self._hashes.digest, self._hashes.ranks()) if self._hashes else (None, b"")
        return DataIdentity(call, fingerprint_of_arrays(arrays), *rows)

    def _go_on_with(self, identity: DataIdentity) -> None:
        if self._hashes and self._hashes.digest == identity.rows_digest:
            self._places = self._hashes.order_for(identity.ranks)
        else:
            self._places = None
            super()._go_on_with(identity)

    def _open(self) -> Iterator[Any]:
        if self._keras_order:
            order = self._keras_order.of_pass(self._rows, self.passes)
        else:
            order = order_of_pass(self._rows, self._seed, self.order_number)
        if self._places is not None:
            order = self._places[order]
        for start in range(self._taken * self._size, self._rows, self._size):
            yield map_tensors(operator.itemgetter(order[start : start + self._size]), self._arrays)
