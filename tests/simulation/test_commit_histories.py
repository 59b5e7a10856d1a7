"""Two jobs save to one store with the real protocol, under kills, failed requests and a full disk."""

from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

import numpy as np

from reknit import CheckpointError, ReknitError, StorageError, SupersededError, threads
from reknit.checkpoint.manager import CheckpointManager, JobContext
from reknit.checkpoint.placement import OneLocation
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.restore.selection import Selection
from reknit.checkpoint.save import saver, scrubber
from reknit.cluster import group

from simulation.seeds import for_seeds
from simulation.threads import FlakyStore, MemoryStore, Scheduler, SlowKVStore


def state_at(step, rank):
    return {"frozen": np.full(200, 7.0), "trained": np.full(200, 1000.0 * rank + step)}


def at_once(work):
    """Stands in for a background thread that its caller waits for anyway."""
    future = Future()
    try:
        future.set_result(work())
    except Exception as error:  # noqa: BLE001
        future.set_exception(error)
    return future


class History:
    def __init__(self, seed):
        self.scheduler, self.store = Scheduler(seed), MemoryStore()
        self.chance = chance = self.scheduler.random
        self.size, self.keep = chance.randint(1, 4), chance.randint(1, 2)
        self.failure_rate = chance.choice([0, 0, 0.01])
        if chance.random() < 0.3:
            self.store.capacity = chance.uniform(2, 4) * (3000 + 2500 * self.size)
        self.acknowledged, self.ranks, self.resumed_from, self._checked = {}, {}, {}, {}
        self._is_late = {}

    def start_job(self, name, ticket, delay):
        kvstore = SlowKVStore(self.scheduler, 0.05)
        for rank in range(self.size):
            host = group.Host(self.chance.choice("ab"))
            context = JobContext(
                JobId(name, False, ticket),
                partial(group.ControlGroup, kvstore, rank, self.size, name, host=host),
            )
            self.ranks[name, rank] = self.scheduler.spawn(
                partial(self._train, context, rank, delay), (name, rank)
            )

    def kill_later(self, process, delay):
        def kill():
            self.scheduler.sleep(delay)
            self.scheduler.kill(process)
            del self.ranks[process]

        self.scheduler.spawn(kill, "fault")

    def check(self):
        """Check that every commit is whole, and that the last acknowledged one or a newer is there."""
        if self.store.objects == self._checked:
            return
        self._checked, repository = dict(self.store.objects), Repository(self.store)
        commits = repository.commits()
        newest_claim = fencing.latest(self.store)
        for commit in commits:
            # A manifest that arrives after its job was superseded counts only if the newer job has taken it.
            is_late = self._is_late.setdefault(commit, commit.attempt < newest_claim)
            if is_late and commit not in self.resumed_from.values():
                assert commit not in self.acknowledged
                continue
            assert repository.load(commit).packs.keys() <= self.store.objects.keys(), (
                f"{commit} lacks a pack."
            )
        assert not self.acknowledged or max(self.acknowledged) <= commits[-1], "A commit is lost."

    def _train(self, context, rank, delay):
        self.scheduler.sleep(delay)
        store = FlakyStore(self.store, self.scheduler, self.failure_rate)
        manager, state = CheckpointManager(OneLocation(store), self.keep, context), state_at(0, rank)
        manager.claim()
        known = max(self.acknowledged, default=None)
        restored = manager.restore(lambda: manager.inventory_of(state), "latest", Selection())
        start = restored.summary.commit.step if restored else 0
        assert not known or (restored and restored.summary.commit >= known), (
            "It resumed from an older commit."
        )
        assert all(np.array_equal(state[name], each) for name, each in state_at(start, rank).items())
        self.resumed_from[context.job.name] = restored and restored.summary.commit
        for step in range(start + 1, start + 5):
            with suppress(StorageError):  # As in a run, this costs the save and not the training.
                self.acknowledged[manager.save(step, state_at(step, rank), {}).result().commit] = (
                    context.job.name
                )


def play(seed):
    history = History(seed)
    chance, scheduler = history.chance, history.scheduler
    history.start_job("older", 1, 0)
    history.start_job("newer", 2, chance.uniform(0, 12))
    if chance.random() < 0.5:
        history.kill_later(chance.choice(list(history.ranks)), chance.uniform(0, 15))
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(group, "time", scheduler))
        patches.enter_context(mock.patch.object(scrubber, "spawn"))
        for module in threads, saver:
            patches.enter_context(mock.patch.object(module, "in_background", at_once))
        scheduler.after_each = history.check
        scheduler.run(until=lambda: all(each.done() for each in history.ranks.values()))

    for (job, _), result in history.ranks.items():
        with suppress(ReknitError):
            result.result()
        assert job == "older" or not isinstance(result.exception(), CheckpointError | SupersededError)
    if "newer" in history.resumed_from:  # What the older job was told is committed, the newer one must have.
        older = [commit for commit, job in history.acknowledged.items() if job == "older"]
        assert not older or max(older) <= history.resumed_from["newer"], "The newer job missed a commit."


def test_every_commit_stays_whole_and_the_older_job_gives_way():
    for_seeds(play, 150)
