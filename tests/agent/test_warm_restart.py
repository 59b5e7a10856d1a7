"""A warm restart must not change what a script does. A small package named `keras` shows what it saw."""

import re
import socket
import sys
import time
import zipfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from reknit.worker.bootstrap import torch_store

from support.processes import free_port

FRAMEWORK = """
    import os
    MODE, IMPORTED_BY = os.environ.get("MODE"), os.getpid()
    os.environ["SET_BY_FRAMEWORK"] = "yes"
"""
SCRIPT = """
    import os, sys, time, reknit
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    assert "keras" not in sys.modules and "SET_BY_FRAMEWORK" not in os.environ
    os.environ["MODE"] = {mode}
    import numpy, keras, helper
    assert os.environ["SET_BY_FRAMEWORK"] == "yes"
    start = "cold" if keras.IMPORTED_BY == os.getpid() else "warm"
    print("saw", keras.MODE, helper.VALUE, start, numpy.random.random())
    del sys.modules["keras"]
    with reknit.Run({{}}) as run:
        for step in run.steps(2):
            if step and restarts < 2:
                while not os.path.exists(f"may-die-{{restarts}}"):
                    time.sleep(0.01)
                os.kill(os.getpid(), 9)
"""


@pytest.fixture
def restart_twice(launch, directory):
    def run(*flags, mode="'fast'", edit=lambda: None):
        launch.script(FRAMEWORK, "keras.py")
        launch.script("VALUE = 'old'", "helper.py")
        job = launch.run("--dir", directory, *flags, launch.script(SCRIPT.format(mode=mode)))
        job.expect("saw")
        launch.script("", "may-die-0")
        job.expect("saw")
        edit()
        launch.script("", "may-die-1")
        seen = re.findall(r"saw (.*) (\S+)\n", job.finish())
        assert len({draw for _, draw in seen}) == 1
        return [what for what, _ in seen]

    return run


def test_restarts_in_a_row_are_warm_and_see_the_scripts_variables(restart_twice):
    assert restart_twice() == ["fast old cold", "fast old warm", "fast old warm"]


def test_cold_turns_it_off(restart_twice):
    assert restart_twice("--cold") == ["fast old cold"] * 3


def test_another_environment_at_the_import_starts_cold(restart_twice):
    assert restart_twice(mode="'ab'[restarts == 2]") == ["a old cold", "a old warm", "b old cold"]


def test_a_variable_that_a_skipped_import_sets_leaves_the_restart_warm(launch, directory):
    """Transformers imports peft on the way to its `Trainer`, but not in a fork, which has those modules."""
    launch.script(FRAMEWORK, "tf_keras.py")
    launch.script("import os; IMPORTED_BY = os.getpid()", "keras.py")
    script = launch.script("""
        import os, sys, reknit
        if is_first := os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            import tf_keras
        import keras
        print("saw", os.environ["SET_BY_FRAMEWORK"], "cold" if keras.IMPORTED_BY == os.getpid() else "warm")
        del sys.modules["keras"], sys.modules["tf_keras"]
        with reknit.Run({}) as run:
            for step in run.steps(2):
                if step and is_first:
                    os.kill(os.getpid(), 9)
    """)
    output = launch.run("--dir", directory, script).finish()
    assert re.findall("saw (.*)", output) == ["yes cold", "yes warm"]


def test_an_edited_module_is_read_anew(restart_twice, launch):
    assert restart_twice(edit=lambda: launch.script("VALUE = 'edited'", "helper.py"))[2] == "fast edited warm"


def test_an_edited_framework_starts_cold(restart_twice, launch):
    edit = lambda: launch.script(FRAMEWORK + "    MODE = 'edited'", "keras.py")  # noqa: E731
    assert restart_twice(edit=edit)[2] == "edited old cold"


def test_a_preempted_warm_worker_ends_as_python_does(launch, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    launch.script("", "keras.py")
    (library / "installed.py").write_text("import zipfile; archive = zipfile.ZipFile('installed.zip', 'w')")
    script = launch.script("""
        import atexit, ctypes, os, sys, threading, zipfile
        from pathlib import Path
        sys.path.append("site-packages")
        import numpy, keras, reknit
        del sys.modules["keras"]
        with reknit.Run({}) as run:
            run.advance()
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), 9)
            import installed
            class Results:
                archive = zipfile.ZipFile("class.zip", "w")
                def __del__(self):
                    print("finalized", PLACE)
            PLACE, results = Path("here"), Results()
            for each in installed.archive, Results.archive:
                each.writestr("name", "zipped")
            del each
            libc = ctypes.CDLL(None)
            libc.strdup.restype = ctypes.c_void_p
            libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"C handler ran")), None)
            atexit.register(print, "handler ran")
            threading.Thread(target=lambda: (threading.main_thread().join(), print("thread ran"))).start()
            os.kill(os.getppid(), 15)
            while run.advance():
                pass
    """)
    output = launch.run("--dir", "run", script).finish(75)
    assert re.search(r"(?s)Started warm.*thread ran.*handler ran.*finalized here.*C handler ran", output)
    for name in "installed.zip", "class.zip":
        assert zipfile.Path(tmp_path / name, "name").read_text() == "zipped"


def test_a_warm_worker_calls_on_pytorchs_store_only_once_that_listens(monkeypatch):
    port, calls = free_port(), []
    rendezvous = SimpleNamespace(
        _create_c10d_store=lambda *arguments: calls.append((arguments[2], len(opened)))
    )
    monkeypatch.setitem(sys.modules, "torch.distributed.rendezvous", rendezvous)
    with ExitStack() as held:
        opened = []

        def open_store(seconds):
            opened.append(held.enter_context(socket.create_server(("127.0.0.1", port))))

        monkeypatch.setattr(torch_store, "time", SimpleNamespace(monotonic=time.monotonic, sleep=open_store))
        torch_store.connect_promptly()
        for rank in 0, 1:
            rendezvous._create_c10d_store("127.0.0.1", port, rank, 2, None)
    assert calls == [(0, 0), (1, 1)]


def test_an_import_that_starts_cuda_makes_restarts_cold(launch, directory):
    # As in PyTorch, only a fork is told that its parent has started CUDA.
    stand_in = """
        import os, types
        IMPORTED_BY = os.getpid()
        cuda = types.SimpleNamespace(_is_in_bad_fork=lambda: os.getpid() != IMPORTED_BY)
        manual_seed = int
    """
    launch.script(stand_in, "torch.py")
    script = launch.script("""
        import os, sys, torch, reknit
        assert not sys.modules.pop("torch").cuda._is_in_bad_fork()
        with reknit.Run({}) as run:
            run.advance()
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), 9)
    """)
    output = launch.run("--dir", directory, script).finish()
    assert "Done after 1 restart" in output
    assert "Started warm" not in output


@pytest.mark.slow
def test_spawned_processes_and_a_trackers_variable_work_after_a_warm_restart(launch, directory):
    script = launch.script("""
        import multiprocessing, os, torch, reknit

        class Batch:
            pass

        if __name__ == "__main__":
            os.environ["TRACKER_SERVICE"] = str(os.getpid())
            torch.optim.SGD([torch.zeros(1)])
            with reknit.Run({}) as run:
                run.advance()
                if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                    os.kill(os.getpid(), 9)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    assert type(pool.apply(Batch)) is Batch
    """)
    output = launch.run("--dir", directory, script).finish()
    assert "Done after 1 restart" in output
    assert "Started warm" in output
    assert "starts cold" not in output
