"""Keeps the batch size that `auto_find_batch_size` has found, since a restart might find another."""

from collections.abc import Callable
from typing import Any

from reknit.errors import ConfigError
from reknit.state.holder import Holder, Load, Wanted
from reknit.state.inventory import Inventory


class _HasFoundAnother(Exception):
    """The checkpoint is of a smaller size than the one that is being tried."""


class FoundBatchSize(Holder):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._size = 0

    def holder(self, inventory: Inventory) -> Holder:
        return self

    def dump(self) -> tuple[Any, dict[str, Any]]:
        return [self._trainer.args.train_batch_size, self._size], {}

    def load(self, saved: Any, wanted: Wanted) -> Load:
        """Raise before the restore changes anything, unless the script has been edited to ask for another."""
        asked, found = saved
        if asked == self._trainer.args.train_batch_size and found != self._size:
            self._size = found
            raise _HasFoundAnother
        return Load({}, lambda: None)

    def attempt(self, train: Callable[[int], Any], size: int) -> Any:
        """Train with this size, or with the checkpoint's."""
        from accelerate.utils.memory import should_reduce_batch_size

        self._size = size
        while True:
            try:
                return train(self._size)
            except _HasFoundAnother:
                continue
            except RuntimeError as error:
                if not (should_reduce_batch_size(error) and (step := self._trainer.state.global_step)):
                    raise
                raise ConfigError(
                    f"Memory ran out after step {step}, with batches of {self._size}. `auto_find_batch_size` "
                    "would now count from step 0 again. Lower per_device_train_batch_size, and run the same "
                    "command to go on from the checkpoint."
                ) from error
