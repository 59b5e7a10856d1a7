"""What an agent tells a worker that it starts."""

import os
from pathlib import Path

import msgspec

from reknit.cluster.desk import current_desk
from reknit.cluster.wire import Invitation


class Disk(msgspec.Struct, frozen=True, array_like=True):
    host: str
    """As `--hosts` names it."""
    ip: str
    port: int


class Disks(msgspec.Struct, frozen=True):
    """The private disks that the job's directory is spread over."""

    all: list[Disk]
    own: int | None
    """None on a host that holds no copies."""
    replicas: int
    secret: str


class Assignment(msgspec.Struct, frozen=True):
    job_id: str
    restarts: int
    rank: int
    world_size: int
    directory: str | None
    board: Invitation
    gpus: list[int]
    """Positions among the visible GPUs."""
    disks: Disks | None = None
    role: str = "worker"
    """`rank` counts among those of the role."""
    servers: int = 0
    has_evaluator: bool = False

    def is_at(self, location: str) -> bool:
        return bool(self.directory) and os.path.realpath(location) == os.path.realpath(self.directory or "")


def current_assignment() -> Assignment | None:
    desk = current_desk()
    return msgspec.json.decode(Path(desk, "assignment").read_bytes(), type=Assignment) if desk else None
