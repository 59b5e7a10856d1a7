"""Saves and metrics beside running kernels, in this process."""

import time

import torch

import reknit
from reknit.storage import open_store
from reknit.units import MIB

from support.checkpoints import round_trip
from support.events import read_metrics
from support.processes import wait_until


def keep_busy(device):
    """Queue about a second of work on the current stream. A CPU has no queue."""
    if device == "cuda":
        torch.cuda._sleep(2_000_000_000)


def test_a_save_has_the_work_that_is_still_queued_and_none_that_follows(directory, device, caplog):
    backend, weights = torch.get_device_module(device), torch.zeros(10_000_000, device=device)
    with reknit.Checkpoints(directory) as checkpoints:
        for step in 1, 2:  # The first also pins the memory, which may wait for the device by itself.
            backend.synchronize()
            with backend.stream(backend.Stream()):
                keep_busy(device)
                weights.add_(1)
            checkpoints.save(step, {"w": weights})
            weights.add_(10)
            checkpoints.wait()
        checkpoints.restore({"w": weights})
    assert weights.eq(12).all()
    assert "would not pin" not in caplog.text


def test_a_state_loads_on_the_cpu_and_back(directory, device):
    def build(where):
        model = torch.nn.Linear(4, 2, device=where)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    first = build(device)
    first["model"](torch.ones(4, device=device)).sum().backward()
    first["optimizer"].step()
    back = round_trip(directory, round_trip(directory, first, build("cpu")), build(device))
    torch.testing.assert_close(back["model"].state_dict(), first["model"].state_dict(), rtol=0, atol=0)
    assert {slots["exp_avg"].device.type for slots in back["optimizer"].state.values()} == {device}


def test_every_devices_generator_comes_back(directory, device):
    devices = [torch.device(device, index) for index in range(torch.get_device_module(device).device_count())]

    def draw():
        return [torch.rand(3, device=each).tolist() for each in devices]

    with reknit.Run({"w": torch.ones(1, device=devices[-1])}, directory=directory) as run:
        for _ in run.steps(2):
            draw()
    expected = draw()
    with reknit.Run({"w": torch.ones(1, device=devices[-1])}, directory=directory):
        assert draw() == expected


def test_logging_neither_waits_for_the_device_nor_breaks_a_graphs_capture(directory, device):
    loss, is_gpu = torch.ones((), device=device), device == "cuda"
    with reknit.Run({}, directory=directory, save_every=None) as run:
        reporter = run._session._parts.metrics
        run.log(loss=loss + 0)  # The first allocates pinned memory, which may wait.
        keep_busy(device)
        run.log(loss=loss + 0)
        assert not (is_gpu and torch.cuda.current_stream().query())
        torch.get_device_module(device).synchronize()
        run.log(before=loss + 1)
        torch.get_device_module(device).synchronize()
        run.advance()
        run.log(loss=loss + 1)
        with torch.cuda.graph(torch.cuda.CUDAGraph()) if is_gpu else torch.no_grad():
            loss.add_(1)
            wait_until(lambda: "before" in reporter._latest)
    assert read_metrics(open_store(directory)) == {"loss": {0: 1, 1: 2}, "before": {0: 2}}


def test_report_how_long_a_save_blocks(directory, device):
    size = 1024 if device == "cuda" else 16
    state = {"w": [torch.rand(size * MIB // 64, device=device) for _ in range(16)]}
    with reknit.Checkpoints(directory) as checkpoints:
        for step, which in enumerate(["The first save", "A later save"]):
            torch.get_device_module(device).synchronize()
            started = time.monotonic()
            checkpoints.save(step, state)
            print(f"{which} of {size} MiB on {device} blocked for {time.monotonic() - started:.3f} s.")
            checkpoints.wait()
        checkpoints.restore(restored := {"w": [torch.empty_like(each) for each in state["w"]]})
    torch.testing.assert_close(restored, state, rtol=0, atol=0)
