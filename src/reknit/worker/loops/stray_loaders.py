"""Follows the PyTorch loaders that a loop on `steps` or `advance` reads itself, so that it resumes exactly.

If the script just calls `next`, `Replays` takes the pass back to its place. Any other script must skip to its
step, and one that cannot is refused in its first steps. For the rest, a checkpoint records where each pass
stood, and the first step that it feeds after a restart is compared with that before it counts.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any

from reknit.state.heap import instances_of
from reknit.state.holder import Holder
from reknit.state.inventory import Inventory, State
from reknit.worker.loops.block_start import BlockStart
from reknit.worker.loops.checks import WATCHED_STEPS
from reknit.worker.loops.counters import counters_in
from reknit.worker.loops.loader_positions import LoaderPosition, epochs_since
from reknit.worker.loops.loader_refusals import (
    check_can_resume,
    check_place,
    check_stateful_loaders,
    may_hold_a_loader,
    refusal,
    refusal_to_resize,
)
from reknit.worker.loops.pass_tracker import PassTracker
from reknit.worker.loops.randomness import (
    States,
    global_states,
    own_states,
    set_global_states,
    set_own_states,
)
from reknit.worker.loops.readers import OlderIterators, ReadingFrames
from reknit.worker.loops.replays import Replays
from reknit.worker.loops.saved_place import SavedPlace
from reknit.worker.loops.skipping import Skipping
from reknit.worker.loops.stateful_workers import add_generators_to_states
from reknit.worker.session import Session

if TYPE_CHECKING:
    from reknit.worker.loops.idle_loaders import IdleLoaders
    from reknit.worker.loops.script_pass import ScriptPass


class StrayLoaders:
    _entry: tuple[FrameType, int]
    _idle: "IdleLoaders"

    def __init__(self, session: Session, state: State, is_in_step: Callable[[], bool]) -> None:
        self.may_resize = False
        self.is_repeating: Callable[[], bool] = lambda: False
        """Whether a loop on `epochs` is running code again that it had run before the checkpoint."""
        self._session = session
        self._state = state
        self._is_in_step = is_in_step
        self._replays = Replays(
            session, state, lambda: ReadingFrames(*self._entry), is_in_step, self.may_skip
        )
        self._passes: list[ScriptPass] = []
        self.tracker = PassTracker(session, self._on_next_pass, self._check_early)
        self._restored: dict[str, Any] | None = None
        self._of_earlier_run: dict[str, Any] | None = None
        """It is saved again until the first step, so that a run without steps changes nothing."""
        self._expected: dict[str, LoaderPosition] = {}
        """The restored positions of the loaders that have not fed a step since."""
        self._older: dict[int, object] = {}
        """The datasets from before the run, which will too."""
        self._steps = 0
        self._skipping: Skipping | None = None
        self._has_read_step = self._has_counter = self._has_seen_loop = self._is_in_batches = False
        self._is_following = False
        self._counters: list[int] = []
        self._earlier: tuple[dict[str, Any] | None, bool] | None = None
        self.block_start = BlockStart(session)

    def holder(self, inventory: Inventory) -> Holder | None:
        if not self._is_following:  # A restore starts their workers.
            add_generators_to_states(inventory.objects.values())
        return SavedPlace(self._place, self._restore) if "torch" in sys.modules else None

    def following(self, script: FrameType) -> AbstractContextManager[None]:
        """Follow the passes of the script that has just entered the run in this frame."""
        if "torch" not in sys.modules:
            self.block_start.enter(may_rewind=True)
            return nullcontext()
        from reknit.worker.loops.idle_loaders import IdleLoaders
        from reknit.worker.loops.torch_hooks import following

        session, self._entry = self._session, (script, script.f_lasti)
        if self._restored and self._restored["run"] != session.run_number:
            self._restored, self._of_earlier_run = None, self._restored
        restored, self._is_following = self._restored, True
        is_same_size = bool(restored and restored["ranks"] == session.world_size)
        self._idle = IdleLoaders(restored["idle"] if restored and is_same_size else None, session.working)
        if restored:
            self._has_counter = restored["has_counter"]
            self._skipping = Skipping(sys.modules["torch"].initial_seed())
            self._expected = {name: LoaderPosition(*each) for name, each in restored["positions"].items()}
            self.tracker.kept, self._is_in_batches = set(restored["kept"]), restored["is_in_batches"]
        if restored and any(restored["datasets"].values()):
            datasets = (
                getattr(each, "dataset", None) for each in instances_of("torch.utils.data", "DataLoader")
            )
            self._older = {id(each): each for each in datasets}
        if restored and is_same_size:
            self._replays.restore(restored["replays"])
            self._idle.restore_generators()
        replayed = {each["name"] for each in restored["replays"]} if restored else set()
        self._replays.is_rewound = self.block_start.enter(may_rewind=self._expected.keys() <= replayed)
        return following(self._begin)

    def is_replayed(self, iterator: Any) -> bool:
        return self._replays.puts_back(iterator)

    def name_generators(self, variables: dict[str, Any]) -> None:
        self._replays.name_generators(variables)

    def note_step_read(self) -> None:
        self._has_read_step |= not self._steps

    def may_skip(self) -> bool:
        """Return whether the script knows its step, and so could go to its place by itself."""
        return self._has_read_step or self._has_counter

    @property
    def has_counters(self) -> bool:
        return any(True for _ in counters_in(self._state))

    @property
    def has_passes(self) -> bool:
        return bool(self._passes)

    @property
    def has_moved(self) -> bool:
        """Whether the place to save is not the one that the last step has left."""
        return self._earlier[1] if self._earlier else any(each.count() > each.taken for each in self._passes)

    def as_now(self) -> Callable[[], AbstractContextManager[None]]:
        """Return a context in which a save holds the loaders' places as they are now."""
        now = self._place(), self.has_moved

        @contextmanager
        def rewound() -> Iterator[None]:
            self._earlier = now
            try:
                yield
            finally:
                self._earlier = None

        return rewound

    def note_loop(self) -> None:
        """Note that a resumed script will be seen to come to its loop."""
        self._has_seen_loop = True

    def begin_loop(self) -> None:
        """Undo what the script has drawn on its way to the loop that the checkpoint is from."""
        self.note_loop()
        if self._is_following and self._restored:
            self._idle.restore_generators()
        self.end_repeat()

    def begin_steps(self) -> None:
        restored = self._restored
        if self._is_following and (restored is None or restored["positions"] or restored["replays"]):
            self._replays.older = OlderIterators()
        self.begin_loop()

    def rewind(self, states: States) -> None:
        """Set the generators for code that runs again, unless a loader is on its way back."""
        if not (self._skipping and self._skipping.has_begun):
            self.block_start.rewind(states)

    def end_repeat(self) -> None:
        if not (self._skipping and self._skipping.has_begun):
            self.block_start.end()
        self._replays.is_rewound = False

    def expect_nothing(self) -> None:
        """Let the next step begin any pass, since it belongs to another loop than the checkpoint's."""
        self._stop_expecting(list(self._expected))
        self._replays.end_loop()

    def forget(self) -> None:
        """Record no position for this step, which is one of `run.batches`, or was left."""
        self._stop_expecting(list(self._expected))
        self._restored, self.tracker.positions, self._is_in_batches = None, {}, True
        self.block_start.give_way()
        self._replays.is_rewound = False
        for each in self._passes:
            each.keeps_last = False

    def end_step(self) -> None:
        """Note where the loaders stand. Raise if this step has had other batches than it should."""
        self.block_start.give_way(is_kept=self._has_seen_loop)
        if not self._is_following:
            return
        self._steps, self._is_in_batches = self._steps + 1, False
        if self._steps == 1 and not self._session.resumed_step:
            check_stateful_loaders(self._session)
        if self._steps <= WATCHED_STEPS:
            before, self._counters = self._counters, list(counters_in(self._state))
            self._has_counter |= self._steps > 1 and before != self._counters
        self._replays.is_rewound = False
        if self._passes or self.tracker.positions or self._expected:
            self._note_positions()

    def _note_positions(self) -> None:
        self._stop_expecting(list(self._replays.end_step()))
        self.tracker.end_step(self._passes, self._expected)
        self._idle.end_step(self.tracker.fed.__contains__)
        is_resized = bool(self._restored and self._restored["ranks"] != self._session.world_size)
        for name in self.tracker.fed & self._expected.keys():
            check_place(self._session, self._expected[name], self.tracker.latest[name], is_resized=is_resized)
        self._stop_expecting(
            [name for name, each in self._expected.items() if name in self.tracker.fed or not each.is_lasting]
        )

    def _stop_expecting(self, names: list[str]) -> None:
        if self._skipping:
            self._skipping.end(names)
        self._expected = {name: each for name, each in self._expected.items() if name not in names}

    def _begin(self, new: "ScriptPass", begin: Callable[[], None]) -> None:
        reader, objects = ReadingFrames(*self._entry), self._session.objects.values()
        new.epoch = {} if new.is_from_before else reader.epoch(is_in_step=self._is_in_step())
        new.is_begun_in_step = self._is_in_step() and not reader.generators
        is_stray = not any(_positions_itself(each, new) for each in objects)
        is_held = any(map(may_hold_a_loader, objects))
        is_awaited = is_stray and not is_held and self._replays.follow(new, reader)
        saved = self._expected_for(new)
        is_awaited &= saved is None
        is_in_step = self._is_in_step() or reader.is_in_loop_on_advance
        is_before_loop = not (self._steps or self._is_in_batches or is_in_step)

        def begin_with_workers() -> None:
            since = saved and epochs_since(saved, new)
            goes_on = saved and (saved.is_cycled or since == 0 or not (saved.is_at_end or since == 1))
            is_repeated = self.is_repeating() or is_before_loop
            self._idle.begin(new, begin, goes_on=goes_on, is_repeated=is_repeated, is_awaited=is_awaited)

        if saved and self._skipping and self._restored:
            if self._replays.is_rewound:
                self.end_repeat()
                new.begin_from_here()
            is_resized = self._restored["ranks"] != self._session.world_size
            of_dataset = {} if is_resized else self._restored["datasets"][new.name]
            if saved.is_at_end and (new.name in self.tracker.kept or id(new.dataset) in self._older):
                set_own_states(new.dataset, of_dataset)
            self._skipping.begin(new, begin_with_workers, saved, of_dataset, lambda: self._replay_stream(new))
        else:
            if is_awaited and not self._replays.is_rewound:  # The undisturbed run drew its seeds earlier.
                before = global_states()
                new.on_begun.append(lambda: set_global_states(before))
            begin_with_workers()
        self._passes = [each for each in self._passes if each.iterator() not in (None, new.iterator())]
        if is_stray:
            self._passes.append(new)

    def _replay_stream(self, current: "ScriptPass") -> None:
        stream = self._restored and self._restored["streams"].get(current.name)
        if stream and stream["start"] and current.can_restart and current.is_like(stream):
            with self._session.working("skipping batches") as heartbeat:
                if problem := current.replay(stream, heartbeat, may_differ=lambda: False):
                    raise refusal(self._session.resumed_step, stream["taken"], current, problem)

    def _expected_for(self, new: "ScriptPass") -> LoaderPosition | None:
        """Return the position that the script must take this loader to, and see if its pass had ended."""
        saved = self._expected.get(new.name)
        if not (saved and self._restored) or self._replays.awaits(new.name):
            return None
        if saved.is_at_end or new.is_from_before:
            return saved
        if (since := epochs_since(saved, new)) == 1 and self._has_read_step:
            same = (each for each in self._passes if each.name == new.name)
            if not any(each.is_exhausted and epochs_since(saved, each) == 0 for each in same):
                self.tracker.cuts[new.name] = (
                    new,
                    saved,
                )  # Otherwise this step has read the rest of that pass.
            has_ended = True
        elif since != 0 and not saved.left_at and (stream := self._restored["streams"].get(new.name)):
            with self._session.working("skipping batches") as heartbeat:
                has_ended = new.had_ended(stream, heartbeat)
        else:
            has_ended = False
        self._expected[new.name] = saved._replace(left_at=saved.taken) if has_ended else saved
        return self._expected[new.name]

    def _on_next_pass(self, current: "ScriptPass", last: LoaderPosition) -> None:
        if not self._replays.follows(current):
            self._idle.check_next_pass(current, last.taken, last.stride)

    def _check_early(self, current: "ScriptPass", *, is_every_step: bool, has_fed_two_steps: bool) -> None:
        if has_fed_two_steps:
            self._idle.leave_to_script(current)
        if self.may_resize and is_every_step:
            raise refusal_to_resize(current)
        if not self._replays.follows(current):
            is_cycled = bool(self.tracker.strides[current.name])
            may_skip = self.may_skip() or current.is_begun_in_step
            # A step that does not read a cycled loader leaves no sign of where that stands.
            is_hidden = is_cycled and not is_every_step
            check_can_resume(self._session, current, is_cycled=is_cycled, may_skip=may_skip and not is_hidden)

    def _place(self) -> dict[str, Any] | None:
        if self._earlier:
            return self._earlier[0]
        saved = self._restored or self._of_earlier_run
        if not self._is_following or (saved and not (self._steps or self._is_in_batches)):
            return saved
        waiting = self._restored or {"datasets": {}, "streams": {}}
        current = {name: self.tracker.latest[name] for name in self.tracker.positions}
        return {
            "positions": {
                name: list(each) for name, each in (self._expected | self.tracker.positions).items()
            },
            "datasets": waiting["datasets"]
            | {name: own_states(each.dataset) for name, each in current.items()},
            "streams": {
                name: each.place()
                for name, each in current.items()
                if each.is_stream and each.is_open() and not self._replays.follows(each)
            },
            "replays": [] if self._is_in_batches else self._replays.place(),
            "idle": self._idle.place(
                None if self._is_in_batches else [each.loader() for each in current.values()]
            ),
            "kept": sorted(self.tracker.kept),
            "is_in_batches": self._is_in_batches,
            "has_counter": self._has_counter,
            "run": self._session.run_number,
            "ranks": self._session.world_size,
        }

    def _restore(self, place: dict[str, Any] | None) -> None:
        if not self._is_following:  # A later restore must not move the loaders.
            self._restored = place


def _positions_itself(saved: Any, current: "ScriptPass") -> bool:
    """Return whether an object of the state is the loader of this pass, or its stream."""
    if saved is current.dataset:
        return hasattr(saved, "__iter__")
    return hasattr(saved, "next_iter_state") and saved._index_sampler is current.indices
