"""The addresses of the private disks that a job's directory is spread over."""

import msgspec


class Disk(msgspec.Struct, frozen=True, array_like=True):
    host: str
    """As `--hosts` names it."""
    ip: str
    port: int


class Disks(msgspec.Struct, frozen=True):
    all: list[Disk]
    own: int | None
    """None on a host that holds no copies."""
    replicas: int
    secret: str
    tier: str | None = None
    """This host's folder, if the disks are a local tier before the directory and not the directory itself."""
