"""Ends a run of the simulations with the number of faults in each."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest

from simulation import faults


@pytest.fixture(autouse=True)
def _count_faults(record_property):
    faults.injected.clear()
    yield
    record_property("faults", dict(faults.injected))


def pytest_terminal_summary(terminalreporter):
    by_file = defaultdict(Counter)
    for report in terminalreporter.getreports(""):
        if found := dict(report.user_properties).get("faults"):
            by_file[Path(report.location[0]).stem].update(found)
    for name, kinds in sorted(by_file.items()):
        listed = ", ".join(f"{number:,} {kind}" for kind, number in kinds.most_common())
        terminalreporter.write_line(f"{name}: {kinds.total():,} faults ({listed})")
    if by_file:
        terminalreporter.write_line(f"{sum(each.total() for each in by_file.values()):,} simulated faults")
