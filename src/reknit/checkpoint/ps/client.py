"""The chief's side of a checkpoint whose tensors lie on parameter servers, and never leave them for it."""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from reknit.checkpoint.deadlines import peer_timeout
from reknit.checkpoint.format.manifest import Damage, Item, Manifest
from reknit.checkpoint.memory.candidates import Offer, Route
from reknit.checkpoint.memory.layout import Label, SnapshotId
from reknit.checkpoint.ps.messages import (
    FILLED,
    LISTED,
    OPENED,
    TAKEN,
    TIDIED,
    CheckForNan,
    CheckReused,
    Claim,
    CloseSnapshots,
    Copy,
    Export,
    FailFast,
    Fill,
    HeldParts,
    JoinDisks,
    ListSnapshots,
    Open,
    Release,
    Request,
    SaveCopy,
    SaveSnapshot,
    Stored,
    TakeSnapshot,
    Tidy,
    request_key,
)
from reknit.checkpoint.replication.joint_reading import read_jointly
from reknit.checkpoint.save.items import WriteItem
from reknit.cluster.group import ControlGroup
from reknit.cluster.kvstore import KVStore
from reknit.state.tensor import ServedTensor, Tensor
from reknit.storage import RetryingStore

_numbers = itertools.count()


class ParameterServerClient:
    """Makes each server a further writer of the chief's saves and snapshots, from a file on its own host."""

    def __init__(
        self,
        kvstore: KVStore,
        count: int,
        directory: str,
        timeout: float,
        is_job_directory: Callable[[str], bool],
    ) -> None:
        """Have the servers open the directory. The path of the job's own may differ between hosts."""
        self._channel = channel = secrets.token_hex(8)
        self.writers = ControlGroup(kvstore, 0, 1 + count, channel)
        self._turns = self.writers.subchannel("turns")
        self._snapshot_turns = self.writers.subchannel("snapshot turns")  # A preemption's thread has some.
        self._is_job_directory = is_job_directory
        self.count = count
        self._timeout = timeout
        self._send([Open(channel, self._as_known(directory), timeout)] * count)
        self._scratches = self._turns.gather(OPENED, "open the directory", "", timeout)

    def claim(self) -> None:
        self._send([Claim(self._channel)] * self.count)

    def hand_over(self, step: int, sources: dict[str, WriteItem]) -> dict[str, WriteItem]:
        """Have the servers copy what they hold, for `save_copy`. Returns the rest."""
        exports, rest = self._export(sources)
        self._send([Copy(self._channel, step, each) for each in exports])
        return rest

    def save_copy(self) -> None:
        self._send([SaveCopy(self._channel)] * self.count)

    @contextmanager
    def reading_jointly(self, own: RetryingStore, ip: str, secret: str) -> Iterator[RetryingStore | None]:
        """Do what `read_jointly` does, with the servers in place of the ranks."""
        self._send([JoinDisks(self._channel, own.location)] * self.count)
        try:
            with read_jointly(own, self._turns, ip, secret) as joined:
                yield joined
        finally:
            self._send([JoinDisks(self._channel, None)] * self.count)

    def fill(
        self, directory: str, manifest: Manifest, targets: list[tuple[Item, Tensor]]
    ) -> list[tuple[Item, Tensor]]:
        """Restore what the servers hold. Returns the rest. Raises `Damage`."""
        stored = Stored(self._as_known(directory), msgspec.structs.replace(manifest, items={}))
        return self._fill(Fill(self._channel, f"read step {manifest.step}", [], checkpoint=stored), targets)

    def fill_from_snapshot(
        self, route: Route, targets: list[tuple[Item, Tensor]]
    ) -> list[tuple[Item, Tensor]]:
        return self._fill(Fill(self._channel, "read a snapshot", [], snapshot=route), targets)

    def take_snapshot(
        self, slot: int, name: SnapshotId, label: Label, sources: dict[str, WriteItem]
    ) -> tuple[dict[str, WriteItem], float]:
        """Return the rest of the sources, and the seconds that the servers spend in the background."""
        exports, rest = self._export(sources)
        self._send([TakeSnapshot(self._channel, slot, name, label, each) for each in exports])
        return rest, max(self._snapshot_turns.gather(TAKEN, "take a snapshot", 0.0, self._timeout))

    def list_snapshots(self) -> list[Offer]:
        self._send([ListSnapshots(self._channel)] * self.count)
        found = self._snapshot_turns.gather(LISTED, "find a snapshot", [], self._timeout)
        return list(itertools.chain(*found))

    def check_for_nan(self, route: Route) -> None:
        """Raise `Damage` if a server's part of the snapshot has any."""
        self._send([CheckForNan(self._channel, route.of_writer(1 + each)) for each in range(self.count)])
        damages = self._snapshot_turns.gather(FILLED, "check a snapshot", None, self._timeout)
        if damage := next(filter(None, damages), None):
            raise Damage(damage)

    def save_snapshot(self, step: int, route: Route) -> None:
        self._send(
            [SaveSnapshot(self._channel, step, route.of_writer(1 + each)) for each in range(self.count)]
        )

    def close_snapshots(self, *, free: bool) -> None:
        self._send([CloseSnapshots(self._channel, free)] * self.count)

    @contextmanager
    def fail_fast(self) -> Iterator[None]:
        self._send([FailFast(self._channel, True)] * self.count)
        try:
            yield
        finally:
            self._send([FailFast(self._channel, False)] * self.count)

    def tidy(self) -> None:
        """Empty the servers' scratch folders, and wait, or they might delete the next save's file."""
        self._send([Tidy(self._channel)] * self.count)
        self._turns.gather(TIDIED, "tidy up", None, self._timeout)

    def check_reused(self) -> None:
        self._send([CheckReused(self._channel)] * self.count)
        self.tidy()  # Requests are served in order, so this waits for the check.

    def release(self) -> None:
        self._send([Release(self._channel)] * self.count)

    def _export(self, sources: dict[str, WriteItem]) -> tuple[list[Export], dict[str, WriteItem]]:
        """Capture what the servers hold, on their own hosts. Returns those files, and the other sources."""
        owners: defaultdict[int, dict[str, str | None]] = defaultdict(dict)
        for name, source in sources.items():
            owners[id(source.tensor)][name] = source.owner
        tensors = {id(each.tensor): each.tensor for each in sources.values() if _is_served(each.tensor)}
        exports = []
        for server, scratch in enumerate(self._scratches):
            held = list(_held_by(server, tensors.values()))
            parts = [part for _, _, own in held for part in own]
            file = parts[0].export(parts, f"{scratch}/{secrets.token_hex(8)}") if parts else ""
            exports.append(Export(file, [(share, owners[id(tensor)]) for tensor, share, _ in held]))
        return exports, {name: each for name, each in sources.items() if id(each.tensor) not in tensors}

    def _fill(self, request: Fill, targets: list[tuple[Item, Tensor]]) -> list[tuple[Item, Tensor]]:
        served = {id(tensor): (item, tensor) for item, tensor in targets if _is_served(tensor)}
        held = [list(_held_by(server, (t for _, t in served.values()))) for server in range(self.count)]
        shares = ([(share, served[id(tensor)][0]) for tensor, share, _ in own] for own in held)
        self._send([msgspec.structs.replace(request, shares=each) for each in shares])
        damages = self._turns.gather(FILLED, request.activity, None, peer_timeout(self._timeout))
        if not any(damages):
            for own, scratch in zip(held, self._scratches, strict=True):
                for number, part in enumerate(part for _, _, parts in own for part in parts):
                    part.take_in(f"{scratch}/{number}")
        self.tidy()
        if damage := next(filter(None, damages), None):
            raise Damage(damage)
        return [each for each in targets if id(each[1]) not in served]

    def _as_known(self, directory: str) -> str | None:
        return None if self._is_job_directory(directory) else directory

    def _send(self, requests: Sequence[Request]) -> None:
        number = next(_numbers)
        self.writers.kvstore.set(
            {
                request_key(server, number): msgspec.msgpack.encode(each)
                for server, each in enumerate(requests)
            }
        )


def _is_served(tensor: Tensor) -> bool:
    return all(isinstance(part, ServedTensor) and part.box.volume for _, part in tensor.parts)


def _held_by(
    server: int, tensors: Iterable[Tensor]
) -> Iterator[tuple[Tensor, HeldParts, list[ServedTensor]]]:
    for tensor in tensors:
        own = [(box, p) for box, p in tensor.parts if isinstance(p, ServedTensor) and p.server == server]
        if own:
            yield tensor, HeldParts(tensor.dtype, tensor.shape, [box for box, _ in own]), [p for _, p in own]
