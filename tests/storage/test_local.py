import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reknit import ConfigError, StorageError
from reknit.storage import LocalStore, Missing, local, open_store, resolve

from support.disks import needs_mounts


def test_a_put_syncs_the_file_and_every_new_folder(directory, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    open_store(directory).put("a/b", b"x")
    assert synced == {
        path.stat().st_ino for path in (directory.parent, directory, directory / "a", directory / "a/b")
    }


def test_a_vanished_directory_is_an_outage_and_not_an_empty_one(directory):
    store = open_store(directory, timeout=0.2)
    store.put("a/b", b"x")
    store.list("a")
    shutil.rmtree(directory)
    for request in lambda: store.list("a"), lambda: store.read("a/b", 0, 1), lambda: store.put("a/c", b""):
        with pytest.raises(StorageError, match="disappeared") as caught:
            request()
        assert not isinstance(caught.value, Missing)


def test_a_directory_that_another_thread_has_just_made_has_not_vanished(directory, monkeypatch):
    store = LocalStore(directory)

    def overtaken(path):
        monkeypatch.undo()
        answer = path.is_dir()
        store.put("a/b", b"x")
        store.list("a")
        return answer

    monkeypatch.setattr(type(directory), "is_dir", overtaken)
    assert store.list("a") == {"a/b": 1}


def test_a_request_that_blocks_for_ever_is_given_up(directory):
    (directory / "a").mkdir(parents=True)
    os.mkfifo(directory / "a/b")
    with pytest.raises(StorageError, match="no answer"):
        open_store(directory, timeout=0.2).read("a/b", 0, 1)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("s3://b/run/", "s3://b/run"),
        (" GS://b ", "gs://b"),
        ("file:///a/b", "/a/b"),
        (Path("/a/b c/é"), "/a/b c/é"),
    ],
)
def test_locations_as_people_write_them(given, meant):
    assert resolve(given) == meant


@pytest.mark.parametrize(
    "given", ["", "s3://", "s3:/b/run", Path("s3://b/run"), "s4://b", "http://b/x", "s3://b/../x"]
)
def test_a_bad_location_is_never_taken_for_a_path(given):
    with pytest.raises(ConfigError):
        resolve(given)


class NfsClient:
    """Remembers absent names as Linux's does, until their folder is opened."""

    def __init__(self, monkeypatch):
        self._absent = set()
        monkeypatch.setattr(local, "open", self._caching(open), raising=False)
        for name in "open", "scandir":
            monkeypatch.setattr(os, name, self._caching(getattr(os, name)))

    def _caching(self, call):
        def cached(path, *arguments, **options):
            path = Path(path)
            if self._absent.intersection([path, *path.parents]):
                raise FileNotFoundError(errno.ENOENT, "cached")
            if absent := [each for each in (path, *path.parents) if not each.exists()]:
                self._absent.add(absent[-1])
            self._absent -= {each for each in self._absent if each.parent == path}
            return call(path, *arguments, **options)

        return cached


@pytest.mark.parametrize("existing", ["", "run", "run/a"])
@pytest.mark.parametrize("ask", [lambda store: store.read("a/b", 0, 1), lambda store: store.list("a")])
def test_what_another_host_makes_is_seen_through_nfs_caches(tmp_path, monkeypatch, existing, ask):
    (tmp_path / existing).mkdir(parents=True, exist_ok=True)
    store = LocalStore(tmp_path / "run")
    with monkeypatch.context() as patch:
        NfsClient(patch)
        with pytest.raises(Missing):
            store.read("a/b", 0, 1)
        (tmp_path / "run/a").mkdir(parents=True, exist_ok=True)
        (tmp_path / "run/a/b").write_bytes(b"x")
        assert ask(store) in (b"x", {"a/b": 1})


UNMOUNTS = """
import os, pathlib, subprocess, pytest
from reknit.storage import LocalStore, Unavailable
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "disk"], check=True)
os.makedirs("disk/events")
os.makedirs("disk/run/events")
stores = [LocalStore(pathlib.Path(each)) for each in ("disk", "disk/run")]
for store in stores:
    store.put("events/a", b"")
subprocess.run(["umount", "disk"], check=True)
for store in stores:
    pytest.raises(Unavailable, store.put, "events/b", b"")
    pytest.raises(Unavailable, store.list, "events")
    pytest.raises(Unavailable, store.delete, "events/a")
assert not os.listdir("disk")
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "disk"], check=True)
stores[0].put("events/b", b"")
"""


@needs_mounts
def test_nothing_is_written_beneath_a_mount_that_has_gone(tmp_path):
    (tmp_path / "disk").mkdir()
    subprocess.run(["unshare", "-Urm", sys.executable, "-c", UNMOUNTS], cwd=tmp_path, check=True, timeout=60)
