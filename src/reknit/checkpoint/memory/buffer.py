"""One of an agent's buffers, as a worker sees it."""

import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from reknit.checkpoint.memory.layout import BODY
from reknit.state.dtypes import Array
from reknit.state.tensor import Device, PinningError
from reknit.units import MIB

_WORTH_MAPPING = MIB


class SharedBuffer:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._file)
        self._mapping = threading.Lock()
        self._memory: Array = np.empty(0, np.uint8)
        self._unpin: Callable[[], object] | None = None

    @property
    def size(self) -> int:
        return os.fstat(self._file).st_size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file, length, offset)

    def write(self, offset: int, data: bytes) -> None:
        os.pwrite(self._file, data, offset)

    def view(self, offset: int, length: int) -> bytes | memoryview:
        """Return bytes, without copying them if they are many. Any thread may call it."""
        if length < _WORTH_MAPPING:
            return self.read(offset, length)
        with self._mapping:
            if offset + length > len(self._memory):
                self._map(self.size)
            return self._memory.data[offset : offset + length]

    def reserve(self, nbytes: int, devices: set[Device]) -> Array:
        """Return at least so many bytes from the start. It is the same array until more are asked for."""
        if nbytes > len(self._memory):
            if nbytes > self.size:
                os.ftruncate(self._file, nbytes)
            self._map(nbytes)
        if devices and not self._unpin:
            try:
                self._unpin = next(iter(devices)).pin(self._memory)
            except PinningError:  # Copies are slower then, and so snapshots become rarer.
                self._unpin = lambda: None
        return self._memory

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out the other processes that ask for this lock."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def free(self) -> None:
        """Give the memory back to the system."""
        self.unmap()
        os.ftruncate(self._file, 0)
        os.ftruncate(self._file, BODY)

    def unmap(self) -> None:
        if self._unpin:
            self._unpin()
        self._memory, self._unpin = np.empty(0, np.uint8), None

    def _map(self, nbytes: int) -> None:
        self.unmap()
        memory = mmap.mmap(self._file, nbytes, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_DONTFORK)  # A data loader's worker has no use for it.
        self._memory = np.frombuffer(memory, np.uint8)
