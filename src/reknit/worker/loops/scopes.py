"""Reads and assigns the variables of the script's functions and modules that a loop runs in."""

import ctypes
import inspect
import sys
import traceback
from collections.abc import Collection
from types import FrameType
from typing import Any, NamedTuple

from reknit.state.own_code import is_own_module
from reknit.worker.loops.liveness import Live, live_at, read_by_functions

_NONE_LIVE = Live(frozenset(), frozenset(), frozenset())


class Scope(NamedTuple):
    name: str
    frame: FrameType
    is_module: bool
    live: Live

    @staticmethod
    def of(frame: FrameType, *, is_module: bool | None = None) -> "Scope":
        """Return a scope for getting and assigning a frame's variables by name."""
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        return Scope("", frame, not is_function if is_module is None else is_module, _NONE_LIVE)

    def read(self) -> dict[str, Any]:
        """Return the live variables, except those that an underscore marks as this process's own."""
        namespace = self.frame.f_globals if self.is_module else self.frame.f_locals
        found = {name: namespace[name] for name in sorted(self.live.names) if name in namespace}
        self._drop_copy(namespace)
        return {name: value for name, value in found.items() if not name.startswith("_")}

    def get(self, name: str) -> Any:
        namespace = self.frame.f_globals if self.is_module else self.frame.f_locals
        value = namespace.get(name)
        self._drop_copy(namespace)
        return value

    def assign(self, name: str, value: object) -> None:
        namespace = self.frame.f_globals if self.is_module else self.frame.f_locals
        namespace[name] = value
        self._drop_copy(namespace)

    def _drop_copy(self, namespace: dict[str, Any]) -> None:
        """Write `f_locals` back where it is a copy, which would keep this step's activations alive."""
        is_real = isinstance(self.frame, FrameType)  # C would take a stand-in's memory for a frame's.
        if is_real and not self.is_module and sys.version_info < (3, 13):
            # This also keeps a trace function from writing the emptied copy back when it returns.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), 0)
            namespace.clear()


def script_frames(outermost: Collection[FrameType]) -> list[FrameType]:
    """Return the script's frames that lead to this call, from the outermost of those given."""
    # With this frame in it, the list would be a cycle, and keep a loop open after its `break`.
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    frames = [each for each in stack if each in outermost or not _only_passes_items_on(each)]
    depth = max((place for place, each in enumerate(frames) if each in outermost), default=0)
    return frames[depth::-1]


def scopes_of(frames: list[FrameType]) -> list[Scope]:
    """Return the scopes of the frames as they stand now."""
    return scopes_at([(each, each.f_lasti) for each in frames])


def scopes_at(places: list[tuple[FrameType, int]]) -> list[Scope]:
    """Return the scopes of frames at the given instructions: first their modules, then the functions."""
    modules: dict[str, Scope] = {}
    functions = []
    for frame, offset in places:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        live = live_at(code, offset)
        if code.co_flags & inspect.CO_OPTIMIZED:
            functions.append(Scope(code.co_qualname, frame, False, live))
            live = _NONE_LIVE
        if module not in modules:
            read = read_by_functions(frame.f_globals)
            live = Live(live.names | read, live.after_next_item | read, live.assigned, live.shared | read)
            modules[module] = Scope(module, frame, True, live)
    return [*modules.values(), *functions]


def _only_passes_items_on(frame: FrameType) -> bool:
    module, code = frame.f_globals.get("__name__", ""), frame.f_code
    is_the_scripts = is_own_module(module) and code.co_name != "<genexpr>"
    is_reknit = module.partition(".")[0] == "reknit"
    return is_reknit or bool(code.co_flags & inspect.CO_GENERATOR and not is_the_scripts)
