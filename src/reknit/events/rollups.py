"""Stores the status of a log's first segments as a rollup, so that a reader needs only the rest.

A rollup's key has a hash of the listing that it covers. If that part of the log changes, as when an older
job adds to it or a disk gets what it missed, the rollup no longer counts.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import get_args

import msgspec
import xxhash

from reknit.events import types
from reknit.events.segments import EVENTS, LogListing, LogSegment, count_within, read_log
from reknit.events.status import Status, StatusBuilder
from reknit.storage import Missing, Store
from reknit.units import KIB, MIB

VERSION = 1

_KEY = re.compile(rf"{EVENTS}/rollup-([0-9]+)-[0-9a-f]{{32}}\.jsonl")
_WORTH_BYTES = 256 * KIB
_WORTH_SEGMENTS = 32
_MOST_BYTES = 4 * MIB
_MOST_SEGMENTS = 512


class _Rollup(msgspec.Struct, tag="Rollup"):
    xxh3_128: str
    state: msgspec.Raw


def read_status(store: Store, now: float) -> Status:
    return read_rolled_up(store).finish(now)


def read_rolled_up(store: Store) -> StatusBuilder:
    """Return what adding every event of the log to a builder would give."""

    def read(log: LogListing) -> StatusBuilder:
        start, builder = _newest(log)
        builder.add_all(log.events(start))
        return builder

    return read_log(store, read)


def roll_up(store: Store) -> bool:
    """Store a rollup that goes a bounded way further, if that is worth it. Return whether more is left."""
    log = LogListing(store)
    start, builder = _newest(log)
    pending = log.segments[start : log.settled]
    if len(pending) < _WORTH_SEGMENTS and sum(each.size for each in pending) < _WORTH_BYTES:
        return False
    end = start + count_within(pending[:_MOST_SEGMENTS], _MOST_BYTES)
    builder.add_all(log.events_in(log.segments[start:end]))
    state = msgspec.json.encode(builder)
    rollup = _Rollup(xxhash.xxh3_128_hexdigest(state), msgspec.Raw(state))
    store.put(key := _key_of(log.segments[:end]), msgspec.json.encode(rollup) + b"\n")
    # The one before stays, since an older job may yet add to what the new one covers.
    for older in set(filter(_KEY.fullmatch, log.sizes)) - {key, _key_of(log.segments[:start])}:
        store.delete(older)
    return end < log.settled


def _newest(log: LogListing) -> tuple[int, StatusBuilder]:
    """Return how many segments the furthest valid rollup covers, and its state."""
    matches = filter(None, map(_KEY.fullmatch, log.sizes))
    for count, key in sorted(((int(match[1]), match[0]) for match in matches), reverse=True):
        if count <= log.settled and key == _key_of(log.segments[:count]):
            with suppress(Missing, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                rollup = msgspec.json.decode(log.store.read(key, 0, log.sizes[key]), type=_Rollup)
                if xxhash.xxh3_128_hexdigest(bytes(rollup.state)) == rollup.xxh3_128:
                    return count, msgspec.json.decode(rollup.state, type=StatusBuilder)
    return 0, StatusBuilder()


def _key_of(segments: Sequence[LogSegment]) -> str:
    # A release that knows other events or fields would have made another rollup of the same segments.
    known = [each.__struct_fields__ for each in (Status, *get_args(types.AnyEvent))]
    covered = msgspec.json.encode([VERSION, known, segments])
    return f"{EVENTS}/rollup-{len(segments):06}-{xxhash.xxh3_128_hexdigest(covered)}.jsonl"
