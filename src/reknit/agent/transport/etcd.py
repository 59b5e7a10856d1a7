"""Keeps the first host's address in etcd, through the v2 API that torchrun's two etcd backends need."""

import http.client
import ssl
import time
from contextlib import closing, suppress
from urllib.parse import quote, urlencode

import msgspec

from reknit.cluster.nodes import EtcdServer, MeetingPoint, NodeList
from reknit.errors import ConfigError
from reknit.net import addresses
from reknit.net.tasks import Task, split_address

_EXPIRES_AFTER = 10
_RENEW_EVERY = 2.0
_ANSWER_WITHIN = 5.0


class _Node(msgspec.Struct):
    value: str


class _Answer(msgspec.Struct, rename="camel"):
    node: _Node | None = None
    error_code: int = 0
    message: str = ""


class FirstHostKey:
    """The first host to create the key leads, and renews it. Once it expires, the next to come takes it."""

    def __init__(self, server: EtcdServer, point: MeetingPoint) -> None:
        self._server = server
        self._path = quote(f"/v2/keys/{server.prefix.strip('/')}/reknit-{point.run_id}")
        self._own_host = point.own_host
        self._tls = _tls_context(server) if server.protocol == "https" else None

    def elect(self, known: Task | None) -> Task:
        """Return the first host, which is this one if there is none. Raises `OSError`."""
        while (first := self._ask("GET")) is None:
            if known and not addresses.absent([known]):  # It has only lost touch with etcd.
                return known
            [port] = addresses.free_ports(1, reserved=1)
            self._write(Task("host", 0, self._own_host or self._own_address(), port), prevExist="false")
        return _newer(known, first)

    def renew(self, own: Task) -> None:
        with suppress(OSError, ConfigError):  # Hosts that have met do not need etcd.
            if not self._write(own, prevValue=own.address):
                self._write(own, prevExist="false")

    def maintain(self, nodes: NodeList, first: Task) -> None:
        """Renew the key for as long as this agent lives, or learn from it where a new first host is."""
        while True:
            if nodes.index == 0:
                self.renew(first)
            else:
                with suppress(OSError, ConfigError):
                    known = nodes.relocated.get(nodes.ids[0], first)
                    if (found := _newer(known, self._ask("GET") or known)) != known:
                        nodes.relocated[nodes.ids[0]] = found
            time.sleep(_RENEW_EVERY)

    def _own_address(self) -> str:
        """Return the address from which this host reaches etcd, or etcd's own name if it runs here."""
        with closing(self._connection()) as connection:
            connection.connect()
            ip: str = connection.sock.getsockname()[0]
        return self._server.address.host if addresses.loopback_ip(ip) else ip

    def _write(self, first: Task, **condition: str) -> Task | None:
        return self._ask("PUT", value=first.address, ttl=str(_EXPIRES_AFTER), **condition)

    def _ask(self, method: str, **fields: str) -> Task | None:
        """Return the key's value, or None if the key is absent or a condition does not hold."""
        what = f"--rdzv-endpoint {self._server.address.address}"
        try:
            with closing(self._connection()) as connection:
                connection.request(method, f"{self._path}?{urlencode(fields)}")
                response = connection.getresponse()
                if response.status >= 500:
                    raise OSError(0, f"It answers with status {response.status}")
                answer = msgspec.json.decode(response.read(), type=_Answer)
            if answer.node:
                return Task("host", 0, *split_address(answer.node.value))
        except (http.client.IncompleteRead, http.client.RemoteDisconnected):
            raise ConnectionResetError from None
        except (http.client.HTTPException, ValueError, msgspec.DecodeError) as error:
            raise ConfigError(
                f"{what} does not answer as etcd's v2 API does ({error}). As for torchrun, start etcd "
                "with --enable-v2, and give its protocol and certificates in --rdzv-conf."
            ) from None
        if answer.error_code not in (100, 101, 105):  # The key is absent, has another value, or exists.
            raise ConfigError(f"{what} refuses the key {self._path}: {answer.message}.")
        return None

    def _connection(self) -> http.client.HTTPConnection:
        host, port = self._server.address.host, self._server.address.port
        if self._tls:
            return http.client.HTTPSConnection(host, port, timeout=_ANSWER_WITHIN, context=self._tls)
        return http.client.HTTPConnection(host, port, timeout=_ANSWER_WITHIN)


def _newer(known: Task | None, found: Task) -> Task:
    """Keep to a first host that still answers, since its key also expires while etcd is out of reach."""
    return known if known and known != found and not addresses.absent([known]) else found


def _tls_context(server: EtcdServer) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=server.ca_cert)
        if server.cert:
            context.load_cert_chain(server.cert, server.key)
    except OSError as error:
        raise ConfigError(f"Cannot load the certificates in --rdzv-conf: {error.strerror}.") from None
    return context
