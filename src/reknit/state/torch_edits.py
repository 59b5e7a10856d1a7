"""Makes an edit of a script's hyperparameters take effect in a resumed run.

A checkpoint records the settings that the script had on entry. Those that it now sets differently are
the user's edit, and everything else comes from the checkpoint.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from reknit.errors import StateError
from reknit.state import values
from reknit.state.captured import Captured
from reknit.state.holder import Holder
from reknit.state.inventory import Inventory
from reknit.state.objects import Tree
from reknit.state.state_dicts import load_state_dict, state_dict_of
from reknit.state.torch_optimizers import outermost
from reknit.state.torch_schedules import StepOrder, parts_of, step_orders, steps_of

Settings = dict[str, dict[str, Any]]
"""By the name of a scheduler, or of an optimizer with the number of a group."""

_LAUNCH, _NUMBERS = "_launch", "_numbers"
_SAMPLED_STEPS = (0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10**4, 10**5, 10**6)
_HOW_TO_CHOOSE = (
    'Pass hyperparameters="saved" to go on with the checkpoint\'s settings, or hyperparameters="script" '
    "to take the script's as they are, which starts its schedule anew."
)


class TorchHyperparameters:
    def __init__(self, launch: dict[str, Any] | None) -> None:
        """An elastic job gives its `launch`, which is recorded with the settings."""
        self._on_entry: Settings = {_LAUNCH: launch} if launch else {}
        self._recorded: Settings | None = None
        self._fresh: dict[str, Any] = {}
        self._optimizers: dict[str, Any] = {}
        self._schedulers: dict[str, Any] = {}

    def holder(self, inventory: Inventory) -> Holder | None:
        if not self._optimizers:
            self._note_entry(inventory)
        if not self._optimizers:
            return None
        return Tree(lambda: self._on_entry, lambda recorded: setattr(self, "_recorded", recorded))

    @property
    def has_kept_saved(self) -> bool:
        return self._on_entry is self._recorded

    @property
    def recorded_launch(self) -> dict[str, Any] | None:
        return (self._recorded or {}).get(_LAUNCH)

    def restore_functions(self) -> list[str]:
        """Have each `LambdaLR` read the numbers that it read at first. Return those that still differ."""
        differing = []
        for name, scheduler in self._schedulers.items():
            old = (self._recorded or {}).get(name)
            if not old or old["function"] == _sample(scheduler):
                continue
            given = [(each, list(each.lr_lambdas)) for each in _with_functions(scheduler)]
            numbers = iter(old.get(_NUMBERS, ()))
            for each, functions in given:
                each.lr_lambdas = [Captured(one, next(numbers, None)).function for one in functions]
            if old["function"] != _sample(scheduler):
                differing.append(name)
                for each, functions in given:
                    each.lr_lambdas = functions
        return differing

    def keep_saved(self) -> None:
        """Go on with the checkpoint's settings, and leave any edit for a later run to find."""
        self._on_entry = self._recorded or self._on_entry

    def take_scripts(self) -> None:
        for name, optimizer in self._optimizers.items():
            self._reset(name, optimizer, self._schedulers_of(optimizer))

    def edits(self) -> Settings:
        """Return the old value of each setting that the script now sets differently."""
        recorded = self._recorded or {}
        edits = {
            name: {
                key: recorded[name][key]
                for key in now
                if key != _NUMBERS and recorded[name].get(key, now[key]) != now[key]
            }
            for name, now in self._on_entry.items()
            if name in recorded and name != _LAUNCH
        }
        return {name: each for name, each in edits.items() if each}

    def apply_edits(self) -> list[str]:
        """Apply what the script sets differently than it did, and describe each change."""
        edits = self.edits()
        changes = [
            f"{name}: its function has changed"
            if key == "function"
            else f"{name}: {key} was {old}, and is now {self._on_entry[name][key]}"
            for name, changed in edits.items()
            for key, old in changed.items()
            if not key.startswith("_") and key not in ("initial_lr", "base_lrs")
        ]
        for name, optimizer in self._optimizers.items():
            own = [
                *(f"{name}[{number}]" for number in range(len(self._fresh[name]))),
                *self._schedulers_of(optimizer),
            ]
            if any(map(edits.get, own)) and (problem := self._edit(name, optimizer, edits)):
                raise StateError(
                    f"The script was edited ({'; '.join(changes)}), but {problem}. {_HOW_TO_CHOOSE}"
                )
        return changes

    def _note_entry(self, inventory: Inventory) -> None:
        for name, each in inventory.objects.items():
            if isinstance(each, torch.optim.Optimizer):
                self._optimizers[name] = optimizer = _unwrapped(each)
                self._fresh[name] = [
                    copy.deepcopy(_without_parameters(group)) for group in optimizer.param_groups
                ]
                self._on_entry |= {
                    f"{name}[{n}]": _comparable(group) for n, group in enumerate(self._fresh[name])
                }
            elif _is_scheduler(scheduler := getattr(each, "scheduler", each)):  # Accelerate wraps it.
                self._schedulers[name], self._fresh[name] = scheduler, copy.deepcopy(state_dict_of(scheduler))
                self._on_entry[name] = _comparable(self._fresh[name]) | {"function": _sample(scheduler)}
                if _LAUNCH in self._on_entry:
                    self._on_entry[name][_NUMBERS] = [each.numbers for each in captured_by(scheduler)]

    def _schedulers_of(self, optimizer: Any) -> dict[str, Any]:
        return {
            name: each for name, each in self._schedulers.items() if _unwrapped(each.optimizer) is optimizer
        }

    def _reset(self, name: str, optimizer: Any, schedulers: dict[str, Any]) -> None:
        for group, fresh in zip(optimizer.param_groups, self._fresh[name], strict=False):
            group.update(copy.deepcopy(fresh))
        for own, scheduler in schedulers.items():
            load_state_dict(scheduler, copy.deepcopy(self._fresh[own]))

    def _edit(self, name: str, optimizer: Any, edits: Settings) -> str | None:
        """Edit one optimizer and its schedulers, or say why the result cannot be worked out."""
        schedulers, follows_schedule = self._schedulers_of(optimizer), False
        saved_rates = [float(group["lr"]) for group in optimizer.param_groups]
        plateau = next((each for each in schedulers.values() if hasattr(each, "num_bad_epochs")), None)
        cut = plateau and plateau.factor
        for number, group in enumerate(optimizer.param_groups[: len(self._fresh[name])]):
            for key, old in edits.get(f"{name}[{number}]", {}).items():
                now, new = _comparable(group)[key], self._fresh[name][number][key]
                if key == "lr" and plateau and old:  # The rate has been cut as often as before.
                    group[key], follows_schedule = new * (now / old), True
                elif now != old and not schedulers:
                    return f"the script has also changed {key} in training, to {now}"
                else:
                    group[key], follows_schedule = new, follows_schedule or now != old or key == "lr"
        stepped = {own: each for own, each in schedulers.items() if each is not plateau}
        for own in schedulers.keys() - stepped.keys():
            for key in edits.get(own, {}):
                setattr(plateau, key, self._fresh[own][key])
        if stepped and (follows_schedule or any(map(edits.get, stepped))):
            return self._replay(name, optimizer, stepped, saved_rates, cut)
        return None

    def _replay(
        self, name: str, optimizer: Any, schedulers: dict[str, Any], saved: list[float], cut: float | None
    ) -> str | None:
        """Take the edited schedule from its start to where the saved one was.

        `cut` is the factor of a plateau scheduler beside the others.
        """
        if len(optimizer.param_groups) != len(self._fresh[name]):
            return "a group that was added in training has no rate in the script"
        inner = {id(part) for each in schedulers.values() for part in parts_of(each)}
        schedulers = {own: each for own, each in schedulers.items() if id(each) not in inner}
        counts, last_rates = {}, _last_rates(schedulers)
        for own, each in schedulers.items():
            last = steps_of(each)
            load_state_dict(each, copy.deepcopy(self._fresh[own]))
            if last is None or (first := steps_of(each)) is None:
                return f"reknit cannot tell which steps the {type(each).__name__} has been through"
            counts[own], old = last - first, self.edits().get(own, {}).get("total_iters")
            # A script may stop stepping a warm-up at its length.
            if old and len(schedulers) > 1 and min(old, each.total_iters) <= counts[own] <= old + 1:
                return f"reknit cannot tell at which step the script would now have left {own!r}"
        if not (found := self._orders(name, schedulers, counts, (saved, last_rates), cut)):
            return "the saved rate is not the one that its schedule alone would give"
        try:
            new = [np.multiply(self._rates_after(each, name, schedulers), cuts) for each, cuts in found]
        except ValueError as error:
            return f"the new schedule ends before this step ({str(error).rstrip('.')})"
        if not np.allclose(new, new[-1], rtol=1e-6, atol=0):
            return "reknit cannot tell in which order the script steps its schedulers"
        for group, factor in zip(optimizer.param_groups, found[-1][1], strict=True):
            group["lr"] *= factor
        return None

    def _orders(
        self,
        name: str,
        schedulers: dict[str, Any],
        counts: dict[str, int],
        saved: tuple[list[float], list[float]],
        cut: float | None,
    ) -> list[tuple[StepOrder, list[float]]]:
        """Return those that lead from the old settings to the saved rates, each with the plateau's cuts."""
        recorded, uncut = self._recorded or {}, [1.0] * len(saved[0])
        if any(
            recorded.get(own, {}).get("function") != self._on_entry[own]["function"] for own in schedulers
        ):
            return [] if cut else [(each, uncut) for each in step_orders(counts)]  # The old function is gone.
        old = [
            (each, (self._rates_after(each, name, schedulers, recorded), _last_rates(schedulers)))
            for each in step_orders(counts)
        ]
        exact = [(each, uncut) for each, rates in old if rates == saved]
        return exact or [(each, cuts) for each, rates in old if (cuts := _cuts(rates[0], saved[0], cut))]

    def _rates_after(
        self, order: StepOrder, name: str, schedulers: dict[str, Any], old: Settings | None = None
    ) -> list[float]:
        """Go through the schedule with the script's settings, or with the `old` ones."""
        optimizer = self._optimizers[name]
        self._reset(name, optimizer, schedulers)
        if old:
            for number, group in enumerate(optimizer.param_groups):
                group.update(old[f"{name}[{number}]"])
            for own, scheduler in schedulers.items():
                settings = {key: old[own].get(key, each) for key, each in self._fresh[own].items()}
                load_state_dict(scheduler, copy.deepcopy(settings))
        order.repeat(schedulers)
        return [float(group["lr"]) for group in optimizer.param_groups]


def _last_rates(schedulers: dict[str, Any]) -> list[float]:
    """Return what each has last set, which shows in what order they were stepped."""
    return [float(rate) for each in schedulers.values() for rate in getattr(each, "_last_lr", ())]


def _cuts(rates: list[float], saved: list[float], cut: float | None) -> list[float] | None:
    """Return the powers of `cut` that turn these rates into the saved ones, if there are any."""
    factors = [
        cut ** max(0, round(math.log(then / rate, cut))) if cut and rate * then > 0 else 1.0
        for rate, then in zip(rates, saved, strict=True)
    ]
    return factors if np.allclose(np.multiply(rates, factors), saved, rtol=1e-6, atol=0) else None


def _is_scheduler(value: Any) -> bool:
    """Tell by the class, since a model or a trainer may have an `optimizer` too."""
    is_named_so = any(kind.__name__.endswith("Scheduler") for kind in type(value).__mro__)
    return is_named_so and isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer)


def _unwrapped(optimizer: Any) -> Any:
    return outermost(getattr(optimizer, "optimizer", optimizer))  # Accelerate wraps it.


def _without_parameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    numbers = {
        key: each.item() for key, each in settings.items() if torch.is_tensor(each) and each.numel() == 1
    }
    return {key: each for key, each in (settings | numbers).items() if values.is_plain(each)}


def captured_by(scheduler: Any) -> list[Captured]:
    return [Captured(function) for each in _with_functions(scheduler) for function in each.lr_lambdas]


def _with_functions(scheduler: Any) -> Iterator[Any]:
    return (each for each in (scheduler, *parts_of(scheduler)) if hasattr(each, "lr_lambdas"))


def _sample(scheduler: Any) -> list[float]:
    """Return some values of a scheduler's functions, since its `state_dict` does not show them."""
    found = []
    for function in (one for each in _with_functions(scheduler) for one in each.lr_lambdas):
        with suppress(ArithmeticError, LookupError, ValueError, AssertionError, TypeError):
            for step in _SAMPLED_STEPS:
                found.append(float(function(step)))
    return [each for each in found if each == each]
