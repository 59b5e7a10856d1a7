"""Serves `--on ssh` on the remote host. Requests come on standard input, so no shell sees a user's text."""

import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

import msgspec

from reknit.cluster.nodes import TOKEN
from reknit.config.job_file import read_job_file
from reknit.net import addresses
from reknit.platforms.packaging import bootstrap
from reknit.platforms.respawn import respawn
from reknit.screen import say
from reknit.text import for_system

MODULE = "reknit.platforms.ssh.remote"
MARK = b"\0reknit:"
"""Starts each status, since a login script may print too."""

_FRAMEWORKS = ("torch", "tensorflow", "keras", "tf_keras")
_CHUNK = 1 << 20
_POLL_INTERVAL = 0.2
_HEARTBEAT_INTERVAL = 2.0

Verb = Literal["inspect", "install", "download", "start", "watch", "stop"]


class RemoteRequest(msgspec.Struct):
    verb: Verb
    folder: bytes
    index: int = 0
    port: int = 0
    offset: int = 0
    package: bytes = b""
    secret: str = ""
    submitted: int = 0
    hosts: list[str] = []
    """The names of the folders of all the job's hosts, which lie beside `folder`."""


class HostStatus(msgspec.Struct):
    state: Literal["empty", "idle", "running", "ended"]
    """A host is idle if it has the job but neither an agent nor its status, as after a reboot."""
    status: int = 0
    is_stopped: bool = False
    output: bytes = b""
    offset: int = 0
    versions: dict[str, str] = {}
    problem: str = ""
    package: bytes = b""
    secret: str = ""
    submitted: int = 0
    """The number of the submission that it has. A host that was away for a later one has a lower number."""


class RemoteHost:
    """One job's folder on this host."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._package, self._secret = folder / bootstrap.PACKAGE, folder / bootstrap.SECRET
        self._lock, self._output = folder / "lock", folder / "output"
        self._status, self._stopped = folder / "status", folder / "stopped"
        self._submitted = folder / "submitted"

    def status(self) -> HostStatus:
        status = self._state()
        with suppress(FileNotFoundError, ValueError):
            status.submitted = int(self._submitted.read_text())
        return status

    def _state(self) -> HostStatus:
        if self._running_group() is not None:
            return HostStatus("running", is_stopped=self._stopped.exists())
        with suppress(FileNotFoundError, ValueError):
            return HostStatus(
                "ended", status=int(self._status.read_text()), is_stopped=self._stopped.exists()
            )
        return HostStatus("idle" if self._secret.exists() else "empty", is_stopped=self._stopped.exists())

    def inspect(self, port: int) -> HostStatus:
        """Return the status, with the installed versions and whether `port` can be opened."""
        status = self.status()
        for name in ("reknit", *_FRAMEWORKS):
            with suppress(metadata.PackageNotFoundError):
                status.versions[name] = metadata.version(name).partition("+")[0]
        if port and status.state != "running":
            try:
                addresses.listen(None, port).close()
            except OSError as error:
                status.problem = f"port {port} cannot be opened: {os.strerror(error.errno or 0)}"
        return status

    def adopt_earlier_folder(self, hosts: Container[str]) -> None:
        """Give a host that has no folder one that no host has any more, as after a change of its name.

        The job's `dir` may lie there, and the run would otherwise start afresh. Any private disk suits any
        host, so it does no harm if the folder was another's in a shared home.
        """
        for secret in sorted(self._folder.parent.glob(f"*/{bootstrap.SECRET}")):
            earlier = secret.parent
            is_free = earlier.name not in hosts and RemoteHost(earlier)._running_group() is None
            if is_free and not self._folder.exists():
                with suppress(FileNotFoundError):  # Another host has taken it just now.
                    earlier.rename(self._folder)

    def install(self, package: bytes, secret: str, submitted: int) -> None:
        """Replace an earlier package. Files that its job wrote stay, since `dir` may be among them."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in self._secret, self._status, self._stopped, self._output:
            path.unlink(missing_ok=True)
        with suppress(FileNotFoundError, zipfile.BadZipFile), zipfile.ZipFile(self._package) as earlier:
            for name in earlier.namelist():
                (self._folder / for_system(name)).unlink(missing_ok=True)
        self._package.write_bytes(package)
        bootstrap.unpack(self._package, self._folder)
        with open(os.open(draft := self._folder / "draft", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(secret)
            file.flush()
            os.fsync(file.fileno())
        self._submitted.write_text(str(submitted))
        draft.replace(self._secret)

    def download(self) -> HostStatus:
        """Return the package and the secret, for another host that has lost its disk."""
        return HostStatus("running", package=self._package.read_bytes(), secret=self._secret.read_text())

    def start(self, index: int) -> None:
        """Start the agent unless one runs or the job is stopped, so that several people may follow it."""
        with self._exclusive(), self._lock.open("ab") as lock, self._output.open("ab") as output:
            if self._running_group() is not None or self._stopped.exists():
                return
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._status.unlink(missing_ok=True)
            # The child inherits the mask, so a signal waits until `respawn` is ready for it.
            signal.pthread_sigmask(signal.SIG_BLOCK, bootstrap.PREEMPTION)
            parent = subprocess.Popen(
                [sys.executable, "-P", "-m", MODULE, self._folder, str(index), str(lock.fileno())],
                cwd=self._folder / bootstrap.CODE,
                env=os.environ | {TOKEN: self._secret.read_text()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            lock.truncate(0)
            lock.write(b"%d" % parent.pid)

    def respawn(self, index: str, lock: int) -> None:
        """Run the agent and record its exit status. The lock is held while either process lives."""
        if limit := read_job_file(Path(bootstrap.JOB))[0].get("time_limit"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})  # The timer's thread must not take it.
            # It counts from the submission, so a host that was started again stops with the others.
            timer = threading.Timer(self.status().submitted / 1e9 + limit - time.time(), self._stop_at_limit)
            timer.daemon = True
            timer.start()
        self._status.write_text(str(respawn(bootstrap.JOB, "--host-index", index, keep_open=(lock,))))

    def _stop_at_limit(self) -> None:
        say("The job's time_limit is reached. Submit it again to go on.")
        self.stop()

    def stop(self) -> None:
        if self._secret.exists():
            with self._exclusive(), suppress(ProcessLookupError):
                self._stopped.touch()
                if group := self._running_group():
                    os.killpg(group, signal.SIGTERM)

    def watch(self, offset: int) -> None:
        """Send the status and the output from `offset` until the client disconnects."""
        last, quiet = None, 0.0
        while True:
            # The status is read first, so that an ending comes with all the output before it.
            status = self.status()
            known, offset = offset, 0  # A new disk has new output.
            with suppress(FileNotFoundError), self._output.open("rb") as file:
                offset = file.seek(known if known <= os.fstat(file.fileno()).st_size else 0)
                status.output = file.read(_CHUNK)
            if is_behind := len(status.output) == _CHUNK:
                status.state = "running"
            if status.state == "running" and (not is_behind or b"\n" in status.output):
                status.output = status.output[: status.output.rfind(b"\n") + 1]
            status.offset = offset = offset + len(status.output)
            if status != last or quiet >= _HEARTBEAT_INTERVAL:
                _send(last := status)
                quiet = 0.0
            if select.select([sys.stdin], [], [], 0 if is_behind else _POLL_INTERVAL)[0]:
                return
            quiet += _POLL_INTERVAL

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Allow one start or stop at a time."""
        with (self._folder / "turn").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _running_group(self) -> int | None:
        """Return the agent's process group, or None if no process holds the lock."""
        try:
            with self._lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(self._lock.read_bytes() or 0)
        except FileNotFoundError:
            pass
        return None


def _send(status: HostStatus) -> None:
    sys.stdout.buffer.write(MARK + msgspec.json.encode(status) + b"\n")
    sys.stdout.buffer.flush()


def _serve(request: RemoteRequest) -> HostStatus:
    host = RemoteHost(Path(os.fsdecode(request.folder)).expanduser().absolute())
    match request.verb:
        case "inspect":
            return host.inspect(request.port)
        case "download":
            return host.download()
        case "watch":
            host.watch(request.offset)
        case "install":
            host.adopt_earlier_folder(request.hosts)
            host.install(request.package, request.secret, request.submitted)
        case "start":
            host.start(request.index)
        case "stop":
            host.stop()
    return host.status()


if __name__ == "__main__":
    if sys.argv[1:]:
        RemoteHost(Path(sys.argv[1])).respawn(sys.argv[2], int(sys.argv[3]))
    else:
        try:
            _send(_serve(msgspec.json.decode(sys.stdin.buffer.readline(), type=RemoteRequest)))
        except OSError as error:
            sys.exit(f"{error.filename or socket.gethostname()}: {error.strerror}")
