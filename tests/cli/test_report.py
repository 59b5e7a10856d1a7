"""`reknit report`, read as a browser reads it."""

import html
import math
import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reknit
from reknit.cli.charts import chart_of
from reknit.events import types
from reknit.events.tensorboard import encode_metrics
from reknit.events.timeline import Timeline
from reknit.storage import LocalStore

from support.checkpoints import files, save_steps
from support.events import read_metrics
from support.processes import SCRIPTS

MARKUP = "<img src=x onerror=document.title='run'></pre></svg>"


def rendered(page, tmp_path):
    if not shutil.which("chromium"):
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("chromium is not on the PATH")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-first-run",
    ]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND")
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={tmp_path}/profile",
    ]
    return subprocess.check_output([*command, *quiet, "--dump-dom", page.as_uri()], text=True, timeout=120)


def test_it_shows_each_hosts_faults_and_keeps_text_as_text(hosts, launch, tmp_path):
    fault = f"run.log({{{MARKUP!r}: 1}})\nif rank == 1 and not restarts: raise ValueError({MARKUP!r})"
    hosts.train("--at", 12, fault, among=(0, 1))
    launch.reknit("report", hosts.disks[1], "-o", "page.html").finish()
    page = rendered(tmp_path / "page.html", tmp_path)
    assert not re.search(r"<img\b(?![^<]*by step)|<script|https?:", page)
    lanes = re.findall(r'aria-label="The timeline of (.*?)">(.*?)</svg>', page, re.DOTALL)
    assert [(host, lane.count('class="fault"')) for host, lane in lanes] == list(
        zip(hosts.addresses[:2], [0, 1], strict=True)
    )
    assert all(kind in lane for _, lane in lanes for kind in ('"save"', '"training"', '"recovering"'))
    [traceback] = re.findall(r"<pre>(.*?)</pre>", page, re.DOTALL)
    assert html.unescape(traceback).rstrip().endswith(f"ValueError: {MARKUP}")
    assert "Recovered in" in page
    assert re.search(r"loss <b>0.03333</b>", page)


def test_it_shows_a_stall_a_preemption_divergence_and_the_checkpoints(launch, tmp_path):
    faults = {
        3: "restarts or time.sleep(10**6)",
        6: "restarts > 1 or exec('raise ValueError(chr(27) + \\'[31mred\\')')",
        12: "os.kill(os.getppid(), signal.SIGTERM)",
        "each": "run.log(wild=float('nan') if step > 8 else 1)",
    }
    acts = [word for step, code in faults.items() for word in ("--at", step, code)]
    launch.run("--dir", "run", "--stall-timeout", 5, SCRIPTS / "counter.py", "--steps", 10**6, *acts).finish(
        75
    )
    launch.reknit("report", "run").finish()
    page = rendered(tmp_path / "report.html", tmp_path)
    for part in (
        "<title>stalled for ",
        "its agent got SIGTERM",
        "ValueError: red",
        "wild <b>nan</b>",
        'class="gap"',
    ):
        assert part in page
    assert f"<dt>step {reknit.Checkpoints(tmp_path / 'run').committed()[-1]:,}</dt>" in page


@given(st.dictionaries(st.integers(0, 10**6), st.floats(width=32), min_size=1))
def test_a_chart_hides_neither_an_extreme_nor_a_nan(points):
    chart = chart_of("loss", *zip(*sorted(points.items()), strict=True), [])
    finite = set(filter(math.isfinite, points.values()))
    heights = {y for line in chart.lines for _, y in line}
    assert {0, 100} <= heights if len(finite) > 1 else heights == {50 for _ in finite}
    assert bool(chart.gaps) == (not all(map(math.isfinite, points.values())))


def test_a_long_chart_keeps_a_spike_and_breaks_at_a_gap():
    points = dict.fromkeys(range(10_001), 1.0) | {1505: 1000.0} | dict.fromkeys(range(5000, 7500), math.nan)
    chart = chart_of("loss", list(points), list(points.values()), [])
    assert (15.05, 0) in chart.lines[0]
    assert (len(chart.lines), chart.gaps) == (2, [(50, 74.99)])
    assert sum(map(len, chart.lines)) <= 802


def test_a_directory_without_a_run_is_named(launch, tmp_path):
    assert "holds no run" in launch.reknit("report", tmp_path).finish(2)


@given(
    st.dictionaries(st.text(min_size=1), st.floats(allow_nan=False, width=32), min_size=1),
    st.integers(0, 2**62),
)
def test_metrics_come_back(tmp_path_factory, metrics, step):
    store = LocalStore(tmp_path_factory.mktemp("metrics"))
    point = step, 1.0, {name: repr(value) for name, value in metrics.items()}
    store.put(*encode_metrics([types.Resumed(0, 0), types.Measured([point])]))
    assert read_metrics(store) == {name: {step: value} for name, value in metrics.items()}


def test_the_time_between_two_jobs_belongs_to_neither():
    events = [
        types.JobStarted([], 1, "a", time=0),
        types.Stepping(1, time=2),
        types.Failed("a", 5, "killed", time=5),
        types.Stepping(4, time=6),
        types.Alive(time=9),
        types.JobStarted([], 1, "a", time=100),
        types.JobEnded("done", time=101),
    ]
    expected = [("starting", 0, 2), ("training", 2, 5), ("recovering", 5, 6), ("training", 6, 9)]
    assert Timeline(events, uses_run=False).stretches == [*expected, ("starting", 100, 101)]


@pytest.mark.parametrize(
    ("names", "ending", "expected"),
    [([], [], [("a", 9)]), ([], [types.JobEnded("done", time=9)], []), (["a", "b"], [], [])],
)
def test_an_only_host_that_vanished_is_an_incident(names, ending, expected):
    first, second = (types.JobStarted([], 1, "a", names=names, time=time) for time in (0, 100))
    timeline = Timeline([first, types.Alive(time=9), *ending, second], uses_run=False)
    assert [(each.failure.host, each.failure.time) for each in timeline.incidents] == expected


def test_a_damaged_checkpoint_is_marked(launch, tmp_path):
    save_steps(tmp_path / "run", [1, 2])
    files(tmp_path / "run", "packs")[-1].unlink()
    launch.reknit("report", "run").finish()
    rows = re.findall(r"<dt>step (\d)</dt>\s*<dd>(.*?)</dd>", (tmp_path / "report.html").read_text())
    assert [(step, "<b>damaged</b>" in text) for step, text in rows] == [("1", False), ("2", True)]


def measured(name, steps, value):
    return types.Measured([(step, 1.0, {name: repr(value)}) for step in steps])


def test_thinning_keeps_a_rare_metric_and_the_last_value(tmp_path, monkeypatch):
    monkeypatch.setattr("reknit.events.tensorboard._BYTES_TO_DECODE", 2000)
    store, rare = LocalStore(tmp_path), range(99, 700, 100)
    store.put(*encode_metrics([measured("loss", range(1000), 1.0), measured("bleu", rare, 2.0)]))
    metrics = read_metrics(store)
    assert list(metrics["bleu"]) == list(rare)
    assert max(metrics["loss"]) == 999
    assert len(metrics["loss"]) < 100


def test_thinning_keeps_the_spikes_of_each_metric(tmp_path, monkeypatch):
    monkeypatch.setattr("reknit.events.tensorboard._BYTES_TO_DECODE", 20_000)
    points = [(step, 1.0, {"loss": "1.0", "norm": "1.0"}) for step in range(5000)]
    points[1234][2]["loss"], points[4321][2]["norm"] = "99.0", "-7.0"
    (store := LocalStore(tmp_path)).put(*encode_metrics([types.Measured(points)]))
    metrics = read_metrics(store)
    assert (metrics["loss"][1234], metrics["norm"][4321]) == (99, -7)
    assert len(metrics["loss"]) < 500


def test_a_metric_that_starts_again_is_not_spliced_but_scores_come_in_any_order(tmp_path):
    store, scores = LocalStore(tmp_path), [types.Scored(step, {"f1": 0.5}) for step in (4, 2)]
    store.put(*encode_metrics([measured("loss", range(5), 100.0), measured("loss", range(2), 1.0), *scores]))
    assert read_metrics(store) == {"loss": {0: 1, 1: 1}, "evaluator/f1": {2: 0.5, 4: 0.5}}
