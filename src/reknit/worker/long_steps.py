"""Predicts the steps that will be long, such as those in which a script also validates."""

from collections import defaultdict

_USUAL_INTERVALS = [each * 10**power for power in range(6) for each in (10, 20, 25, 30, 40, 50)]
_SHARE_FOR_A_GUESS = 0.005
"""Of the time of an interval that no long step has shown yet."""
_NOTICE = 8
"""Other ranks may be some steps ahead, and must hear of a copy before they pass its boundary."""


class LongStepForecast:
    """Takes each round interval for possible until one of its steps is short, and adds those that it sees.

    Steps are counted from 1, so the copy for a step is taken after the step before it.
    """

    def __init__(self, step: int) -> None:
        self._last_long = step
        self._guesses: defaultdict[int, set[int]] = defaultdict(set)
        """The intervals by the next step that each would make long."""
        for interval in _USUAL_INTERVALS:
            multiple = ((step + _NOTICE + 1) // interval + 1) * interval
            for long_step in multiple, multiple + 1:  # A script counts its steps from 1 or from 0.
                self._guesses[long_step].add(interval)

    def end_step(self, step: int, *, is_long: bool, copy_in_steps: float) -> list[int]:
        """Return further steps to copy after. A copy takes as long as `copy_in_steps` ordinary steps."""
        copies, guesses = [], self._guesses.pop(step, set())
        if is_long:
            interval, self._last_long = step - self._last_long, step
            copies += [step + interval - 1, step + 2 * interval - 1]
            for each in guesses:
                self._guesses[step + each].add(each)
        intervals = self._guesses.get(step + _NOTICE)
        if intervals and 2 * copy_in_steps <= _SHARE_FOR_A_GUESS * max(intervals):
            copies.append(step + _NOTICE - 1)
        return copies
