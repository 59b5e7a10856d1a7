"""Writes the training script that a seed stands for."""

from generated.source import Choices, Script
from generated.writers import keras_fit, lightning_trainer, own_loop, transformers_trainer

WEIGHTS = {"torch": 60, "ddp": 10, "accelerate": 6, "transformers": 9, "lightning": 10, "keras": 5}
_WRITERS = {
    "transformers": transformers_trainer.write,
    "lightning": lightning_trainer.write,
    "keras": keras_fit.write,
}


def script_of(seed: int) -> Script:
    choices = Choices(seed)
    kind = choices.pick("kind", **WEIGHTS)
    has_two_ranks = kind == "ddp" or (kind not in ("torch", "keras") and choices.chance("two ranks", 0.2))
    script = Script(seed, kind, ranks=2 if has_two_ranks else 1, choices=choices.made)
    _WRITERS.get(kind, own_loop.write)(script, choices)
    return script
