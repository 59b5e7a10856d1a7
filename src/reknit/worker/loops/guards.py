"""Decides whether a value that a restore has lost gets a placeholder, or is left to start anew."""

import itertools
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

from reknit.worker.loops import contents
from reknit.worker.loops.code_members import CODE
from reknit.worker.loops.control_flow import instructions_of, is_real
from reknit.worker.loops.objects import ABSENT, is_own
from reknit.worker.loops.placeholder import Placeholder
from reknit.worker.loops.scopes import Scope
from reknit.worker.loops.script_functions import functions_in, functions_of
from reknit.worker.loops.variable_records import Record, find, resolve


def guard(label: str, record: Record, by_name: dict[str, Scope]) -> bool:
    """Put something in a lost value's place that refuses its use, if the script would not make it anew."""
    scope, variable, steps = record["path"]
    key, live, assign = resolve(by_name[scope], variable, steps)
    if type(live) is Placeholder or (live is ABSENT and not steps and "." not in variable):
        return True  # To read a variable that has no value fails by itself.
    if record["kind"] == "iterator" and not record.get("has_a_place"):
        return True
    owner = find((scope, variable, steps[:-1]), by_name) if steps else None
    name = label.rpartition(".")[2] if not steps or steps[-1][0] == "global" else str(steps[-1][1])
    is_of_a_library = bool(steps) and steps[-1][0] == "attribute" and not _is_the_scripts(owner)
    is_a_history = record["is_as_entered"] and type(live) in contents.CONTAINERS
    if key is None or name.startswith("_") or is_of_a_library or is_a_history:
        return False
    if live is None or live is ABSENT:
        home = vars(sys.modules[steps[-1][1][0]]).values() if steps and steps[-1][0] == "global" else ()
        functions = functions_of(by_name[scope].frame).union(functions_in([type(owner), *home]))
        if _is_made_on_first_use(name, [by_name[scope].frame.f_code, *functions]):
            return False
    assign(Placeholder(f"`{label}`", record["type"]))
    return type(find(record["path"], by_name)) is Placeholder


def _is_the_scripts(owner: Any) -> bool:
    return issubclass(type(owner), CODE) or any(map(is_own, type(owner).__mro__))


def _is_made_on_first_use(name: str, functions: Iterable[CodeType]) -> bool:
    """Return whether a function tests an attribute or a global and then assigns it, as for a cache."""
    for code in functions:
        instructions = [*filter(is_real, instructions_of(code))] if name in code.co_names else []
        places = [at for at, each in enumerate(instructions) if each.argval == name]
        for tested, stored in itertools.pairwise(places):
            is_tested = any("JUMP" in each.opname for each in instructions[tested : min(tested + 6, stored)])
            if is_tested and instructions[stored].opname.startswith("STORE"):
                return True
    return False
