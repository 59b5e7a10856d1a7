"""Another number of ranks counts all that the old ones had added up."""

import numpy as np
import pytest

from reknit.worker.trainers.sums import share_out


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_new_ranks_parts_make_the_same_wholes(size):
    def of_rank(rank):
        reduced = {how: (how, np.array(rank + 0.5)) for how in ("sum", "mean", "max", "min")}
        return reduced | {"counts": ("sum", np.array([rank, 7])), "cat": ("cat", [np.array(rank)] * rank)}

    parts = [share_out(list(map(of_rank, range(3))), rank, size) for rank in range(size)]
    for how, whole in {"sum": 4.5, "mean": 1.5, "max": 2.5, "min": 0.5}.items():
        assert getattr(np, how)([each[how][1] for each in parts]) == pytest.approx(whole)
    counts = sum(each["counts"][1] for each in parts)
    assert (counts.tolist(), counts.dtype.kind) == ([3, 21], "i")
    assert sorted(array for each in parts for array in each["cat"][1]) == [1, 2, 2]
