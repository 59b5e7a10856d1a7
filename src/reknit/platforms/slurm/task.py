"""One node's task in a job that outlives its nodes: `python -m reknit.platforms.slurm.task RECORD`.

`srun` and the batch script run on the first node, and may be lost with it. So each task keeps its own output
and status in the folder `RECORD.tasks`, and the tasks work out how the job has ended.
"""

import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reknit.errors import EXIT_DONE, EXIT_FAILED, EXIT_PREEMPTED
from reknit.platforms.base import PlatformError
from reknit.platforms.command import call
from reknit.platforms.packaging.bootstrap import PREEMPTION, RETRIED, RETRIES_OUTAGES
from reknit.platforms.respawn import respawn
from reknit.screen import say
from reknit.threads import spawn

_BEAT_INTERVAL = 2.0
_SILENT_FOR = 15.0
_POLL_INTERVAL = 0.5
_RETRY_PAUSES = 1, 2, 4, 8, 0


class Ending(NamedTuple):
    time: float
    status: int


def job_status(endings: Sequence[Ending | None]) -> int:
    """Return the job's exit status from its tasks' endings, with None for a task that was lost."""
    statuses = [each and each.status for each in endings]
    if EXIT_DONE in statuses:
        return EXIT_DONE
    last = max(filter(None, endings)).status  # The job had gone on without those that ended sooner.
    if (
        last == RETRIED
    ):  # Slurm gives a running job no new node, so only a requeue can bring the missing ones.
        return EXIT_FAILED if set(statuses) == {RETRIED} else EXIT_PREEMPTED
    return last


class SlurmTask:
    def __init__(self, record: str, number: int, tasks: int) -> None:
        self._record, self._folder = record, Path(f"{record}.tasks")
        self._number, self._tasks = number, tasks
        self._heard: dict[int | str, tuple[str, float]] = {}
        """The last heartbeat of each task and of the batch script, and since when it has been the same."""

    def run(self) -> int:
        """Run the agent, wait for the other tasks that are alive, and return the job's exit status."""
        with (self._folder / f"{self._number}.out").open("ab") as output:
            for stream in sys.stdout, sys.stderr:
                os.dup2(output.fileno(), stream.fileno())
        signal.pthread_sigmask(
            signal.SIG_BLOCK, {*PREEMPTION, signal.SIGCHLD}
        )  # Or the thread would get them.
        spawn("showing that the task is alive", self._beat)
        os.environ[RETRIES_OUTAGES] = "1"
        own = respawn(f"{self._record}.yaml")
        self._write(f"{self._number}.status", f"{time.time()} {own}")
        status = job_status(self._await_endings())
        with suppress(FileExistsError):  # Only one task concludes.
            (self._folder / "concluding").mkdir()
            self._write("outcome", str(status))
            if not self._has_script_ended():
                self._end_job(status)
        return status

    def _beat(self) -> None:
        for count in itertools.count():
            with suppress(OSError):
                self._write(f"{self._number}.alive", str(count))
            time.sleep(_BEAT_INTERVAL)

    def _await_endings(self) -> list[Ending | None]:
        """Return each task's ending once it has one, or None once it has fallen silent."""
        names: list[int | str] = [*range(self._tasks), "script"]
        self._heard = {name: (self._read(f"{name}.alive"), time.monotonic()) for name in names}
        for number in range(self._tasks):
            while not (self._read(f"{number}.status") or self._is_silent(number)):
                time.sleep(_POLL_INTERVAL)
        found = (self._read(f"{number}.status").split() for number in range(self._tasks))
        return [Ending(float(each[0]), int(each[1])) if each else None for each in found]

    def _has_script_ended(self) -> bool:
        """Wait until the batch script has taken the outcome. Return False if it has fallen silent."""
        while not self._read("script.status"):
            if self._is_silent("script"):
                return False
            time.sleep(_POLL_INTERVAL)
        return True

    def _is_silent(self, name: int | str) -> bool:
        os.listdir(self._folder)  # Or an NFS client would remember for a minute that a file is absent.
        if (beat := self._read(f"{name}.alive")) != self._heard[name][0]:
            self._heard[name] = beat, time.monotonic()
        return time.monotonic() - self._heard[name][1] > _SILENT_FOR

    def _end_job(self, status: int) -> None:
        """Do what the lost batch script would have. Slurm would keep the nodes until the time limit."""
        job, remedy = os.environ["SLURM_JOB_ID"], "It must be on every node."
        requeues = status == EXIT_PREEMPTED and not os.path.exists(f"{self._record}.stop")
        Path(f"{self._record}.status").write_text(str(status))
        verb = "requeues" if requeues else "ends"
        say(f"The batch script was lost with its node, so this task {verb} the job.")
        for pause in _RETRY_PAUSES:
            try:
                # A requeue would also revive a job that has been cancelled.
                if call("squeue", "--noheader", f"--jobs={job}", "--format=%T", remedy=remedy) == "RUNNING\n":
                    call(*(("scontrol", "requeue") if requeues else ("scancel",)), job, remedy=remedy)
                return
            except PlatformError as error:
                say(f"warning: {error}")
                time.sleep(pause)

    def _read(self, name: str) -> str:
        with suppress(OSError):
            return (self._folder / name).read_text()
        return ""

    def _write(self, name: str, text: str) -> None:
        (draft := self._folder / f"{name}.draft").write_text(text)
        draft.replace(self._folder / name)


if __name__ == "__main__":
    sys.exit(SlurmTask(sys.argv[1], int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])).run())
