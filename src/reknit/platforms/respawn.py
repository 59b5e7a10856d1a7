"""Starts a killed agent again where no platform would: `python -m reknit.platforms.respawn JOB`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from reknit.config.job_file import read_job_file
from reknit.config.restarts import job_to_run
from reknit.errors import EXIT_FAILED, EXIT_PREEMPTED
from reknit.ipc.restart_pipe import RestartPipe
from reknit.platforms.packaging.bootstrap import PREEMPTION
from reknit.screen import say


def respawn(job_file: str, *flags: str, keep_open: tuple[int, ...] = ()) -> int:
    """Run the agent, start it again each time a signal kills it, and return its last exit status."""
    command = [sys.executable, "-P", "-m", "reknit", "run", "--job", job_file, *flags]
    job = job_to_run(read_job_file(Path(job_file))[0])
    restarts_left, is_leaving, pipe = job.max_restarts, False, RestartPipe()
    # The agent inherits the mask, so a signal that comes while it loads is not lost.
    awaited = {*PREEMPTION, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the parent left it ignored, it would never come.
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    while True:
        agent = subprocess.Popen(
            command, pass_fds=(*keep_open, pipe.descriptor), env=os.environ | pipe.environment
        )
        while (status := agent.poll()) is None:
            if (number := signal.sigwait(awaited)) in PREEMPTION:
                is_leaving = True
                agent.send_signal(number)
        if status >= 0:
            return status
        if is_leaving:
            return EXIT_PREEMPTED
        if job.missing_line and not pipe.has_seen_import():  # The script would begin again at step 0.
            restarts_left = 0
        what_next = "Starting it again" if restarts_left else "No restart is left (--max-restarts)"
        say(f"This host's agent was killed by {signal.Signals(-status).name}. {what_next}.")
        if not restarts_left:
            return EXIT_FAILED
        restarts_left -= 1


if __name__ == "__main__":
    sys.exit(respawn(*sys.argv[1:]))
