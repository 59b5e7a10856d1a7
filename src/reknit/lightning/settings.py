"""Copies the settings of a trainer's optimizers and schedulers, without their slots."""

import copy
from typing import Any

Settings = tuple[list[list[dict[str, Any]]], list[dict[str, Any]]]


def settings_of(trainer: Any) -> Settings:
    groups = [
        [{key: value for key, value in group.items() if key != "params"} for group in each.param_groups]
        for each in trainer.optimizers
    ]
    return copy.deepcopy((groups, [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]))


def put_settings(trainer: Any, settings: Settings) -> None:
    groups, schedulers = copy.deepcopy(settings)
    for optimizer, own in zip(trainer.optimizers, groups, strict=False):
        for group, saved in zip(optimizer.param_groups, own, strict=False):
            group.update(saved)
    for each, saved in zip(trainer.lr_scheduler_configs, schedulers, strict=False):
        each.scheduler.load_state_dict(saved)
