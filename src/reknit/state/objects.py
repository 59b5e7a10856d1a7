"""Saves objects that have `state_dict` and `load_state_dict`, such as schedulers and samplers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from reknit.errors import StateError
from reknit.state import values
from reknit.state.frameworks import tensor_adapters
from reknit.state.holder import Holder, Kind, Load, Wanted
from reknit.state.inputs import ResumableInput, input_of
from reknit.state.state_dicts import load_state_dict, state_dict_of
from reknit.state.tensor import ArrayTensor, JoinedTensor, Tensor
from reknit.state.values import Json


class Tree(Holder):
    """Plain values with arrays and tensors among them, read by `get` and handed back to `put`.

    Tensors are restored into new memory, since those that `get` returns may alias other state.
    """

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object], kind: Kind = "object") -> None:
        self.kind = kind
        self._get = get
        self._put = put

    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        encoded, found = self._encode()
        return encoded, {path: tensor for path, (_, tensor) in found.items()}

    def load(self, saved: Json, wanted: Wanted) -> Load:
        live = self._encode()[1]
        # What the object already has is compared with the checkpoint. It may create the rest lazily.
        targets = {path: tensor for path, (_, tensor) in live.items() if 0 not in tensor.shape}
        makers: dict[str, Callable[[], Any]] = {}

        def allocate(library: str, reference: Json) -> None:
            path, dtype, shape = reference
            like = live[path][0] if path in live else None
            if not wanted(path):
                if like is None:
                    raise StateError(f"{path} is left out, and the object has none of its own to keep.")
                makers[path] = lambda: like
            elif path in targets and (targets[path].dtype, targets[path].shape) != (dtype, tuple(shape)):
                return
            elif library == "ndarray":
                array = targets[path] = ArrayTensor.empty(dtype, tuple(shape))
                makers[path] = lambda: array.array
            elif adapter := dict(tensor_adapters()).get(library):
                targets[path], makers[path] = adapter.allocate(dtype, tuple(shape), like)
                targets[path].knows_its_layout = like is not None
            else:
                raise StateError(
                    f"the checkpoint holds a tensor of {library!r} there, which the script has not imported."
                )

        values.decode(saved, allocate)
        return Load(targets, lambda: self._put(values.decode(saved, lambda _, ref: makers[ref[0]]())))

    def _encode(self) -> tuple[Json, dict[str, tuple[Any, Tensor]]]:
        found: dict[str, tuple[Any, Tensor]] = {}

        def refer(path: str, value: Any) -> Json:
            library, tensor = as_tensor(value)
            if tensor is None:
                return None
            if path in found:
                raise StateError(f"two of its tensors are both at {path!r}. Rename one.")
            found[path] = value, tensor
            return {library: [path, tensor.dtype, tensor.shape]}

        return values.encode(self._get(), refer), found


class _InputPosition(Tree):
    """The position of an input, which may refuse it, as `Records` does once its files have changed."""

    def __init__(self, source: ResumableInput) -> None:
        super().__init__(source.owner.state_dict, source.owner.load_state_dict)
        self._check = source.check

    def load(self, saved: Json, wanted: Wanted) -> Load:
        self._check(values.decode(saved))
        return super().load(saved, wanted)


def from_state_dict(owner: Any) -> Tree:
    if (source := input_of(owner)) and source.owner is owner:  # A wrapper's state has another form.
        return _InputPosition(source)
    # A loader's position counts this rank's batches, which means nothing at another world size.
    tied_to_rank = hasattr(owner, "__iter__") and not getattr(owner, "reshardable", False)
    get, put = functools.partial(state_dict_of, owner), functools.partial(load_state_dict, owner)
    return Tree(get, put, "iterator" if tied_to_rank else "object")


def as_tensor(value: Any) -> tuple[str, Tensor | None]:
    if isinstance(value, np.ndarray):
        return "ndarray", ArrayTensor(value)
    if isinstance(value, JoinedTensor):
        return value.library, value
    for library, adapter in tensor_adapters():
        if tensor := adapter.as_tensor(value):
            return library, tensor
    return "", None
