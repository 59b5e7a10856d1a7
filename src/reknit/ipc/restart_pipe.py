"""Lets an agent tell the process that would start it again that the script has imported reknit."""

import os
import select
from contextlib import suppress

_VARIABLE = "REKNIT_RESTART_PIPE"


class RestartPipe:
    """The parent's end. The agent must get `descriptor` and `environment`."""

    def __init__(self) -> None:
        self._reader, self.descriptor = os.pipe()
        self.environment = {_VARIABLE: str(self.descriptor)}

    def has_seen_import(self) -> bool:
        return bool(select.select([self._reader], [], [], 0)[0])


class ImportNotice:
    """The agent's end, which does nothing if no such parent has started it."""

    def __init__(self) -> None:
        self._descriptor = os.environ.pop(_VARIABLE, None)

    def send(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor:
            with suppress(OSError):  # The parent has been killed.
                os.write(int(descriptor), b"1")
