"""Writes and reads metrics as TensorBoard files. Each is written whole, since a bucket cannot append.

The few protobuf fields are encoded here, because tensorboardX imports PyTorch wherever it is installed.
"""

import re
import secrets
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import google_crc32c
import numpy as np

from reknit.crc import masked
from reknit.events.types import Measured, Resumed, Scored
from reknit.storage import Missing, Store
from reknit.threads import map_all

TENSORBOARD = "tensorboard"

# Field numbers in TensorFlow's event.proto and summary.proto.
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_SESSION_START = b"\x08\x01"
_NAME = r"[0-9]+\.[0-9]{6}\.[0-9a-f]{8}"
_FILES, _PARTS = f"{TENSORBOARD}/events.out.tfevents.", f"{TENSORBOARD}/events.out.part."
_OURS = re.compile(re.escape(_FILES) + _NAME)
_PART = re.compile(rf"{re.escape(_PARTS)}({_NAME})\.[0-9]{{6}}")
SCORE_PREFIX = "evaluator/"
_BYTES_TO_DECODE = 20_000_000
_RARE = 10
"""A call of `log` that a file holds fewer times than this is not thinned."""
_STRETCH = 64
"""Thinning keeps the extremes between so many of the events that it keeps, which is less than a pixel."""


def encode_metrics(events: list[Measured | Resumed | Scored]) -> tuple[str, bytes]:
    """Return the key and the content of one file."""
    records = (_with_crc(struct.pack("<Q", len(each))) + _with_crc(each) for each in _records(events))
    # TensorBoard reads files in the order of their names.
    return f"{_FILES}{events[0].time:.6f}.{secrets.token_hex(4)}", b"".join(records)


def is_metrics_file(key: str) -> bool:
    return bool(_OURS.fullmatch(key))


def part_key(file: str, number: int) -> str:
    """Return the key of a part of an unfinished file. TensorBoard does not read such a name."""
    return f"{_PARTS}{file.removeprefix(_FILES)}.{number:06}"


def parts_by_file(keys: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for match in filter(None, map(_PART.fullmatch, sorted(keys))):
        found[_FILES + match[1]].append(match[0])
    return found


def read_whole(store: Store, keys: list[str], sizes: dict[str, int]) -> bytes:
    return b"".join(map_all(lambda key: store.read(key, 0, sizes[key]), keys, threads=16))


def read_scalars(store: Store) -> Iterator[tuple[str, int, float]]:
    """Yield each name, step and value in the order of their logging, thinned out in a long run."""
    sizes = store.list(TENSORBOARD)
    files = parts_by_file(sizes) | {key: [key] for key in filter(is_metrics_file, sizes)}
    stride = 1 + sum(sizes[key] for keys in files.values() for key in keys) // _BYTES_TO_DECODE
    for _, keys in sorted(files.items()):
        with suppress(Missing):  # A running job has just finished that file.
            for event in _thinned(list(_intact_events(read_whole(store, keys, sizes))), stride):
                yield from _scalars(event)


def _intact_events(data: bytes) -> Iterator[bytes]:
    at = 0
    with suppress(struct.error):  # The rest of it is damaged.
        while at < len(data):
            start = at + 12
            at = start + struct.unpack_from("<Q", data, at)[0] + 4
            if (event := data[start : at - 4]) and _with_crc(event) == data[start:at]:
                yield event


def _thinned(events: list[bytes], stride: int) -> list[bytes]:
    """Drop events for each call of `log` on its own, so that rare calls, spikes and each last call stay."""
    if stride == 1:
        return events
    calls: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        if first := next(_scalars(event), None):
            calls[first[0], len(event)].append(index)
    kept = set[int]()
    for each in calls.values():
        kept.update(each[:: -(every := min(stride, 1 + len(each) // _RARE))])
        if every > 1:
            kept.update(each[at] for at in _extremes([events[index] for index in each], every * _STRETCH))
    return [events[index] for index in sorted(kept)]


def _extremes(events: list[bytes], stretch: int) -> Iterator[int]:
    """Yield where each metric is lowest and highest in each stretch of events that have one layout."""
    rows = np.frombuffer(b"".join(events), np.uint8).reshape(len(events), -1)
    values = rows[:, [at + byte for _, _, at in _places(events[0]) for byte in range(4)]].copy().view("<f4")
    for start in range(0, len(values), stretch):
        part = values[start : start + stretch]
        yield from (start + np.concatenate([part.argmin(0), part.argmax(0)])).tolist()


def _scalars(event: bytes) -> Iterator[tuple[str, int, float]]:
    """Yield each name, step and value."""
    return ((name, step, struct.unpack_from("<f", event, at)[0]) for name, step, at in _places(event))


def _places(event: bytes) -> Iterator[tuple[str, int, int]]:
    """Yield each name, step and offset of a value. It parses only what `_event` and `_scalar` write."""
    step, at = _read_varint(event, 10)
    if event[at] >> 3 == _SUMMARY:
        at = _read_varint(event, at + 1)[1]
        while at < len(event):
            length, at = _read_varint(event, _read_varint(event, at + 1)[1] + 1)
            yield event[at : at + length].decode(), step, at + length + 1
            at += length + 5


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 128:
        return data[at], at + 1
    rest, end = _read_varint(data, at + 1)
    return data[at] & 127 | rest << 7, end


def _records(events: list[Measured | Resumed | Scored]) -> Iterator[bytes]:
    yield _event(events[0].time, 0, _FILE_VERSION, b"brain.Event:2")
    for event in events:
        if isinstance(event, Resumed):  # This makes TensorBoard drop the steps that will be taken again.
            yield _event(event.time, event.step or 0, _SESSION_LOG, _SESSION_START)
        elif isinstance(event, Scored):
            scores = (_scalar(SCORE_PREFIX + name, number) for name, number in event.metrics.items())
            yield _event(event.time, event.step, _SUMMARY, b"".join(scores))
        else:
            suffix = f"/rank-{event.rank}" if event.rank else ""
            for step, time, metrics in event.points:
                summary = b"".join(_scalar(name + suffix, float(text)) for name, text in metrics.items())
                yield _event(time, step, _SUMMARY, summary)


def _event(time: float, step: int, field: int, content: bytes) -> bytes:
    return b"\x09" + struct.pack("<d", time) + b"\x10" + _varint(step) + _nested(field, content)


def _scalar(tag: str, number: float) -> bytes:
    with np.errstate(over="ignore"):
        return _nested(1, _nested(1, tag.encode()) + b"\x15" + np.array(number, "<f4").tobytes())


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _with_crc(data: bytes) -> bytes:
    return data + struct.pack("<I", masked(google_crc32c.value(data)))
