"""A training loop that can be interrupted anywhere."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from types import TracebackType
from typing import Any, Self

from reknit.arguments import whole_number, whole_step
from reknit.checkpoint.repository.repository import Step
from reknit.checkpoint.repository.retention import DEFAULT_LAST, Keep
from reknit.checkpoint.restore.selection import Patterns
from reknit.ipc.context import current_context
from reknit.state.inventory import State
from reknit.state.scalars import finite_metrics
from reknit.storage import DEFAULT_TIMEOUT, Location
from reknit.worker.consensus import StepRequests
from reknit.worker.evaluator import Evaluate
from reknit.worker.later_runs import LaterRun
from reknit.worker.loops.epochs import Epochs
from reknit.worker.loops.resizing import kept_batches
from reknit.worker.loops.script_loops import entering_frame
from reknit.worker.loops.splits import Splits
from reknit.worker.loops.steps import Steps
from reknit.worker.options import DEFAULT_SAVE_EVERY, Hyperparameters, Options
from reknit.worker.script_session import running
from reknit.worker.session import Session


class Run:
    """Restores `state` on entry, saves it as steps go by, and commits it on leaving or preemption.

    `save_every` is a number of steps, a duration such as "5m", or None. `init_from` is another run to
    start from while this one has no checkpoint: `init_step`, `only`, `skip` and `rename` choose what.
    `broadcast` names tensors that differ between ranks, of which rank 0's will do at another world size.
    `hyperparameters` says whose settings an optimizer and its scheduler resume with.
    In a job's evaluator, entering scores each checkpoint with `evaluate` and then exits.
    `timeout` bounds each wait for storage or for another rank.
    `weigh_ranks` weighs each rank's PyTorch loss by its share of a batch that the ranks do not divide.
    """

    def __init__(
        self,
        state: State,
        *,
        directory: Location | None = None,
        save_every: int | str | None = DEFAULT_SAVE_EVERY,
        keep: int | Keep | None = DEFAULT_LAST,
        init_from: Location | None = None,
        init_step: Step = "latest",
        only: Patterns | None = None,
        skip: Patterns = (),
        rename: Mapping[str, str] | None = None,
        broadcast: Patterns = (),
        hyperparameters: Hyperparameters = "edited",
        evaluate: Evaluate | None = None,
        timeout: float | str = DEFAULT_TIMEOUT,
        weigh_ranks: bool = True,
    ) -> None:
        options = Options(
            directory=directory,
            save_every=save_every,
            keep=keep,
            init_from=init_from,
            init_step=init_step,
            only=only,
            skip=skip,
            rename=rename,
            broadcast=broadcast,
            hyperparameters=hyperparameters,
            evaluate=evaluate,
            timeout=timeout,
        )
        self._worker = worker = current_context()
        self._session = Session(state, options, worker)
        kept = kept_batches(worker)
        self._steps: Steps = Steps(self._session, state, lambda: self._epochs.inputs)
        self._epochs = self._session.run_parts["loop"] = Epochs(self._session, self._steps, kept)
        self._weighs_ranks = weigh_ranks
        self._session.run_parts["variables"] = self._steps.variables
        self._session.run_parts["loaders"] = self._steps.loaders
        self._session.run_parts["block_start"] = self._steps.loaders.block_start
        self._session.run_parts["stages"] = self._steps.stages
        self._session.is_left_early = self._steps.stages.is_left_early
        self._splits = self._session.run_parts["splits"] = Splits(self._session)
        self._steps.loaders.may_resize = bool(kept)
        self._steps.loaders.is_repeating = lambda: self._epochs.is_replaying
        self._state = state
        self._later: LaterRun | None = None
        self._exit = ExitStack()

    @property
    def step(self) -> int:
        """How many steps the state has been through."""
        self._steps.loaders.note_step_read()
        return self._session.step

    @property
    def stopped(self) -> bool:
        """Whether `stop` has taken effect, in this launch or an earlier one."""
        return self._session.is_stopped

    @property
    def is_chief(self) -> bool:
        return self._session.is_chief

    def epochs(self, total: int, *, start: int | None = None) -> Iterator[int]:
        """Yield each epoch that is left of `total`. What follows its `batches` runs exactly once.

        `start` is the first epoch of a run that does not know its own, as after an import.
        """
        first = None if start is None else whole_number(start, "start", least=0)
        total = whole_number(total, "The number of epochs", least=0)
        return self._epochs.epochs(self._checked("epochs", total), first)

    def batches(self, loader: Iterable[Any], *, per_step: int = 1) -> Iterator[Any]:
        """Yield the batches that are left of one pass over `loader`, with a step for every `per_step`."""
        return self._epochs.batches(loader, whole_number(per_step, "per_step"))

    def steps(self, total: int) -> Iterator[int]:
        """Yield each step that is left of `total`, and save after the last."""
        return self._steps.steps(self._checked("steps", whole_step(total)))

    def advance(self) -> bool:
        """Count one finished step, for a loop that is not `steps`. Returns whether to go on."""
        return self._steps.advance()

    def save(self, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Have all ranks save: when this step or this epoch ends, or at once if it is between two steps."""
        session, requests = self._session, StepRequests(save=True, metrics=finite_metrics(metrics))
        if self._epochs.is_replaying or self._steps.variables.is_passing:
            return
        if metrics and not (self._epochs.is_in_epoch or session.is_over):
            self._steps.save_with_metrics(requests)
        else:
            session.request(requests)

    def stop(self) -> None:
        """Save as `save` does, and then end the run for good."""
        self._session.request(StepRequests(stop=True))

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record numbers, or tensors of one number, at this step."""
        self._session.log({**metrics, **named} if metrics else named)

    def phase(self, name: str, *, timeout: float | str | None = None) -> AbstractContextManager[None]:
        """Run a stretch without steps. It counts as a stall after `timeout`, or with none, never."""
        return self._session.phase(name, timeout)

    def __enter__(self) -> Self:
        self._exit.enter_context(running(self._session, self._leave_loops))
        session = self._session
        self._later = LaterRun(session.location, session.objects.values(), is_first=not session.run_number)
        script = entering_frame(sys._getframe(1))
        self._steps.enter(script)
        self._splits.enter(self._steps.variables.script.loader_parts)
        self._epochs.enter(self._state, script)
        self._exit.enter_context(self._steps.loaders.following(script))
        self._steps.watch()
        if "torch" in sys.modules and self._session.world_size > 1:
            self._watch_backward_passes()
        self._exit.callback(self._steps.on_advance.close)
        self._steps.on_advance.enter(script)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._exit.__exit__(kind, error, traceback)

    def _checked(self, kind: str, total: int) -> int:
        if self._later:
            self._later.check_loop(kind, total)
        return total

    def _watch_backward_passes(self) -> None:
        from reknit.worker.loops.rank_weights import RankWeights, weighing_losses
        from reknit.worker.loops.unreduced import UnreducedGradients

        weights = RankWeights(lambda: [*self._session.inputs, *self._epochs.inputs], self._epochs.share)
        # The check searches the heap, which must not delay a restart.
        is_checked = bool(self._worker and self._worker.full_world_size and not self._worker.restarts)
        unreduced = self._exit.enter_context(closing(UnreducedGradients(is_checked=is_checked)))
        self._steps.after_step += [weights.end_step, unreduced.end_step]

        def weight() -> float:
            unreduced.note_backward()
            return weights.weight() if self._weighs_ranks else 1.0

        self._exit.enter_context(weighing_losses(weight))

    def _leave_loops(self) -> bool:
        self._steps.on_advance.arrival.check()
        self._epochs.close()
        self._steps.loaders.end_repeat()
        if has_stepped := self._steps.close_open_step():
            self._steps.loaders.forget()  # Their positions are those of the step before.
        return has_stepped
