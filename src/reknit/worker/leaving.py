"""Has the ranks agree on how they have left a loop, and commits the state that a run ends with."""

import logging

import msgspec

from reknit.checkpoint.format.manifest import Origin
from reknit.cluster.group import RoundType
from reknit.errors import StateError
from reknit.worker.consensus import StepRequests
from reknit.worker.save_scheduler import SaveScheduler

log = logging.getLogger("reknit")


class Leaving(msgspec.Struct):
    is_at_end: bool
    """The loop ended by itself at this step, and would again in a restart."""
    has_stepped: bool | None
    """The work of one more step was done. None says that a rank cannot tell."""
    requests: StepRequests

    @staticmethod
    def merged(ranks: list["Leaving"]) -> "Leaving":
        has_stepped = {each.has_stepped for each in ranks} - {None} != {False}
        requests = StepRequests.merged(each.requests for each in ranks)
        return Leaving(all(each.is_at_end for each in ranks), has_stepped, requests)


_LEAVE: RoundType[Leaving, Leaving] = RoundType(Leaving, Leaving)


def agree_on_leaving(saves: SaveScheduler, step: int, own: Leaving, timeout: float) -> Leaving:
    activity = f"leave the run at step {step}"
    return saves.turns.gather_broadcast(_LEAVE, activity, lambda: own, Leaving.merged, timeout)


def commit_final_state(
    saves: SaveScheduler, step: int, origin: Origin, agreed: Leaving, *, is_stopped: bool, has_agent: bool
) -> None:
    """Commit the state. If the loop's end is committed, a resumed run starts there and not from this one."""
    has_ended = agreed.is_at_end and not (agreed.has_stepped or agreed.requests.save or agreed.requests.stop)
    before = saves.resume_point_of(step) if has_ended else None
    origin = msgspec.structs.replace(origin, has_left=True, resume_from=before)
    requests = StepRequests(stop=is_stopped, metrics=agreed.requests.metrics)
    try:
        is_needed = (
            bool(origin.job) and not has_agent
        )  # Only this commit tells a restart that the run is over.
        saves.save_last(step, requests, origin, only_if_changed=bool(before) and not is_needed)
    except StateError as error:
        if not before:
            raise
        log.warning("Step %d is saved as the loop left it, without the changes since. %s", step, error)
