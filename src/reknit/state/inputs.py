"""The interface through which a run reaches the `Records` and `Batches` in its state."""

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class Share(NamedTuple):
    """One rank's part of a global batch."""

    own: int
    total: int
    ranks: int


class ResumableInput(Protocol):
    owner: Any
    """The `Records` or `Batches` itself, which has `state_dict` and `load_state_dict`."""

    def settings(self) -> dict[str, str]:
        """Return what all ranks must agree on, or their shares would overlap and leave gaps."""

    def watch(self, heartbeat: Callable[[], object]) -> None:
        """Call `heartbeat` from now on whenever a read makes progress without giving a batch."""

    def position(self) -> object:
        """Return a value that changes with each batch that is handed out."""

    def share(self) -> Share | None:
        """Return this rank's share of the batch that was handed out last, if that is known."""

    def is_solo(self) -> bool:
        """Return whether this rank gets all of every batch, however many ranks there are."""

    def is_hosts_own(self) -> bool:
        """Return whether it reads data that no other host can."""

    def buffered_by(self) -> str | None:
        """Return the name of what reads it ahead of training, so that its position is not training's."""

    def check(self, state: Mapping[str, Any]) -> object:
        """Raise `StateError` if the owner would refuse to load `state`. Change nothing."""

    def identity(self) -> object:
        """Return an object that is the same for two inputs exactly if they share their position."""

    def is_at_end(self) -> bool:
        """Return whether the loop over it has had its last batch, as far as that is known."""

    def without_last_batch(self) -> AbstractContextManager[None]:
        """Have it stand meanwhile where it stood before its last batch."""


live_inputs: weakref.WeakSet[Any] = weakref.WeakSet()
"""Every `Records` and `Batches` of this process."""


@functools.singledispatch
def input_of(value: object) -> ResumableInput | None:
    """Return the input that `value` is or wraps. Each such class registers itself where it is defined."""
    return None
