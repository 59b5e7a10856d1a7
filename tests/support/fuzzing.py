"""Runs a check on seeded inputs under a cap on memory and time, and makes those inputs.

With FUZZ_SECONDS, each check goes on for that long. FUZZ_SEED is the first seed, and so repeats a finding.
"""

import itertools
import json
import os
import resource
import signal
import time
from contextlib import contextmanager
from random import Random

import msgspec
import psutil
from msgspec import inspect

MEMORY = 1 << 30
"""Beyond what the process has already."""
SECONDS = 5
"""Of processor time for one input, so that a busy machine does not count."""

_INTEGERS = [0, 1, -1, 2, 3, 255, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
_FLOATS = [0.0, 0.5, -1.0, 5e-324, 1e18, 1e308, -1e308]
_TEXTS = ["", "nan", "1", "../x", "\0", "é\n", "\x1b[2J", "a" * 300]
_BYTES = [b"\xff" * 8, bytes(8), b"\xff\xff\xff\x7f", b"\n", b'"', b"\xc3", b"[" * 3000, b"\x91" * 3000]


class TooSlow(BaseException):
    """The code under test catches no such exception."""


def fuzz(check, count):
    """Call `check(random)` with so many seeds."""
    first, seconds = int(os.environ.get("FUZZ_SEED", 0)), float(os.environ.get("FUZZ_SECONDS", 0))
    deadline = time.monotonic() + seconds
    for done, seed in enumerate(itertools.count(first)):
        if time.monotonic() > deadline if seconds else done == count:
            print(f"{done:,} inputs, from seed {first}")
            return
        try:
            with _capped():
                check(Random(seed))
        except (Exception, TooSlow) as error:
            raise AssertionError(f"Repeat this input with FUZZ_SEED={seed}.") from error


@contextmanager
def _capped():
    def give_up(*_):
        raise TooSlow

    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, give_up)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def damaged(data, random, times=None):
    """Return the bytes with some of them flipped, cut out, repeated or replaced."""
    for _ in range(random.randint(1, 3) if times is None else times):
        at, other = random.randint(0, len(data)), random.randint(0, len(data))
        if data[at:] and random.random() < 0.4:
            data = data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]
        else:
            new = random.choice([b"", random.randbytes(other % 17), data[other:][:50], random.choice(_BYTES)])
            data = data[:at] + new + data[at + random.choice([0, 1, 4, 13, len(new), len(data)]) :]
    return data


def edited(document, random):
    """Return a JSON document that is still well formed, with one value changed, dropped or repeated."""
    root = [json.loads(document)]
    places = list(_places(root))
    parent, key = random.choice(places)
    old, (other, other_key) = parent[key], random.choice(places)
    alike = {int: _INTEGERS, float: _FLOATS, str: _TEXTS}.get(type(old), [[], {}, None, True, False])
    match random.choice(["alike"] * 4 + ["near", "other", "drop", "repeat"]):
        case "near" if type(old) is int:
            parent[key] += random.choice([-1, 1])
        case "other":
            parent[key] = json.loads(json.dumps(other[other_key]))
        case "drop" if parent is not root:
            del parent[key]
        case "repeat" if isinstance(parent, list):
            parent.append(old)
        case "repeat":
            parent[random.choice(_TEXTS)] = parent.pop(key)
        case _:
            parent[key] = random.choice(alike)
    return json.dumps(root[0]).encode()


def _places(parent):
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        yield parent, key
        if isinstance(value, dict | list):
            yield from _places(value)


def example(info, random):
    """Return the plain form of some value of a type, as `msgspec.inspect` describes it."""

    def some(kind):
        return [example(kind, random) for _ in range(random.randint(0, 2))]

    match info:
        case inspect.UnionType():
            return example(random.choice(info.types), random)
        case inspect.StructType(array_like=False):
            tag = {info.tag_field: info.tag} if info.tag_field else {}
            return tag | {each.encode_name: example(each.type, random) for each in info.fields}
        case inspect.StructType() | inspect.NamedTupleType():
            tag = [info.tag] if getattr(info, "tag", None) else []
            return tag + [example(each.type, random) for each in info.fields]
        case inspect.CollectionType():
            return some(info.item_type)
        case inspect.TupleType():
            return [example(each, random) for each in info.item_types]
        case inspect.DictType():
            return {key: example(info.value_type, random) for key in some(info.key_type)}
        case inspect.LiteralType():
            return random.choice(info.values)
        case inspect.EnumType():
            return msgspec.to_builtins(random.choice(list(info.cls)))
    scalars = {
        inspect.IntType: _INTEGERS if random.random() < 0.2 else range(3),
        inspect.FloatType: _FLOATS,
        inspect.StrType: _TEXTS,
        inspect.BytesType: _BYTES,
        inspect.BoolType: [False, True],
    }
    return random.choice(scalars.get(type(info), [None]))
