"""Only this release writes a buffer, so damage comes without a new hash."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from reknit.checkpoint.format.manifest import CommitMetadata, Damage
from reknit.checkpoint.memory.candidates import Address
from reknit.checkpoint.memory.copier import CopyPlan
from reknit.checkpoint.memory.hosts import HostBuffers
from reknit.checkpoint.memory.layout import BODY, PASSED, Label, SnapshotId
from reknit.checkpoint.memory.service import AgentBuffers
from reknit.checkpoint.memory.source import SnapshotSource
from reknit.checkpoint.save.items import collect
from reknit.net.snapshot_homes import BufferKey, SnapshotHomes
from reknit.state.inventory import Inventory

from support.fuzzing import damaged, fuzz

NAME, KEY = SnapshotId(1, 1), BufferKey(0, 0)


def contents(buffers):
    source, found = SnapshotSource(NAME, [buffers.part(NAME, Address("here", KEY))], [], None), {}
    source.reader().fetch(source.manifest.packs, lambda name, data: found.setdefault(name, bytes(data)))
    return source.manifest, found


def test_a_damaged_buffer_gives_what_was_copied_or_counts_as_damage():
    files = dict(AgentBuffers().files(1))
    homes, path = SnapshotHomes("here", [0], [(KEY, files[KEY])]), Path(files[KEY])
    sources = collect(Inventory({"table": np.arange(40.0), "notes": {"a": 1}}))
    label = Label("run", 0, 1, 5, 0, CommitMetadata(), 0.0, may_be_last=False)
    CopyPlan(sources, None).copy(sources, HostBuffers(homes).local[KEY], NAME, label)
    sound, expected = path.read_bytes(), contents(HostBuffers(homes))

    def check(random):
        header, body = sound[:PASSED], sound[BODY:]
        if random.random() < 0.5:
            header = damaged(header, random)
        else:
            body = damaged(body, random)
        path.write_bytes(header[:BODY].ljust(BODY, b"\0") + body)
        buffers = HostBuffers(homes)
        assert [(each.name, each.label) for each in buffers.offers()] in ([], [(NAME, label)])
        with suppress(Damage):
            assert contents(buffers) == expected

    fuzz(check, 300)
