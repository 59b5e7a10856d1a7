"""Runs inside a generated script. It notes what is trained and computed, and sends the planned signals.

Its files are in the working directory, and each line is written at once, so that a kill loses none.
"""

import concurrent.futures
import hashlib
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np


class _Process:
    def __init__(self):
        self.pid, self.rank, self.points = os.getpid(), int(os.environ["RANK"]), 0
        self.plan = json.loads(Path("plan.json").read_text())
        self.number = len(Path("signals").read_text().splitlines())
        """How many interruptions have happened before this process."""
        due = self.plan["interruptions"][self.number :]
        self.due = due[0] if due and due[0]["rank"] == self.rank else None
        self.saves = _watch_saves() if self.plan["waits_for_saves"] else []
        if self.plan["snapshots"] == "step records":
            import step_records

            step_records.use_records()


_process = None


def start():
    global _process
    _process = _Process()
    _append(f"trained-{_process.rank}", f"process {_process.number}")


def point(line):
    """Stands before each statement of the script's loops and functions."""
    process = _process
    if os.getpid() != process.pid or threading.current_thread() is not threading.main_thread():
        return
    process.points += 1
    # Steps here are far shorter than saves, so that nearly all saves would otherwise be skipped.
    concurrent.futures.wait([each._pending for each in process.saves if each._pending], timeout=5)
    if not (due := process.due) or process.points < due["point"]:
        return
    if due["signal"] == "SIGTERM" and not callable(signal.getsignal(signal.SIGTERM)):
        return  # Outside a run it would only be another kill.
    process.due = None
    if due["delay"]:  # This one lands anywhere, also in reknit's own code.
        timer = threading.Timer(due["delay"], _interrupt, [due, line])
        timer.daemon = True
        timer.start()
    else:
        _interrupt(due, line)


def trained(ids, loss):
    loss = float(loss.detach() if hasattr(loss, "detach") else loss)
    _append(f"trained-{_process.rank}", f"{np.asarray(ids).tolist()} {loss!r}")


def report(**results):
    """Write down the results, and the global generators' next numbers, which later code would get."""
    if torch := sys.modules.get("torch"):
        results["next random numbers"] = [torch.rand(()).item(), np.random.random(), random.random()]
    found = {"points": _process.points, "results": dict(_leaves(results, ""))}
    Path(f"new-{_process.rank}").write_text(json.dumps(found))
    os.replace(f"new-{_process.rank}", f"report-{_process.rank}")


def digest(content):
    return f"tensor {hashlib.sha256(content).hexdigest()[:16]}"


def _leaves(value, name):
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, f"{name}/{key}")
    elif hasattr(value, "detach"):
        yield name, digest(value.detach().flatten().contiguous().view(sys.modules["torch"].uint8).numpy())
    elif isinstance(value, np.ndarray):
        yield name, digest(value.tobytes())
    elif not callable(value):
        yield name, repr(float(value) if type(value) is int else value)  # 0 and 0.0 are the same answer.


def _interrupt(due, line):
    _append("signals", f"{due['signal']} to rank {due['rank']} at line {line}")
    if due["signal"] == "SIGTERM" and "reknit run" in _process.plan["launcher"]:
        os.kill(os.getppid(), signal.SIGTERM)  # Slurm and systemd signal every process of a job.
    os.kill(os.getpid(), signal.Signals[due["signal"]])


def _watch_saves():
    from reknit.worker.save_scheduler import SaveScheduler

    made, make = [], SaveScheduler.__init__

    def note(self, *arguments):
        make(self, *arguments)
        made.append(self)

    SaveScheduler.__init__ = note
    return made


def _append(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\n")
