"""Finds this process's rank and its peers: through the agent, or else through its framework."""

import itertools
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from reknit import units
from reknit.cluster.group import ControlGroup, Host
from reknit.cluster.kvstore import KVStore, RemoteKVStore
from reknit.cluster.tf_config import current_cluster
from reknit.errors import ConfigError, PeerError
from reknit.ipc.context import current_context
from reknit.net import addresses
from reknit.net.channel import Endpoint

_KEY = "reknit/kvstore"


class _Framework(NamedTuple):
    """Its key-value store is used once, on the calling thread, to say where rank 0's own store is."""

    rank: int
    size: int
    first_host: str
    publish: Callable[[str], object]
    look_up: Callable[[], str | bytes | None]


class _Connection(NamedTuple):
    kvstore: KVStore
    channels: "itertools.count[int]"


_connections: dict[tuple[int, int, int], _Connection] = {}


def join_group(timeout: float) -> ControlGroup:
    """Return a new group of all ranks. They must call this in the same order."""
    if (context := current_context()) and context.world_size > 1:
        rank, size = context.rank, context.world_size
        connection = _connect(rank, size, lambda: RemoteKVStore(context.kvstore, "the agent"))
        nearby = RemoteKVStore(context.host_kvstore, "the agent") if context.host_kvstore else None
        host = Host(_host_name(), nearby)
        return ControlGroup(connection.kvstore, rank, size, str(next(connection.channels)), host=host)
    if framework := _torch() or _tensorflow():
        if framework.size == 1:
            return ControlGroup.solo()
        connection = _connect(framework.rank, framework.size, lambda: _open_kvstore(framework, timeout))
        channel, host = str(next(connection.channels)), Host(_host_name())
        return ControlGroup(
            connection.kvstore, framework.rank, framework.size, channel, serves=True, host=host
        )
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, "
            "but this process is not connected to the other ranks. "
            "Call torch.distributed.init_process_group() first, or start the job with `reknit run`. "
            "For a process that works alone, pass solo=True to Checkpoints."
        )
    return ControlGroup.solo()


def rank_and_size() -> tuple[int, int]:
    """Return both without asking another rank, so that one of them alone may read files."""
    if distributed := _torch_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    if (size := os.environ.get("WORLD_SIZE", "1")) != "1":
        rank = os.environ.get("RANK", "")
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise ConfigError(f"RANK is {rank!r} and WORLD_SIZE is {size!r}. RANK must be a number below it.")
        return int(rank), int(size)
    cluster = current_cluster()
    is_alone = bool(cluster.servers)  # With servers, the chief reads for all.
    return (0, 1) if cluster.rank is None or is_alone else (cluster.rank, len(cluster.trainers))


def is_evaluator() -> bool:
    if context := current_context():
        return context.role == "evaluator"
    # A mistake in TF_CONFIG must not fail a script that has no use for it.
    return "evaluator" in os.environ.get("TF_CONFIG", "") and current_cluster().is_evaluator


def _host_name() -> str:
    """Name this rank's host. One machine may run several agents, which then count as several hosts."""
    return f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}"


def _connect(rank: int, size: int, open_kvstore: Callable[[], KVStore]) -> _Connection:
    key = os.getpid(), rank, size
    if key not in _connections:
        _connections[key] = _Connection(open_kvstore(), itertools.count())
    return _connections[key]


def _open_kvstore(framework: _Framework, timeout: float) -> KVStore:
    if framework.rank == 0:
        from reknit.cluster.kvserver import KVServer  # No other worker needs asyncio.

        loopback, secret = addresses.loopback_ip(framework.first_host), secrets.token_hex(32)
        server = KVServer(loopback, secret)
        endpoint = Endpoint(loopback or framework.first_host, server.port, secret)
        framework.publish(msgspec.json.encode(endpoint).decode())
        return RemoteKVStore(Endpoint(loopback or "127.0.0.1", server.port, secret), "rank 0")
    deadline, problem = time.monotonic() + timeout, "Every rank must use reknit, not some alone."
    while time.monotonic() < deadline:
        if found := framework.look_up():
            kvstore = RemoteKVStore(msgspec.json.decode(found, type=Endpoint), "rank 0")
            try:
                kvstore.set({})
                return kvstore
            except PeerError as error:  # torchrun's store may still hold the last attempt's invitation.
                problem = str(error)
        time.sleep(0.02)
    raise PeerError(f"Rank 0 did not join within {units.duration(timeout)}. {problem}")


def _torch_distributed() -> Any:
    """Return the module, if the script has connected its ranks."""
    distributed: Any = sys.modules.get("torch.distributed")
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def _torch() -> _Framework | None:
    if not (distributed := _torch_distributed()):
        return None
    store, size = distributed.distributed_c10d._get_default_store(), distributed.get_world_size()
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    return _Framework(
        distributed.get_rank(),
        size,
        "localhost" if is_one_host else os.environ.get("MASTER_ADDR") or socket.gethostname(),
        lambda text: store.set(_KEY, text),
        lambda: store.get(_KEY) if store.check([_KEY]) else None,
    )


def _tensorflow() -> _Framework | None:
    contexts: Any = sys.modules.get("tensorflow.python.eager.context")
    if not contexts:
        return None
    cluster = current_cluster()
    if cluster.rank is None or cluster.servers or len(cluster.trainers) == 1:
        return None
    context = contexts.context()
    if not context.coordination_service:
        raise ConfigError(
            f"TF_CONFIG lists {len(cluster.trainers)} workers, but this process is not connected to them. "
            "Call reknit.tensorflow.strategy() first. For a process that works alone, "
            "pass solo=True to Checkpoints."
        )

    def look_up() -> str | None:
        with suppress(sys.modules["tensorflow"].errors.DeadlineExceededError):
            return str(context.get_config_key_value(_KEY, timeout_in_ms=1000))
        return None

    first_host = cluster.trainers[0].host
    return _Framework(
        cluster.rank,
        len(cluster.trainers),
        first_host,
        lambda text: context.set_config_key_value(_KEY, text),
        look_up,
    )
