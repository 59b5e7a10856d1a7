"""Chooses how often to take snapshots, and whether to write step records, from what they and a step take."""

import math
import statistics
from collections import deque
from typing import NamedTuple

SHARE_FOR_EVERY_STEP = 0.01
"""Of the training time, for a snapshot after every step."""
SHARE_FOR_RECORDS = 0.011
SHARE_OF_TIME = 0.005
"""For snapshots now and then."""
SHARE_BESIDE_RECORDS = 0.0015
"""Then they serve only the few failures that no rescue does."""
_MARGIN = 0.9
_WORTH_CHANGING = 0.8
_FIRST_COST_COUNTS = 0.1
_STEPS_MEASURED_FOR = 0.5


class SnapshotPace(NamedTuple):
    period: int
    """The steps from one snapshot to the next, or 0 for none at all."""
    has_records: bool = False
    """Whether each step without a snapshot gets a step record."""


OFF, EVERY_STEP = SnapshotPace(0), SnapshotPace(1)


class Cost:
    """The seconds that one copy takes."""

    def __init__(self) -> None:
        self._first: list[float] = []
        self._later: deque[float] = deque(maxlen=5)

    @property
    def seconds(self) -> float:
        """The first copy into each buffer also plans it and touches the memory, and so counts for less."""
        return statistics.median_low(self._later or [_FIRST_COST_COUNTS * min(self._first, default=0)])

    @property
    def is_known(self) -> bool:
        return bool(self._later)

    def note(self, seconds: float) -> None:
        (self._first if len(self._first) < 2 else self._later).append(seconds)


class PacePolicy:
    """All times are seconds."""

    def __init__(self) -> None:
        self.snapshot, self.record = Cost(), Cost()
        self._has_tried_records = False
        self._step_time: float | None = None
        self._measured_from: tuple[int, float] | None = None

    def review(self, pace: SnapshotPace, steps: int, training: float, *, can_rescue: bool) -> SnapshotPace:
        """Return the pace to use, after so many steps in so much time. It changes reluctantly."""
        if self._measured_from is None:  # The first step compiles.
            self._measured_from = steps, training
            return pace
        seconds = training - self._measured_from[1]
        is_on_trial = pace == EVERY_STEP or (pace.has_records and not self._has_tried_records)
        self._has_tried_records = self.record.is_known
        if not is_on_trial and seconds < _STEPS_MEASURED_FOR:
            return pace
        step_time = max(seconds / (steps - self._measured_from[0]), 1e-6)
        if seconds >= _STEPS_MEASURED_FOR:
            self._measured_from, self._step_time = (steps, training), step_time
        step_time = self._step_time or step_time
        share = self.snapshot.seconds / step_time
        if share <= SHARE_FOR_EVERY_STEP * (1 if pace == EVERY_STEP else _MARGIN):
            return EVERY_STEP
        most = SHARE_FOR_RECORDS * (1 if pace.has_records else _WORTH_CHANGING)
        has_records = can_rescue and self.record.seconds / step_time <= most
        allowed = SHARE_BESIDE_RECORDS if has_records else SHARE_OF_TIME
        wanted = SnapshotPace(math.ceil(share / (_MARGIN * allowed)), has_records)
        is_good = share <= pace.period * allowed and wanted.period >= _WORTH_CHANGING * pace.period
        return pace if is_good and has_records == pace.has_records else wanted
