"""Refuses a PyTorch loader that a loop on `steps` or `advance` reads itself, and does not put back.

Such a script may skip to its step, and only a resumed run shows whether it does. So a checkpoint records
where each pass stood that fed its step, and the first step after it is compared with that before it counts.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from reknit.errors import ConfigError, StateError
from reknit.state.holder import Holder
from reknit.state.inputs import input_of
from reknit.state.inventory import Inventory
from reknit.state.objects import Tree
from reknit.worker.loops.checks import WATCHED_STEPS
from reknit.worker.loops.loader_positions import LoaderPosition, history_of, misplacement
from reknit.worker.loops.randomness import own_states
from reknit.worker.loops.resizing import WITH_MIN_HOSTS
from reknit.worker.loops.skipping import Skipping
from reknit.worker.session import Session

if TYPE_CHECKING:
    from reknit.worker.loops.torch_iterators import ScriptPass

_USE_BATCHES = "Write `for epoch in run.epochs(n):` and `for batch in run.batches(loader):`"

log = logging.getLogger("reknit")


class StrayLoaders:
    def __init__(self, session: Session) -> None:
        self.may_resize = False
        self._session = session
        self._passes: list[ScriptPass] = []
        self._positions: dict[str, LoaderPosition] = {}
        """Of the loaders that fed the last step, by name."""
        self._restored: dict[str, Any] | None = None
        self._latest: dict[str, ScriptPass] = {}
        self._last: dict[str, LoaderPosition] = {}
        """Of each loader, when it last fed a step."""
        self._strides: dict[str, int] = {}
        """For each loader that has fed two steps in a row: its batches in a step if it is cycled, or 0."""
        self._steps = 0
        self._skipping: Skipping | None = None

    def holder(self, inventory: Inventory) -> Holder | None:
        return Tree(self._place, self._restore) if "torch" in sys.modules else None

    def following(self) -> AbstractContextManager[None]:
        """Follow the script's passes, once the session has started."""
        if "torch" not in sys.modules:
            return nullcontext()
        from reknit.worker.loops.torch_iterators import following

        if self._restored and self._restored["run"] == self._session.run_number:
            self._skipping = Skipping(sys.modules["torch"].initial_seed())
        return following(self._begin)

    def expect_nothing(self) -> None:
        """Let the next step begin any pass, since it belongs to another loop than the checkpoint's."""
        if self._skipping:
            self._skipping.end()
        self._skipping = None

    def forget(self) -> None:
        """Record no position for this step."""
        self.expect_nothing()
        self._restored, self._positions = None, {}

    def end_step(self) -> None:
        """Note where the loaders stand. Raise if this step has had other batches than it should."""
        if not (self._passes or self._positions or self._restored):
            return
        self._steps += 1
        before, self._positions = self._positions, {}
        restored = self._restored if self._skipping else None
        saved = {name: LoaderPosition(*each) for name, each in (restored or {}).get("positions", {}).items()}
        for each in self._passes:
            if (taken := each.count()) > each.taken:
                self._note(each, taken, before, saved.get(each.name))
        for name, position in before.items():
            if (stride := self._strides.get(name)) and position.length and name not in self._positions:
                taken = (position.taken + stride - 1) % position.length + 1
                self._positions[name] = position._replace(taken=taken)
        self.expect_nothing()
        self._restored = None
        if restored:
            for name in self._positions.keys() & saved.keys():
                self._check(saved[name], self._latest[name], restored["ranks"])

    def _begin(self, new: "ScriptPass", begin: Callable[[], None]) -> None:
        if self._skipping and self._restored and (saved := self._restored["positions"].get(new.name)):
            is_resized = self._restored["ranks"] != self._session.world_size
            of_dataset = {} if is_resized else self._restored["datasets"][new.name]
            self._skipping.begin(new, begin, LoaderPosition(*saved), of_dataset)
        else:
            begin()
        self._passes = [each for each in self._passes if each.iterator() not in (None, new.iterator())]
        if not any(_positions_itself(each, new) for each in self._session.objects.values()):
            self._passes.append(new)

    def _note(
        self,
        current: "ScriptPass",
        taken: int,
        before: dict[str, LoaderPosition],
        saved: LoaderPosition | None,
    ) -> None:
        name, stride, current.taken = current.name, taken - current.taken, taken
        if self._latest.get(name) is not current:
            self._latest[name] = current
            history = history_of(current, saved or self._last.get(name), is_restored=bool(saved))
            stride = min(stride, saved.stride) if saved else stride  # The rest was skipped.
        else:
            last = self._last[name]
            history = last.left_at, last.first_seed, last.repeats_seeds
            if name in before and name not in self._strides:
                self._strides[name] = stride if current.is_cycled() else 0
                self._check_early(current)
        worker_seed = getattr(current.iterator(), "_base_seed")  # noqa: B009
        is_cycled = bool(self._strides.get(name))
        self._positions[name] = self._last[name] = LoaderPosition(
            taken, stride, current.length, current.first, current.seed, worker_seed, is_cycled, *history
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
        is_held = self._strides[current.name] or current.is_ahead
        if current.is_augmented and is_held and self._steps <= WATCHED_STEPS:
            keeper = "itertools.cycle" if self._strides[current.name] else "Accelerate"
            raise StateError(
                f"The loop reads a DataLoader of {type(current.dataset).__name__} by itself, whose samples "
                f"are random. {keeper} holds batches that a restart could not draw again. {_USE_BATCHES}."
            )
        if self._session.is_chief and not self._session.resumed_step:
            log.warning(
                "The loop reads a DataLoader of %s by itself. Unless the script skips to the batch of "
                "`run.step`, it cannot resume in mid-epoch. `run.batches(loader)` does that for you.",
                type(current.dataset).__name__,
            )

    def _check(self, saved: LoaderPosition, current: "ScriptPass", ranks: int) -> None:
        session, is_resized = self._session, ranks != self._session.world_size
        if not (problem := misplacement(saved, current, is_resized=is_resized)):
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
        datasets = {name: own_states(self._latest[name].dataset) for name in positions}
        run, ranks = self._session.run_number, self._session.world_size
        return {"positions": positions, "datasets": datasets, "run": run, "ranks": ranks}

    def _restore(self, place: dict[str, Any] | None) -> None:
        if not self._steps:
            self._restored = place


def _positions_itself(saved: Any, current: "ScriptPass") -> bool:
    """Return whether an object of the state is the loader of this pass, or its stream."""
    if saved is current.dataset:
        return hasattr(saved, "__iter__")
    return hasattr(saved, "next_iter_state") and saved._index_sampler is current.indices


def _may_hold_a_loader(saved: Any) -> bool:
    is_iterable = hasattr(saved, "__iter__") or hasattr(saved, "__next__")
    return is_iterable and not (input_of(saved) or hasattr(saved, "named_parameters"))
