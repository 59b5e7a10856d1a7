"""A store on a host's scratch disk, which others use too."""

import secrets
import shutil
import time
from pathlib import Path

from reknit import units
from reknit.storage.base import Full
from reknit.storage.local import LocalStore
from reknit.units import MIB

_RESERVED_SHARE = 0.05
_MOST_RESERVED = 2048 * MIB


class ScratchStore(LocalStore):
    """It leaves some of the disk free, and makes its folder again if a cleaner has removed it."""

    def __init__(self, root: Path, bulky: str) -> None:
        """Only the folder `bulky` must leave room, so that a full disk can still be tidied."""
        super().__init__(root)
        self._bulky = f"{bulky}/"

    def put(self, key: str, data: bytes | memoryview) -> None:
        if key.startswith(self._bulky):
            with self._translating("write", key):
                self._make_folder(self._root)
                usage = shutil.disk_usage(self._root)
            if usage.free - len(data) < (reserve := reserve_of(usage.total)):
                raise Full(
                    f"{self.location} has no room, since {units.size(reserve)} of its disk stay free. "
                    "Free some space, or give another --local-dir."
                )
        super().put(key, data)

    def set_aside(self) -> str:
        """Give the folder another name, which leaves this store empty. Return the new path."""
        name = f"{self._root.name}-stale-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        with self._translating("rename", ""):
            return str(self._root.rename(self._root.with_name(name)))

    def _check_root(self) -> None:
        pass


def reserve_of(total: int) -> int:
    """Return how many bytes of a disk of that size stay free."""
    return min(int(total * _RESERVED_SHARE), _MOST_RESERVED)
