"""Notes after each step where the passes stand that a script reads by itself."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from reknit.worker.loops.loader_positions import LoaderPosition, history_of
from reknit.worker.loops.loader_refusals import refusal
from reknit.worker.session import Session

if TYPE_CHECKING:
    from reknit.worker.loops.script_pass import ScriptPass


class _OnLasting(Protocol):
    def __call__(self, current: "ScriptPass", *, is_every_step: bool, has_fed_two_steps: bool) -> None:
        """Hear of a loader whose passes outlast a step."""


class PassTracker:
    def __init__(
        self,
        session: Session,
        on_next_pass: Callable[["ScriptPass", LoaderPosition], object],
        on_lasting: _OnLasting,
    ) -> None:
        """`on_next_pass` hears when a pass follows one that had fed several steps."""
        self._session, self._on_next_pass, self._on_lasting = session, on_next_pass, on_lasting
        self.positions: dict[str, LoaderPosition] = {}
        """Of the loaders that fed the last step or will feed more, by name."""
        self.cuts: dict[str, tuple[ScriptPass, LoaderPosition]] = {}
        """The passes that were taken to follow one that the script had cut short at the checkpoint."""
        self.latest: dict[str, ScriptPass] = {}
        self._last: dict[str, LoaderPosition] = {}
        """Of each loader, when it last fed a step."""
        self.fed: set[str] = set()
        """The loaders that fed the last step."""
        self.strides: dict[str, int] = {}
        """For each loader of which a pass has fed two steps: its batches in a step if it is cycled, or 0."""
        self.kept: set[str] = set()
        """The loaders whose dataset has served more than one pass."""

    @property
    def is_pass_over(self) -> bool:
        """Whether the last step has had the last batch of a loader."""
        return any(each.taken == each.length for name, each in self.positions.items() if name in self.fed)

    @property
    def steps_per_pass(self) -> set[int]:
        return {
            math.ceil(each.length / each.stride)
            for each in self.positions.values()
            if each.length and each.stride
        }

    def end_step(self, passes: list["ScriptPass"], expected: Mapping[str, LoaderPosition]) -> None:
        """`expected` has the restored positions of the loaders that have not fed a step since."""
        before, fed_before, self.positions, self.fed = self.positions, self.fed, {}, set()
        for each in passes:
            if (taken := each.count()) > each.taken:
                self._note(each, taken, fed_before, expected.get(each.name))
        for name, position in before.items():
            if name in self.fed:
                continue
            if (stride := self.strides.get(name)) and position.length:
                taken = (position.taken + stride - 1) % position.length + 1
                self.positions[name] = position._replace(taken=taken)
            elif position.is_lasting and self.latest[name].is_open():
                self.positions[name] = position

    def _note(
        self, current: "ScriptPass", taken: int, fed_before: set[str], saved: LoaderPosition | None
    ) -> None:
        name, stride, current.taken = current.name, taken - current.taken, taken
        last = self._last.get(name)
        if self.latest.get(name) is not current:
            if last and last.is_lasting:
                self._on_next_pass(current, last)
            if last and self.latest[name].dataset is current.dataset:
                self.kept.add(name)
            self.latest[name], is_lasting = current, bool(saved and saved.is_lasting)
            history = history_of(current, saved or last, is_restored=bool(saved))
            stride = min(stride, saved.stride) if saved else stride  # The rest was skipped.
            # `itertools.cycle` lets go of a pass that ends within the next step, before that could notice it.
            is_short = not last and taken + stride > (current.length or math.inf)
            if is_short and current.is_cycled():
                self.strides[name], is_lasting = stride, True
                self._on_lasting(current, is_every_step=True, has_fed_two_steps=False)
        else:
            assert last
            history, is_lasting = (last.left_at, last.first_seed, last.repeats_seeds), True
            if name not in self.strides:
                self.strides[name] = stride if current.is_cycled() else 0
                self._on_lasting(current, is_every_step=name in fed_before, has_fed_two_steps=True)
        if name in self.cuts and self.cuts[name][0] is current:
            cut = self.cuts[name][1]
            if cut.length and taken > cut.taken:
                raise refusal(self._session.resumed_step, cut.taken, current, "has left out its rest")
        worker_seed, is_cycled = current.workers()["seed"], bool(self.strides.get(name))
        order = current.length, current.first, current.order.seed
        self.fed.add(name)
        self.positions[name] = self._last[name] = LoaderPosition(
            taken,
            stride,
            *order,
            worker_seed,
            is_cycled,
            *history,
            current.epoch,
            is_lasting,
            current.next_sample(),
        )
