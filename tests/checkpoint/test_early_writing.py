"""Packs that keep changing are written while the state is still being copied."""

import threading

import numpy as np
import pytest

from reknit import Checkpoints, StorageError
from reknit.state.tensor import ArrayTensor
from reknit.storage import Full, LocalStore, Refused

from support.checkpoints import files, noise, on_ranks, restore, stored_bytes

pytestmark = pytest.mark.usefixtures("engine_tensors")

NUMBERS = 2**21
PIECE = 4 * NUMBERS


def state_of(*seeds):
    """Two tensors fill a pack."""
    return {f"w{index}": np.full(NUMBERS, seed, np.float32) for index, seed in enumerate(seeds)}


class Writes:
    def __init__(self):
        self.keys, self.errors, self.begun = [], [], threading.Event()


@pytest.fixture
def writes(monkeypatch):
    found, put = Writes(), LocalStore.put

    def record(store, key, data):
        if key.startswith("packs/"):
            found.keys.append(key)
            found.begun.set()
            if found.errors:
                raise found.errors.pop()
        put(store, key, data)

    monkeypatch.setattr(LocalStore, "put", record)
    return found


@pytest.fixture
def warm(directory, writes):
    """A run whose one large pack has changed from one save to the next."""
    with Checkpoints(directory, keep=1) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, state_of(step, -step))
        checkpoints.wait()
        writes.keys.clear()
        writes.begun.clear()
        yield checkpoints


def save_after_a_write_has_begun(checkpoints, state, writes, error=None):
    """The copy of a last, small tensor lasts until then."""

    class Late(ArrayTensor):
        def read(self, box, into):
            assert writes.begun.wait(30)
            if error:
                raise error
            super().read(box, into)

    checkpoints.save(3, state | {"z": Late(np.ones(4, np.float32))})
    checkpoints.wait()


def assert_restores(directory, state):
    found = state_of(0, 0)
    restore(directory, found, only=list(found))
    np.testing.assert_equal(found, state)


def test_a_pack_is_written_during_the_copy_and_only_once(directory, warm, writes):
    save_after_a_write_has_begun(warm, state_of(3, 4), writes)
    assert len(writes.keys) == 2
    assert_restores(directory, state_of(3, 4))


@pytest.mark.parametrize(("seeds", "pieces"), [((2, -2), 2), ((2, 7), 3), ((7, 7), 1)])
def test_a_wrong_guess_leaves_nothing_behind(directory, warm, writes, seeds, pieces):
    save_after_a_write_has_begun(warm, state_of(*seeds), writes)
    assert len(set(writes.keys)) == len(writes.keys)
    assert stored_bytes(directory) == pieces * PIECE + 16
    assert_restores(directory, state_of(*seeds))


def test_what_is_frozen_is_never_written_again(directory, writes):
    with Checkpoints(directory) as checkpoints:
        for step in range(4):
            checkpoints.save(step, state_of(1, 2))
    assert len(writes.keys) == 1


def test_an_early_write_that_finds_no_room_is_repeated(directory, warm, writes):
    (directory / "packs/000001-000001-r0-000009.pack").write_bytes(b"left over")
    writes.errors.append(Full("No space left on device."))
    save_after_a_write_has_begun(warm, state_of(3, 4), writes)
    assert_restores(directory, state_of(3, 4))


def test_an_early_write_that_fails_fails_the_save(directory, warm, writes):
    writes.errors.append(StorageError("Gave up."))
    with pytest.raises(StorageError, match="Gave up"):
        save_after_a_write_has_begun(warm, state_of(3, 4), writes)
    assert_restores(directory, state_of(2, -2))
    assert len(files(directory, "packs")) == 1


def test_a_copy_that_fails_does_not_lend_its_keys_to_the_next_save(directory, warm, writes):
    with pytest.raises(Refused):
        save_after_a_write_has_begun(warm, state_of(3, 4), writes, Refused("No."))
    warm.save(3, state_of(5, 6))
    warm.wait()
    assert len(set(writes.keys)) == len(writes.keys) == 2
    assert_restores(directory, state_of(5, 6))


def test_ranks_that_come_to_hold_the_same_store_it_once(directory):
    def work(rank):
        with Checkpoints(directory, keep=1) as checkpoints:
            for step in 1, 2, 3:
                seed = step + (10 * rank if step < 3 else 0)
                checkpoints.save(step, state_of(seed, -seed) | {"own": noise(rank, 4)})

    assert on_ranks("ab", work) == [None, None]
    assert stored_bytes(directory) == 2 * PIECE + 32
