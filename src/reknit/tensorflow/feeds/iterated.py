"""Feeds `fit` from generators and from `tf.data`."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import global_seed

from reknit.errors import ConfigError, StateError
from reknit.records.fingerprint import fingerprint_of_arrays
from reknit.state.keras_kinds import is_keras3
from reknit.state.tf_modules import read_opaque, write_opaque
from reknit.state.tf_random_kernels import python_generators
from reknit.tensorflow.feeds import pipelines, shuffle_counts
from reknit.tensorflow.feeds.agreement import digest_of
from reknit.tensorflow.feeds.base import RESUME_CHOICE, Feed, Resume
from reknit.tensorflow.feeds.identity import DataIdentity
from reknit.tensorflow.feeds.tensors import as_tensors
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.python_state import PythonState
from reknit.tensorflow.savepoints import keeping

_GLOBALS = "python", "numpy", "tensorflow"


class IterableFeed(Feed):
    """Data that has no position of its own to save. It resumes by reading the pass again."""

    reads_ahead = False

    def __init__(
        self,
        source: Iterable[Any],
        peers: Peers,
        resume: Resume,
        spec: Any = None,
        code: PythonState | None = None,
    ) -> None:
        # An iterator has only one pass, which a restart reads from where the script has made it.
        code = code or (PythonState(closed=[source]) if isinstance(source, Iterator) else PythonState(source))
        super().__init__(peers, spec, code)
        self._source, self.restarts_epoch = source, resume == "restart"
        self._is_exact, self._must_repeat = resume == "exact", resume == "skip"
        self._first_draws: dict[str, Any] = {}
        """The generators as the pass found them, since the data may shuffle with them."""
        self._first_changes = b""
        self._digest_of_last: int | None = None

    def state_dict(self) -> dict[str, Any]:
        if not (self.to_skip or self._is_exact):
            self._digest_of_last = None if self._last is None else digest_of(as_tensors(self._last))
        return super().state_dict() | {
            "first_draws": self._first_draws,
            "changes": self._first_changes if self._taken or self._batches else self.code.changes(),
            "last_batch": self._digest_of_last,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self._source, Iterator) and self._own_identity.call and (self.passes or self._taken):
            return  # An earlier call of `fit` has brought this feed there, and an iterator cannot go back.
        peeked, draws = self._batches, state.get("first_draws", {})
        self._first_changes = state.get("changes", b"")
        self.code.apply(self._first_changes)
        super().load_state_dict(state)
        self.to_skip = self._taken
        # An older checkpoint has only those of the global generators, as a list.
        self._first_draws = draws if isinstance(draws, dict) else dict(zip(_GLOBALS, draws, strict=False))
        self._digest_of_last = state.get("last_batch") if self._taken == state["taken"] else None
        if isinstance(self._source, Iterator):  # It would not give its first batch again.
            self._batches, self._first_draws = peeked, self._draws()

    def catch_up(self, on_batch: Callable[[], object] = lambda: None) -> Iterator[Any]:
        if not self.to_skip:
            if self._batches is None and not self._taken:
                self._first_changes, self._first_draws = self.code.changes(), self._draws()
                # Not in a save, which may be the last, or one that holds a whole epoch.
                if self._must_repeat:
                    self.code.check_changes()
            return super().catch_up()
        if self._batches is None:  # A pipeline may have been reading ahead during the restore.
            self.code.apply(self._first_changes)
        restored = self._draws()
        self._set_draws(self._first_draws)
        batches = super().catch_up(on_batch)
        if self._peers.is_chief and self._digest_of_last not in (None, digest_of(as_tensors(self._last))):
            raise ConfigError(
                "The data gives other batches than before the restart, so this epoch would repeat and miss "
                "examples. Call `keras.utils.set_random_seed` first, and give a seed to each random "
                'generator that the data makes. Or pass resume="restart" to begin the epoch again. '
                "If this is a further call of `fit` with other data, give it `initial_epoch`."
            )
        if self.reads_ahead:  # A checkpoint has the draws for later batches too, so the data's own are right.
            now, first = self._draws(), self._first_draws
            restored = {
                name: restored[name]
                for name in _GLOBALS
                if name in now and now[name] == first.get(name, now[name])
            }
        self._set_draws(restored)
        return batches

    def skip_to(self, passes: int, steps: int | None) -> None:
        if isinstance(self._source, Iterator):  # Each pass has gone on where the one before ended.
            self.to_skip += max(passes - self.passes, 0) * (steps or 0)
        super().skip_to(passes, steps)

    def _open(self) -> Iterator[Any]:
        return iter(self._source)

    def _draws(self) -> dict[str, Any]:
        shared = zip(_GLOBALS, python_generators(), strict=False)
        return {name: each.dump()[0] for name, each in shared} | self.code.draws()

    def _set_draws(self, draws: dict[str, Any]) -> None:
        self.code.set_draws(draws)
        for name, generator in zip(_GLOBALS, python_generators(), strict=False):
            if name in draws:
                generator.load(draws[name], bool).apply()


class DatasetFeed(IterableFeed):
    """A `tf.data.Dataset`. Each pass reads a copy with seeds of its own, so it needs no earlier pass."""

    reads_ahead = True
    _iterators = 0, 1
    """How many Keras's `fit` makes before the first pass, and in each. Every one advances a shuffle."""

    def __init__(self, dataset: Any, peers: Peers, resume: Resume, seed: int | None, rank: int = 0) -> None:
        seeded = pipelines.with_repeatable_order(dataset, seed, rank=rank)
        if resume == "skip" and pipelines.has_unseeded_order(seeded):
            raise ConfigError(
                "This tf.data pipeline has a shuffle that `fit` cannot seed. "
                "A restart would skip other batches than were trained on. Give that shuffle a `seed`."
            )
        if (
            resume == "skip"
            and seeded is dataset
            and (problem := pipelines.problem_with_reading_again(dataset))
        ):
            raise ConfigError(
                "A restart would not get the same batches from this tf.data pipeline. `fit` cannot rebuild "
                f"one of its steps, and it {problem}."
            )
        super().__init__(seeded, peers, resume, dataset.element_spec, pipelines.code_of(dataset))
        size = int(dataset.cardinality())
        self.length = math.inf if size == tf.data.INFINITE_CARDINALITY else size if size >= 0 else None
        self._original: Iterable[Any] = dataset
        self._can_copy = self._is_copy = seeded is not dataset
        """Where there is no copy, iterators are counted, since each advances a shuffle."""
        self._iterators_made = 0
        self._shuffles, self._late = (
            shuffle_counts.shuffles_in(dataset),
            shuffle_counts.late_shuffles_in(dataset),
        )
        self._uses_before = shuffle_counts.iterators_over(dataset)
        self._is_as_keras = self._opens_ahead = self._is_a_pass_an_epoch = self._is_for_validation = False
        self._other_reader: DatasetFeed | None = None
        """The feed whose iterators advance the same shuffles, as after a split by `take` and `skip`."""
        self._others_at_opening: dict[int, list[int]] = {}
        """How often that feed had advanced each before a pass's iterator, if a pass may outlast an epoch."""
        self._others_at_reading: dict[int, list[int]] = {}
        self._counts: list[Any] = []
        """Variables with the draws that the last iterator has made before a `repeat`."""
        self._has_opened = False
        self._unread = self._iterator(1) if self._is_exact and not self._is_copy else None
        if self._is_exact:
            _position_of(self._unread or iter(self._separate_copy()))
        self._after_first: dict[str, Any] | None = None
        """The generators after the first batch, if that was read for its shapes."""
        # Other data shows its shapes in its first pass, since a generator may not give a batch twice.
        if not self._is_typed and (self._is_exact or pipelines.records_under(dataset)):
            with keeping([*python_generators(), *self.code.generators.values()]):
                self._look_at_first(iter(self._separate_copy()))

    def follow_keras(self, model: Any, steps_per_epoch: int | None) -> None:
        self.full_rows = pipelines.batch_size_of(self._original)
        is_seeded = global_seed() is not None and not pipelines.has_unseeded_order(self._original)
        if self._shuffles:
            self._is_as_keras = bool(self._peers.gather([is_seeded]).all())
            self._uses_before = self._peers.gather(self._uses_before).max(0).tolist()
        self._opens_ahead, self._is_a_pass_an_epoch = is_keras3(model), steps_per_epoch is None
        if is_keras3(model):
            self._iterators = 0, 2 if steps_per_epoch is None and self.length else 1
        else:
            self._iterators = int(steps_per_epoch in (None, self.length)), 1

    def follow_keras_in_validation(self, model: Any, steps: int | None, training: Feed) -> None:
        self.follow_keras(model, None)
        self._is_for_validation = True
        if is_keras3(model):
            self._iterators = 0, 2 if self.length and (steps or self.length) >= self.length else 1
        else:
            self._iterators = (1, 2) if steps in (None, self.length) else (0, 1)
        if (
            isinstance(training, DatasetFeed)
            and (training._is_a_pass_an_epoch or training.length != math.inf)
            and not set(self._shuffles).isdisjoint(training._shuffles)
        ):
            self._other_reader, training._other_reader = training, self

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"is_copy": self._is_copy}
        state["uses_before"] = self._uses_before if self._is_as_keras else None
        state["uses_by_other"] = [
            {at: uses for at, uses in each.items() if at >= self.passes}
            for each in (self._others_at_opening, self._others_at_reading)
        ]
        return state | (self._position() if self._is_exact and self._batches else {})

    def _position(self) -> dict[str, Any]:
        """Return the iterator's state, and counts that fit it. It reads ahead until its buffers are full."""
        while True:
            counts, files = [each.numpy().tolist() for each in self._counts], _position_of(self._batches)
            if counts == [each.numpy().tolist() for each in self._counts]:
                return {"iterator": files, "counts": counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        peeked, before = None if self.passes or self._taken else self._batches, self._first_draws
        super().load_state_dict(state)
        after = self._after_first
        if peeked and self._taken and not self.passes:  # Python code may not give those batches again.
            if before == after:
                self._batches = peeked
            elif after and before == self._first_draws and pipelines.reads_a_generator(self._original):
                self._batches = self._going_on(peeked, self._draws())
        self._is_copy = self._can_copy and (state.get("is_copy", False) or not self._taken)
        self._is_as_keras = len(uses := state.get("uses_before") or ()) == len(self._shuffles) > 0
        if self._is_as_keras:
            self._uses_before = list(uses)
            self._others_at_opening, self._others_at_reading = map(dict, state["uses_by_other"])
        if self._is_exact and "iterator" in state:
            self._batches, self.to_skip = self._open(), 0
            for variable, counts in zip(self._counts, state.get("counts", ()), strict=False):
                variable.assign(counts)
            read_opaque(self._batches, state["iterator"])  # It also puts back the counts of the shuffles.
            self._iterators_made = 0 if self._is_copy else self._number

    def mark_epoch(self) -> None:
        super().mark_epoch()
        if self._has_opened_next():  # Keras 3 does that before it validates.
            self._uses_by_other(self._others_at_opening, self.passes + bool(self._taken))

    def finish(self) -> None:
        if self._is_copy and self.passes and not self._has_opened:  # A later stage must find them as filled.
            self._open_as_keras()
            with keeping([*python_generators(), *self.code.generators.values()]):
                for cache in pipelines.shuffled_caches(self._source):
                    collections.deque(cache, maxlen=0)
        if self._is_as_keras or not self._is_copy:
            read = self.passes + bool(self._taken) if self._is_copy else 0
            shuffle_counts.advance(self._original, self._iterators_so_far() - self._iterators_made, read)

    def _identify(self, call: int) -> DataIdentity:
        return DataIdentity(call, fingerprint_of_arrays(pipelines.arrays_under(self._original)))

    def _separate_copy(self) -> Any:
        """Return one with no variables, whose iterators advance no shuffle, not even one before a cache."""
        return pipelines.with_repeatable_order(self._original, 0, shares_caches=False)

    def _iterators_so_far(self) -> int:
        if self._is_for_validation and self._is_as_keras:
            return self._iterators[1] * self.passes
        return self._number - (not self._taken) + self._has_opened_next()

    def _has_opened_next(self) -> bool:
        has_run_out = bool(self.length and self.passes) and not (self._taken or self._is_a_pass_an_epoch)
        return self._opens_ahead and (self._taken == self.length or has_run_out)

    def _uses_so_far(self, shuffle: Any) -> int:
        """Return how often Keras's `fit` would have advanced that shuffle through this data."""
        if shuffle in self._late:
            return self.passes + bool(self._taken)
        return self._iterators_so_far() if shuffle in self._shuffles else 0

    def _uses_by_other(self, noted: dict[int, list[int]], passes: int) -> list[int]:
        """Return the other reader's uses of each shuffle, as they were when first asked for that pass."""
        other = self._other_reader
        uses = [other._uses_so_far(each) if other else 0 for each in self._shuffles]
        return uses if self._is_a_pass_an_epoch else noted.setdefault(passes, uses)

    def _earlier_uses(self, number: int) -> list[int]:
        """Return how often each shuffle is advanced before Keras's iterator of that number does so."""
        opening = self._uses_by_other(self._others_at_opening, self.passes)
        reading = self._uses_by_other(self._others_at_reading, self.passes)
        return [
            self._uses_before[at]
            + (reading[at] + self.passes if each in self._late else opening[at] + number - 1)
            for at, each in enumerate(self._shuffles)
        ]

    @property
    def _number(self) -> int:
        """Which of this call's iterators reads the pass, from 1."""
        if self._is_as_keras or self._is_copy:
            return self._iterators[0] + self._iterators[1] * self.passes + 1
        return self.passes + 2

    def rewind(self) -> None:
        super().rewind()
        self._is_copy = self._can_copy

    def _look_at_first(self, batches: Iterator[Any]) -> Any:
        first = super()._look_at_first(batches)
        self._after_first = self._draws()
        return first

    def _going_on(self, batches: Iterator[Any], draws: dict[str, Any]) -> Iterator[Any]:
        self._set_draws(draws)
        yield from batches

    def _open(self) -> Iterator[Any]:
        unread, self._unread = self._unread, None
        return unread if unread and self._number == 1 and not self._is_copy else self._iterator(self._number)

    def _open_as_keras(self) -> None:
        """Make the iterators that come before the first pass, since a cache keeps that pass's order."""
        if self._is_as_keras and not self._has_opened and pipelines.shuffled_caches(self._source):
            for _ in range(self._iterators[0]):
                iter(self._source)
        self._has_opened = True

    def _iterator(self, number: int) -> Iterator[Any]:
        if self._is_copy:
            uses = self._earlier_uses(number) if self._is_as_keras else []
            earlier = max(uses, default=self._iterators[0] + self._iterators[1] * self.order_number)
            self._open_as_keras()
            self._counts = []
            copy = pipelines.with_repeatable_order(
                self._source, 0, earlier + 1, uses=uses, counts=self._counts
            )
            if self._counts:  # TensorFlow would refuse to save a function that uses a variable.
                options = tf.data.Options()
                options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
                copy = copy.with_options(options)
            batches: Iterator[Any] = iter(copy)
            return batches
        for _ in range(self._iterators_made, number - 1):
            iter(self._original)
        self._iterators_made = max(self._iterators_made + 1, number)
        return iter(self._original)


def _position_of(iterator: Any) -> dict[str, bytes]:
    try:
        return write_opaque(iterator)
    except StateError:
        raise ConfigError(
            "TensorFlow cannot save the position of this tf.data pipeline, as with `from_generator` "
            f"or `py_function`. {RESUME_CHOICE}"
        ) from None
