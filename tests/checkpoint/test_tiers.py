"""The local tier and its drainer, on stores in memory."""

import pytest

from reknit import ConfigError, Keep, StorageError, SupersededError
from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import CommitMetadata, Pins
from reknit.checkpoint.manager import CheckpointManager, JobContext
from reknit.checkpoint.placement import OneLocation
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.retention import Summary
from reknit.checkpoint.tiers import policy
from reknit.checkpoint.tiers.store import tier_folder
from reknit.cli.checkpoints import pruning as prune_command
from reknit.storage import Full, RetryingStore

from support.tiers import Objects, TieredRun, restored_step, state_at, steps_in, whole_steps_in

ONE_SAVE = sum(each.nbytes for each in state_at(0).values())
ONE_CHANGE = state_at(0)["trained"].nbytes


@pytest.fixture
def run(monkeypatch):
    run = TieredRun(monkeypatch)
    assert run.launch() is None
    return run


def summary(step, milestones=(), has_nan=False, **notes):
    pins = Pins(frozenset((1, each) for each in milestones))
    return Summary(Commit(1, step, step), 0, 1, has_nan, CommitMetadata(**notes), 0, pins=pins)


def without_tier(run, *steps, job=JobId()):  # noqa: B008
    manager = CheckpointManager(OneLocation(RetryingStore(run.directory, 0)), 3, JobContext(job))
    manager.claim()
    for step in steps:
        manager.save(step, state_at(step), {}).result()


def corrupt(disk, folder="packs"):
    for key, size in disk.list(folder).items():
        disk.objects[key] = bytes(size)


@pytest.mark.parametrize(
    ("pending", "is_older_turn", "expected"),
    [
        ([], False, None),
        ([1, 2, 3, 4], False, 4),
        ([1, 2, 3, 4], True, 2),
        ([1, 2, 3], False, 2),
        ([1, 3], False, 3),
        ([1, 3, 4], True, 4),
    ],
)
def test_the_newest_goes_first_and_milestones_get_their_turn(pending, is_older_turn, expected):
    kept = [summary(step, milestones=[2]) for step in (1, 2, 3, 4)]
    chosen = policy.next_to_copy(kept, {kept[n - 1].commit for n in pending}, is_older_turn=is_older_turn)
    assert (chosen and chosen.step) == expected


@pytest.mark.parametrize(("pending", "deleted"), [(0, [1, 2, 3, 4]), (1, [2]), (3, [])])
def test_the_directory_keeps_what_stands_in_for_the_pending_commits(pending, deleted):
    dropped = [summary(n, has_nan=n == 4, metrics={"loss": n}, best=("loss", "min")) for n in (1, 2, 3, 4)]
    assert [each.step for each in policy.to_delete(dropped, pending)] == deleted


def test_each_directory_has_a_folder_of_its_own():
    assert tier_folder("/ssd", "s3://a/run") == tier_folder("/ssd", "s3://a/run")
    assert tier_folder("/ssd", "s3://a/run") != tier_folder("/ssd", "s3://a/other")


def test_a_save_commits_on_two_disks_and_never_asks_the_directory(run):
    run.requests.clear()
    run.save(1, 2)
    assert not run.requests
    assert [steps_in(disk) for disk in run.disks] == [[1, 2]] * 3
    assert [disk.used for disk in run.disks] == [ONE_SAVE + ONE_CHANGE] * 2 + [0]


def test_the_newest_arrives_first_and_then_only_it_takes_local_room(run):
    run.save(1, 2, 3)
    run.drain()
    assert run.arrivals() == [3, 2, 1]
    assert whole_steps_in(run.directory) == [1, 2, 3]
    assert run.disks[0].used == ONE_SAVE + ONE_CHANGE
    run.drainer.close(frees_all=True)
    assert not any(disk.used for disk in run.disks)


def test_what_has_not_changed_is_not_copied_again(run):
    run.save(1)
    run.drain()
    run.requests.clear()
    run.save(2)
    run.drain()
    [written] = [key for action, key in run.requests if action == "put" and key.startswith("packs/")]
    assert len(run.directory.objects[written]) == ONE_CHANGE


def test_a_pack_that_the_directory_has_lost_is_copied_again(run):
    run.save(1)
    run.drain()
    run.directory.delete(min(run.directory.list("packs")))
    run.save(2)
    run.drain()
    assert whole_steps_in(run.directory) == [1, 2]


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("keep", [1, None, Keep(2, every=5, best="loss")])
def test_the_directory_ends_with_what_it_would_hold_without_a_tier(monkeypatch, keep, every):
    run, plain = TieredRun(monkeypatch, keep=keep), Objects("plain")
    run.launch()
    manager = CheckpointManager(OneLocation(RetryingStore(plain, 0)), keep, JobContext())
    for step in range(1, 15):
        run.save(step, loss=abs(step - 3))
        manager.save(step, state_at(step), {"loss": abs(step - 3)}).result()
        if step % every == 0:
            run.drainer.turn()
    run.drain()
    assert whole_steps_in(run.directory) == steps_in(plain)
    for folder in "packs", "shards", "manifests":
        assert len(run.directory.list(folder)) == len(plain.list(folder))


def test_a_commit_arrives_though_keep_drops_it_on_the_way(monkeypatch):
    run, later = TieredRun(monkeypatch, keep=1), [2, 3]
    run.launch()
    run.save(1)

    def save_meanwhile(action, key, request):
        while later and action == "read" and key.startswith("packs/"):
            run.save(later.pop(0))
        return request()

    run.around = save_meanwhile
    run.drainer.turn()
    assert whole_steps_in(run.directory) == [1]
    run.drain()
    assert whole_steps_in(run.directory) == [3]


def test_a_commit_that_keep_drops_just_after_the_listing_is_not_called_damaged(monkeypatch):
    run, later = TieredRun(monkeypatch, keep=1), [2]
    run.launch()
    run.save(1)

    def save_meanwhile(action, key, request):
        while later and action == "read" and key.endswith("step-1.json"):
            run.save(later.pop())
        return request()

    run.around = save_meanwhile
    run.drainer.turn()
    assert (later, run.drainer.damaged) == ([], {})
    run.drain()
    assert whole_steps_in(run.directory) == [2]


def test_a_copy_that_was_cut_short_goes_on_where_it_stopped(run):
    run.save(1, 2)

    def refuse_shards(action, key, request):
        run.is_down = run.is_down or (action == "put" and key.startswith("shards/"))
        return request()

    run.around, was = refuse_shards, run.around
    with pytest.raises(StorageError):
        run.drain()
    run.around, run.is_down = was, False
    assert (run.directory.used, steps_in(run.directory)) == (ONE_SAVE + ONE_CHANGE, [])
    run.requests.clear()
    run.new_drainer()
    run.drain()
    assert whole_steps_in(run.directory) == [1, 2]
    assert not [key for action, key in run.requests if action == "put" and key.startswith("packs/")]


def test_a_long_outage_with_restarts_loses_nothing_and_takes_bounded_room(monkeypatch):
    run = TieredRun(monkeypatch, keep=Keep(2, every=40))
    run.launch()
    run.save(1, 2)
    run.drain()
    run.is_down = True
    for step in range(3, 61):
        run.save(step)
        assert run.disks[0].used <= ONE_SAVE + 3 * ONE_CHANGE
        if step % 20 == 0:
            assert run.restart() == step
            with pytest.raises(StorageError):
                run.drain()
    assert max(len(disk.list("manifests")) for disk in run.disks) <= 8
    run.is_down = False
    run.drain()
    assert whole_steps_in(run.directory) == [40, 59, 60]


def test_a_full_disk_drops_the_oldest_pending_commit_and_never_a_milestone(monkeypatch, caplog):
    run = TieredRun(monkeypatch, keep=Keep(10, every=2))
    run.launch()
    run.disks[1].room = ONE_SAVE + 4 * ONE_CHANGE
    run.save(1, 2, 3, 4, 5, 6, 7)
    with pytest.raises(Full):
        run.save(8)
    assert steps_in(run.disks[0]) == [2, 4, 6, 7]
    assert "The local tier has no room" in caplog.text
    run.drain()
    run.save(8, 9)
    run.drain()
    assert whole_steps_in(run.directory) == [2, 4, 6, 7, 8, 9]


def test_a_restore_reads_its_own_disk_then_a_peer_then_the_directory(run):
    run.save(1)
    run.drain()

    def packs_read_from_directory():
        run.requests.clear()
        assert restored_step(run.manager) == 1
        return [key for _, key in run.requests if key.startswith("packs/")]

    assert not packs_read_from_directory()
    corrupt(run.disks[0])
    assert not packs_read_from_directory()
    corrupt(run.disks[0])
    corrupt(run.disks[1])
    assert packs_read_from_directory()
    for disk in run.disks:
        corrupt(disk, "shards")
    assert packs_read_from_directory()


def test_an_old_step_comes_from_the_directory_and_an_outage_is_no_damage(run):
    run.save(1, 2, 3)
    run.drain()
    run.is_down = True
    with pytest.raises(StorageError):
        restored_step(run.manager, 2)
    run.is_down = False
    assert restored_step(run.manager, 2) == 2


@pytest.mark.parametrize(("lost", "step"), [([0], 2), ([1], 2), ([0, 1], 1), ([0, 1, 2], 1)])
@pytest.mark.parametrize("again", [TieredRun.restart, TieredRun.launch])
def test_hosts_are_replaced_before_the_last_commit_has_drained(run, lost, step, again):
    run.save(1)
    run.drain()
    run.save(2)
    for index in lost:
        run.disks[index].objects.clear()
    assert again(run) == step
    run.save(3)
    run.drain()
    assert whole_steps_in(run.directory) == sorted({1, step, 3})


def test_a_tier_that_is_emptied_under_the_job_fills_again(run):
    run.save(1)
    run.drain()
    for disk in run.disks:
        disk.objects.clear()
    run.save(2)
    run.drain()
    assert whole_steps_in(run.directory) == [1, 2]
    assert run.restart() == 2


def test_a_peer_drains_for_a_host_that_is_gone(run):
    run.save(1)
    run.disks[0].objects = None
    run.new_drainer(absent=["disk0"])
    run.drain()
    assert whole_steps_in(run.directory) == [1]


def test_damage_on_the_way_never_reaches_the_directory_nor_costs_it_a_checkpoint(monkeypatch):
    run = TieredRun(monkeypatch, keep=1)
    run.launch()
    run.save(1)
    run.drain()
    run.save(2)
    for disk in run.disks:
        corrupt(disk)
    run.drain()
    assert [each.step for each in run.drainer.damaged] == [2]
    assert whole_steps_in(run.directory) == [1]


@pytest.mark.parametrize("change", ["another job", "another tier", "a rollback"])
def test_a_stale_tier_with_undrained_commits_is_set_aside(run, change):
    run.save(1)
    run.drain()
    run.save(8, 9)
    if change == "another job":
        without_tier(run, 2)
    elif change == "a rollback":
        fencing.claim_after(run.directory, fencing.latest(run.directory), "rollback")
    else:
        stale, run.disks = run.disks, [Objects("elsewhere")]
        run.launch()
        run.save(2)
        run.drain()
        run.disks = stale
    expected = steps_in(run.directory)
    assert run.launch() == max(expected, default=None)
    assert len(run.warnings) == len(run.aside) == 3
    assert whole_steps_in(run.aside[0]) == [1, 8, 9]
    run.drain()
    assert whole_steps_in(run.directory) == expected


def test_an_empty_directory_is_refused_while_commits_exist_only_on_the_tier(run):
    run.save(1)
    run.drain()
    run.save(2)
    mounted, run.directory.objects = run.directory.objects, {}
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"step 2.*mount it.*start afresh"):
            run.launch()
    run.directory.objects = mounted
    assert run.launch() == 2
    run.drain()
    assert whole_steps_in(run.directory) == [1, 2]


def test_an_emptied_directory_starts_afresh_if_all_had_arrived(run):
    run.save(1, 2, 3)
    run.drain()
    run.directory.objects.clear()
    assert run.launch() is None
    assert not run.aside
    assert not any(disk.used for disk in run.disks)


def test_the_disk_of_another_run_with_the_same_numbers_is_not_mixed_in(monkeypatch):
    runs = [TieredRun(monkeypatch), TieredRun(monkeypatch)]
    for each, steps in zip(runs, ([7, 8, 9], [1, 2]), strict=True):
        each.launch()
        each.save(*steps)
    foreign, run = runs
    run.disks[0] = foreign.disks[0]
    assert run.launch() == 2
    run.drain()
    assert whole_steps_in(run.directory) == [1, 2]


def test_a_newer_job_stops_this_one_however_often_it_restarts(run):
    run.save(1)
    run.drain()
    without_tier(run, 5, job=JobId("newer", ticket=fencing.take_ticket(run.directory)))
    run.restart()
    run.save(2)
    with pytest.raises(SupersededError):
        run.drain()
    with pytest.raises(SupersededError):
        run.save(3)
    with pytest.raises(SupersededError):
        run.restart()
    assert whole_steps_in(run.directory) == [1, 5]


def test_this_job_stops_an_older_one(monkeypatch):
    run = TieredRun(monkeypatch)
    older = JobId("older", True, fencing.take_ticket(run.directory))
    without_tier(run, 1, job=older)
    assert run.launch() == 1
    with pytest.raises(SupersededError):
        without_tier(run, 2, job=older)


def test_lineage_holds_when_the_claims_of_both_tiers_are_archived(run, monkeypatch):
    monkeypatch.setattr(fencing, "ARCHIVE_SIZE", 3)
    monkeypatch.setattr(fencing, "RECENT", 2)
    run.save(1)
    run.drain()
    long_gone = [dict(disk.objects) for disk in run.disks]
    for step in range(2, 14):
        run.is_down = step > 6
        assert (run.restart() if run.is_down else run.launch()) == step - 1
        run.save(step)
        if not run.is_down:
            run.drain()
    run.is_down, run.disks[2].objects = False, dict(long_gone[2])
    assert run.launch() == 13
    for step in range(14, 19):
        run.save(step)
        run.drain()
    assert not run.warnings
    assert whole_steps_in(run.directory) == [16, 17, 18]
    for store in run.directory, run.disks[0]:
        assert len([key for key in store.list("attempts") if key.endswith(".json")]) < 5
    for disk, objects in zip(run.disks, long_gone, strict=True):
        disk.objects = objects
    assert run.launch() == 18
    assert len(run.warnings) == 1


def test_what_is_pruned_from_the_directory_by_hand_stays_away(run):
    run.save(1, 2, 3)
    run.drain()
    run.directory.delete(min(run.directory.list("manifests")))
    run.launch()
    run.drain()
    assert steps_in(run.directory) == steps_in(run.disks[0]) == [2, 3]


def test_prune_spares_the_packs_that_an_older_commit_finds_in_the_directory(monkeypatch):
    run = TieredRun(monkeypatch, keep=None)
    monkeypatch.setattr(prune_command, "open_existing", lambda _: run.directory)
    run.launch()
    run.save(1, 2)
    run.drain()
    run.save(3, 4)
    run.drainer.turn()

    def prune_before_the_manifest(action, key, request):
        if action == "put" and key.endswith(".index"):
            prune_command.prune("directory", keep=1)
        return request()

    run.around = prune_before_the_manifest
    run.drain()
    assert whole_steps_in(run.directory) == [3, 4]
    assert run.directory.used == ONE_SAVE + 2 * ONE_CHANGE


def test_prune_frees_the_room_itself_once_the_drain_is_over(run, monkeypatch):
    monkeypatch.setattr(prune_command, "open_existing", lambda _: run.directory)
    run.save(1, 2, 3)
    run.drain()
    run.drainer.close(frees_all=True)
    prune_command.prune("directory", keep=1)
    assert run.directory.used == ONE_SAVE + ONE_CHANGE


def test_an_idle_drainer_lists_a_long_run_seldom_and_still_notices_a_newer_job(run, monkeypatch):
    monkeypatch.setattr("reknit.checkpoint.tiers.drainer._LISTED_IN_AN_IDLE_TURN", 1)
    run.save(1, 2, 3)
    run.drain()
    run.requests.clear()
    for _ in range(6):
        run.drainer.idle_turn()
    assert run.requests.count(("list", "manifests")) == 2
    without_tier(run, job=JobId("newer", ticket=fencing.take_ticket(run.directory)))
    with pytest.raises(SupersededError):
        run.drainer.idle_turn()


def test_scores_go_both_ways(run):
    run.save(1, 2)
    run.drain()
    first, second = (f"{key}.scores" for key in sorted(run.directory.list("manifests")))
    run.manager.store.put(first, b'{"loss": 1}')
    run.directory.put(second, b'{"loss": 2}')
    run.drain()
    assert all({first, second} <= store.objects.keys() for store in (run.directory, *run.disks))
