"""A local tier in memory, with the real workers' and agents' code around it."""

import itertools
import threading

import numpy as np

from reknit import ReknitError
from reknit.checkpoint.manager import CheckpointManager, JobContext
from reknit.checkpoint.placement import LocalTier, OneLocation
from reknit.checkpoint.replication.store import SpreadStore
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.restore.selection import Selection
from reknit.checkpoint.tiers.disks import TierDisks
from reknit.checkpoint.tiers.drainer import Drainer
from reknit.checkpoint.tiers.opening import open_tier
from reknit.checkpoint.tiers.transfer import Transfers
from reknit.storage import Full, Missing, RetryingStore, Store, Unavailable

_names = itertools.count()


class Objects(Store):
    """A disk or a directory. Only packs count towards its `room`."""

    def __init__(self, location):
        self.location, self.objects, self.room = location, {}, None

    def put(self, key, data):
        if self.room is not None and key.startswith("packs/") and self.used + len(data) > self.room:
            raise Full(f"{self.location} is full.")
        self.objects[key] = bytes(data)

    def create(self, key, data):
        return self.objects.setdefault(key, own := bytearray(data)) is own

    def read(self, key, offset, length, scratch=None):
        if (data := self.objects.get(key)) is None:
            raise Missing(f"{self.location}/{key} does not exist.")
        return memoryview(bytes(data[offset : offset + length]))

    def list(self, folder):
        return {key: len(data) for key, data in self.objects.copy().items() if key.startswith(f"{folder}/")}

    def delete(self, key):
        self.objects.pop(key, None)

    @property
    def used(self):
        return sum(self.list("packs").values())


class Watched(Store):
    """Makes each request through `around(action, key, request)`."""

    def __init__(self, inner, around):
        self.location, self._inner, self._around = inner.location, inner, around

    def put(self, key, data):
        self._around("put", key, lambda: self._inner.put(key, data))

    def create(self, key, data):
        return self._around("create", key, lambda: self._inner.create(key, data))

    def read(self, key, offset, length, scratch=None):
        return self._around("read", key, lambda: self._inner.read(key, offset, length))

    def list(self, folder):
        return self._around("list", folder, lambda: self._inner.list(folder))

    def delete(self, key):
        self._around("delete", key, lambda: self._inner.delete(key))


class Crash:
    """After so many requests, one may still take effect, and none is answered."""

    def __init__(self, requests, takes_effect):
        self.left, self._takes_effect, self._lock = requests, takes_effect, threading.Lock()

    def __call__(self, action, key, request):
        with self._lock:
            self.left -= 1
            if self.left >= 0:
                return request()
            if self.left == -1 and self._takes_effect and action != "read":
                request()
            raise ReknitError("The agent has crashed.")


def state_at(step):
    """Its frozen part has a pack of its own from the first save on."""
    return {"frozen": np.full(2000, 7.0), "trained": np.full(1000, float(step))}


def restored_step(manager, step="latest"):
    state = state_at(-1)
    if not (restored := manager.restore(lambda: manager.inventory_of(state), step, Selection())):
        return None
    step = restored.summary.commit.step
    assert all(np.array_equal(state[name], each) for name, each in state_at(step).items())
    return step


def steps_in(store):
    return [commit.step for commit in Repository(store).commits()]


def whole_steps_in(store):
    """Restore each commit of a directory, which must be whole on its own."""
    manager = CheckpointManager(OneLocation(RetryingStore(store, 0)), None, JobContext())
    return [restored_step(manager, step) for step in steps_in(store)]


class TieredRun:
    """`launch` starts a job, `restart` its workers, and nothing drains until it is told to."""

    def __init__(self, monkeypatch, hosts=3, keep=3):
        self.disks = [Objects(f"disk{index}") for index in range(hosts)]
        self.directory, self.keep, self.is_down = Objects("directory"), keep, False
        self.aside = []
        self.requests, self.warnings = [], []
        """Those to the directory, each as an action and a key."""
        self.around = lambda action, key, request: request()
        """For each request of the agents."""
        self._remote = Watched(self.directory, self._ask_directory)
        monkeypatch.setattr("reknit.checkpoint.placement.open_store", lambda *_, **__: self._remote)

    def launch(self):
        self.job = JobId(f"job{next(_names)}", ticket=fencing.take_ticket(self._remote))
        return self.restart(is_restart=False)

    def restart(self, *, is_restart=True):
        """Return the step that the workers resume from."""
        self.job = self.job._replace(is_restart=is_restart)
        self.open()
        spread = SpreadStore(self.disks, self._hosts, 0, 2)
        self.manager = CheckpointManager(LocalTier(spread, 0.01), self.keep, JobContext(self.job))
        self.manager.claim()
        return restored_step(self.manager)

    def open(self):
        disks = self.new_drainer()
        open_tier(
            disks.store, disks, self._agents_directory(), self.job, self.warnings.append, self._set_aside
        )

    def _set_aside(self, index):
        disk, aside = self.disks[index], Objects("aside")
        aside.objects, disk.objects = disk.objects, {}
        self.aside.append(aside)
        return aside.location

    def new_drainer(self, absent=()):
        disks = [Watched(disk, self._for_agents()) for disk in self.disks]
        spreads = [SpreadStore(disks, self._hosts, own, 2) for own in range(len(disks))]
        directory = self._agents_directory()
        asks = [Transfers(each, directory.for_background).answer for each in spreads]
        self.drainer = Drainer(tier := TierDisks(spreads[0], asks, absent), directory, self.job.name)
        return tier

    def save(self, *steps, **metrics):
        for step in steps:
            self.manager.save(step, state_at(step), metrics).result()

    def drain(self):
        for _ in range(100):
            if not self.drainer.turn():
                return
        raise AssertionError("The drain does not end.")

    def arrivals(self):
        puts = (key for action, key in self.requests if action == "put" and key.startswith("manifests/"))
        return [int(key.removesuffix(".json").rpartition("-")[2]) for key in puts if key.endswith(".json")]

    @property
    def _hosts(self):
        return [disk.location for disk in self.disks]

    def _for_agents(self):
        return lambda *request: self.around(*request)

    def _agents_directory(self):
        return RetryingStore(Watched(self._remote, self._for_agents()), 0)

    def _ask_directory(self, action, key, request):
        if self.is_down:
            raise Unavailable("The directory is down.")
        self.requests.append((action, key))
        return request()
