"""An HTTP proxy that injects faults between a client and an object store on loopback."""

import http.client
import socket
import struct
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Proxy:
    """`fault(request)` returns None, or one of: reset, busy, denied, gateway, stall, lose reply, down."""

    def __init__(self, upstream_port):
        self.fault = lambda request: None
        self.seen = []
        self.bytes_read = 0
        self.upstream_port = upstream_port
        self.closing = threading.Event()
        self.lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size = 128
        self._server.proxy = self
        self._server.server_bind()
        self._server.server_activate()
        self.port = self._server.server_port

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, http.client.HTTPException):
            super().handle()

    def relay(self):
        proxy, length = self.server.proxy, int(self.headers.get("Content-Length", 0))
        request = Request(
            self.command, unquote(self.path), {name.lower(): value for name, value in self.headers.items()}
        )
        with proxy.lock:
            fault = proxy.fault(request)
            proxy.seen.append((request, fault))
        if fault == "stall":
            proxy.closing.wait()
        if fault in ("stall", "down") or (fault == "reset" and length):
            self._discard(length // 2)
            return self._reset()
        body = self._discard(length) if fault in ("gateway", "busy", "denied") else self.rfile.read(length)
        if fault == "gateway":
            return self._answer(404, [("Content-Length", 9)], b"not found")
        if fault in ("busy", "denied"):
            status, code = (503, "SlowDown") if fault == "busy" else (403, "AccessDenied")
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return self._answer(status, [("Content-Length", len(data))], data)
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            data = response.read()
        if fault == "lose reply":
            return self._reset()
        dropped = ("content-length", "transfer-encoding", "connection")
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in dropped]
        with proxy.lock:
            proxy.bytes_read += len(data)
        self._answer(
            response.status,
            [*headers, ("Content-Length", len(data))],
            data[: len(data) // 2] if fault else data,
        )
        return self._reset() if fault else None

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass

    def _discard(self, length):
        """Read in small parts. Each thread's heap would keep a whole body, and tests measure memory."""
        for start in range(0, length, 1 << 16):
            self.rfile.read(min(1 << 16, length - start))

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()
