"""Keeps a survivor's live state for the restart, when the agent asks for that after another's failure."""

import functools
import os
import signal
from collections.abc import Callable

from reknit.ipc.messages import Rescuable, Rescue, on_command, send_report
from reknit.units import MIB

CATCH_UP_WITHIN = 2.0
"""For the end of a step that another rank has ended, which needs no further collective."""
_SLOWEST_COPY = 200 * MIB

_rescues: list[Callable[[], object]] = []


def offer_rescue(rescue: Callable[[], object], nbytes: int) -> None:
    """Have the agent ask before it ends this process. Another thread serves it, since training may hang."""
    _rescues[:] = [rescue]
    _listen()
    send_report(Rescuable(2 * CATCH_UP_WITHIN + nbytes / _SLOWEST_COPY))


def withdraw_rescue() -> None:
    if _rescues:
        _rescues.clear()
        send_report(Rescuable(0))


@functools.cache
def _listen() -> None:
    on_command(Rescue, _rescue_and_end)


def _rescue_and_end(command: Rescue) -> None:
    try:
        for rescue in _rescues[:]:
            rescue()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)
