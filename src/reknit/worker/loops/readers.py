"""Says how a script reads a loader that it iterates itself: in which epoch, and through what."""

import gc
import inspect
import itertools
import linecache
import re
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import FrameType, GeneratorType
from typing import Any

from reknit.state.heap import objects_of_types
from reknit.state.own_code import is_own_module
from reknit.worker.loops import loop_code
from reknit.worker.loops.control_flow import instructions_of
from reknit.worker.loops.liveness import live_at
from reknit.worker.loops.objects import is_iterator_of_a_loader, is_part_of_a_loader
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_loops import is_generator

_TRANSPARENT = "reknit", "torch", "torchdata", "tqdm"
_COUNTING = {"enumerate", "islice", "chain", "cycle", "tee", "batched", "takewhile", "dropwhile"}
_SIDE_EFFECTS = re.compile("seed|shuffle|rand|perm|choice|^step$")
_AFTER_YIELD = "RESUME", "POP_TOP", "JUMP_BACKWARD", "EXTENDED_ARG", "NOP"
_WRAPPERS = {enumerate, zip} | {each for each in vars(itertools).values() if hasattr(each, "__next__")}


class ReadingFrames:
    """The frames that are asking a loader for a pass or a batch, with the innermost first."""

    def __init__(self, outermost: FrameType, entered_at: int) -> None:
        """`outermost` has entered the run, at the instruction `entered_at`."""
        self._entry = outermost, entered_at
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        stack = stack[: stack.index(outermost) + 1] if outermost in stack else stack
        frames = [each for each in stack if not _is_transparent(each) and each.f_code.co_name != "<genexpr>"]
        self.generators = list(itertools.takewhile(is_generator, frames))
        self.callers = frames[len(self.generators) :]
        self.between = list(filter(is_generator, stack))
        """All generators that the batches go through, also those of libraries."""

    @property
    def is_a_for(self) -> bool:
        """Whether a `for` reads the loader, with no generator in between."""
        return not self.generators and any(map(loop_code.loop_at, self.callers[:1]))

    @property
    def is_in_loop_on_advance(self) -> bool:
        outermost, entered_at = self._entry
        loops = [
            loop
            for each in self.callers
            for loop in loop_code.loops_around(each)
            if each is not outermost or loop[0].offset > entered_at
        ]
        loops += filter(None, map(loop_code.loop_at, self.callers[:1]))
        return any(each.argval == "advance" for loop in loops for each in loop)

    def line(self) -> str:
        """Return the text of the lines that lead to the read, which tells two loaders of one kind apart."""
        lines = (linecache.getline(each.f_code.co_filename, each.f_lineno) for each in self.callers)
        return " ".join(each.partition("#")[0].strip() for each in lines)

    def epoch(self, *, is_in_step: bool) -> dict[str, int]:
        """Return the counters of the loops that begin one pass after another, with the outermost first."""
        found: dict[str, int] = {}
        for frame in reversed(self.generators or ([] if is_in_step else self.callers)):
            around, offset = loop_code.loops_around(frame), frame.f_lasti
            heads = {each[0].offset for each in around}
            others = [each for each in loop_code.loops_in(frame.f_code) if each[0].offset not in heads]
            for loop in around:
                inner = [each for each in others if loop[0].offset < each[0].offset <= loop[-1].offset]
                is_innermost = frame is (self.generators or self.callers)[0]
                if is_innermost and not any(offset < each[-1].offset for each in inner):
                    continue  # This is a loop over steps.
                nested = {each.offset for one in inner for each in one}
                own = [each for each in loop if each.offset not in nested]
                names = loop_code.targets_of(loop) or loop_code.stored_in(loop_code.increments_in(own))[:1]
                found |= _numbers_in(frame, names)
        return found

    def settings(self) -> dict[str, int]:
        """Return the whole numbers that the generators were called with and leave alone."""
        found: dict[str, int] = {}
        for frame in self.generators:
            stored = loop_code.stored_in(instructions_of(frame.f_code))
            found |= _numbers_in(frame, [each for each in frame.f_code.co_varnames if each not in stored])
        return found

    def only_passes_batches_on(self, epoch: dict[str, int]) -> bool:
        """Return whether the pass and `epoch` are all that the generators remember of earlier batches."""
        return all(_only_passes_on(each, epoch) for each in self.generators)

    def handler_counters(self) -> list[tuple[Scope, str]] | None:
        """Return the variables that `except StopIteration` counts up, or None if it counts in an object."""
        found = []
        for frame in self.callers[:1]:
            stores = loop_code.increments_in(loop_code.handler_of(frame))
            if any(each.opname == "STORE_ATTR" for each in stores):
                return None
            for store in stores:
                is_global = store.opname in ("STORE_NAME", "STORE_GLOBAL")
                scope = Scope.of(frame, is_module=is_global)
                found += [(scope, name) for name in loop_code.stored_in([store])]
        return found

    def is_from(self, older: "OlderIterators") -> bool:
        """Return whether there is a generator, and the script had it then."""
        return any(each.gi_frame in self.generators[-1:] for each in older.generators)

    def is_unwrapped(self, iterator: object, older: "OlderIterators") -> bool:
        """Return whether the generators are from before the loop, and nothing counts what they give."""
        generators = [each for each in older.generators if each.gi_frame in self.between]
        is_counted = any(each in older.counted for each in [iterator, *generators])
        return not is_counted and (not self.generators or self.is_from(older))


class OlderIterators:
    """The iterators that a script has when its loop begins. Finding them takes tens of milliseconds."""

    def __init__(self) -> None:
        found = objects_of_types({GeneratorType, *_WRAPPERS})
        self.generators = weakref.WeakSet(each for each in found if type(each) is GeneratorType)
        self.counted: weakref.WeakSet[Any] = weakref.WeakSet()
        """The generators and the loaders' iterators that are read through an `islice` or its kin."""
        for each in found:
            if type(each) is not GeneratorType and not _is_plain_zip(each):
                self._add_sources(each, depth=4)

    def _add_sources(self, wrapper: object, depth: int) -> None:
        for part in gc.get_referents(wrapper) if depth else ():
            if type(part) is GeneratorType or is_iterator_of_a_loader(part):
                self.counted.add(part)
            elif type(part) in (tuple, map, filter, *_WRAPPERS):
                self._add_sources(part, depth - 1)


def _is_plain_zip(wrapper: Any) -> bool:
    """Return whether it zips only loaders and generators, and reads none ahead of `run.steps`."""
    if type(wrapper) is not zip:
        return False
    parts: Any = wrapper.__reduce__()[1]
    frames = [each.gi_frame for each in parts[1:] if type(each) is GeneratorType and each.gi_frame]
    is_ahead = any(each.f_globals.get("__name__", "").startswith("reknit.") for each in frames)
    return not is_ahead and all(
        type(each) is GeneratorType or is_iterator_of_a_loader(each) for each in parts
    )


def _only_passes_on(frame: FrameType, epoch: dict[str, int]) -> bool:
    code, loop = frame.f_code, loop_code.loop_at(frame)
    instructions, names = instructions_of(code), {*code.co_names, *code.co_freevars}
    yields = [each for each in instructions if each.opname == "YIELD_VALUE"]
    if len(yields) > 1 or names & _COUNTING or {"zip", "range"} <= names:
        return False
    if any(map(_SIDE_EFFECTS.search, names)):  # A resumed generator runs its first lines again.
        return False
    if any(not each.opname.startswith("STORE_FAST") for each in loop_code.increments_in(instructions)):
        return False
    if not loop and loop_code.loops_around(frame)[1:]:
        return False
    if not all(each.opname.startswith(_AFTER_YIELD) for each in loop or () if each.offset > yields[0].offset):
        return False
    values, stored = frame.f_globals | frame.f_locals, loop_code.stored_in(instructions)
    if epoch and any(inspect.isroutine(values.get(each)) and _is_the_scripts(values[each]) for each in names):
        return False  # It would be called again for each epoch that has passed.
    remembered = live_at(code, frame.f_lasti).names.intersection(stored).intersection(values)
    return all(
        name not in loop_code.stored_in(loop or [])
        and (name in epoch or is_part_of_a_loader(values[name]) or is_iterator_of_a_loader(values[name]))
        for name in remembered
    )


def _is_the_scripts(function: Any) -> bool:
    return is_own_module(getattr(function, "__module__", None))


def _numbers_in(frame: FrameType, names: Iterable[str]) -> dict[str, int]:
    scope = Scope.of(frame)
    return {name: value for name in names if type(value := scope.get(name)) is int}


def _is_transparent(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _TRANSPARENT
