"""What grows with the hosts and with the state: messages, the manifest, and rank 0's work on it."""

import os
import secrets

import msgspec

from benchmarks.common import Timings
from reknit.agent import protocol
from reknit.checkpoint.format import keys, manifest
from reknit.checkpoint.format.manifest import CommitMetadata, Item, Manifest, Pack, Piece
from reknit.checkpoint.save import planner
from reknit.cluster.membership import Member, Membership
from reknit.ipc.progress import Progress
from reknit.net.disks import Disk
from reknit.net.tasks import Cluster, Task
from reknit.threads import gc_paused

HOSTS, EACH, TENSORS, STATE = 1000, 8, 1000, 10e12
RANKS = HOSTS * EACH


def show(name, nbytes):
    print(f"{name:70} {nbytes:14,} bytes")


def messages():
    ips = [f"10.0.{host // 250}.{host % 250}" for host in range(HOSTS)]
    workers = {rank: protocol.WorkerStatus(Progress(10**6, 10**5, 1.5)) for rank in range(EACH)}
    members = {f"{ip}:7700": Member(["worker"] * EACH, ip, [40000] * (EACH + 1)) for ip in ips}
    disks = [Disk(f"{ip}:7700", ip, 40000) for ip in ips]
    samples = {
        "Heartbeat, from each host twice a second": protocol.Heartbeat(workers),
        "Start, to each host for each generation": protocol.Start(
            "0" * 16, 0, Membership("0" * 18, members, next(iter(members))), 1
        ),
        "SetStorageTopology, to each host for each generation": protocol.SetStorageTopology(disks, 0),
    }
    for name, message in samples.items():
        show(name, len(msgspec.msgpack.encode(message)))
    tasks = tuple(Task("worker", rank, ips[rank // EACH], 40000) for rank in range(RANKS))
    show("TF_CONFIG", len(Cluster(tasks, tasks[0]).to_json()))


def commit(name, ranks, tensors, rows):
    """Each rank holds `rows` pieces of each tensor, all of one size."""
    width = int(STATE * ranks / RANKS / (ranks * tensors * rows) / 4)
    parts, packs, timings = [], {}, Timings()
    for rank in range(ranks):
        items = {
            f"model/layers.{number}.attention.weight": Item(
                "float32",
                (ranks * rows, width),
                [Piece((rank * rows + row, 0), (1, width), secrets.token_hex(16)) for row in range(rows)],
                placement="sharded",
            )
            for number in range(tensors)
        }
        parts.append(planner.Part(items, dict.fromkeys(items, 0), CommitMetadata()))
        hashes, each = [piece.hash for item in items.values() for piece in item.pieces], (4 << 20) // width
        for index in range(0, len(hashes), each):
            spans = {
                piece: (n * width * 4, width * 4) for n, piece in enumerate(hashes[index : index + each])
            }
            packs[keys.Commit(1, 1, 1).pack_key(f"r{rank}h{rank // EACH}", index)] = Pack(16 << 20, spans)
    with timings.of("plan"), gc_paused():
        items = planner.merge_items(parts, len(parts))
        planner.assign_writers(parts, planner.hashes_in(items))
        data = manifest.encode(Manifest(1, 1, 1, 1, 0.0, ranks, False, CommitMetadata(), items, packs))
    pieces = ranks * tensors * rows
    show(f"{name}: a rank's table of contents", len(msgspec.msgpack.encode(parts[0])))
    show(f"{name}: manifest for each piece of {width * 4:,} bytes", len(data) // pieces)
    print(f"{name}: rank 0 plans and encodes {pieces / timings.median('plan'):,.0f} pieces a second")


print(f"{HOSTS:,} hosts of {EACH} ranks, on {os.cpu_count()} cores")
messages()
commit("large pieces", 1000, 150, 1)
commit("every tensor sharded", 32, TENSORS, 8)
