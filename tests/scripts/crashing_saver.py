"""Saves steps 2 and 3 in a child that kills itself at its Nth system call on storage, for every N."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

from reknit import Checkpoints
from reknit.checkpoint.save import snapshot

snapshot.PACK_BYTES, snapshot._PIECE_BYTES = 16_384, 8_192  # So that a small state has several packs.

template, scratch = map(Path, sys.argv[1:])


def state(step):
    return {"frozen": np.arange(2_500.0), "trained": np.full(2_500, float(step)), "step": step}


def die_at(limit):
    calls = itertools.count()

    def count(event, arguments):
        is_storage = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.scandir", "fsync")
        if is_storage and (event == "fsync" or str(scratch) in str(arguments[0])) and next(calls) == limit:
            os.kill(os.getpid(), signal.SIGKILL)

    fsync = os.fsync
    os.fsync = lambda fd: (count("fsync", ()), fsync(fd))
    sys.addaudithook(count)


with Checkpoints(template) as checkpoints:
    checkpoints.save(1, state(1))

for limit in itertools.count():
    shutil.rmtree(scratch, ignore_errors=True)
    shutil.copytree(template, scratch, copy_function=os.link)
    confirmations, confirm = os.pipe()
    if not (child := os.fork()):
        die_at(limit)
        with Checkpoints(scratch, keep=1) as checkpoints:
            for step in 2, 3:
                checkpoints.save(step, state(step))
                checkpoints.wait()
                os.write(confirm, b"x")
        os._exit(0)
    os.close(confirm)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    confirmed = 1 + len(os.read(confirmations, 9))
    os.close(confirmations)

    on_disk = [int(path.stem.rpartition("-")[2]) for path in sorted(scratch.glob("manifests/*.json"))]
    assert on_disk[-1] >= confirmed
    with Checkpoints(scratch, keep=1) as checkpoints:
        for step in on_disk:
            restored = state(0)
            restored["frozen"][:] = 0
            assert checkpoints.restore(restored, step=step) == step
            assert all(np.array_equal(restored[name], value) for name, value in state(step).items())
        checkpoints.save(4, {})
    assert [len(list((scratch / folder).iterdir())) for folder in ("packs", "shards", "manifests")] == [
        0,
        1,
        1,
    ]
    if status == 0:
        print(f"survived {limit} kills")
        break
    assert status == -signal.SIGKILL
