"""Asks the kernel about memory: how much this process may still take, and for larger pages."""

import ctypes
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None)
_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
# The limit, the use, and the prefix of the statistics, in version 2 and in version 1.
_NAMES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def control_groups() -> Iterator[Path]:
    """Yield the folders of this process's memory control groups, innermost first. Some may not be visible."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                own = Path(group.lstrip("/"))
                yield from (_ROOT / controllers / each for each in (own, *own.parents))


def available_memory() -> int:
    """Return the bytes that are free or hold only cached files, under the tightest limit."""
    amounts = [psutil.virtual_memory().available]
    for folder in control_groups():
        for limit, use, prefix in _NAMES:
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                statistics = (folder / "memory.stat").read_text()
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
                amounts.append(max(0, room + sum(map(int, cached))))
    return min(amounts)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Have memory that is still untouched come in huge pages, as NumPy's does. It may have no effect."""
    start = address + -address % mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), mmap.MADV_HUGEPAGE)
