"""Keeps the global batch of a job with `--min-hosts`, or refuses what would not survive another size.

The refusals come before or in the first step, and not when the first host is lost.
"""

import dis
import itertools
import logging
import operator
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from reknit.cluster.discovery import rank_and_size
from reknit.errors import ConfigError
from reknit.ipc.context import WorkerContext
from reknit.state.inputs import ResumableInput, input_of
from reknit.state.inventory import Inventory, is_runs_own
from reknit.worker.loops.loader_copies import base_of
from reknit.worker.loops.passes import Place

if TYPE_CHECKING:
    from reknit.worker.loops.global_batch import Layout

WITH_MIN_HOSTS = "With --min-hosts the number of ranks may change at any step"

log = logging.getLogger("reknit")


def check_resizable(inventory: Inventory) -> None:
    """Raise if the state has a position that only holds for this number of ranks."""
    for name, holder in inventory.holders.items():
        if holder.kind == "iterator" and not is_runs_own(name):
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and the position of {name!r} holds for one number only. Take it out of "
                "the state and loop over `run.batches(loader)`, or use reknit.torch.Batches."
            )
    if "torch.distributed.fsdp" in sys.modules:
        from reknit.state.torch_layout import has_fsdp_1

        if any(map(has_fsdp_1, inventory.objects.values())):
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and the flat shards of FSDP 1 hold for one number only. Use "
                "`fully_shard`, or give --spares in place of --min-hosts."
            )
    for name, each in inventory.inputs.items():
        # `fit` wraps its input, and cuts each rank's rows from a solo one by itself.
        _check_input(each, must_share=inventory.objects.get(name) is each.owner)


class KeptBatches:
    """The global batch of each loader in `run.batches`, as it was when the run began."""

    def __init__(self, full_world_size: int, world_size: int) -> None:
        self._absent = full_world_size - world_size
        self._layouts: Place = {}
        """For each pass of an epoch: its layout, and the one that the script last asked for."""
        self._has_checked_length = False

    def place(self) -> Place:
        return dict(self._layouts)

    def restore(self, place: Place) -> None:
        self._layouts = dict(place)

    def keep(self, loader: Any, key: str, objects: dict[str, Any], *, is_training: bool) -> None:
        """Have `loader` give this rank's share of the same global batches at any size."""
        if (source := input_of(loader)) and source.owner is loader:
            _check_input(source, must_share=is_training)
        elif hasattr(loader, "base_dataloader"):
            if is_training:  # `gather_for_metrics` needs batches of one size on all ranks.
                self._keep_prepared(loader, key, objects)
        elif _has_layout(base_of(loader)):
            self._keep_layout(loader, key, objects)
        elif is_training:
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and reknit cannot share out this {type(loader).__name__} anew. Use "
                "reknit.torch.Batches, or a plain DataLoader with a batch_size and PyTorch's own "
                "DistributedSampler. To keep one size, give --spares in place of --min-hosts."
            )

    def _keep_layout(self, loader: Any, key: str, objects: dict[str, Any]) -> None:
        from reknit.worker.loops.global_batch import given_layout, keep_layout

        base = base_of(loader)  # Fabric wraps it.
        given, length = given_layout(base), len(loader)
        self._layouts[key] = [list(keep_layout(base, *self._before(key, given))), list(given)]
        self._check_once(loader, length, objects)

    def _keep_prepared(self, loader: Any, key: str, objects: dict[str, Any]) -> None:
        from reknit.worker.loops.accelerate_batches import (
            PreparedBatchSampler,
            behave_as_on,
            can_keep,
            dispatched_shares,
            stand_in,
        )
        from reknit.worker.loops.global_batch import follow_edit

        if shares := dispatched_shares(loader):
            length, layout = (
                operator.length_hint(loader),
                follow_edit(*self._before(key, shares.given), shares.given),
            )
            shares.keep(layout, loader)
            self._layouts[key] = [list(layout), list(shares.given)]
            if length:
                self._check_once(loader, length, objects)
            return
        if not can_keep(loader):
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and reknit cannot share out this prepared loader anew. Give it a dataset "
                "with indices, a batch_size and one of PyTorch's own samplers, and with loader workers or "
                "dispatch_batches leave out use_stateful_dataloader. A stream needs dispatch_batches. Or use "
                "reknit.torch.Batches, or give --spares in place of --min-hosts."
            )
        may_fill = getattr(loader.batch_sampler, "even_batches", True)
        length, batches = len(loader), stand_in(loader, PreparedBatchSampler)
        behave_as_on(follow_edit(*self._before(key, batches.given), batches.given), batches)
        if batches.fills_last_batch() and not may_fill:
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and with even_batches=False this loader's ranks end an epoch with unlike "
                "batches, which other ranks cannot repeat. Pass drop_last=True, or leave out even_batches."
            )
        self._layouts[key] = [list(batches.layout), list(batches.given)]
        self._check_once(loader, length, objects)

    def _before(self, key: str, given: "Layout") -> tuple["Layout", "Layout"]:
        """Return the layout that has been kept, and the one that the script then asked for."""
        if not self._layouts and self._absent > 0 and not rank_and_size()[0]:
            log.warning(
                "The run begins without some of its hosts, and keeps its global batch of %d when they come. "
                "To choose that number yourself, use reknit.torch.Batches.",
                given.global_batch_size,
            )
        kept, before = self._layouts.get(key) or next(iter(self._layouts.values()), (given, given))
        return type(given)(*kept), type(given)(*before)

    def _check_once(self, loader: Any, length: int, objects: dict[str, Any]) -> None:
        if not self._has_checked_length:
            self._has_checked_length = True
            _check_length(loader, length, objects)


def kept_batches(worker: WorkerContext | None) -> KeptBatches | None:
    """Return None for a job whose size stays as it is."""
    if not (worker and worker.full_world_size):
        return None
    return KeptBatches(worker.full_world_size, worker.world_size)


def _check_input(source: ResumableInput, *, must_share: bool) -> None:
    if source.is_hosts_own():
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and no other host can read the rest of a lost host's pipe. Read files, or a "
            "SageMaker channel that is not sharded."
        )
    if must_share and source.is_solo():
        raise ConfigError(
            f"{WITH_MIN_HOSTS}, and a {type(source.owner).__name__} with solo=True is not shared out among "
            "them. Give all ranks the same data without `solo`. If it is for validation, keep it out of "
            "the state."
        )


def _has_layout(loader: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    if not (torch and isinstance(loader, torch.utils.data.DataLoader)):
        return False
    from reknit.worker.loops.global_batch import layout_of
    from reknit.worker.loops.torch_passes import can_skip

    return can_skip(loader) and layout_of(loader) is not None


def _check_length(loader: Any, length_before: int, objects: dict[str, Any]) -> None:
    """Object to a `len(loader)` from before the loop, since it counted the batches of another size."""
    schedulers = [name for name, each in objects.items() if not can_keep_schedule(each)]
    if not (schedulers or length_before != len(loader)) or not (line := _line_with_length(loader)):
        return
    problem = (
        f"{WITH_MIN_HOSTS}, and `len(loader)` at {line} changes with it. Count the steps from "
        "`len(dataset)` and a fixed global batch size."
    )
    if schedulers:
        raise ConfigError(f"{problem} Otherwise {schedulers[0]!r} could follow another schedule.")
    if not rank_and_size()[0]:
        log.warning("%s It gave %d, and an epoch has %d batches.", problem, length_before, len(loader))


def can_keep_schedule(scheduler: Any) -> bool:
    """Return whether a restore puts right all that it reads: its `state_dict`, and its functions' numbers."""
    from reknit.state.torch_edits import captured_by

    return all(each.is_complete for each in captured_by(scheduler))


def _line_with_length(loader: Any) -> str | None:
    """Return where a function that is still running has taken the loader's length, above its current line."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("reknit."):
            names = {
                name for name, each in (frame.f_globals | dict(frame.f_locals)).items() if each is loader
            }
            code = dis.get_instructions(frame.f_code) if names else ()
            done = [each for each in code if each.offset < frame.f_lasti and each.opname != "PUSH_NULL"]
            for call, argument in itertools.pairwise(done):
                if call.argval == "len" and isinstance(argument.argval, str) and argument.argval in names:
                    return f"{frame.f_code.co_filename}:{call.positions and call.positions.lineno}"
        frame = frame.f_back
    return None
