"""Predicts the steps that will be long, such as those in which a script also validates."""

from collections import defaultdict

_USUAL_INTERVALS = [each * 10**power for power in range(6) for each in (10, 20, 25, 30, 40, 50)]
_SHARE_OF_INTERVAL = 0.005
"""Of its time, for the copies. Only a step that has outlasted the grace period gets one at any cost."""
_NOTICE = 8
"""Other ranks may be some steps ahead, and must hear of a copy before they pass its boundary."""


class LongStepForecast:
    """Takes each round interval for possible until one of its steps is short, and adds those that it sees.

    Steps are counted from 1, so the copy for a step is taken after the step before it.
    """

    def __init__(self, step: int) -> None:
        self._last_long = self._announced = step
        self._guesses: defaultdict[int, set[int]] = defaultdict(set)
        """The intervals by the next step that each would make long."""
        for interval in _USUAL_INTERVALS:
            for offset in 0, 1:  # A script counts its steps from 1 or from 0.
                # The second step is the first that is timed, so the third is the first to foresee.
                self._guesses[((step + 2 - offset) // interval + 1) * interval + offset].add(interval)

    def end_step(self, step: int, *, is_long: bool, outlasts_grace: bool, copy_in_steps: float) -> list[int]:
        """Return further steps to copy after. A copy takes as long as `copy_in_steps` average steps."""
        copies, guesses = [], self._guesses.pop(step, set())
        if is_long:
            interval, self._last_long = step - self._last_long, step
            if outlasts_grace or copy_in_steps <= _SHARE_OF_INTERVAL * interval:
                copies += [step + interval - 1, step + 2 * interval - 1]
            for each in guesses if interval > 1 else ():  # If all steps are long, none confirms a guess.
                self._guesses[step + each].add(each)
        for ahead in range(max(self._announced, step) + 1, step + _NOTICE + 1):
            intervals = self._guesses.get(ahead)
            if intervals and 2 * copy_in_steps <= _SHARE_OF_INTERVAL * max(intervals):
                copies.append(ahead - 1)
        self._announced = step + _NOTICE
        return copies
