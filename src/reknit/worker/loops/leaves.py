"""The parts of a script's variables that are saved one by one, and the paths that lead to them."""

from typing import Any, Literal, NamedTuple

from reknit.worker.loops.objects import (
    Step,
)
from reknit.worker.loops.scopes import Scope

Path = tuple[str, str, tuple[Step, ...]]
"""A scope, a variable in it, and the steps from there."""
LeafKind = Literal["data", "generator", "state_dict", "module", "tensorflow", "object", "iterator", "alias"]

TO_CODE = "class", "base", "global", "cell", "link"
_MARKS = {"layer": "layer ", "hooks": "hooks of ", "hook_owner": "hook ", "base": "base ", "cell": "cell "}


class Leaf(NamedTuple):
    scope: Scope
    variable: str
    steps: tuple[Step, ...]
    key: object
    """The same for one attribute of one object, by whichever variable it is reached."""
    kind: LeafKind
    value: Any
    content: Any
    """What is saved of the value, or None."""
    fingerprint: int
    owner: Any = None

    @property
    def can_be_saved(self) -> bool:
        return self.kind not in ("object", "iterator")

    @property
    def path(self) -> Path:
        return self.scope.name, self.variable, self.steps

    @property
    def label(self) -> str:
        return label_of(self.path)

    @property
    def name(self) -> str:
        """That of its record."""
        return f"{self.scope.name}:{self.label}"

    @property
    def is_in_code(self) -> bool:
        """Whether a class, a closure or another module has it, where liveness cannot say if it is read."""
        return any(how in TO_CODE for how, _ in self.steps)


def label_of(path: Path) -> str:
    label = path[1]
    for how, key in path[2]:
        if how == "global":
            label = ".".join(key)
        else:
            label += f"[{key!r}]" if how in ("item", "entry") else f".{_MARKS.get(how, '')}{key}"
    return label


def key_of(owner: object, step: Step) -> object:
    """A global is the same leaf for each function that names it."""
    return step if step[0] == "global" else (id(owner), step)


class LeafSite(NamedTuple):
    """A place that may hold a leaf."""

    scope: Scope
    variable: str
    steps: tuple[Step, ...]
    key: object
    value: Any
    owner: Any
