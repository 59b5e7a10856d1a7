"""Notices when the script imports reknit, which the worker has itself imported already."""

import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec

from reknit.worker.bootstrap.preload import is_import


class ImportWatch:
    """A finder and loader that hides the package until something imports it, and then calls `on_import`."""

    def __init__(self, on_import: Callable[[], object]) -> None:
        self._on_import = on_import
        self._package = sys.modules.pop("reknit")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "reknit":
            return None
        return ModuleSpec(name, self) if is_import() else self._package.__spec__  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: types.ModuleType) -> None:
        sys.modules["reknit"] = self._package
        self._on_import()
