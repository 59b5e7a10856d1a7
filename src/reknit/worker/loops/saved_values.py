"""Turns a variable's value into what a checkpoint holds of it, within limits of size, and back."""

import functools
import sys
from typing import Any

from reknit.errors import StateError
from reknit.state.objects import as_tensor
from reknit.units import MIB
from reknit.worker.loops import contents, histories

_MOST_ITEMS = 1_000_000
_MOST_TENSORS = 5000
_MOST_BYTES = 1024 * MIB
"""Beyond the size of the state's models. More is data that the top of the epoch has prepared."""
_COPIED_ITEMS, _COPIED_BYTES = 100_000, 4 * MIB


class Models:
    """The state's PyTorch modules, whose tensors a variable may share, as `model.state_dict()` does."""

    def __init__(self, objects: dict[str, Any]) -> None:
        kind = getattr(getattr(sys.modules.get("torch"), "nn", None), "Module", ())
        self._modules = {name: each for name, each in objects.items() if isinstance(each, kind)}
        self._variables = [each for each in objects.values() if type(each).__name__.endswith("Variable")]

    @functools.cached_property
    def nbytes(self) -> int:
        of_keras = (as_tensor(getattr(each, "_value", each))[1] for each in self._variables)
        return sum(each.nbytes for each in [*self._tensors.values(), *filter(None, of_keras)])

    def of_type(self, name: str) -> Any:
        modules = (each for root in self._modules.values() for each in root.modules())
        return next((each for each in modules if type(each).__qualname__ == name), None)

    def name_of(self, tensor: Any) -> str | None:
        return self._names.get(_memory_of(tensor)) if contents.is_tensor(tensor) else None

    def tensor_named(self, name: str) -> Any:
        return self._tensors.get(name)

    def detach(self, value: Any) -> tuple[Any, list[str]]:
        """Return a value without the models' own tensors, and each tensor's name there or its device."""
        homes: list[str] = []

        def detach(tensor: Any) -> Any:
            if not hasattr(tensor, "data_ptr"):
                homes.append("")
                return tensor
            name = self._names.get(_memory_of(tensor))
            homes.append(name or str(tensor.device))
            return tensor.new_empty(0) if name else tensor.detach()

        return contents.map_tensors(value, detach), homes

    def attach(self, value: Any, homes: list[str], is_resized: bool) -> Any:
        """Invert `content_of`, into new memory."""
        remaining = iter(homes)

        def attach(tensor: Any) -> Any:
            if (home := next(remaining)) in self._tensors:
                return self._tensors[home].detach()
            device = home.partition(":")[0] if is_resized else home
            return tensor.to(device, copy=True) if home else contents.clone(tensor)

        return histories.unpack(contents.map_tensors(value, attach))

    @functools.cached_property
    def _tensors(self) -> dict[str, Any]:
        return {
            f"{name}/{path}": tensor
            for name, module in self._modules.items()
            for path, tensor in [*module.named_parameters(), *module.named_buffers()]
            if contents.is_tensor(tensor) and not tensor.is_sparse
        }

    @functools.cached_property
    def _names(self) -> dict[object, str]:
        """Of the tensors that the state restores."""
        if not self._modules:
            return {}
        from reknit.state.torch_layout import submodules, tensors_of

        saved = {id(one) for each in self._modules.values() for one in tensors_of(submodules(each))}
        return {_memory_of(each): name for name, each in self._tensors.items() if id(each) in saved}


def _memory_of(tensor: Any) -> object:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def content_of(content: Any, models: Models, to_keep: bool) -> dict[str, Any]:
    """Return the fields that hold a value, or none if it cannot be saved."""
    most_items, content = _COPIED_ITEMS if to_keep else _MOST_ITEMS, histories.pack(content)
    if contents.count_items(content, most_items) > most_items:
        return {}
    sizes = []

    def measure(each: Any) -> Any:
        if not (contents.is_tensor(each) and (tensor := as_tensor(each)[1])):
            raise StateError("A part that the survey did not sample is no data.")
        sizes.append(tensor.nbytes)
        return each

    try:
        content, homes = models.detach(content)
        if homes:
            contents.map_tensors(content, measure)
    except (StateError, RuntimeError):
        return {}
    if sizes and sum(sizes) > (_COPIED_BYTES if to_keep else _MOST_BYTES + 3 * models.nbytes):
        return {}
    if len(sizes) > _MOST_TENSORS:
        return {}
    if to_keep and homes:
        content = contents.map_tensors(content, contents.clone)
    return {"content": content, "homes": homes}
