"""Saves what training changes in a trainer's callbacks, in a subclass, and in the script's variables."""

import inspect
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

from reknit.state.inventory import State
from reknit.worker.loops import layers
from reknit.worker.loops.liveness import Live
from reknit.worker.loops.objects import ABSENT, attributes_of, is_own
from reknit.worker.loops.passes import Place
from reknit.worker.loops.randomness import count_as_global, global_states, set_global_states
from reknit.worker.loops.scopes import Scope, scopes_of
from reknit.worker.loops.variable_records import Records, completed, find
from reknit.worker.loops.variables import Variables

_CLOCKS = time.time, time.monotonic, time.perf_counter
_SETTING = int, float, str, type(None)
_NO_NAMES = Live(frozenset(), frozenset(), frozenset())
_OF_OWNERS = "trainer"
"""The name of the scope that has their attributes."""


class Owner(NamedTuple):
    """An object whose attributes are watched, whatever its class, and also if they begin with `_`."""

    instance: Any
    skipped: Container[str] = ()
    settings: Mapping[str, Any] = {}
    """Plain values as they were made. Each is looked at only while it differs, since there are hundreds."""
    is_module: bool = False


class _AnyName(frozenset[str]):
    """A hook may read or assign any attribute."""

    def __contains__(self, name: object) -> bool:
        return True


class _MethodFrame:
    """Stands in for the frame of a method that is not running."""

    def __init__(self, code: CodeType) -> None:
        self.f_code, self.f_lasti = code, 0
        self.f_locals: dict[str, Any] = {}


class _Unwatched:
    """The private names, and some others."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return not (isinstance(name, str) and name.isidentifier()) or name[0] == "_" or name in self._names


def settings_in(instance: Any, *skipped: str) -> Owner:
    """Watch a library's object only for its plain settings, and for the attributes that a hook adds."""
    settings = {name: each for name, each in vars(instance).items() if isinstance(each, _SETTING)}
    return Owner(instance, _Unwatched({*vars(instance).keys() - settings.keys(), *skipped}), settings)


def count_generators_of(caller: FrameType) -> None:
    """Count the script's generators as global ones before a trainer begins its first pass, which may draw."""
    count_as_global(
        {f"{each.name}:{name}": one for each in scopes_of([caller]) for name, one in each.read().items()}
    )


class _Attributes(Scope):
    """Presents the owners' attributes as variables, each named `owner.attribute`."""

    owners: Mapping[str, Owner]

    def read(self) -> dict[str, Any]:
        return _attributes_of(self.owners)

    def assign(self, name: str, value: object) -> None:
        owner, _, attribute = name.rpartition(".")
        how, _, part = attribute.partition(" ")
        if part and self.owners[owner].is_module:
            layers.part_of(self.owners[owner].instance, how, part)[1](value)
        else:
            object.__setattr__(self.owners[owner].instance, attribute, value)


class TrainerVariables:
    """Make it after the restore, and before any callback has run. Only what changes from then on is saved."""

    def __init__(
        self,
        state: State,
        objects: dict[str, Any],
        caller: FrameType,
        owners: Mapping[str, Owner],
        opaque: Sequence[object] = (),
    ) -> None:
        """`caller` is the script's frame that started training. Nothing in `opaque` is looked into."""
        known = {"state": dict(state), "opaque": [*opaque, *(each.instance for each in owners.values())]}
        self._owners, self._caller = owners, caller
        self._script = scopes_of([caller])
        # These have no variables. They tell the walk which attributes of a model or a dataset get assigned.
        self._methods = [
            Scope("", cast(FrameType, _MethodFrame(code)), False, _NO_NAMES)
            for each in owners.values()
            for code in _methods_of(type(each.instance))
        ]
        self._clock_readings: dict[str, float] = {}
        whole = {name: each._replace(settings={}) for name, each in owners.items()}
        self._as_made = Variables(known, objects).record([self._attributes(whole)], to_keep=True)
        self._variables = Variables(known, objects)
        self._variables.enter_run(self._scopes())
        self._variables.enter_loop(self._scopes())
        count_as_global(self._variables.values(self._script) | dict(state))

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Run the callbacks' first hook. A time that it notes belongs to this process, and is not saved."""
        before = [clock() for clock in _CLOCKS]
        yield
        spans = [(start, clock()) for start, clock in zip(before, _CLOCKS, strict=True)]
        self._clock_readings = {
            name: value
            for name, record in self.record().items()
            if type(value := record.get("content")) is float and any(a <= value <= b for a, b in spans)
        }

    def record(self, *, to_keep: bool = False) -> Records:
        """Return what has changed. Records `to_keep` copy small values, and leave out the others."""
        records = self._variables.record(self._scopes(), to_keep=to_keep)
        for name, reading in self._clock_readings.items():
            if records.get(name, {}).get("content") is reading:
                del records[name]
        return {name: each for name, each in records.items() if not self._is_the_librarys(*each["path"])}

    def put(self, records: Records, *, is_resized: bool, has_arrived: bool = True) -> None:
        """Put records back. Once training `has_arrived` where they were made, warn of what they lack."""
        records = {name: each for name, each in records.items() if not self._has_no_owner(*each["path"][:2])}
        # A hook that has run again may have changed what the records have as it was made.
        unchanged = (self.record().keys() - records.keys()) & self._as_made.keys()
        as_made = {
            name: self._as_made[name] | {"is_as_entered": True}
            for name in unchanged
            if self._as_made[name]["kind"] == "data"
        }
        self._variables.restorer.put(as_made, self._scopes(), is_resized=False)
        lost = self._variables.restorer.put(records, self._scopes(), is_resized=is_resized)
        if has_arrived:
            self._variables.restorer.report(lost)
            self._as_made = {}

    def put_attributes(self, records: Records, *, is_resized: bool) -> None:
        """Put back those of the owners, and leave the script's variables as they are."""
        own = {name: each for name, each in records.items() if each["path"][0] == _OF_OWNERS}
        self.put(own, is_resized=is_resized, has_arrived=False)

    def moment(self) -> Place:
        """Return the generators and the small variables, for a hook that a resume will run again."""
        return {"random": global_states(), "variables": self.record(to_keep=True)}

    def put_moment(self, moment: Place, latest: Records, *, is_resized: bool) -> None:
        """Go back to a moment. The `latest` records stand in for what was too large to copy."""
        self.put(completed(moment["variables"], latest), is_resized=is_resized, has_arrived=False)
        set_global_states(moment["random"])

    def _is_the_librarys(self, scope: str, variable: str, steps: tuple[Any, ...]) -> bool:
        """Return whether a path leads into a private attribute that a library keeps on the script's model."""
        return any(
            find((scope, variable, steps[:at]), {each.name: each for each in self._scopes()})
            is owner.instance
            for owner in self._owners.values()
            if owner.is_module
            for at, (how, name) in enumerate(steps)
            if how == "attribute" and name in owner.skipped and name[0] == "_" and name != "_hparams"
        )

    def _has_no_owner(self, scope: str, variable: str) -> bool:
        """Return whether it is an attribute of a callback that the script no longer has."""
        return scope == _OF_OWNERS and variable.rpartition(".")[0] not in self._owners

    def _attributes(self, owners: Mapping[str, Owner]) -> Scope:
        names = _AnyName()
        scope = _Attributes(_OF_OWNERS, self._caller, False, Live(names, names, frozenset()))
        scope.owners = owners
        return scope

    def _scopes(self) -> list[Scope]:
        return [self._attributes(self._owners), *self._script, *self._methods]


def _attributes_of(owners: Mapping[str, Owner]) -> dict[str, Any]:
    parts = {
        f"{name}.{how} {part}": value
        for name, owner in owners.items()
        if owner.is_module
        for (how, part), value in layers.parts_of(owner.instance, is_the_scripts=True).items()
    }
    # A class leads to what its methods keep, such as the variables of the function that has made it.
    kinds = {f"{name}.__class__": type(owner.instance) for name, owner in owners.items()}
    parts |= {name: kind for name, kind in kinds.items() if is_own(kind)}
    return parts | {
        f"{name}.{attribute}": value
        for name, owner in owners.items()
        for attribute, value in attributes_of(owner.instance).items()
        if owner.settings.get(attribute, ABSENT) is not value and attribute not in owner.skipped
    }


def _methods_of(kind: type) -> list[CodeType]:
    """Return the code of the methods that the script has given a class, other than its constructor."""
    methods = [vars(base) for base in kind.__mro__ if is_own(base)]
    functions = [each for own in methods for name, each in own.items() if name != "__init__"]
    return [inspect.unwrap(each).__code__ for each in functions if inspect.isfunction(each)]
