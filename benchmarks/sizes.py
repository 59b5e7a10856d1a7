"""The messages of a job of 1,000 hosts."""

import msgspec

from reknit.agent import protocol
from reknit.cluster.membership import Member, Membership
from reknit.ipc.progress import Progress
from reknit.net.disks import Disk
from reknit.net.tasks import Cluster, Task

HOSTS, EACH = 1000, 8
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


print(f"{HOSTS:,} hosts of {EACH} ranks")
messages()
