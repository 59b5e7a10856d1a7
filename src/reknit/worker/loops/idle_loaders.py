"""Saves what a script's own loaders carry from one pass to the next: generators, and persistent workers."""

import weakref
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from reknit.state.heap import instances_of
from reknit.worker.loops.loader_copies import is_copy
from reknit.worker.loops.loader_refusals import USE_BATCHES
from reknit.worker.loops.persistent_workers import is_saved, states_in
from reknit.worker.loops.randomness import States, own_states, set_own_states
from reknit.worker.loops.script_pass import ScriptPass

Place = dict[str, dict[str, Any]]
Working = Callable[[str], AbstractContextManager[Callable[[], None]]]


class IdleLoaders:
    def __init__(self, saved: Place | None, working: Working) -> None:
        self._working = working
        self._generators: dict[str, States] = dict(saved["generators"]) if saved else {}
        self._workers: dict[str, Any] = dict(saved["workers"]) if saved else {}
        """What was restored for the persistent workers that this process has not started for good."""
        self._keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """Loaders of one kind differ by the generators that they were made with."""
        self._persistent: dict[str, ScriptPass] = {}
        self._restored: list[tuple[weakref.ref[Any], States]] = []

    def place(self, open_loaders: list[Any] | None) -> Place:
        """Leave out the generators of the loaders that are in a pass, or with None, of all."""
        generators = {
            key: own_states(loader)
            for loader, key in self._keys.items()
            if key and open_loaders is not None and not any(each is loader for each in open_loaders)
        }
        workers = {
            key: _workers_in(each)
            for key, each in self._persistent.items()
            if each.iterator() is not None and not is_saved(each.loader())
        }
        return {"generators": self._generators | generators, "workers": workers | self._workers}

    def restore_generators(self) -> None:
        """Give the loaders that the script has made by now their generators, or give them again."""
        found = instances_of("torch.utils.data", "DataLoader") if self._generators else []
        keys = {each: _key_of(each) for each in found if not (is_copy(each) or each in self._keys)}
        matched = {loader: key for loader, key in keys.items() if key in self._generators}
        self._keys.update(matched)
        self._restored += [(weakref.ref(loader), self._generators[key]) for loader, key in matched.items()]
        self._generators = {key: each for key, each in self._generators.items() if key not in keys.values()}
        for reference, states in self._restored:
            set_own_states(reference(), states)

    def leave_to_script(self, current: ScriptPass) -> None:
        """Save no generators for a loader that feeds several steps, since it is taken through its passes."""
        if (loader := current.loader()) is not None:
            self._keys[loader] = ""

    def begin(
        self,
        new: ScriptPass,
        begin: Callable[[], None],
        *,
        goes_on: bool | None,
        is_repeated: bool,
        is_awaited: bool,
    ) -> None:
        """Begin a pass, with the saved workers if they persist.

        `goes_on` says whether it is the checkpoint's pass, if the script is skipping in this loader.
        A pass that `is_awaited` will be replayed, with the workers that it had.
        """
        if (loader := new.loader()) is not None and loader not in self._keys:
            self._keys[loader] = _key_of(loader)
        if not new.is_persistent:
            begin()
            return
        key = f"{new.name} {new.batch_size}"
        last, saved = self._persistent.get(key), self._workers.get(key)
        self._persistent[key] = new
        if new.is_from_before:
            new.is_restored = bool(saved and not saved["start"])
            return
        iterator: Any = new.iterator()
        live = last if last and last.is_restored and last.iterator() is iterator else None
        if saved and live and iterator._num_yielded > saved["taken"]:  # This step has read on in that pass.
            del self._workers[key]
            saved = None
        if not saved:
            new.begin_with_workers(begin, None)
            return
        workers = saved["workers"]
        if goes_on:
            new.is_restored = bool(new.epoch) and new.epoch == saved["epoch"]
        elif saved["idle"] or live or not is_awaited:
            if not saved["idle"]:
                with self._working("skipping batches") as heartbeat:
                    saved["idle"] = (live or new).workers_after(saved, heartbeat)
            workers = workers | {"is_first": False, "at_start": saved["idle"]}
        if goes_on is None and not is_repeated:
            del self._workers[key]
        new.begin_with_workers(begin, workers, keeps_own=goes_on is not None)

    def end_step(self, has_fed: Callable[[str], bool]) -> None:
        for key, each in self._persistent.items():
            if has_fed(each.name):
                self._workers.pop(key, None)

    def check_next_pass(self, new: ScriptPass, taken: int, stride: int) -> None:
        """Raise if a script that skips by itself would not show which pass is the checkpoint's."""
        is_whole = taken == (new.length or new.previous_length) and not taken % stride
        if not (new.epoch or is_whole) and new.has_random_workers():
            raise new.refusal(
                "whose persistent workers draw random numbers, and a step does not end with its pass. "
                f"{USE_BATCHES}, or leave out `persistent_workers`"
            )


def _workers_in(current: ScriptPass) -> dict[str, Any]:
    """Return what the next pass depends on. Asking busy workers would wait for the batches that they load."""
    is_busy = current.is_open() and current.is_prefetching()
    place = current.place()
    idle = None if is_busy else states_in(current.iterator())
    return {name: place[name] for name in ("workers", "epoch", "taken", "start")} | {"idle": idle}


def _key_of(loader: Any) -> str:
    """Return "" for a loader that has no generators."""
    states = {path: each for path, each in own_states(loader).items() if type(each) is not int}
    return f"{type(loader.dataset).__name__} {zlib.crc32(ascii(states).encode())}" if states else ""
