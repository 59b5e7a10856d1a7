"""The loaders of a script with `run.batches`, and what each carries from one pass to the next."""

import sys
from collections.abc import Callable
from typing import Any

from reknit.state.heap import instances_of
from reknit.state.inputs import ResumableInput, input_of, live_inputs
from reknit.worker.loops.loader_copies import is_copy
from reknit.worker.loops.passes import (
    InputPass,
    Pass,
    Place,
    StreamPass,
    drop_early_iterator,
    early_iterator,
    has_shuffle_buffer,
    stream_of,
)
from reknit.worker.loops.persistent_workers import is_saved
from reknit.worker.loops.randomness import States, count_as_own, global_states, own_states, set_global_states


class Loaders:
    def __init__(self) -> None:
        self._latest: dict[str, Pass] = {}
        """The last pass at each call of `batches`."""
        self._loader_at: dict[str, Any] = {}
        """The loader of each call that this process has reached or skipped. Several may share one."""
        self._carried: Place = {}
        """What was restored for those that this process has not reached yet."""
        self._as_made: dict[int, States] = {}
        self._with_iterators: list[Any] | None = None
        """The loaders that keep their iterator, whose first pass draws other seeds than the later ones."""
        self._started: list[str] = []
        self._epochs_given: dict[int, int] = {}

    @property
    def inputs(self) -> list[ResumableInput]:
        return list(filter(None, (input_of(each.loader) for each in self._latest.values())))

    def survey(self) -> None:
        """Find the loaders that were made before the epochs, and so outlive each of them."""
        loaders = instances_of("torch.utils.data", "DataLoader")
        self._started = self._started_names()
        self._with_iterators = [
            each
            for each in loaders
            if (getattr(each, "persistent_workers", False) or hasattr(each, "next_iter_state"))
            and not is_copy(each)
        ]
        loaders += [*live_inputs, *instances_of("accelerate.data_loader", "DataLoaderAdapter")]
        self._as_made = {id(each): own_states(each) for each in loaders}
        states = global_states()
        for each in self._with_iterators:
            if _name_of(each) in self._started:
                drop_early_iterator(each)
                if each.persistent_workers and each._iterator is None:  # Only a first pass draws their seed.
                    iter(each)
        set_global_states(states)

    def skip_pass(self, loader: Any, key: str) -> None:
        """Note a pass that had ended before the checkpoint, since a later one may go on from it."""
        self._loader_at[key] = loader
        if carried := self._carried.get(key):
            self._carried |= dict.fromkeys(self._keys_of(loader), carried)

    def new_pass(self, loader: Any, key: str, heartbeat: Callable[[], object]) -> Pass:
        """Return a pass, which then stands for all earlier ones over its loader."""
        self._loader_at.pop(key, None)
        if others := self._keys_of(loader):
            self._carried[key] = [self._carried.pop(each, None) for each in others][-1]
        self._loader_at[key] = loader
        self._latest |= dict.fromkeys([*others, key], pass_over(loader, heartbeat))
        return self._latest[key]

    def carry_on(self, key: str, *, is_resumed: bool, is_in_epoch: bool) -> None:
        """Give a new pass what the restored one before it has left, unless its loader is a new one."""
        current, carried = self._latest[key], self._carried.pop(key, None)
        as_made = self._as_made.get(id(current.loader))
        if carried and not is_resumed and (as_made is not None or not is_in_epoch):
            current.carry_on(carried, as_made)

    def set_epoch(self, loader: Any, epoch: int) -> None:
        """Give the sampler the epoch's number, unless the script gives it numbers of its own."""
        batch_sampler = getattr(loader, "batch_sampler", None)
        owners = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
        for each in [loader] if hasattr(loader, "base_dataloader") else owners:
            is_ours = getattr(each, "epoch", 0) in (0, self._epochs_given.get(id(each)))
            if each is not None and hasattr(each, "set_epoch") and is_ours:
                each.set_epoch(epoch)
                self._epochs_given[id(each)] = epoch

    def place(self) -> Place:
        carried = self._carried | {key: each.carried() for key, each in self._latest.items()}
        return {"carried": carried, "started_loaders": self._started_names()}

    def restore(self, place: Place, *, is_resized: bool) -> None:
        self._started = place["started_loaders"]
        self._carried = {
            key: each if not is_resized or "position" in each else each | {"own": {}, "workers": None}
            for key, each in place["carried"].items()
            if not is_resized or "position" in each or each.get("order")
        }

    def _keys_of(self, loader: Any) -> list[str]:
        return [key for key, each in self._loader_at.items() if each is loader]

    def _started_names(self) -> list[str]:
        """Name the loaders that have used the iterator that they keep, as in a validation."""
        if self._with_iterators is None:
            return self._started
        return sorted(
            _name_of(each)
            for each in self._with_iterators
            if each._iterator is not None and early_iterator(each) is None and not is_saved(each)
        )


def _name_of(loader: Any) -> str:
    size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    name = f"{type(loader.dataset).__name__} {size} {loader.batch_size} {type(loader.sampler).__name__}"
    if loader.batch_size is None and (batches := loader.batch_sampler) is not None:  # As Accelerate makes it.
        batches = getattr(batches, "stands_in_for", batches)
        batches = getattr(batches, "batch_sampler", batches)
        sampler = getattr(batches, "sampler", None)
        name += f" {getattr(batches, 'batch_size', None)} {type(sampler).__name__}"
    return name


def pass_over(loader: Any, heartbeat: Callable[[], object]) -> Pass:
    """Return the kind of pass that resumes this loader best."""
    count_as_own(loader)
    torch: Any = sys.modules.get("torch")
    if (source := input_of(loader)) and source.owner is loader:
        return InputPass(source, heartbeat)
    is_wrapped = getattr(loader, "num_workers", 0) or hasattr(loader, "base_dataloader")
    if (stream := stream_of(loader)) is not None and not (is_wrapped or has_shuffle_buffer(stream)):
        return StreamPass(loader, heartbeat)
    if torch and isinstance(loader, torch.utils.data.DataLoader):
        from reknit.worker.loops import accelerate_passes, torch_passes

        can_skip = torch_passes.can_skip(loader)
        if hasattr(loader, "base_dataloader") and not source:
            kind = accelerate_passes.PreparedSamplerPass if can_skip else accelerate_passes.PreparedPass
            return kind(loader, heartbeat)
        if can_skip:
            return torch_passes.SamplerPass(loader, heartbeat)
    if torch and type(loader).__name__ == "_FabricDataLoader":
        from reknit.worker.loops import fabric_passes, torch_passes

        if torch_passes.can_skip(loader._dataloader):
            return fabric_passes.FabricPass(loader, heartbeat)
    return Pass(loader, heartbeat)
