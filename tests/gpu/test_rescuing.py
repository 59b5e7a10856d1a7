"""A survivor's tensors are copied beside the device's queued work, and kept only if they are untouched."""

import pytest
import torch

from reknit.checkpoint.format.manifest import CommitMetadata
from reknit.checkpoint.memory.candidates import choose
from reknit.checkpoint.memory.layout import Label, SnapshotId
from reknit.checkpoint.memory.service import AgentBuffers
from reknit.checkpoint.memory.store import SnapshotStore
from reknit.checkpoint.save.items import WriteItem
from reknit.cluster.group import ControlGroup
from reknit.net.snapshot_homes import SnapshotHomes
from reknit.state.torch_tensors import wrap

from support.fake_cuda import FakeCuda

VALUES = [float(each) for each in range(30_000)]


def swap_two(weights):
    weights.data[[5, 9000]] = weights.data[[9000, 5]]


def rescued(weights, after_the_record):
    """Return the values that a restart would get, or None."""
    store = SnapshotStore(SnapshotHomes("a", [0], AgentBuffers().files(1)), ControlGroup.solo())
    label = Label("", 0, 1, 7, 0, CommitMetadata(), 0, False)
    store.record(SnapshotId(1, 7), label, {"weights": WriteItem(wrap(weights))}, can_split=False)
    after_the_record(weights)
    store.rescue()
    restored, found = torch.zeros(len(VALUES)), choose(list(store.buffers.offers()), None, None)[0]
    for each in found:
        source = store.buffers.source(each.route(0, 1, "a"))
        source.reader().fill([(source.manifest.items["weights"][0], wrap(restored))])
    store.close(free=True)
    return restored.tolist() if found else None


def test_on_a_device(device):
    def keep_busy(weights):
        if weights.is_cuda:
            torch.cuda._sleep(10**10)
            weights.zero_()  # As an optimizer's kernel behind a collective that is stuck.

    assert rescued(torch.tensor(VALUES, device=device), keep_busy) == VALUES
    assert rescued(torch.tensor(VALUES, device=device), swap_two) is None


def test_on_a_fake_device(monkeypatch):
    cuda = FakeCuda(monkeypatch)
    assert rescued(cuda.tensor(VALUES, 1), swap_two) is None
    stuck = cuda.tensor(VALUES, 1)
    assert rescued(stuck, lambda _: cuda.launch(lambda: pytest.fail("It waited for a collective."))) == VALUES
    assert cuda.contexts == {1}
