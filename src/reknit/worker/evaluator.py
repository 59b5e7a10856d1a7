"""Scores a job's checkpoints in its evaluator, which runs the script but does not train."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from reknit.checkpoint.manager import CheckpointManager
from reknit.checkpoint.restore.selection import Selection
from reknit.errors import CheckpointError, ConfigError
from reknit.state.inventory import Inventory, State
from reknit.state.scalars import finite_metrics
from reknit.worker import following
from reknit.worker.model_attributes import ATTRIBUTES, for_restoring

Evaluate = Callable[[], Mapping[str, Any]]

_LOOK_EVERY = 1.0

log = logging.getLogger("reknit")


def score_checkpoints(manager: CheckpointManager, state: State, evaluate: Evaluate | None) -> bool:
    """Score commits until training ends, or until a later stage begins. Return whether one has."""
    if evaluate is None:
        raise ConfigError(
            "The job has an evaluator, but the script gives it nothing to do. "
            "Pass `evaluate=`, a function that returns a dict of metrics."
        )
    # A position in the training data means nothing here, and the data may not even be on this host.
    iterators = [name for name, holder in Inventory(state).holders.items() if holder.kind == "iterator"]
    iterators += [key for key, value in state.items() if getattr(value, "reshardable", False)]
    # It only scores, so rank 0's tensors will do.
    selection = Selection(skip=iterators, broadcast="*", always=ATTRIBUTES)
    repository, stage = manager.repository, manager.stage
    for commit in following.follow(repository, _LOOK_EVERY, float("inf"), ends_at_stop=stage is None):
        stages = [each.notes.stage for each in repository.summaries([commit])]
        if stage is not None and stages and stages[0] > stage:
            return True
        if stage is not None and stages and stages[0] < stage:
            continue
        try:
            manager.restore(lambda: for_restoring(Inventory(state), selection), commit.step, selection)
        except CheckpointError as error:
            if commit in manager.repository.commits():  # Or else it was pruned just as it was claimed.
                log.warning("Step %d gets no score. %s", commit.step, error)
            continue
        if (metrics := evaluate()) is None:
            raise ConfigError('`evaluate` returned None. Return a dict, such as {"loss": 0.5}.')
        following.score(manager.repository, commit, finite_metrics(metrics))
    return False
