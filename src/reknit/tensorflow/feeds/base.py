"""What every kind of data has in common: passes, a position in one, and a type spec."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec
import numpy as np
import tensorflow as tf

from reknit.errors import ConfigError
from reknit.tensorflow.feeds.agreement import BatchAgreement
from reknit.tensorflow.feeds.epoch_hooks import Call
from reknit.tensorflow.feeds.identity import DataIdentity
from reknit.tensorflow.feeds.tensors import as_tensors, has_known_ranks, map_tensors, with_rows
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.python_state import PythonState

Resume = Literal["exact", "skip", "restart"]

RESUME_CHOICE = (
    'Pass resume="skip" to read past the batches already trained on, '
    'or resume="restart" to begin the epoch again.'
)
_PASSES_IN_A_STAGE = 100_003


class Feed(ABC):
    """The batches of `fit`, which are global unless `is_shared_out`. A pass goes through the data once."""

    reshardable = True
    length: float | None = None
    """Batches in a pass, which may be infinite."""
    is_shared_out = False
    """Whether each rank gets only its own part of a batch."""
    may_be_uneven = False
    """Whether the ranks' parts of a shared-out batch may differ in size."""
    batch_size = 0
    """The global size of a shared-out batch."""
    full_rows: int | None = None
    """The rows of a full batch, if Keras's `fit` would trace a step for those and another for the rest."""
    may_end_short = True
    """Whether a pass may end in a batch with fewer rows."""
    steps_per_epoch: int | None = None
    """The length of an epoch, for endless data that knows it."""
    restarts_epoch = False
    stage = 0
    """The number of earlier calls of `fit`, whose orders this one must not repeat."""

    def __init__(self, peers: Peers, spec: Any = None, code: PythonState | None = None) -> None:
        """Without a `spec` that has all ranks, the batches show their types and shapes only as they come."""
        self.passes = 0
        self.code = code or PythonState()
        self._peers = peers
        self._agreement = BatchAgreement(peers)
        self._taken = 0
        self._batches: Iterator[Any] | None = None
        self._last: Any = None
        self._is_typed = spec is not None and has_known_ranks(spec)
        self._spec = with_rows(spec, None) if self._is_typed else None
        self._shapes: list[tuple[Any, Any]] = []
        self.to_skip = 0
        """Batches that `_open` gives, though they were trained on."""
        self._epoch_start = 0, 0
        self._own_identity = self._chiefs_identity = DataIdentity(0, "")

    @property
    def spec(self) -> Any:
        """A type spec that fits every batch so far. It widens in the same way on all ranks."""
        if self._spec is None:
            batches = self.catch_up()
            self._batches = itertools.chain([self._look_at_first(batches)], batches)
        return self._spec

    @property
    def order_number(self) -> int:
        """The number from which this pass draws its order."""
        return (self.stage * _PASSES_IN_A_STAGE + self.passes) % 2**30

    def begin_training(self, stage: int, call: int) -> None:
        """Note what the data is, for that call of `fit` in that stage."""
        self.stage, self._own_identity = stage, self._identify(call)
        chiefs = self._peers.from_chief(msgspec.msgpack.encode(self._own_identity))
        self._chiefs_identity = msgspec.msgpack.decode(chiefs, type=DataIdentity)
        self._go_on_with(self._chiefs_identity)

    def follow_keras(self, model: Any, steps_per_epoch: int | None) -> None:  # noqa: B027
        """Shuffle as this model's own `fit` would, where that can be done."""

    def follow_keras_in_validation(self, model: Any, steps: int | None, training: "Feed") -> None:  # noqa: B027
        """Do the same for data that is read once after each epoch."""

    def hook_calls(self) -> list[Call] | None:
        """Return the calls of the data's epoch hooks so far, if a restart must make them again."""
        return None

    def validation_state(self, training: "Feed") -> dict[str, Any]:
        """Return what its Python code has changed, except for what `training` shares and saves."""
        return {"changes": self.code.changes(training.code)}

    def load_validation_state(self, state: dict[str, Any], calls: list[Call] | None) -> None:
        self.code.apply(state.get("changes", b""))

    def check_changes(self) -> None:
        """Raise if the last state has left out something that the batches may depend on."""
        self.code.check_changes()

    def take(self) -> Any:
        """Return the next batch, or None at the end of a pass. The next call begins another."""
        if (batch := self._next()) is None:
            self.rewind()
            return None
        self._taken += 1
        if self.is_shared_out and not self._is_typed:
            self._widen_spec(batch)
        return batch

    def catch_up(self, on_batch: Callable[[], object] = lambda: None) -> Iterator[Any]:
        self._batches = self._batches or self._open()
        while self.to_skip and (batch := next(self._batches, None)) is not None:
            self.to_skip, self._last = self.to_skip - 1, batch
            on_batch()
        self.to_skip = 0
        return self._batches

    def mark_epoch(self) -> None:
        self._epoch_start = self.passes, self._taken

    def close_epoch(self) -> None:  # noqa: B027
        """Note that the epoch has been validated, and its callbacks have run."""

    def finish(self) -> None:  # noqa: B027
        """Leave the data as `model.fit` would, for a later stage."""

    def rewind(self) -> None:
        self.passes, self._taken, self._batches = self.passes + 1, 0, None
        self._agreement.begin_pass()

    def skip_to(self, passes: int, steps: int | None) -> None:
        """Go on as if there had been that many passes, of that many steps."""
        if passes > self.passes:
            self.passes, self._taken, self._batches = passes, 0, None

    def state_dict(self) -> dict[str, Any]:
        position = {"passes": self.passes, "taken": self._taken, "epoch_start": self._epoch_start}
        return position | {"identity": tuple(self._chiefs_identity), "draws": self.code.draws()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if identity := state.get("identity"):
            saved, call = DataIdentity(*identity), self._own_identity.call
            if saved.call == call:
                self._go_on_with(saved)
            if saved.call >= call and saved.fingerprint:  # A later call must find its own, to compare it.
                self._chiefs_identity = saved
        self.code.set_draws(state.get("draws", {}))
        self._epoch_start = state["epoch_start"]
        position = self._epoch_start if self.restarts_epoch else (state["passes"], state["taken"])
        if position != (self.passes, self._taken):
            (self.passes, self._taken), self._batches = position, None
        self._agreement.begin_pass()

    def _identify(self, call: int) -> DataIdentity:
        return DataIdentity(call, "")

    def _go_on_with(self, identity: DataIdentity) -> None:
        """Raise if this is other data. The other workers take the chief's batches if theirs differ."""
        if self._peers.is_chief:
            identity.check(self._own_identity.fingerprint)

    @abstractmethod
    def _open(self) -> Iterator[Any]:
        """Return an iterator over the rest of the current pass."""

    def _next(self) -> Any:
        self._last = next(self.catch_up(), None)
        return self._prepare(self._last)

    def _prepare(self, batch: Any) -> Any:
        if self._is_typed:
            return self._agreement.choose(batch)
        if (batch := self._agreement.choose(as_tensors(batch))) is not None:
            shapes = [(leaf.dtype, leaf.shape) for leaf in tf.nest.flatten(batch) if leaf is not None]
            if self.is_shared_out or shapes != self._shapes:  # Widening takes as long as a small step.
                self._widen_spec(batch)
            self._shapes = shapes
        return batch

    def _look_at_first(self, batches: Iterator[Any]) -> Any:
        if (first := next(batches, None)) is None:
            raise ConfigError("`fit` was given data without a single batch.")
        (self._widen_spec if self.is_shared_out else self._prepare)(first)
        return first

    def _widen_spec(self, batch: Any) -> None:
        spec = with_rows(map_tensors(tf.type_spec_from_value, batch), None)
        if self.is_shared_out:  # Ranks that retraced apart would mismatch their collectives.
            spec = map_tensors(self._covering_all_ranks, spec)
        if (wider := map_tensors(_covering, self._spec or spec, spec)) != self._spec:
            self._spec = wider

    def _covering_all_ranks(self, leaf: Any) -> Any:
        if not isinstance(leaf, tf.TensorSpec):
            return leaf
        sizes = self._peers.gather([0, *leaf.shape[1:]]).T[1:]
        return tf.TensorSpec(
            [None, *(each[0] if len(set(each)) == 1 else None for each in sizes)], leaf.dtype
        )


def order_of_pass(count: int, seed: int | None, number: int) -> Any:
    """Return the order of a pass. It uses `RandomState`, whose sequence NumPy will never change."""
    return np.arange(count) if seed is None else np.random.RandomState([seed, number]).permutation(count)


def _covering(one: Any, other: Any) -> Any:
    return one.most_specific_common_supertype([other])
