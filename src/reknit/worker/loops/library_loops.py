"""Follows a library's loop that calls `advance` through a callback, so that the variables come back."""

import dis
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from reknit.state.own_code import is_own_module
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.loop_code import loops_around
from reknit.worker.loops.scopes import Scope, scopes_of
from reknit.worker.loops.script_functions import names_in
from reknit.worker.loops.script_loops import line_of
from reknit.worker.loops.step_variables import StepVariables
from reknit.worker.loops.tracing import Tracer


class LibraryLoop:
    """Waits for that loop to begin. Any line of the block may be the one that starts it."""

    def __init__(self, script: FrameType, variables: StepVariables, on_call: Callable[[], object]) -> None:
        """`on_call` hears when a resumed script is about to call the library."""
        self._script = script
        self._on_call = on_call
        self._variables = variables
        self._seen: set[int] = set()
        self._call_ends: int | None = None
        """The last instruction of the line that the checkpoint is from, once a resumed script is there."""
        self._tracer = Tracer(self._on_event)
        self._tracer.follow(script)

    @property
    def has_its_call(self) -> bool:
        """Whether the script still has the line that the checkpoint is from."""
        code, call = self._script.f_code, (self._variables.saved or {}).get("call")
        return any(call == _name_of(code, each) for each in set(map(line_of, instructions_of(code))))

    def cancel(self) -> None:
        self._tracer.stop()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        saved = self._variables.saved or {}
        if event == "call":
            # Not before the loop, since a callback may reset its variables when training begins.
            if _is_the_scripts(frame) and saved["library"] in _loops_between(frame, self._script):
                self._arrive()
        elif self._call_ends:
            if frame.f_lasti > self._call_ends:  # The loop had no round left.
                self._arrive()
        elif event == "line" and frame.f_lineno not in self._seen:
            self._seen.add(frame.f_lineno)
            self._variables.come_to_loop(_scopes_of(frame), is_anew=True)
            if saved.get("call") == _name_of(frame.f_code, frame.f_lineno):
                self._variables.top.undo()
                self._on_call()
                self._call_ends = _line(frame.f_code, frame.f_lineno)[-1].offset
                self._tracer.report_calls(is_wanted=True)

    def _arrive(self) -> None:
        self.cancel()
        self._variables.arrive(_scopes_of(self._script))


def follow_library(script: FrameType, caller: FrameType, variables: StepVariables) -> bool:
    """Return whether a library's loop has led to the `caller` of `advance`, and then save the variables."""
    if loops := _loops_between(caller, script):
        scopes, where = (
            _scopes_of(script),
            {"library": loops[0], "call": _name_of(script.f_code, script.f_lineno)},
        )
        variables.come_to_loop(scopes)
        variables.saved = None
        variables.follow(lambda: (scopes, where))
    return bool(loops)


def _scopes_of(script: FrameType) -> list[Scope]:
    """Return them with every variable, since the library may be the only one to read a callback."""
    names = frozenset(names_in(instructions_of(script.f_code)))
    return [
        each._replace(live=each.live._replace(names=each.live.names | names)) for each in scopes_of([script])
    ]


def _loops_between(callee: FrameType, script: FrameType) -> list[str]:
    """Return the library's functions that are in a loop, with the innermost first."""
    found: list[str] = []
    for each, _ in traceback.walk_stack(callee):
        if each is script:
            return found
        if not _is_the_scripts(each) and loops_around(each):
            found.append(f"{each.f_globals.get('__name__')}.{each.f_code.co_qualname}")
    return []


def _name_of(code: CodeType, line: int) -> list[str]:
    """Return a name for a line that most edits leave alone, such as `trainer` and `fit`."""
    return list(names_in(_line(code, line)))[:2]


def _line(code: CodeType, line: int) -> list[dis.Instruction]:
    return [each for each in instructions_of(code) if line_of(each) == line]


def _is_the_scripts(frame: FrameType) -> bool:
    return is_own_module(frame.f_globals.get("__name__"))
