"""What each launch leaves behind is pruned, and what it proved still holds."""

import shutil
from queue import SimpleQueue

import pytest

from reknit import Checkpoints, ConfigError, SupersededError
from reknit.agent import protocol
from reknit.agent.node import lease_service
from reknit.agent.spec import WorkerSpec
from reknit.checkpoint.manager import CheckpointManager, JobContext
from reknit.checkpoint.placement import PrivateDisks
from reknit.checkpoint.replication.reconcile import reconcile
from reknit.checkpoint.replication.store import SpreadStore
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.pack_index import seats_in
from reknit.cluster.group import ControlGroup
from reknit.cluster.nodes import NodeList
from reknit.config.job import Job
from reknit.storage import LocalStore

from simulation.threads import MemoryStore
from support.checkpoints import files, noise, save_steps
from support.processes import wait_until


@pytest.fixture
def small_archives(monkeypatch):
    monkeypatch.setattr(fencing, "ARCHIVE_SIZE", 3)
    monkeypatch.setattr(fencing, "RECENT", 2)


def spread_over(disks):
    return SpreadStore(disks, [f"h{index}" for index in range(len(disks))], 0, replicas=2)


def launch_on(disks, steps, keep=1):
    """Launch a job for each step, which saves it."""
    for step in steps:
        reconcile(spread := spread_over(disks))
        manager = CheckpointManager(PrivateDisks(spread, 10), keep, JobContext(JobId(), ControlGroup.solo))
        manager.claim()
        manager.save(step, {"w": noise(step)}, {}).result()
        manager.release()


def test_a_commit_archives_the_claims_of_many_launches(directory, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)
    store, paused = LocalStore(directory), JobId("paused", is_restart=True)
    attempt = fencing.claim(store, paused)
    for number in range(215):
        fencing.claim(store, JobId(str(number), ticket=fencing.take_ticket(store)))
    save_steps(directory, [1, 2])
    names = [each.name for each in files(directory, "attempts")]
    assert names[:3] == ["000001-000100.jsonl", "000101-000200.jsonl", "000201.json"]
    assert len(files(directory, "jobs")) == 17
    assert Checkpoints(directory).committed() == [1, 2]
    monkeypatch.setattr(store, "list", lambda folder: {})
    with pytest.raises(SupersededError, match="attempt 217"):
        fencing.check_current(store, attempt)
    with pytest.raises(SupersededError):
        fencing.claim(store, paused)
    with pytest.raises(SupersededError):
        fencing.claim_after(store, attempt, "a rollback that was paused")
    assert fencing.take_ticket(store) == 218


@pytest.mark.parametrize("own_launches", [0, 1, 6])
def test_a_disk_that_went_on_apart_is_known_after_the_claims_are_archived(small_archives, own_launches):
    *stay, away = disks = [MemoryStore() for _ in range(3)]
    launch_on(disks, [1])
    fencing.claim(spread_over([away]), JobId())  # This launch commits nothing.
    launch_on([away], range(own_launches))
    launch_on(stay, range(2, 10))
    assert "attempts/000003.json" not in stay[0].objects
    if own_launches:
        with pytest.raises(ConfigError, match="went on apart"):
            reconcile(spread_over(disks))
    else:
        launch_on(disks, [10])
        assert "attempts/000002.json" not in away.objects
        assert len(set(fencing.nonces(disks, 2))) == 1


def test_the_seats_of_a_commit_outlast_the_launches_after_it(small_archives, directory, tmp_path):
    save_steps(directory, [1], keep=None)
    shutil.copytree(directory, tmp_path / "second")
    disks = [LocalStore(directory), LocalStore(tmp_path / "second")]
    for number in range(2, 9):
        if number == 4:
            launch_on(disks, [2], keep=2)
        else:
            fencing.claim(spread_over(disks), JobId())
    reconcile(spread_over(disks))
    # The first seat tells where a commit from before the job had several disks may be.
    assert seats_in(disks[1]) == [(2, 1), (4, 1), (7, 1), (8, 1)]


def test_hosts_that_were_away_cannot_take_a_lease_that_was_deleted(directory, monkeypatch):
    monkeypatch.setattr(lease_service, "_KEEP_EVERY", 4)
    monkeypatch.setattr(lease_service, "RECENT", 1)
    spec, answers = WorkerSpec.of(Job(script="a.py", dir=str(directory)), NodeList()), SimpleQueue()
    leases = lease_service.LeaseService(spec, answers.put)

    def take(number):
        leases.take(protocol.TakeLease("generation", number, "job"))
        answer = answers.get(timeout=30)
        leases.release()
        return answer.is_granted, answer.lease.number

    assert [take(number) for number in range(1, 11)] == [(True, number) for number in range(1, 11)]
    wait_until(lambda: [each.name[-2:] for each in files(directory, "jobs")] == ["04", "08", "09", "10"])
    monkeypatch.setattr(LocalStore, "list", lambda store, folder: {})
    assert [take(2), take(4), take(7), take(11)] == [(False, 10)] * 3 + [(True, 11)]
