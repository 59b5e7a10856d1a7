"""Stands in for a value that no checkpoint could hold, and refuses the run if the script ever uses it."""

import sys
from typing import Any, NoReturn

from reknit.errors import StateError

_USES = "call iter next len bool getitem setitem contains enter float index add radd mul rmul lt gt"


class Placeholder:
    """Only a use shows that training depends on a value, since most are assigned again before that."""

    def __init__(self, label: str, kind: str) -> None:
        self._label, self.type_name = label, kind

    def __repr__(self) -> str:
        return f"<{self.type_name} that was not saved>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or sys._getframe(1).f_globals.get("__name__", "").startswith("reknit."):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise StateError(
            f"The loop had changed {self._label}, a {self.type_name} that could not be saved, and now uses "
            "it. Make it at the top of each epoch, or before the loop and in the state. If training does "
            "not depend on it, begin its name with an underscore. The checkpoint will then resume."
        )


for _use in _USES.split():
    setattr(Placeholder, f"__{_use}__", Placeholder._refuse)
