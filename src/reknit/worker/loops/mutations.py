"""Reads from a function's bytecode which variables, attributes and items it uses and changes."""

import dis
import functools
import itertools
import re
from types import CodeType
from typing import Any, Literal, NamedTuple

from reknit.worker.loops.control_flow import instructions_of, is_real
from reknit.worker.loops.objects import Step
from reknit.worker.loops.script_functions import names_in

Chain = tuple[Step, ...]
"""A variable, as an item of its namespace, and the steps from there, as in `self.rows[label]`."""
Effect = Literal["read", "changed", "shuffled", "assigned", "counted"]

ANY_ITEM: Step = "item", None
IN_PLACE = re.compile(
    "add|append|appendleft|clear|discard|extend|insert|pop|popleft|remove|reverse|rotate|shuffle|sort|update"
    "|[a-z_]+[a-z]_"
)
_GIVES_ITEMS = "get", "setdefault", "values", "items"
_VARIABLE_LOADS = "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "STORE_FAST_LOAD_FAST"


class Accesses(NamedTuple):
    effects: dict[tuple[Chain, Effect], None]
    calls: list[tuple[Chain, list[Chain]]]
    """Each function that is called, with what its arguments read."""


@functools.lru_cache(1024)
def accesses_of(code: CodeType) -> Accesses:
    """Return those of a function and of the functions in it, with local names for a part resolved."""
    found = Accesses({}, [])
    _Reader(found, {}).read(code)
    return found


def changes_an_argument(code: CodeType) -> bool:
    parameters = set(code.co_varnames[: code.co_argcount])
    return any(
        effect != "read" and chain[0][1] in parameters and all(how == "item" for how, _ in chain)
        for chain, effect in accesses_of(code).effects
    )


class _Reader:
    """All instructions of an expression such as `a.b[c].d()` begin at one place in the source."""

    def __init__(self, found: Accesses, aliases: dict[str, list[Chain]]) -> None:
        self._found, self._aliases = found, aliases
        self._chains: dict[tuple[int, int], list[Chain]] = {}
        self._unplaced: list[Chain] = []
        """The second variable of an instruction that loads two, which has no place of its own."""

    def read(self, code: CodeType) -> None:
        instructions = [each for each in instructions_of(code) if is_real(each) and each.opname != "COPY"]
        value: list[Chain] = []
        for before, each in itertools.pairwise(instructions):
            if each.opname.startswith(("STORE_FAST", "STORE_DEREF")):
                self._aliases[each.argval[0] if type(each.argval) is tuple else each.argval] = value
            if type(each.argval) is CodeType:
                _Reader(self._found, dict(self._aliases)).read(each.argval)
            if each.opname == "FOR_ITER":
                line = _start_of(before)[0]
                sources = self._begun_after((line, -1))
                value = [one if one[-1] == ANY_ITEM else (*one, ANY_ITEM) for one in sources]
            elif each.opname not in ("STORE_FAST", "STORE_DEREF", "UNPACK_SEQUENCE"):
                value = self._step(before, each)

    def _step(self, before: dis.Instruction, instruction: dis.Instruction) -> list[Chain]:
        """Note what an instruction does, and return the chains that its result may stand for."""
        name, start = instruction.opname, _start_of(instruction)
        chains = self._chains.get(start, self._unplaced)
        is_named = before.opname == "LOAD_CONST" and type(before.argval) is str
        is_of_item = name.endswith(("_SUBSCR", "Y_SLICE", "E_SLICE")) or instruction.argrepr == "[]"
        step: Step = (
            ("item", before.argval if is_named else None) if is_of_item else ("attribute", instruction.argval)
        )
        if name.startswith(_VARIABLE_LOADS):
            loaded = [self._aliases.get(each, [(("item", each),)]) for each in names_in([instruction])]
            chains, self._unplaced = (
                loaded[-1 if name.startswith("STORE") else 0],
                loaded[-1] * (len(loaded) > 1),
            )
        elif name == "STORE_ATTR" or (is_of_item and name.startswith(("STORE", "DELETE"))):
            if before.opname == "SWAP":  # An augmented assignment has read its target.
                self._note(chains, "counted")
            else:
                self._note([(*each, step) for each in chains], "assigned")
            return []
        elif is_of_item or name in ("LOAD_ATTR", "LOAD_METHOD"):
            chains = [
                (*each, ANY_ITEM if step[1] in _GIVES_ITEMS and not is_of_item else step) for each in chains
            ]
        elif name.startswith("CALL") and "INTRINSIC" not in name:
            return self._call(chains, start)
        else:
            return []
        self._chains[start] = chains
        self._note(chains, "read")
        return chains

    def _call(self, callees: list[Chain], start: tuple[int, int]) -> list[Chain]:
        arguments = self._begun_after(start)
        for callee in callees:
            name = str(callee[-1][1])
            self._found.calls.append((callee, arguments))
            if "shuffle" in name:
                self._note(arguments, "shuffled")
            elif callee[1:] and IN_PLACE.fullmatch(name):
                self._note([callee[:-1]], "changed")
        self._chains[start] = [each for each in callees if each[-1] == ANY_ITEM]
        return self._chains[start]

    def _begun_after(self, start: tuple[int, int]) -> list[Chain]:
        return [one for place, chains in self._chains.items() if place > start for one in chains]

    def _note(self, chains: list[Chain], effect: Effect) -> None:
        self._found.effects.update(dict.fromkeys((each, effect) for each in chains))


def _start_of(instruction: dis.Instruction) -> tuple[int, int]:
    positions: Any = instruction.positions
    return positions.lineno or 0, positions.col_offset or 0
