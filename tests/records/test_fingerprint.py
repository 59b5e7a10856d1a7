"""A whole fingerprint shows a change in any row, and lets rounding pass."""

import numpy as np
import pandas as pd
import pytest

from reknit.records.fingerprint import fingerprint_of, fingerprint_of_arrays, first_difference

FLOATS = np.random.default_rng(0).normal(size=(3000, 4)).astype("float32")
FORMS = {
    "floats": lambda rows: rows,
    "integers": lambda rows: (rows * 1000).astype(int),
    "lists": lambda rows: rows.tolist(),
    "arrays": list,
    "tuples": lambda rows: [(f"/data/{row[0]}.png", 1) for row in rows],
    "dicts": lambda rows: [{"x": row} for row in rows],
    "table": pd.DataFrame,
    "text": lambda rows: pd.Series(rows[:, 0].astype(str)),
}


def whole(rows):
    return fingerprint_of({"rows": rows}, is_whole=True)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_two_rows_that_the_sample_lacks_are_swapped(form):
    swapped = FLOATS.copy()
    swapped[[1, 2]] = swapped[[2, 1]]
    assert first_difference(whole(form(FLOATS)), whole(form(FLOATS.copy()))) is None
    assert first_difference(whole(form(FLOATS)), whole(form(swapped))) == "dataset.rows"
    # An earlier checkpoint has only the sample.
    assert first_difference(fingerprint_of({"rows": form(FLOATS)}), whole(form(swapped))) is None


def test_rounding_the_layout_and_a_moved_folder_make_no_difference():
    def names(folder):
        return np.array([f"{folder}/{each}.png".encode() for each in range(3000)], object)

    rounded = np.asfortranarray(FLOATS.astype("float16").astype("float64"))
    saved = fingerprint_of_arrays([FLOATS, names("/a")])
    assert first_difference(saved, fingerprint_of_arrays([rounded, names("/b")])) is None
    rounded[2999] = np.nan
    assert first_difference(saved, fingerprint_of_arrays([rounded, names("/b")])) == "dataset.array_0"
