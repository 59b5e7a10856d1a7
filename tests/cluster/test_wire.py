import socket
import struct
import threading
from contextlib import closing, suppress
from queue import SimpleQueue

import pytest

from reknit.net.channel import Endpoint, WireError, dial
from reknit.net.server import Server, blocking

SECRET = "the-secret-of-this-test"
HANDSHAKE = 8 + 24 + 32


@pytest.fixture
def heard():
    return SimpleQueue()


@pytest.fixture
def server(heard):
    def serve(channel):
        channel.stream.settimeout(None)
        try:
            while True:
                heard.put(bytes(channel.receive(3_000_000)))
        except OSError as error:
            heard.put(error.strerror)

    with closing(Server("127.0.0.1", 0, SECRET, blocking(serve))) as running:
        yield running


def call(port, secret=SECRET):
    return dial(Endpoint("127.0.0.1", port, secret), 30)


class Tap:
    """Passes one connection on, and keeps what it saw."""

    def __init__(self, port):
        self.sent, self.answered = bytearray(), bytearray()
        self.upstream = socket.create_connection(("127.0.0.1", port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with self._listener, self._listener.accept()[0] as client:
            threading.Thread(target=self._pass, args=[self.upstream, client, self.answered]).start()
            self._pass(client, self.upstream, self.sent)
        self.upstream.close()

    def _pass(self, source, target, record):
        with suppress(OSError):
            while data := source.recv(65536):
                record += data
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def test_frames_of_any_size_arrive_and_neither_they_nor_the_secret_can_be_read(server, heard):
    tap = Tap(server.port)
    with closing(call(tap.port)) as channel:
        for frame in b"", b"x", b"a line of the log", bytes(range(256)) * 10_000, b"y" * (2**20 + 3):
            channel.send(frame)
            assert heard.get(timeout=30) == frame
    for text in SECRET.encode(), b"of the log", bytes(range(16)):
        assert text not in tap.sent + tap.answered


def test_equal_frames_look_different(server, heard):
    with closing(call(server.port)) as channel, closing(call(server.port)) as other:
        frames = [b"".join(each.frame(bytes(16)))[8:24] for each in (channel, channel, other)]
    assert len(set(frames)) == 3


def test_a_changed_byte_in_a_large_frame_is_noticed(server, heard):
    with closing(call(server.port)) as channel:
        frame = bytearray().join(map(bytes, channel.frame(bytes(2_500_000))))
        frame[1_500_000] ^= 1
        channel.stream.sendall(frame)
        assert heard.get(timeout=30) == "a message was changed on its way"


def test_a_wrong_secret_gets_no_service(server, heard):
    with pytest.raises(WireError, match="wrong secret"):
        call(server.port, "another")
    with closing(call(server.port)) as channel:
        channel.send(b"first")
        assert heard.get(timeout=30) == b"first"


def test_a_frame_cannot_be_repeated(server, heard):
    tap = Tap(server.port)
    with closing(call(tap.port)) as channel:
        channel.send(b"delete")
        assert heard.get(timeout=30) == b"delete"
        tap.upstream.sendall(tap.sent[HANDSHAKE:])
        assert heard.get(timeout=30) == "a message was changed on its way"


def test_a_recorded_connection_is_of_no_use(server, heard):
    tap = Tap(server.port)
    with closing(call(tap.port)) as channel:
        channel.send(b"delete")
        assert heard.get(timeout=30) == b"delete"
    assert heard.get(timeout=30) == "the connection was closed"
    with socket.create_connection(("127.0.0.1", server.port)) as again, again.makefile("rb") as answers:
        again.sendall(tap.sent[:HANDSHAKE])
        assert answers.read()[-32:] == bytes(32)
    assert heard.empty()


def test_an_oversized_frame_is_refused_by_its_header(server, heard):
    with closing(call(server.port)) as channel:
        channel.stream.sendall(struct.pack("<Q", 2**50))
        assert heard.get(timeout=30).endswith("and the limit is 3,000,000")


def test_another_service_on_the_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        accepted = []

        def greet():
            accepted.append(listener.accept()[0])
            accepted[0].sendall(b"SSH-2.0-OpenSSH\r\n")

        threading.Thread(target=greet).start()
        with pytest.raises(WireError, match="not this release of reknit"):
            call(listener.getsockname()[1])
        accepted[0].close()
