"""The processes that only serve an asynchronous job's chief: its parameter servers and its workers."""

import importlib
import itertools
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
import tensorflow as tf

from reknit.checkpoint.ps.service import ServerContext, serve_requests
from reknit.cluster.kvstore import RemoteKVStore
from reknit.cluster.tf_config import current_cluster
from reknit.ipc.context import current_context
from reknit.ipc.messages import WorkersLost, on_command
from reknit.ipc.progress import ProgressCounter
from reknit.ipc.runtime_dir import current_runtime_dir
from reknit.net.tasks import Cluster
from reknit.worker.bootstrap.script import names_in


def start(cluster: Cluster) -> Any:
    assert cluster.me
    if cluster.me.role == "ps":
        tf.config.set_visible_devices([], "GPU")
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    spec = tf.train.ClusterSpec(msgspec.json.decode(cluster.to_json())["cluster"])
    return tf.distribute.Server(
        spec, job_name=cluster.me.role, task_index=cluster.me.position, protocol="grpc"
    )


def hang_up_on_lost_workers() -> None:
    """Have the chief close its connections to hosts that vanish, or their steps would be awaited for ever."""
    if current_context():
        on_command(WorkersLost, lambda lost: _hang_up(lost.addresses))


def _hang_up(addresses: set[tuple[str, int]]) -> None:
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and (each.raddr.ip.removeprefix("::ffff:"), each.raddr.port) in addresses:
            with suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as connection:
                connection.shutdown(socket.SHUT_RDWR)


def main() -> None:
    """Serve the chief. The arguments are its command, whose imports may add operations to TensorFlow."""
    context, runtime_dir = current_context(), current_runtime_dir()
    assert context
    assert runtime_dir
    for number in signal.SIGTERM, signal.SIGUSR1:  # The chief needs them for its last save.
        signal.signal(number, signal.SIG_IGN)
    for library in sorted(name for name in names_in(sys.argv[1:]) if name.startswith("tensorflow_")):
        with suppress(ImportError):  # The script may have guarded it too. If not, the chief will tell.
            importlib.import_module(library)
    server = start(current_cluster())
    if context.role == "ps":
        counter, heartbeats = ProgressCounter.of_this_worker(), itertools.count(1)
        own = ServerContext(
            kvstore=RemoteKVStore(context.kvstore, "the agent"),
            position=context.rank,
            servers=context.servers,
            job_directory=context.directory or "",
            disks=context.disks,
            heartbeat=lambda: counter.set(0, next(heartbeats), 0),
            snapshots=context.snapshots,
            ip=context.ip,
            secret=context.kvstore.secret,
        )
        serve_requests(own, Path(runtime_dir))
    server.join()


if __name__ == "__main__":
    main()
