"""Runs the script in a folder as one job: in forks as `torchrun` would, or under `reknit run`."""

import functools
import json
import os
import runpy
import select
import signal
import sys
from pathlib import Path

from generated import forks
from generated.interruptions import AGENT, FORKS
from support.processes import free_port

HUNG = "hung"
_PATIENCE = 240
_MOST_RESTARTS = 8
PREEMPTED = 75


def run_job(folder, plan, ranks):
    """Return the job's exit status, or `HUNG`. Its output goes to the file `log`."""
    launch = _supervise if plan.launcher == FORKS else functools.partial(_reknit_run, plan)
    pid = forks.fork(_in_folder, folder, launch, ranks)
    handle = os.pidfd_open(pid)
    try:
        has_ended = select.select([handle], [], [], _PATIENCE)[0]
    finally:
        os.close(handle)
        forks.kill_group(pid)
    status = forks.wait(pid)
    return status if has_ended else HUNG


def command(folder, *arguments):
    """Run a `reknit` command, and return its exit status."""
    return forks.wait(forks.fork(_in_folder, folder, _reknit, arguments))


def _in_folder(folder, function, argument):
    os.setsid()
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in sys.stdout, sys.stderr:
        os.dup2(log, stream.fileno())
    function(argument)


def _supervise(ranks):
    for restarts in range(_MOST_RESTARTS):
        port, before = free_port(), Path("signals").read_text()
        running, status = {forks.fork(_be_rank, rank, ranks, port, restarts) for rank in range(ranks)}, 0
        while running and status in (0, PREEMPTED):
            pid, raw = os.wait()
            running.remove(pid)
            status = os.waitstatus_to_exitcode(raw) or status
        for pid in running:
            os.kill(pid, signal.SIGKILL)
            forks.wait(pid)
        if "SIGKILL" not in Path("signals").read_text().removeprefix(before):
            break
    sys.exit(status if status >= 0 else 1)


def _be_rank(rank, ranks, port, restarts):
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_RUN_ID="generated", TORCHELASTIC_RESTART_COUNT=str(restarts))
    _note_rank_for_lightning()
    runpy.run_path("train.py", run_name="__main__")


def _note_rank_for_lightning():
    """Lightning reads the rank when it is imported, which was before the fork."""
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = int(os.environ["RANK"])


def _reknit(arguments):
    from reknit.cli import main

    sys.argv = ["reknit", *arguments]
    main()


def _reknit_run(plan, ranks):
    snapshots = "every-step" if plan.snapshots == "step records" else plan.snapshots
    arguments = f"run --dir run -n {ranks} --max-restarts {_MOST_RESTARTS} --snapshots {snapshots}".split()
    if plan.launcher == AGENT:
        os.execv(sys.executable, [sys.executable, "-m", "reknit", *arguments, "train.py"])
    to_come = plan.interruptions[len(Path("signals").read_text().splitlines()) :]
    _start_workers_from_forks(ranks * (1 + sum(each["signal"] == "SIGKILL" for each in to_come)))
    _reknit([*arguments, "--cold", "train.py"])


def _start_workers_from_forks(count):
    """Have the agent take each worker from forks that were made before it had threads."""
    from reknit.agent.process.child import Child
    from reknit.agent.process.leftovers import Leftovers

    idle = {}
    for _ in range(count):
        theirs, ours = os.pipe()
        idle[forks.fork(_be_worker, theirs, [ours, *idle.values()])] = ours
        os.close(theirs)

    def spawn(child, command, environment):
        child.pid, pipe = idle.popitem()
        with open(pipe, "w") as file:
            json.dump([command[3:], environment], file)

    kill = Leftovers.kill
    Child.spawn, Leftovers.kill = spawn, lambda self, spared: kill(self, {*spared, *idle})


def _be_worker(pipe, unused):
    from reknit.worker.bootstrap.main import main

    for each in unused:
        os.close(each)
    with open(pipe) as file:
        arguments, environment = json.loads(file.read() or "[null, null]")
    if arguments:
        os.setsid()
        os.environ.clear()
        os.environ.update(environment)
        _note_rank_for_lightning()
        sys.argv = ["-c", *arguments]
        main()
