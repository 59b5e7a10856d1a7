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
from reknit.state.tf_data_code import DataCode, is_partial
from reknit.state.tf_random_kernels import python_generators
from reknit.tensorflow.feeds.base import Feed, order_of_pass
from reknit.tensorflow.feeds.epoch_hooks import Call, EpochHooks
from reknit.tensorflow.feeds.identity import DataIdentity, RowHashes, columns_of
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
    hooks: EpochHooks
    fingerprint: str = ""
    rows: tuple[int | None, bytes] = None, b""
    """As in `DataIdentity`, for a constructor that has shuffled its rows without a seed."""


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
            _pasts[source] = _Past(orders, EpochHooks(source))
        self._past = _pasts[source]
        self._earlier_calls = self._past.hooks.seeded_calls // 2 * 2
        self._is_as_keras = self._is_for_validation = False
        self._order: bytes | None = None
        """Of a pass that follows Keras, until its last hook has run."""
        self._assigned: set[str] = set()
        """The attributes that reading a batch has assigned."""
        batch, changed = self._read_first()  # No hook may run before the restore.
        # A counter changes when a batch is read again. A cache, or the number of the loaded file, does not.
        self._counters = self._read_first()[1] if changed & self.code.numbers() else set()
        self.code.undo_counting(self._counters)
        if count != 0:
            self._prepare(batch)  # For the spec.
        self._filled = [name for name in vars(source) if f"0/{name}" in changed]
        self._has_cache = bool(changed - self._counters)
        self._past.fingerprint = self._past.fingerprint or self._fingerprint()

    def follow_keras(self, model: Any, steps_per_epoch: int | None) -> None:
        self._is_as_keras = bool(self._peers.gather([global_seed() is not None]).all())

    def follow_keras_in_validation(self, model: Any, steps: int | None, training: Feed) -> None:
        self.follow_keras(model, None)
        self._is_for_validation = True

    def hook_calls(self) -> list[Call] | None:
        return self._past.hooks.calls.copy() if self._is_as_keras else None

    def validation_state(self, training: Feed) -> dict[str, Any]:
        calls = self._past.hooks.seeded_calls
        return super().validation_state(training) | {
            "seeded_calls": calls,
            "assigned": sorted(self._assigned),
        }

    def load_validation_state(self, state: dict[str, Any], calls: list[Call] | None) -> None:
        self._replay(calls)
        self._call_with_seeds(state.get("seeded_calls", 0) - self._earlier_calls)
        self._apply_changes(state)

    def check_changes(self) -> None:
        """The epoch hooks make what is too large to save again, and so do reads if it is a cache."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "orders": self._past.orders,
            "earlier_calls": self._earlier_calls,
            "hook_calls": self.hook_calls(),
            "order": self._order,
            "assigned": sorted(self._assigned),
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
        self._replay(state.get("hook_calls"))
        if not self._is_as_keras:
            self._call_with_seeds(2 * self.passes + 1 + bool(self._taken))
        self._apply_changes(state)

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

    def _read_first(self) -> tuple[Any, set[str]]:
        """Return the first batch, and the paths of the values that reading it has changed."""
        before = self.code.outlines()
        with keeping([*python_generators(), *self.code.generators.values()]):
            batch = None if self._count() == 0 else self._read(0)
        return batch, {path for path, outline in self.code.outlines().items() if before.get(path) != outline}

    def _read(self, index: int) -> Any:
        before = vars(self._source).copy()
        batch = self._source[index]
        self._assigned |= {name for name, each in vars(self._source).items() if each is not before.get(name)}
        return batch

    def _apply_changes(self, state: dict[str, Any]) -> None:
        """If they lack a value, leave out what reads may have noted about it, such as the file it is from."""
        changes, self._assigned = state.get("changes", b""), self._assigned | {*state.get("assigned", ())}
        settings = {
            f"0/{name}"
            for name, value in vars(self._source).items()
            if isinstance(value, int | float | str | tuple | None) and name not in self._assigned
        }
        self.code.apply(changes, self._counters | settings if is_partial(changes) else None)

    def _replay(self, calls: list[Call] | None) -> None:
        self._is_as_keras = calls is not None
        self._past.hooks.replay(self._source, calls or [], self.code)

    def _identify(self, call: int) -> DataIdentity:
        if hashes := self._row_hashes():
            self._past.rows = hashes.digest, hashes.ranks()
        return DataIdentity(call, self._past.fingerprint, *self._past.rows)

    def _go_on_with(self, identity: DataIdentity) -> None:
        past = self._past
        digest, ranks = past.rows
        if digest == identity.rows_digest and ranks != identity.ranks and (hashes := self._row_hashes()):
            order = hashes.order_for(identity.ranks)
            for name, rows in columns_of(self._source, [*past.orders, *self._filled]).items():
                vars(self._source)[name] = [rows[at] for at in order] if type(rows) is list else rows[order]
            self.code = DataCode(self._source, most_bytes=_MOST_BYTES)
            past.fingerprint, past.rows = self._fingerprint(), (digest, identity.ranks)
            self._own_identity = self._own_identity._replace(fingerprint=past.fingerprint)
        super()._go_on_with(identity)

    def _row_hashes(self) -> RowHashes | None:
        """Return None unless the rows may be put in another order, which a hook or a cache may depend on."""
        if global_seed() is not None or self._has_cache or self._past.hooks.have_run:
            return None
        return RowHashes.of_columns([*columns_of(self._source, [*self._past.orders, *self._filled]).values()])

    def _fingerprint(self) -> str:
        """Leave out the orders, which a restart puts back, and what reads fill, which may hold anything."""
        with replaced(self._source, **dict.fromkeys(self._filled), **self._sorted_orders()):
            return fingerprint_of(self._source)

    def _sorted_orders(self) -> dict[str, Any]:
        names = self._past.orders.keys() - {*self._filled}
        return {name: np.sort(vars(self._source)[name]) for name in names}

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
        yield from map(self._read, itertools.islice(order, self._taken, None))
        if not self._is_as_keras:
            self._call_with_seeds(2 * self.passes + 3)

    def _begin_as_keras(self) -> None:
        self._end_as_keras()
        source, count = self._source, self._count()
        if not self.passes:  # Keras reads these for their types, which may draw random numbers.
            for index in range(2 if is_keras3(source) else 1)[:count]:
                self._read(index)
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
