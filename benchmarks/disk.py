"""Saving to a local disk and restoring from it, the tools taking turns."""

import importlib.util
import os
import shutil
import threading

from benchmarks import peers
from benchmarks.common import ROUNDS, Timings, evict, gpt2_state, scratch
from reknit.checkpoint.format.manifest import PACK_BYTES
from reknit.storage import LocalStore, aligned_buffer
from reknit.threads import for_each


def write_packs(folder, nbytes, pack):
    """As many bytes as a save writes, in the same way, with no copy, hash or commit."""
    store = LocalStore(folder)
    for_each(lambda index: store.put(f"packs/{index}", pack), range(nbytes // PACK_BYTES), threads=8)


def read_packs(folder):
    """Those bytes again, in the way of a restore, with no hash and no copy into the state."""
    store, own = LocalStore(folder), threading.local()

    def read(key):
        if not hasattr(own, "scratch"):
            own.scratch = aligned_buffer(2 * PACK_BYTES)
        store.read(key, 0, PACK_BYTES, own.scratch)

    for_each(read, sorted(store.list("packs")), threads=8)


kinds = [peers.Reknit, peers.Safetensors, peers.Dcp, peers.DcpAsync]
kinds += [peers.TensorFlow] if importlib.util.find_spec("tensorflow") else []
with scratch() as folder:
    tools = list(peers.set_up(kinds, gpt2_state(), folder))
    nbytes = sum(tensor.nbytes for tensor in tools[0].state.values())
    pack = aligned_buffer(PACK_BYTES)
    pack[:] = os.urandom(PACK_BYTES)
    for round_ in range(-2, ROUNDS):
        if round_ <= 0:  # In the first two rounds the tools set up buffers, and reknit learns what changes.
            timings = Timings()
        for tool in tools[round_ % len(tools) :] + tools[: round_ % len(tools)]:
            tool.change()
            tool.clear()
            os.sync()
            with timings.of(f"durable, {tool.name}"):
                with timings.of(f"blocked, {tool.name}"):
                    tool.save()
                tool.wait()
            evict(tool.folder)
            with timings.of(f"restore, {tool.name}"):
                tool.restore()
        shutil.rmtree(folder / "bare", ignore_errors=True)
        os.sync()
        with timings.of("bare direct writes"):
            write_packs(folder / "bare", nbytes, pack)
        evict(folder / "bare")
        with timings.of("bare direct reads"):
            read_packs(folder / "bare")

timings.show()
timings.compare("blocked, reknit", "blocked, DCP async", 1)
timings.compare("durable, reknit", "bare direct writes", 0.9)
timings.compare("restore, reknit", "bare direct reads", 0.85)
timings.compare("durable, reknit", "durable, safetensors", 2)
if peers.TensorFlow in kinds:
    timings.compare("durable, reknit", "durable, tf.train.Checkpoint", 3)
timings.compare("restore, reknit", "restore, safetensors", 1.2)
timings.compare("restore, reknit", "restore, DCP", 2)
