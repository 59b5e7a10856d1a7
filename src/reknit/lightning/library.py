"""Finds the Lightning package that a trainer is from, and refuses what reknit could not resume in it."""

import importlib
import inspect
import operator
import re
from collections.abc import Callable
from typing import Any

from reknit.errors import ConfigError

OLDEST, NEWEST = (2, 4), (2, 6)

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_LOOP, _EPOCH, _VALIDATION = "fit_loop", "fit_loop.epoch_loop", "fit_loop.epoch_loop.val_loop"
_IN_TRAINER = {
    "": "_run_stage _signal_connector.register_signal_handlers",
    "._logger_connector": "_callback_metrics _logged_metrics _progress_bar_metrics _current_fx "
    "_first_loop_iter",
    f".{_LOOP}": "run setup_data skip done reset on_run_start on_advance_start advance on_advance_end "
    "on_run_end epoch_progress _combined_loader _data_fetcher _restarting _should_reload_train_dl "
    "_last_train_dl_reload_epoch _can_stop_early",
    f".{_EPOCH}": "on_run_start advance on_advance_end batch_progress _results _batches_that_stepped "
    "_should_accumulate _should_check_val_fx _num_ready_batches_reached",
    f".{_VALIDATION}": "run setup_data _combined_loader _has_run _last_val_dl_reload_epoch "
    "_seen_batches_per_dataloader",
}
_IN_MODULES = {
    "loops.fit_loop": "_process_dataloader _request_dataloader _select_data_fetcher",
    "loops.loop": "_Loop",
    "loops.progress": "_BaseProgress",
    "trainer.connectors.logger_connector.result": "_Metadata _ResultMetric _Sync",
    "utilities.combined_loader": "CombinedLoader._state_dicts",
    "callbacks": "ModelCheckpoint.file_exists",
    "loggers.csv_logs": "ExperimentWriter._check_log_dir_exists",
}
_IN_INSTANCES: dict[str, tuple[Callable[[Any], object], str]] = {
    "trainer.connectors.logger_connector.result": (
        lambda module: module._ResultMetric(module._Metadata("", ""), True),
        "value cumulated_batch_size has_reset _forward_cache _update_count",
    ),
    "utilities.combined_loader": (
        lambda module: iter(module.CombinedLoader([()], "max_size_cycle")),
        "_flattened _mode _iterator._consumed",
    ),
    "loggers.csv_logs": (lambda module: module.CSVLogger(""), "_version _experiment _fs"),
    "strategies": (lambda module: module.DDPStrategy(), "_start_method"),
}
"""What only an instance has, and how to make one."""


class Library:
    def __init__(self, trainer: Any) -> None:
        """Raise if the trainer is none of Lightning's, or of a version that lacks what reknit uses."""
        modules = {each.__module__ for each in type(trainer).__mro__}
        names = [name for name in _PACKAGES if f"{name}.trainer.trainer" in modules]
        if not names:
            raise ConfigError(
                f"`reknit.lightning.attach` takes Lightning's Trainer, not a {type(trainer).__qualname__}. "
                "With Fabric, use `reknit.Run`."
            )
        self.name = names[0]
        version = importlib.import_module(self.name).__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
            raise ConfigError(f"Lightning {version} is too old. {_SUPPORTED}")
        missing = [
            f"trainer{path}.{name}"
            for path, names in _IN_TRAINER.items()
            for name in names.split()
            if not _has(trainer, f"{path}.{name}"[1:])
        ]
        missing += [
            f"{path}.{name}"
            for path, names in _IN_MODULES.items()
            for name in names.split()
            if not _has(self.module(path), name)
        ]
        missing = missing or [
            f"{type(instance).__name__}.{name}"
            for path, (make, names) in _IN_INSTANCES.items()
            for instance in [make(self.module(path))]
            for name in names.split()
            if not _has(instance, name)
        ]
        if missing:
            raise ConfigError(
                f"Lightning {version} lacks {', '.join(missing)}, which reknit needs to resume. {_SUPPORTED}"
            )

    def module(self, path: str) -> Any:
        try:
            return importlib.import_module(f"{self.name}.{path}")
        except ModuleNotFoundError:
            return None

    def is_a(self, value: object, path: str, *classes: str) -> bool:
        """Return whether `value` is an instance of one of a module's classes."""
        return isinstance(value, tuple(getattr(self.module(path), name, ()) for name in classes))

    def check_strategy(self, strategy: Any) -> None:
        name = type(strategy).__name__
        is_known = self.is_a(
            strategy, "strategies", "SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"
        )
        if self.is_a(strategy, "strategies", "FSDPStrategy"):
            raise ConfigError(
                f"reknit does not support {name}, which is the first FSDP. Use ModelParallelStrategy, and "
                "call `fully_shard` in `configure_model`."
            )
        if not is_known or self.is_a(
            strategy, "strategies", "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"
        ):
            raise ConfigError(
                f"reknit does not support {name}. It supports one device, DDP and ModelParallelStrategy."
            )
        if (method := getattr(strategy, "_start_method", "popen")) != "popen":
            raise ConfigError(
                f'reknit does not support ddp_{method}, whose processes end with `fit`. Pass strategy="ddp".'
            )

    def check_training(self, trainer: Any) -> None:
        """Check what is known only once the model has brought its callbacks."""
        for callback in trainer.callbacks:
            if self.is_a(callback, "callbacks", "ModelPruning"):
                raise ConfigError(
                    f"reknit does not support {type(callback).__name__}, which gives the model other "
                    "parameters than a restarted script has."
                )
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            raise ConfigError(
                "reknit does not support a `training_step` that takes `dataloader_iter`. Take a batch."
            )


_SUPPORTED = "reknit supports Lightning {}.{} to {}.{}.".format(*OLDEST, *NEWEST)


def _has(owner: object, path: str) -> bool:
    """Return whether there is such an attribute, without running a property at the path's end."""
    *parents, name = path.split(".")
    try:
        inspect.getattr_static(operator.attrgetter(".".join(parents))(owner) if parents else owner, name)
    except AttributeError:
        return False
    return True
