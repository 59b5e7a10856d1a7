"""Starts real processes, and waits on what they print."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
PATIENCE = 240


def wait_until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


# These lie below the range from which connections get theirs, and each of pytest's processes has its own.
_first_port = 10_000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 9)
_ports = itertools.cycle(range(_first_port, _first_port + 2000))


def free_port():
    """Return a port that nothing listens on, and that neither the kernel nor another test will take."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    def __init__(self, command, cwd, environment):
        self.output = ""
        self.lines = []
        """Each with the time at which it came, on the monotonic clock."""
        self._position = 0
        self._popen = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(cwd)} | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._popen.pid
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def has_ended(self):
        return self._popen.poll() is not None

    def expect(self, pattern):
        """The first match after the last one expected."""

        def search():
            has_ended = not self._reader.is_alive()
            found = re.compile(pattern).search(self.output, self._position)
            assert found or not has_ended, f"it ended without {pattern!r}:\n{self.output}"
            return found

        try:
            found = wait_until(search)
        except AssertionError:
            print(self.output)
            raise
        self._position = found.end()
        return found

    def workers(self):
        """The pids of the next launch."""
        return [int(pid) for pid in re.findall(r"pid (\d+)", self.expect(r"reknit: Started.*\n")[0])]

    def signal(self, number):
        self._popen.send_signal(number)

    def finish(self, status=0):
        try:
            self._popen.wait(PATIENCE)
            self._reader.join(30)
        finally:
            print(self.output)
        assert self._popen.returncode == status
        return self.output

    def close(self):
        if self._popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self._popen.wait()

    def _read(self):
        with self._popen.stdout as lines:
            for line in lines:
                self.lines.append((time.monotonic(), text := line.decode(errors="replace")))
                self.output += text


class Launcher:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count()
        self._started = []

    def script(self, source, name=None):
        path = self._folder / (name or f"script{next(self._numbers)}.py")
        path.write_text(textwrap.dedent(source))
        return path

    def command(self, *command, **environment):
        self._started.append(Process(command, self._folder, environment))
        return self._started[-1]

    def python(self, *arguments, **environment):
        return self.command(sys.executable, "-u", *arguments, **environment)

    def reknit(self, *arguments, **environment):
        return self.python("-m", "reknit", *arguments, **environment)

    def run(self, *arguments, **environment):
        return self.reknit("run", *arguments, **environment)

    def close(self):
        for process in self._started:
            process.close()
