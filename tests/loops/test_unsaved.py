"""A table or a function that the loop has assigned comes back."""

import pandas as pd
import torch

from reknit.worker.loops.tables import describe_table, remake_table

from support.interrupting import interrupted, undisturbed


def halve(value):
    return value / 2


def tables_and_functions(enter, fault):
    history, scale, activation = pd.DataFrame(columns=["epoch", "total"]), float, torch.nn.functional.relu
    with enter({}) as run:
        for epoch in run.epochs(3):
            total = len(history)
            for each in run.batches([-1.0, 2.0]):
                fault()
                total += scale(activation(torch.tensor(each)).item())
            history.loc[len(history)] = [epoch, total]
            scale, activation = halve, torch.nn.functional.leaky_relu
    return history.to_dict()


def test_a_script_ends_as_without_reknit(directory):
    assert interrupted(tables_and_functions, directory, "preempt")[0] == undisturbed(tables_and_functions)


def test_a_table_keeps_its_labels_and_types():
    columns = {
        "n": [1, 2],
        "name": ["a", None],
        "at": pd.to_datetime(["2020-01-01", "2020-01-02"]),
        7: [[1], 2],
    }
    table = pd.DataFrame(columns, index=pd.Index(["x", "y"], name="row"))
    pd.testing.assert_frame_equal(remake_table(describe_table(table)), table)
    pd.testing.assert_series_equal(remake_table(describe_table(table["n"])), table["n"])
