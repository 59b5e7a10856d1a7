"""A save and a restore of 1,000 sharded tensors on 100, 1,000 and 10,000 simulated ranks, eight to a host.

Rank 0's part, and all that the second host and its ranks do, is the real code, with every message encoded and
decoded. The other hosts send that host's messages, with their own ranks, boxes and hashes. Storage is a dict.
"""

import os
import time
import tracemalloc
from collections import Counter
from contextlib import contextmanager

import msgspec
import numpy as np
from msgspec.structs import replace

from benchmarks.common import Timings, verdict
from reknit.checkpoint.format import keys, shards
from reknit.checkpoint.format.manifest import CommitMetadata, ItemTable, Pack
from reknit.checkpoint.placement import OneLocation
from reknit.checkpoint.repository import fencing
from reknit.checkpoint.repository.assembly import Assembly
from reknit.checkpoint.repository.references import References
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.repository.retention import Keep
from reknit.checkpoint.restore.planner import LoadPlan
from reknit.checkpoint.restore.reader import Reader
from reknit.checkpoint.restore.selection import Selection
from reknit.checkpoint.save import items, sharing
from reknit.checkpoint.save.arena import Arena
from reknit.checkpoint.save.committer import Committer
from reknit.checkpoint.save.host_committer import HostCommitter
from reknit.checkpoint.save.messages import Assignment, CommitResult, HostPart, HostWritten, Written
from reknit.checkpoint.save.planner import Part
from reknit.checkpoint.save.snapshot import Snapshot
from reknit.checkpoint.save.writer import PackWriter
from reknit.state.box import Box
from reknit.state.inventory import Inventory
from reknit.state.tensor import ArrayTensor
from reknit.storage import Missing, RetryingStore, Store
from reknit.threads import gc_paused

SIZES = [int(each) for each in os.environ.get("BENCH_RANKS", "100 1000 10000").split()]
EACH, TENSORS, SHAPES, ROWS, REAL_HOST = 8, 1000, 8, 16, 1


class CountingStore(Store):
    location = "memory"

    def __init__(self):
        self.objects, self.requests, self.metadata_read = {}, 0, 0

    def put(self, key, data):
        self.requests += 1
        self.objects[key] = bytes(data)

    def create(self, key, data):
        self.requests += 1
        return self.objects.setdefault(key, data) is data

    def read(self, key, offset, length, scratch=None):
        self.requests += 1
        if key not in self.objects:
            raise Missing(key)
        data = memoryview(self.objects[key])[offset : offset + length]
        self.metadata_read += 0 if keys.is_pack(key) else len(data)
        return data

    def list(self, folder):
        found = {key: len(data) for key, data in self.objects.items() if key.startswith(f"{folder}/")}
        self.requests += 1 + len(found) // 1000  # A bucket gives 1,000 names for each request.
        return found

    def delete(self, key):
        self.requests += 1
        self.objects.pop(key, None)


def state_of(rank, size):
    inventory, dice = Inventory({"step": 0, "generator": rank}), np.random.default_rng(rank)
    for number in range(TENSORS):
        part = dice.random((ROWS, 512 + 64 * (number % SHAPES)), np.float32)
        whole, box = (ROWS * size, part.shape[1]), Box((ROWS * rank, 0), part.shape)
        inventory.put(f"model/layers.{number}.attention.weight", ArrayTensor(part, "sharded", whole, box))
    return inventory


def encoded(messages):
    return [msgspec.msgpack.encode(each) for each in messages]


def decoded(messages, kind):
    with gc_paused():
        return list(map(msgspec.msgpack.Decoder(kind).decode, messages))


class Job:
    def __init__(self, size):
        self.size, self.disk = size, CountingStore()
        self.hosts = [list(range(first, min(first + EACH, size))) for first in range(0, size, EACH)]
        self.store = RetryingStore(self.disk, 600)
        self.states = {rank: (state_of(rank, size), Arena()) for rank in self.hosts[REAL_HOST]}
        self.step = 0
        self.launch()

    def launch(self):
        self.attempt = fencing.claim(self.store, fencing.JobId(""))
        self.leader = Committer(OneLocation(self.store), Repository(self.store), Keep(last=2), self.size)
        self.leader.has_restored = True
        self.host = HostCommitter(OneLocation(self.store), REAL_HOST, self.hosts[REAL_HOST])

    @contextmanager
    def charged_to(self, who):
        started, requests = time.perf_counter(), self.disk.requests
        if self.traces and who == "leader":
            tracemalloc.start()
        yield
        if tracemalloc.is_tracing():
            self.costs["peak"] = max(self.costs["peak"], tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        self.costs[who] += time.perf_counter() - started
        self.costs[f"{who}'s requests"] += self.disk.requests - requests

    def save(self, changed=TENSORS, *, traces=False):
        self.costs, self.traces, self.step = Counter(), traces, self.step + 1
        commit, snapshots = keys.Commit(self.attempt, self.step, self.step), {}
        for state, _ in self.states.values():
            for name in sorted(state.tensors)[:changed]:
                state.tensors[name].array += 1

        with self.charged_to("ranks"), gc_paused():
            for rank, (state, arena) in self.states.items():
                snapshots[rank] = Snapshot(items.collect(state), arena, rank, self.size)
            parts = encoded(Part(each.describe(), CommitMetadata()) for each in snapshots.values())
        with self.charged_to("host"):
            part = self.host.describe(decoded(parts, Part))
        outlines = encoded(self.part_of(host, part) for host in range(len(self.hosts)))
        self.costs["received"] = sum(map(len, outlines))
        with self.charged_to("leader"):
            answers = encoded(self.leader.plan(self.step, decoded(outlines, HostPart), only_if_changed=False))
        assignments = decoded(answers, Assignment)
        with self.charged_to("host"):
            plans = self.host.plan(assignments[REAL_HOST])
        with self.charged_to("ranks"):
            written = encoded(
                PackWriter(self.store, keys.writer(rank, None, REAL_HOST), commit).write(
                    snapshot, snapshot.first_chunks(plan.to_write), lambda nbytes: None
                )
                for (rank, snapshot), plan in zip(snapshots.items(), plans, strict=True)
            )
        with self.charged_to("host"):
            own = self.host.write_shard(commit, decoded(written, Written))
        self.costs["packs"] = sum(len(each.packs) for each in decoded(written, Written))
        reports = encoded(self.written_by(host, commit, own, each) for host, each in enumerate(assignments))
        with self.charged_to("leader"):
            results = encoded(self.leader.commit(commit, decoded(reports, HostWritten)))
        for host, result in enumerate(decoded(results, CommitResult)):
            if host == REAL_HOST:
                with self.charged_to("host"):
                    self.host.finish(result)
            else:
                for shard in result.cleanup.shards:
                    for key in References(self.disk).objects_of(shard):
                        self.disk.delete(key)
        return self.costs

    def box_of(self, host, box):
        return Box((ROWS * self.hosts[host][0], 0), (ROWS * len(self.hosts[host]), box.shape[1]))

    def part_of(self, host, real):
        if host == REAL_HOST:
            return real
        layouts = [
            replace(
                each,
                divisions=tuple(replace(d, boxes=(self.box_of(host, d.boxes[0]),)) for d in each.divisions),
            )
            for each in real.outline.distinct_layouts
        ]
        digests = [
            os.urandom(16) if layouts[number].divisions or layouts[number].variants > 1 else digest
            for digest, number in zip(real.outline.digests, real.outline.layouts, strict=True)
        ]
        outline = replace(real.outline, digests=digests, distinct_layouts=layouts)
        return HostPart(self.hosts[host], outline, real.notes, os.urandom(16).hex())

    def written_by(self, host, commit, real, assignment):
        """Store a host's packs and its shard, without their pieces, since rank 0 reads no piece."""
        if host == REAL_HOST:
            return real
        names = [keys.writer(rank, None, host) for rank in self.hosts[host]]
        packs = {commit.pack_key(name, index): Pack(1, {}) for name in names for index in range(3)}
        tables = {each: ItemTable({}, packs) for each in set(assignment.stored_for) - {sharing.NOT_STORED}}
        shard, data = shards.encode(commit.shard_key(host), self.hosts[host], tables)
        regions = [region for section in real.shard.sections for region in section.regions]
        shard.sections[-1].regions = [(shape, self.box_of(host, box)) for shape, box in regions]
        self.disk.objects |= dict.fromkeys(packs, b"0") | {shard.key: data}
        return replace(real, shard=shard)

    def restore(self):
        """Return the seconds that a rank takes, and the bytes of metadata that it reads."""
        rank, repository = self.hosts[REAL_HOST][-1], Repository(self.store)
        state, commit = state_of(rank, self.size), repository.commits()[-1]
        started, before = time.perf_counter(), self.disk.metadata_read
        with gc_paused():
            repository.remember(root := repository.root(commit))
            assembly = Assembly(self.store, root)
            reader = Reader(self.store, manifest := assembly.read_for(rank, self.size))
            selection = Selection(only="model")
            plan = LoadPlan(manifest, reader, state, selection, rank, self.size, assembly.variants_of)
            plan.check("memory")
            assembly.cover(plan.targets.values())
            reader.fill(plan.targets.values())
        seconds = time.perf_counter() - started
        for name, saved in self.states[rank][0].tensors.items():
            assert np.array_equal(state.tensors[name].array, saved.array)
        return seconds, self.disk.metadata_read - before


def measure(size):
    job, timings = Job(size), Timings()
    job.save()
    for _ in range(3):
        for name, value in job.save().items():
            timings[name].append(value)
    figures = {name: timings.median(name) for name in timings}
    traced, few = job.save(traces=True), [job.save(TENSORS // 10) for _ in range(3)][-1]  # Past `keep`.
    restores = [job.restore() for _ in range(3)]
    job.launch()
    first = job.save()
    return {
        "rank 0's work for a save, s": figures["leader"],
        "the same in the first save after a restart, which sweeps, s": first["leader"],
        "its requests then": first["leader's requests"],
        "rank 0's memory for it, with the messages, MB": (traced["peak"] + traced["received"]) / 1e6,
        "rank 0's requests": figures["leader's requests"],
        "a host's work for a save, s": figures["host"],
        "a rank's work for a save, s": figures["ranks"] / EACH,
        "a host's new packs": figures["packs"],
        "its requests, with its ranks'": figures["host's requests"] + figures["ranks's requests"],
        "a host's new packs if a tenth of the tensors change": few["packs"],
        "the host's requests then": few["host's requests"] + few["ranks's requests"],
        "a rank's work for a restore, s": float(np.median([seconds for seconds, _ in restores])),
        "the metadata that it reads, MB": restores[0][1] / 1e6,
    }


results = [measure(size) for size in SIZES]
print(f"{'ranks':62}", *(f"{size:9,}" for size in SIZES))
for name in results[0]:
    print(f"{name:62}", *(f"{each[name]:9.3g}" for each in results))
smallest, largest = results[0], results[-1]
verdict("rank 0's work for a save, s", largest["rank 0's work for a save, s"], at_most=2)
verdict("rank 0's memory, MB", largest["rank 0's memory for it, with the messages, MB"], at_most=500)
for name in "a rank's work for a save, s", "a rank's work for a restore, s", "the metadata that it reads, MB":
    verdict(f"{name}: {SIZES[-1]:,} ranks / {SIZES[0]:,}", largest[name] / smallest[name], at_most=2)
