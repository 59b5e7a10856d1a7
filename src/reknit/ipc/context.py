"""What an agent tells a worker that it starts."""

import os

import msgspec

from reknit.ipc import runtime_dir
from reknit.net.channel import Endpoint
from reknit.net.disks import Disks
from reknit.net.snapshot_homes import SnapshotHomes


class LastFailure(msgspec.Struct, frozen=True):
    directory: str
    step: int
    """The last one that all ranks had finished."""
    has_raised: bool = False
    is_without_progress: bool = False
    """It came before the first step after a restart."""

    @property
    def may_come_again(self) -> bool:
        return self.has_raised or self.is_without_progress


class History(msgspec.Struct, frozen=True):
    """What a job's earlier generations mean for this one."""

    ticket: int = 0
    """The job's place among those that were started on its `--dir`, or 0 if it has none."""
    committed: dict[str, int] = {}
    """The last step that was committed or restored in each directory, by `WorkerContext.key_of`."""
    runs_left: dict[str, int] = {}
    """How many runs in each have ended. One that ends with its state already saved stores no sign of it."""
    first_save_within: float | None = None
    """Seconds, if failures have been coming sooner than saves."""
    last_failure: LastFailure | None = None
    has_run_out_of_memory: bool = False
    seed: str = ""
    uses_run: bool = False


class WorkerContext(msgspec.Struct, frozen=True):
    job_id: str
    restarts: int
    rank: int
    world_size: int
    directory: str | None
    kvstore: Endpoint
    gpus: list[int]
    """This process's share for TensorFlow, as positions among the visible GPUs."""
    host_kvstore: Endpoint | None = None
    """For rounds among this host's ranks. None on the host that serves `kvstore`."""
    disks: Disks | None = None
    role: str = "worker"
    """`rank` counts among those of the role."""
    servers: int = 0
    has_evaluator: bool = False
    history: History = History()
    grace: float = 120.0
    """The seconds from a preemption's signal to the kill: `--grace`, or less if the platform gives less."""
    snapshots: SnapshotHomes | None = None
    full_world_size: int | None = None
    """The ranks of a job with `--min-hosts` when it lacks no host. None if the size is fixed."""
    world_sizes: tuple[int, ...] = ()
    """Each number of ranks that such a job may have."""
    ip: str | None = None
    """Where the other hosts reach this one. None in a job of one host."""

    def is_at(self, location: str) -> bool:
        return bool(self.directory) and os.path.realpath(location) == os.path.realpath(self.directory or "")

    def last_failure_in(self, location: str) -> LastFailure | None:
        failure = self.history.last_failure
        return failure if failure and failure.directory == location else None

    def key_of(self, location: str) -> str:
        """Name a directory as this process sees it. The path of `--dir` may differ on a new host."""
        return f"{self.role} {self.rank} {'' if self.is_at(location) else location!a}"


def is_job_directory(key: str) -> bool:
    """Return whether a result of `WorkerContext.key_of` names `--dir`."""
    return key.endswith(" ''")


def current_context() -> WorkerContext | None:
    if not runtime_dir.current_runtime_dir():
        return None
    file = runtime_dir.files["context"]
    return msgspec.json.decode(os.pread(file, os.fstat(file).st_size, 0), type=WorkerContext)
