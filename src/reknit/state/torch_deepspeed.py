"""Saves what a DeepSpeed engine keeps beside its model: the optimizer, master weights, and counters."""

from typing import Any

import torch

from reknit.errors import ConfigError, StateError
from reknit.state.heap import instances_of
from reknit.state.inventory import Inventory
from reknit.state.objects import Tree

_BOUNDARY = "_is_gradient_accumulation_boundary"
_COUNTERS = {
    "engine": ("global_steps", "global_samples", "micro_steps", "skipped_steps", _BOUNDARY),
    "scale": ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"),
}


def optimizer_inside(value: Any) -> Any:
    """Return the PyTorch optimizer in one of DeepSpeed's wrappers, or None if this is no such wrapper."""
    if type(value).__name__ == "DeepSpeedOptimizerWrapper":  # Accelerate puts this around those.
        return optimizer_inside(value.optimizer) or value.optimizer
    is_wrapper = any(each.__name__ == "DeepSpeedOptimizer" for each in type(value).__mro__)
    return value.optimizer if is_wrapper else None


class DeepSpeedEngines:
    """Adds each engine that trains a part of the state, as "deepspeed", "deepspeed_1" and so on."""

    def __init__(self, *, may_resize: bool) -> None:
        self._may_resize = may_resize
        self._engines = instances_of("deepspeed.runtime.engine", "DeepSpeedEngine")

    def holder(self, inventory: Inventory) -> None:
        found = {name: each for each in self._engines if (name := _first_name(each, inventory))}
        for index, (_, engine) in enumerate(sorted(found.items())):
            _check(engine, may_resize=self._may_resize)
            _add(inventory, f"deepspeed_{index}" if index else "deepspeed", engine)


def _first_name(engine: Any, inventory: Inventory) -> str | None:
    if engine.optimizer is None:
        return None
    names = [inventory.names.get(id(each)) for each in engine.parameters()]
    names += [name for name, each in inventory.objects.items() if each is engine.basic_optimizer]
    return next(filter(None, names), None)


def _check(engine: Any, *, may_resize: bool) -> None:
    if may_resize:
        raise ConfigError(
            "With --min-hosts the number of ranks may change at any step, and DeepSpeed's shards and batch "
            "sizes hold for one number only. Give --spares in place of --min-hosts."
        )
    kind = type(engine.basic_optimizer)
    is_fused_on_gpu = kind.__name__.startswith("Fused") and engine.device.type != "cpu"
    if kind.__module__.startswith("deepspeed.") and not is_fused_on_gpu:
        raise StateError(
            f"DeepSpeed's {kind.__name__} has state here that its `state_dict` does not bring back. Use one "
            "of PyTorch's optimizers, with `zero_force_ds_cpu_optimizer` off if you offload it."
        )
    has_curriculum = getattr(engine, "data_efficiency_enabled", bool)()
    if engine.zero_optimization_partition_weights() or engine.pipeline_parallelism or has_curriculum:
        raise StateError("reknit does not support DeepSpeed's ZeRO 3, pipelines or `data_efficiency`.")


def _add(inventory: Inventory, name: str, engine: Any) -> None:
    own, optimizer = set(map(id, engine.parameters())), engine.basic_optimizer
    masters = [each for group in optimizer.param_groups for each in group["params"] if id(each) not in own]
    for index, each in enumerate(masters):
        inventory.add(f"{name}/master_weights/{index}", each)
    for part, value in {"optimizer": optimizer, "scheduler": engine.lr_scheduler}.items():
        if value is not None and all(value is not each for each in inventory.objects.values()):
            inventory.add(f"{name}/{part}", value)
    scale = getattr(engine.optimizer, "loss_scaler", getattr(engine.optimizer, "loss_scale_config", None))
    owners, is_restored = {"engine": engine, "scale": scale or engine.optimizer}, False

    def get() -> dict[str, dict[str, Any]]:
        if masters and _is_accumulating(engine):
            raise StateError(
                "DeepSpeed is in the middle of an accumulation, and does not show those gradients. Pass "
                "`per_step` to `run.batches`, and end each epoch with an update."
            )
        return {
            key: {each: getattr(owner, each) for each in _COUNTERS[key] if each in vars(owner)}
            for key, owner in owners.items()
        }

    def put(saved: dict[str, dict[str, Any]]) -> None:
        nonlocal is_restored
        is_restored = True
        for key, owner in owners.items():
            vars(owner).update(saved[key])

    def follow_model() -> None:
        """After a restore of the model alone, the next step would put the older master weights back."""
        if masters and not is_restored:
            with torch.no_grad():
                engine.optimizer.refresh_fp32_params()

    inventory.put(f"{name}/counters", Tree(get, put))
    inventory.after_restore.append(follow_model)


def _is_accumulating(engine: Any) -> bool:
    if (is_boundary := getattr(engine, _BOUNDARY)) is None:  # The engine counts by itself.
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())
    return not is_boundary
