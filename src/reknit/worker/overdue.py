"""Notices a preemption signal while the training thread is in a call that runs no Python."""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reknit.threads import spawn

_END = 0
_WAKES = {signal.SIGTERM, signal.SIGUSR1, _END}
_REPEAT_EVERY = 1.0


@contextmanager
def calling_when_overdue(seconds: float, on_overdue: Callable[[], object]) -> Iterator[None]:
    """Call `on_overdue` on another thread, again and again, from `seconds` after a signal to the end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    has_ended, callbacks = threading.Event(), [on_overdue]

    def watch() -> None:
        poll = select.poll()
        poll.register(reader)
        while poll.poll() and _WAKES.isdisjoint(os.read(reader, 64)):
            pass
        pause = seconds
        while not has_ended.wait(pause):
            for callback in callbacks:
                callback()
            pause = _REPEAT_EVERY
        os.close(reader)

    before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    spawn("waiting for a signal", watch)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        # The thread may outlast the script, and must not keep its objects from being finalized in order.
        callbacks.clear()
        # Forked children keep the pipe open, so closing it would wake nobody.
        os.write(writer, bytes([_END]))
        has_ended.set()
        os.close(writer)
