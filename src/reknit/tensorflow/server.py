"""The processes that only serve an asynchronous job's chief: its parameter servers and its workers."""

import importlib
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

from reknit.checkpoint.errands import run_errands
from reknit.cluster import board
from reknit.cluster.assignment import current_assignment
from reknit.cluster.desk import current_desk
from reknit.cluster.tasks import Cluster
from reknit.cluster.tf_config import current_cluster
from reknit.threads import in_background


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
    """For the chief. A host that vanishes closes nothing, so its step would be awaited for ever."""
    if not (assignment := current_assignment()):
        return
    agent = board.RemoteBoard(assignment.board, "the agent")

    def listen() -> None:
        while True:
            for letter in agent.take([board.LOST_SERVERS], board.IDLE_WAIT).values():
                _hang_up(msgspec.json.decode(letter, type=set[tuple[str, int]]))

    in_background(listen)


def _hang_up(addresses: set[tuple[str, int]]) -> None:
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and (each.raddr.ip.removeprefix("::ffff:"), each.raddr.port) in addresses:
            with suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as connection:
                connection.shutdown(socket.SHUT_RDWR)


def main() -> None:
    """The arguments are modules that add operations to TensorFlow."""
    assignment, desk = current_assignment(), current_desk()
    assert assignment
    assert desk
    for number in signal.SIGTERM, signal.SIGUSR1:  # The chief needs them for its last save.
        signal.signal(number, signal.SIG_IGN)
    for library in sys.argv[1:]:
        with suppress(ImportError):  # The script may have guarded it too. If not, the chief will tell.
            importlib.import_module(library)
    server = start(current_cluster())
    if assignment.role == "ps":
        run_errands(assignment, Path(desk))
    server.join()


if __name__ == "__main__":
    main()
