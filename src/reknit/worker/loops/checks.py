"""Refuses the ways of reading data with which a restart would repeat or skip records."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from reknit.errors import StateError
from reknit.state.heap import instances_of
from reknit.state.inputs import ResumableInput, input_of, live_inputs
from reknit.worker.loops.passes import has_shuffle_buffer, stream_of

WATCHED_STEPS = 3
_USE_BATCHES = "Take it out of the state, and loop over `run.batches(loader)`."


def check_loaders(objects: dict[str, Any]) -> None:
    """Raise if a loader or a stream in the state would not go on from where it was saved."""
    for name, each in objects.items():
        if hasattr(each, "base_dataloader") and not input_of(each):
            raise StateError(
                f"{name!r} is a loader of Accelerate's, whose state lacks its epoch. {_USE_BATCHES}"
            )
        if (stream := stream_of(each)) is not None and has_shuffle_buffer(stream):
            raise StateError(f"{name!r} would lose the examples in its shuffle buffer. {_USE_BATCHES}")
        if stream is each:
            loaders = instances_of("torch.utils.data", "DataLoader")
            if any(one.dataset is each and one.num_workers for one in loaders):
                raise StateError(
                    f"{name!r} is read in worker processes, so its own position never moves. {_USE_BATCHES}"
                )
        if has_an_iterator(each):
            raise StateError(
                f"{name!r} has an iterator already, which a restore cannot move. Call `iter` inside the run."
            )


def has_an_iterator(value: Any) -> bool:
    """Return whether it is a `StatefulDataLoader` whose iterator the script holds."""
    is_open = hasattr(value, "next_iter_state") and value._iterator is not None
    return is_open and sys.getrefcount(value._iterator) > 2  # One is the loader's, and one the argument's.


class StrayInputs:
    """Watches the first steps for a `Records` or a `Batches` that feeds them and is not saved."""

    def __init__(self) -> None:
        self._positions: dict[int, object] = {}
        self._moves: Counter[int] = Counter()

    def look(self, saved: Sequence[ResumableInput]) -> None:
        for buffer in filter(None, (each.buffered_by() for each in saved)):
            raise StateError(
                f"The {buffer} step of this tf.data pipeline holds back records, which a restart would skip. "
                "Leave it out: Records shuffles, batches and reads ahead itself, and `to_tf_dataset(parse)` "
                "parses in the background. Or train with reknit.tensorflow.fit, which takes any pipeline."
            )
        known = {id(each.identity()) for each in saved}
        for key, each in {
            id(one.identity()): one for one in filter(None, map(input_of, list(live_inputs)))
        }.items():
            before, self._positions[key] = self._positions.get(key), each.position()
            if key in known or before in (None, each.position()) or each.is_at_end():
                continue
            self._moves[key] += 1
            if self._moves[key] == WATCHED_STEPS - 1:
                raise StateError(
                    f"The loop reads a {type(each.owner).__name__} that is not in the state, so a restart "
                    "would begin it anew. Put it in the state, or loop over `run.batches` of it."
                )
