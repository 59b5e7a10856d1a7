from unittest import mock

import pytest

from reknit.state.inventory import Inventory
from reknit.state.tensor import ArrayTensor


@pytest.fixture(scope="module")
def engine_tensors():
    """Let a state hold the engine's own tensors, which can be sharded without a framework."""
    add = Inventory._add

    def add_or_put(inventory, name, value, replace):
        inventory.put(name, value) if isinstance(value, ArrayTensor) else add(inventory, name, value, replace)

    with mock.patch.object(Inventory, "_add", add_or_put):
        yield
