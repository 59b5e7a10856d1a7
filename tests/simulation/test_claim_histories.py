"""Jobs restart often and archive old claims, while processes pause for long and listings lag."""

import itertools
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

from reknit import StorageError, SupersededError, threads
from reknit.checkpoint.format import keys
from reknit.checkpoint.manager import CheckpointManager, JobContext
from reknit.checkpoint.placement import OneLocation
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.pack_index import PackIndex
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.restore.selection import Selection
from reknit.checkpoint.save import saver, scrubber
from reknit.cluster import group

from simulation import faults
from simulation.seeds import for_seeds
from simulation.test_commit_histories import History, at_once, state_at
from simulation.threads import FlakyStore

LAUNCHES = 5


class Client(FlakyStore):
    """It may pause before one request, and its listings of claims and tickets may never be renewed."""

    def __init__(self, history):
        super().__init__(history.store, history.scheduler, history.failure_rate)
        chance = history.chance
        self._until_pause = chance.choice([chance.randrange(12), chance.randrange(60), -1, -1])
        self._listings = {} if chance.random() < 0.7 else None

    def retry(self, kind, request):
        if not self._until_pause:
            faults.count("paused process")
            self._scheduler.sleep(self._scheduler.random.uniform(20, 150))
        self._until_pause -= 1
        return super().retry(kind, request)

    def list(self, folder):
        listing = super().list(folder)
        is_cached = self._listings is not None and folder in (keys.ATTEMPTS, keys.JOBS)
        return self._listings.setdefault(folder, listing) if is_cached else listing


class Restarts(History):
    def __init__(self, seed):
        super().__init__(seed)
        self.store.capacity = float("inf")
        self.has_tickets = self.chance.random() < 0.5
        self.claims, self.launches = {}, []

    def check(self):
        """Check that the last acknowledged commit, or a later one, is whole.

        A process that pauses just before its manifest may store that after its packs were swept. It is then
        fenced, and nobody is told of that commit.
        """
        if self.acknowledged and self.store.objects != self._checked:
            self._checked, repository = dict(self.store.objects), Repository(self.store)
            later = [commit for commit in repository.commits() if commit >= max(self.acknowledged)]
            assert repository.whole(repository.summaries(later), PackIndex(self.store)), "A commit is lost."

    def run_job(self, number):
        """Launch again and again, without waiting long for a process that has paused."""
        self.scheduler.wait_for(lambda: not number or number - 1 in self.claims.values(), 1000)
        self.scheduler.sleep(self.chance.uniform(0, 20))
        ticket = fencing.take_ticket(self.store) if self.has_tickets else 0
        for launch in itertools.count():
            job = JobId(f"job {number}", bool(launch), ticket)
            self.launches.append(ended := self.scheduler.spawn(partial(self._launch, number, job)))
            self.scheduler.wait_for(ended.done, 15 if number in self.claims.values() else 1000)
            if launch >= LAUNCHES and number in self.claims.values():
                return
            if self.chance.random() < 0.1:  # The whole job pauses.
                faults.count("paused job")
                self.scheduler.sleep(self.chance.uniform(20, 150))

    def _launch(self, number, job):
        context = JobContext(job, group.ControlGroup.solo)
        manager, state = CheckpointManager(OneLocation(Client(self)), self.keep, context), state_at(0, 0)
        with suppress(StorageError, SupersededError):
            manager.claim()
            attempt = manager.saver.attempt
            assert attempt not in self.claims, "An attempt was given out twice."
            self.claims[attempt] = number
            restored = manager.restore(lambda: manager.inventory_of(state), "latest", Selection())
            self.resumed_from[attempt] = restored and restored.summary.commit
            start = restored.summary.commit.step if restored else 0
            for step in range(start + 1, start + self.chance.randint(1, 3)):
                self.acknowledged[manager.save(step, state_at(step, 0), {}).result().commit] = job.name


def play(seed):
    history = Restarts(seed)
    scheduler = history.scheduler
    jobs = [scheduler.spawn(partial(history.run_job, number), number) for number in range(3)]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(fencing, ARCHIVE_SIZE=2, RECENT=1))
        patches.enter_context(mock.patch.object(scrubber, "spawn"))
        for module in threads, saver:
            patches.enter_context(mock.patch.object(module, "in_background", at_once))
        scheduler.after_each = history.check
        scheduler.run(until=lambda: all(each.done() for each in (*jobs, *history.launches)))
        for each in *jobs, *history.launches:
            each.result()

        order = [number for _, number in sorted(history.claims.items())]
        assert order == sorted(order), "An older job took the directory back."
        for (attempt, resumed), commit in itertools.product(
            history.resumed_from.items(), history.acknowledged
        ):
            assert commit.attempt >= attempt or (resumed and resumed >= commit), "A fenced job committed."
        newest = fencing.latest(history.store)
        while fencing.archive_oldest(history.store, newest):
            pass
        assert len(list(filter(keys.attempt_number, history.store.objects))) <= 2 < newest
        for attempt, number in history.claims.items():
            assert fencing.newest_claim(history.store, attempt)[1].job == f"job {number}", "A claim is lost."


def test_pruned_claims_still_fence():
    for_seeds(play, 40, scale=0.2)
