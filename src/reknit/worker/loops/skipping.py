"""Undoes what a resumed script draws from the generators while it takes a loader back to its place.

The undisturbed run drew those numbers earlier: a seed for the workers, and each sample's augmentation.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from reknit.worker.loops.loader_positions import LoaderPosition
from reknit.worker.loops.randomness import States, global_states, set_global_states, set_own_states

if TYPE_CHECKING:
    from reknit.worker.loops.script_pass import ScriptPass

_PLACE_AFTER_SEEDING = 624  # Of a Mersenne Twister.


class Skipping:
    """Lasts from the restore until each saved loader has fed a step."""

    def __init__(self, torch_seed: int) -> None:
        self._restored, self._torch_seed = global_states(), torch_seed
        self._targets: dict[str, States] = {}
        """For each loader, the generators as they must be when it is back at its place."""
        self._passes: list[ScriptPass] = []
        """Those that have been read since the restore."""
        self._ended: set[str] = set()
        self.has_begun = False

    def end(self, names: Iterable[str]) -> None:
        self._ended.update(names)

    def begin(
        self,
        new: "ScriptPass",
        begin: Callable[[], None],
        saved: LoaderPosition,
        of_dataset: States,
        replay: Callable[[], None],
    ) -> None:
        """Begin a pass over a loader that fed the checkpoint's step. `of_dataset` has its own generators.

        `replay` makes a stream that the script has skipped in, and that began otherwise, the saved one.
        """
        if any(each.name == new.name and _goes_on(each, new, saved) for each in self._passes):
            begin()  # This one only validates.
            return
        self.has_begun, before = True, global_states()
        begin()
        drawn = global_states()
        # A pass that the script has just seeded takes its order from those draws.
        is_continued = (saved.is_cycled or not saved.is_at_end) and new.global_seed is None
        if is_continued:
            set_global_states(before)
            setattr(new.iterator(), "_base_seed", saved.worker_seed)  # noqa: B010
            if new.is_stream:  # It may shuffle when it is asked for its iterator.
                new.on_begun.append(lambda: set_global_states(before))
        begun = before if is_continued else drawn

        def before_read(count: int) -> None:
            if new.name in self._ended:
                return
            if count == 0:
                now = global_states()
                self._aim(new, before if now == begun else now)
            # An augmented stream begins otherwise each time, so only a further read shows that it skips.
            is_unknown = new.is_stream and new.first != saved.first and not saved.is_at_end
            if is_unknown and count == saved.taken:
                replay()
                self._arrive(new, of_dataset)

        def after_read(count: int) -> bool:
            if new.name in self._ended:
                return False
            is_same = new.first == saved.first
            # A sampler or a stream may repeat itself there, for which a script begins it with a new pass.
            if count == 1 and is_same and new.length is None and global_states() == begun:
                set_global_states(drawn)
            # A step that reads as far by itself may be the first of another pass.
            is_skipping = saved.taken > saved.stride or (is_same and not saved.is_at_end)
            if count == saved.taken and is_skipping and (is_same or new.is_stream):
                self._arrive(new, {} if saved.is_cycled else of_dataset)
            return True

        new.before_read, new.after_read = before_read, after_read

    def _aim(self, new: "ScriptPass", untouched: States) -> None:
        self._passes.append(new)
        target = self._targets.setdefault(new.name, untouched)
        if new.global_seed == self._torch_seed:  # The script has seeded its epoch a second time.
            seeded = ["torch", *_just_seeded(untouched)]
            self._targets[new.name] = target | {name: self._restored[name] for name in seeded}

    def _arrive(self, new: "ScriptPass", of_dataset: States) -> None:
        set_global_states(target := self._targets[new.name])
        set_own_states(new.dataset, of_dataset)
        # Loaders in a `zip` skip by turns, so those that began later found this one's draws.
        names = list(self._targets)
        self._targets |= dict.fromkeys(names[names.index(new.name) :], target)


def _just_seeded(states: States) -> list[str]:
    places = {"python": states["python"][1][-1], "numpy": states["numpy"]["state"].get("pos")}
    return [name for name, place in places.items() if place == _PLACE_AFTER_SEEDING]


def _goes_on(earlier: "ScriptPass", new: "ScriptPass", saved: LoaderPosition) -> bool:
    is_over = earlier.is_exhausted or earlier.count() in (0, earlier.length, saved.left_at)
    return not is_over and earlier.iterator() is not new.iterator()
