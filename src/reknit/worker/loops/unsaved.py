"""Refuses a loop that reads a variable which no checkpoint can hold, unless it belongs to the process."""

import io
import itertools
import logging
import sys
from collections.abc import Callable, Iterable
from types import GeneratorType
from typing import Any, NoReturn

import numpy as np

from reknit.errors import ConfigError, StateError
from reknit.state.heap import refers_to
from reknit.state.inputs import input_of
from reknit.worker.loops.batch_iterator import BatchIterator
from reknit.worker.loops.item_assignments import called_ahead
from reknit.worker.loops.leaves import Leaf
from reknit.worker.loops.liveness import live_at
from reknit.worker.loops.objects import is_iterator_of_a_loader
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.process_objects import is_of_a_process
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_functions import names_in
from reknit.worker.loops.script_loops import lines_of

_UNDERSCORE = "If training does not depend on it, begin its name with an underscore."
_SEQUENCES: list[Any] = [[], (), np.empty(0)]
_WITH_A_PLACE = itertools.cycle, itertools.count, io.TextIOWrapper, *(type(iter(each)) for each in _SEQUENCES)

log = logging.getLogger("reknit")


def is_made_again(leaf: Leaf) -> bool:
    """Return whether a resumed script has this value by itself, as it has a logger or the loop."""
    is_the_loop = leaf.kind == "iterator" and (
        _is_the_loop(leaf.value) or refers_to(leaf.value, _is_the_loop, 3)
    )
    return not leaf.can_be_saved and (is_the_loop or is_of_a_process(leaf.value))


def check_iterator(leaf: Leaf, *, is_from_before: bool) -> None:
    """Raise if a loop on `run.batches` draws from this iterator."""
    is_drawn_from = is_from_before or "next" in leaf.scope.frame.f_code.co_names
    if leaf.steps:
        is_drawn_from = is_from_before and _is_given_to_next(leaf) and has_a_place(leaf.value)
    if is_drawn_from and not is_made_again(leaf):
        raise ConfigError(
            f"`{leaf.label}` is an iterator beside `run.batches`, and would start anew after a restart. Use "
            f"a list and an index, or put a `reknit.torch.Batches` in the state. {_UNDERSCORE}"
        )


def check_place_is_kept(leaf: Leaf, of_state: Iterable[object], *, may_skip: bool) -> None:
    """Raise if a loop on steps draws from this iterator, and it surely has a place that a restart loses."""
    saved = set(map(id, of_state))

    def holds(is_wanted: Callable[[Any], object]) -> bool:
        return bool(is_wanted(leaf.value)) or refers_to(leaf.value, lambda each: bool(is_wanted(each)), 4)

    # The step does not say how far each worker has read, so no script can skip to there.
    if type(leaf.value).__name__ == "PerWorkerDistributedIterator":
        raise ConfigError(
            f"The workers read `{leaf.label}`, which would start anew after a restart. Put it in the state. "
            "If that does no harm, as with a shuffle that has no seed, begin its name with an underscore."
        )
    if may_skip:
        return
    reads_a_loader = holds(lambda each: is_iterator_of_a_loader(each) or input_of(each) or id(each) in saved)
    if not reads_a_loader and holds(_has_a_place) and (not leaf.steps or _is_given_to_next(leaf)):
        raise ConfigError(
            f"The loop reads `{leaf.label}`, an iterator that would start anew after a restart. Loop over "
            f"`run.batches` of it, or skip to `run.step` with `itertools.islice`. {_UNDERSCORE}"
        )


def has_a_place(value: Any) -> bool:
    """Return whether it is an iterator that would give other items if it started anew."""
    if not hasattr(type(value), "__next__") or type(value) is Placeholder:
        return False
    is_placed = type(value) is not GeneratorType or _has_a_place(value)
    return is_placed or refers_to(value, lambda each: _has_a_place(each) or is_iterator_of_a_loader(each), 4)


def _is_given_to_next(leaf: Leaf) -> bool:
    frame = leaf.scope.frame
    for code in [frame.f_code, *called_ahead(frame)]:
        for line in lines_of(code, 0, sys.maxsize) if "next" in code.co_names else ():
            if {"next", leaf.steps[-1][1]} <= set(names_in(line)):
                return True
    return False


def _has_a_place(value: Any) -> bool:
    if type(value) is GeneratorType and (frame := value.gi_frame) and not value.gi_running:
        live = live_at(frame.f_code, frame.f_lasti)
        return any(type(Scope.of(frame).get(name)) is int for name in live.names & live.assigned)
    return type(value) in _WITH_A_PLACE


def refuse_stale(name: str, kind: str) -> NoReturn:
    """Raise for a variable that the loop would read with an older value than the one that it had given it."""
    raise StateError(
        f"The loop had given `{name}` a {kind} that could not be saved, and reads it "
        f"again. Make it at the top of each epoch, or before the loop and in the state. {_UNDERSCORE}"
    )


def warn_of_lost(names: list[str]) -> None:
    log.warning(
        "The loop had changed %s, which could not be saved, and so starts anew. If training depends "
        "on it, make it before the loop and put it in the state.",
        ", ".join(f"`{name}`" for name in names),
    )


def _is_the_loop(value: object) -> bool:
    is_running = type(value) is GeneratorType and value.gi_running
    return is_running or type(value) is BatchIterator
