"""How a loop's place is saved, with the script's variables in it."""

from reknit.state.objects import Tree
from reknit.state.tensor import Tensor
from reknit.state.values import Json


class SavedPlace(Tree):
    def dump(self) -> tuple[Json, dict[str, Tensor]]:
        encoded, tensors = super().dump()
        for each in tensors.values():
            each.is_statistic = True  # On another number of ranks, all get rank 0's variables.
        return encoded, tensors
