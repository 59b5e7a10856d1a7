"""What one process sees of `Checkpoints`."""

import re
import threading

import numpy as np
import pytest

import reknit
from reknit import CheckpointError, Checkpoints, ConfigError, Keep, StateError, SupersededError
from reknit.checkpoint.repository.repository import Repository
from reknit.storage import open_store
from reknit.storage.local import LocalStore

from support.checkpoints import files, noise, restore, save, save_steps, stored_bytes


def test_a_new_directory_has_nothing_and_reading_leaves_no_trace(directory):
    checkpoints = Checkpoints(directory)
    assert checkpoints.restore({"w": noise(0)}) is None
    assert checkpoints.committed() == []
    assert not directory.exists()


def test_save_returns_before_the_commit_with_the_state_at_the_call(directory, monkeypatch):
    may_write, put = threading.Event(), LocalStore.put
    monkeypatch.setattr(LocalStore, "put", lambda *arguments: may_write.wait() and put(*arguments))
    state = {"w": noise(1), "seen": [1]}
    with Checkpoints(directory) as checkpoints:
        checkpoints.save(1, state)
        state["w"][:] = 0
        state["seen"].append(2)
        assert checkpoints.committed() == []
        may_write.set()
        assert checkpoints.restore(state) == 1
    assert np.array_equal(state["w"], noise(1))
    assert state["seen"] == [1]


def test_a_change_in_place_is_saved(directory):
    state = {"w": noise(0, 100_000)}
    with Checkpoints(directory) as checkpoints:
        checkpoints.save(1, state)
        state["w"][-1] = 7
        checkpoints.save(2, state)
        state["w"][-1] = 0
        checkpoints.restore(state)
    assert state["w"][-1] == 7


def test_latest_is_the_last_commit_and_not_the_highest_step(directory):
    save_steps(directory, [10, 30])
    save_steps(directory, [20, 10])
    assert Checkpoints(directory).committed() == [30, 20, 10]
    assert restore(directory, {"w": noise(0)}) == 10
    assert restore(directory, {"w": noise(0)}, step=30) == 30
    with pytest.raises(CheckpointError, match="no checkpoint of step 7"):
        restore(directory, {"w": noise(0)}, step=7)


def test_pruning_leaves_the_users_files(directory):
    theirs = [
        directory / name for name in ("data.bin", "packs/mine.pack", "manifests/1.json", "packs/a.partial-0")
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    save_steps(directory, range(5), keep=2)
    assert Checkpoints(directory).committed() == [3, 4]
    assert len(files(directory, "packs")) == 2 + 2
    assert all(path.exists() for path in theirs)


def test_the_newest_checkpoint_without_nan_is_kept(directory):
    with Checkpoints(directory, keep=1) as checkpoints:
        for step, value in enumerate([1, 2, np.nan, np.nan, np.nan]):
            checkpoints.save(step, {"w": np.array([value], np.float32)})
    assert checkpoints.committed() == [1, 4]


def test_milestones_and_the_best_are_kept_across_jobs(directory):
    for steps in range(1, 6), range(6, 12):
        with Checkpoints(directory, keep=Keep(last=1, every=5, best="loss")) as checkpoints:
            for step in steps:
                checkpoints.save(
                    step, {"w": noise(step)}, metrics={"loss": np.nan if step == 7 else abs(step - 3)}
                )
    assert checkpoints.committed() == [3, 5, 10, 11]
    assert restore(directory, {"w": noise(0)}, step="best") == 3


def test_the_older_of_two_jobs_stops(directory):
    older, newer = Checkpoints(directory, keep=1), Checkpoints(directory, keep=1)
    for checkpoints, step in (older, 1), (newer, 2):
        checkpoints.save(step, {"w": noise(step)})
        checkpoints.wait()
    older.save(3, {"w": noise(3)})
    with pytest.raises(SupersededError, match="newer job has taken over"):
        older.wait()
    state = {"w": noise(0)}
    assert restore(directory, state) == 2
    assert np.array_equal(state["w"], noise(2))


def test_a_job_overtaken_during_its_commit_prunes_nothing(directory, monkeypatch):
    older, put = Checkpoints(directory, keep=1), LocalStore.put
    older.save(1, {"w": noise(1)})
    older.wait()

    def overtaken_put(store, key, data):
        if key.endswith("step-2.json"):
            (directory / "attempts/000002.json").touch()
        put(store, key, data)

    monkeypatch.setattr(LocalStore, "put", overtaken_put)
    older.save(2, {"w": noise(2)})
    with pytest.raises(SupersededError):
        older.wait()
    assert older.committed() == [1, 2]


def test_every_mismatch_is_listed_and_nothing_changes(directory):
    save(directory, {"same": noise(1), "shape": np.zeros(2), "type": np.zeros(2), "old": np.zeros(1), "n": 1})
    state = {"same": noise(2), "shape": np.zeros(3), "type": np.zeros(2, int), "new": np.zeros(1), "n": 2}
    with pytest.raises(StateError) as caught:
        restore(directory, state)
    assert re.findall(r"\n  (\w+):", str(caught.value)) == ["shape", "type", "new", "old"]
    assert np.array_equal(state["same"], noise(2))
    assert state["n"] == 2


def test_parts_are_chosen_skipped_renamed_and_reported(directory):
    save(directory, {"net": {"body": noise(1), "head": noise(2)}, "optimizer": noise(3)})
    state = {"model": {"body": noise(4), "head": noise(5, 7)}, "other": noise(6)}
    checkpoints = Checkpoints(directory)
    checkpoints.restore(state, only="model", skip=["model/head"], rename={"net": "model"})
    assert np.array_equal(state["model"]["body"], noise(1))
    report = checkpoints.report
    assert (report.loaded, report.renamed) == (["model/body"], {"net/body": "model/body"})
    assert (report.untouched, report.unused) == (["model/head", "other"], ["net/head", "optimizer"])
    with pytest.raises(StateError, match="Did you mean `model`"):
        checkpoints.restore(state, only="modle")


def test_frozen_tensors_are_written_once_and_storage_stays_bounded(directory):
    state = {f"layer{index:03}": noise(index, 30_000) for index in range(200)}
    total = sum(array.nbytes for array in state.values())
    with Checkpoints(directory, keep=3) as checkpoints:
        for step in range(100):
            for name in list(state)[::10]:
                state[name] += 1
            before = set(files(directory, "packs")) if step else None
            checkpoints.save(step, state)
            checkpoints.wait()
            if step:
                assert (
                    sum(pack.stat().st_size for pack in set(files(directory, "packs")) - before)
                    <= 0.15 * total
                )
            assert stored_bytes(directory) <= 1.4 * total
        fresh = {name: np.zeros_like(array) for name, array in state.items()}
        checkpoints.restore(fresh)
    assert all(np.array_equal(fresh[name], state[name]) for name in state)


def test_storage_stays_bounded_when_tensors_freeze_one_by_one(directory):
    state = {f"layer{index:02}": noise(index, 20_000) for index in range(60)}
    with Checkpoints(directory, keep=1) as checkpoints:
        for step in range(60):
            for name in list(state)[step:]:
                state[name] += 1
            checkpoints.save(step, state)
    assert stored_bytes(directory) <= 4 * sum(array.nbytes for array in state.values())


def test_a_pack_that_was_deleted_is_not_referred_to_again(directory):
    with Checkpoints(directory) as checkpoints:
        checkpoints.save(1, {"w": noise(1)})
        checkpoints.wait()
        files(directory, "packs")[0].unlink()
        checkpoints.save(2, {"w": noise(1)})
        assert checkpoints.restore({"w": noise(0)}) == 2


def test_follow_yields_the_newest_and_then_each_new_step(directory):
    save_steps(directory, [1, 2])
    steps = Checkpoints(directory).follow(every=0.01, timeout=0.1)
    assert next(steps) == 2
    save_steps(directory, [3])
    assert list(steps) == [3]


def test_a_script_that_never_waits_still_commits(launch, directory):
    launch.python("-c", f"import reknit; reknit.Checkpoints({str(directory)!r}).save(4, {{'a': 1}})").finish()
    assert Checkpoints(directory).committed() == [4]


@pytest.mark.parametrize("step", [-1, 1.5, "3", True, None])
def test_a_step_is_a_whole_number(directory, step):
    with pytest.raises(ConfigError, match="whole number"):
        save(directory, {}, step)


def test_every_error_is_a_reknit_error():
    errors = [getattr(reknit, name) for name in reknit.__all__ if name.endswith("Error")]
    assert len(errors) == 8
    assert all(issubclass(error, reknit.ReknitError) for error in errors)


def test_a_best_metric_that_never_comes_is_pointed_out(directory, caplog):
    with Checkpoints(directory, keep=Keep(1, best="val_loss")) as checkpoints:
        for step in range(4):
            checkpoints.save(step, {}, metrics={"val/loss": 1})
    assert caplog.text.count("Did you mean `val/loss`") == 1


def test_a_stale_listing_on_another_thread_damages_nothing(directory, monkeypatch):
    save_steps(directory, [1, 2])
    repository = Repository(open_store(directory))
    older, newer = repository.commits()
    monkeypatch.setattr(repository.store, "list", lambda folder: {older.key: repository.size_of(older)})
    repository.commits()
    assert len(repository.summaries([older, newer])) == 2
