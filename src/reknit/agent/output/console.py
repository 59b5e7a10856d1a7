"""The screen: workers' lines with their labels, reknit's own, and on a terminal a line of progress."""

import os
import select
import shutil
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from queue import SimpleQueue

from reknit.threads import spawn

STDOUT = 1
STDERR = 2

_BACKLOG = 64 << 20
_BEHIND = b"reknit: The screen is behind. See the logs for the rest.\n"
_READER_GONE_AFTER = 5.0
_LONGEST_LINE = 64 * 1024
_SHOW_UNFINISHED_AFTER = 5.0


class Console:
    """A screen that is closed or not read, as after `| head` or `| less`, does not affect the job."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(STDERR) and os.environ.get("TERM") != "dumb"
        self._progress = ""
        self._writer = _ScreenWriter()

    def close(self) -> None:
        self._writer.close()

    def say(self, text: str) -> None:
        self.write(STDERR, os.fsencode(f"reknit: {text}\n"))

    def write(self, fd: int, data: bytes) -> None:
        if self._progress:
            self._writer.put(STDERR, b"\r\x1b[K")
        self._writer.put(fd, data)
        if self._progress:
            self._writer.put(STDERR, os.fsencode(self._progress))

    def show_progress(self, text: str) -> None:
        if self.is_terminal and text != self._progress:
            printable = "".join(filter(str.isprintable, text))
            self._progress = printable[: shutil.get_terminal_size().columns - 1]
            self._writer.put(STDERR, os.fsencode(f"\r\x1b[K{self._progress}"))


class Labeller:
    """Passes one worker's stream on in whole lines. Of a progress bar it shows a frame now and then."""

    def __init__(
        self,
        write: Callable[[bytes], None],
        label: str,
        is_wanted: Callable[[bytes], bool] = lambda line: True,
    ) -> None:
        self._write = write
        self._label = os.fsencode(label)
        self._is_wanted = is_wanted
        self._unfinished = b""
        self._since = 0.0

    def feed(self, data: bytes) -> None:
        had_unfinished = bool(self._unfinished)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        self._show(lines)
        if lines or not had_unfinished:
            self._since = time.monotonic()
        if len(self._unfinished) > _LONGEST_LINE:
            self.flush()

    def tick(self) -> None:
        if time.monotonic() - self._since >= _SHOW_UNFINISHED_AFTER:
            self.flush()

    def flush(self) -> None:
        if self._unfinished.strip():
            self._show([self._unfinished])
        self._unfinished = b""

    def _show(self, lines: list[bytes]) -> None:
        if lines := list(filter(self._is_wanted, lines)):
            frames = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
            self._write(b"".join(self._label + frame + b"\n" for frame in frames))


class _ScreenWriter:
    """Writes on a thread of its own, since a reader that stops must not stop the agent."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._given = self._written = 0
        self._is_dropping = False
        self._writer = spawn("writing to the screen", self._write)

    def put(self, fd: int, data: bytes) -> None:
        was_dropping, self._is_dropping = self._is_dropping, self._given - self._written > _BACKLOG
        if self._is_dropping:
            fd, data = STDERR, b"" if was_dropping else _BEHIND
        if data:
            self._given += len(data)
            self._queue.put((fd, data))

    def close(self) -> None:
        self._queue.put(None)
        written = -1
        while written < self._written:
            written = self._written
            wait([self._writer], _READER_GONE_AFTER)

    def _write(self) -> None:
        for fd, data in iter(self._queue.get, None):
            end, rest = self._written + len(data), memoryview(data)
            with suppress(OSError):
                while rest:
                    select.select([], [fd], [])
                    done = os.write(fd, rest[: 1 << 16])
                    rest, self._written = rest[done:], self._written + done
            self._written = end
