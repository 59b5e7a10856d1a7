"""For the scripts of tests, which find it on PYTHONPATH."""

from reknit.worker import long_steps, provisional_policy, snapshots
from reknit.worker.snapshot_pace import PacePolicy, SnapshotPace


def use_records():
    """Take one snapshot in each launch and then only step records, whatever they cost."""
    snapshots.EVERY_STEP = pace = SnapshotPace(10**6, has_records=True)
    PacePolicy.review = lambda *arguments, **options: pace
    provisional_policy._LEAST_INTERVAL = 10**6
    long_steps.LongStepForecast.end_step = lambda *arguments, **options: []
