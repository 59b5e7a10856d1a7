"""Gives a resumed script the split of its data that the run began with, also if nothing has seeded it.

Another draw would move validation samples into training. A split that has copied its rows is refused.
"""

import sys
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from reknit.errors import StateError
from reknit.state.holder import Holder
from reknit.state.inventory import Inventory
from reknit.state.objects import as_tensor
from reknit.state.outlines import is_table
from reknit.state.values import is_plain
from reknit.units import MIB
from reknit.worker.loops import contents
from reknit.worker.loops.objects import attributes_of, is_part_of_a_loader
from reknit.worker.loops.passes import Place
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.session import Session

_DEEPEST = 3
_SAMPLED, _LARGEST_ROW = 32, 4 * MIB


class Splits:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._place: Place | None = None
        self._is_entered = False

    def holder(self, inventory: Inventory) -> Holder:
        return SavedPlace(lambda: self._place, self._restore)

    def enter(self, loader_parts: Mapping[str, Any]) -> None:
        """Note each `Subset` in the script's datasets and loaders, and put its saved indices back."""
        session, parts = self._session, dict[str, Any]()
        for name, each in loader_parts.items():
            parts |= _parts_in(each, name, _DEEPEST)
        subsets = {name: each for name, each in parts.items() if _is_a_subset(each)}
        columns = {key: one for name, each in parts.items() for key, one in _columns_of(each, name).items()}
        rows = {name: sample for name, each in columns.items() if (sample := _sample_of(each))}
        now = {name: np.array(each.indices) for name, each in subsets.items() if type(each.indices) is list}
        # Indices in order were chosen and not drawn, so other ones are an edit.
        now = {
            name: each for name, each in now.items() if each.dtype.kind == "i" and (np.diff(each) < 0).any()
        }
        # On another number of ranks, a subset may be that rank's share.
        if (saved := self._place) and session.is_resumed and saved["ranks"] == session.world_size:
            for name in rows.keys() & saved["rows"].keys() if saved["run"] == session.run_number else ():
                _check_rows(name, columns[name], rows[name], saved["rows"][name])
            then = {name: each for name, each in saved["indices"].items() if name in now}
            is_edited = any(each.shape != now[name].shape for name, each in then.items())
            if not is_edited and any((each != now[name]).any() for name, each in then.items()):
                session.note(
                    "The script has split its data anew. The run goes on with the split that it had."
                )
                for name, each in then.items():
                    subsets[name].indices[:], now[name] = each.tolist(), each
        place = {"indices": now, "rows": rows, "ranks": session.world_size, "run": session.run_number}
        self._place, self._is_entered = place if now or rows else None, True

    def _restore(self, place: Place | None) -> None:
        if not self._is_entered:
            self._place = place


def _parts_in(value: Any, name: str, depth: int) -> dict[str, Any]:
    """Return a loader's parts by name, also from within a dataset that adds a transform."""
    if not (depth and is_part_of_a_loader(value)):
        return {}
    found = {name: value}
    for key, each in attributes_of(value).items():
        found |= _parts_in(each, f"{name}.{key}", depth - 1)
    return found


def _is_a_subset(value: object) -> bool:
    return isinstance(value, sys.modules["torch.utils.data"].Subset)


def _columns_of(part: Any, name: str) -> dict[str, Any]:
    """Return the arrays, lists and tables that may have a row for each sample."""
    found = {} if _is_a_subset(part) else {f"{name}.{key}": each for key, each in attributes_of(part).items()}
    found |= {
        f"{key}[{at}]": one
        for key, each in found.items()
        if key.endswith(".tensors") and type(each) is tuple
        for at, one in enumerate(each)
    }
    return {
        key: each
        for key, each in found.items()
        if (type(each) is list or is_table(each) or contents.is_tensor(each))
        and getattr(each, "shape", None) != ()
    }


def _sample_of(column: Any) -> list[int]:
    """Return its length and the checksums of a few rows, if those tell the rows apart."""
    checksums = _checksums(column, range(0, len(column), 1 + len(column) // _SAMPLED))
    return [len(column), *checksums] if len(set(checksums)) == len(checksums) >= _SAMPLED // 4 else []


def _checksums(column: Any, places: Iterable[int]) -> list[int]:
    def checksum(row: Any) -> int:
        if not contents.is_tensor(row):
            return zlib.crc32(ascii(row).encode()) if is_plain(row) else 0
        with suppress(StateError):
            tensor = as_tensor(row)[1]
            return tensor.checksum() % 2**32 if tensor and 0 < tensor.nbytes <= _LARGEST_ROW else 0
        return 0

    if is_table(column):
        return [checksum(column.iloc[at : at + 1].to_numpy().tolist()) for at in places]
    return [checksum(column[at]) for at in places]


def _check_rows(name: str, column: Any, now: list[int], then: list[int]) -> None:
    """Raise if most rows have moved, and some have left. An edit leaves the others in their places."""
    if now[0] == then[0] and 2 * sum(a != b for a, b in zip(now, then, strict=True)) > len(then):
        still_there = set(then[1:]).intersection(_checksums(column, range(len(column))))
        if len(then) // 4 < len(still_there) < len(then) - 1:
            raise StateError(
                f"The script has split its data anew: `{name.partition(':')[2]}` has only some of the rows "
                "that it had, so training would see what was held out. Seed the split, or start the script "
                "with `reknit run`. Then go on in a new directory, with `init_from`."
            )
