"""A parameter server's side of a checkpoint: it packs and unpacks its own variables, as the chief asks."""

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

import msgspec
import numpy as np

from reknit.checkpoint.format.manifest import CommitMetadata, Damage, Item
from reknit.checkpoint.memory.candidates import Offer, Route
from reknit.checkpoint.memory.store import NoRoom, SnapshotStore
from reknit.checkpoint.placement import Placement, open_placement
from reknit.checkpoint.ps import messages
from reknit.checkpoint.ps.messages import HeldParts
from reknit.checkpoint.replication.joint_reading import read_jointly
from reknit.checkpoint.repository.fencing import JobId
from reknit.checkpoint.repository.repository import Repository
from reknit.checkpoint.restore.reader import Reader
from reknit.checkpoint.save.items import WriteItem
from reknit.checkpoint.save.messages import Saved
from reknit.checkpoint.save.saver import Gather, Saver
from reknit.cluster.group import LEFT_TO_THE_WATCHDOG, ControlGroup, RoundType
from reknit.cluster.kvstore import IDLE_WAIT, KVStore
from reknit.errors import ReknitError, StorageError
from reknit.net.disks import Disks
from reknit.net.snapshot_homes import SnapshotHomes
from reknit.state.dtypes import ITEMSIZES, Array, dtype_named
from reknit.state.tensor import ArrayTensor, Partitioned, Tensor
from reknit.storage import RetryingStore, open_store

T = TypeVar("T")


class ServerContext(NamedTuple):
    kvstore: KVStore
    position: int
    servers: int
    job_directory: str
    disks: Disks | None
    """Those that the job's directory is spread over."""
    heartbeat: Callable[[], object]
    """Shows that the chief, which waits for this server, does not wait in vain."""
    snapshots: SnapshotHomes | None
    ip: str | None = None
    """Where the other hosts reach this one, with the `secret`. None in a job of one host."""
    secret: str = ""

    def open(self, directory: str | None, timeout: float) -> Placement:
        return open_placement(directory or self.job_directory, timeout, None if directory else self.disks)


def serve_requests(context: ServerContext, scratch: Path) -> NoReturn:
    directories, number = {}, 0
    while True:
        for data in context.kvstore.pop([messages.request_key(context.position, number)], IDLE_WAIT).values():
            request: messages.AnyRequest = msgspec.msgpack.decode(data, type=messages.AnyRequest)
            number += 1
            if isinstance(request, messages.Open):
                directories[request.channel] = _Directory(request, context, scratch / request.channel)
            with suppress(ReknitError):  # The round has told the chief, which decides.
                directories[request.channel].do(request)


class _Directory:
    def __init__(self, opening: messages.Open, context: ServerContext, scratch: Path) -> None:
        writers = ControlGroup(context.kvstore, 1 + context.position, 1 + context.servers, opening.channel)
        placement = context.open(opening.directory, opening.timeout)
        self._context = context
        self._turns = writers.subchannel("turns")
        self._store = placement.store
        self._saver = Saver(placement, Repository(self._store), writers, None, world_size=1)
        self._scratch = scratch
        self._snapshots = _Snapshots(context.snapshots, writers)
        self._save_copy: Callable[[], Future[Saved]] | None = None
        self._pending: list[Future[Saved]] = []
        self._failing_fast = ExitStack()
        self._joining = ExitStack()
        self._joined: RetryingStore | None = None
        self._observing = ExitStack()  # It stays open for as long as the server lives.
        self._observing.enter_context(self._store.observed(context.heartbeat))

    def do(self, request: messages.AnyRequest) -> None:
        match request:
            case messages.Open():
                self._empty_scratch()
                _answer(self._turns, messages.OPENED, "open the directory", lambda: str(self._scratch))
            case messages.Claim():
                self._saver.claim(JobId())  # Only rank 0's id counts.
            case messages.Copy():
                with _removing(request.export):
                    self._copy(request.step, lambda: _sources(request.export))
            case messages.SaveCopy():
                self._save()
            case messages.SaveSnapshot():
                self._copy(request.step, lambda: self._snapshots.store.source(request.route).to_save())
                self._save()
            case messages.JoinDisks():
                self._join(request.directory)
            case messages.Fill():
                _answer(self._turns, messages.FILLED, request.activity, lambda: self._fill(request))
            case messages.FailFast(is_on=True):
                self._failing_fast.enter_context(self._store.fail_fast())
            case messages.FailFast():
                self._failing_fast.close()
            case messages.Tidy():
                self._empty_scratch()
                _answer(self._turns, messages.TIDIED, "tidy up", lambda: None)
            case messages.CheckReused():
                wait(self._pending)
                self._saver.check_reused()
            case messages.Release():
                self._save_copy = None
                self._saver.release()
            case _:
                self._snapshots.do(request)

    def _join(self, directory: str | None) -> None:
        self._joining.close()
        self._joined = None
        if directory and (ip := self._context.ip):
            own = open_store(directory, timeout=self._store.timeout)
            self._joined = self._joining.enter_context(
                read_jointly(own, self._turns, ip, self._context.secret)
            )

    def _copy(self, step: int, gather: Gather) -> None:
        wait(self._pending)
        self._save_copy = None  # Its memory is about to be reused.
        self._save_copy = self._saver.snapshot(step, gather, CommitMetadata())

    def _save(self) -> None:
        if save := self._save_copy:
            self._pending, self._save_copy = [save()], None

    def _empty_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(mode=0o700, parents=True, exist_ok=True)  # A cleaner may have emptied TMPDIR.

    def _fill(self, request: messages.Fill) -> str | None:
        files = (self._scratch / str(number) for number in itertools.count())
        try:
            targets: list[tuple[Item, Tensor]] = [
                (item, _view(share, lambda n: _new_file(next(files), n))) for share, item in request.shares
            ]
        except OSError as error:
            raise StorageError(
                f"Cannot restore through {self._scratch}: {error.strerror}. Set TMPDIR."
            ) from None
        try:
            if request.snapshot:
                self._snapshots.store.source(request.snapshot).fill(targets)
            elif request.checkpoint:
                self._read(request.checkpoint, targets)
        except Damage as damage:
            return str(damage)
        return None

    def _read(self, checkpoint: messages.Stored, targets: list[tuple[Item, Tensor]]) -> None:
        store = self._joined or self._context.open(checkpoint.directory, self._store.timeout).source
        with (
            store.observed(self._context.heartbeat),
            store.observed(lambda: self._turns.note_progress(store.timeout)),
        ):
            Reader(store, checkpoint.manifest).fill(targets)


class _Snapshots:
    """This server's parts of the chief's snapshots."""

    def __init__(self, homes: SnapshotHomes | None, writers: ControlGroup) -> None:
        self._homes = homes
        self._writers = writers
        self._turns = writers.subchannel("snapshot turns")

    @functools.cached_property
    def store(self) -> SnapshotStore:
        assert self._homes  # Or the chief would have none either, and not ask.
        return SnapshotStore(self._homes, self._writers.subchannel("snapshots"))

    def do(self, request: messages.SnapshotRequest) -> None:
        match request:
            case messages.TakeSnapshot():
                _answer(self._turns, messages.TAKEN, "take a snapshot", lambda: self._take(request))
            case messages.ListSnapshots():
                _answer(self._turns, messages.LISTED, "find a snapshot", self._offers)
            case messages.CheckForNan():
                _answer(self._turns, messages.FILLED, "check a snapshot", lambda: self._nan_in(request.route))
            case messages.CloseSnapshots():
                with suppress(OSError):
                    self.store.close(free=request.free)
                    del self.store

    def _take(self, request: messages.TakeSnapshot) -> float:
        label = msgspec.structs.replace(request.label, rank=self._writers.rank)
        try:
            with _removing(request.export):
                self.store.write(request.slot, request.name, label, _sources(request.export), can_split=False)
        except (NoRoom, OSError) as error:
            raise StorageError(str(error)) from None
        return self.store.seconds_in_background

    def _offers(self) -> list[Offer]:
        with suppress(OSError):  # The first snapshot will say so.
            return self.store.offers()
        return []

    def _nan_in(self, route: Route) -> str | None:
        try:
            self.store.source(route).check_for_nan()
        except Damage as damage:
            return str(damage)
        return None


def _answer(turns: ControlGroup, kind: RoundType[T, None], activity: str, report: Callable[[], T]) -> None:
    """Report in a round. The chief decides it, and has the deadline."""
    turns.gather_broadcast(kind, activity, report, lambda reports: None, LEFT_TO_THE_WATCHDOG)


@contextmanager
def _removing(export: messages.Export) -> Iterator[None]:
    """Remove the export's files and no others, since TensorFlow may be writing the next already."""
    try:
        yield
    finally:
        file = Path(export.file)
        for each in file.parent.glob(f"{file.stem}.*") if export.file else ():
            each.unlink(missing_ok=True)


def _sources(export: messages.Export) -> dict[str, WriteItem]:
    rest = np.memmap(export.file, mode="r") if export.shares else np.empty(0, np.uint8)

    def take(nbytes: int) -> Array:
        nonlocal rest
        taken, rest = rest[:nbytes], rest[nbytes:]
        return taken

    sources: dict[str, WriteItem] = {}
    for share, owners in export.shares:
        tensor = _view(share, take)
        sources |= {name: WriteItem(tensor, owner=owner) for name, owner in owners.items()}
    if len(rest):
        raise StorageError(f"TensorFlow laid {export.file} out in a way that reknit does not know.")
    return sources


def _view(share: HeldParts, memory_for: Callable[[int], Array]) -> Partitioned:
    dtype = dtype_named(share.dtype)
    memories = [memory_for(box.volume * ITEMSIZES[share.dtype]) for box in share.boxes]
    parts = [
        (box, ArrayTensor(np.ndarray(box.shape, dtype, m)))
        for box, m in zip(share.boxes, memories, strict=True)
    ]
    return Partitioned(share.shape, parts)


def _new_file(path: Path, nbytes: int) -> Array:
    with path.open("wb") as file:
        file.truncate(nbytes)
        os.posix_fallocate(file.fileno(), 0, nbytes)  # Or a full disk would be a crash.
    return np.memmap(path, mode="r+")
