"""Feeds `fit` from `Records`, of which each worker reads only its share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from reknit.cluster.discovery import is_evaluator
from reknit.errors import ConfigError, StateError
from reknit.records.ordering.batching import Position
from reknit.records.resumable import cursor_of
from reknit.records.tf_data import RecordsDataset
from reknit.state.inputs import input_of
from reknit.tensorflow.feeds import pipelines
from reknit.tensorflow.feeds.base import Feed, Resume
from reknit.tensorflow.feeds.epoch_hooks import Call
from reknit.tensorflow.feeds.iterated import DatasetFeed
from reknit.tensorflow.feeds.tensors import has_known_ranks, without_rows
from reknit.tensorflow.peers import Peers
from reknit.tensorflow.savepoints import keeping

_ENDED = [2**62, 0]


class RecordsFeed(Feed):
    """A dataset that holds nothing back, so that the position of its records is its own."""

    def __init__(self, dataset: RecordsDataset, peers: Peers, resume: Resume) -> None:
        super().__init__(peers, dataset.element_spec, pipelines.code_of(dataset))
        self._dataset, self._must_repeat = dataset, resume != "restart"
        self.records = dataset.records
        self._cursor = cursor_of(self.records)
        plan = self._cursor.plan
        self.is_shared_out = plan.ranks > 1
        self.batch_size = plan.global_batch_size
        self.may_be_uneven = bool(plan.epochs) or plan.last_batch == "short" or dataset.drops
        self.length = None if plan.epochs else math.inf
        self.steps_per_epoch = _batches_in_an_epoch(dataset)
        self._ahead: tuple[Any, list[int], dict[str, Any]] | None = None
        """A batch that is not yet due, where it ends, and the state of the records before it was read."""
        self._reached: list[int] = []
        """Where the last step ended, while this rank has read further."""
        self._stop: int | None = None
        """The epoch of the records at which this pass ends. An earlier `fit` may have read some."""
        if not self._is_typed:
            with _unread([dataset]), keeping(list(self.code.generators.values())):
                self._look_at_first(iter(dataset))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"stop": self._stop, "changes": self.code.changes()}
        if self._ahead:
            return state | {"records": self._ahead[2], "reached": self._reached}
        return state | {"records": self.records.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.code.apply(state.get("changes", b""))
        super().load_state_dict(state)
        if "records" in state:
            self.records.load_state_dict(state["records"])
        else:
            _seek_to_pass(self._dataset, self.passes)
            self.to_skip = self._taken
        self._ahead, self._stop = None, state.get("stop", (self.passes + 1) * (self._cursor.plan.epochs or 0))
        while self._position() < state.get("reached", []) and self._cursor.take():
            pass

    def validation_state(self, training: Feed) -> dict[str, Any]:
        return super().validation_state(training) | {"records": self.records.state_dict()}

    def load_validation_state(self, state: dict[str, Any], calls: list[Call] | None) -> None:
        super().load_validation_state(state, calls)
        if "records" in state:
            _resume_validation(self.records, state["records"])

    def take(self) -> Any:
        batch = super().take()
        self._stop = self._cursor.stop
        return batch

    def rewind(self) -> None:
        super().rewind()
        self._ahead = None

    def _open(self) -> Iterator[Any]:
        if self._must_repeat:
            self.check_changes()
        # A save after a pass's last batch has the next pass's position.
        is_over = self._taken and self._stop and self._cursor.position.epoch >= self._stop
        return iter(() if is_over else self._dataset)

    def _next(self) -> Any:
        if not self.is_shared_out:
            return super()._next()
        return self._next_in_step() if self._dataset.drops else next(self.catch_up(), None)

    def _next_in_step(self) -> Any:
        """Return this rank's share of the next batch of which any rank has kept one."""
        if self._ahead is None:
            before, batch = self.records.state_dict(), next(self.catch_up(), None)
            self._ahead = batch, _ENDED if batch is None else self._position(), before
        batch, position, _ = self._ahead
        self._reached = min(self._peers.gather(position).tolist())
        if position != self._reached:
            return without_rows(self.spec)
        self._ahead = None
        return batch

    def _position(self) -> list[int]:
        return [self._cursor.position.epoch, self._cursor.position.offset]


class BufferedRecordsFeed(DatasetFeed):
    """Any other pipeline over records. It may hold some back, so it resumes by reading the pass again."""

    def __init__(self, dataset: Any, peers: Peers, resume: Resume, seed: int | None) -> None:
        self._parts = pipelines.records_under(dataset)
        self.records = self._parts[0].records
        plans = [cursor_of(part.records).plan for part in self._parts]
        self.is_shared_out = self.may_be_uneven = any(plan.ranks > 1 for plan in plans)
        if self.is_shared_out:  # The script's own numbers would be the same for each share.
            seed = seed or 0
        with nullcontext() if has_known_ranks(dataset.element_spec) else _unread(self._parts):
            super().__init__(
                dataset, peers, "restart" if resume == "restart" else "skip", seed, plans[0].rank
            )
        if self.is_shared_out and (pipelines.mixes_sources(dataset) or any(p.ranks == 1 for p in plans)):
            raise ConfigError(
                "This dataset mixes `Records`, of which each worker reads a share, with data that every "
                "worker reads whole. Read all of it through Records, or make them with solo=True."
            )
        kinds = {type(step).__name__ for step in pipelines.steps_of(dataset)}
        has_end = any(plan.epochs for plan in plans) or any(part.counts for part in self._parts)
        if not (has_end or kinds & {"_TakeDataset", "_TakeWhileDataset", "_ZipDataset"}):
            self.length = math.inf
        self._starts = self._begin_pass()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"starts": self._starts, "ranks": self._peers.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        is_resized = state.get("ranks", self._peers.size) != self._peers.size
        if is_resized and self._taken and not self.restarts_epoch:
            raise ConfigError(
                f"The checkpoint is from the middle of a pass on {state['ranks']} workers, whose tf.data "
                'buffers held records back. Run with as many again, or pass resume="restart".'
            )
        if "records" in state:  # It was saved by its position alone.
            self._starts, self._taken, self.to_skip = [state["records"]], 0, 0
        elif "starts" in state:
            self._starts = state["starts"]
        else:
            for part in self._parts:
                _seek_to_pass(part, self.passes)
            self._starts = self._begin_pass()
        for part, start in zip(self._parts, self._starts, strict=False):
            part.records.load_state_dict(start)

    def validation_state(self, training: Feed) -> dict[str, Any]:
        return super().validation_state(training) | {"starts": self._starts}

    def load_validation_state(self, state: dict[str, Any], calls: list[Call] | None) -> None:
        super().load_validation_state(state, calls)
        for part, start in zip(self._parts, state.get("starts", ()), strict=False):
            _resume_validation(part.records, start)
        self._starts = [part.records.state_dict() for part in self._parts]

    def rewind(self) -> None:
        super().rewind()
        self._starts = self._begin_pass()

    def _begin_pass(self) -> list[dict[str, Any]]:
        for part in self._parts:
            part.cursor.begin()
        return [part.records.state_dict() for part in self._parts]

    def _next(self) -> Any:
        if not self.is_shared_out:
            return super()._next()
        batch = self._last = next(self.catch_up(), None)
        if not self._peers.gather([batch is not None]).any():
            return None
        return without_rows(self.spec) if batch is None else batch


@contextmanager
def _unread(datasets: list[RecordsDataset]) -> Iterator[None]:
    """Put back the records that the block reads."""
    before = [each.records.state_dict() for each in datasets]
    yield
    for dataset, state in zip(datasets, before, strict=True):
        dataset.records.load_state_dict(state)


def _resume_validation(records: Any, state: dict[str, Any]) -> None:
    if not is_evaluator():
        with suppress(StateError):  # A restart may validate on other records, from their start.
            records.load_state_dict(state)


def _seek_to_pass(dataset: RecordsDataset, number: int) -> None:
    """Go to the start of a pass, for a checkpoint that has only counted passes and batches."""
    cursor = cursor_of(dataset.records)
    if epochs := cursor.plan.epochs:
        cursor.seek(Position(number * epochs), (number + 1) * epochs)


def _batches_in_an_epoch(dataset: RecordsDataset) -> int | None:
    plan, total = cursor_of(dataset.records).plan, dataset.records.records_per_epoch
    rounded = math.ceil if plan.last_batch == "short" else math.floor
    return max(1, rounded(total / plan.global_batch_size)) if total else None


input_of.register(RecordsFeed, lambda feed: input_of(feed.records))
input_of.register(BufferedRecordsFeed, lambda feed: input_of(feed.records))
