"""What ranks, hosts and rank 0 tell each other in a save."""

from collections.abc import Sequence

import msgspec

from reknit.checkpoint.format.keys import Commit
from reknit.checkpoint.format.manifest import CommitMetadata, Pack, Shard
from reknit.checkpoint.repository.pruning import Cleanup
from reknit.checkpoint.save.sharing import Outline


class HostPart(msgspec.Struct):
    ranks: list[int]
    outline: Outline
    notes: CommitMetadata
    content: str


class Assignment(msgspec.Struct):
    """One host's share of a save."""

    stored_for: Sequence[int] = ()
    """As in `Sharing`."""
    base: Commit | None = None
    """The commit whose packs it may reuse."""
    unchanged_since: Commit | None = None


class WritePlan(msgspec.Struct):
    """One rank's share of a save."""

    to_write: set[str]
    to_check: dict[str, Pack]


class Written(msgspec.Struct):
    packs: dict[str, Pack]
    non_finite: list[str]
    has_nan: bool


class HostWritten(msgspec.Struct):
    shard: Shard
    nbytes: int
    """Of all the pieces that the shard refers to."""
    new_bytes: int
    non_finite: set[str]
    has_nan: bool
    lost: str | None
    """A pack that has vanished since it was written, or was chosen for reuse."""
    has_leftovers: bool
    """The host could not delete all that the last commit displaced."""


class Saved(msgspec.Struct):
    commit: Commit
    nbytes: int
    """What this save wrote, on all ranks."""
    is_new: bool = True
    """False if `commit` is an earlier one, which already had this state."""


class CommitResult(msgspec.Struct):
    saved: Saved
    cleanup: Cleanup
