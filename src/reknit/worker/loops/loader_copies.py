"""Copies a PyTorch loader, so that reknit can read it in a way of its own."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from reknit.worker.loops.randomness import States, global_states, set_global_states
from reknit.worker.loops.torch_workers import InWorker

_KNOWN_SAMPLERS = "torch", "torchdata", "accelerate", "reknit", "builtins"
_DRAWS_KEPT = 16


class SkippingCopy:
    """A map-style loader's copy that can leave out batches, and whose workers report their generators."""

    def __init__(self, loader: Any) -> None:
        in_flight = loader.num_workers and loader.num_workers * (loader.prefetch_factor + 2)
        self.indices, self.in_worker = _Indices(loader._index_sampler, in_flight), InWorker(loader)
        functions = self.in_worker.functions() if loader.num_workers else {}
        self.loader = copy_of(loader, **{sampler_attribute(loader): self.indices}, **functions)


class _Indices:
    """Stands in for a loader's sampler, and leaves out the first batches of a pass."""

    def __init__(self, sampler: Any, in_flight: int) -> None:
        """`in_flight` is the most batches that workers may have been asked for since a mark."""
        self.source = self.original = sampler
        self.skip = self.skipped = 0
        self.drawn: list[Any] = []
        """The indices that follow the skipped ones, as an earlier process has drawn them."""
        self._recent: deque[tuple[int, Any]] = deque(maxlen=in_flight)
        self.draws: deque[tuple[int, States]] = deque(maxlen=_DRAWS_KEPT)
        """The latest batches for which the sampler has drawn, each with the generators that it drew from."""
        self.earlier_draws: list[tuple[int, States]] = []
        """The same from an earlier process."""
        self._is_random = False
        self._unskipped: Iterator[Any] = iter(())
        self.begun: Iterator[Any] | None = None
        """The indices of the next pass, if the loader has asked its sampler for them already."""

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        # A sampler may draw its seed now or at its first index, and both must stay where they are.
        indices, skip, self.begun = self.begun or iter(self.source), self.skip, None

        self.draws.clear()
        if _may_draw_lazily(self.source):
            indices = self._following_draws(indices, dict(self.earlier_draws))
        drawn, self.skipped, self._is_random = self.drawn, 0, bool(self.drawn)
        self._unskipped = itertools.islice(indices, skip + len(drawn))
        self._recent.clear()

        def rest() -> Iterator[Any]:
            self.skip_now()
            # Not earlier, since a loader with workers asks for two iterators.
            before, self.drawn, self.earlier_draws = None, [], []
            for number, each in enumerate(itertools.chain(drawn, indices), skip):
                self._is_random |= bool(before) and before != global_states()
                self._recent.append((number, each))
                yield each
                before = global_states() if self._recent.maxlen and number == skip else None

        return rest()

    def _following_draws(self, indices: Iterator[Any], earlier: dict[int, States]) -> Iterator[Any]:
        """A sampler may shuffle again in mid-pass, with a generator that the steps have moved since."""
        for number in itertools.count():
            now = global_states()
            if number in earlier:
                set_global_states(now | earlier[number])
            before = now | earlier.get(number, {})
            following, after = list(itertools.islice(indices, 1)), global_states()
            if number in earlier:
                set_global_states(now)
            if number and after != before:
                self.draws.append((number, {key: each for key, each in before.items() if each != after[key]}))
            if not following:
                return
            yield following[0]

    def drawn_from(self, first: int) -> list[Any]:
        """Return what the workers have been given from that batch on, if the sampler draws for each.

        The steps may draw from the same generator in between, so a replay would get other indices.
        """
        return [each for number, each in self._recent if number >= first] if self._is_random else []

    def skip_now(self) -> None:
        """Leave those batches out, unless that is done. The sampler is not asked for the next."""
        self.skipped += sum(1 for _ in self._unskipped)


def _may_draw_lazily(sampler: Any) -> bool:
    """PyTorch's own draw all that they need at their first index."""
    kinds = {type(each) for each in (sampler, getattr(sampler, "sampler", sampler))}
    return any(each.__module__.partition(".")[0] not in _KNOWN_SAMPLERS for each in kinds)


def copy_of(loader: Any, /, **changes: Any) -> Any:
    """Return a copy that has no iterator yet, and whose passes do not count as the script's."""
    copied = copy.copy(loader)
    # A DataLoader refuses some assignments. A StatefulDataLoader would look for its early iterator.
    vars(copied).update(_iterator=None, _initial_iter_for_state_dict=False, reknit_start=None)
    vars(copied).update(changes)
    return copied


def is_copy(loader: Any) -> bool:
    return "reknit_start" in vars(loader)


def sampler_attribute(loader: Any) -> str:
    """Return the name of the attribute from which a loader takes its indices."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def base_of(loader: Any) -> Any:
    """Return the loader inside one of Accelerate's or Fabric's, or else the loader itself."""
    attributes = getattr(loader, "__dict__", {})
    return attributes.get("base_dataloader", attributes.get("_dataloader", loader))


def loses_generators(loader: Any) -> bool:
    """Return whether a `StatefulDataLoader`'s workers draw numbers that its state does not hold.

    One worker loads a sample to find out.
    """
    import torch

    in_worker, dataset = InWorker(loader), loader.dataset
    size = None if loader.batch_sampler is None else 1
    single = torch.utils.data.DataLoader(
        dataset, size, num_workers=1, prefetch_factor=1, generator=torch.Generator()
    )
    copied = copy_of(single, **in_worker.functions())
    copied.multiprocessing_context = loader.multiprocessing_context
    try:
        drawn = next(iter(copied))[1].states.keys()
    except Exception:  # noqa: BLE001  A dataset may have no key 0, or want more workers.
        return False
    return bool(drawn & global_states().keys() if hasattr(dataset, "state_dict") else drawn)
