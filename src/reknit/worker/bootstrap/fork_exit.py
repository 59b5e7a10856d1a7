"""Ends a warm worker that the next launch is waiting for, without taking the libraries apart.

Their destructors take about as long as a whole warm restart. The script's own objects are still finalized.
"""

import atexit
import ctypes
import gc
import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType

from reknit.errors import EXIT_PREEMPTED

_NEEDED_BY_DESTRUCTORS = ModuleType, FunctionType, type, str, int, float


class ForkExit:
    def __init__(self) -> None:
        """Make it before the libraries are imported, so that their exit handlers run before this one."""
        self._preempted_pid = 0
        atexit.register(self._exit)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run the script. Only an exit with the status of a preemption is cut short."""
        pid = os.getpid()
        try:
            yield
        except SystemExit as leaving:
            self._preempted_pid = pid if leaving.code == EXIT_PREEMPTED else 0
            raise

    def _exit(self) -> None:
        if self._preempted_pid == os.getpid():
            threading.excepthook = lambda failure: None  # The script's daemon threads lose their globals.
            _drop_scripts_objects()
            _flush_files()
            os._exit(EXIT_PREEMPTED)


def _drop_scripts_objects() -> None:
    standard_library = os.path.dirname(os.__file__) + os.sep
    for name, module in sys.modules.copy().items():
        namespace = getattr(module, "__dict__", {}) if type(module) is ModuleType else {}
        file = str(namespace.get("__file__") or standard_library)
        is_library = name.startswith("reknit.") or "-packages/" in file or file.startswith(standard_library)
        if name == "__main__" or not is_library:
            for key in [key for key in namespace if not key.startswith("__")]:
                if not issubclass(type(namespace.get(key)), _NEEDED_BY_DESTRUCTORS):
                    namespace[key] = None
    gc.collect()


def _flush_files() -> None:
    """Write out the files that a library still holds, such as the standard streams."""
    for each in [*gc.get_objects(), sys.stdout, sys.stderr]:
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()
    ctypes.CDLL(None).fflush(None)
