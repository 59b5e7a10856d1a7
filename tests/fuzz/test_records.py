"""Random bytes would never pass a CRC, so an input is made of records, a format, and damage to them."""

import zlib

from reknit.errors import ConfigError, DataError
from reknit.records import Records
from reknit.records.formats.options import ReadOptions
from reknit.records.formats.scanner import Scanner
from reknit.records.ordering import order

from support.fuzzing import damaged, fuzz
from support.records import PACKERS, flat, recordio, recordio_parts, tar, text, tfrecord

LIMIT = 40


def in_parts(records):
    return b"".join(recordio_parts([record[:4], record[4:8], record[8:]]) for record in records)


WRITERS = [
    ("tfrecord", tfrecord),
    ("recordio", recordio),
    ("recordio", in_parts),
    ("mxnet", in_parts),
    ("text", text),
    ("rows", text),
    ("jsonl", lambda records: text(b'"%b"' % record.hex().encode()[:30] for record in records)),
    ("csv", lambda records: text([b"n,text", *(b'1,"%b"' % each.replace(b'"', b'""') for each in records)])),
    ("tar", lambda records: tar((f"{number}.bin", record) for number, record in enumerate(records))),
]
PACKINGS = [bytes, bytes, bytes, zlib.compress, *PACKERS.values()]


def scanned(data, name, step, skips_damage):
    """The records, or None if the data is refused. Any other exception is a finding."""
    scanner = Scanner("it", ReadOptions(name, LIMIT).framing(), skips_damage=skips_damage)
    chunks = (data[at : at + step] for at in range(0, len(data), step))
    try:
        return flat(stretch.records for stretch in scanner.scan(chunks))
    except (ConfigError, DataError):
        return None


def indexed(data, name, path):
    path.write_bytes(data)
    options = {"max_record_size": LIMIT, "on_damage": "skip", "index_dir": path / "unusable"}
    try:
        return flat(Records(path, format=name, global_batch_size=3, epochs=1, **options))
    except ConfigError:
        return []


def check(random, path):
    (name, write), pack, step = random.choice(WRITERS), random.choice(PACKINGS), random.randint(1, 64)
    records = [random.randbytes(random.randint(0, LIMIT + 8)) for _ in range(random.randint(0, 6))]
    inner = damaged(write(records), random, random.randint(0, 2))
    data = damaged(pack(inner), random, random.choice([0, 0, 1, 2]))

    strict, lenient = (scanned(data, name, 1 << 20, skips) for skips in (False, True))
    assert all(len(record) <= LIMIT for record in lenient or []), "the limit is kept"
    assert strict in (None, lenient), "skipping changes nothing in sound data"
    if name == "tfrecord":
        assert strict is None or data != pack(inner) or tfrecord(strict) == inner, "no damage goes unseen"
    if name in ("tfrecord", "recordio") and inner == write(records) and pack is bytes and data == inner:
        assert strict == records or max(map(len, records)) > LIMIT, "sound data is read"

    trickled = scanned(data, name, step, skips_damage=True)
    if None not in (trickled, lenient) and pack is bytes:
        assert trickled == lenient, "it does not matter how the bytes arrive"
    # An index also leaves out what came before a compressed stream's damage.
    is_comparable = strict is not None or (lenient is not None and pack is bytes)
    if is_comparable and random.random() < 0.1:  # It is slow.
        assert indexed(data, name, path) == lenient, "the index leads to the same records"


def test_any_bytes_give_records_or_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "BLOCK_RECORDS", 2)
    fuzz(lambda random: check(random, tmp_path / "data"), 500)
