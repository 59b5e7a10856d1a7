"""A store in a directory, on a local disk or on NFS."""

import errno
import fcntl
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from reknit.storage.base import ALIGNMENT, PARTIAL, Full, Missing, Refused, Store, Unavailable
from reknit.storage.mounts import mounted_bucket_problem
from reknit.units import MIB

T = TypeVar("T")

_REFUSALS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG}


class LocalStore(Store):
    """Relies on rename, exclusive create and fsync, which NFS keeps, and on no lock."""

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root
        self._root_existed = self._was_mount_point = False

    def put(self, key: str, data: bytes | memoryview) -> None:
        path = self._root / key
        partial = path.with_name(f"{path.name}{PARTIAL}{secrets.token_hex(4)}")
        with self._translating("write", key):
            self._check_root()
            self._make_folder(path.parent)
            try:
                _write_new(partial, memoryview(data))
                os.replace(partial, path)
            except OSError:
                with suppress(OSError):
                    partial.unlink()
                raise
            _sync_folder(path.parent)

    def create(self, key: str, data: bytes) -> bool:
        path = self._root / key
        with self._translating("write", key):
            if self._mount_problem:
                raise Refused(self._mount_problem)
            self._check_root()
            self._make_folder(path.parent)
            try:
                _write_new(path, memoryview(data))
            except FileExistsError:
                return False
            _sync_folder(path.parent)
            return True

    def read(self, key: str, offset: int, length: int, scratch: memoryview | None = None) -> memoryview:
        with self._translating("read", key):
            try:
                with _revalidating(self._root / key, lambda path: open(path, "rb")) as file:
                    if scratch is not None and length >= MIB // 4:
                        return _read_into(file.fileno(), offset, length, scratch)
                    file.seek(offset)
                    return memoryview(file.read(length))
            except FileNotFoundError:
                self._check_root()
                raise Missing(f"{self._root / key} does not exist.") from None

    def list(self, folder: str) -> dict[str, int]:
        sizes = {}
        with self._translating("list", folder):
            self._check_root()
            with suppress(FileNotFoundError), _revalidating(self._root / folder, os.scandir) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):  # It was pruned during the listing.
                        if entry.is_file():
                            sizes[f"{folder}/{entry.name}"] = entry.stat().st_size
            self._check_root()  # The mount may have gone during the listing.
        return sizes

    def delete(self, key: str) -> None:
        path = self._root / key
        with self._translating("delete", key):
            try:
                path.unlink()
                _sync_folder(path.parent)
            except FileNotFoundError:
                self._check_root()

    @cached_property
    def _mount_problem(self) -> str | None:
        """Why `create` could have two winners here."""
        return mounted_bucket_problem(self.location)

    def _check_root(self) -> None:
        """Raise if the whole directory has gone, as with a lost mount. An absent file then proves nothing."""
        existed = self._root_existed  # Read it first, since another thread may make the root meanwhile.
        if self._root.is_dir():
            self._root_existed = True
            with suppress(FileNotFoundError):  # It has gone just now, which the next request tells.
                self._check_mounted()
        elif existed or self._root.is_symlink():
            raise Unavailable(f"{self._root} has disappeared. Is its file system still mounted?")

    def _check_mounted(self) -> None:
        """Raise if the directory was a mount point, and now shows the bare folder beneath."""
        was_mount_point = self._was_mount_point
        if self._root.stat().st_dev != (self._root / os.pardir).stat().st_dev:
            self._was_mount_point = True
        elif was_mount_point:
            raise Unavailable(f"{self._root} is no longer mounted.")

    def _make_folder(self, folder: Path) -> None:
        if folder.is_dir():
            return
        self._check_root()
        self._make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)

    @contextmanager
    def _translating(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Cannot {action} {self._root / key}: {error.strerror}."
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Full(f"{message} Free some space, or keep fewer checkpoints.") from None
            if error.errno in _REFUSALS or error.errno == errno.ENOENT:
                raise Refused(f"{message} Choose a directory that this user may {action}.") from None
            raise Unavailable(message) from None


def _revalidating(path: Path, open_path: Callable[[Path], T]) -> T:
    """Open `path`, and believe that it is absent only after asking the server.

    An NFS client remembers for up to a minute that a name was absent, though another host may have made it.
    Opening the folder makes the client check that folder, and forget such names if it has changed.
    """
    try:
        return open_path(path)
    except FileNotFoundError:
        with suppress(PermissionError):
            os.close(_revalidating(path.parent, lambda folder: os.open(folder, os.O_RDONLY)))
        return open_path(path)


def _write_new(path: Path, data: memoryview) -> None:
    with open(path, "xb", buffering=0) as file:
        written = 0
        if len(data) >= MIB:
            with _uncached(file.fileno()):
                written = file.write(data[: len(data) - len(data) % ALIGNMENT])
        while written < len(data):
            written += file.write(data[written:])
        os.fsync(file.fileno())


def _read_into(fd: int, offset: int, length: int, scratch: memoryview) -> memoryview:
    lead = offset % ALIGNMENT
    wanted = lead + length
    done = 0
    with _uncached(fd):
        done = os.preadv(fd, [scratch[: wanted + -wanted % ALIGNMENT]], offset - lead)
    while done < wanted and (more := os.preadv(fd, [scratch[done:wanted]], offset - lead + done)):
        done += more
    return scratch[lead : min(done, wanted)]


@contextmanager
def _uncached(fd: int) -> Iterator[None]:
    """Bypass the page cache, which is several times faster and evicts no training data.

    Where the file system or the buffer does not allow it, the block is skipped or runs cached.
    """
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some FUSE and SMB mounts cannot.
            raise
    finally:
        os.close(fd)
