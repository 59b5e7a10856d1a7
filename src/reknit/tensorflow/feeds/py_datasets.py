"""Feeds `fit` from Keras's `PyDataset`, or its `Sequence`."""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorflow.python.eager.context import global_seed

from reknit.errors import ConfigError
from reknit.records.fingerprint import fingerprint_of, first_difference
from reknit.state.keras_kinds import is_keras3
from reknit.state.tf_data_code import MOST_BYTES, Binding, is_private
from reknit.tensorflow.feeds.base import Feed, order_of_pass
from reknit.tensorflow.feeds.epoch_hooks import Call, EpochHooks, fingerprint_of_value
from reknit.tensorflow.feeds.identity import DataIdentity, RowHashes, columns_of
from reknit.tensorflow.feeds.keras_order import shuffle_batches
from reknit.tensorflow.feeds.read_effects import SMALL, ReadEffects, try_reads
from reknit.tensorflow.patching import replaced
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.python_state import PythonState, differences, is_under

_HEAD = 64  # Items that show the order of a long list.


@dataclass
class _Past:
    """How a dataset began, and what all calls of `fit` have done to it since."""

    orders: dict[str, bytes]
    outlines: dict[str, object]
    hooks: EpochHooks
    reads: ReadEffects | None = None
    fingerprint: str = ""
    rows: tuple[int | None, bytes] = None, b""
    """As in `DataIdentity`, for a constructor that has shuffled its rows without a seed."""


_pasts: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()


class PyDatasetFeed(Feed):
    """In a seeded script it draws what it would in Keras. Otherwise all orders come from `seed`."""

    def __init__(self, source: Any, peers: Peers, seed: int, *, shuffle: bool, must_repeat: bool) -> None:
        super().__init__(peers)
        self._source, self._seed, self._shuffles, self._must_repeat = source, seed, shuffle, must_repeat
        self.length = math.inf if (count := self._count()) is None else count
        if source in _pasts:
            self.code = PythonState(source, since=_pasts[source].outlines)
        else:
            orders = {
                name: peers.from_chief(np.asarray(value, np.int64).tobytes())
                for name, value in vars(source).items()
                if _may_be_order(value) and peers.gather([_is_order(value)]).all()
            }
            self._put_in_order(orders)
            self.code = PythonState(source)
            outlines = self.code.outlines()
            _pasts[source] = _Past(orders, outlines, EpochHooks(source, outlines))
        self._past = _pasts[source]
        self._earlier_calls = self._past.hooks.seeded_calls // 2 * 2
        self._is_as_keras = self._is_for_validation = False
        self._order: bytes | None = None
        """Of a pass that follows Keras, until its last hook has run."""
        reads = ReadEffects()
        if count != 0:
            batch, reads = try_reads(source, count, self.code)  # No hook may run before the restore.
            self._prepare(batch)  # For the spec.
        self._reads = self._past.reads = self._past.reads or reads  # Caches may be full by a later call.
        self._times_read = 0
        self._filled = [name for name in vars(source) if f"0/{name}" in self._reads.filled]
        self._has_cache = bool(self._reads.filled - self._reads.counters)
        self._past.fingerprint = self._past.fingerprint or self._fingerprint()

    def follow_keras(self, model: Any, steps_per_epoch: int | None) -> None:
        self._is_as_keras = bool(self._peers.gather([global_seed() is not None]).all())

    def follow_keras_in_validation(self, model: Any, steps: int | None, training: Feed) -> None:
        self.follow_keras(model, None)
        self._is_for_validation = True

    def hook_calls(self) -> list[Call] | None:
        return self._past.hooks.calls.copy() if self._is_as_keras else None

    def validation_state(self, training: Feed) -> dict[str, Any]:
        return self._changes(training.code) | {"seeded_calls": self._past.hooks.seeded_calls}

    def load_validation_state(self, state: dict[str, Any], calls: list[Call] | None) -> None:
        self._replay(calls)
        self._call_with_seeds(state.get("seeded_calls", 0) - self._earlier_calls)
        self._apply_changes(state)

    def check_changes(self) -> None:
        if path := min(self._reads.iterators, default=None):
            raise ConfigError(
                f"The dataset reads from `{path.rpartition('/')[2]}`, an iterator that would start anew "
                "after a restart. Find each batch by its index, or give `fit` a generator of batches and "
                'resume="skip". If starting anew does no harm, begin its name with an underscore.'
            )
        super().check_changes()

    def state_dict(self) -> dict[str, Any]:
        return (
            self._changes()
            | super().state_dict()
            | {
                "orders": self._past.orders,
                "earlier_calls": self._earlier_calls,
                "hook_calls": self.hook_calls(),
                "order": self._order,
            }
        )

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
        self.code.set_draws(state.get("draws", {}))  # A hook may have made a new generator.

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

    def _read(self, index: int) -> Any:
        """Note what the read changes. Only ever fewer reads look for changes in place, which takes long."""
        self._times_read += 1
        outlines = self.code.outlines() if self._times_read.bit_count() == 1 else None
        before, batch = vars(self._source).copy(), self._source[index]
        after = vars(self._source).items()
        self._reads.filled.update(f"0/{name}" for name, each in after if each is not before.get(name))
        self._reads.filled.update(differences(outlines, self.code.outlines()) if outlines else ())
        return batch

    def _changes(self, *without: PythonState) -> dict[str, Any]:
        """Return the changed values, less large ones that reads or the hooks will make again."""
        code, hooks, changed = self.code, self._past.hooks, self.code.changed()
        if not code.can_save(caches := self._caches_among(changed), SMALL):
            changed = {path: each for path, each in changed.items() if path not in caches}
        made = {path: each for path, each in changed.items() if hooks.have_made(path, each.value, code)}
        # A hook may read what other code has changed, or draw from a generator that it makes itself.
        has_other_inputs = code.variables or changed.keys() - made.keys() - caches.keys()
        most = SMALL if hooks.have_drawn and not has_other_inputs else MOST_BYTES
        large = [path for path, each in made.items() if not code.can_save({path: each}, most)]
        replayed = {path: hooks.fingerprint(path, changed.pop(path).value) for path in large}
        return {"changes": code.changes(*without, changed=changed), "replayed": replayed}

    def _caches_among(self, changed: dict[str, Binding]) -> dict[str, Binding]:
        """They are saved all or none, since one may say what another holds."""
        paths = self._reads.filled - self._reads.counters
        found = {path: each for path, each in changed.items() if is_under(path, paths)}
        # Reads would not fill a value again in the order that a hook has given it.
        return found if self._reads.has_only_caches and self._past.hooks.filled.isdisjoint(found) else {}

    def _apply_changes(self, state: dict[str, Any]) -> None:
        self.code.apply(state.get("changes", b""))
        bindings = self.code.bindings()
        for path, saved in state.get("replayed", {}).items():
            if path in bindings and first_difference(saved, fingerprint_of_value(bindings[path].value)):
                reason = "it is too large to save, and the epoch hooks have now made it differently"
                self.code.unsaved |= {} if is_private(path) else {path: reason}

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
            self.code = PythonState(self._source)
            past.outlines = self.code.outlines()
            past.hooks = EpochHooks(self._source, past.outlines)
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
            return fingerprint_of(self._source, is_whole=True)

    def _sorted_orders(self) -> dict[str, Any]:
        names = self._past.orders.keys() - {*self._filled}
        return {name: np.sort(vars(self._source)[name]) for name in names}

    def _open(self) -> Iterator[Any]:
        if self._must_repeat:
            self._changes()
            self.check_changes()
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
