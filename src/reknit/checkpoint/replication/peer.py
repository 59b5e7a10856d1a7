"""One host's directory as a service, and as the store that its peers see."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

from reknit.checkpoint.format import keys
from reknit.checkpoint.format.manifest import LARGEST_MANIFEST, PACK_BYTES
from reknit.errors import StorageError
from reknit.net import addresses
from reknit.net.channel import Channel, ConnectionPool, Endpoint, WireError
from reknit.storage import ALIGNMENT, Full, Missing, Refused, Store, Unavailable, aligned_buffer
from reknit.storage.scratch import ScratchStore

LARGEST_BODY = LARGEST_MANIFEST

_NAME = re.compile(rf"({'|'.join(keys.FOLDERS)})(/\w[\w.-]{{0,200}})?", re.ASCII)
_ERRORS: dict[str, type[StorageError]] = {
    each.__name__: each for each in (Full, Missing, Refused, Unavailable)
}
_SILENT_FOR = 60.0
_BUFFERS = 16

_buffers: list[memoryview] = []
"""The service of each generation takes over those of the last, which the collector frees only late."""


class _Request(msgspec.Struct, array_like=True):
    """A body to write or to ask follows in a frame of its own, as does the result of a `read`."""

    action: Literal["put", "create", "read", "list", "delete", "ask", "set_aside"]
    key: str
    offset: int = 0
    length: int = 0


class _Reply(msgspec.Struct, array_like=True):
    error: tuple[str, str] | None = None
    is_new: bool = False
    sizes: dict[str, int] = {}
    answer: bytes = b""


class DiskService:
    """Answers for the folders that the format defines, and for nothing else on the disk."""

    def __init__(self, store: Store, *, is_read_only: bool = False) -> None:
        self.on_ask: Callable[[bytes], bytes] | None = None
        """Answers what the leader asks of a local tier's disk."""
        self._store = store
        self._is_read_only = is_read_only
        self._turns = threading.Semaphore(_BUFFERS)

    def serve(self, channel: Channel) -> None:
        while True:
            channel.stream.settimeout(None)
            request: _Request = channel.recv_message(_Request)
            channel.stream.settimeout(_SILENT_FOR)
            if not (request.offset >= 0 and 0 <= request.length <= LARGEST_BODY):
                raise WireError("a request is out of range")
            with self._scratch(request.length) as scratch:
                has_body = request.action in ("put", "create", "ask")
                body = channel.receive(request.length, scratch) if has_body else memoryview(b"")
                try:
                    reply, result = self._answer(request, body, scratch)
                except StorageError as error:
                    reply, result = _Reply((type(error).__name__, str(error))), None
                channel.send_message(reply)
                if result is not None:
                    channel.send(result)

    def _answer(
        self, request: _Request, body: memoryview, scratch: memoryview | None
    ) -> tuple[_Reply, memoryview | None]:
        action, key = request.action, request.key
        if action == "ask" and self.on_ask:
            return _Reply(answer=self.on_ask(bytes(body))), None
        if action == "set_aside" and isinstance(self._store, ScratchStore) and not self._is_read_only:
            return _Reply(answer=os.fsencode(self._store.set_aside())), None
        if action in ("ask", "set_aside") or not _NAME.fullmatch(key) or ("/" in key) == (action == "list"):
            raise Refused(f"{key!r} is not a name that reknit stores.")
        if action == "read":
            return _Reply(), self._store.read(key, request.offset, request.length, scratch)
        if action == "list":
            return _Reply(sizes=self._store.list(key)), None
        if self._is_read_only:
            raise Refused(f"{self._store.location} is served for reading only.")
        if action == "create":
            return _Reply(is_new=self._store.create(key, bytes(body))), None
        if action == "put":
            self._store.put(key, body)
        else:
            self._store.delete(key)
        return _Reply(), None

    @contextmanager
    def _scratch(self, length: int) -> Iterator[memoryview | None]:
        """Borrow one of a few buffers, so that the agent's memory does not grow with its peers."""
        with self._turns:
            if not 0 < length <= PACK_BYTES:
                yield None
                return
            try:
                buffer = _buffers.pop()
            except IndexError:
                buffer = aligned_buffer(PACK_BYTES + 2 * ALIGNMENT)
            yield buffer
            _buffers.append(buffer)


class PeerStore(Store):
    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self.location = name
        self._pool = ConnectionPool(endpoint, _SILENT_FOR)

    def put(self, key: str, data: bytes | memoryview) -> None:
        self._ask(_Request("put", key, 0, len(data)), data)

    def create(self, key: str, data: bytes) -> bool:
        return self._ask(_Request("create", key, 0, len(data)), data)[0].is_new

    def read(self, key: str, offset: int, length: int, scratch: memoryview | None = None) -> memoryview:
        return self._ask(_Request("read", key, offset, length), scratch=scratch)[1]

    def list(self, folder: str) -> dict[str, int]:
        return self._ask(_Request("list", folder))[0].sizes

    def delete(self, key: str) -> None:
        self._ask(_Request("delete", key))

    def ask(self, question: bytes) -> bytes:
        return self._ask(_Request("ask", "", 0, len(question)), question)[0].answer

    def set_aside(self) -> str:
        return os.fsdecode(self._ask(_Request("set_aside", ""))[0].answer)

    def _ask(
        self, request: _Request, body: bytes | memoryview | None = None, scratch: memoryview | None = None
    ) -> tuple[_Reply, memoryview]:
        if request.length > LARGEST_BODY:
            raise Refused(f"{request.key} is too large to pass between hosts.")
        try:
            with self._pool.borrow() as channel:
                channel.send_message(request)
                if body is not None:
                    channel.send(body)
                reply: _Reply = channel.recv_message(_Reply, LARGEST_BODY)
                has_result = request.action == "read" and not reply.error
                result = channel.receive(request.length, scratch) if has_result else memoryview(b"")
        except OSError as error:
            raise Unavailable(
                f"Cannot reach the disk of {self.location}: {addresses.reason(error)}."
            ) from None
        if reply.error:
            raise _ERRORS.get(reply.error[0], Unavailable)(f"On {self.location}: {reply.error[1]}")
        return reply, result
