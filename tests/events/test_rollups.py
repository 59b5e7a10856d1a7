"""A long run's status comes from a rollup and a few manifests, and is that of reading everything."""

import json
import random
import shutil

import msgspec
import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.events import ledger, rollups, segments, types
from reknit.events.journal import Journal
from reknit.events.rollups import read_status, roll_up
from reknit.events.segments import SegmentWriter, read_log
from reknit.events.series import MetricSeries
from reknit.events.timeline import MOST_IN_FULL, Timeline
from reknit.storage import LocalStore
from reknit.storage.mirror import MirroredStore

from simulation.threads import MemoryStore
from support.checkpoints import files, save_steps
from support.events import read_events, summarize
from support.processes import ROOT, wait_until


def random_events(chance):
    """Yield events of every kind without end, also in orders that no job would."""
    now, step, spent = 0.0, 0, 0.0
    while True:
        now, step, spent = now + chance.uniform(0, 5), step + 1, spent + chance.random()
        times = {"training": spent, "saving": spent / 9, "validation": spent / 20}
        worst = chance.choice([None, (1, chance.random())])
        pace = types.Pace(step, 99, chance.choice([0, 2.5]), times, {"loss": "1"}, 0.1, spent % 1, worst)
        rare = [
            types.JobStarted(["a.py"], 2, "a"),
            types.HostsAssigned(["a", "b", "c"], chance.sample(range(3), 2), {2: "a spare"}, 2, "2 workers"),
            types.Launched(chance.randrange(2), True),
            types.Entered(chance.choice("aab")),
            types.Resumed(max(0, step - chance.randrange(9)), 1, steps_lost=chance.choice([None, 2])),
            types.Stepping(step),
            types.Phase(chance.choice([None, "validation"])),
            types.Committed(step, 1, 1, 1),
            types.Scored(step, {"f1": 0.5}),
            types.Noted(f"at {step}", True),
            types.Failed("a", step, "killed", stalled_for=chance.choice([0, 20])),
            types.Preempted("a", 0, step, "SIGTERM"),
            types.Recovered(1.5),
            types.Waiting("b is lost"),
            types.Resizing(),
            types.Left(step, "done"),
            types.Alive(),
            types.JobEnded("failed", "why", 3),
        ]
        yield msgspec.structs.replace(pace if chance.random() < 0.5 else chance.choice(rare), time=now)


@pytest.fixture
def small_rollups(monkeypatch):
    monkeypatch.setattr(segments, "_MERGE_EVERY", (8, 4))
    monkeypatch.setattr(rollups, "_WORTH_SEGMENTS", 1)
    monkeypatch.setattr(rollups, "_MOST_SEGMENTS", 3)
    monkeypatch.setattr(ledger, "_RECENT_PACES", 2)


def write(writer, events, count):
    for _ in range(count):
        writer.append([next(events)])
        writer.delete_merged()


def rollups_in(store):
    return sorted(key for key in store.list("events") if "rollup" in key)


def record_reads(monkeypatch, kind):
    asked = []
    for name in "read", "list":

        def record(store, key, *arguments, call=getattr(kind, name)):  # noqa: B008
            asked.append(key)
            return call(store, key, *arguments)

        monkeypatch.setattr(kind, name, record)
    return asked


@pytest.mark.parametrize("seed", range(12))
def test_a_rollup_never_changes_the_status(small_rollups, seed):
    """Older jobs write late, a second disk misses writes and gets them later, and rollups are damaged."""
    chance, disks = random.Random(seed), [MemoryStore(), MemoryStore()]
    events, store = random_events(chance), MirroredStore(disks[0])
    writers = [SegmentWriter(store)]
    for _ in range(30):
        store.mirrors = disks[1:] if chance.random() < 0.9 else []
        if chance.random() < 0.15:
            writers.append(SegmentWriter(store))
        write(writers[-1] if chance.random() < 0.9 else chance.choice(writers), events, chance.randint(1, 12))
        roll_up(store)
        if chance.random() < 0.2:
            disks[1].objects |= disks[0].objects
        if chance.random() < 0.1 and (found := rollups_in(store)):
            disks[0].objects[found[-1]] = disks[0].objects[found[-1]].replace(b'"restarts":', b'"restartz":')
        for disk in disks:
            assert read_status(disk, 0) == summarize(read_events(disk), 0)
    assert 1 <= len(rollups_in(store)) <= 2


def test_neither_a_job_nor_a_reader_reads_more_of_a_longer_log(small_rollups, monkeypatch):
    store = MemoryStore()
    write(SegmentWriter(store), random_events(random.Random(0)), 8 * 50 + 1)
    asked, is_behind = record_reads(monkeypatch, MemoryStore), True
    while is_behind:
        is_behind = roll_up(store)
        assert len(asked) <= 5
        asked.clear()
    read_status(store, 0)
    assert len(asked) == 3  # The listing, the rollup and the last segment.


def test_a_job_rolls_up_the_log_of_the_previous_release(small_rollups, directory, monkeypatch):
    monkeypatch.setattr("reknit.events.journal._CATCH_UP_EVERY", 0.01)
    shutil.copytree(ROOT / "tests/fixtures/format-1/log", directory)
    store = LocalStore(directory)
    SegmentWriter(store).append([types.Alive()])
    journal = Journal(str(directory))
    wait_until(lambda: [key for key in rollups_in(store) if key.endswith(".jsonl")])
    journal.close()
    assert len(read_status(store, 0).failures) == 2
    assert read_status(store, 0) == summarize(read_events(store), 0)


def test_a_slow_reader_is_not_overtaken_by_merges(small_rollups):
    store, events = MemoryStore(), random_events(random.Random(0))
    write(writer := SegmentWriter(store), events, 19)
    expected, listings = read_events(store), []

    def read_slowly(log):
        listings.append(log)
        for event in log.events():
            yield event
            write(writer, events, 1)

    assert read_log(store, lambda log: list(read_slowly(log))) == expected
    assert len(listings) == 1


def test_a_long_run_keeps_few_paces_and_still_places_a_stall():
    book = ledger.Ledger()
    for event in types.Entered("run", time=0), types.Stepping(1, time=0):
        book.add(event)
    for second in range(1, 10_001):
        book.add(types.Pace(second, None, 1, {"saving": second / 10}, {}, 0, time=second))
    assert len(book.runs[0].paces) < 2048
    book.add(types.Failed("a", 1, "stalled", stalled_for=1000, time=10_000))
    assert book.time_spent() == {"training": 8100, "stalled": 1000, "saving": 900}


def test_a_report_keeps_only_what_it_shows():
    failures = [types.Failed("a", step, "killed", detail="a stack") for step in range(MOST_IN_FULL + 2)]
    details = [each.failure.detail for each in Timeline(failures, uses_run=True).incidents]
    assert details == ["", "", *["a stack"] * MOST_IN_FULL]
    series = MetricSeries([(name, step, 1) for step in range(2) for name in ("a/rank-1", "z", "b")], most=2)
    assert (series.kept, len(series.names), list(series.points("z")[0])) == (["b", "z"], 3, [0, 1])
    series.close()


def test_status_reads_only_the_newest_of_many_checkpoints(directory, monkeypatch):
    save_steps(directory, range(1, 41), keep=None)
    files(directory, "packs")[-1].unlink()
    asked = record_reads(monkeypatch, LocalStore)
    status = json.loads(CliRunner().invoke(app, ["status", str(directory), "--json"]).stdout)
    assert status["checkpoint_step"] == 39
    assert "packs" not in asked
    assert len({key for key in asked if key.startswith("manifests/")}) == 2
