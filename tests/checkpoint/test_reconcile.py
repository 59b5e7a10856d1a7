import pytest

from reknit import Checkpoints
from reknit.checkpoint.replication.reconcile import reconcile
from reknit.checkpoint.replication.store import SpreadStore
from reknit.storage import LocalStore

from support.checkpoints import files, noise, restore, save, save_steps


@pytest.mark.parametrize("listings_before", range(5))
def test_a_commit_that_another_job_makes_meanwhile_is_left_alone(directory, listings_before):
    save_steps(directory, [1, 2])
    newest, listings = files(directory, "manifests")[-1], []
    hidden = newest.rename(directory / "not yet")

    class Disk(LocalStore):
        def list(self, folder):
            if folder == "manifests":
                if len(listings) == listings_before:
                    hidden.rename(newest)
                listings.append(folder)
            return super().list(folder)

    reconcile(SpreadStore([Disk(directory)], ["a"], 0, replicas=1))
    assert Checkpoints(directory).committed() == [1, 2]


def test_what_only_a_leaving_disk_has_is_handed_over_at_once(directory, tmp_path):
    save_steps(directory, [1, 2])
    folders = [tmp_path / "stays", tmp_path / "stays too", directory]
    plans, newcomers, _ = reconcile(SpreadStore(list(map(LocalStore, folders)), list("abc"), 0, 2), donors=1)
    assert [each.name for each in files(folders[0], "packs")] == [
        each.name for each in files(directory, "packs")
    ]
    assert Checkpoints(folders[0]).committed() == [1, 2]
    assert ([len(each.fetch) for each in plans], newcomers) == ([0, len(files(directory, "packs"))], [0, 1])


def test_a_longer_shard_that_no_commit_names_does_not_replace_the_committed_one(directory, tmp_path):
    """A disk that was apart has used the same attempt number, and crashed before its first manifest."""
    save_steps(directory, [1])
    save(apart := tmp_path / "apart", {"w": noise(7), "more": noise(8)})
    files(apart, "manifests")[0].unlink()
    [shard] = files(directory, "shards")
    committed = shard.read_bytes()
    for disks in [apart, directory], [directory, apart]:
        reconcile(SpreadStore(list(map(LocalStore, disks)), ["a", "b"], 0, replicas=2))
        assert [files(each, "shards")[0].read_bytes() for each in disks] == [committed] * 2
    assert restore(directory, {"w": noise(0)}) == 1
