"""A survivor copies the tensors that step records have left out, if it still has them as they were."""

from collections.abc import Iterable

from reknit.checkpoint.memory.buffer import SharedBuffer
from reknit.checkpoint.memory.copier import CopyPlan
from reknit.checkpoint.memory.layout import NOT_COPIED, SnapshotId, Trailer
from reknit.checkpoint.save.items import WriteItem
from reknit.state.box import Shape
from reknit.state.host_memory import available_memory

PieceKey = tuple[str, Shape, bytes]
"""A tensor's name, where the piece starts in it, and the piece's fingerprint."""


def rescued_pieces(rescue: Trailer) -> dict[PieceKey, tuple[int, bytes]]:
    """Return the offset and the hash of each piece that a survivor has copied."""
    return {
        (name, extent.start, rescue.fingerprints[at]): (extent.offset, rescue.hashes[at])
        for name, _, extents in rescue.pieces()
        for extent, at in extents
    }


def rescue(
    tensors: dict[str, WriteItem], name: SnapshotId, records: list[Trailer], buffer: SharedBuffer
) -> None:
    """Copy the live tensors into the buffer, and keep them only if they are what the `records` describe.

    The copy is compared, and not the tensors, since the training thread may be changing those meanwhile.
    """
    plan = CopyPlan(tensors, None)
    if plan.nbytes < available_memory():
        copied = rescued_pieces(plan.copy_aside(tensors, buffer, name, records[0].label))
        if not all(each in copied for each in _left_out(records)):
            buffer.free()


def _left_out(records: list[Trailer]) -> Iterable[PieceKey]:
    return (
        (name, extent.start, record.hashes[at])
        for record in records
        for name, _, extents in record.pieces()
        for extent, at in extents
        if extent.offset == NOT_COPIED
    )
