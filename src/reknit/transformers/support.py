"""Refuses the versions and the settings of a `Trainer` that would not resume exactly."""

import sys
from typing import Any

from reknit.errors import ConfigError
from reknit.worker.trainers.names import release_error, require_names

_TESTED = "5.3.0 to 5.27.1"  # Any other release is taken if it has the names below.
_NAMES = """
    _run_epoch(model, epoch, train_dataloader, steps_in_epoch, num_update_steps_per_epoch, trial,
        ignore_keys_for_eval, start_time, resume_from_checkpoint, epochs_trained,
        steps_trained_in_current_epoch)
    _maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time,
        learning_rate)
    _finalize_training(trial, num_train_samples, start_time)
    _inner_training_loop
    _save_checkpoint(model, trial)
    save_model(output_dir, _internal_call)
    _load_best_model()
    _load_from_checkpoint(resume_from_checkpoint, model)
    _load_optimizer_and_scheduler(checkpoint)
    _load_scaler(checkpoint)
    _load_rng_state(checkpoint)
    _tr_loss _total_loss_scalar _globalstep_last_logged _created_lr_scheduler _eval_dataloaders current_flos
"""
IN_SOME_RELEASES = "_initial_global_step", "_initial_num_input_tokens_seen"


def check_trainer(trainer: Any) -> None:
    transformers: Any = sys.modules.get("transformers")
    if not (transformers and isinstance(trainer, transformers.Trainer)):
        raise ConfigError(f"`attach` takes a transformers.Trainer, not a {type(trainer).__qualname__}.")
    require_names([(transformers.Trainer, _NAMES)], _release(), _TESTED)
    if feature := _unsupported_feature(trainer):
        raise ConfigError(f"reknit does not support {feature}.")


def check_optimizer(optimizer: Any) -> None:
    if (name := type(optimizer).__name__) in ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo"):
        raise ConfigError(
            f"reknit does not support layer-wise optimizers or LOMO, since a {name} does not show its state."
        )


def changed_error(name: str) -> ConfigError:
    return release_error([f"Trainer.{name}"], _release(), _TESTED)


def own_loop_error(trainer: Any) -> ConfigError:
    return ConfigError(
        f"reknit does not support {type(trainer).__name__}, which has a training loop of its own. "
        "Use `reknit.Run` in that loop."
    )


def _release() -> str:
    return f"transformers {sys.modules['transformers'].__version__}"


def _unsupported_feature(trainer: Any) -> str | None:
    args, accelerator = trainer.args, trainer.accelerator
    kind = accelerator.distributed_type.value
    features = {
        "sequence parallelism, whose loader cannot save its place": trainer.get_sp_size() > 1,
        "Megatron-LM": kind == "MEGATRON_LM",
        "XLA devices, such as TPUs": kind == "XLA",
        "SageMaker's model parallelism": args.parallel_mode.value == "sagemaker_model_parallel",
        "`use_vllm`, since the state of its generators cannot be saved": getattr(args, "use_vllm", False),
    }
    return next((feature for feature, is_used in features.items() if is_used), None)
