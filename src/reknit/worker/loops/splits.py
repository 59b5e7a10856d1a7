"""Gives a resumed script the split of its data that the run began with, also if nothing has seeded it.

Without `reknit run`, another draw of `random_split` would move validation samples into training.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from reknit.state.holder import Holder
from reknit.state.inventory import Inventory
from reknit.worker.loops.members import attributes_of, is_part_of_a_loader
from reknit.worker.loops.passes import Place
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.session import Session

_DEEPEST = 3


class Splits:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._place: Place | None = None
        self._is_entered = False

    def holder(self, inventory: Inventory) -> Holder:
        return SavedPlace(lambda: self._place, self._restore)

    def enter(self, loader_parts: Mapping[str, Any]) -> None:
        """Note each `Subset` in the script's datasets and loaders, and put its saved indices back."""
        session, subsets = self._session, dict[str, Any]()
        for name, each in loader_parts.items():
            subsets |= _subsets_in(each, name, _DEEPEST)
        now = {name: np.array(each.indices) for name, each in subsets.items() if type(each.indices) is list}
        # Indices in order were chosen and not drawn, so other ones are an edit.
        now = {
            name: each for name, each in now.items() if each.dtype.kind == "i" and (np.diff(each) < 0).any()
        }
        # On another number of ranks, a subset may be that rank's share.
        if (saved := self._place) and session.is_resumed and saved["ranks"] == session.world_size:
            then = {name: each for name, each in saved["indices"].items() if name in now}
            is_edited = any(each.shape != now[name].shape for name, each in then.items())
            if not is_edited and any((each != now[name]).any() for name, each in then.items()):
                session.note(
                    "The script has split its data anew. The run goes on with the split that it had."
                )
                for name, each in then.items():
                    subsets[name].indices[:], now[name] = each.tolist(), each
        self._place, self._is_entered = {"indices": now, "ranks": session.world_size} if now else None, True

    def _restore(self, place: Place | None) -> None:
        if not self._is_entered:
            self._place = place


def _subsets_in(value: Any, name: str, depth: int) -> dict[str, Any]:
    """Return them by name, also from within a dataset that adds a transform."""
    if not (depth and is_part_of_a_loader(value)):
        return {}
    found = {name: value} if isinstance(value, sys.modules["torch.utils.data"].Subset) else {}
    for key, each in attributes_of(value).items():
        found |= _subsets_in(each, f"{name}.{key}", depth - 1)
    return found
