"""Saves what DeepSpeed keeps beside a model: the optimizer, its master weights, and some counters."""

from collections.abc import Callable
from typing import Any

from reknit.errors import ConfigError, StateError
from reknit.state.heap import instances_of
from reknit.state.inventory import Inventory
from reknit.state.objects import Tree

_BOUNDARY = "_is_gradient_accumulation_boundary"
_OF_ENGINE = "global_steps", "global_samples", "micro_steps", "skipped_steps", _BOUNDARY
_OF_LOSS_SCALE = "cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"


def add_wrapper(inventory: Inventory, name: str, value: Any) -> bool:
    """Add one of the wrappers that DeepSpeed puts around an optimizer, and return whether it is one."""
    kinds = {each.__name__ for each in type(value).__mro__}
    if "DeepSpeedOptimizerWrapper" in kinds:  # Accelerate puts this around those.
        inventory.add(f"{name}/engine", value.optimizer)
        return True
    if "DeepSpeedOptimizer" not in kinds or "DeepSpeedZeroOptimizer_Stage3" in kinds:
        return False
    if kinds & {"FP16_Optimizer", "FP16_UnfusedOptimizer"}:
        raise StateError("DeepSpeed's stage 0 with 16-bit weights does not resume exactly. Use stage 1.")
    masters = [each for group in value.optimizer.param_groups for each in group["params"]]
    inventory.add(f"{name}/master_weights", masters)
    _add_if_absent(inventory, f"{name}/base", value.optimizer)
    scale = getattr(value, "loss_scaler", value)
    restored: list[object] = []
    inventory.put(f"{name}/loss_scale", _attributes(scale, _OF_LOSS_SCALE, lambda: restored.append(name)))
    inventory.after_restore.append(lambda: restored or value.refresh_fp32_params())
    return True


def follow_model(inventory: Inventory) -> None:
    """Refresh the master weights that a restore has left out, or the next step would undo that restore."""
    for engine in _engines():
        is_listed = any(engine.optimizer is each for each in inventory.objects.values())
        has_masters = hasattr(engine.optimizer, "refresh_fp32_params")
        if has_masters and not is_listed and _first_name(engine, inventory):
            engine.optimizer.refresh_fp32_params()


class DeepSpeedEngines:
    """Adds what the state lacks of each engine that trains it, as "deepspeed", "deepspeed_1" and so on."""

    def __init__(self, *, may_resize: bool) -> None:
        self._may_resize = may_resize
        self._engines = _engines()

    def holder(self, inventory: Inventory) -> None:
        found = {name: each for each in self._engines if (name := _first_name(each, inventory))}
        for index, (_, engine) in enumerate(sorted(found.items())):
            _check(engine, may_resize=self._may_resize)
            name = f"deepspeed_{index}" if index else "deepspeed"
            _add_if_absent(inventory, f"{name}/optimizer", engine.optimizer)
            _add_if_absent(inventory, f"{name}/scheduler", engine.lr_scheduler)
            inventory.put(f"{name}/counters", _attributes(engine, _OF_ENGINE, lambda: None))


def _engines() -> list[Any]:
    return instances_of("deepspeed.runtime.engine", "DeepSpeedEngine")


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
    features = {
        "ZeRO 3": engine.zero_optimization_partition_weights(),
        "pipelines": engine.pipeline_parallelism,
        "sequence parallelism": engine.sequence_parallel_size > 1,
        "`data_efficiency`": getattr(engine, "data_efficiency_enabled", bool)(),
    }
    if feature := next(filter(features.get, features), None):
        raise StateError(f"reknit does not support DeepSpeed's {feature}.")
    if engine.optimizer is not engine.basic_optimizer and _is_accumulating(engine):
        raise StateError(
            "DeepSpeed is in the middle of an accumulation, and has no way to save those gradients. Pass "
            "`per_step` to `run.batches`, and end each epoch with an update."
        )


def _is_accumulating(engine: Any) -> bool:
    if (is_boundary := getattr(engine, _BOUNDARY)) is None:  # The engine counts by itself.
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())
    return not is_boundary


def _add_if_absent(inventory: Inventory, name: str, value: Any) -> None:
    if value is not None and all(value is not each for each in inventory.objects.values()):
        inventory.add(name, value)


def _attributes(owner: Any, names: tuple[str, ...], on_restore: Callable[[], object]) -> Tree:
    def put(saved: dict[str, Any]) -> None:
        vars(owner).update(saved)
        on_restore()

    return Tree(lambda: {name: vars(owner)[name] for name in names if name in vars(owner)}, put)
