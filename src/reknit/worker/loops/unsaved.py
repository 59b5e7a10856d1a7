"""Refuses a loop that reads a variable which no checkpoint can hold, unless it belongs to the process."""

import logging
from collections.abc import Mapping
from types import GeneratorType
from typing import Any

from reknit.errors import ConfigError, StateError
from reknit.state.heap import refers_to
from reknit.worker.loops.batch_iterator import BatchIterator
from reknit.worker.loops.leaves import Leaf
from reknit.worker.loops.process_objects import is_of_a_process

_UNDERSCORE = "If training does not depend on it, begin its name with an underscore."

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


def check_lost(lost: Mapping[str, dict[str, Any]]) -> None:
    """Raise for a variable that the loop would read with an older value than the one that it had given it.

    Of an attribute, liveness cannot say if it is read. To read a variable that has no value fails by itself.
    """
    names = [name for name in lost if not any(name.startswith(f"{each}.") for each in lost)]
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
