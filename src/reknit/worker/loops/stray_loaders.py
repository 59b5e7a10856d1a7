"""Refuses a PyTorch loader that a loop on `steps` or `advance` reads itself, and does not put back.

Such a script may skip to its step, and only a resumed run shows whether it does. So a checkpoint records
where each pass stood that fed its step, and the first step after it is compared with that before it counts.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from reknit.errors import ConfigError, StateError
from reknit.state.holder import Holder
from reknit.state.inputs import input_of
from reknit.state.inventory import Inventory
from reknit.state.objects import Tree
from reknit.worker.loops.checks import WATCHED_STEPS
from reknit.worker.loops.randomness import States, global_states, set_global_states
from reknit.worker.loops.resizing import WITH_MIN_HOSTS
from reknit.worker.session import Session

if TYPE_CHECKING:
    from reknit.worker.loops.torch_iterators import ScriptPass

_USE_BATCHES = "Write `for epoch in run.epochs(n):` and `for batch in run.batches(loader):`"

log = logging.getLogger("reknit")


class LoaderPosition(NamedTuple):
    taken: int
    length: int | None
    first: int | None
    seed: int | None
    """Of the sampler's own generator."""
    worker_seed: int
    is_left: bool
    """Whether the script left its previous pass at this batch, as with a limit for each epoch."""
    is_cycled: bool

    @property
    def is_at_end(self) -> bool:
        return self.is_left or self.taken == self.length


class StrayLoaders:
    def __init__(self, session: Session) -> None:
        self.may_resize = False
        self._session = session
        self._passes: list[ScriptPass] = []
        self._positions: dict[str, LoaderPosition] = {}
        """Of the loaders that fed the last step, by name."""
        self._restored: dict[str, Any] | None = None
        self._latest: dict[str, ScriptPass] = {}
        self._left_at: dict[str, int] = {}
        self._strides: dict[str, int] = {}
        """For each loader that has fed two steps in a row: its batches in a step if it is cycled, or 0."""
        self._steps = 0
        self._generators: tuple[States, States] | None = None
        """As they were restored, and as the last pass that began has left them, until the first step."""

    def holder(self, inventory: Inventory) -> Holder | None:
        return Tree(self._place, self._restore) if "torch" in sys.modules else None

    def following(self) -> AbstractContextManager[None]:
        """Follow the script's passes, once the session has started."""
        if "torch" not in sys.modules:
            return nullcontext()
        from reknit.worker.loops.torch_iterators import following

        if self._restored and self._restored["run"] == self._session.run_number:
            self._generators = global_states(), global_states()
        return following(self._begin)

    def expect_nothing(self) -> None:
        """Let the next step begin any pass, since it belongs to another loop than the checkpoint's."""
        self._generators = None

    def forget(self) -> None:
        """Record no position for this step."""
        self._restored = self._generators = None
        self._positions = {}

    def end_step(self) -> None:
        """Note where the loaders stand. Raise if this step has had other batches than it should."""
        if not (self._passes or self._positions or self._restored):
            return
        self._steps += 1
        before, self._positions = self._positions, {}
        for each in self._passes:
            if (taken := each.count()) > each.taken:
                self._note(each, taken, before)
        for name, position in before.items():
            if (stride := self._strides.get(name)) and position.length and name not in self._positions:
                taken = (position.taken + stride - 1) % position.length + 1
                self._positions[name] = position._replace(taken=taken)
        restored, self._restored, self._generators = self._generators and self._restored, None, None
        if restored:
            for name in self._positions.keys() & restored["positions"].keys():
                self._check(
                    LoaderPosition(*restored["positions"][name]), self._latest[name], restored["ranks"]
                )

    def _begin(self, new: "ScriptPass", begin: Callable[[], None]) -> None:
        saved = self._restored and self._restored["positions"].get(new.name)
        if saved and self._generators and global_states() == self._generators[1]:
            self._begin_again(new, begin, LoaderPosition(*saved), self._generators[0])
        else:
            begin()
        self._passes = [each for each in self._passes if each.iterator() not in (None, new.iterator())]
        if not any(_positions_itself(each, new) for each in self._session.objects.values()):
            self._passes.append(new)

    def _begin_again(
        self, new: "ScriptPass", begin: Callable[[], None], saved: LoaderPosition, restored: States
    ) -> None:
        """Begin a pass without drawing its workers' seed, if the undisturbed run drew it earlier."""

        def move(old: States, to: States) -> None:
            if global_states() == old:
                set_global_states(to)
                self._generators = restored, to

        def on_read(count: int) -> bool:
            # A stream may have ended at that batch. Only a script that skips up to it shows that it had not.
            if not self._generators or new.first != saved.first:
                return False
            if count == 1:
                move(restored, drawn)
            if count == saved.taken:
                move(drawn, restored)
            return count < saved.taken

        set_global_states(restored)
        begin()
        self._generators = restored, (drawn := global_states())
        if saved.is_cycled or not saved.is_at_end:
            move(drawn, restored)
            setattr(new.iterator(), "_base_seed", saved.worker_seed)  # noqa: B010
            new.on_read = on_read

    def _note(self, current: "ScriptPass", taken: int, before: dict[str, LoaderPosition]) -> None:
        name, stride, current.taken = current.name, taken - current.taken, taken
        if (last := self._latest.get(name)) is not current:
            self._latest[name], self._left_at[name] = current, last.taken if last else 0
        elif name in before and name not in self._strides:
            self._strides[name] = stride if current.is_cycled() else 0
            self._check_early(current)
        worker_seed = getattr(current.iterator(), "_base_seed")  # noqa: B009
        is_left, is_cycled = self._left_at[name] == taken, bool(self._strides.get(name))
        self._positions[name] = LoaderPosition(
            taken, current.length, current.first, current.seed, worker_seed, is_left, is_cycled
        )

    def _check_early(self, current: "ScriptPass") -> None:
        """Tell the user now, and not at the first failure, unless something in the state may put it back."""
        if self.may_resize:
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and the loop reads a DataLoader of {type(current.dataset).__name__} by "
                f"itself, whose batches would change with it. {_USE_BATCHES}, or use reknit.torch.Batches."
            )
        if current.is_stateful or any(map(_may_hold_a_loader, self._session.objects.values())):
            return
        if current.lacks_seed and self._steps <= WATCHED_STEPS:
            raise StateError(
                f"The loop reads a shuffled DataLoader of {type(current.dataset).__name__} by itself, so a "
                f"restart would begin it anew in another order. {_USE_BATCHES}, which count the steps too."
            )
        if self._session.is_chief and not self._session.resumed_step:
            log.warning(
                "The loop reads a DataLoader of %s by itself. Unless the script skips to the batch of "
                "`run.step`, it cannot resume in mid-epoch. `run.batches(loader)` does that for you.",
                type(current.dataset).__name__,
            )

    def _check(self, saved: LoaderPosition, current: "ScriptPass", ranks: int) -> None:
        session, is_resized = self._session, ranks != self._session.world_size
        if not (problem := _misplacement(saved, current, is_resized=is_resized)):
            return
        if saved.length is None and current.taken <= saved.taken:
            with session.working("skipping batches") as heartbeat:
                if current.begins_again_after(saved.taken, heartbeat):
                    return
        raise StateError(
            f"Step {session.resumed_step} was saved at batch {saved.taken:,} of a "
            f"DataLoader of {type(current.dataset).__name__} that the loop reads by itself, and the script "
            f"{problem}. Nothing was saved since. {_USE_BATCHES}, and give the epoch to go on with once, as "
            "in run.epochs(10, start=7)."
        )

    def _place(self) -> dict[str, Any] | None:
        if self._restored or not self._positions:
            return self._restored
        positions = {name: list(each) for name, each in self._positions.items()}
        return {"positions": positions, "run": self._session.run_number, "ranks": self._session.world_size}

    def _restore(self, place: dict[str, Any] | None) -> None:
        if not self._steps:
            self._restored = place


def _misplacement(saved: LoaderPosition, now: "ScriptPass", *, is_resized: bool) -> str | None:
    """Say what is surely wrong with the pass that has fed a resumed run's first step."""
    if saved.is_at_end:
        is_repeated = saved.seed is not None and saved.seed == now.seed and now.is_from_seed
        return "now shuffles as in an earlier epoch" if is_repeated else None
    is_alike = is_resized or saved.length == now.length
    if not (is_alike and (now.is_shuffled or saved.first == now.first)):
        return None  # The script has given this pass another beginning.
    if now.taken * (saved.length or 1) <= saved.taken * (now.length or 1):
        return "has begun that pass anew"
    if not is_resized and None not in (saved.first, now.first) and saved.first != now.first:
        return "now shuffles that pass in another order"
    return None


def _positions_itself(saved: Any, current: "ScriptPass") -> bool:
    """Return whether an object of the state is the loader of this pass, or its stream."""
    if saved is current.dataset:
        return hasattr(saved, "__iter__")
    return hasattr(saved, "next_iter_state") and saved._index_sampler is current.indices


def _may_hold_a_loader(saved: Any) -> bool:
    is_iterable = hasattr(saved, "__iter__") or hasattr(saved, "__next__")
    return is_iterable and not (input_of(saved) or hasattr(saved, "named_parameters"))
