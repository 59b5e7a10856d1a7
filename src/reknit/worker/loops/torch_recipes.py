"""Makes an optimizer, a scheduler or a loss that an earlier epoch had made, since a restart skips that.

A recipe names a class that the script has imported. Its constructor is not run.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from reknit.state.values import is_plain
from reknit.worker.loops.descriptions import named
from reknit.worker.loops.layers import built_in_attributes
from reknit.worker.loops.saved_values import Models
from reknit.worker.loops.schedule_functions import describe_function, make_function

Recipe = dict[str, Any]


def recipe_of(value: Any, models: Models, place_of: Callable[[Any], object]) -> Recipe | None:
    """Return what its `state_dict` lacks, if that is plain. `place_of` says where an optimizer is."""
    kind = type(value)
    if not (base := _base_of(kind)) or named(kind.__module__, kind.__qualname__) is not kind:
        return None
    torch, attributes = sys.modules["torch"], dict(vars(value))
    recipe: Recipe = {"class": (kind.__module__, kind.__qualname__)}
    if base is torch.optim.Optimizer:
        recipe["groups"] = [[*map(models.name_of, each["params"])] for each in value.param_groups]
        is_whole, of_base = all(map(all, recipe["groups"])), _attributes_of_every_optimizer()
    elif base is torch.nn.Module:
        module = value
        recipe["buffers"] = list(module._buffers)
        is_whole, of_base = (
            not (module._modules or module._parameters),
            {*built_in_attributes()} - {"training"},
        )
    else:
        recipe["optimizer"] = place_of(attributes.get("optimizer"))
        recipe["functions"] = [*map(describe_function, attributes.get("lr_lambdas", ()))]
        recipe["inner"] = [recipe_of(each, models, place_of) for each in attributes.get("_schedulers", ())]
        is_whole = all([recipe["optimizer"], *recipe["functions"], *recipe["inner"]])
        of_base = {"optimizer", "lr_lambdas", "_schedulers"}
    recipe["attributes"] = {name: each for name, each in attributes.items() if name not in of_base}
    return recipe if is_whole and is_plain(recipe) else None


def fits(value: Any, recipe: Recipe, models: Models, optimizer: Any) -> bool:
    """Return whether the script has made such an object again by itself."""
    own = recipe_of(value, models, lambda each: each is optimizer)
    return own is not None and all(own.get(key) == recipe.get(key) for key in ("class", "groups"))


def make(recipe: Recipe, content: Any, models: Models, optimizer: Any, frames: list[FrameType]) -> Any:
    """Return an object that is ready for its saved `content`, or None if the script lacks a part of it."""
    kind = named(*recipe["class"])
    if not (isinstance(kind, type) and (base := _base_of(kind))):
        return None
    made: Any = object.__new__(kind)
    if "groups" in recipe:
        groups = [[*map(models.tensor_named, names)] for names in recipe["groups"]]
        if any(each is None for group in groups for each in group):
            return None
        base.__init__(made, [{"params": each} for each in groups], recipe["attributes"]["defaults"])
    elif "buffers" in recipe:
        base.__init__(made)
        for name in recipe["buffers"]:
            made.register_buffer(name, content.get(name))
    else:
        functions = [make_function(each, frames) for each in recipe["functions"]]
        inner = [make(each, {}, models, optimizer, frames) for each in recipe["inner"]]
        if optimizer is None or not all([*functions, *inner]):
            return None
        vars(made).update({"_schedulers": inner} if inner else {})
        vars(made).update({"lr_lambdas": functions} if functions else {}, optimizer=optimizer)
    vars(made).update(recipe["attributes"])
    return made


@functools.cache
def _attributes_of_every_optimizer() -> set[str]:
    """A scheduler wraps `step`, only to warn of calls in the wrong order."""
    return {"step", *vars(sys.modules["torch"].optim.Optimizer([{"params": []}], {}))} - {"defaults"}


def _base_of(kind: type) -> Any:
    if not (torch := sys.modules.get("torch")):
        return None
    bases = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.nn.Module
    return next((each for each in bases if issubclass(kind, each)), None)
