"""Builds what a process starts with: torchrun's variables, `TF_CONFIG`, and its context."""

import os
from typing import NamedTuple

from reknit.agent.process.numa import bound_cores
from reknit.agent.protocol import Start
from reknit.agent.spec import WorkerSpec
from reknit.cluster.membership import Membership
from reknit.config.job import LONGEST_VARIABLE
from reknit.ipc.context import WorkerContext
from reknit.ipc.runtime_dir import CORES, SEED, TENSORFLOW_GPUS, USES_RUN
from reknit.net import addresses
from reknit.net.channel import Endpoint, derive
from reknit.net.disks import Disks
from reknit.net.snapshot_homes import SnapshotHomes
from reknit.net.tasks import Cluster, Task

# TensorFlow fails on this. With no value at all, each worker would train alone in silence.
_TOO_MANY_TASKS = "too many workers for one environment variable"


class HostServices(NamedTuple):
    """What this host's agent offers its workers."""

    disks: Disks | None
    snapshots: SnapshotHomes | None
    kvstore: Endpoint | None


def kv_secret(spec: WorkerSpec, generation: str) -> str:
    return derive(spec.nodes.secret, f"kvstore {generation}")


def context_of(spec: WorkerSpec, rank: int, start: Start, services: HostServices) -> WorkerContext:
    ranks, membership = spec.ranks, start.membership
    hosts = spec.nodes.meeting.size if spec.nodes.meeting else spec.nodes.size
    return WorkerContext(
        job_id=start.job_id,
        restarts=start.restarts,
        rank=ranks.instances[rank].position,
        world_size=ranks.world_size if rank < ranks.world_size else 1,
        directory=spec.job.dir,
        kvstore=Endpoint(
            membership.members[membership.leader].ip, start.kv_port, kv_secret(spec, membership.generation)
        ),
        gpus=[] if spec.hides_gpus(rank) else spec.gpus_of(rank, several=True),
        host_kvstore=services.kvstore,
        disks=services.disks,
        role=ranks.role_of(rank),
        servers=len(ranks.with_role("ps")),
        has_evaluator=ranks.evaluator is not None,
        history=start.history,
        grace=spec.job.real_grace,
        snapshots=None if ranks.is_auxiliary(rank) else services.snapshots,
        full_world_size=spec.job.full_world_size(hosts),
        world_sizes=spec.job.world_sizes(hosts),
        ip=membership.members[spec.nodes.own_id].ip if len(membership.members) > 1 else None,
    )


def environment_of(spec: WorkerSpec, rank: int, start: Start) -> dict[str, str]:
    own = {name: str(value) for name, value in _as_under_torchrun(spec, rank, start).items()}
    own |= {SEED: start.history.seed, USES_RUN: "1" if start.history.uses_run else ""}
    tf_config = _cluster(rank, start.membership).to_json()
    own["TF_CONFIG"] = tf_config if len(f"TF_CONFIG={tf_config}") <= LONGEST_VARIABLE else _TOO_MANY_TASKS
    if spec.gpus:
        share = ",".join(spec.gpus[index] for index in spec.gpus_of(rank, several=True))
        own["CUDA_VISIBLE_DEVICES" if spec.hides_gpus(rank) else TENSORFLOW_GPUS] = share
    defaults, local_rank = _defaults(spec, start.membership), spec.own_ranks.index(rank)
    if spec.job.torchrun.virtual_local_rank:
        own["LOCAL_RANK"] = "0"
        defaults["CUDA_VISIBLE_DEVICES"] = str(local_rank)  # For GPUs that nvidia-smi does not list.
    if rank in spec.own_workers and (cores := bound_cores(spec.job)):
        own[CORES] = ",".join(map(str, cores[spec.own_workers.index(rank) % len(cores)]))
    return defaults | dict(os.environ) | spec.job.environment | own


def _defaults(spec: WorkerSpec, membership: Membership) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(spec.threads_each)} if spec.threads_each else {}
    if not spec.job.torchrun.counts_workers:
        defaults["TF_NUM_INTRAOP_THREADS"] = str(spec.cores_each)
    defaults |= {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    defaults["PYTHONHASHSEED"] = "0"  # Or `list(set(labels))` would number the classes anew at a restart.
    if spec.shares_gpus:
        defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    # Left alone, gloo advertises what the host's name resolves to, and NCCL guesses.
    if spec.nodes.hosts and (interface := addresses.interface_of(membership.members[spec.nodes.own_id].ip)):
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return defaults


def _as_under_torchrun(spec: WorkerSpec, rank: int, start: Start) -> dict[str, object]:
    ranks, membership = spec.ranks, start.membership
    variables: dict[str, object] = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), ranks.world_size),
        "LOCAL_RANK": spec.own_ranks.index(rank),
        "LOCAL_WORLD_SIZE": len(spec.own_workers),
        "GROUP_RANK": membership.position_of(spec.nodes.own_id),
        "GROUP_WORLD_SIZE": membership.position_of(ranks.node_of(ranks.world_size - 1)) + 1,
        "ROLE_NAME": spec.job.torchrun.role,
        "MASTER_ADDR": membership.first.ip,
        "MASTER_PORT": membership.first.ports[-1],
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.job.max_restarts,
        "TORCHELASTIC_RUN_ID": spec.job.torchrun.run_id or start.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    if ranks.is_async or ranks.role_of(rank) == "evaluator":  # To PyTorch, it is a world of its own.
        variables |= {
            **dict.fromkeys(("RANK", "ROLE_RANK", "LOCAL_RANK", "GROUP_RANK"), 0),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"), 1),
            "ROLE_NAME": ranks.role_of(rank),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": addresses.free_ports(1)[0],
        }
    return variables


def _cluster(rank: int, membership: Membership) -> Cluster:
    if membership.ranks.role_of(rank) == "evaluator":
        return Cluster((), None, is_evaluator=True)
    tasks = tuple(
        Task(role, position, *membership.address_of(each))
        for each, (role, position, _) in enumerate(membership.ranks.instances)
        if role != "evaluator"
    )
    return Cluster(tasks, tasks[rank])
