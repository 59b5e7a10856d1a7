"""Connections that only those who know a secret can read or write. See docs/security.md."""

import hmac
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import AEADDecryptionContext, Cipher, algorithms, modes

from reknit.units import MIB

GREETING = b"reknit/2"
NONCE_BYTES = 24
PROOF_BYTES = 32
TAG_BYTES = 16
HEADER = struct.Struct("<Q")
HANDSHAKE_WITHIN = 10.0
_STRIDE = MIB  # A large frame passes through one buffer of this size, which stays in the processor's cache.
_SLACK = 15  # `update_into` may ask for this much more room than it fills.
_SMALL = 4096  # So little is cheaper to copy than to read in two parts.


class WireError(ConnectionError):
    """The other end broke the protocol, or has another secret."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, reason)


class Endpoint(msgspec.Struct, frozen=True):
    host: str
    port: int
    secret: str

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


def derive(secret: str, purpose: str) -> str:
    """Return a secret that all who know `secret` can work out, and that does not give it away."""
    return _hmac(secret, "derived", purpose.encode()).hex()


class Handshake:
    """One side's part in proving the secret. Both add a nonce, so a recorded connection is of no use."""

    def __init__(self, secret: str, role: Literal["client", "server"]) -> None:
        self.nonce = secrets.token_bytes(NONCE_BYTES)
        self._secret = secret
        self._role = role
        self._other = "server" if role == "client" else "client"

    def proof(self, theirs: bytes) -> bytes:
        return _hmac(self._secret, self._role, b"proof" + self.nonce + theirs)

    def accepts(self, theirs: bytes, proof: bytes) -> bool:
        return hmac.compare_digest(proof, _hmac(self._secret, self._other, b"proof" + theirs + self.nonce))

    def channel(self, stream: socket.socket, theirs: bytes) -> "Channel":
        sending_key = _hmac(self._secret, self._role, self.nonce + theirs)
        return Channel(stream, sending_key, _hmac(self._secret, self._other, theirs + self.nonce))


class Channel:
    """Sends and receives encrypted frames, and blocks meanwhile. Every failure is an `OSError`."""

    def __init__(self, stream: socket.socket, sending_key: bytes, receiving_key: bytes) -> None:
        self.stream = stream
        self._sending_key = algorithms.AES(sending_key)
        self._receiving_key = algorithms.AES(receiving_key)
        self._sent = self._received = 0

    def send(self, data: bytes | memoryview) -> None:
        for part in self.frame(data):
            self.stream.sendall(part)

    def receive(self, limit: int, scratch: memoryview | None = None) -> memoryview:
        length, decryptor = self.begin_frame(_read(self.stream, HEADER.size), limit)
        data = memoryview(bytearray(length)) if scratch is None else scratch[:length]
        ciphertext = memoryview(bytearray(min(length, _STRIDE)))
        rest = data
        while len(rest) > _SMALL:
            stride = _fill(self.stream, ciphertext[: len(rest) - _SLACK])
            rest = rest[decryptor.update_into(stride, rest) :]
        rest[:] = decryptor.update(_fill(self.stream, ciphertext[: len(rest)]))
        check_tag(decryptor, _read(self.stream, TAG_BYTES))
        return data

    def send_message(self, message: object) -> None:
        self.send(msgspec.msgpack.encode(message))

    def recv_message(self, kind: Any, limit: int = MIB) -> Any:
        return decode(self.receive(limit), kind)

    def frame(self, data: bytes | memoryview) -> Iterator[bytes | memoryview]:
        """Yield the bytes of the next frame. Send each part before the next overwrites it."""
        self._sent += 1
        header, encryptor = HEADER.pack(len(data)), _cipher(self._sending_key, self._sent).encryptor()
        if len(data) <= _STRIDE:
            yield b"".join((header, encryptor.update(data), encryptor.finalize(), encryptor.tag))
            return
        yield header
        plaintext, ciphertext = memoryview(data), memoryview(bytearray(_STRIDE + _SLACK))
        for start in range(0, len(data), _STRIDE):
            yield ciphertext[: encryptor.update_into(plaintext[start : start + _STRIDE], ciphertext)]
        yield encryptor.finalize() + encryptor.tag

    def begin_frame(self, header: bytes, limit: int) -> tuple[int, AEADDecryptionContext]:
        """Return the next frame's length and decryptor, whose output counts only after `check_tag`."""
        self._received += 1
        [length] = HEADER.unpack(header)
        if length > limit:
            raise WireError(f"it sent a message of {length:,} bytes, and the limit is {limit:,}")
        return length, _cipher(self._receiving_key, self._received).decryptor()

    def close(self) -> None:
        with suppress(OSError):  # Closing alone would not wake a thread that is blocked on the socket.
            self.stream.shutdown(socket.SHUT_RDWR)
        self.stream.close()


def check_tag(decryptor: AEADDecryptionContext, tag: bytes) -> None:
    try:
        decryptor.finalize_with_tag(tag)
    except InvalidTag:
        raise WireError("a message was changed on its way") from None


def decode(data: bytes | memoryview, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"it sent a message that this release does not know ({error})") from None


def dial(endpoint: Endpoint, timeout: float) -> Channel:
    """Connect to a server and prove the secret. `timeout` bounds each silence, now and later."""
    stream = socket.create_connection((endpoint.host, endpoint.port), min(timeout, HANDSHAKE_WITHIN))
    handshake = Handshake(endpoint.secret, "client")
    try:
        stream.settimeout(timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.sendall(GREETING + handshake.nonce)
        if _read(stream, len(GREETING)) != GREETING:
            raise WireError("what listens on its port is not this release of reknit")
        theirs = _read(stream, NONCE_BYTES)
        stream.sendall(handshake.proof(theirs))
        if not handshake.accepts(theirs, _read(stream, PROOF_BYTES)):
            raise WireError("wrong secret: its REKNIT_TOKEN differs from this host's")
    except BaseException:
        stream.close()
        raise
    return handshake.channel(stream, theirs)


class ConnectionPool:
    """Connections to one server, one for each thread that is waiting for an answer."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._idle: list[Channel] = []
        self._pid = os.getpid()

    @contextmanager
    def borrow(self) -> Iterator[Channel]:
        if self._pid != os.getpid():  # A forked data loader must not talk on its parent's connections.
            self._idle, self._pid = [], os.getpid()
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = dial(self._endpoint, self._timeout)
        try:
            yield channel
        except BaseException:  # An answer may still be on its way.
            channel.close()
            raise
        self._idle.append(channel)


def _hmac(secret: str, role: str, challenge: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), role.encode() + b"\0" + challenge, "sha256")


def _cipher(key: algorithms.AES, number: int) -> Cipher[modes.GCM]:
    """Take a frame's number as its nonce, so that no frame can be repeated, dropped or moved."""
    return Cipher(key, modes.GCM(number.to_bytes(12)))


def _read(stream: socket.socket, length: int) -> bytes:
    return bytes(_fill(stream, memoryview(bytearray(length))))


def _fill(stream: socket.socket, target: memoryview) -> memoryview:
    rest = target
    while rest:
        if not (length := stream.recv_into(rest)):
            raise WireError("the connection was closed")
        rest = rest[length:]
    return target
