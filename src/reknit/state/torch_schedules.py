"""Finds the orders in which a script may have stepped an optimizer's schedulers, and steps them so."""

import heapq
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple


class StepOrder(NamedTuple):
    counts: dict[str, int]
    """How often each scheduler was stepped, in the order of the calls."""
    is_side_by_side: bool
    """Whether each was stepped at even intervals all along, and not one after the other."""

    def repeat(self, schedulers: dict[str, Any]) -> None:
        calls = [_calls(turn, count) for turn, count in enumerate(self.counts.values())]
        in_turn = [schedulers[name] for name in self.counts]
        with warnings.catch_warnings(action="ignore"):  # They expect a step of the optimizer first.
            for _, turn in heapq.merge(*calls) if self.is_side_by_side else itertools.chain(*calls):
                in_turn[turn].step()


def step_orders(counts: dict[str, int]) -> list[StepOrder]:
    ways = (True, False) if len(counts) > 1 else (True,)
    return [StepOrder(dict(order), way) for way in ways for order in itertools.permutations(counts.items())]


def steps_of(scheduler: Any) -> int | None:
    """Return a count that each `step()` raises by one, or None if the script passes it epochs or metrics."""
    if not hasattr(scheduler, "last_epoch") and (chained := getattr(scheduler, "_schedulers", ())):
        return steps_of(chained[0])
    steps = None if hasattr(scheduler, "num_bad_epochs") else getattr(scheduler, "last_epoch", None)
    return steps if isinstance(steps, int) and isinstance(getattr(scheduler, "T_cur", 0), int) else None


def parts_of(scheduler: Any) -> Iterator[Any]:
    """Yield the schedulers that this one steps."""
    for each in getattr(scheduler, "_schedulers", ()):
        yield each
        yield from parts_of(each)


def _calls(turn: int, count: int) -> Iterator[tuple[float, int]]:
    return ((number / count, turn) for number in range(1, count + 1))
