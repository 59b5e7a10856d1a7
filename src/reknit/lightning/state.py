"""Finds what a trainer's training depends on: the run's state, and what its callbacks and hooks keep."""

import copy
from types import FrameType
from typing import Any

import torch

from reknit.errors import ConfigError, StateError
from reknit.lightning.library import Library, uses_fsdp_1
from reknit.state.inventory import State
from reknit.worker.loops import contents
from reknit.worker.loops.passes import Place
from reknit.worker.loops.saved_values import Models
from reknit.worker.trainers.pruning import parameter_of
from reknit.worker.trainers.variables import Owner, TrainerVariables, settings_in

_OF_ONE_PROCESS = "ProgressBar", "ModelSummary", "Timer", "ThroughputMonitor"
"""Callbacks whose attributes are a display, or readings of this process's clock."""
_AVERAGING = "StochasticWeightAveraging"


class _AsAttributes:
    def __init__(self, items: dict[str, Any]) -> None:
        self.__dict__ = items


class TrainerObjects:
    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self._library = library
        # That callback swaps the scheduler, so a restart may have another one than was saved.
        self._is_averaging = any(library.is_a(each, "callbacks", _AVERAGING) for each in trainer.callbacks)

    def state(self) -> State:
        model, module = self._trainer.strategy.model, self._trainer.lightning_module
        if type(module).state_dict is not torch.nn.Module.state_dict:
            if model is not module and uses_fsdp_1(self._trainer):
                raise ConfigError(
                    "FSDP 1 gathers the weights only through the module's own `state_dict`, which may leave "
                    "some out. Drop those in `on_save_checkpoint` instead."
                )
            model = torch.nn.Module()  # Its own leaves something out, such as a frozen base.
            model.__dict__ = vars(module)
        optimizers = [each for each in self._trainer.optimizers if type(each).__name__ != "_MockOptimizer"]
        schedulers = [] if self._is_averaging else self._live_schedulers()
        state = {"model": model} | _numbered("optimizer", optimizers) | _numbered("scheduler", schedulers)
        if tickets := self._lottery_tickets():
            state["lottery_ticket"] = [first for first, _ in tickets]
        return state

    def trained(self) -> list[Any]:
        return [*self._trainer.optimizers, *([] if self._is_averaging else self._live_schedulers())]

    def variables(
        self, state: State, objects: dict[str, Any], caller: FrameType, *, may_resize: bool
    ) -> TrainerVariables:
        trainer, core = self._trainer, self._library.module("core")
        built_in = vars(core.LightningModule()).keys() - {"_modules"} | {"_hparams"}
        owners = {"model": Owner(trainer.lightning_module, built_in, is_module=True)}
        # Lightning works this out anew whenever it makes the loaders.
        recounted = ["val_check_batch"] if may_resize or trainer.reload_dataloaders_every_n_epochs else []
        owners["trainer"] = settings_in(trainer, "should_stop", *recounted, *dir(type(trainer)))
        if trainer.datamodule is not None:
            owners["datamodule"] = Owner(trainer.datamodule, {"trainer", "_hparams"})
        for name in sorted(owners.keys() & {"model", "datamodule"}):
            if isinstance(hparams := owners[name].instance.hparams, dict):
                owners[f"{name}.hparams"] = settings_in(_AsAttributes(hparams))
        for name, each in self._callbacks().items():
            if self._library.is_a(each, "callbacks", _AVERAGING):  # It sets itself up from its `state_dict`.
                owners[name] = Owner(each, set(vars(each)))
            elif self._library.is_a(each, "callbacks", "ModelPruning"):
                owners[name] = Owner(each, {"_original_layers", "_parameters_to_prune"})
            elif not self._library.is_a(each, "callbacks", *_OF_ONE_PROCESS):
                owners[name] = Owner(each, {"_last_time_checked", "_restarting", "dirpath", "file_exists"})
        if not trainer.reload_dataloaders_every_n_epochs:  # Or else they are made again.
            loaders = enumerate(trainer.fit_loop._combined_loader.flattened)
            owners |= {
                f"loader {index}": Owner(each, vars(each).keys() - {"dataset", "sampler", "collate_fn"})
                for index, each in loaders
                if isinstance(each, torch.utils.data.DataLoader)
            }
        opaque = [trainer, trainer.strategy, *trainer.loggers, *trainer.callbacks]
        return TrainerVariables(state, objects, caller, owners, opaque)

    def record(self) -> Place:
        """Return what Lightning's own checkpoint would have, beside the model and its optimizers."""
        trainer = self._trainer
        owners = self._stateful().items()
        record = {
            "state_dicts": {name: state for name, each in owners if (state := each.state_dict())},
            "hooked": self._hooked(),
            "schedulers": {
                type(each).__name__: each.state_dict()
                for each in self._live_schedulers()
                if self._is_averaging
            },
        }
        content, devices = Models({}).detach(record)
        # After a forward pass without gradients, DDP's next one does not broadcast the buffers.
        syncs_buffers = getattr(trainer.strategy.model, "require_forward_param_sync", None)
        # `ModelPruning` resets a weight by giving it the copy's memory, so training then changes both.
        shared = [first.data_ptr() == live.data_ptr() for first, live in self._lottery_tickets()]
        return {"content": content, "devices": devices, "syncs_buffers": syncs_buffers, "shared": shared}

    def put(self, saved: Place, *, is_resized: bool) -> None:
        record = Models({}).attach(saved["content"], saved["devices"], is_resized)
        for name, each in self._stateful().items():
            if state := record["state_dicts"].get(name):
                if self._library.is_a(each, "callbacks", "ModelCheckpoint"):
                    state["dirpath"] = each.dirpath  # Or it would forget the best models in another folder.
                each.load_state_dict(state)
        for name, value in record["hooked"].items():
            setattr(self._trainer.lightning_module, name, value)
        live = {type(each).__name__: each for each in self._live_schedulers()}
        for name, state in record["schedulers"].items():
            if name in live:
                live[name].load_state_dict(copy.deepcopy(state))
            elif name != "SWALR":
                raise StateError(
                    f"The checkpoint has a {name}, which `ckpt_path` has dropped. Leave that out."
                )
        for is_shared, (first, weight) in zip(saved.get("shared", ()), self._lottery_tickets(), strict=False):
            if is_shared:
                first.data = weight.data
        model = self._trainer.strategy.model
        if saved["syncs_buffers"] is not None and hasattr(model, "require_forward_param_sync"):
            model.require_forward_param_sync = saved["syncs_buffers"]

    def _lottery_tickets(self) -> list[tuple[Any, Any]]:
        """Return the copies of the first weights that `ModelPruning` goes back to, each with its weight."""
        return [
            (parameter_of(layer["data"], name), parameter_of(each._parameters_to_prune[index][0], name))
            for each in self._trainer.callbacks
            if self._library.is_a(each, "callbacks", "ModelPruning")
            for layer in (each._original_layers or {}).values()
            for index, name in layer["names"]
        ]

    def _hooked(self) -> dict[str, Any]:
        """Return the attributes that `on_save_checkpoint` names, which `ckpt_path` may have set."""
        module = self._trainer.lightning_module
        names = getattr(module.on_save_checkpoint, "__code__", None)
        attributes = {
            name: vars(module)[name] for name in vars(module).keys() & getattr(names, "co_names", ())
        }
        return {name: each for name, each in sorted(attributes.items()) if contents.survey(each, ()).is_data}

    def _stateful(self) -> dict[str, Any]:
        owners = self._callbacks() | {"precision": self._trainer.precision_plugin}
        return owners | ({} if self._trainer.datamodule is None else {"datamodule": self._trainer.datamodule})

    def _callbacks(self) -> dict[str, Any]:
        """Return them by names that stay the same if the script gains one of another kind."""
        named: dict[str, Any] = {}
        for each in self._trainer.callbacks:
            name = each.state_key
            while name in named:
                name += "+"
            named[name] = each
        return named

    def _live_schedulers(self) -> list[Any]:
        return [each.scheduler for each in self._trainer.lr_scheduler_configs]


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: each for index, each in enumerate(objects)}
