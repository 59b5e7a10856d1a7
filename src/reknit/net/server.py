"""Serves connections with asyncio, on one background thread for the whole process.

The thread keeps connections alive while the main thread waits for a disk or for a child process.
"""

import asyncio
import functools
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, TypeVar

import msgspec

from reknit.net import channel as wire
from reknit.net.addresses import listen
from reknit.net.channel import Channel, Handshake, WireError
from reknit.threads import in_background, log_failure, spawn
from reknit.units import MIB

T = TypeVar("T")

_MOST_HANDSHAKES = 64


def run_async(name: str, work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the network thread, and log its error if it fails."""
    return log_failure(name, asyncio.run_coroutine_threadsafe(work, _loop_of(os.getpid())))


def on_network_thread(work: Callable[[], object]) -> None:
    _loop_of(os.getpid()).call_soon_threadsafe(work)


async def in_thread(work: Callable[[], T]) -> T:
    """Await blocking work. Unlike with `asyncio.to_thread`, a stuck call cannot keep the process alive."""
    return await asyncio.wrap_future(in_background(work))


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    spawn("serving connections", loop.run_forever)
    return loop


class AsyncChannel:
    """A `Channel` for coroutines."""

    def __init__(self, channel: Channel) -> None:
        self.blocking = channel
        self.received_bytes = 0
        channel.stream.setblocking(False)

    async def send_message(self, message: object) -> None:
        for part in self.blocking.frame(msgspec.msgpack.encode(message)):
            await asyncio.get_running_loop().sock_sendall(self.blocking.stream, part)

    async def recv_message(self, kind: Any, limit: int = MIB) -> Any:
        length, decryptor = self.blocking.begin_frame(bytes(await self._read(wire.HEADER.size)), limit)
        data = await self._read(length + wire.TAG_BYTES)
        message = decryptor.update(data[:length])
        wire.check_tag(decryptor, bytes(data[length:]))
        return wire.decode(message, kind)

    async def _read(self, length: int) -> memoryview:
        return await _read(self.blocking.stream, length, self)


class Server:
    """Runs `serve` for each client that knows the secret."""

    def __init__(
        self, ip: str | None, port: int, secret: str, serve: Callable[[AsyncChannel], Awaitable[object]]
    ) -> None:
        """Listen at `ip`, or with none on every interface. Port 0 asks for a free one."""
        self._listener = listen(ip, port)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._secret = secret
        self._serve = serve
        self._tasks: set[asyncio.Task[None]] = set()
        self._handshakes = asyncio.Semaphore(_MOST_HANDSHAKES)
        on_network_thread(lambda: self._start(self._accept()))

    def close(self) -> None:
        """Stop listening, and cut off the clients that are connected."""
        run_async("closing a port", self._close()).result()

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := log_failure(f"serving port {self.port}", asyncio.create_task(work)))
        task.add_done_callback(self._tasks.discard)

    async def _accept(self) -> None:
        while True:
            await self._handshakes.acquire()
            try:
                stream, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # The process is out of descriptors for now.
                await asyncio.sleep(1)
                self._handshakes.release()
            else:
                self._start(self._admit(stream))

    async def _admit(self, stream: socket.socket) -> None:
        with suppress(OSError), stream:
            try:
                async with asyncio.timeout(wire.HANDSHAKE_WITHIN):
                    channel = await self._shake_hands(stream)
            finally:
                self._handshakes.release()
            with closing(channel):
                await self._serve(AsyncChannel(channel))

    async def _shake_hands(self, stream: socket.socket) -> Channel:
        loop, handshake = asyncio.get_running_loop(), Handshake(self._secret, "server")
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.sock_sendall(stream, wire.GREETING + handshake.nonce)
        if await _read(stream, len(wire.GREETING)) != wire.GREETING:
            raise WireError("the client is not this release of reknit")
        theirs = bytes(await _read(stream, wire.NONCE_BYTES))
        if not handshake.accepts(theirs, bytes(await _read(stream, wire.PROOF_BYTES))):
            await loop.sock_sendall(stream, bytes(wire.PROOF_BYTES))  # This gives nothing to guess against.
            raise WireError("the client has another secret")
        await loop.sock_sendall(stream, handshake.proof(theirs))
        return handshake.channel(stream, theirs)


def blocking(serve: Callable[[Channel], object]) -> Callable[[AsyncChannel], Awaitable[object]]:
    """Give each client a thread, for a service that reads and writes a disk."""
    return lambda channel: in_thread(lambda: serve(channel.blocking))


async def _read(stream: socket.socket, length: int, channel: AsyncChannel | None = None) -> memoryview:
    rest = data = memoryview(bytearray(length))
    while rest:
        if not (nbytes := await asyncio.get_running_loop().sock_recv_into(stream, rest)):
            raise WireError("the connection was closed")
        if channel:
            channel.received_bytes += nbytes
        rest = rest[nbytes:]
    return data
