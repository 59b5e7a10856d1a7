"""Checkpoints that must survive: rot, a full disk, a forgotten rule, divergence and a listing that lags."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reknit import Checkpoints, Keep, StorageError
from reknit.storage import Full, LocalStore

from support.checkpoints import files, flip_bit, noise, on_ranks, restore, save_steps, stored_bytes
from support.processes import wait_until


def adapter_state(step, rank=0):
    return {"frozen": noise(rank, 100_000), "head": np.full(8, step)}


def frozen_pack(directory):
    return max(files(directory, "packs"), key=lambda path: path.stat().st_size)


def assert_all_are_whole(directory, steps):
    assert Checkpoints(directory).committed() == steps
    for step in steps:
        restore(directory, state := adapter_state(-1, 5), step=step)
        np.testing.assert_equal(state, adapter_state(step))


def test_a_reused_pack_is_repaired_while_the_job_runs(directory, caplog):
    with Checkpoints(directory) as checkpoints:
        checkpoints.save(1, adapter_state(1))
        checkpoints.wait()
        flip_bit(frozen_pack(directory), 100)
        checkpoints.save(2, adapter_state(2))
        wait_until(lambda: "written again from memory" in caplog.text)
        assert_all_are_whole(directory, [1, 2])


@pytest.mark.parametrize("harm", [lambda path: flip_bit(path, 100), lambda path: path.unlink()])
def test_reused_packs_are_checked_once_more_at_the_end(directory, monkeypatch, harm):
    monkeypatch.setattr("reknit.checkpoint.save.scrubber.Scrubber._check_slowly", lambda *_: None)
    with Checkpoints(directory) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, adapter_state(step))
        checkpoints.wait()
        harm(frozen_pack(directory))
    assert_all_are_whole(directory, [1, 2])


def test_each_rank_repairs_what_it_alone_holds(directory):
    def work(rank):
        with Checkpoints(directory) as checkpoints:
            for step in 1, 2:
                checkpoints.save(step, adapter_state(step, rank))
                checkpoints.wait()
                if step == 1:
                    flip_bit(min(directory.glob(f"packs/*-r{rank}-*")), 100)
        return rank

    def check(rank):
        restore(directory, state := adapter_state(-1, 5), step=1)
        return np.array_equal(state["frozen"], noise(rank, 100_000))

    assert on_ranks(2, work) == [0, 1]
    assert on_ranks(2, check) == [True, True]


def test_the_background_check_keeps_to_its_rate(directory, monkeypatch):
    reads, read = [], LocalStore.read
    monkeypatch.setattr("reknit.checkpoint.save.scrubber.BYTES_PER_SECOND", 1)

    def counted(store, key, offset, length, *scratch):
        if key.startswith("packs/") and length > 1:  # A save asks for one byte, to see that a pack is there.
            reads.append(key)
        return read(store, key, offset, length, *scratch)

    monkeypatch.setattr(LocalStore, "read", counted)
    checkpoints = Checkpoints(directory)
    for step in range(6):
        checkpoints.save(step, adapter_state(step))
        checkpoints.wait()
    wait_until(lambda: reads)
    assert len(reads) == 1
    checkpoints.close()


def test_the_first_save_after_a_restore_writes_only_what_changed(directory):
    for step in range(1, 6):
        with Checkpoints(directory, keep=2) as checkpoints:
            checkpoints.restore(adapter_state(0))
            checkpoints.save(step, adapter_state(step))
    assert stored_bytes(directory) < 401_000
    assert_all_are_whole(directory, [4, 5])


@pytest.fixture
def room_for(monkeypatch, directory):
    """Limits the directory to so many packs of `save_steps`."""

    def limit(packs):
        def put(store, key, data, put=LocalStore.put):
            if key.startswith("packs/") and len(list(directory.glob("packs/*"))) >= packs:
                raise Full("No space left.")
            put(store, key, data)

        monkeypatch.setattr(LocalStore, "put", put)

    return limit


def test_a_full_disk_costs_the_oldest_checkpoints_and_not_the_new_ones(directory, room_for, caplog):
    room_for(2)
    save_steps(directory, range(1, 7), keep=3)
    assert Checkpoints(directory).committed() == [5, 6]
    assert caplog.text.count("no room for another checkpoint, so step 1 was dropped") == 1


@pytest.mark.parametrize(
    ("keep", "left"), [(3, [1]), (None, [1, 2]), (Keep(3, every=1), [1, 2]), (Keep(3, best="loss"), [1, 2])]
)
def test_a_full_disk_never_costs_the_newest_a_milestone_or_the_best(directory, room_for, keep, left):
    room_for(len(left))
    with Checkpoints(directory, keep) as checkpoints:
        for step in *left, 9:
            checkpoints.save(step, {"w": noise(step)}, metrics={"loss": step})
        with pytest.raises(StorageError, match="No space left"):
            checkpoints.wait()
    assert checkpoints.committed() == left


def test_milestones_and_the_best_stay_until_a_rule_of_their_kind_says_otherwise(directory):
    def go_on(steps, keep):
        with Checkpoints(directory, keep) as checkpoints:
            for step in steps:
                checkpoints.save(step, {"w": noise(step)}, metrics={"a": abs(step - 14), "b": abs(step - 41)})
        return checkpoints.committed()

    assert go_on(range(1, 24), Keep(2, every=10, best="a")) == [10, 14, 20, 22, 23]
    assert go_on(range(24, 34), 1) == [10, 14, 20, 33]
    assert go_on(range(34, 36), 1) == [10, 14, 20, 35]
    assert restore(directory, {"w": noise(0)}, step="best") == 14
    assert go_on(range(36, 38), Keep(1, best="mistyped")) == [10, 14, 20, 37]
    assert go_on(range(38, 44), Keep(1, best="b")) == [10, 20, 41, 43]
    assert go_on([44], Keep(1, every=20)) == [20, 41, 44]


def test_what_was_kept_with_no_limit_stays_until_a_job_gives_one(directory):
    save_steps(directory, [1, 2], keep=None)
    save_steps(directory, range(3, 9))
    assert Checkpoints(directory).committed() == [1, 2, 6, 7, 8]
    save_steps(directory, [9], keep=3)
    assert Checkpoints(directory).committed() == [7, 8, 9]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_divergence_keeps_the_last_finite_checkpoint_whatever_the_masks(directory, dtype, value):
    state = {"mask": np.array([0, -np.inf]), "unset": np.array([np.nan]), "w": np.ones(4, dtype)}
    state["best"] = np.array([np.inf])
    with Checkpoints(directory, keep=2) as checkpoints:
        for step in range(1, 9):
            state["w"][2] = value if step > 4 else step
            checkpoints.save(step, state)
            state["best"][0] = 1
            if step == 4:
                checkpoints.wait()
                assert checkpoints.committed() == [3, 4]
    assert checkpoints.committed() == [4, 7, 8]


@settings(max_examples=15)
@given(st.randoms(use_true_random=True), st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_nothing_is_lost_to_listings_that_lack_things(tmp_path_factory, dice, launches):
    directory, step, list_all = tmp_path_factory.mktemp("run"), 0, LocalStore.list

    def list_some(store, folder):
        return {key: size for key, size in list_all(store, folder).items() if dice.random() < 0.5}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "list", list_some)
        for saves in launches:
            with Checkpoints(directory, Keep(2, every=3)) as checkpoints:
                assert checkpoints.restore(adapter_state(0)) == (step or None)
                for _ in range(saves):
                    checkpoints.save(step := step + 1, adapter_state(step))
    assert_all_are_whole(directory, sorted({*range(3, step, 3), step - 1, step}))


def test_a_score_that_the_listing_lacks_still_keeps_the_best(directory, monkeypatch):
    list_all = LocalStore.list
    monkeypatch.setattr(
        LocalStore, "list", lambda *args: {k: n for k, n in list_all(*args).items() if "scores" not in k}
    )
    with Checkpoints(directory, Keep(1, best="loss")) as checkpoints:
        checkpoints.save(1, {})
        checkpoints.wait()
        Checkpoints(directory).score(1, {"loss": 0})
        checkpoints.save(2, {})
    assert checkpoints.committed() == [1, 2]
