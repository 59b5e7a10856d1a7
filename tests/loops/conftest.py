import gc

import pytest


@pytest.fixture(autouse=True)
def _small_heap(quick_loader_exit):
    """Each run searches the heap, and a test enters dozens. This hides the libraries' objects from that."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="module")
def _no_garbage_left():
    """Each test freezes the garbage of the one before, which would otherwise be freed in some later file."""
    yield
    gc.collect()
