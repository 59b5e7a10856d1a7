"""Hooks into PyTorch's loader iterators, to hear of each pass that a script begins by itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from reknit.state.heap import instances_of
from reknit.worker.loops.loader_copies import copy_of, is_copy
from reknit.worker.loops.persistent_workers import set_states_in
from reknit.worker.loops.randomness import set_states_for, states_for
from reknit.worker.loops.script_pass import ScriptPass


@contextmanager
def following(on_pass: Callable[[ScriptPass, Callable[[], None]], None]) -> Iterator[None]:
    """Call `on_pass` for each pass that has begun or will, with a function that it must call to begin it."""
    base: Any = _BaseDataLoaderIter
    multi: Any = _MultiProcessingDataLoaderIter
    single: Any = _SingleProcessDataLoaderIter
    create, reset, spawn, respawn = base.__init__, base._reset, multi.__init__, multi._reset
    create_single = single.__init__

    def follow(
        iterator: Any, loader: Any, begin: Callable[[], None], *, is_from_before: bool = False
    ) -> None:
        if _is_reknits(iterator._dataset if loader is None else loader.dataset):
            begin()
        else:
            on_pass(ScriptPass(iterator, loader, is_from_before=is_from_before), begin)

    def create_and_follow(iterator: Any, loader: Any) -> None:
        if not is_copy(loader):
            follow(iterator, loader, lambda: create(iterator, loader))
            return
        if not (workers := loader.reknit_start):
            create(iterator, loader)
            return
        before = states_for(loader)
        create(iterator, loader)
        iterator._base_seed, iterator.reknit_states = workers["seed"], workers["at_start"]
        if not workers["is_first"]:  # Workers that persist draw no further seed.
            set_states_for(loader, before)

    def reset_and_follow(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if first_iter or is_copy(loader):
            reset(iterator, loader, first_iter)
        else:
            follow(iterator, loader, lambda: reset(iterator, loader))

    def spawn_and_report(iterator: Any, loader: Any) -> None:
        spawn(iterator, loader)
        report(iterator, loader)

    def create_and_report(iterator: Any, loader: Any) -> None:
        create_single(iterator, loader)
        report(iterator, loader)

    def report(iterator: Any, loader: Any) -> None:
        if not is_copy(loader) and hasattr(iterator, "reknit_pass"):
            iterator.reknit_pass.note_begun()

    def respawn_and_report(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if states := vars(iterator).pop("reknit_states", None):
            set_states_in(iterator, states)
            respawn(iterator, copy_of(loader), False)  # A stream then begins again, from those states.
            return
        respawn(iterator, loader, first_iter)
        if not first_iter:
            report(iterator, loader)

    older = instances_of("torch.utils.data.dataloader", "_BaseDataLoaderIter")
    loaders = {id(each._index_sampler): each for each in _plain_loaders()} if older else {}
    while older:  # A variable would count as the script's reference.
        if hasattr(older[-1], "_num_yielded"):
            follow(older[-1], loaders.get(id(older[-1]._index_sampler)), lambda: None, is_from_before=True)
        older.pop()
    loaders.clear()
    # Searching the heap again would be too slow, since any step may begin a pass.
    base.__init__, base._reset = create_and_follow, reset_and_follow
    single.__init__, multi.__init__, multi._reset = create_and_report, spawn_and_report, respawn_and_report
    try:
        yield
    finally:
        base.__init__, base._reset = create, reset
        single.__init__, multi.__init__, multi._reset = create_single, spawn, respawn


def _plain_loaders() -> list[Any]:
    """Return the loaders that make their iterators themselves, which Accelerate's do not."""
    found = instances_of("torch.utils.data", "DataLoader")
    return [
        each
        for each in found
        if "sampler" in vars(each) and not (is_copy(each) or "base_dataloader" in vars(each))
    ]


def _is_reknits(dataset: Any) -> bool:
    """Return whether it has a position of its own."""
    return type(dataset).__module__.startswith("reknit.")
