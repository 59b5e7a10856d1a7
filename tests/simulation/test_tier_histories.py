"""Saves, outages, lost disks and relaunches in any order, with agents that crash at any request."""

import random
from contextlib import suppress

from reknit import Keep, ReknitError
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.repository import Repository

from simulation import faults
from simulation.seeds import for_seeds
from support.tiers import Crash, TieredRun, steps_in, whole_steps_in

ACTIONS = ["save"] * 5 + ["turn", "crash", "crash", "crash", "outage", "restart", "launch", "lose a disk"]


class History:
    def __init__(self, seed, monkeypatch):
        self.chance = chance = random.Random(seed)
        self.keep = Keep(chance.randint(1, 3), every=4)
        self.run = TieredRun(monkeypatch, hosts=chance.randint(1, 3), keep=self.keep)
        self.run.launch()
        self.step = self.drained = 0

    def act(self, action):
        run = self.run
        match action:
            case "save":
                self.step += 1
                run.save(self.step)
            case "outage":
                run.is_down = not run.is_down
                if run.is_down:
                    faults.count("outage")
            case "turn" if not run.is_down:
                run.drainer.turn()
            case "crash":
                self._crash_in(run.drain)
                run.new_drainer()
            case "restart" | "launch" | "lose a disk":
                run.is_down &= action == "restart"
                if action == "lose a disk":  # The third has no packs, so no copy need be made up.
                    for disk in run.disks[2:]:
                        disk.objects.clear()
                        faults.count("lost disk")
                if action == "launch":
                    run.job = run.job._replace(name=f"{run.job.name}+", is_restart=False)
                    run.job = run.job._replace(ticket=fencing.take_ticket(run.directory))
                self._crash_in(run.open)
                assert (run.launch() if action == "launch" else run.restart()) == (self.step or None)

    def check(self):
        whole = whole_steps_in(self.run.directory)
        assert whole == steps_in(self.run.directory)
        assert max(whole, default=0) >= self.drained, "The directory has gone back."
        self.drained = max(whole, default=0)

    def finish(self):
        run, steps = self.run, range(1, self.step + 1)
        run.is_down = False
        run.drain()
        assert whole_steps_in(run.directory) == sorted({*steps[-self.keep.last :], *steps[3::4]})
        directory = Repository(run.directory)
        needed = {key for commit in directory.commits() for key in directory.load(commit).packs}
        assert run.directory.list("packs").keys() == needed, "Something was left behind."
        assert all(key.endswith(".json") for key in run.directory.list("manifests"))
        assert not run.warnings

    def _crash_in(self, work):
        was, self.run.around = self.run.around, Crash(self.chance.randrange(160), self.chance.random() < 0.5)
        with suppress(ReknitError):
            work()
        if self.run.around.left < 0:
            faults.count("crash")
        self.run.around = was


def test_the_directory_stays_whole_and_gets_all_that_is_kept(monkeypatch):
    monkeypatch.setattr(fencing, "ARCHIVE_SIZE", 3)
    monkeypatch.setattr(fencing, "RECENT", 2)

    def play(seed):
        history = History(seed, monkeypatch)
        for action in history.chance.choices(ACTIONS, k=25):
            history.act(action)
            history.check()
        history.finish()

    for_seeds(play, 12, scale=0.05)
