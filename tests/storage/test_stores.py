"""One suite for every kind of store."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from reknit.checkpoint.replication.peer import DiskService, PeerStore
from reknit.checkpoint.replication.store import SpreadStore
from reknit.net.channel import Endpoint
from reknit.net.server import Server, blocking
from reknit.storage import ALIGNMENT, LocalStore, Missing, Refused, aligned_buffer, open_store


@pytest.fixture
def peer(directory):
    with closing(
        Server("127.0.0.1", 0, "secret", blocking(DiskService(LocalStore(directory)).serve))
    ) as server:
        yield PeerStore("a peer", Endpoint("127.0.0.1", server.port, "secret"))


@pytest.fixture
def spread(peer, tmp_path):
    return SpreadStore([peer, LocalStore(tmp_path / "own")], ["a peer", "here"], own=1, replicas=2)


@pytest.fixture(params=["directory", "bucket", "container", "google_bucket", "peer", "spread"])
def store(request):
    found = request.getfixturevalue(request.param)
    return found if request.param in ("peer", "spread") else open_store(found, timeout=60)


def test_an_object_comes_back_whole_or_in_part(store):
    store.put("packs/b", b"0123456789")
    assert store.read("packs/b", 0, 10) == b"0123456789"
    assert store.read("packs/b", 3, 4) == b"3456"
    assert store.read("packs/b", 8, 100) == b"89"
    assert store.read("packs/b", 10, 5) == b""


def test_a_large_object_reads_at_any_offset(store):
    data = aligned_buffer(3_000_001)
    data[:] = np.random.default_rng(0).bytes(len(data))
    store.put("packs/large", data)
    scratch = aligned_buffer(len(data) + 2 * ALIGNMENT)
    for offset, length in (0, len(data)), (1, 1_000_000), (4096, 300_000), (2_500_001, 2_000_000):
        assert store.read("packs/large", offset, length, scratch) == data[offset : offset + length]


def test_an_absent_object_is_missing(store):
    store.put("packs/b", b"x")
    with pytest.raises(Missing):
        store.read("packs/c", 0, 1)


def test_a_listing_has_one_folder(store):
    assert store.list("packs") == {}
    deeper = [] if isinstance(store, PeerStore | SpreadStore) else ["packs/deeper/3", "packs2/4"]
    for key in "packs/1", "packs/22", "events/5", *deeper:
        store.put(key, key.encode())
    assert store.list("packs") == {"packs/1": 7, "packs/22": 8}


def test_put_and_delete_can_be_repeated(store):
    for _ in range(2):
        store.put("packs/b", b"x")
    for _ in range(2):
        store.delete("packs/b")
    assert store.list("packs") == {}


def test_one_of_many_creators_wins(store, request):
    if store.location.startswith("s3") and not request.getfixturevalue("s3_server").is_minio:
        pytest.skip("moto's conditional writes are not atomic")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.create("packs/claim", b"%d" % number), range(8)))
    assert sum(won) == 1
    assert store.read("packs/claim", 0, 9) == b"%d" % won.index(True)


@pytest.mark.parametrize("key", ["../x", "/etc/passwd", "packs/../x", "packs/..", "logs/rank-0.log", "packs"])
def test_a_peer_reaches_nothing_but_the_format(peer, directory, key):
    for request in peer.delete, lambda key: peer.put(key, b"x"), lambda key: peer.read(key, 0, 1):
        with pytest.raises(Refused, match="not a name that reknit stores"):
            request(key)
    assert not directory.exists()
