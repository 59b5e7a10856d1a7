"""Numbered claims on a directory, called attempts, by which a newer job fences off an older one.

Old claims move into archives. An archive is stored before its claims are deleted and is never deleted, so
whoever asks for a claim and then for its archive learns of it, whatever a listing says.
"""

import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.manifest import digest
from reknit.checkpoint.repository.process_id import ProcessId
from reknit.errors import SupersededError
from reknit.storage import Missing, Store
from reknit.threads import for_each, map_all
from reknit.units import KIB, MIB

ARCHIVE_SIZE = 100
"""The claims in one archive. It is part of the format, since archives are asked for by name."""
RECENT = 16
"""So many of the last attempts are never pruned."""
_AT_ONCE = 16


class JobId(NamedTuple):
    name: str = ""
    """The same in every generation of a job. Empty if nothing restarts this process."""
    is_restart: bool = False
    ticket: int = 0
    """The job's place in the order of jobs on this directory, or 0 if it is not known."""
    seed: str = ""


class AttemptRecord(msgspec.Struct):
    job: str = ""
    host: str = "an unknown host"
    pid: int = 0
    time: float = 0.0
    nonce: str = ""
    ticket: int = 0
    """Jobs get rising numbers as they start, and keep them through restarts. 0 if it is not known."""
    process: ProcessId | None = None
    has_tier: bool = False
    """Its commits come from a local tier in any order, and count on the packs that they find here."""
    seed: str = ""
    """What the script's generators start from. Each claim keeps that of the one before."""


def take_ticket(store: Store) -> int:
    """Give a job that is starting its place in the order of jobs. This stops nobody yet."""
    number, data = _next_ticket(store, latest(store)), secrets.token_hex(8).encode()
    while not store.create(keys.ticket_key(number), data):
        number += 1
    return number


def claim(store: Store, job: JobId) -> int:
    """Take the next number, unless a job that was started later has one."""
    number, ticket = latest(store), job.ticket
    if not ticket and job.is_restart:
        ticket = next((each.ticket for _, each in _newest_first(store, number) if each.job == job.name), 0)
    ticket = ticket or _next_ticket(store, number)
    process, nonce = ProcessId.of(os.getpid()), secrets.token_hex(8)
    mine = AttemptRecord(job.name, socket.gethostname(), os.getpid(), time.time(), nonce, ticket, process)
    # A copy of a directory may have lost its claims. Its commits still must sort first.
    commits = filter(None, map(keys.Commit.parse, store.list(keys.MANIFESTS)))
    number = max([number, *(commit.attempt for commit in commits)])
    while True:
        newest, other = newest_claim(store, number)
        if other.ticket > ticket and not (job.name and other.job == job.name):
            raise _superseded(store, newest)
        number += 1
        mine.seed = other.seed or job.seed
        if _take(store, number, mine):
            return number
        number = latest(store, number)


def claim_after(store: Store, last: int, purpose: str) -> int:
    """Take the number after `last` without ending any job, or raise if a job has taken it.

    The claim keeps the last one's ticket, so a job that is starting outranks it. Its nonce follows from
    the last one's and from `purpose`, so private disks that are each given it still count as one run.
    """
    before = newest_claim(store, last)[1]
    nonce = digest(f"{before.nonce} {purpose}".encode())[:16]
    pid = os.getpid()
    mine = AttemptRecord("", socket.gethostname(), pid, time.time(), nonce, before.ticket, ProcessId.of(pid))
    mine.seed = before.seed
    if not _take(store, last + 1, mine):
        raise _superseded(store, last + 1)
    return last + 1


def latest(store: Store, at_least: int = 0) -> int:
    number = max([at_least, *filter(None, map(keys.attempt_number, store.list(keys.ATTEMPTS)))])
    while True:  # By name, since NFS may serve a listing from its cache.
        if store.exists(keys.attempt_key(number + 1)):
            number += 1
        elif store.exists(archive_key(number + 1)):
            number = _block_of(number + 1)[-1]
        else:
            return number


def newest_claim(store: Store, up_to: int) -> tuple[int, AttemptRecord]:
    """Return the last claim that can be read, and its number. An empty claim if there is none."""
    return next((each for each in _newest_first(store, up_to) if each[1].nonce), (0, AttemptRecord()))


def stored_seed(store: Store) -> str:
    """Return the seed of the run in this directory, or an empty text if no claim has one."""
    return newest_claim(store, latest(store))[1].seed


def check_current(store: Store, attempt: int) -> None:
    if (newest := latest(store, attempt)) > attempt:
        raise _superseded(store, newest)


def exists(store: Store, number: int) -> bool:
    return store.exists(keys.attempt_key(number)) or store.exists(archive_key(number))


def archive_key(number: int) -> str:
    return keys.archive_key(_block_of(number))


def archive_oldest(store: Store, attempt: int) -> bool:
    """Archive a block of claims, and delete them, their indexes and the tickets before theirs.

    `attempt` must have an index. Return whether there was a block, and so may be more.
    """
    if attempt < ARCHIVE_SIZE + RECENT:
        return False
    listed = {key: keys.attempt_number(key) or keys.index_number(key) for key in store.list(keys.ATTEMPTS)}
    block = _block_of(min(filter(None, listed.values()), default=attempt))
    if block[-1] + RECENT > attempt:
        return False
    claims = _read_all(store, block)  # Whoever reads them gets the same, so even a late write is right.
    if not store.exists(key := keys.archive_key(block)):
        store.put(key, msgspec.json.Encoder().encode_lines(claims))
    # A new ticket is above the newest claim's, so none of these is given out again to a later job.
    last_ticket = max(each.ticket for each in claims)
    tickets = [key for key in store.list(keys.JOBS) if 0 < (keys.ticket_number(key) or 0) < last_ticket]
    archived = [key for key, number in listed.items() if number and number in block]
    for_each(store.delete, [*tickets, *archived], threads=_AT_ONCE)
    return True


def nonces(stores: Sequence[Store], number: int) -> list[str]:
    """Return what tells each store's claim of that number from any other. Empty where there is none."""
    claims = map_all(lambda store: _read(store, number), stores, threads=_AT_ONCE)
    # A flipped bit changes the nonce or the time, and another claim has neither in common.
    by_time = {each.time: each.nonce for each in claims}
    return [by_time[each.time] for each in claims]


def is_intact(data: bytes | memoryview) -> bool:
    return bool(_decode(data).nonce)


def _take(store: Store, number: int, record: AttemptRecord) -> bool:
    """Create a claim. A process that was paused may create one again that was deleted, which is no claim."""
    is_new = store.create(keys.attempt_key(number), msgspec.json.encode(record))
    return is_new and not store.exists(archive_key(number))


def _block_of(number: int) -> range:
    first = number - (number - 1) % ARCHIVE_SIZE
    return range(first, first + ARCHIVE_SIZE)


def _next_ticket(store: Store, attempt: int) -> int:
    taken = filter(None, map(keys.ticket_number, store.list(keys.JOBS)))
    return max([newest_claim(store, attempt)[1].ticket, *taken]) + 1


def _newest_first(store: Store, up_to: int) -> Iterator[tuple[int, AttemptRecord]]:
    """Yield the claims. Nearly always only the first is wanted, so that one is read alone."""
    if up_to:
        yield up_to, _read(store, up_to)
    while up_to > 1:
        numbers = range(up_to - 1, _block_of(up_to - 1).start - 1, -1)
        yield from zip(numbers, _archived(store, numbers) or _read_all(store, numbers), strict=True)
        up_to = numbers[-1]


def _read(store: Store, number: int) -> AttemptRecord:
    return _read_all(store, range(number, number + 1))[0]


def _read_all(store: Store, numbers: range) -> list[AttemptRecord]:
    """Return claims of one block. Its archive is read last and wins, since they may go or be made again."""
    claims = map_all(lambda number: _read_unarchived(store, number), numbers, threads=_AT_ONCE)
    return _archived(store, numbers) or claims


def _archived(store: Store, numbers: range) -> list[AttemptRecord] | None:
    block = _block_of(numbers.start)
    try:
        lines = dict(
            zip(block, bytes(store.read(keys.archive_key(block), 0, MIB)).split(b"\n"), strict=False)
        )
    except Missing:
        return None
    return [_decode(lines.get(number, b"")) for number in numbers]


def _read_unarchived(store: Store, number: int) -> AttemptRecord:
    try:
        return _decode(store.read(keys.attempt_key(number), 0, 4 * KIB))
    except Missing:
        return AttemptRecord()


def _decode(data: bytes | memoryview) -> AttemptRecord:
    try:
        return msgspec.json.decode(data, type=AttemptRecord)
    except (msgspec.DecodeError, UnicodeDecodeError):  # A crash may cut a claim short.
        return AttemptRecord()


def superseded_message(location: str, attempt: int, other: AttemptRecord) -> str:
    return (
        f"A newer job has taken over {location}: attempt {attempt}, process {other.pid} on {other.host}. "
        "This one stops. Give each job a directory of its own."
    )


def _superseded(store: Store, newest: int) -> SupersededError:
    return SupersededError(superseded_message(store.location, newest, _read(store, newest)))
