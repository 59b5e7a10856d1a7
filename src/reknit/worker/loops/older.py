"""Names each object from before the loops by where it then was, since the loop may move it elsewhere."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from reknit.worker.loops.objects import ABSENT

Name = tuple[Any, ...]


class Older:
    """A resumed script makes the same objects in the same places, so a name holds across processes."""

    def __init__(self, of_state: dict[str, Any]) -> None:
        self._of_state = of_state
        self._names: dict[int, Name] = {}
        self._references: dict[Name, Callable[[], Any]] = {}
        self._counts = Counter[object]()
        self._has_state = False

    def note(self, value: Any, path: object) -> None:
        if not self._known_as(value):
            self._counts[path] += 1
            self._add(value, (path, self._counts[path]))

    def name_of(self, value: Any, *, is_in_state: bool = False) -> Name | None:
        if is_in_state:
            self._note_state()
        return self._known_as(value)

    def find(self, name: Name) -> Any:
        self._note_state()
        found = self._references[name]() if name in self._references else None
        return ABSENT if found is None else found

    def alive(self) -> list[Any]:
        return [each() for each in self._references.values()]

    def _known_as(self, value: Any) -> Name | None:
        name = self._names.get(id(value))
        return name if name and value is not None and self._references[name]() is value else None

    def _note_state(self) -> None:
        """This waits for its first use, since a large model has thousands of parts."""
        for name, root in () if self._has_state else self._of_state.items():
            is_module = hasattr(type(root), "named_modules")
            for path, each in (
                [*root.named_modules(), *root.named_parameters()] if is_module else [("", root)]
            ):
                self._add(each, (name, path))
        self._has_state = True

    def _add(self, value: Any, name: Name) -> None:
        try:  # The loop may drop a large object to free its memory.
            self._references[name] = weakref.ref(value)
        except TypeError:
            self._references[name] = lambda: value
        if not self._known_as(value):
            self._names[id(value)] = name
