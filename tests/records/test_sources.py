import gzip
import itertools
import json
import os

import pytest

from reknit import ConfigError, Records, StorageError
from reknit.records.ordering import order
from reknit.storage import open_store
from reknit.storage.bucket import BucketStore

from support.records import as_rank, flat, numbered, parquet, take, tar, text, tfrecord

TREE = ["a.txt", "b.txt", "c[1].txt", "deep/d.txt", "deep/er/e.txt", "_SUCCESS", ".hidden.txt", "_tmp/f.txt"]


def read(source, **options):
    return flat(Records(source, **{"global_batch_size": 8, "epochs": 1} | options))


@pytest.fixture(params=["directory", "bucket", "container", "google_bucket"])
def tree(request):
    """Each file holds the first letter of its name."""
    root = str(request.getfixturevalue(request.param))
    for name in TREE:
        open_store(root).put(name, os.path.basename(name)[0].encode())
    return root


def test_directories_patterns_and_lists_mean_the_same_on_disk_and_in_buckets(tree):
    meanings = {
        "": "abcde",
        "/": "abcde",
        "/*.txt": "abc",
        "/c[1].txt": "c",
        "/[ab].txt": "ab",
        "/**/*.txt": "abcde",
        "/d*/er/?.txt": "e",
        "/deep": "de",
        "/**": "abcde",
        "/*/*.txt": "d",
        "/_tmp/*.txt": "f",
        "/.hidden.txt": ".",
    }
    assert {tail: b"".join(read(tree + tail)).decode() for tail in meanings} == meanings
    assert read([f"{tree}/b.txt", f"{tree}/*.txt"]) == [b"b", b"a", b"c"]
    with pytest.raises(ConfigError, match=r"/\*\.csv matches no file"):
        read([f"{tree}/a.txt", f"{tree}/*.csv"])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"global_batch_size": 0}, "global_batch_size must be a whole number"),
        ({"global_batch_size": "8"}, "global_batch_size must be a whole number"),
        ({"shuffle": 10_000}, "needs no buffer size"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"last_batch": "pad"}, "last_batch must be"),
        ({"last_batch": "drop"}, "leaves nothing"),
        ({"global_batch_size": 10**12, "epochs": None}, "a batch can have at most"),
        ({"global_batch_size": 10**6, "epochs": None}, "has only 1 record"),
        ({"header": True}, "`header` is for"),
        ({"header": "infer"}, "header is True or False"),
        ({"columns": ["a"]}, "`columns` is for Parquet"),
        ({"columns": "a"}, "columns must be a list"),
    ],
)
def test_a_bad_option_is_named(write, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(write("a.txt", b"one\n"), **options)


def test_a_huge_batch_that_the_data_bounds_is_all_of_it(write):
    assert read(write("a.txt", text(numbered(9))), global_batch_size=10**30) == numbered(9)


def test_many_files_are_opened_with_one_request_to_the_cache(write, bucket, proxy):
    paths = [write(f"data/{number:02}.txt", b"%d" % number) for number in range(20)]
    read(paths[0].parent, index_dir=bucket)
    proxy.seen.clear()
    assert read(paths[0].parent, index_dir=bucket) == numbered(20)
    assert len(proxy.seen) == 1
    paths[0].write_bytes(b"new")
    assert read(paths[0].parent, index_dir=bucket)[:2] == [b"new", b"1"]


def test_a_list_of_objects_costs_one_listing_of_their_folder(bucket, monkeypatch):
    for number in range(4):
        open_store(bucket).put(f"{number}.txt", b"%d" % number)
    folders, browse = [], BucketStore.browse
    monkeypatch.setattr(BucketStore, "browse", lambda *given: folders.append(given[1]) or browse(*given))
    assert read([f"{bucket}/2.txt", bucket + "/{0..1}.txt"]) == [b"2", b"0", b"1"]
    assert len(folders) == 1


def test_parquet_and_tar_come_from_a_bucket_and_an_outage_is_no_damage(bucket, proxy):
    open_store(bucket).put("t/a.tar", tar([("k.cls", b"1")]))
    open_store(bucket).put("p/a.parquet", parquet({"n": range(9)}, row_group_size=4))
    assert read(f"{bucket}/t") == [{"__key__": "k", "cls": b"1"}]
    reads = itertools.count()  # The listings, the file's head and its footer come before the first rows.
    proxy.fault = lambda request: "busy" if "a.parquet" in request.path and next(reads) >= 3 else None
    with pytest.raises(StorageError, match=r"Gave up on (s3|gs)://"):
        read(f"{bucket}/p", on_damage="skip", timeout=0.5)
    proxy.fault = lambda request: None
    assert read(f"{bucket}/p") == [{"n": n} for n in range(9)]


def test_no_data_is_an_error_and_no_endless_wait(write):
    with pytest.raises(ConfigError, match="There is no record in"):
        read(write("a.tfrecord", b""))
    with pytest.raises(ConfigError, match="The source must be"):
        read([])


def test_the_rank_comes_from_the_environment_unless_solo(write, monkeypatch):
    path = write("a.txt", text(numbered(8)))
    with as_rank(1, 4):
        assert read(path) == [b"1", b"5"]
        assert read(path, solo=True) == numbered(8)
        with pytest.raises(ConfigError, match="too few for 4 ranks"):
            read(path, global_batch_size=3)
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))
    assert read(path) == numbered(8)[1::2]


def test_a_cache_that_is_damaged_or_unusable_only_costs_time(tmp_path, write, caplog):
    path = write("a.txt", text(numbered(8)))
    assert read(path, index_dir=tmp_path / "cache") == numbered(8)
    [entry] = (tmp_path / "cache").glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert read(path, index_dir=tmp_path / "cache") == numbered(8)
    assert read(path, index_dir=path / "cache") == numbered(8)
    assert "every start reads all the data" in caplog.text


@pytest.fixture
def large(bucket, proxy, monkeypatch):
    """8 MB in 128 blocks and 8 windows, indexed already."""
    monkeypatch.setattr(order, "BLOCK_BYTES", 64_000)
    monkeypatch.setattr(order, "WINDOW_BYTES", 1_024_000)
    open_store(bucket).put("a.tfrecord", tfrecord(numbered(8192, size=984)))
    Records(bucket, global_batch_size=8)
    proxy.bytes_read = 0
    proxy.seen.clear()
    return bucket


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_reads_only_what_comes_next(large, proxy, shuffle):
    records = Records(large, global_batch_size=8, shuffle=shuffle)
    records.load_state_dict(records.state_dict() | {"epoch": 1000, "offset": 7000})
    assert len(next(records)) == 8
    assert 0 < proxy.bytes_read < 2_100_000


def test_shuffling_takes_a_request_for_a_block_and_ranks_share_them_out(large, proxy):
    with as_rank(1, 4):
        assert len(set(read(large, shuffle=True))) == 2048
    assert 0 < len(proxy.seen) <= 128 // 4 + 8


def test_a_compressed_resume_leaves_finished_files_alone(bucket, proxy, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_RECORDS", 40)
    for number in range(6):
        open_store(bucket).put(f"{number}.txt.gz", gzip.compress(text(numbered(10, first=10 * number))))
    records = Records(bucket, global_batch_size=5, epochs=1)
    records.load_state_dict(records.state_dict() | {"offset": 45})
    proxy.seen.clear()
    assert flat(records) == numbered(15, first=45)
    assert {os.path.basename(request.path) for request, _ in proxy.seen} == {"4.txt.gz", "5.txt.gz"}


def test_faults_of_a_bucket_are_retried_and_an_outage_loses_no_record(large, proxy):
    expected = read(large, shuffle=True)
    faults = itertools.chain(["reset", None, "busy", "lose reply", None, "down"] * 2, itertools.repeat(None))
    proxy.fault = lambda request: next(faults)
    assert read(large, shuffle=True) == expected

    records = Records(large, global_batch_size=8, shuffle=True, timeout=5)
    proxy.fault = lambda request: "busy"
    with pytest.raises(StorageError, match=r"Gave up on (s3|gs)://"):
        next(records)
    proxy.fault = lambda request: None
    assert flat(take(records, 3)) == expected[:24]


@pytest.mark.parametrize("mode", ["File", "FastFile", "Pipe"])
def test_one_script_reads_a_channel_in_any_mode(sagemaker, mode):
    job, data = sagemaker(mode, ContentType="application/x-tfrecord"), tfrecord(numbered(20))
    job.serve(data) if mode == "Pipe" else open_store(job.data).put("train/part-0", data)
    assert read("sagemaker://train", epochs=2) == numbered(20) * 2
    assert read(job.data / "train") == numbered(20)
    with pytest.raises(ConfigError, match=r"no channel 'trian'\. Did you mean `train`"):
        read("sagemaker://trian")


def test_files_that_sagemaker_has_dealt_to_the_hosts_are_refused(sagemaker):
    job = sagemaker("File", hosts=2, S3DistributionType="ShardedByS3Key")
    for source in "sagemaker://train", job.data / "train", job.data / "train" / "*.txt":
        with as_rank(0, 2), pytest.raises(ConfigError, match="Make it FullyReplicated"):
            read(source)


@pytest.mark.parametrize("tail", ["", "**/*.txt", "*/*.txt"])
def test_links_neither_double_the_data_nor_change_its_order(tmp_path, write, tail):
    write("v1/a.txt", b"1")
    write("v2/a.txt", b"2")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v1" / "loop").symlink_to(tmp_path)
    assert read(tmp_path / tail) == [b"1", b"2"]
    assert read([tmp_path / "latest", tmp_path / tail]) == [b"2", b"1"]


def test_the_working_directory_is_no_pattern(write, monkeypatch):
    write("run1/a.txt", b"other")
    monkeypatch.chdir(write("run[1]/a.txt", b"mine").parent)
    assert read("*.txt") == [b"mine"]
    with pytest.raises(ConfigError, match=r"run\[1\] holds a\.txt"):
        read("*.csv")


def test_a_set_of_files_is_read_by_name(write):
    assert read({write(f"{n}.txt", b"%d" % n) for n in range(10)}) == numbered(10)
