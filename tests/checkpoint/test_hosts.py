"""Ranks on several hosts, each of which writes a shard of the manifest."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reknit import Checkpoints, PeerError, StateError, StorageError
from reknit.checkpoint.repository import pruning
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.save.saver import Saver
from reknit.state.box import Box
from reknit.state.tensor import ArrayTensor
from reknit.storage import LocalStore

from support.checkpoints import files, flip_bit, noise, on_ranks, restore, save, save_steps, stored_bytes
from support.processes import ROOT

pytestmark = pytest.mark.usefixtures("engine_tensors")

hosts = st.text("abc", min_size=1, max_size=6)
ROWS = 12


def rows_of(array, position, parts, mesh=0):
    first, last = position * len(array) // parts, (position + 1) * len(array) // parts
    part = array[first:last].copy()
    tensor = ArrayTensor(part, "sharded", array.shape, Box((first, 0), part.shape))
    tensor.mesh = mesh
    return tensor


def mixed(rank, size, step, scale=1):
    """A state with every placement, small and large, trained and frozen."""
    return {
        "sharded": rows_of(noise(step, (ROWS, 5)) * scale, rank, size),
        "frozen": rows_of(noise(50, (ROWS, 9000)) * scale, rank, size),
        "replicated": ArrayTensor(noise(step + 100, 30_000) * scale, "replicated"),
        "equal": noise(step + 200, 20_000) * scale,
        "own": noise([step, rank]) * scale,
        "pairs": noise([step, rank // 2], 20_000) * scale,
        "count": step * scale,
    }


def arrays(state):
    return {name: getattr(value, "array", value) for name, value in state.items()}


def assert_only_what_is_needed_is_stored(directory):
    repository = Repository(LocalStore(directory))
    loaded = [repository.load(commit) for commit in repository.commits()]
    needed = {key for each in loaded for key in (*each.packs, *(shard.key for shard in each.shards))}
    stored = {f"{folder}/{each.name}" for folder in ("packs", "shards") for each in files(directory, folder)}
    assert stored == needed


@settings(max_examples=25)
@given(hosts, hosts)
def test_a_run_goes_on_with_any_other_hosts_and_leaves_no_garbage(tmp_path_factory, before, after):
    directory = tmp_path_factory.mktemp("run")

    def train(ranks, steps):
        def work(rank):
            with Checkpoints(directory, keep=2) as checkpoints:
                state = mixed(rank, len(ranks), 0, 0)
                if found := checkpoints.restore(state, broadcast=["own", "pairs"]):
                    wanted = mixed(rank, len(ranks), found)
                    if len(ranks) != len(before):
                        wanted |= {name: mixed(0, 1, found)[name] for name in ("own", "pairs")}
                    np.testing.assert_equal(arrays(state), arrays(wanted))
                for step in steps:
                    checkpoints.save(step, mixed(rank, len(ranks), step))
                return found

        return on_ranks(ranks, work)

    assert not any(train(before, [1, 2]))
    assert train(after, [3, 4]) == [2] * len(after)
    assert Checkpoints(directory).committed() == [3, 4]
    assert_only_what_is_needed_is_stored(directory)


@pytest.mark.parametrize("ranks", ["aabb", "abcd", "abab"])
def test_what_hosts_share_or_leave_unchanged_is_stored_once(directory, ranks):
    def work(rank):
        with Checkpoints(directory, keep=None) as checkpoints:
            for step in range(1, 4):
                state = mixed(rank, 4, step)
                checkpoints.save(step, {name: state[name] for name in ("frozen", "replicated", "equal")})

    assert on_ranks(ranks, work) == [None] * 4
    assert stored_bytes(directory) == 4 * (ROWS * 9000 + 3 * (30_000 + 20_000))
    assert len(files(directory, "shards")) == 3 * len(set(ranks))


@pytest.mark.parametrize("ranks", ["aabb", "abab", "abcd"])
@pytest.mark.parametrize("differ", [False, True])
def test_two_meshes_each_get_their_own_tensor_back(directory, ranks, differ):
    def state(rank, scale):
        mesh = rank // 2 * 2
        return {"w": rows_of(noise(mesh * differ, (ROWS, 9000)) * scale, rank % 2, 2, mesh)}

    def work(rank):
        save(directory, state(rank, 1))
        restore(directory, restored := state(rank, 0))
        return np.array_equal(restored["w"].array, state(rank, 1)["w"].array)

    assert on_ranks(ranks, work) == [True] * 4
    assert stored_bytes(directory) == 4 * ROWS * 9000 * (1 + differ)
    if differ:
        with pytest.raises(StateError, match="differ between them"):
            restore(directory, {"w": noise(0, (ROWS, 9000))})
    else:
        restore(directory, whole := {"w": noise(7, (ROWS, 9000))})
        assert np.array_equal(whole["w"], noise(0, (ROWS, 9000)))


@pytest.mark.parametrize("ranks", ["aaaa", "aabb", "abab", "abcd"])
def test_the_reader_in_the_format_page_works(directory, ranks):
    def state(rank):
        mesh = rank // 2 * 2
        return mixed(rank, 4, 1) | {"halves": rows_of(noise(mesh, (ROWS, 9000)), rank % 2, 2, mesh)}

    on_ranks(ranks, lambda rank: save(directory, state(rank)))
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    exec(source, page := {})
    wanted = arrays(mixed(0, 1, 1)) | {"halves": noise(0, (ROWS, 9000))}
    del wanted["count"]
    np.testing.assert_equal({name: page["read_tensor"](directory, name) for name in wanted}, wanted)


def test_a_rank_reads_the_shards_that_it_needs_and_no_others(directory, monkeypatch):
    ranks, reads, read = "aabbccdd", Counter(), LocalStore.read

    def state(rank, scale):
        return {"w": rows_of(noise(1, (16, 5)) * scale, rank, 8), "own": noise(rank) * scale}

    on_ranks(ranks, lambda rank: save(directory, state(rank, 1)))
    monkeypatch.setattr(LocalStore, "read", lambda *args: (reads.update([args[1]]), read(*args))[1])
    assert on_ranks(ranks, lambda rank: restore(directory, state(rank, 0))) == [1] * 8
    assert [count for key, count in reads.items() if key.startswith("shards/")] == [4] * 4


@pytest.mark.parametrize("keep", [2, None])
def test_later_saves_list_no_packs_and_with_all_kept_no_manifests(directory, monkeypatch, keep):
    listed, list_folder = [], LocalStore.list
    monkeypatch.setattr(LocalStore, "list", lambda *args: (listed.append(args[1]), list_folder(*args))[1])

    def work(rank):
        with Checkpoints(directory, keep=keep) as checkpoints:
            for step in range(1, 7):
                checkpoints.save(step, mixed(rank, 4, step))
                checkpoints.wait()
                if step == 1 and rank == 0:
                    listed.clear()

    assert on_ranks("aabb", work) == [None] * 4
    assert set(listed) <= ({"attempts", "manifests"} if keep else {"attempts"})
    assert_only_what_is_needed_is_stored(directory)


def test_damage_to_one_hosts_shard_makes_all_fall_back(directory):
    for step in 1, 2:
        on_ranks("aabb", lambda rank, step=step: save(directory, {"w": noise([step, rank])}, step))
    flip_bit(files(directory, "shards")[-1], 20)
    assert on_ranks("aabb", lambda rank: restore(directory, {"w": noise(0)})) == [1] * 4


@pytest.mark.parametrize("folder", ["packs/000001-000001-s1r3", "shards/000001-000001-000001"])
def test_a_refusal_on_another_host_reaches_every_rank_and_leaves_nothing(directory, monkeypatch, folder):
    put = LocalStore.put

    def refuse(store, key, data):
        if key.startswith(folder):
            raise StorageError("Access is denied.")
        put(store, key, data)

    monkeypatch.setattr(LocalStore, "put", refuse)
    errors = on_ranks("aabb", lambda rank: save(directory, {"w": noise(rank)}))
    assert [type(error) for error in errors] == [StorageError] * 4
    assert not [*directory.glob("packs/*"), *directory.glob("shards/*"), *directory.glob("manifests/*")]


def test_a_rank_of_another_host_that_stops_in_a_save_is_named(directory, monkeypatch):
    finish = Saver._finish

    def stop_on_rank_3(saver, *arguments):
        if saver._group.rank == 3:
            raise SystemExit
        return finish(saver, *arguments)

    monkeypatch.setattr(Saver, "_finish", stop_on_rank_3)
    monkeypatch.setattr("reknit.checkpoint.save.saver.peer_timeout", lambda timeout: 1)
    errors = on_ranks("aabb", lambda rank: save(directory, {"w": noise(rank)}, timeout=1))
    assert all(isinstance(error, PeerError) and "Rank 3 did not" in str(error) for error in errors[:3])


def test_a_missing_part_is_found_across_hosts(directory):
    errors = on_ranks("abc", lambda rank: save(directory, {"w": rows_of(noise(0, (ROWS, 2)), rank, 4)}))
    assert all(isinstance(error, StateError) and "whole tensor" in str(error) for error in errors)


def test_what_a_host_failed_to_prune_goes_with_the_next_save(directory, monkeypatch):
    delete = LocalStore.delete

    def refuse_once(store, key):
        if key.startswith("packs/000001-000002-s1r2") and not refused:
            refused.append(key)
            raise StorageError("Access is denied.")
        delete(store, key)

    def work(rank):
        with Checkpoints(directory, keep=1) as checkpoints:
            for step in range(1, 5):
                checkpoints.save(step, {"w": noise([step, rank])})

    refused = []
    monkeypatch.setattr(LocalStore, "delete", refuse_once)
    assert on_ranks("aabb", work) == [None] * 4
    assert refused
    assert_only_what_is_needed_is_stored(directory)


def test_a_reused_pack_that_vanishes_during_a_save_prevents_the_commit(directory, monkeypatch):
    put = LocalStore.put

    def lose_the_frozen_pack(store, key, data):
        if key.startswith("packs/000001-000002"):
            files(directory, "packs")[0].unlink()
        put(store, key, data)

    with Checkpoints(directory) as checkpoints:
        monkeypatch.setattr(LocalStore, "put", lose_the_frozen_pack)
        for step in 1, 2:
            checkpoints.save(step, state := {"frozen": noise(0, 9000), "w": noise(step)})
        with pytest.raises(StorageError, match="has vanished"):
            checkpoints.wait()
        checkpoints.save(3, state)
    assert restore(directory, state) == 3


def test_prune_spares_what_a_commit_made_meanwhile_refers_to(directory):
    state = {"frozen": noise(0, 9000), "w": noise(1)}
    with Checkpoints(directory, keep=1) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.wait()
        [seen] = (repository := Repository(LocalStore(directory))).commits()
        checkpoints.save(2, state | {"w": noise(2)})
    pruning.remove(repository, pruning.find_garbage(repository, None, seen.order))
    assert restore(directory, state) == 2


@pytest.mark.slow
def test_what_was_kept_for_a_damaged_commit_goes_after_it(directory):
    save_steps(directory, [1, 2])
    flip_bit(files(directory, "manifests")[-1])
    save_steps(directory, range(3, 9))
    assert_only_what_is_needed_is_stored(directory)


def test_a_part_is_found_in_a_section_that_hosts_of_different_meshes_share(directory):
    def state(rank, position, scale):
        return {"w": rows_of(noise(0, (ROWS, 9000)) * scale, position, 2, rank // 2 * 2)}

    def work(rank):
        save(directory, state(rank, rank % 2, 1))
        restore(directory, swapped := state(rank, 1 - rank % 2, 0))
        return np.array_equal(swapped["w"].array, state(rank, 1 - rank % 2, 1)["w"].array)

    assert on_ranks("abbccd", work) == [True] * 6
