"""Takes a pass back to its place for a script that just calls `next`, on the loader or on a plain generator.

A checkpoint has the generators that the pass began with. When a step first asks for a batch, the pass begins
again from those, and drops the batches that earlier steps have had.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from reknit.errors import StateError
from reknit.state.inventory import State
from reknit.worker.loops.counters import keeping_counters
from reknit.worker.loops.loader_refusals import refusal
from reknit.worker.loops.readers import OlderIterators, ReadingFrames
from reknit.worker.loops.scopes import Scope
from reknit.worker.session import Session

if TYPE_CHECKING:
    from reknit.worker.loops.script_pass import ScriptPass

Record = dict[str, Any]
Key = tuple[str, str | None]
"""A loader's name, and the line that reads it."""

_MARK = "\0"


@dataclass
class _Followed:
    is_in_generator: bool
    is_from_loop: bool
    settings: dict[str, int]
    frames: set[int]
    """The identities of the generators' frames that read the pass, which live as long as it is open."""
    variable: str | None
    """The name under which the script holds one of those generators."""
    line: str | None = None
    """Where a step first read the pass, once one has."""
    has_replaced: bool = False
    counted_in: list[tuple[Scope, str]] = field(default_factory=list)


class Replays:
    def __init__(
        self,
        session: Session,
        state: State,
        reader: Callable[[], ReadingFrames],
        is_in_step: Callable[[], bool],
        may_skip: Callable[[], bool],
    ) -> None:
        """`may_skip` says whether the script knows its step, and so could go to its place by itself."""
        self.older: OlderIterators | None = None
        self.is_rewound = False
        """Whether the script is running the top of its block again, whose draws will be undone."""
        self._session = session
        self._state = state
        self._reader = reader
        self._is_in_step = is_in_step
        self._may_skip = may_skip
        self._followed: dict[ScriptPass, _Followed] = {}
        self._lines: list[tuple[str, str, Callable[[], Any]]] = []
        """The name and the line of each loader that a step has read."""
        self._generators: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._pending: list[Record] = []
        self._awaited: set[str] = set()
        self._at_loop_end: OlderIterators | None = None
        self._passed_over: dict[str, dict[str, int]] = {}
        """For each loader, the last epoch that was given no batches."""
        self._as_made: dict[str, dict[str, int]] = {}
        """The numbers that each stream had at its first pass."""
        self._counters: dict[Key, dict[str, int]] = {}
        """What `except StopIteration` has counted up to."""
        self._strides: dict[Key, int] = {}
        """The most batches that a step has had."""
        self._reads: dict[Key, int] = {}
        """In this step, if it is the first that reads there."""
        self._replayed: dict[Key, int] = {}
        """The batches that were skipped in this step."""

    def restore(self, records: list[Record]) -> None:
        self._pending = list(records)
        self._awaited = {each["name"] for each in records if each["line"] is not None}

    def name_generators(self, variables: dict[str, Any]) -> None:
        """Note the script's generators, whose names tell two loaders of one kind and size apart."""
        self._generators.update(
            {name: each for name, each in variables.items() if type(each) is GeneratorType}
        )

    def end_loop(self) -> None:
        """Note that the checkpoint is from a loop's end, so that a pass that is made from now on is new."""
        self._at_loop_end = self._at_loop_end or self.older

    def place(self) -> list[Record]:
        followed = [(each, how) for each, how in self._followed.items() if each.is_open()]
        awaited = {each["name"] for each in self._pending}
        return self._pending + [
            each.place()
            | {"line": how.line, "settings": how.settings, "as_made": self._as_made[each.name]}
            | {"variable": how.variable}
            | {"counters": self._counters.get((each.name, how.line), {})}
            | {"stride": self._strides.get((each.name, how.line), 0)}
            for each, how in followed
            if how.line is not None or not (each.name in awaited or how.is_in_generator or each.count())
        ]

    def follows(self, current: "ScriptPass") -> bool:
        return current in self._followed and self._followed[current].line is not None

    def puts_back(self, iterator: Any) -> bool:
        """Return whether this iterator of the script's gives the same batches after a restart."""
        if type(iterator) is not GeneratorType:
            return any(each.iterator() is iterator for each in self._followed)
        return any(
            id(iterator.gi_frame) in how.frames and each.is_open() for each, how in self._followed.items()
        )

    def awaits(self, name: str) -> bool:
        """Return whether reknit, and not the script, takes this loader back to its place."""
        return name in self._awaited

    def follow(self, new: "ScriptPass", reader: ReadingFrames) -> bool:
        """Follow a pass that is about to begin, if it may be one to replay. Return whether one awaits it."""
        is_in_generator = bool(reader.generators)
        is_in_step = self._is_in_step() or reader.is_in_loop_on_advance
        is_from_loop = is_in_step and not (is_in_generator or new.is_from_before)
        self._followed = {each: how for each, how in self._followed.items() if each.iterator() is not None}
        earlier = [each for each in self._followed if each.name == new.name]
        # The script may replace an iterator from before its loop, as after StopIteration.
        held = (each for each in earlier if each.is_open() or each.iterator() is new.iterator())
        is_successor = any(not self._followed[each].is_in_generator for each in held)
        for each in earlier:
            if each.iterator() is new.iterator():
                del self._followed[each]
        if not new.can_restart or (is_from_loop and not is_successor):
            return False
        frames = set(map(id, reader.between))
        variable = next(
            (name for name, each in self._generators.items() if id(each.gi_frame) in frames), None
        )
        how = self._followed[new] = _Followed(
            is_in_generator, is_from_loop, reader.settings(), frames, variable
        )
        as_made = self._as_made.setdefault(new.name, new.numbers if new.is_stream else {})
        new.on_read = lambda: self._on_read(new, how)
        saved = self._pending_for(new, how)
        alike = [(each["length"], each["settings"], each["as_made"]) for each in saved]
        is_moved = self._may_skip() and (new.length, how.settings, as_made) not in alike
        is_new = self._at_loop_end and not (is_from_loop or reader.is_from(self._at_loop_end))
        if saved and (is_moved or is_new):  # The script has given this pass another beginning.
            self._pending.remove(saved[0])
            self._awaited.discard(new.name)
            return False
        return bool(saved) and not is_from_loop

    def end_step(self) -> set[str]:
        """Return the names of the loaders that were replayed or replaced in this step."""
        reads, replayed, self._reads, self._replayed, settled = self._reads, self._replayed, {}, {}, set()
        self._check_read_together()
        for each, how in list(self._followed.items()):
            if how.is_from_loop and not how.has_replaced and self._has_unread(each.name):
                del self._followed[each]  # The iterator from before the loop was another.
                continue
            how.has_replaced = True
            stride = self._strides.get(key := (each.name, how.line), 0)
            if replayed.get(key) and reads[key] > max(stride, replayed[key]) and self._may_skip():
                raise self._refusal(each, replayed[key], "skips batches that reknit has skipped for it")
            if how.line is not None:
                self._strides[key] = max(stride, reads.get(key, each.count() - each.taken))
            if each.name in self._awaited and (how.line is not None or how.is_from_loop):
                settled.add(each.name)
            if how.is_from_loop:
                self._pending = [one for one in self._pending if one["name"] != each.name]
            if how.counted_in:
                values = {name: scope.get(name) for scope, name in how.counted_in}
                self._counters[key] = {name: each for name, each in values.items() if type(each) is int}
            how.counted_in = []
        return settled

    def _check_read_together(self) -> None:
        """Raise if only the order of their reads tells two loaders apart, and a step has left one out."""
        were_read: dict[tuple[str, str], set[bool]] = {}
        for each, how in self._followed.items():
            if how.line is not None and each.is_open():
                alike = were_read.setdefault((each.name, how.line.rstrip(_MARK)), set())
                alike.add(each.count() > each.taken)
                if len(alike) > 1:
                    raise each.refusal(
                        "and by turns another of its size in the same line, which a restart could not tell "
                        "apart. Read each in its own line, or put a `reknit.torch.Batches` in the state"
                    )

    def _has_unread(self, name: str) -> bool:
        """Return whether the script holds an iterator from before its loop that no step has read."""
        return any(
            each.name == name and how.line is None and not how.is_from_loop and each.is_open()
            for each, how in self._followed.items()
        )

    def _on_read(self, current: "ScriptPass", how: _Followed) -> bool:
        """Act when a step first reads a pass. Return whether to hear of the next read too."""
        if how.line is not None:
            if is_counted := (current.name, how.line) in self._reads:
                self._reads[current.name, how.line] += 1
            return is_counted
        reader = self._reader()
        if not (self._is_in_step() or reader.is_in_loop_on_advance):
            current.is_silent = not self.is_rewound and any(
                each["name"] == current.name for each in self._pending
            )
            return True
        current.is_silent = False
        counters, self.older = reader.handler_counters(), self.older or OlderIterators()
        is_plain = reader.only_passes_batches_on(current.epoch) and not (how.is_from_loop and reader.is_a_for)
        if counters is None or not (is_plain and reader.is_unwrapped(current.iterator(), self.older)):
            del self._followed[current]
            return False
        how.line, how.counted_in, how.frames = (
            self._line_of(current, reader),
            counters,
            set(map(id, reader.between)),
        )
        if (key := (current.name, how.line)) not in self._strides:
            self._reads.setdefault(key, 1)  # A later pass's first read stands for the one that found the end.
        if not how.is_from_loop and (awaited := self._pending_for(current, how)):
            self._replay(current, how, min(awaited, key=lambda each: _distance(each, current, how)))
        return key in self._reads

    def _pending_for(self, current: "ScriptPass", how: _Followed) -> list[Record]:
        """Return the records that may be of this pass, and are not those of another generator."""
        own = self._generators.get(how.variable or "")
        return [
            each
            for each in self._pending
            if each["name"] == current.name
            and (own is None or self._generators.get(each.get("variable") or "", own) is own)
        ]

    def _line_of(self, current: "ScriptPass", reader: ReadingFrames) -> str:
        """Return where a step first read this loader, with a mark for each other one that is read there."""
        for name, line, loader in self._lines:
            if name == current.name and loader() is current.loader() is not None:
                return line
        self._lines = [each for each in self._lines if each[2]() is not None]
        taken = {
            how.line for each, how in self._followed.items() if each.name == current.name and each.is_open()
        }
        line = reader.line()
        while line in taken and any((name, other) == (current.name, line) for name, other, _ in self._lines):
            line += _MARK
        self._lines.append((current.name, line, current.loader))
        return line

    def _replay(self, current: "ScriptPass", how: _Followed, saved: Record) -> None:
        if current.epoch != saved["epoch"]:
            self._pass_over(current, saved)
        self._pending.remove(saved)
        with self._session.working("skipping batches") as heartbeat, keeping_counters(self._state) as counts:
            # A stream that counts in the state may go on from there by itself.
            if problem := current.replay(
                saved, heartbeat, may_differ=lambda: self._may_skip() or bool(counts())
            ):
                raise self._refusal(current, saved["taken"], problem)
        if not (current.is_restored or current.is_stream):  # The script has moved it, which is checked.
            self._awaited.discard(current.name)
        key = current.name, how.line
        self._strides[key], self._counters[key] = saved["stride"], saved["counters"]
        self._replayed[key] = current.count()
        self._reads.setdefault(key, 1)
        for scope, name in how.counted_in:
            if name in saved["counters"]:
                scope.assign(name, saved["counters"][name])

    def _pass_over(self, current: "ScriptPass", saved: Record) -> None:
        """End the pass of an earlier epoch at once, so that the generator counts on to the saved one."""
        before, now, wanted = self._passed_over.get(current.name, {}), current.epoch, saved["epoch"]
        if now.keys() != wanted.keys() or not [*before.values()] < [*now.values()] < [*wanted.values()]:
            raise self._refusal(current, saved["taken"], "does not count its epochs as it did")
        self._passed_over[current.name] = now
        del self._followed[current]
        raise StopIteration

    def _refusal(self, current: "ScriptPass", taken: int, problem: str) -> StateError:
        return refusal(self._session.resumed_step, taken, current, problem)


def _distance(saved: Record, current: "ScriptPass", how: _Followed) -> tuple[bool, ...]:
    return (
        saved["line"] != how.line,
        saved["length"] != current.length,
        not (saved["start"] or current.is_from_before),
    )
