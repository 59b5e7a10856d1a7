"""What the chief asks of parameter servers, and the rounds in which they answer."""

from typing import NamedTuple

import msgspec

from reknit.checkpoint.format.manifest import Item, Manifest
from reknit.checkpoint.memory.candidates import Offer, Route
from reknit.checkpoint.memory.layout import Label, SnapshotId
from reknit.cluster.group import RoundType
from reknit.state.box import Box, Shape


class HeldParts(msgspec.Struct):
    """The parts of one tensor that a server holds. In a file, their bytes follow each other."""

    dtype: str
    shape: Shape
    boxes: list[Box]


class Request(msgspec.Struct, tag=True):
    channel: str


class Open(Request):
    directory: str | None
    """None for the job's own, whose path may differ between hosts."""
    timeout: float


class Claim(Request):
    pass


class Export(msgspec.Struct):
    """A file on a server's host, into which TensorFlow has written that server's variables."""

    file: str
    shares: list[tuple[HeldParts, dict[str, str | None]]]
    """Each with its names, and their owners."""


class Copy(Request):
    """Begin a save, which goes on only at `SaveCopy`."""

    step: int
    export: Export


class SaveCopy(Request):
    pass


class Stored(NamedTuple):
    directory: str | None
    manifest: Manifest


class JoinDisks(Request):
    """Read another directory from the disks of all writers, if it is spread, until the next such request."""

    directory: str | None


class Fill(Request):
    """Write each box to a file in the scratch folder, numbered through all the shares."""

    activity: str
    shares: list[tuple[HeldParts, Item]]
    checkpoint: Stored | None = None
    snapshot: Route | None = None


class TakeSnapshot(Request):
    slot: int
    name: SnapshotId
    label: Label
    export: Export


class ListSnapshots(Request):
    pass


class CheckForNan(Request):
    route: Route


class SaveSnapshot(Request):
    step: int
    route: Route


class CloseSnapshots(Request):
    free: bool


class FailFast(Request):
    is_on: bool


class Tidy(Request):
    """Empty the scratch folder."""


class CheckReused(Request):
    """Read back the packs that the last save did not write."""


class Release(Request):
    """Give the memory of the last save's copy back."""


SnapshotRequest = TakeSnapshot | ListSnapshots | CheckForNan | CloseSnapshots
AnyRequest = (
    Open
    | Claim
    | Copy
    | SaveCopy
    | SaveSnapshot
    | JoinDisks
    | Fill
    | FailFast
    | Tidy
    | CheckReused
    | Release
    | SnapshotRequest
)

OPENED: RoundType[str, None] = RoundType(str, None)
FILLED: RoundType[str | None, None] = RoundType(str | None, None)
"""The report is the damage found."""
TIDIED: RoundType[None, None] = RoundType(None, None)
TAKEN: RoundType[float, None] = RoundType(float, None)
"""The report is the processor time of the last copy to the next host."""
LISTED: RoundType[list[Offer], None] = RoundType(list[Offer], None)


def request_key(server: int, number: int) -> str:
    return f"request/{server}/{number}"
