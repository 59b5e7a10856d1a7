import gc
import json
import sys
import threading

import pytest

from reknit import Run
from reknit.storage import open_store
from reknit.worker.telemetry.metrics import stack_of

from support.events import read_metrics


@pytest.mark.parametrize("was_enabled", [True, False])
def test_stacks_are_sampled_with_the_collector_off_and_it_is_put_back(monkeypatch, was_enabled):
    seen, current_frames = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: (seen.append(gc.isenabled()), current_frames())[1])
    gc.enable() if was_enabled else gc.disable()
    try:
        assert __file__ in stack_of(threading.get_ident())
        assert (seen, gc.isenabled()) == ([False], was_enabled)
    finally:
        gc.enable()


@pytest.mark.slow
def test_status_names_the_rank_that_waits_for_its_input(launch, directory):
    script = launch.script("""
        import os, time, torch, reknit

        class Slow(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    time.sleep(0.03 * int(os.environ["RANK"]))
                    yield 0

        torch.distributed.init_process_group("gloo")
        batches = iter(torch.utils.data.DataLoader(Slow()))
        with reknit.Run({}) as run:
            for step in run.steps(200):
                next(batches)
                torch.distributed.barrier()
    """)
    launch.run("--dir", directory, "-n", 2, script).finish()
    status = json.loads(launch.reknit("status", directory, "--json").finish())
    assert status["worst_input"][0] == 1
    assert status["worst_input"][1] > status["waits_for_input"]
    assert "of it waiting for input" in launch.reknit("status", directory).finish()


def test_a_metric_that_cannot_be_read_costs_only_itself(directory, caplog):
    with Run({}, directory=directory) as run:
        for step in run.steps(3):
            run._session._parts.metrics.log(step, {"broken": lambda: 1 / 0, "loss": lambda: 0.5})
    assert caplog.text.count("The metric 'broken' of step 0 could not be read: ZeroDivisionError") == 1
    assert read_metrics(open_store(directory)) == {"loss": dict.fromkeys(range(3), 0.5)}
