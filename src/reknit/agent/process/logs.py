"""The workers' log files, which may lie on a mount that hangs."""

import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

from reknit import units
from reknit.config.job import Job
from reknit.errors import ConfigError
from reknit.storage import is_bucket
from reknit.threads import in_background, spawn
from reknit.units import MIB

_MAKE_WITHIN = 60.0
_BACKLOG = 32 * MIB
_WRITE_EVERY = 0.25  # On a mounted bucket, each write makes a new object.
_CLOSE_WITHIN = 5.0


def log_dir_for(job: Job) -> Path:
    path = Path(job.log_dir or Path(job.dir or "", "logs"))

    def make() -> Path:
        if not job.log_dir and (not job.dir or is_bucket(job.dir)):
            return Path(tempfile.mkdtemp(prefix="reknit-logs-"))
        path.mkdir(parents=True, exist_ok=True)
        return path

    try:
        return in_background(make).result(_MAKE_WITHIN)
    except OSError as error:
        why = error.strerror or f"no answer in {units.duration(_MAKE_WITHIN)}"
        raise ConfigError(
            f"Cannot make the log directory {error.filename or path}: {why}. Set --log-dir."
        ) from None


class LogWriter:
    """Appends to the logs on a thread of its own. When too much is waiting, it drops what comes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._size = self._refused = 0
        """The bytes that have come since the last write began, and those that the disk did not take."""
        self._dropped: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._writer = spawn("writing the logs", self._write)

    def append(self, name: str, data: bytes) -> None:
        with self._lock:
            if self._size + self._refused < _BACKLOG:
                self._note_dropped(name)
                self._waiting[name] += data
                self._size += len(data)
            else:
                self._dropped[name] += len(data)

    def close(self) -> None:
        with self._lock:
            for name in list(self._dropped):
                self._note_dropped(name)
        self._closing.set()
        wait([self._writer], _CLOSE_WITHIN)

    def _take(self) -> dict[str, bytearray]:
        with self._lock:
            batch, self._waiting, self._size = self._waiting, defaultdict(bytearray), 0
        return batch

    def _note_dropped(self, name: str) -> None:
        if nbytes := self._dropped.pop(name, 0):
            note = f"\n--- reknit: {units.size(nbytes)} left out, since the log's disk fell behind\n"
            self._waiting[name] += note.encode()

    def _write(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_WRITE_EVERY)
            refused = 0
            for name, data in self._take().items():
                with suppress(OSError):
                    if "/" in name:
                        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with (self._folder / name).open("ab", buffering=0) as file:
                        while data:
                            del data[: file.write(data)]
                if data:  # The disk is full or away, and may come back.
                    with self._lock:
                        self._waiting[name][:0] = data
                    refused += len(data)
            self._refused = refused
