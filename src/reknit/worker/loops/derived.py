"""Finds what the top of the block computes from the state, such as a frozen copy of the model.

A restart would compute it from the trained state, so it is saved although the loop never changes it.
"""

import dis
import functools
import itertools
import math
import sys
from collections.abc import Container, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from reknit.state.outlines import is_table
from reknit.worker.loops import contents
from reknit.worker.loops.code_members import CODE
from reknit.worker.loops.control_flow import instruction_at, instructions_of, is_real
from reknit.worker.loops.leaves import Leaf
from reknit.worker.loops.loop_code import stored_in
from reknit.worker.loops.objects import is_own
from reknit.worker.loops.operands import VARIABLE_LOADS, operands_of, value_or_none, variable_in
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_functions import functions_of, names_in
from reknit.worker.loops.script_loops import Line, line_of, lines_of, start_of, statements_in

_LOOPS = {"epochs", "batches", "steps", "advance"}
_COUNTING = {"numel", "nelement"}


class Derived:
    def __init__(self, frames: list[FrameType], entry: tuple[FrameType, int], of_state: list[Any]) -> None:
        """The frames lead from the `entry` to the loop. `of_state` has the state's objects and tensors."""
        self._frames, self._entry, self._of_state = frames, entry, of_state
        self._in_state = set(map(id, of_state))
        self._functions = functions_of(frames[-1]).union(*map(functions_of, frames[:-1]))
        self._reads_the_state: dict[CodeType, bool] = dict.fromkeys((each.f_code for each in frames), False)
        self._attributes: set[str] = set()
        self.variables: set[str] = set()
        self._named: set[str] = set()
        """All names in the statements that read the state."""
        self._numbers: set[str] = set()
        """The variables that come from the state, also by way of whole numbers."""
        for frame, callee in itertools.zip_longest(frames, frames[1:]):
            first = entry[1] if frame is entry[0] else 0
            done = [each for each in instructions_of(frame.f_code) if each.offset < frame.f_lasti]
            lines = [each for each in done if first < line_of(each) < frame.f_lineno]
            self._add_results_of_training(frame, first)
            self._follow(lines, frame, self.variables)
            if callee:
                call = [each for each in done if line_of(each) >= frame.f_lineno]
                self.variables.update(self._arguments_of(call, frame, callee))

    def is_loader_derived(self, code: CodeType, offset: int) -> bool:
        """Return whether the call of `run.batches` at this place takes its argument from the state."""
        done = (each for each in reversed(instructions_of(code)) if each.offset < offset)
        start = start_of(instruction_at(code, offset))
        call = [*itertools.takewhile(lambda each: start_of(each) >= start, done)]
        frames = [each for each in self._frames if each.f_code is code]
        return any(self._follow(call[::-1], each, set(self.variables)) for each in frames)

    def includes(self, leaf: Leaf) -> bool:
        """A whole number from a counter is left out, since a script may compute its place from that."""
        if type(leaf.value) in (int, bool):
            is_derived = leaf.variable in self._numbers and not leaf.steps
            return is_derived and leaf.variable not in self._from_counters._numbers
        if leaf.kind == "tensorflow":  # Its variables are assigned by calls, often through other names.
            return leaf.variable in self.variables | self._named
        if not (
            _has_own_tensors(leaf.value, self._in_state) or (leaf.kind == "data" and _measures(leaf.value))
        ):
            return False
        if any(leaf.value is each for each in leaf.scope.frame.f_code.co_consts):
            return False
        if not self._attributes.isdisjoint(key for _, key in leaf.steps):
            return True
        # An object that is made from the model may hold settings too.
        return leaf.variable in self.variables and not (leaf.steps and type(leaf.value) is float)

    @functools.cached_property
    def _from_counters(self) -> "Derived":
        return Derived(self._frames, self._entry, [each for each in self._of_state if not _is_weights(each)])

    def _add_results_of_training(self, frame: FrameType, first: int) -> None:
        """Add the lists and tensors that an earlier stage has filled, such as its hardest samples."""
        for loop in statements_in(frame.f_code):
            body = [*itertools.chain(*lines_of(frame.f_code, loop.header, loop.last))]
            if first < loop.header and loop.last < frame.f_lineno and _LOOPS.intersection(names_in(body)):
                filled = (name for each in _statements_in(body) for name in self._changed_by(each))
                self.variables.update(name for name in filled if not _is_module(variable_in([frame], name)))

    def _arguments_of(self, call: Line, frame: FrameType, callee: FrameType) -> Iterator[str]:
        """Yield those that get a derived value, or tensors that the call itself computes."""
        is_derived, origins = False, {}
        for at, each in enumerate(call):
            value = value_or_none(call[: at + 1], [frame])
            if each.opname.startswith(VARIABLE_LOADS):
                is_derived = False
            is_derived |= self._is_trained(value) or not self.variables.isdisjoint(names_in([each]))
            origins[id(value)] = is_derived
        code = callee.f_code
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value = Scope.of(callee).get(name)
            if origins.get(
                id(value), any(origins.values()) and (_is_module(value) or contents.is_tensor(value))
            ):
                yield name

    def _follow(self, instructions: Line, frame: FrameType, variables: set[str]) -> bool:
        """Add what the statements derive. Return whether any of them reads the state."""
        has_read = False
        for whole in _statements_in(instructions):
            statement = _without_target(whole)
            nested = [each.argval for each in statement if type(each.argval) is CodeType]
            names = set(names_in(statement))
            if _COUNTING & names.union(*(each.co_names for each in nested)):
                continue
            called = [self._is_reading(each, frame, variables) for each in nested]
            called += [self._is_reading(each, frame, set()) for each in self._called_by(names)]
            derived = (variable_in([frame], each) for each in names & variables)
            is_indirect = any(called) or names & self._attributes or not all(map(_is_a_setting, derived))
            if is_read := is_indirect or self._names_a_trained_value(statement, frame):
                has_read = True
                variables.update(stored_in(whole), self._changed_by(whole))
                self._named |= names
                self._attributes.update(each.argval for each in whole if each.opname == "STORE_ATTR")
            if variables is self.variables and (is_read or names & self._numbers):
                self._numbers.update(stored_in(whole))
        return has_read

    def _is_reading(self, code: CodeType, frame: FrameType, outer: set[str]) -> bool:
        if code not in self._reads_the_state:
            self._reads_the_state[code] = False  # It may call itself.
            self._reads_the_state[code] = self._follow(instructions_of(code), frame, set(outer))
        return self._reads_the_state[code]

    def _called_by(self, names: set[str]) -> list[CodeType]:
        constructors = {f"{name}.__init__" for name in names}
        return [
            each
            for each in self._functions
            if each.co_name in names - {"__init__"}
            or ".".join(each.co_qualname.split(".")[-2:]) in constructors
        ]

    def _names_a_trained_value(self, statement: Line, frame: FrameType) -> bool:
        """One such as `model.config.width` does not count."""
        fused = names_in(each for each in statement if type(each.argval) is tuple)  # Newer Pythons have them.
        if any(self._is_trained(variable_in([frame], name)) for name in fused):
            return True
        is_trained = False
        for value, is_owner in operands_of(statement, frame):
            is_trained |= self._is_trained(value)
            if is_trained and not is_owner:
                if not _is_a_setting(value):
                    return True
                is_trained = False
        return is_trained

    def _is_trained(self, value: Any) -> bool:
        """An input is not, since a script reads only its size there, or a batch that the loop replaces."""
        is_input = hasattr(type(value), "__iter__") and hasattr(type(value), "load_state_dict")
        return id(value) in self._in_state and (_is_module(value) or not is_input)

    def _changed_by(self, statement: Line) -> list[str]:
        """Return the variable that a statement fills in, as in `start[name] = ...` or `copy.load(...)`."""
        last = statement[-1]
        if last.opname not in ("STORE_SUBSCR", "POP_TOP"):
            return []
        names = [*names_in(each for each in statement if start_of(each) == start_of(last))][:1]
        return [name for name in names if _can_be_filled(variable_in(self._frames, name))]


def _statements_in(instructions: Line) -> Iterator[Line]:
    """Yield the runs of instructions that end in assignments, or in dropping a call's result."""
    statement: Line = []
    # Newer Pythons run a comprehension in its function's frame, where its variables and its end look alike.
    inner = {each.argval for each in instructions if each.opname == "LOAD_FAST_AND_CLEAR"}
    for each, following in itertools.pairwise([*filter(is_real, instructions), None]):
        assert each
        statement.append(each)
        is_inner = "END_FOR" in [one.opname for one in statement[-2:-1]] or (
            bool(stored := stored_in([each])) and inner.issuperset(stored)
        )
        if (
            _is_an_end(each)
            and not is_inner
            and not (following and following.opname.startswith(("STORE_", "UNPACK_")))
        ):
            yield statement
            statement = []
    if statement:
        yield statement


def _without_target(statement: Line) -> Line:
    """Leave out the object that gets an attribute, since that says nothing of where the value comes from."""
    last = statement[-1]
    is_increment = any(each.argrepr.endswith("=") and each.opname == "BINARY_OP" for each in statement)
    if last.opname != "STORE_ATTR" or is_increment:
        return statement
    return list(itertools.takewhile(lambda each: start_of(each) != start_of(last), statement))


def _is_an_end(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("STORE_", "POP_TOP", "POP_JUMP", "RETURN_"))


def _is_a_setting(value: Any) -> bool:
    return isinstance(value, int | str) or type(value).__name__.endswith(("Config", "device", "dtype"))


def _can_be_filled(value: Any) -> bool:
    is_object = is_own(type(value)) and not issubclass(type(value), CODE)
    is_data = type(value) in contents.CONTAINERS or contents.is_tensor(value) or is_table(value)
    return is_data or _is_module(value) or is_object


def _measures(value: Any) -> bool:
    """Return whether it is a float, a tensor or a list, or a dict that holds one."""
    if isinstance(value, dict):
        return any(map(_measures, value.values()))
    return (
        isinstance(value, float | np.floating)
        or type(value) in contents.CONTAINERS
        or contents.is_tensor(value)
    )


def _has_own_tensors(value: Any, in_state: Container[int]) -> bool:
    return _is_module(value) and any(
        id(each) not in in_state for each in [*value.parameters(), *value.buffers()]
    )


def _is_weights(value: Any) -> bool:
    return _is_module(value) or (contents.is_tensor(value) and math.prod(value.shape) > 1)


def _is_module(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch.nn"), "Module", ()))
