"""The keys that the format defines. Anything else in a directory belongs to the user."""

import re
from typing import NamedTuple

from reknit.events.segments import EVENTS
from reknit.events.tensorboard import TENSORBOARD
from reknit.storage import PARTIAL

ATTEMPTS = "attempts"
JOBS = "jobs"
MANIFESTS = "manifests"
PACKS = "packs"
SEATS = "seats"
SHARDS = "shards"
PROBE = f"{ATTEMPTS}/probe-"
"""The start of keys that test a directory, and are deleted again."""
LEASE = f"{JOBS}/lease-"
BALLOT = f"{JOBS}/ballot-"
"""The starts of the keys by which hosts that were apart settle which of them go on."""
COPIED = f"{JOBS}/copied-"
"""On a local tier, the start of a note that a claim was copied to the directory, or was about to be."""
NEWEST_SEEN = f"{JOBS}/newest-seen"
"""On a local tier, it has the key of a manifest. No later commit is in the directory, or on its way."""
ARRIVED = f"{JOBS}/arrived"
"""On a local tier, it has the key of a manifest. That commit is in the directory, yet keeps its packs."""
GATHERING = ".gathering"
"""After a manifest's key: that commit is being collected here, and is not whole yet."""
SCORING = ".scoring"
"""Likewise: an evaluator has taken it up."""
DRAINING = ".draining"
"""Likewise, on a local tier: it is being copied to the directory, and must stay until it is there."""
DROPPED = ".dropped"
"""Likewise, on a local tier: `keep` has dropped it, so the directory's copy may go too."""
PRUNED = ".pruned"
"""Likewise, on a private disk: `prune` has deleted it here, so the other disks' copies must go too."""
SCORES = ".scores"
FOLLOWED = ".followed"
"""Likewise: a `break` had ended the run there, and its script went on to another directory."""

LOGS = (EVENTS, TENSORBOARD)
ON_EVERY_DISK = (ATTEMPTS, SHARDS, MANIFESTS, *LOGS)
"""In the order in which to copy them, since a manifest needs its shards."""
FOLDERS = (*ON_EVERY_DISK, JOBS, PACKS, SEATS)

_NUMBER = r"([0-9]{6,19})"
_ATTEMPT = re.compile(rf"{ATTEMPTS}/{_NUMBER}\.json")
_ARCHIVE = re.compile(rf"{ATTEMPTS}/{_NUMBER}-{_NUMBER}\.jsonl")
_INDEX = re.compile(rf"{ATTEMPTS}/{_NUMBER}\.index")
_TICKET = re.compile(rf"{JOBS}/{_NUMBER}")
_MANIFEST = re.compile(rf"{MANIFESTS}/{_NUMBER}-{_NUMBER}-step-([0-9]{{1,19}})\.json")
_PACK = re.compile(rf"{PACKS}/{_NUMBER}-{_NUMBER}-[a-z0-9]{{1,32}}-[0-9]{{6,19}}\.pack")
_SHARD = re.compile(rf"{SHARDS}/{_NUMBER}-{_NUMBER}-{_NUMBER}\.jsonl")
_HOST = re.compile(r"-s([0-9]+)r")
_HOME = re.compile(r"h([0-9]+)-[0-9]+\.pack$")
_LEFTOVER = re.compile(rf"(.*){re.escape(PARTIAL)}[0-9a-f]{{8}}")

Order = tuple[int, int]


class Commit(NamedTuple):
    """Sorts in commit order."""

    attempt: int
    sequence: int
    step: int

    @classmethod
    def parse(cls, key: str) -> "Commit | None":
        match = _MANIFEST.fullmatch(key)
        commit = cls(*map(int, match.groups())) if match else None
        return commit if commit and commit.key == key else None

    @property
    def key(self) -> str:
        return f"{MANIFESTS}/{self.attempt:06}-{self.sequence:06}-step-{self.step}.json"

    @property
    def order(self) -> Order:
        return self.attempt, self.sequence

    def pack_key(self, writer: str, index: int) -> str:
        return f"{PACKS}/{self.attempt:06}-{self.sequence:06}-{writer}-{index:06}.pack"

    def shard_key(self, host: int) -> str:
        return f"{SHARDS}/{self.attempt:06}-{self.sequence:06}-{host:06}.jsonl"


def attempt_key(number: int) -> str:
    return f"{ATTEMPTS}/{number:06}.json"


def attempt_number(key: str) -> int | None:
    match = _ATTEMPT.fullmatch(key)
    return int(match[1]) if match else None


def archive_key(attempts: range) -> str:
    return f"{ATTEMPTS}/{attempts[0]:06}-{attempts[-1]:06}.jsonl"


def index_key(attempt: int) -> str:
    return f"{ATTEMPTS}/{attempt:06}.index"


def index_number(key: str) -> int | None:
    match = _INDEX.fullmatch(key)
    return int(match[1]) if match else None


def ticket_key(number: int) -> str:
    return f"{JOBS}/{number:06}"


def ticket_number(key: str) -> int | None:
    match = _TICKET.fullmatch(key)
    return int(match[1]) if match else None


def seat_key(attempt: int, disk: int) -> str:
    return f"{SEATS}/{attempt:06}-{disk}"


def parse_seat(key: str) -> tuple[int, int] | None:
    """Return the attempt and the disk that a seat's key names."""
    match = re.fullmatch(rf"{SEATS}/{_NUMBER}-([0-9]{{1,9}})", key)
    return (int(match[1]), int(match[2])) if match else None


def writer(rank: int, disk: int | None, host: int = 0) -> str:
    name = f"r{rank}" if disk is None else f"r{rank}h{disk}"
    return f"s{host}{name}" if host else name


def host_of(key: str) -> int:
    """Return the number of the only host whose shards may refer to a pack, or that wrote a shard."""
    if shard := _SHARD.fullmatch(key):
        return int(shard[3])
    match = _HOST.search(key)
    return int(match[1]) if match else 0


def home_of(key: str) -> int:
    """Return the disk of the rank that wrote a pack."""
    match = _HOME.search(key)
    return int(match[1]) if match else 0


def is_lasting(key: str) -> bool:
    """Return whether a key is the format's own, and not a pack, a seat or a leftover."""
    is_log = re.fullmatch(rf"({EVENTS}/[\w-]+\.jsonl|{TENSORBOARD}/events\.out\.[\w.]+)", key, re.ASCII)
    is_claim = attempt_number(key) or _ARCHIVE.fullmatch(key)
    return bool(is_log or is_claim or Commit.parse(key) or is_shard(key) or noted_on(key))


def noted_on(key: str) -> Commit | None:
    """Return the commit that a note such as a score is about. The note goes wherever the commit does."""
    manifest, dot, suffix = key.rpartition(".")
    return Commit.parse(manifest) if dot + suffix in (SCORING, SCORES, FOLLOWED) else None


def is_pack(key: str) -> bool:
    return bool(_PACK.fullmatch(key))


def is_shard(key: str) -> bool:
    return bool(_SHARD.fullmatch(key))


def written_by(key: str) -> Order | None:
    """Return the save that wrote a pack or a shard, or that left a half-written object behind."""
    leftover = _LEFTOVER.fullmatch(key)
    name = leftover[1] if leftover else key
    match = _PACK.fullmatch(name) or _SHARD.fullmatch(name) or (leftover and _MANIFEST.fullmatch(name))
    return (int(match[1]), int(match[2])) if match else None
