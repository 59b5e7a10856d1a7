"""Says which of a `Trainer`'s objects may keep training state in their attributes."""

import sys
from collections import Counter
from types import FrameType
from typing import Any

from reknit.errors import ConfigError
from reknit.state.inputs import input_of
from reknit.state.inventory import State
from reknit.worker.loops.objects import attributes_of, is_own
from reknit.worker.trainers.names import attributes_set_by
from reknit.worker.trainers.variables import Owner, TrainerVariables, settings_in

_THE_SCRIPTS = {
    *("model", "train_dataset", "eval_dataset"),
    *("data_collator", "compute_metrics", "compute_loss_func"),
}


def variables_of(trainer: Any, state: State, objects: dict[str, Any], caller: FrameType) -> TrainerVariables:
    transformers, torch = sys.modules["transformers"], sys.modules["torch"]
    # `TrainerCounters` has what counts of the base class's own attributes. The rest are settings and caches.
    skipped = (attributes_set_by(transformers.Trainer) - _THE_SCRIPTS) | set(dir(transformers.Trainer))
    owners = {
        "trainer": Owner(trainer, skipped),
        "args": settings_in(trainer.args),
        "state": Owner(trainer.state, set(vars(trainer.state))),
    }
    if isinstance(config := getattr(trainer.model, "config", None), transformers.PreTrainedConfig):
        owners["config"] = settings_in(config)
    callbacks, seen = trainer.callback_handler.callbacks, Counter[str]()
    for callback in callbacks:
        kind = type(callback)
        # The library's loggers and progress bars describe this process.
        if not kind.__module__.startswith("transformers.") or hasattr(kind, "state"):
            owners[f"{kind.__name__}{seen[kind.__name__] or ''}"] = Owner(callback)
            seen[kind.__name__] += 1
    if isinstance(stream := trainer.train_dataset, torch.utils.data.IterableDataset) and is_own(type(stream)):
        if any(map(input_of, attributes_of(stream).values())):
            raise ConfigError(
                f"The {type(stream).__name__} hides a Records or a Batches, whose position would not be "
                "saved. Override `get_train_dataloader` to return a `reknit.torch.Batches`."
            )
        owners["train_dataset"] = Owner(stream)
    opaque = [trainer.args, trainer.state, trainer.control, trainer.accelerator, trainer.callback_handler]
    return TrainerVariables(state, objects, caller, owners, [*opaque, *callbacks, trainer.optimizer])
