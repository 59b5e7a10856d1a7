"""The decisions about GPUs, against a stand-in that enforces CUDA's documented rules."""

import gc
import os
import shutil
import threading

import pytest
import torch

import reknit
from reknit.checkpoint.save import arena
from reknit.state import host_memory
from reknit.state.torch_generators import gpu_generators
from reknit.state.torch_tensors import wrap
from reknit.storage import open_store
from reknit.worker import resume
from reknit.worker.bootstrap import gpu_forks

from support.events import read_metrics
from support.fake_cuda import FakeCuda
from support.processes import ROOT, wait_until


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda(monkeypatch)
    yield fake
    assert (fake.pinned, fake.broken_captures) == ({}, [])


def saved_weights(directory):
    reknit.Checkpoints(directory).restore(state := {"w": torch.zeros(1)})
    return state["w"].tolist()


@pytest.mark.parametrize(
    ("saved_on", "resumed_on", "is_current"),
    [([1], [1], False), ([1], [3], False), ([2], [0], True), ([0, 1], [2, 3], False)],
)
def test_the_generators_of_the_gpus_that_hold_the_state_follow_it(
    cuda, directory, saved_on, resumed_on, is_current
):
    def enter(gpus):
        cuda.restart()
        if is_current:
            torch.cuda.set_device(gpus[0])
        return reknit.Run({"w": [cuda.tensor([1.0], gpu) for gpu in gpus]}, directory=directory)

    with enter(saved_on) as run:
        for _ in run.steps(2):
            for gpu in *saved_on, saved_on[0]:
                cuda.rand(gpu)
    expected = list(map(cuda.rand, saved_on))
    with enter(resumed_on):
        assert list(map(cuda.rand, resumed_on)) == expected
    assert cuda.contexts == {*saved_on, *resumed_on}


def test_a_gpu_that_holds_no_state_and_is_first_used_in_the_loop_gets_its_generator_back(cuda, directory):
    with reknit.Run({}, directory=directory) as run:
        for _ in run.steps(2):
            cuda.rand(2)
    expected = cuda.rand(2)
    cuda.restart()
    with reknit.Run({}, directory=directory):
        assert cuda.rand(2) == expected


def test_a_new_rank_is_reseeded_on_its_own_gpu_apart_from_the_others(cuda):
    generators = gpu_generators([wrap(cuda.tensor([1.0], 1))])
    generators["cuda-all"].reseed(5)
    assert [each.initial_seed() for each in torch.cuda.default_generators] == [5, 0, 5, 5]
    generators["cuda"].reseed(6)
    assert [each.initial_seed() for each in torch.cuda.default_generators] == [5, 6, 5, 5]


def test_a_checkpoint_with_only_the_current_gpus_generator_restores_it(cuda, tmp_path):
    stored = shutil.copytree(ROOT / "tests/fixtures/format-1/one-gpu-generator", tmp_path / "stored")
    expected = [cuda.rand(1) for _ in range(3)][-1]
    cuda.restart(seed=7)
    torch.cuda.set_device(1)
    with reknit.Run({}, directory=stored) as run:
        assert (run.step, cuda.rand(1)) == (2, expected)


@pytest.mark.parametrize("refuses_to_pin", [False, True])
def test_a_save_has_the_queued_work_and_none_that_follows(cuda, directory, caplog, refuses_to_pin):
    cuda.refuses_to_pin, weights = refuses_to_pin, cuda.tensor([0.0], 2)
    with reknit.Checkpoints(directory) as checkpoints:
        for step in 1, 2:
            cuda.launch(lambda: weights.add_(1))
            checkpoints.save(step, {"w": weights})
            cuda.launch(lambda: weights.add_(10))
        assert len(cuda.pinned) == (not refuses_to_pin)
    assert saved_weights(directory) == [12]
    assert (cuda.contexts, cuda.registrations) == ({2}, 1)
    assert caplog.text.count("would not pin") == refuses_to_pin


def test_a_failed_save_leaves_gpu_0_and_a_capture_alone(cuda, directory, monkeypatch):
    weights, is_capturing = cuda.tensor([1.0], 2), threading.Event()

    def fail(*arguments):
        is_capturing.wait()
        raise reknit.StorageError("The disk is gone.")

    with reknit.Checkpoints(directory) as checkpoints:
        with monkeypatch.context() as patch:
            patch.setattr("reknit.checkpoint.save.writer.PackWriter.write", fail)
            checkpoints.save(1, {"w": weights})
            with cuda.capturing():
                is_capturing.set()
                with pytest.raises(reknit.StorageError):
                    checkpoints.wait()
        checkpoints.save(2, {"w": weights})
        assert (len(cuda.pinned), cuda.registrations) == (1, 2)
    assert (saved_weights(directory), cuda.contexts) == ([1], {2})


def test_an_arena_that_another_thread_collects_opens_no_context_on_gpu_0(cuda):
    arenas = [arena.Arena()]
    arenas[0].reserve(100, {wrap(cuda.tensor([1.0], 2)).device})
    collector = threading.Thread(target=lambda: (arenas.clear(), gc.collect()))
    collector.start()
    collector.join()
    assert cuda.contexts == {2}


def test_logging_never_waits_and_makes_no_call_during_a_capture(cuda, directory):
    loss = cuda.tensor(0.0, 1)
    with reknit.Run({}, directory=directory, save_every=None) as run:
        reporter = run._session._parts.metrics
        for step in run.steps(3):
            cuda.launch(lambda: loss.add_(1))
            run.log(loss=loss, rate=0.5)
            assert cuda.waits == 0
            if step == 1:  # The reporter works on the first step's, while the second's is on its way.
                with cuda.capturing():
                    wait_until(lambda: reporter._latest.get("loss") == "1.0")
            cuda.catch_up()
    assert read_metrics(open_store(directory)) == {
        "loss": {0: 1, 1: 2, 2: 3},
        "rate": dict.fromkeys(range(3), 0.5),
    }


@pytest.mark.parametrize(("ranks", "is_short"), [(1, False), (8, True)])
def test_a_host_without_room_for_all_its_ranks_is_named_and_pins_nothing(
    cuda, monkeypatch, caplog, ranks, is_short
):
    monkeypatch.setattr(arena, "available_memory", lambda: 4000)
    memory = arena.Arena(ranks)
    memory.reserve(1000, {wrap(cuda.tensor([1.0], 0)).device})
    assert ("for 8 ranks" in caplog.text, bool(cuda.pinned)) == (is_short, not is_short)
    memory.release()


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "use", "prefix", "unlimited"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "", "max"),
        (
            "4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
            2**63,
        ),
    ],
)
def test_available_memory_is_under_a_parent_groups_limit_and_counts_cached_files(
    tmp_path, monkeypatch, membership, folder, limit, use, prefix, unlimited
):
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{membership}\n")
    for group, most in (tmp_path / folder, 1000), (tmp_path / folder / "step", unlimited):
        group.mkdir(parents=True)
        (group / limit).write_text(f"{most}\n")
        (group / use).write_text("900\n")
        (group / "memory.stat").write_text(f"anon 870\n{prefix}inactive_file 20\n{prefix}active_file 10\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    assert host_memory.available_memory() == 130


@pytest.mark.parametrize("has_started_cuda", [False, True])
def test_a_loaders_fork_lets_go_of_the_gpus_that_it_cannot_use(tmp_path, monkeypatch, has_started_cuda):
    import reknit.worker.signals  # noqa: F401

    parent = os.getpid()
    monkeypatch.setattr(gpu_forks, "_DEVICE_FILES", str(tmp_path / "nvidia"))
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: has_started_cuda and os.getpid() != parent)
    with open(tmp_path / "nvidia0", "w") as gpu, open(tmp_path / "data", "w") as data:

        def open_files(batch=None):
            return [os.readlink(f"/proc/self/fd/{file.fileno()}") for file in (gpu, data)]

        [seen] = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=open_files)
        assert seen == [os.devnull if has_started_cuda else gpu.name, data.name]
        assert open_files() == [gpu.name, data.name]


@pytest.mark.parametrize(("status", "can_fork"), [(3, True), (0, False)])
def test_a_driver_that_any_library_has_started_rules_out_a_fork(monkeypatch, status, can_fork):
    class Driver:
        def __init__(self, name, mode):
            assert mode & os.RTLD_NOLOAD

        def cuDeviceGetCount(self, count):
            return status

    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)
    monkeypatch.setattr(gpu_forks.ctypes, "CDLL", Driver)
    assert gpu_forks.can_fork_use_cuda() == can_fork


def test_the_top_of_the_block_draws_the_same_numbers_on_a_gpu_again(cuda, directory):
    def train(folder, total):
        cuda.restart()
        _rand = cuda.rand  # The stand-in must not be saved as one of the loop's variables.
        resume._runs_left.clear()
        cuda.rand(0)
        with reknit.Run({"w": cuda.tensor([1.0], 0)}, directory=folder) as run:
            drawn = [noise := _rand(0)]
            for _ in run.steps(total):
                drawn.append(_rand(0))
        return noise, drawn

    train(directory / "resumed", 2)
    assert train(directory / "resumed", 3) == train(directory / "whole", 3)
