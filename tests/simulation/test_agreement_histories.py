"""Ranks that drift apart, and die, while their real `StepConsensus` objects choose steps to act at."""

import itertools
from functools import partial
from types import SimpleNamespace
from unittest import mock

from reknit import PeerError
from reknit.cluster import group
from reknit.worker import consensus
from reknit.worker.consensus import StepConsensus, StepRequests

from simulation.seeds import for_seeds
from simulation.threads import Condition, Scheduler, SlowKVStore

STEPS = 25


def play(seed):
    scheduler = Scheduler(seed)
    chance = scheduler.random
    size, kvstore = chance.randint(2, 4), SlowKVStore(scheduler, chance.choice([0.001, 0.3]))
    lead = chance.choice([0, 1, 5])  # A collective lets a rank get this far ahead of the slowest.
    victim = chance.randrange(size) if chance.random() < 0.2 else None
    done, acted, asked, unserved = [0] * size, [{} for _ in range(size)], {}, {}
    joined = set()

    def train(rank):
        own = StepConsensus(group.ControlGroup(kvstore, rank, size, "steps"), 0, itertools.repeat(4), 60)
        for step in range(1, STEPS + 1):
            if not scheduler.wait_for(lambda: min(done) >= step - 1 - lead, 1000):  # noqa: B023
                raise PeerError("A collective timed out.")
            scheduler.sleep(chance.expovariate(3))
            if chance.random() < 0.08:
                asked[name := f"{rank}/{step}"] = step
                own.request(StepRequests(save=True, metrics={name: 0.0}))
            unsent, acted[rank][step] = own.unsent_metrics, own.at_step_boundary(step)
            joined.update(unsent if acted[rank][step].save else ())  # The ranks exchange these as they save.
            done[rank] = step
        unserved[rank] = own.unserved()

    def all_ranks_act_alike():
        for step in {done[rank] for rank in range(size)} - {0}:
            assert len({repr(each[step]) for each in acted if step in each}) == 1, (
                f"Ranks differ at step {step}."
            )

    with (
        mock.patch.object(group, "time", scheduler),
        mock.patch.object(consensus, "time", scheduler),
        mock.patch.object(consensus, "spawn", lambda name, work: scheduler.spawn(work)),
        mock.patch.object(consensus, "threading", SimpleNamespace(Condition=lambda: Condition(scheduler))),
    ):
        ranks = [scheduler.spawn(partial(train, rank), rank) for rank in range(size)]
        if victim is not None:
            scheduler.spawn(lambda: (scheduler.sleep(chance.uniform(0, 8)), scheduler.kill(victim)), "fault")
        scheduler.after_each = all_ranks_act_alike
        scheduler.run(until=lambda: all(each.done() for rank, each in enumerate(ranks) if rank != victim))

    errors = [each.exception() for each in ranks if each.done()]
    assert all(error is None or (victim is not None and isinstance(error, PeerError)) for error in errors), (
        errors
    )
    if victim is None:
        served = {(name, step) for step, each in acted[0].items() for name in each.metrics}
        served |= {(name, step) for name, step in asked.items() if name in joined}
        assert all(step >= asked[name] for name, step in served)
        late = {name for each in unserved.values() for name in each.metrics}
        assert sorted([*(name for name, _ in served), *late]) == sorted(asked), "Each request is served once."


def test_all_ranks_act_at_the_same_steps_and_no_request_is_lost():
    for_seeds(play, 200)
