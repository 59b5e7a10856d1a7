"""Opens a checkpoint directory for this process, with what it knows of its job."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from reknit.arguments import parse_duration
from reknit.checkpoint.manager import CheckpointManager, JobContext
from reknit.checkpoint.placement import open_placement
from reknit.checkpoint.ps.client import ParameterServerClient
from reknit.checkpoint.replication.joint_reading import read_jointly
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.process_id import ProcessId
from reknit.checkpoint.repository.retention import Keep
from reknit.cluster.discovery import is_evaluator, join_group
from reknit.cluster.group import ControlGroup
from reknit.cluster.kvstore import RemoteKVStore
from reknit.ipc.context import WorkerContext, current_context
from reknit.ipc.messages import Durable, send_report
from reknit.state.inventory import RunPart
from reknit.storage import Location, RetryingStore, is_bucket, resolve
from reknit.worker.slurm_record import SlurmRecord


def open_manager(
    directory: Location,
    keep: int | Keep | None,
    timeout: float | str,
    worker: WorkerContext | None,
    *,
    solo: bool = False,
    run_parts: Mapping[str, RunPart] | None = None,
) -> CheckpointManager:
    """Open a directory. `worker` is None without an agent, and with `solo` this process works alone."""
    seconds, location = parse_duration(timeout, "timeout"), resolve(directory)
    disks = worker.disks if worker and worker.is_at(location) else None
    context = JobContext(
        job=_torchrun_job(),
        join_group=ControlGroup.solo if solo else lambda: join_group(seconds),
        expects_scores=is_evaluator() or bool(worker and worker.has_evaluator),
        ranks_on_host=1 if solo else int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
    )
    if worker:
        key = worker.key_of(location)
        # The agent took its ticket from one disk, which need not know what the others have seen.
        is_spread = disks and not disks.tier
        ticket = worker.history.ticket if worker.is_at(location) and not is_spread else 0
        context = context._replace(
            job=JobId(worker.job_id, bool(worker.restarts), ticket, worker.history.seed),
            open_servers=lambda: None if solo else _open_servers(worker, location, seconds),
            known_step=worker.history.committed.get(key),
            record=None if is_evaluator() else SlurmRecord.of(location),
            on_durable=lambda step: send_report(Durable(key, step)),
        )
    placement = open_placement(directory, seconds, disks)
    return CheckpointManager(placement, keep, context, run_parts=run_parts)


def disks_of_all_hosts(
    store: RetryingStore, manager: CheckpointManager
) -> AbstractContextManager[RetryingStore | None]:
    """Join a directory's parts on the job's hosts for a restore. It gives None if that is not needed."""
    worker, location = current_context(), store.location
    if not (worker and worker.ip) or is_bucket(location) or worker.is_at(location):
        return nullcontext()
    if manager.servers:
        return manager.servers.reading_jointly(store, worker.ip, worker.kvstore.secret)
    if manager.group.size == 1:
        return nullcontext()
    return read_jointly(store, manager.group, worker.ip, worker.kvstore.secret)


def _open_servers(worker: WorkerContext, location: str, timeout: float) -> ParameterServerClient | None:
    if worker.role != "chief":
        return None
    kvstore = RemoteKVStore(worker.kvstore, "the agent")
    return ParameterServerClient(kvstore, worker.servers, location, timeout, worker.is_at)


def _torchrun_job() -> JobId:
    """Name the job after torchrun's agent, if there is one. Unrelated jobs may share its run id."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    if restarts and (agent := ProcessId.of(os.getppid())):
        return JobId(f"torchrun {agent.namespace} {agent.pid} {agent.start_ticks}", restarts != "0")
    return JobId()
