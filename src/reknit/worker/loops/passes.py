"""One pass over a loader, which can say where it is, and begin from such a place."""

import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from reknit.errors import StateError
from reknit.state.inputs import ResumableInput, Share
from reknit.worker.loops.loader_copies import base_of
from reknit.worker.loops.persistent_workers import mark_as_saved, replace_workers, workers_of
from reknit.worker.loops.randomness import (
    States,
    global_states,
    own_states,
    set_global_states,
    set_own_states,
    set_states_for,
    states_for,
)

Place = dict[str, Any]

log = logging.getLogger("reknit")


class Pass:
    """Serves any iterable. It resumes by reading again, from the same generators, what it had read."""

    def __init__(self, loader: Any, heartbeat: Callable[[], object]) -> None:
        self.loader = loader
        self._iterable: Iterable[Any] = loader
        self.taken = 0
        """How many batches the loop has had."""
        self.is_open = False
        """Whether a run that resumes from here will read on in this pass."""
        self._with_workers = loader
        """The loader whose workers make the batches."""
        self._heartbeat = heartbeat
        self._start: Place = {}
        self._batches: Iterator[Any] = iter(())
        self._peeked: tuple[Any, States] | None = None
        self._place_before_peek: Place | None = None

    def place(self) -> Place:
        return self._start | {"taken": self.taken}

    def carried(self) -> Place:
        """Return what the next pass over this loader depends on."""
        start = self._start.get("own", {})
        own = {path: each for path, each in own_states(self.loader).items() if each != start.get(path)}
        # Asking busy workers would wait for the batches that they load in advance.
        return {"own": own, "workers": None if self.is_open else self._workers()}

    def carry_on(self, carried: Place, as_made: States | None) -> None:
        """Take over from an earlier pass, except where the script has changed the loader since `as_made`."""
        drop_early_iterator(self.loader)
        now = own_states(self.loader)
        kept = {
            path: each
            for path, each in carried["own"].items()
            if not as_made or as_made.get(path) == now.get(path)
        }
        set_own_states(self.loader, kept)
        if carried["workers"]:
            replace_workers(self._with_workers, carried["workers"])

    def share(self) -> Share | None:
        """Return this rank's share of the current batch, if the ranks' shares may differ."""
        return None

    def place_to_save(self) -> Place:
        return self._place_before_peek or self.place()

    def through(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches of `begin` or `resume`, and any that `is_at_end` has read early."""
        self._batches, self.is_open = batches, True
        try:
            for batch in batches:
                yield batch
                while self._peeked:
                    (batch, states), self._peeked, self._place_before_peek = self._peeked, None, None
                    set_global_states(states)
                    yield batch
        finally:
            # After a `break`, this lets the loader's workers go.
            self._batches, self.is_open = iter(()), False

    def is_at_end(self) -> bool:
        """Read the next batch to find out, and meanwhile leave the generators and the place as they were."""
        before, place = global_states(), self.place()
        if not (following := list(itertools.islice(self._batches, 1))):
            return True
        self._peeked, self._place_before_peek = (following[0], global_states()), place
        set_global_states(before)
        return False

    def begin(self) -> Iterator[Any]:
        mark_as_saved(self.loader)
        self._start = {**states_for(self.loader), "workers": self._workers()}
        if (early := early_iterator(self.loader)) is not None:
            self._start["early_seed"] = early._base_seed
        return self._noting_first(iter(self._iterable))

    def begin_after(self, count: int) -> Iterator[Any]:
        """Begin a pass whose first batches were trained on without reknit."""
        self.skip(batches := self.begin(), count)
        return batches

    def skip(self, batches: Iterator[Any], count: int) -> None:
        """Read so many of this pass's batches, and count them as taken."""
        for _ in itertools.islice(batches, count):
            self.taken += 1
            self._heartbeat()

    def go_on(self, place: Place, ranks_then: int, ranks_now: int) -> Iterator[Any]:
        """Return this rank's share of the rest of a restored pass."""
        return self.resume(place) if ranks_then == ranks_now else self.resize(place, ranks_then)

    def resume(self, place: Place) -> Iterator[Any]:
        """Return the rest of a pass, and leave the global generators as they are."""
        now, taken = global_states(), place["taken"]
        self._rewind(place)
        self._take_up_early_iterator(place)
        if "early_seed" not in place:
            replace_workers(self._with_workers, place["workers"])
        batches = self.begin()
        set_global_states(place.get("before_first") or global_states())
        self.skip(batches, min(1, taken))
        begun = global_states()
        self.skip(batches, taken - self.taken)
        if self.taken < taken:
            raise self._too_short(taken)
        end = global_states()
        if shared := [name for name in now if begun[name] != end[name] != now[name]]:
            log.warning(
                "The loader and the training step both draw from the global %s generator. If the loader "
                "shuffles with it, its order has changed. Give it a generator of its own, or workers.",
                shared[0],
            )
        set_global_states(now)
        return batches

    def resize(self, place: Place, ranks: int) -> Iterator[Any]:
        """Return this rank's share of the rest of a pass that another number of ranks began."""
        raise StateError(
            f"The checkpoint is in the middle of a pass that {ranks} ranks began over this loader, whose "
            f"rest cannot be divided anew. Finish the epoch on {ranks}. `Batches` can change size mid-epoch."
        )

    def _noting_first(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches. A stream shuffles at its first, and a trainer's hook may draw before that."""
        if (states := global_states()) != self._start["global"]:
            self._start["before_first"] = states
        # A `for` would call `__iter__` a second time, and a loader that returns itself may shuffle there.
        yield from map(next, itertools.repeat(batches))

    def _workers(self) -> Place | None:
        return workers_of(self._with_workers)

    def _rewind(self, place: Place) -> None:
        set_states_for(self.loader, place)

    def _take_up_early_iterator(self, place: Place) -> None:
        """Have the loader go on with the iterator that it has made before the run, if this pass did."""
        base = base_of(self.loader)
        if "early_seed" not in place:
            drop_early_iterator(self.loader)
        elif getattr(base, "_iterator", None) is not None:
            base._initial_iter_for_state_dict = True

    def _too_short(self, taken: int) -> StateError:
        return StateError(
            f"The checkpoint is {taken:,} batches into a pass, and the loader now gives fewer. "
            "Put the data back, or start a new run with `init_from`."
        )


class StoppedPass(Pass):
    """Keeps the place of a restored pass that gets no further batch, for a run that goes on later."""

    def __init__(self, place: Place) -> None:
        super().__init__((), lambda: None)
        self._start, self.taken = place, place["taken"]


class InputPass(Pass):
    """Serves a `Records` or a `Batches`, which has a position of its own at any world size."""

    def __init__(self, source: ResumableInput, heartbeat: Callable[[], object]) -> None:
        super().__init__(source.owner, heartbeat)
        self._source = source
        source.watch(heartbeat)

    def place(self) -> Place:
        return {"taken": self.taken, "position": self.loader.state_dict()}

    def carried(self) -> Place:
        return {"position": self.loader.state_dict()}

    def carry_on(self, carried: Place, as_made: States | None) -> None:
        if carried["position"] != self.loader.state_dict():
            self.loader.load_state_dict(carried["position"])

    def is_at_end(self) -> bool:
        return self._source.is_at_end()

    def resume(self, place: Place) -> Iterator[Any]:
        self.carry_on(place, None)
        self.taken = place["taken"]
        return iter(self._iterable)

    def resize(self, place: Place, ranks: int) -> Iterator[Any]:
        return self.resume(place)


class StreamPass(Pass):
    """Serves a streaming `datasets` set that this process reads itself, and that has no shuffle buffer."""

    def place(self) -> Place:
        return super().place() | {"stream": stream_of(self.loader).state_dict()}

    def begin(self) -> Iterator[Any]:
        stream_of(self.loader).load_state_dict(None)  # It would start every pass from a restored place.
        return super().begin()

    def resume(self, place: Place) -> Iterator[Any]:
        now, self.taken = global_states(), place["taken"]
        self._start = {key: place[key] for key in ("global", "own")}
        stream_of(self.loader).load_state_dict(place["stream"])
        batches = iter(self._iterable)
        set_global_states(now)
        return batches


def after_first(batches: Iterator[Any], then: Callable[[], object] = lambda: None) -> Iterator[Any]:
    """Read the first batch now, with whatever that draws, and call `then`."""
    first = list(itertools.islice(batches, 1))
    then()
    return itertools.chain(first, batches)


def early_iterator(loader: Any) -> Any:
    """Return the iterator that a `StatefulDataLoader` has made for its `state_dict`, if it will use that.

    Accelerate asks for that state when it prepares a loader, so the first pass has drawn its seeds by then.
    """
    loader = base_of(loader)
    return loader._iterator if getattr(loader, "_initial_iter_for_state_dict", False) else None


def drop_early_iterator(loader: Any) -> None:
    if early_iterator(loader) is not None:
        base_of(loader)._initial_iter_for_state_dict = False


def stream_of(loader: Any) -> Any:
    """Return the streaming `datasets` set that a loader is or reads, if any."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    return next((each for each in (loader, getattr(loader, "dataset", None)) if isinstance(each, kind)), None)


def has_shuffle_buffer(stream: Any) -> bool:
    """Return whether a streaming set holds examples that its `state_dict` leaves out."""
    stages = [stream._ex_iterable]
    for stage in stages:
        stages += filter(None, [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())])
    return any(hasattr(stage, "buffer_size") for stage in stages)
