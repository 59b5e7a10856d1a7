import ast
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import psutil
import pytest

from reknit import PeerError
from reknit.cluster.group import ControlGroup, RoundType
from reknit.cluster.kvserver import KVServer
from reknit.cluster.kvstore import MemoryKVStore, RemoteKVStore
from reknit.net.channel import Endpoint

from support.processes import ROOT


def test_the_store_is_on_loopback_and_needs_its_secret():
    with closing(KVServer("127.0.0.1", "secret")) as server:
        store = RemoteKVStore(Endpoint("127.0.0.1", server.port, "secret"), "the test")
        store.set({"a": b"1"})
        stranger = RemoteKVStore(Endpoint("127.0.0.1", server.port, "guess"), "the test")
        with pytest.raises(PeerError):
            stranger.pop(["a"], 0)
        assert store.pop(["a"], 0) == {"a": b"1"}
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        assert ("127.0.0.1", server.port) in listening


def test_waiting_clients_cost_the_server_no_thread_and_each_gets_its_own_keys():
    with closing(KVServer("127.0.0.1", "secret")) as server, ThreadPoolExecutor(50) as pool:
        store = RemoteKVStore(Endpoint("127.0.0.1", server.port, "secret"), "the test")

        def wait_for(number):
            store.set({f"here {number}": b""})
            return store.pop([f"a {number}", f"b {number}"], 60)

        before = threading.active_count()
        waits = [pool.submit(wait_for, number) for number in range(50)]
        assert len(store.pop([f"here {number}" for number in range(50)], 60)) == 50
        assert threading.active_count() <= before + 50
        for name in "ba":
            store.set({f"{name} {number}": b"%d" % number for number in range(50)})
        assert [set(each.result().values()) for each in waits] == [{b"%d" % number} for number in range(50)]


def test_nothing_is_pickled():
    # One reads the files of `torch.save`, and has its own test that it runs none of their code.
    reader, hasher = (
        ROOT / "src/reknit" / each for each in ("cli/checkpoints/formats/unpickling.py", "state/outlines.py")
    )
    assert set(re.findall(r"pickle\.(\w+)", hasher.read_text())) == {"Pickler"}  # It writes into a hash.
    for path in {*(ROOT / "src").rglob("*.py")} - {reader, hasher}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not any(
                    name in ast.unparse(node)
                    for name in ("pickle", "marshal", "shelve", "multiprocessing.connection")
                ), path
            if isinstance(node, ast.Attribute):
                assert not node.attr.endswith(("gather_object", "_object_list")), path


def test_a_rank_that_dies_in_a_phase_is_not_waited_for_for_ever():
    kvstore, topic = MemoryKVStore(), RoundType(None, None)
    with mock.patch("reknit.cluster.group.spawn"):  # A dead rank renews nothing.
        phase = ControlGroup(kvstore, 1, 2, "ranks").suspend_deadlines(lease=0.2)
        phase.__enter__()
    with pytest.raises(PeerError, match="Rank 1 did not save"):
        ControlGroup(kvstore, 0, 2, "ranks").gather_broadcast(
            topic, "save", lambda: None, lambda reports: None, 0.1
        )


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_comes_to_a_meeting_alone_is_not_held_by_its_own_phase_or_a_save(rank):
    group = ControlGroup(MemoryKVStore(), rank, 2, "ranks")
    group.note_progress(lease=600)
    with group.suspend_deadlines(lease=600):
        assert not group.try_to_meet("between/1", 0.01)


@pytest.mark.parametrize("failed", [0, 1])
def test_no_round_waits_for_a_rank_that_has_left_with_an_error(failed, monkeypatch):
    monkeypatch.setattr("reknit.cluster.group._LOOK_FOR_LEASES_EVERY", 0.01)
    kvstore, topic = MemoryKVStore(), RoundType(None, None)
    ControlGroup(kvstore, failed, 2, "1").announce_failure(KeyError("rate"))
    for name in "steps", "turns":
        with pytest.raises(PeerError, match=rf"Rank {failed} has left the run with KeyError\('rate'\)"):
            ControlGroup(kvstore, 1 - failed, 2, "1").subchannel(name).gather_broadcast(
                topic, "save", lambda: None, lambda reports: None, 600
            )
    with pytest.raises(PeerError, match="did not save"):
        ControlGroup(kvstore, 1 - failed, 2, "2").gather_broadcast(
            topic, "save", lambda: None, lambda reports: None, 0.02
        )
