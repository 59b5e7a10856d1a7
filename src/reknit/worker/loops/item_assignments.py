"""Finds the variables and attributes whose items a loop may assign, as in `table[i] += 1`."""

import dis
import functools
import itertools
from types import CodeType, FrameType, FunctionType
from typing import Any

from reknit.worker.loops.control_flow import graph_of, instruction_at, instructions_of, reachable
from reknit.worker.loops.loop_code import stored_in
from reknit.worker.loops.script_functions import Functions, called_from, functions_of, names_in
from reknit.worker.loops.script_loops import line_of, lines_of, start_of, statements_in

_STORES = "STORE_SUBSCR", "STORE_SLICE"
_LOADS = "LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"
_IN_PLACE = {"at", "put", "putmask", "put_along_axis", "place", "copyto", "fill", "fill_diagonal"}
_IN_PLACE |= {"sort", "partition", "shuffle", "update", "reverse", "insert", "pop", "remove", "discard"}
_READING = {"len", "iter", "list", "sorted", "print", "isinstance", "sum", "min", "max", "choice", "choices"}
_READING |= {"sample", "array", "tensor", "as_tensor", "tqdm", "batches", "DataLoader", "TensorDataset"}
_ADDING = {"append", "extend", "add"}
_VIEWING = {"reshape", "ravel", "view", "transpose", "squeeze", "asarray", "from_numpy", "enumerate", "zip"}


def assigned_from(frame: FrameType) -> frozenset[str]:
    """Return those of the code that a frame has yet to run, and of the script's functions that it names."""
    return _assigned_from(frame.f_code, getattr(frame, "f_lasti", 0), functions_of(frame))


@functools.lru_cache(256)
def is_only_added_to(code: CodeType, name: str) -> bool:
    """Return whether the loops of this code fill a variable, as a history, and never read from it."""
    in_loops = [each for loop in statements_in(code) for each in lines_of(code, loop.header, loop.last)]
    for line in in_loops:
        names = list(names_in(line))
        adds = sum(pair[0] == name and pair[1] in _ADDING for pair in itertools.pairwise(names))
        stores = sum(_container_of(line, each) == name for each in line if not any(map(_is_augmented, line)))
        if names.count(name) > adds + stores:
            return False
    return True


def called_ahead(frame: FrameType) -> Functions:
    """Return the script's functions that the code which a frame has yet to run may call."""
    return _ahead_of(frame.f_code, getattr(frame, "f_lasti", 0), functions_of(frame))[1]


def assigned_by_methods(kind: type) -> frozenset[str]:
    """Return those of a class's methods. What its constructor fills in is there before the loop."""
    methods = (each for base in kind.__mro__ for each in vars(base).values() if type(each) is FunctionType)
    return frozenset().union(
        *(_assigned_in(each.__code__) for each in methods if each.__name__ != "__init__")
    )


@functools.lru_cache(256)
def _ahead_of(code: CodeType, offset: int, functions: Functions) -> tuple[list[dis.Instruction], Functions]:
    ahead = reachable(graph_of(code), [instruction_at(code, offset).offset])
    instructions = [each for each in instructions_of(code) if each.offset in ahead]
    return instructions, called_from(names_in(instructions), functions)


@functools.lru_cache(256)
def _assigned_from(code: CodeType, offset: int, functions: Functions) -> frozenset[str]:
    instructions, called = _ahead_of(code, offset, functions)
    own = {each.co_name for each in called}
    passed = {each: _passed_by(instructions_of(each), own) for each in called}
    changing: set[str] = set()
    """The functions that may change an argument."""
    while True:
        found = {each: _assigned_by(instructions_of(each), changing) | passed[each] for each in called}
        new = {each.co_name for each, names in found.items() if not names.isdisjoint(_arguments_of(each))}
        if new <= changing:
            return frozenset(
                _assigned_by(instructions, changing).union(_passed_by(instructions, own), *found.values())
            )
        changing |= new


@functools.lru_cache(256)
def _assigned_in(code: CodeType) -> set[str]:
    return _assigned_by(instructions_of(code), set())


def _assigned_by(instructions: list[dis.Instruction], changing: set[str]) -> set[str]:
    """Return the names that the instructions change in place, and those that they may be views of."""
    found = set(filter(None, (_container_of(instructions, each) for each in instructions)))
    lines = [list(group) for _, group in itertools.groupby(instructions, line_of)]
    for line in lines:
        names = list(names_in(line))
        has_out = any(type(each.argval) is tuple and "out" in each.argval for each in line)
        if has_out or not changing.isdisjoint(names):
            found.update(names)
        for at in (at for at, name in enumerate(names) if name in _IN_PLACE):
            found.update(names[max(at - 1, 0) : at + 3])  # The method's owner, or its first argument.
    augmented = set().union(*(stored_in(line) for line in lines if any(map(_is_augmented, line))))
    views = [(stored_in(line), set(names_in(line))) for line in filter(_may_make_a_view, lines)]
    while (
        new := set().union(*(read for made, read in views if (found | augmented).intersection(made))) - found
    ):
        found |= new
    return found


def _passed_by(instructions: list[dis.Instruction], own: set[str]) -> set[str]:
    """Return the names that are given whole to a library's function, which may change them."""
    found, last_name_at = set(), dict[tuple[int, int], str]()
    for at, each in enumerate(instructions):
        if each.opname.startswith((*_LOADS, "LOAD_METHOD")):
            *_, last_name_at[start_of(each)] = names = list(names_in([each]))
            user = next((one for one in instructions[at + 1 :] if _holds(one, each)), each)
            is_argument = _ends_a_call(user) and start_of(user) != start_of(each)
            if is_argument and last_name_at.get(start_of(user)) not in _READING | _VIEWING | own:
                # Newer Pythons fuse two loads, and keep the position of the first.
                found.update(names if user is instructions[at + 1] else names[:1])
    return found


def _ends_a_call(instruction: dis.Instruction) -> bool:
    has_keywords = instruction.opname == "LOAD_CONST" and type(instruction.argval) is tuple
    return has_keywords or "CALL" in instruction.opname or instruction.opname == "KW_NAMES"


def _holds(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    """Return whether the text of one instruction has that of the other in it."""
    return start_of(outer) <= start_of(inner) and _end_of(outer) >= _end_of(inner)


def _end_of(instruction: dis.Instruction) -> tuple[int, int]:
    place: Any = instruction.positions
    return place.end_lineno or 0, place.end_col_offset or 0


def _may_make_a_view(line: list[dis.Instruction]) -> bool:
    calls = sum(each.opname in ("CALL", "CALL_KW") for each in line)
    return not any(map(_is_augmented, line)) and calls <= sum(name in _VIEWING for name in names_in(line))


def _is_augmented(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")


def _arguments_of(code: CodeType) -> set[str]:
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}


def _container_of(instructions: list[dis.Instruction], store: dis.Instruction) -> str | None:
    """Return the last name before the brackets. Its load begins at the same column as the store does."""
    if store.opname not in _STORES:
        return None
    start, end = start_of(store), _end_of(store)
    parts = [each for each in instructions if each.offset < store.offset and start <= start_of(each) < end]
    if loads := [each for each in parts if start_of(each) == start and each.opname.startswith(_LOADS)]:
        return next(names_in(loads[-1:]))
    # Newer Pythons fuse the load with the one before, and keep the position of that.
    before = [each for each in instructions if each.offset < (parts or [store])[0].offset]
    return [None, *names_in(before[-1:])][-1]
