"""Several ranks and one checkpoint."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reknit import Checkpoints, ConfigError, PeerError, StateError
from reknit.state.box import Box
from reknit.state.tensor import ArrayTensor
from reknit.storage import LocalStore, Refused

from support.checkpoints import files, flip_bit, noise, on_ranks, restore, save, stored_bytes

pytestmark = pytest.mark.usefixtures("engine_tensors")


def restored_on(size, directory, make, **options):
    def work(rank):
        state = make(rank)
        restore(directory, state, **options)
        return state

    return on_ranks(size, work)


def test_each_rank_gets_its_own_and_equal_bytes_are_stored_once(directory):
    def state(rank):
        return {"same": noise(9, 100_000), "own": noise(rank), "n": rank} | (
            {"extra": noise(5)} if rank == 2 else {}
        )

    def blank(rank):
        return {name: value * 0 for name, value in state(rank).items()}

    assert on_ranks(3, lambda rank: save(directory, state(rank))) == [None] * 3
    assert stored_bytes(directory) < 420_000
    for rank, restored in enumerate(restored_on(3, directory, blank)):
        assert all(np.array_equal(restored[name], value) for name, value in state(rank).items())
    for restored in restored_on(2, directory, blank, broadcast=["own", "extra"]):
        assert np.array_equal(restored["own"], noise(0))


def test_tensors_that_differ_between_ranks_are_refused_at_another_size(directory):
    def state(rank, scale=1):
        statistics = {"running_mean": noise(rank) * scale, "best": float(rank * scale)}
        return {"expert": noise(rank) * scale, "same": noise(9) * scale, "norm": statistics}

    on_ranks(2, lambda rank: save(directory, state(rank)))
    for size in 1, 3:
        for error in restored_on(size, directory, lambda rank: state(rank, 0)):
            assert isinstance(error, StateError)
            assert re.search(r"differ between them:\n  expert\nNothing was changed.*`broadcast`", str(error))
    for restored in restored_on(3, directory, lambda rank: state(rank, 0), skip="expert"):
        assert np.array_equal(restored["norm"]["running_mean"], noise(0))


def test_a_tensor_of_one_rank_must_find_a_rank_at_another_size(directory):
    on_ranks(2, lambda rank: save(directory, {f"expert{rank}": noise(rank)}))
    with pytest.raises(StateError, match="no rank has them now:\n  expert1"):
        restore(directory, {"expert0": noise(7)})
    restore(directory, both := {"expert0": noise(7), "expert1": noise(7)})
    assert np.array_equal(both["expert1"], noise(1))


def test_one_drifted_number_of_a_large_state_is_named_at_once_and_never_mixed(directory, caplog):
    def work(rank):
        arrays = {"small": np.zeros(100), "large": np.zeros(9_000_000)}
        with Checkpoints(directory) as checkpoints:
            for step in range(3):
                arrays["small"][77] += step == 1 and rank == 2
                checkpoints.save(step, {n: ArrayTensor(array, "replicated") for n, array in arrays.items()})
        restore(directory, restored := {"small": np.ones(100)}, step=1, only="small")
        return np.array_equal(restored["small"], arrays["small"])

    assert on_ranks(3, work) == [True] * 3
    assert caplog.text.count("drifted apart: small on rank 2 differs from ranks 0, 1.") == 1


def test_every_rank_gets_the_same_kind_of_storage_error(directory, monkeypatch):
    def refuse(store, key, data):
        raise Refused("Access is denied.")

    monkeypatch.setattr(LocalStore, "create", refuse)
    assert [type(error) for error in on_ranks(2, lambda rank: save(directory, {}))] == [Refused] * 2


def test_replicated_tensors_are_split_among_the_ranks(directory):
    def state(scale):
        return {str(seed): ArrayTensor(noise(seed, 50_000) * scale, "replicated") for seed in range(6)}

    on_ranks(3, lambda rank: save(directory, state(1)))
    assert [pack.stat().st_size for pack in files(directory, "packs")] == [400_000] * 3
    [restored] = restored_on(1, directory, lambda rank: state(0))
    assert all(np.array_equal(restored[str(seed)].array, noise(seed, 50_000)) for seed in range(6))


def test_a_replicated_tensor_that_one_rank_alone_saves_is_whole(directory):
    big = noise(1, 5_000_000)
    on_ranks(2, lambda rank: save(directory, {} if rank else {"w": ArrayTensor(big, "replicated")}))
    assert np.array_equal(restored_on(1, directory, lambda rank: {"w": big * 0})[0]["w"], big)


def shard(array, axis, cuts, rank):
    first, last = list(itertools.pairwise([0, *sorted(cuts), array.shape[axis]]))[rank]
    part = array.take(range(first, last), axis)
    return ArrayTensor(part, "sharded", array.shape, Box((0, first) if axis else (first, 0), part.shape))


shardings = st.tuples(st.integers(0, 1), st.lists(st.integers(0, 7), max_size=3))


@settings(max_examples=30)
@given(shardings, shardings)
def test_any_sharding_loads_into_any_other(tmp_path_factory, before, after):
    directory, array = tmp_path_factory.mktemp("run"), noise(0, (7, 7))
    on_ranks(len(before[1]) + 1, lambda rank: save(directory, {"w": shard(array, *before, rank)}))
    states = restored_on(len(after[1]) + 1, directory, lambda rank: {"w": shard(array * 0, *after, rank)})
    assert np.array_equal(np.concatenate([state["w"].array for state in states], after[0]), array)


def test_a_missing_shard_fails_the_save(directory):
    errors = on_ranks(
        2, lambda rank: save(directory, {} if rank else {"w": shard(noise(0, (4, 4)), 0, [2], 0)})
    )
    assert all(isinstance(error, StateError) and "whole tensor" in str(error) for error in errors)


@pytest.mark.parametrize(("before", "differ"), [(1, True), (2, True), (1, False), (2, False)])
def test_generators_that_differed_still_differ_at_another_size(directory, before, differ):
    def state(rank):
        return {"g": np.random.default_rng(rank if differ else 0)}

    on_ranks(before, lambda rank: save(directory, state(rank)))
    draws = [each["g"].random() for each in restored_on(3, directory, state)]
    assert draws[0] == np.random.default_rng(0).random()
    assert len(set(draws)) == (3 if differ else 1)


def test_an_iterator_of_one_rank_cannot_be_resharded(directory):
    class Loader(list):
        def state_dict(self):
            return {"position": 3}

        def load_state_dict(self, state):
            pass

    on_ranks(2, lambda rank: save(directory, {"data": Loader(), "n": 1}))
    with pytest.raises(StateError, match="cannot be resharded"):
        restore(directory, {"data": Loader()})
    assert restore(directory, {"data": Loader()}, skip="data") == 1


def test_damage_on_one_rank_makes_all_fall_back(directory):
    for step in 1, 2:
        on_ranks(2, lambda rank, step=step: save(directory, {"w": noise([step, rank])}, step))
    flip_bit(files(directory, "packs")[-1])
    for rank, state in enumerate(restored_on(2, directory, lambda rank: {"w": noise(0)})):
        assert np.array_equal(state["w"], noise([1, rank]))


def test_a_mismatch_on_one_rank_changes_no_rank(directory):
    on_ranks(2, lambda rank: save(directory, {"w": noise(1)}))
    states = [{"w": noise(0)}, {"w": noise(0, 3)}]
    assert all(
        isinstance(error, StateError) for error in on_ranks(2, lambda rank: restore(directory, states[rank]))
    )
    assert np.array_equal(states[0]["w"], noise(0))


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_saves_is_named(directory, absent):
    results = on_ranks(3, lambda rank: rank == absent or save(directory, {}, timeout=2))
    del results[absent]
    assert all(isinstance(error, PeerError) and f"Rank {absent} did not" in str(error) for error in results)
    assert Checkpoints(directory).committed() == []


def test_ranks_at_different_steps_do_not_commit(directory):
    errors = on_ranks(2, lambda rank: save(directory, {}, step=rank))
    assert all(
        "Rank 1 wants to save step 1, while rank 0 wants to save step 0" in str(error) for error in errors
    )


def test_directories_that_are_not_shared_are_found_out(tmp_path):
    def assert_refused(work):
        assert all(
            isinstance(error, ConfigError) and "not shared: rank 1" in str(error)
            for error in on_ranks(2, work)
        )

    assert_refused(lambda rank: save(tmp_path / str(rank), {"w": noise(rank)}))
    save(tmp_path / "one", {"n": 1})
    assert_refused(lambda rank: restore(tmp_path / ["one", "none"][rank], {}))
    assert_refused(lambda rank: restore(tmp_path / ["none", "one"][rank], {}))


def test_ranks_that_are_not_connected_do_not_each_save_alone(directory, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="init_process_group"):
        save(directory, {})
    save(directory, {}, solo=True)
