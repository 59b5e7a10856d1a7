"""The agent's pure parts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.agent import causes
from reknit.agent.causes import Failure
from reknit.agent.environment import environment_of
from reknit.agent.notices import Exited, Vitals
from reknit.agent.orders import Start
from reknit.agent.plan import Plan
from reknit.agent.policy import RestartPolicy
from reknit.agent.stragglers import Stragglers
from reknit.agent.watchdog import Watchdog
from reknit.cluster.gauge import Reading
from reknit.cluster.job import Job
from reknit.cluster.roster import Roster
from reknit.events import types


@given(st.integers(0, 5), st.lists(st.none() | st.integers(0, 5)))
def test_restarts_are_bounded_by_progress(most, history):
    """None is a failure, and a number a commit."""
    policy, in_a_row, furthest = RestartPolicy(most), 0, -1
    for step in history:
        if step is None:
            in_a_row += 1
            assert (policy.objection(Failure(0, 1, "killed"), counts_steps=True) is None) == (
                in_a_row <= most
            )
        else:
            policy.note_commit(step)
            in_a_row, furthest = 0 if step > furthest else in_a_row, max(step, furthest)


@given(st.lists(st.integers(1, 599), max_size=20))
def test_a_job_that_keeps_stepping_is_never_killed(durations):
    watchdog = Watchdog(1, 600, expects_run=True)
    for taken, seconds in enumerate(durations):
        vitals = {0: Vitals(Reading(taken, taken, 0), False, False)}
        assert all(
            not alarm or alarm.kind == "slow" for alarm in (watchdog.tick(1, vitals) for _ in range(seconds))
        )


@pytest.mark.parametrize(("slowest", "reported_at"), [(0.1, 30), (8, 80)])
def test_a_stall_is_reported_once_and_then_ended(slowest, reported_at):
    watchdog, vitals = Watchdog(1, 600, expects_run=True), {0: Vitals(Reading(5, 5, slowest), False, True)}
    watchdog.note(types.Stepping(1))
    alarms = [alarm[:2] for alarm in (watchdog.tick(1, vitals) for _ in range(601)) if alarm]
    assert alarms == [("slow", reported_at), ("stalled", 600)]


@pytest.mark.parametrize(
    ("slow_ranks", "named"), [([1] * 6, [1]), ([0, 1] * 3, []), ([1, 1, None, 1, 1], [])]
)
def test_only_a_persistent_straggler_is_named_and_once(slow_ranks, named):
    stragglers = Stragglers(2)
    paces = [
        types.Pace(1, None, 1, {}, {}, 0 if rank == slow else 0.6, rank=rank)
        for slow in slow_ranks
        for rank in (0, 1)
    ]
    assert [found[0] for found in map(stragglers.note, paces) if found] == named


def test_the_first_cause_is_the_first_that_is_no_echo():
    echo = causes.from_exit(Exited(-6, "F0000 coordination service: peer died", False, rank=0), 4)
    killed = causes.from_exit(Exited(-9, "", True, rank=1), 4)
    assert causes.first_cause([echo, killed], []) == killed
    assert "SIGKILL, most likely for lack of memory" in killed.cause
    assert causes.first_cause([echo], [2]).cause.endswith("SIGABRT. Rank 2 had already exited with status 0")


@pytest.mark.parametrize(
    ("framework", "visible"), [("tensorflow", ["4,5", "6,7"]), ("torch", ["4,5,6,7"] * 2)]
)
def test_each_worker_gets_its_gpus(launch, monkeypatch, framework, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    plan = Plan.of(Job(str(launch.script(f"import {framework}")), workers_per_host=2), Roster())
    start = Start("job", 0, ["127.0.0.1"], [[1, 2, 3]], 4, "board")
    assert [environment_of(plan, rank, start)["CUDA_VISIBLE_DEVICES"] for rank in range(2)] == visible


def test_an_exception_is_forgotten_once_the_run_is_past_it():
    policy, flake = RestartPolicy(3), Failure(0, None, "timed out", exception=("TimeoutError", "a.py:1"))
    assert policy.objection(flake, counts_steps=True) is None
    policy.note_commit(10)
    assert policy.objection(flake, counts_steps=True) is None
    assert "twice" in policy.objection(flake, counts_steps=True)
