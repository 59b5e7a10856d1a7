"""Refuses a loop that reads a variable which no checkpoint can hold, unless it belongs to the process."""

import io
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from types import GeneratorType
from typing import Any

import numpy as np

from reknit.errors import ConfigError, StateError
from reknit.state.heap import refers_to
from reknit.state.inputs import input_of
from reknit.worker.loops.batch_iterator import BatchIterator
from reknit.worker.loops.leaves import Leaf
from reknit.worker.loops.liveness import live_at
from reknit.worker.loops.members import is_iterator_of_a_loader
from reknit.worker.loops.process_objects import is_of_a_process
from reknit.worker.loops.scopes import Scope

_UNDERSCORE = "If training does not depend on it, begin its name with an underscore."
_SEQUENCES: list[Any] = [[], (), np.empty(0)]
_WITH_A_PLACE = itertools.cycle, io.TextIOWrapper, *(type(iter(each)) for each in _SEQUENCES)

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
    if is_drawn_from and not (leaf.steps or is_made_again(leaf)):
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
    if not (leaf.steps or reads_a_loader) and holds(_has_a_place):
        raise ConfigError(
            f"The loop reads `{leaf.label}`, an iterator that would start anew after a restart. Loop over "
            f"`run.batches` of it, or skip to `run.step` with `itertools.islice`. {_UNDERSCORE}"
        )


def _has_a_place(value: Any) -> bool:
    if type(value) is GeneratorType and (frame := value.gi_frame) and not value.gi_running:
        live = live_at(frame.f_code, frame.f_lasti)
        return any(type(Scope.of(frame).get(name)) is int for name in live.names & live.assigned)
    return type(value) in _WITH_A_PLACE


def check_lost(lost: Mapping[str, dict[str, Any]]) -> None:
    """Raise for a variable that the loop would read with an older value than the one that it had given it.

    Of an attribute, liveness cannot say if it is read. To read a variable that has no value fails by itself.
    """
    names = [name for name in lost if not any(name.startswith((f"{each}.", f"{each}[")) for each in lost)]
    for name in names:
        if name.isidentifier() and lost[name]["is_stale"] and not lost[name]["is_vital"]:
            raise StateError(
                f"The loop had given `{name}` a {lost[name]['type']} that could not be saved, and reads it "
                f"again. Make it at the top of each epoch, or before the loop and in the state. {_UNDERSCORE}"
            )
    if names:
        log.warning(
            "The loop had changed %s, which could not be saved, and so starts anew. If training depends "
            "on it, make it before the loop and put it in the state.",
            ", ".join(f"`{name}`" for name in names),
        )


def _is_the_loop(value: object) -> bool:
    is_running = type(value) is GeneratorType and value.gi_running
    return is_running or type(value) is BatchIterator
