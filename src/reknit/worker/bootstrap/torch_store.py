"""Has a warm worker connect to PyTorch's store as soon as rank 0 has opened it.

PyTorch tries a refused connection again only after about half a second. Warm workers all come at the same
moment, so one of them is nearly always too early.
"""

import socket
import sys
import time
from contextlib import suppress
from typing import Any

_TRY_EVERY = 0.01
_OPENS_WITHIN = 5.0  # After that, PyTorch's own attempts and its timeout take over.


def connect_promptly() -> None:
    """Do nothing if PyTorch is not loaded, or its release lacks the function that this wraps."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    if not (create := getattr(rendezvous, "_create_c10d_store", None)):
        return

    def create_store(*arguments: Any, **named: Any) -> Any:
        match arguments:
            case str(host), int(port), int(rank), *_ if rank:
                _await_listener(host, port)
        return create(*arguments, **named)

    rendezvous._create_c10d_store = create_store


def _await_listener(host: str, port: int) -> None:
    deadline = time.monotonic() + _OPENS_WITHIN
    with suppress(OSError, ValueError, OverflowError):  # PyTorch reports any other problem.
        while time.monotonic() < deadline:
            with suppress(ConnectionRefusedError), socket.create_connection((host, port), _OPENS_WITHIN):
                return
            time.sleep(_TRY_EVERY)
