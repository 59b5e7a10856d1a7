"""Refuses a loop that reads a PyTorch loader by itself, and cannot take it back to its place."""

import logging
from typing import TYPE_CHECKING, Any

from reknit.errors import ConfigError, StateError
from reknit.state.inputs import input_of
from reknit.worker.loops.loader_positions import LoaderPosition, epochs_since, misplacement
from reknit.worker.loops.resizing import WITH_MIN_HOSTS
from reknit.worker.loops.stateful_workers import keeps_generators
from reknit.worker.session import Session

if TYPE_CHECKING:
    from reknit.worker.loops.script_pass import ScriptPass

USE_BATCHES = "Write `for epoch in run.epochs(n):` and `for batch in run.batches(loader):`"
_OR_NEXT = "or call `next` on a generator that is just `while True: yield from loader`"

log = logging.getLogger("reknit")


def check_stateful_loaders(session: Session) -> None:
    from reknit.worker.loops.loader_copies import loses_generators

    for name, each in session.objects.items():
        has_workers = hasattr(each, "next_iter_state") and each.num_workers
        if has_workers and not keeps_generators(each) and loses_generators(each):
            raise StateError(
                f"The workers of {name!r} draw random numbers, and its state lacks their generators. "
                f"Take it out of the state. {USE_BATCHES}."
            )


def check_can_resume(session: Session, current: "ScriptPass", *, is_cycled: bool, may_skip: bool) -> None:
    """Tell the user now, and not at the first failure, unless something in the state may put it back."""
    if current.is_stateful or any(map(may_hold_a_loader, session.objects.values())):
        return
    if current.order.lacks_seed:
        raise current.refusal(f"so a restart would begin it anew in another order. {USE_BATCHES}, {_OR_NEXT}")
    if current.is_augmented and (is_cycled or current.is_ahead):
        keeper = "itertools.cycle" if is_cycled else "Accelerate"
        raise current.refusal(
            f"whose samples are random. {keeper} holds batches that a restart could not draw again. "
            f"{USE_BATCHES}"
        )
    if not may_skip:
        raise current.refusal(
            "and counts its epochs or batches where no checkpoint has them, so a restart would begin "
            f"them anew. {USE_BATCHES}, {_OR_NEXT}"
        )
    if session.is_chief and not session.resumed_step:
        log.warning(
            "The loop reads a DataLoader of %s by itself. Unless the script skips to the batch of "
            "`run.step`, it cannot resume in mid-epoch. `run.batches(loader)` does that for you.",
            type(current.dataset).__name__,
        )


def check_place(session: Session, saved: LoaderPosition, current: "ScriptPass", *, is_resized: bool) -> None:
    """Raise if the pass that has fed a resumed run's first step does not go on from the saved one."""
    if not (problem := misplacement(saved, current, is_resized=is_resized)):
        return
    if saved.length is None and current.taken <= saved.taken and epochs_since(saved, current) is None:
        with session.working("skipping batches") as heartbeat:
            if current.begins_again_after(saved.taken, heartbeat):
                return
    raise refusal(session.resumed_step, saved.taken, current, f"{problem}. Nothing was saved since")


def may_hold_a_loader(saved: Any) -> bool:
    is_iterable = hasattr(saved, "__iter__") or hasattr(saved, "__next__")
    return is_iterable and not (input_of(saved) or hasattr(saved, "named_parameters"))


def refusal(step: int, taken: int, current: "ScriptPass", problem: str) -> StateError:
    return StateError(
        f"Step {step} was saved at batch {taken:,} of a DataLoader of {type(current.dataset).__name__} that "
        f"the loop reads by itself, and the script {problem}. {USE_BATCHES}, and give the epoch to go on "
        "with once, as in run.epochs(10, start=7)."
    )


def refusal_to_resize(current: "ScriptPass") -> ConfigError:
    return ConfigError(
        f"{WITH_MIN_HOSTS}, and the loop reads a DataLoader of {type(current.dataset).__name__} by "
        f"itself, whose batches would change with it. {USE_BATCHES}, or use reknit.torch.Batches."
    )
