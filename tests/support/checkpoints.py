"""Shorthands for making, damaging and inspecting checkpoints."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from inspect import isfunction
from unittest import mock

import numpy as np
import xxhash

import reknit
from reknit.cluster.group import ControlGroup, Host
from reknit.cluster.kvstore import MemoryKVStore


def noise(seed, size=1000):
    return np.random.default_rng(seed).random(size, dtype=np.float32)


def save(directory, state, step=1, **options):
    with reknit.Checkpoints(directory, **options) as checkpoints:
        checkpoints.save(step, state)


def save_steps(directory, steps, **options):
    with reknit.Checkpoints(directory, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, {"w": noise(step)})


def restore(directory, state, **options):
    return reknit.Checkpoints(directory).restore(state, **options)


def round_trip(directory, saved, into):
    save(directory, saved)
    assert restore(directory, into) == 1
    return into


def files(directory, folder):
    return sorted((directory / folder).iterdir())


def stored_bytes(directory):
    return sum(pack.stat().st_size for pack in files(directory, "packs"))


def flip_bit(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def rewrite_manifest(path, change):
    """Edit a manifest and give it a valid hash."""
    manifest = json.loads(path.read_bytes())["manifest"]
    change(manifest)
    body = json.dumps(manifest)
    path.write_text(f'{{"xxh3_128":"{xxhash.xxh3_128_hexdigest(body.encode())}","manifest":{body}}}')


def rewrite_table(directory, change):
    """Edit the one table of the newest commit, and give it valid hashes."""
    path = files(directory, "shards")[-1]
    table, sizes = path.read_bytes().splitlines(keepends=True)
    change(table := json.loads(table))
    line = f"{json.dumps(table)}\n".encode()
    path.write_bytes(line + sizes)

    def point_at_it(manifest):
        [shard] = manifest["shards"]
        shard["sections"][0]["table"] = [0, len(line), xxhash.xxh3_128_hexdigest(line)]
        shard["packs"][0] = len(line)

    rewrite_manifest(files(directory, "manifests")[-1], point_at_it)


def on_ranks(ranks, work):
    """Run `work(rank)` on threads that form a group. Returns each one's result or error.

    `ranks` is their number, or a letter for each that names its host.
    """
    hosts = "a" * ranks if isinstance(ranks, int) else ranks
    size, kvstore, local = len(hosts), MemoryKVStore(), threading.local()
    places = {name: Host(name, MemoryKVStore()) for name in hosts}

    def join_group(timeout):
        local.channel += 1
        return ControlGroup(kvstore, local.rank, size, str(local.channel), host=places[hosts[local.rank]])

    def run(rank):
        local.rank, local.channel = rank, 0
        try:
            return work(rank)
        except (reknit.ReknitError, SystemExit) as error:
            return error

    with (
        _restoring_torch(),
        mock.patch("reknit.worker.directory.join_group", join_group),
        ThreadPoolExecutor(size) as pool,
    ):
        return list(pool.map(run, range(size)))


@contextmanager
def _restoring_torch():
    """Undo the patches of runs. Those on threads end in any order, and so put back one another's."""
    loaders = sys.modules.get("torch.utils.data.dataloader")
    kinds = "_BaseDataLoaderIter", "_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"
    owners = [sys.modules["torch"].autograd, *(getattr(loaders, kind) for kind in kinds)] if loaders else []
    before = [
        (owner, name, each) for owner in owners for name, each in vars(owner).items() if isfunction(each)
    ]
    try:
        yield
    finally:
        for owner, name, each in before:
            setattr(owner, name, each)
