"""Saves what a callback, or the model's own code, keeps elsewhere: in globals, closures and other objects."""

import logging
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from reknit.errors import ConfigError
from reknit.state.generators import standard_generator
from reknit.state.keras_kinds import is_a
from reknit.state.outlines import outline_of
from reknit.state.own_code import is_own_module
from reknit.state.tf_data_code import DataCode, is_private
from reknit.state.tf_variables import OtherVariables
from reknit.tensorflow.iterators import iterator_over, list_under, remainder_of
from reknit.tensorflow.python_state import PythonState, is_under
from reknit.worker.loops import contents
from reknit.worker.loops.descriptions import is_simple
from reknit.worker.loops.process_objects import is_of_a_process

_LOOKED_AT = 64  # Items of a list. A longer one is data.

log = logging.getLogger("reknit")


class Reached:
    """The values, random generators and variables that some code can reach, and that nothing else saves."""

    def __init__(
        self, roots: Sequence[Any], model: Any, saved: Callable[[], Container[int]], feeds: Sequence[DataCode]
    ) -> None:
        """`saved` returns the identities of the variables that the state has."""
        self._code = PythonState(*roots, closed=[model], is_checked=False)
        self._saved, self._feeds = saved, feeds
        self._first_variables = set(self._variables())
        self._has_warned = False

    def state_dict(self, attributes: Collection[str] = ()) -> dict[str, Any]:
        """Leave out those `attributes` of the first root."""
        iterators = self._saved_iterators()
        left_out = {f"0/{name}" for name in attributes} | self._left_out()
        left_out.update(path for paths, *_ in iterators for path in paths)
        changed = {path: each for path, each in self._code.changed().items() if not is_under(path, left_out)}
        changes = self._code.changes(*self._feeds, changed=changed) if changed else b""
        variables = {path: each.read() for path, each in self._variables().items()}
        return {
            "changes": changes,
            "draws": self._code.draws(),
            "variables": variables,
            "iterators": iterators,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._code.apply(state.get("changes", b""))
        self._load_iterators(state.get("iterators", ()))
        self._code.set_draws(state.get("draws", {}))
        for path, variables in self._variables().items():
            variables.write(state.get("variables", {}).get(path, ()))
        if not self._has_warned and (lost := sorted(self._lost())):
            log.warning(
                "%s could not be saved, and so starts anew. If training depends on it, keep plain values or "
                "arrays, or give the callback `state_dict` and `load_state_dict`.",
                ", ".join(f"`{path.rpartition('/')[2]}`" for path in lost),
            )
        self._has_warned = True

    def check_variables(self) -> None:
        """Raise if there are new ones, which a restart would not have."""
        self._code.bindings()
        new = [path for path in self._variables() if path not in self._first_variables]
        if path := next((each for each in new if not is_private(each)), None):
            raise ConfigError(
                f"`{path.split('/')[-2]}` has got variables during training, which a restart would not have. "
                "Make them before `fit` or in `on_train_begin`, and assign to them later. If training does "
                "not depend on them, begin its name with an underscore."
            )

    def check_iterators(self) -> None:
        """Raise if there is one whose place cannot be saved."""
        lost = [path for each, paths in self._iterators() if not remainder_of(each) for path in paths]
        lost += [
            path
            for path, value in self._own_values().items()
            if type(value) in (list, tuple) and any(map(self._is_an_iterator, value[:_LOOKED_AT]))
        ]
        if path := next((each for each in lost if not is_private(each)), None):
            raise ConfigError(
                f"A callback or the model's code has an iterator in `{path.rpartition('/')[2]}`, which would "
                "start anew after a restart. Keep an index in its place, or give the callback `state_dict` "
                "and `load_state_dict`. If training does not depend on it, begin its name with an underscore."
            )

    def _saved_iterators(self) -> list[tuple[list[str], str, list[Any], str | None]]:
        """Return the paths of each, what it has left, and the path of the list that it reads."""
        if not (found := self._iterators()):
            return []
        lists = {id(each): path for path, each in self._own_values().items() if type(each) is list}
        return [
            (paths, *rest, lists.get(id(list_under(each))))
            for each, paths in found
            if (rest := remainder_of(each))
        ]

    def _load_iterators(self, saved: Sequence[Any]) -> None:
        """Make anew those that are elsewhere, since an iterator cannot go back."""
        live = self._saved_iterators() if saved else []
        for paths, kind, items, source in (each for each in saved if each not in live):
            self._code.assign(paths, iterator_over(kind, items, self._own_values().get(source)))

    def _iterators(self) -> list[tuple[Any, list[str]]]:
        found: dict[int, tuple[Any, list[str]]] = {}
        for path, value in self._own_values().items():
            if self._is_an_iterator(value):
                found.setdefault(id(value), (value, []))[1].append(path)
        return list(found.values())

    def _is_an_iterator(self, value: Any) -> bool:
        """The script's own classes keep their place in attributes, and the feeds keep that of the data."""
        if not issubclass(type(value), Iterator) or is_own_module(type(value).__module__):
            return False
        has_ended = isinstance(value, GeneratorType) and not value.gi_frame
        is_data = is_a(value, "PyDataset", "Sequence") or any(each.reaches(value) for each in self._feeds)
        return not (has_ended or is_data or is_of_a_process(value))

    def _own_values(self) -> dict[str, Any]:
        left_out, bindings = self._left_out(), self._code.bindings().items()
        return {path: each.value for path, each in bindings if not is_under(path, left_out)}

    def _variables(self) -> dict[str, OtherVariables]:
        saved = self._saved() if self._code.variables else ()
        found = {path: OtherVariables(each, saved) for path, each in self._code.variables.items()}
        return {path: each for path, each in found.items() if each}

    def _left_out(self) -> set[str]:
        """As in a loop, an underscore marks a variable of one process. A dataset may hold caches."""
        return {
            path
            for path, (owner, name, value) in self._code.bindings().items()
            if (isinstance(owner, FunctionType | ModuleType) and str(name).startswith("_"))
            or is_a(value, "PyDataset", "Sequence")
        }

    def _lost(self) -> Iterator[str]:
        left_out = self._left_out()
        for path, (_, _, value) in self._code.bindings().items():
            is_lost = path in self._code.unsaved and not callable(value)
            if is_lost and not (is_private(path) or is_under(path, left_out) or is_of_a_process(value)):
                yield path


class ModelCode(Reached):
    """What the script's layers and loss can reach, and the attributes of layers that training changes."""

    def __init__(self, model: Any, saved: Callable[[], Container[int]], feeds: Sequence[DataCode]) -> None:
        self._layers, self._is_eager = list(model._flatten_layers()), bool(model.run_eagerly)
        own = [each for each in self._layers if is_own_module(type(each).__module__)]
        parts = (each for layer in own for each in vars(layer).values())
        objects = [each for each in parts if standard_generator(each) or is_simple(type(each))]
        roots = getattr(model, "loss", None), *dict.fromkeys(map(type, own)), *objects
        super().__init__(roots, model, saved, feeds)
        self._initial = {key: outline_of(value) for key, value in self._attributes().items()}
        self._fingerprints = {path: each.fingerprint() for path, each in self._variables().items()}

    def state_dict(self, attributes: Collection[str] = ()) -> dict[str, Any]:
        """Leave out the variables that are as they were, such as those of a large frozen teacher."""
        state, now = super().state_dict(), self._attributes().items()
        for path, each in self._variables().items():
            if self._fingerprints.get(path) == each.fingerprint():
                del state["variables"][path]
        changed = {key: each for key, each in now if self._initial.get(key) != outline_of(each)}
        return state | {"attributes": changed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for path in state["variables"]:
            self._fingerprints.pop(path, None)
        for (index, name), value in state["attributes"].items():
            self._initial.pop((index, name), None)
            for own in (each.__dict__ for each in self._layers[index : index + 1]):
                if isinstance(own.get(name), list) and isinstance(value, list):  # Keras has wrapped it.
                    own[name][:] = value
                else:
                    own[name] = value

    def _attributes(self) -> dict[tuple[int, str], Any]:
        """A traced step changes none, but a callback may anneal a number and have the step traced again."""
        found = {
            (index, name): list(each) if isinstance(each, list) else each
            for index, layer in enumerate(self._layers)
            for name, each in vars(layer).items()
            if isinstance(each, float | np.floating) or self._is_eager
            if not name.startswith(("_", "built", "stop_"))
        }
        return {key: each for key, each in found.items() if contents.survey(each, ()).is_data}
