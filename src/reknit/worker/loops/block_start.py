"""Gives the top of the block, which a resumed script runs again, the random numbers that it first had.

It may validate there, or draw a fixed noise. The loop then gets the checkpoint's generators.
"""

from typing import Any

from reknit.state.holder import Holder
from reknit.state.inventory import Inventory
from reknit.state.objects import Tree
from reknit.worker.loops.randomness import States, script_states, set_global_states
from reknit.worker.session import Session


class BlockStart:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._saved: dict[str, Any] | None = None
        self._states: States | None = None
        self._restored: States | None = None
        """The checkpoint's, while the loop has yet to get them."""
        self._at_checkpoint: States | None = None

    def holder(self, inventory: Inventory) -> Holder:
        return Tree(lambda: self._saved, self._restore)

    def enter(self, *, may_rewind: bool) -> bool:
        """Return whether the generators are now those of the run's start."""
        session, saved, self._states = self._session, self._saved, script_states()
        if not saved or saved["run"] != session.run_number:
            return False
        self._restored, self._states = self._states, saved["states"]
        if may_rewind:
            self._at_checkpoint = self._restored
            self.rewind(saved["states"])
        return may_rewind

    def rewind(self, states: States) -> None:
        if self._at_checkpoint:
            self._restored = self._at_checkpoint
            set_global_states(states)

    def end(self) -> None:
        if self._restored:
            set_global_states(self._restored)
        self._restored = None

    def give_way(self, *, is_kept: bool = True) -> None:
        """Leave the generators to a loop. They are not `kept` for one whose start is not seen."""
        kept = {"run": self._session.run_number, "states": self._states}
        self._restored, self._saved = None, kept if is_kept else None

    def _restore(self, saved: dict[str, Any] | None) -> None:
        if self._states is None:  # A later restore must not move the generators.
            self._saved = saved
