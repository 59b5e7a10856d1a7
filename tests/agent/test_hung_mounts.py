"""The agent goes on when a mount hangs. A pipe that nobody reads blocks `open` as such a mount does."""

import os
import re
import signal
import threading

import pytest

from reknit import ConfigError
from reknit.agent.process import child, logs
from reknit.config.job import Job
from reknit.storage.mounts import Mount

from support.processes import SCRIPTS, wait_until

# It runs `reknit run`, and prints each file that the main thread touches once a worker has been started.
WATCHED_AGENT = """
    import os, runpy, sys, threading

    def watch(event, arguments, has_started=[]):
        is_on_loop = threading.current_thread() is threading.main_thread()
        if is_on_loop and event.startswith(("open", "os.", "shutil.", "subprocess.")):
            if event == "subprocess.Popen" and "bootstrap" in str(arguments[1]):
                has_started.append(True)
            elif has_started and arguments and isinstance(arguments[0], str | os.PathLike):
                os.write(1, f"touched {arguments[0]}\\n".encode())

    sys.addaudithook(watch)
    runpy.run_module("reknit", run_name="__main__")
"""


def test_with_a_hung_log_it_restarts_and_obeys_a_signal_and_touches_only_local_files(
    launch, directory, tmp_path
):
    (directory / "logs").mkdir(parents=True)
    os.mkfifo(directory / "logs/rank-0.log")
    (scratch := tmp_path / "scratch").mkdir()
    talk = "print('x' * 200_000), restarts or die()"
    command = ["run", "--dir", directory, SCRIPTS / "counter.py", "--steps", 10**9, "--at", 2, talk]
    job = launch.python(launch.script(WATCHED_AGENT), *command, TMPDIR=str(scratch))
    job.expect("Recovered")
    job.signal(signal.SIGTERM)
    touched = re.findall(r"touched (/.*)", job.finish(75))
    assert touched
    assert {path for path in touched if not path.startswith(("/proc", "/sys/", str(scratch)))} == set()


def test_a_log_that_falls_behind_is_bounded_and_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_BACKLOG", 10)
    os.mkfifo(tmp_path / "hung")
    writer = logs.LogWriter(tmp_path)
    writer.append("hung", bytes(1 << 20))
    with open(tmp_path / "hung", "rb") as hung:  # The writer is now stuck in the middle.
        for line in range(100):
            writer.append("log", b"%4d\n" % line)
        hung.read()
    writer.close()
    assert (tmp_path / "log").read_text().startswith("   0\n   1\n\n--- reknit: 490 B left out")


def test_a_log_gets_what_was_printed_while_its_folder_was_away(tmp_path):
    writer = logs.LogWriter(tmp_path)
    (tmp_path / "away").symlink_to(tmp_path / "mount")
    writer.append("away/log", b"first\n")
    writer.append("other", b".")
    wait_until((tmp_path / "other").exists)
    writer.append("away/log", b"second\n")
    (tmp_path / "mount").mkdir()
    writer.close()
    assert (tmp_path / "away/log").read_text() == "first\nsecond\n"


def test_a_log_directory_that_does_not_answer_is_named(monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(logs, "_MAKE_WITHIN", 0.01)
    monkeypatch.setattr(logs.Path, "mkdir", lambda *arguments, **options: answers.wait())
    with pytest.raises(ConfigError, match="log directory /nfs/logs: no answer"):
        logs.log_dir_for(Job(log_dir="/nfs/logs"))
    answers.set()


@pytest.mark.parametrize(("kind", "expected"), [("ext4", "/scratch"), ("lustre", "/dev/shm")])
def test_runtime_folders_stay_off_a_network_file_system(monkeypatch, kind, expected):
    monkeypatch.setattr("tempfile.tempdir", "/scratch")
    monkeypatch.setattr(child, "find_mount", lambda path: Mount(path, "/", kind))
    assert str(child.scratch_dir()) == expected
