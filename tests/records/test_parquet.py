import datetime
import decimal
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reknit import ConfigError, DataError, Records, StateError
from reknit.records import columnar
from reknit.records.ordering import order
from reknit.records.resumable import cursor_of

from support.records import flat, flipped, parquet, read, tar

ROWS = [{"n": n, "text": f"row {n}"} for n in range(30)]


def of_rows(rows, **options):
    return parquet(pa.Table.from_pylist(rows), **options)


def test_every_kind_of_column_comes_as_pyarrow_gives_it(write):
    table = pa.table(
        {
            "a.b": [1, None],
            "a": [{"b": b"\0", "c": [1.5]}, None],
            "lists": [[[1], []], None],
            "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "category": pa.array(["x", "y"]).dictionary_encode(),
            "large": pa.array(["x", None], pa.large_string()),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2), np.float32)),
            "day": [datetime.date(2020, 1, 2), None],
            "price": [decimal.Decimal("1.50"), None],
            "nothing": [None, None],
        }
    )
    path = write("a.snappy.parquet", parquet(table))
    assert read(path) == table.to_pylist()
    assert read(path, columns=["a.b"]) == [{"a.b": 1}, {"a.b": None}]
    assert read(path, columns=["day", "a"]) == table.select(["day", "a"]).to_pylist()


def test_columns_in_folder_names_come_back(tmp_path):
    rows = [{"n": 0, "label": -1, "kind": "a/b"}, {"n": 1, "label": 7, "kind": "5"}]
    rows += [{"n": 2, "label": 7, "kind": None}, {"n": 3, "label": 7, "kind": None}]
    root = tmp_path / "run=1"
    pq.write_to_dataset(pa.Table.from_pylist(rows), root, partition_cols=["label", "kind"])
    for source in root, root / "*/*/*.parquet", sorted(root.rglob("*.parquet")):
        assert read(source) == rows
    assert read(root, columns=["label"]) == [{"label": row["label"]} for row in rows]
    assert read(root, columns=["n"]) == [{"n": n} for n in range(4)]
    records = Records(root, global_batch_size=1)
    fields = columnar.fields_of(cursor_of(records))
    assert records.columns == ["n", "label", "kind"]
    assert [field.dtype for field in fields.values()] == [np.int64, np.int64, object]
    (root / "label=7").rename(root / "label=8")
    with pytest.raises(StateError, match="The data has changed"):
        Records(root, global_batch_size=1).load_state_dict(records.state_dict())


def test_columns_that_are_absent_or_differ_are_named(write):
    first, second = write("a.parquet", of_rows(ROWS)), write("b.parquet", parquet({"n": [30], "x": [0]}))
    with pytest.raises(ConfigError, match=r"a\.parquet has no column 'txet'\. Did you mean `text`"):
        read(first, columns=["txet"])
    with pytest.raises(DataError, match=r"b\.parquet has the columns \['n', 'x'\]"):
        read([first, second])
    records = Records([first, second], global_batch_size=9, epochs=1, columns=["n"])
    assert (records.columns, flat(records)) == (["n"], [{"n": n} for n in range(31)])


def test_only_the_chosen_columns_and_the_next_pages_of_a_row_group_are_read(write, reads, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_BYTES", 2_000_000)
    columns = {"n": range(2000), "image": [os.urandom(10_000) for _ in range(2000)]}
    path = write("a.parquet", parquet(columns, use_dictionary=False, write_batch_size=16))
    assert len(read(path, columns=["n"])) == 2000
    assert sum(reads) < 100_000
    records = Records(path, global_batch_size=8)
    reads.clear()
    assert [row["image"] for row in next(records)] == columns["image"][:8]
    assert sum(reads) < 5_000_000


def test_damage_costs_its_row_group_or_a_file_without_its_footer(write):
    data = of_rows(
        ROWS, row_group_size=10, compression="none", write_page_checksum=True, write_statistics=False
    )
    path, cut = write("a.parquet", flipped(data, data.index(b"row 15"))), write("b.parquet", data[:-20])
    with pytest.raises(DataError, match=r"a\.parquet at row group 1: .*CRC"):
        read(path)
    with pytest.raises(DataError, match=r"b\.parquet at its footer: the file is cut short"):
        read(cut)
    records = Records([path, cut], global_batch_size=7, epochs=1, on_damage="skip")
    assert (flat(records), records.skipped) == (ROWS[:10] + ROWS[20:], 2)


def test_a_file_that_changes_under_the_reader_is_named_and_costs_no_row(write):
    path = write("a.parquet", data := of_rows(ROWS, compression="none"))
    records = Records(path, global_batch_size=30)
    path.write_bytes(flipped(data, data.index(b"row 15")))
    with pytest.raises(DataError, match=r"a\.parquet has changed since it was indexed, at row group 0"):
        next(records)
    path.write_bytes(data)
    assert next(records) == ROWS


@pytest.mark.slow
def test_a_script_may_end_while_the_next_window_is_being_decoded(write):
    path = write("a.parquet", parquet({"n": np.arange(600_000)}, row_group_size=500))
    script = "import sys, reknit; records = reknit.Records(sys.argv[1], global_batch_size=1); next(records)"
    ended = subprocess.run([sys.executable, "-c", script, path], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_batch_becomes_one_array_for_each_column(write):
    def arrays(path):
        records = Records(path, global_batch_size=2)
        found = columnar.arrays_of(next(records), columnar.fields_of(cursor_of(records)))
        return {
            name: (values.tolist(), [each.tolist() for each in lengths])
            for name, (values, lengths) in found.items()
        }

    columns = {"x": [0.5, 1], "ids": [[1, 2], None], "image": [{"bytes": b"\0", "path": "é"}, None]}
    assert arrays(write("a.parquet", parquet(columns))) == {
        "x": ([0.5, 1], []),
        "ids": ([1, 2], [[2, 0]]),
        "image.bytes": ([b"\0", b""], []),
        "image.path": (["é".encode(), b""], []),
    }
    shard = write("a.tar", tar([("a.cls", b"1"), ("b.cls", b"2")]))
    assert arrays(shard) == {"__key__": ([b"a", b"b"], []), "cls": ([b"1", b"2"], [])}
    with pytest.raises(DataError, match="column 'n' has a null"):
        arrays(write("b.parquet", parquet({"n": [1, None]})))
    with pytest.raises(ConfigError, match="No tensor can hold the column 'day'"):
        arrays(write("c.parquet", parquet({"day": [datetime.date(2020, 1, 2)]})))
