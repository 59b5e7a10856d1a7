"""Where a script's own pass over a loader stands, and whether a resumed one has surely lost that place."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from reknit.worker.loops.script_pass import ScriptPass


class LoaderPosition(NamedTuple):
    taken: int
    stride: int
    """How many of those batches the last step had."""
    length: int | None
    first: int | None
    seed: int | None
    """Of the order."""
    worker_seed: int
    is_cycled: bool
    left_at: int
    """The batch at which the script left its previous pass, as with a limit for each epoch."""
    first_seed: int | None
    """Of the order of the run's first pass."""
    repeats_seeds: bool
    """Whether the script has given two passes the same order without a restart."""
    epoch: dict[str, int]
    """The counters of the script's loops over passes."""
    is_lasting: bool
    """Whether the pass has fed several steps, so that it is expected in whichever step reads it next."""
    next_sample: int | None = None

    @property
    def is_at_end(self) -> bool:
        return self.taken in (self.left_at, self.length)


def epochs_since(saved: LoaderPosition, now: "ScriptPass") -> int | None:
    """Return 1, 0 or -1 if the script counts a later, the same or an earlier epoch, or else None."""
    if not saved.epoch or saved.epoch.keys() != now.epoch.keys():
        return None
    then, later = list(saved.epoch.values()), list(now.epoch.values())
    return (later > then) - (later < then)


def history_of(
    now: "ScriptPass", last: LoaderPosition | None, *, is_restored: bool
) -> tuple[int, int | None, bool]:
    """Return `left_at`, `first_seed` and `repeats_seeds` for a pass that follows the position `last`."""
    if last is None:
        return 0, now.order.seed, False
    if is_restored and not last.is_at_end:  # It is the same pass, whose count may begin elsewhere.
        return last.left_at if now.taken > last.taken else 0, last.first_seed, last.repeats_seeds
    return last.taken, last.first_seed, last.repeats_seeds or _has_old_seed(now, last)


def misplacement(saved: LoaderPosition, now: "ScriptPass", *, is_resized: bool) -> str | None:
    """Say what is surely wrong with the pass that has fed a resumed run's first step."""
    since = epochs_since(saved, now)
    if since == -1 or (
        since == 0 and saved.is_at_end and now.taken <= saved.taken and saved.length == now.length
    ):
        name, count = next(iter(now.epoch.items()))
        return f"does an epoch again, with `{name}` at {count}"
    if saved.is_at_end:
        # A script that never calls `set_epoch` has one order for all epochs, so there must have been two.
        is_varied = now.order.has_generator or saved.seed != saved.first_seed
        is_repeated = is_varied and _has_old_seed(now, saved) and not saved.repeats_seeds
        return "now shuffles as in an earlier epoch" if is_repeated else None
    is_alike = is_resized or saved.length == now.length
    if not (is_alike and (now.order.is_shuffled or saved.first == now.first)):
        # The script has given this pass another beginning.
        is_known = not is_resized and None not in (saved.next_sample, now.first_sample)
        if is_known and now.taken <= saved.stride and now.first_sample != saved.next_sample:
            return "now goes on with another sample than the next"
        return None
    if now.taken * (saved.length or 1) <= saved.taken * (now.length or 1):
        return "has begun that pass anew"
    if not is_resized and None not in (saved.first, now.first) and saved.first != now.first:
        return "now shuffles that pass in another order"
    return None


def _has_old_seed(now: "ScriptPass", last: LoaderPosition) -> bool:
    return now.order.is_from_seed and now.order.seed in (last.seed, last.first_seed)
