"""Finds the Lightning package that a trainer is from, and refuses what reknit could not resume in it."""

import importlib
import inspect
import re
from typing import Any

from reknit.errors import ConfigError
from reknit.worker.trainers.names import require_names

_OLDEST, _SUPPORTED = (2, 4), "Lightning 2.4 to 2.6"
_PACKAGES = "lightning.pytorch", "pytorch_lightning"
_IN_TRAINER = """
    _run_stage _signal_connector.register_signal_handlers _logger_connector._callback_metrics
    _logger_connector._logged_metrics _logger_connector._progress_bar_metrics _logger_connector._current_fx
    _logger_connector._first_loop_iter
"""
_IN_FIT_LOOP = """
    run setup_data skip done reset on_run_start on_advance_start advance on_advance_end on_run_end state_dict
    on_save_checkpoint epoch_progress _combined_loader _restarting _should_reload_train_dl
    _last_train_dl_reload_epoch _can_stop_early
"""
_IN_EPOCH_LOOP = """
    on_run_start advance on_advance_end batch_progress _results _batches_that_stepped _should_accumulate
    _should_check_val_fx val_loop.run val_loop.setup_data val_loop._combined_loader val_loop._has_run
    val_loop._last_val_dl_reload_epoch val_loop._seen_batches_per_dataloader
"""
_RESULTS = "trainer.connectors.logger_connector.result"
_IN_MODULES = {
    "loops.fit_loop": "_process_dataloader _request_dataloader _select_data_fetcher",
    _RESULTS: "_Metadata._sync _ResultMetric _Sync._should",
    "core.optimizer": "_MockOptimizer",
    "callbacks": "ModelCheckpoint.file_exists",
    "loggers.csv_logs": "ExperimentWriter._check_log_dir_exists",
}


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
        release, loop = f"Lightning {version}", trainer.fit_loop
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            raise ConfigError(f"{release} is too old. reknit supports {_SUPPORTED}.")
        needed = [(trainer, _IN_TRAINER), (loop, _IN_FIT_LOOP), (loop.epoch_loop, _IN_EPOCH_LOOP)]
        needed += [(self.module(path), names) for path, names in _IN_MODULES.items()]
        require_names(needed, release, _SUPPORTED)
        require_names(self._names_in_instances(), release, _SUPPORTED)

    def module(self, path: str) -> Any:
        try:
            return importlib.import_module(f"{self.name}.{path}")
        except ModuleNotFoundError:
            return None

    def is_a(self, value: object, path: str, *classes: str) -> bool:
        """Return whether `value` is an instance of one of a module's classes."""
        return isinstance(value, tuple(getattr(self.module(path), name, ()) for name in classes))

    def _names_in_instances(self) -> list[tuple[object, str]]:
        results = self.module(_RESULTS)
        result = results._ResultMetric(results._Metadata("", ""), True)
        combined = iter(self.module("utilities").CombinedLoader([()], "max_size_cycle"))
        pruning = self.module("callbacks").ModelPruning("l1_unstructured")
        return [
            (result, "value cumulated_batch_size has_reset _forward_cache _update_count _reductions"),
            (combined, "_state_dicts _iterator._consumed"),
            (self.module("callbacks").ModelCheckpoint, "_last_time_checked"),
            (pruning, "_original_layers _parameters_to_prune"),
            (self.module("core.mixins").HyperparametersMixin, "_hparams"),
            (self.module("loggers").CSVLogger(""), "_version _experiment"),
            (self.module("strategies").DDPStrategy(), "_start_method"),
        ]

    def check_strategy(self, strategy: Any) -> None:
        name = type(strategy).__name__
        known = "SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"
        is_known = self.is_a(strategy, "strategies", *known)
        if not is_known or self.is_a(strategy, "strategies", "XLAStrategy", "SingleDeviceXLAStrategy"):
            raise ConfigError(
                f"reknit does not support {name}. It supports one device, DDP, FSDP, DeepSpeed and "
                "ModelParallelStrategy."
            )
        if (method := getattr(strategy, "_start_method", "popen")) != "popen":
            raise ConfigError(
                f'reknit does not support ddp_{method}, whose processes end with `fit`. Pass strategy="ddp".'
            )

    def check_training(self, trainer: Any) -> None:
        """Check what is known only once the trainer has its model and its data."""
        steps, spans = (
            trainer.accumulate_grad_batches,
            (trainer.num_training_batches, trainer.val_check_batch),
        )
        is_uneven = steps > 1 and any((each or 0) % steps for each in spans)
        if is_uneven and self.is_a(trainer.strategy, "strategies", "DeepSpeedStrategy"):
            raise ConfigError(
                "DeepSpeed has no way to save half an accumulation. Make the batches in an epoch, and those "
                f"between validations, a multiple of {steps}, for example with `limit_train_batches`."
            )
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            raise ConfigError(
                "reknit does not support a `training_step` that takes `dataloader_iter`. Take a batch."
            )


def uses_fsdp_1(trainer: Any) -> bool:
    return any(each.__name__ == "FSDPStrategy" for each in type(trainer.strategy).__mro__)


def filesystem_of(path: Any) -> Any:
    """Return the file system that Lightning uses for a path or a URL."""
    return importlib.import_module("fsspec.core").url_to_fs(str(path))[0]
