"""Feeds `fit` from Keras's `PyDataset`, or its `Sequence`."""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorflow.python.eager.context import global_seed

from reknit.records.fingerprint import fingerprint_of
from reknit.state.keras_kinds import is_keras3
from reknit.state.tf_data_code import DataCode
from reknit.state.tf_random_kernels import python_generators
from reknit.tensorflow.feeds.base import Feed, order_of_pass
from reknit.tensorflow.feeds.epoch_hooks import Call, EpochHooks
from reknit.tensorflow.feeds.identity import DataIdentity
from reknit.tensorflow.feeds.keras_order import shuffle_batches
from reknit.tensorflow.patching import replaced
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.savepoints import keeping

_HEAD = 64  # Items that show the order of a long list.
_MOST_BYTES = 2**20  # Enough for counters. A restart gets the rest by calling the epoch hooks again.


@dataclass
class _Past:
    """How a dataset began, and what all calls of `fit` have done to it since."""

    orders: dict[str, bytes]
    fingerprint: str
    hooks: EpochHooks


_pasts: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()


class PyDatasetFeed(Feed):
    """In a seeded script it draws what it would in Keras. Otherwise all orders come from `seed`."""

    def __init__(self, source: Any, peers: Peers, seed: int, *, shuffle: bool) -> None:
        super().__init__(peers, code=DataCode(source, most_bytes=_MOST_BYTES))
        self._source, self._seed, self._shuffles = source, seed, shuffle
        self.length = math.inf if (count := self._count()) is None else count
        if source not in _pasts:
            orders = {
                name: peers.from_chief(np.asarray(value, np.int64).tobytes())
                for name, value in vars(source).items()
                if _may_be_order(value) and peers.gather([_is_order(value)]).all()
            }
            self._put_in_order(orders)
            # A restart puts these back, so they may differ.
            with replaced(source, **{name: np.sort(vars(source)[name]) for name in orders}):
                _pasts[source] = _Past(orders, fingerprint_of(source), EpochHooks(source))
        self._past = _pasts[source]
        self._earlier_calls = self._past.hooks.seeded_calls // 2 * 2
        self._is_as_keras = self._is_for_validation = False
        self._order: bytes | None = None
        """Of a pass that follows Keras, until its last hook has run."""
        if count != 0:
            with keeping([*python_generators(), *self.code.generators.values()]):
                self._prepare(source[0])  # For the spec. No hook may run before the restore.

    def follow_keras(self, model: Any, steps_per_epoch: int | None) -> None:
        self._is_as_keras = bool(self._peers.gather([global_seed() is not None]).all())

    def follow_keras_in_validation(self, model: Any, steps: int | None, training: Feed) -> None:
        self.follow_keras(model, None)
        self._is_for_validation = True

    def hook_calls(self) -> list[Call] | None:
        return self._past.hooks.calls.copy() if self._is_as_keras else None

    def replay(self, calls: list[Call] | None) -> None:
        self._is_as_keras = calls is not None
        self._past.hooks.replay(self._source, calls or [], self.code)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "orders": self._past.orders,
            "earlier_calls": self._earlier_calls,
            "hook_calls": self.hook_calls(),
            "order": self._order,
            "changes": self.code.changes(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        past = self._past
        self._batches, self._earlier_calls = None, state.get("earlier_calls", 0)
        self._order = state.get("order")
        if (orders := state.get("orders", past.orders)) != past.orders:
            self._put_in_order(orders)
            past.orders = orders
        self.replay(state.get("hook_calls"))
        if not self._is_as_keras:
            self._call_with_seeds(2 * self.passes + 1 + bool(self._taken))
        self.code.apply(state.get("changes", b""))

    def mark_epoch(self) -> None:
        super().mark_epoch()
        if is_keras3(self._source):  # It calls the hook before it validates, and tf_keras does afterwards.
            self.close_epoch()

    def close_epoch(self) -> None:
        if self._taken in (0, self._count()):
            self._end_as_keras()

    def rewind(self) -> None:
        if self._is_for_validation:
            self._end_as_keras()
        super().rewind()

    def _identify(self, call: int) -> DataIdentity:
        return DataIdentity(call, self._past.fingerprint)

    def _open(self) -> Iterator[Any]:
        if not self._is_as_keras:
            self._call_with_seeds(2 * self.passes + 2)
        elif not self._taken:
            self._begin_as_keras()
        count, seed = self._count(), self._seed if self._shuffles else None
        order: Iterable[int] = itertools.count()
        if self._order:
            order = np.frombuffer(self._order, np.int32).tolist()
        elif count is not None:
            order = order_of_pass(count, seed, self.order_number).tolist()
        yield from map(self._source.__getitem__, itertools.islice(order, self._taken, None))
        if not self._is_as_keras:
            self._call_with_seeds(2 * self.passes + 3)

    def _begin_as_keras(self) -> None:
        self._end_as_keras()
        source, count = self._source, self._count()
        if not self.passes:  # Keras reads these for their types, which may draw random numbers.
            for index in range(2 if is_keras3(source) else 1)[:count]:
                source[index]
        if is_keras3(source):
            if self._is_for_validation or not self.passes:
                self._call("on_epoch_end")
            self._call("on_epoch_begin")
        order = list(range(self._count() or 0)) if self._shuffles else []
        shuffle_batches(order, source, self.passes)
        self._order = self._peers.from_chief(np.array(order, np.int32).tobytes())

    def _end_as_keras(self) -> None:
        if self._order is not None:
            self._order = None
            self._call("on_epoch_end")

    def _count(self) -> int | None:
        source = self._source
        return source.num_batches if hasattr(source, "num_batches") else len(source)

    def _call(self, name: str) -> None:
        self._past.hooks.call(self._source, name, self.code, self._peers)

    def _call_with_seeds(self, total: int) -> None:
        self._past.hooks.call_with_seeds(self._source, self._earlier_calls + total, self.code, self._seed)

    def _put_in_order(self, orders: dict[str, bytes]) -> None:
        """Put lists of indexes in the given orders, which a constructor may have drawn without a seed."""
        for name, data in orders.items():
            live, order = getattr(self._source, name, []), np.frombuffer(data, np.int64)
            if len(live) == len(order) and not np.array_equal(live, order):
                live[:] = order.tolist()


def _may_be_order(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu" and value.flags.writeable
    return isinstance(value, list) and all(type(each) is int for each in value[:_HEAD])


def _is_order(value: Any) -> bool:
    return len(value) > 1 and np.array_equal(np.sort(value), np.arange(len(value)))
