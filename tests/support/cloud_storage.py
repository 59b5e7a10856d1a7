"""Stands in for Google Cloud Storage's XML API, in front of an S3 server that keeps the objects.

It adds the documented ways in which Google's service differs from S3. It is not Google's own code.
"""

import json
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from support.processes import free_port

TOKEN = "dummy-token"
_PASSED_BACK = ("Content-Type", "Content-Range", "ETag", "Last-Modified")


class CloudStorage(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.s3, self.port = s3, self.server_port
        self.lock = threading.Lock()
        self.buckets = set()
        self.written = {}
        """When each object was last written."""
        self.throttled = 0

    def create(self, name):
        """Make a bucket that the S3 server serves without a signature."""
        self.s3.create(name)
        self.buckets.add(name)
        resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.s3.client().put_bucket_policy(Bucket=name, Policy=policy)

    def answer(self, method, target, headers, body):
        path, mark, query = target.partition("?")
        path = quote(unquote(path))  # Google's clients escape the slashes in a name too.
        if headers["Authorization"] != f"Bearer {TOKEN}":
            return _error(401, "AuthenticationRequired")
        if path.split("/")[1] not in self.buckets:
            return _error(404, "NoSuchBucket")
        if method == "GET":
            wanted = {"Range": headers["Range"]} if "Range" in headers else {}
            return self._ask(method, path + mark + query, wanted)
        if method == "PUT" and "Content-Length" not in headers:
            return _error(411, "MissingContentLength")
        if "If-None-Match" in headers:  # S3's way to create an object is only for reads here.
            return _error(400, "NotImplemented")
        with self.lock:
            exists = self._ask("HEAD", path)[0] == 200
            if method == "DELETE":
                return self._ask(method, path) if exists else _error(404, "NoSuchKey")
            if exists and headers["x-goog-if-generation-match"] == "0":
                return _error(412, "PreconditionFailed")
            if time.monotonic() < self.written.get(path, -1) + 1:  # One write a second for each name.
                self.throttled += 1
                return _error(429, "SlowDown")
            self.written[path] = time.monotonic()
            return self._ask(method, path, body=body)

    def _ask(self, method, target, headers=None, body=None):
        with closing(HTTPConnection("127.0.0.1", self.s3.port)) as connection:
            connection.request(method, target, body, headers or {})
            reply = connection.getresponse()
            passed = {name: reply.headers[name] for name in _PASSED_BACK if name in reply.headers}
            return reply.status, passed | {"x-goog-generation": "1"}, reply.read()

    def handle_error(self, request, client_address):
        """Say nothing of a client that was killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        length = int(self.headers["Content-Length"] or 0)
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        status, headers, body = self.server.answer(self.command, self.path, self.headers, body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = _serve

    def log_message(self, *arguments):
        pass


def _error(status, code):
    text = (
        f"<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code><Message>{code}</Message></Error>"
    )
    return status, {"Content-Type": "application/xml"}, text.encode()


@contextmanager
def cloud_storage(s3):
    with CloudStorage(s3) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
