"""Has fewer ranks train, in each step, on the very batches that all ranks would have.

They take the batches in rounds. A rank that has none in the last round repeats one, with no weight, since
it would otherwise miss the others' collectives. So all batches keep their size, and need no more memory.
"""

import dis
import inspect
import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

from reknit.worker.loops.accelerate_batches import PreparedBatchSampler, stand_in
from reknit.worker.loops.global_batch import Layout
from reknit.worker.loops.rank_weights import weighing_losses
from reknit.worker.trainers.patching import Method, wrap_method


class _InRounds(PreparedBatchSampler):
    def __len__(self) -> int:
        steps, rest = divmod(super().__len__(), int(self.own["accumulation"]))
        return steps * self.rounds_for(self.own["accumulation"]) + self.rounds_for(rest)

    def __iter__(self) -> Iterator[list[int]]:
        whole, size = self.global_batches(), self.layout.batch_size
        while step := list(itertools.islice(whole, self.own["accumulation"])):
            samples = list(itertools.chain(*step))
            for number in range(self.rounds_for(len(step))):
                start = (number * self.given.ranks + self.own["rank"]) * size
                yield samples[start : start + size] or samples[:size]

    def rounds_for(self, accumulation: int) -> int:
        return -(-accumulation * self.layout.ranks // self.given.ranks)

    def accumulation_in(self, rounds: int) -> int:
        return rounds * self.given.ranks // self.layout.ranks

    def samples_in(self, batches: int) -> int:
        steps, rest = divmod(batches, self.rounds_for(self.own["accumulation"]))
        return super().samples_in(steps * self.own["accumulation"] + self.accumulation_in(rest))


class FullSteps:
    def __init__(self, trainer: Any, loader: Any, full_world_size: int) -> None:
        self._trainer = trainer
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        self._sampler = sampler = stand_in(loader, _InRounds)
        sampler.layout = Layout(full_world_size, sampler.given.batch_size)
        sampler.own["accumulation"] = self._accumulation
        self._reads_count = _reads_count(trainer.compute_loss)
        self._full = self._own = self._done = 0
        """The batches in this step: of each rank with all hosts, of this rank now, and those behind it."""

    def install(self, patches: ExitStack) -> int:
        """Return the rounds in a step."""
        wrap_method(patches, self._trainer, "get_batch_samples", self._begin_step)
        wrap_method(patches, self._trainer, "training_step", self._train)
        return self._sampler.rounds_for(self._accumulation)

    def _begin_step(self, fetch: Method, epoch_iterator: Any, num_batches: int, *arguments: Any) -> Any:
        """Have the trainer count the items of this rank's own batches, and not those of a repeated one."""
        sampler, batches = self._sampler, list(itertools.islice(epoch_iterator, num_batches))
        self._full, self._done = sampler.accumulation_in(len(batches)), 0
        self._own = len(range(sampler.own["rank"], self._full * sampler.layout.ranks, sampler.given.ranks))
        own, items = fetch(iter(batches), self._own, *arguments)
        return own + own[: len(batches) - self._own], items

    def _train(self, step: Method, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        trainer, sampler = self._trainer, self._sampler
        weight = sampler.given.ranks / sampler.layout.ranks
        if num_items_in_batch is not None and self._reads_count:
            # A loss that is divided by the items of all ranks has been made up for their number already.
            weight = 1.0 if trainer.args.average_tokens_across_devices else weight * self._own / self._full
        weight *= self._done < self._own
        self._done += 1
        with (
            mock.patch.object(trainer, "current_gradient_accumulation_steps", self._full),
            mock.patch.object(trainer.args, "gradient_accumulation_steps", self._accumulation),
            weighing_losses(lambda: weight),
        ):
            return step(model, inputs, num_items_in_batch) * weight


def _reads_count(compute_loss: Method) -> bool:
    """Return whether it uses or passes on `num_items_in_batch`, which many subclasses take and ignore."""
    function = inspect.unwrap(compute_loss)
    taken = inspect.getfullargspec(function)
    names = {"num_items_in_batch", taken.varargs, taken.varkw} - {None}
    operands = (each.argval for each in dis.get_instructions(function))
    return any(names & {*(each if isinstance(each, tuple) else [each])} for each in operands)
